"""A loaded policy, as a user's program calls it."""

import numpy as np
import pytest
from inline import train_briefly
from users_envs import ACTIONS, Everything

import volery
from volery.cli.main import main


@pytest.mark.slow
@pytest.mark.parametrize("actions", ACTIONS)
def test_an_action_has_the_type_of_the_space_s_own_sample(actions, tmp_path):
    train_briefly(tmp_path, "ppo", "users_envs:Everything", 2, env_kwargs={"actions": actions}, eval={"every": 0})
    (policy := volery.load_policy(tmp_path)).reset()
    action, sample = policy.act(Everything().reset(seed=0)[0]), ACTIONS[actions].sample()
    assert (type(action), action.dtype, action.shape) == (type(sample), sample.dtype, sample.shape)


@pytest.mark.parametrize("settings", [{"pixels": {"stack": 2}}, {"algo": {"memory_units": 2}}])
def test_a_policy_with_state_must_be_reset_first(settings, tmp_path):
    train_briefly(tmp_path, "ppo", "simulators:Match", 2, eval={"every": 0}, **settings)
    policy = volery.load_policy(tmp_path)
    for obs in np.zeros(1), np.zeros((3, 1)):
        with pytest.raises(volery.UserError, match=r"Call policy.reset\(\)"):
            policy.act(obs)
        policy.reset()
        assert policy.act(obs).shape == policy.act(obs).shape == obs.shape[:-1]


def test_it_knows_its_action_repeat_wherever_it_is_loaded_from(tmp_path):
    train_briefly(run := tmp_path / "run", "dqn", "CartPole-v1", 2, pixels={"action_repeat": 3}, eval={"every": 0})
    assert main(["export", str(run), "--out", str(tmp_path / "policy.safetensors")]) == 0
    (tmp_path / "policy.json").unlink()
    assert [volery.load_policy(path).action_repeat for path in (run, tmp_path / "policy.safetensors")] == [3, 3]


def test_a_mask_that_allows_nothing_is_refused(tmp_path):
    train_briefly(tmp_path, "dqn", "simulators:Game", 2, env_kwargs={"where": "obs", "last": None}, eval={"every": 0})
    with pytest.raises(ValueError, match="allows no action"):
        volery.load_policy(tmp_path).act({"x": 0, "action_mask": [0, 0, 0]})
