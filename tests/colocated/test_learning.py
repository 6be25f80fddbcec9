"""Learning on a tensor env: the preset for many envs, and privileged observations."""

import numpy as np
import pytest
from learning import DEVICES

import volery
from volery.config.resolve import resolve

AIM = {"env": "tensor_envs:Aim", "runtime": "inline"}


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("name", "steps"), [("ppo", 12_000), ("sac", 2_400), ("td3", 5_600)])
def test_the_parallel_preset_learns_what_only_the_critics_can_see(name, steps, device, tmp_path):
    """Without the key `critic`, the second step's value would not depend on the first action."""
    algo = {"width": 64, "privileged": "critic"} | ({"gae_lambda": 0} if name == "ppo" else {"critic_atoms": 21})
    algo |= {} if name == "ppo" else {"critic_learning_rate": 2e-3, "policy_learning_rate": 1e-3}
    settings = {"env_kwargs": {"device": device}, "learner": {"device": device}, "actors": {"envs": 32}}
    status = volery.train(
        name, preset="parallel", steps=steps, algo=algo, run_dir=tmp_path, eval={"episodes": 32}, **AIM | settings
    )
    assert status.eval_return > -0.05
    action = volery.load_policy(tmp_path).act({"policy": [0.4, 0]})
    np.testing.assert_allclose(action, [0.4, -0.4], atol=0.25)


def config_of(algorithm="ppo", **settings):
    return resolve({"algorithm": algorithm} | AIM | settings).config


def test_the_parallel_preset_follows_the_number_of_envs():
    ppo = config_of(presets="parallel", **{"actors.envs": 4096})
    assert (ppo.algo.round_steps, ppo.algo.batch_size, ppo.actors.colocate) == (24 * 4096, 6 * 4096, True)
    sac = config_of("sac", presets="parallel", env_kwargs={"num_envs": 64}, **{"algo.batch_size": 5})
    assert (sac.actors.envs, sac.algo.updates_per_step, sac.algo.warmup_steps, sac.algo.batch_size) == (
        64,
        1 / 8,
        640,
        5,
    )
    td3 = config_of("td3", presets="parallel", env="Pendulum-v1", actors={"count": 2, "envs": 16})
    assert (td3.algo.batch_size, td3.replay.capacity, td3.actors.colocate) == (128, 32 * 1024, False)


def test_a_tensor_env_is_colocated_at_its_own_size_unless_the_settings_say_otherwise():
    actors = config_of().actors
    assert (actors.colocate, actors.count, actors.envs) == (True, 1, 32)
    assert config_of(env="tensor_envs:four_batched", presets="parallel").actors.envs == 4
    for settings in {"count": 2}, {"colocate": False}, {"free_running": True}:
        assert not config_of("sac", actors=settings).actors.colocate


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"env": "tensor_envs:four_batched", "actors.envs": 8}, "actors.envs is 8, but .* has 4 environments"),
        ({"actors.colocate": True, "actors.count": 2}, "a colocated run has one actor"),
        ({"algorithm": "sac", "actors.colocate": True, "actors.free_running": True}, "takes turns with the learner"),
        ({"algo.privileged": "critics"}, "names critics, but the observation has the keys .* Did you mean critic?"),
        ({"algo.privileged": "critic,policy"}, "the whole observation"),
        ({"algo.privileged": "critic", "algo.critic": "shared"}, "--algo.critic separate"),
        ({"algo.privileged": "critic", "env": "Pendulum-v1"}, "no keys"),
    ],
)
def test_settings_that_cannot_work_are_refused(settings, message):
    with pytest.raises(volery.UserError, match=message):
        config_of(**settings)


@pytest.mark.parametrize("algorithm", ["ppo", "sac", "td3", "ddpg"])
def test_a_tensor_env_also_runs_distributed_and_its_policy_starts_another_run(algorithm, tmp_path):
    algo = {"width": 16, "privileged": "critic", "batch_size": 16}
    algo |= {"round_steps": 32} if algorithm == "ppo" else {"warmup_steps": 56}
    settings = AIM | {"steps": 64, "algo": algo, "actors": {"count": 2, "envs": 4}}
    first = volery.train(algorithm, run_dir=tmp_path / "first", **settings)
    second = volery.train(algorithm, run_dir=tmp_path / "second", init_from=tmp_path / "first", **settings)
    assert first.state == second.state == "finished"
    assert "actor" in [role.role for role in first.roles]
