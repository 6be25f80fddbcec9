"""EnvPool, and Gymnasium's native vector envs."""

import gymnasium as gym
import numpy as np
import pytest
from audit import all_samples, stored_shards
from gymnasium.envs.classic_control.cartpole import CartPoleVectorEnv

import volery
from volery.actors.envs import make_envs
from volery.config.resolve import resolve


@pytest.mark.slow
@pytest.mark.parametrize("env", ["CartPole-v1", "envpool:CartPole-v1"])
def test_every_stored_step_follows_cartpole_s_equations(env, tmp_path):
    settings = {
        "actors": {"count": 2, "envs": 8},
        "algo": {"warmup_steps": 790, "width": 16, "n_step": 1},
        "eval": {"episodes": 3},
    }
    status = volery.train("dqn", env, steps=800, runtime="inline", run_dir=tmp_path / "run", **settings)
    assert 8 <= status.eval_return <= 500
    samples, single = all_samples(stored_shards(tmp_path / "run", tmp_path)), gym.make("CartPole-v1").unwrapped
    assert len(np.unique(samples["obs"], axis=0)) == 800, "no two environments share a seed"
    assert 10 < (samples["discount"] == 0).sum() < 80
    for row in range(800):
        single.state, single.steps_beyond_terminated = samples["obs"][row].astype(float), None
        reached, reward, terminated, *_ = single.step(int(samples["action"][row]))
        np.testing.assert_allclose(samples["next_obs"][row], reached, atol=1e-5)
        assert (samples["reward"][row], samples["discount"][row] == 0) == (reward, terminated)


def test_a_native_vector_env_is_used_only_for_training_with_many_envs():
    source = resolve({"algorithm": "dqn", "env": "CartPole-v1", "runtime": "inline"}).env_factory
    made = [source.make(count, training) for count, training in ((8, True), (2, True), (8, False))]
    assert [isinstance(env.unwrapped, CartPoleVectorEnv) for env in made] == [True, False, False]


def test_a_pool_obeys_the_seed_of_a_reset_and_gets_the_preset_of_its_id():
    experiment = resolve({"algorithm": "sac", "env": "envpool:Hopper-v5", "runtime": "inline"})
    assert (experiment.config.presets, experiment.time_limit) == (("mujoco",), 1000)
    envs = make_envs(experiment.env_factory, experiment.spec, 2)
    first, other, again = (envs.reset([seed, seed + 1]).obs["obs"] for seed in (5, 9, 5))
    assert (np.array_equal(first, again), np.array_equal(first, other), np.array_equal(*first)) == (True, False, False)


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"env": "envpool:Hoper-v5"}, "Did you mean Hopper-v5"), ({"env_kwargs": {"seed": 1}}, "cannot set seed")],
)
def test_mistakes_are_named(settings, message):
    with pytest.raises(volery.UserError, match=message):
        resolve({"algorithm": "sac", "env": "envpool:Hopper-v5"} | settings)
