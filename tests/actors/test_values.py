"""What an environment gives is stored as it is, or named as a fault."""

import contextlib

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from inline import train_briefly
from learning import spec_of

import volery
from volery.actors.env_factory import EnvFactory
from volery.actors.envs import make_envs
from volery.common.errors import UserError
from volery.common.spec import MASK_COLUMN


def results(name, steps, count=1, action_mask="auto", **kwargs):
    source = EnvFactory(f"simulators:{name}", kwargs, action_mask=action_mask)
    spec = source.probe().spec
    with contextlib.closing(make_envs(source, spec, count, training=True)) as envs:
        envs.reset(list(range(count)))
        return [envs.step(spec.action.zeros(count)) for _ in range(steps)]


@pytest.mark.parametrize(
    ("space", "value", "words"),
    [
        (spaces.Box(0, 255, (1,), np.uint8), np.array([300]), "300, which is not a valid uint8"),
        (spaces.Box(0, 255, (1,), np.uint8), [-1], "-1, which is not a valid uint8"),
        (spaces.Box(0, 1, (1,), np.int64), [0.9], "0.9, which is not a valid int64"),
        (spaces.Box(0, 1, (1,), np.int64), [np.nan], "nan, which is not a valid int64"),
        (spaces.Box(0, 1, (1,), bool), [0.5], "0.5, which is not a valid bool"),
        (spaces.Discrete(3), 1.5, "1.5, which is not a valid int64"),
        (spaces.Box(0, 1, (1,)), [1j], "not real numbers"),
        (spaces.Box(0, 1, (32, 32, 3)), np.full((32, 32, 3), 40, np.uint8), "from 40 to 40, but its space from 0 to 1"),
        (spaces.Box(0, 1, (32, 32, 3)), np.full((32, 32, 3), -0.5), "but its space from 0 to 1"),
        (spaces.Box(0, 255, (32, 32), np.uint8), np.full((32, 32), 4000), "but its space from 0 to 255"),
        (spaces.Box(0, 5, (32, 32)), np.full((32, 32), 1500.0), "but its space from 0 to 5"),
    ],
)
def test_a_value_that_its_space_cannot_hold_is_not_changed_to_fit(space, value, words):
    with pytest.raises(ValueError, match=words):
        spec_of(space).leaves(value)


def test_what_fits_is_kept_exactly():
    assert spec_of(spaces.Discrete(3)).leaves(2.0)["obs"] == 2
    assert spec_of(spaces.Box(0, 1e7, (1,), np.float64)).leaves([5_400_000.01])["obs"] == 5_400_000.01
    assert spec_of(spaces.Box(0, 1, (32, 32, 3))).leaves(np.full((32, 32, 3), 1.001))["obs"].min() == 255


def test_a_float32_space_that_would_round_its_values_away_is_refused():
    assert results("Rounded", 200, offset=5_400_000, unit=100.1)[-1].stepped
    with pytest.raises(UserError, match=r"(?s)around 5,400,000.*dtype=np.float64"):
        results("Rounded", 200, offset=5_400_000, unit=0.01)


def test_a_final_observation_survives_a_reset_into_the_same_array():
    assert [each.final_obs["obs"][1, 0] for each in results("counters", 6, 2)] == [1, 2, 3, 1, 2, 3]


def test_where_it_cannot_the_vector_env_is_refused():
    with pytest.raises(UserError, match="always the first observation of the next episode"):
        results("counters", 20, 2, kind="AsyncVectorEnv")


def test_an_undeclared_autoreset_mode_is_refused_with_the_line_to_add():
    with pytest.raises(UserError, match=r'metadata = \{"autoreset_mode": gymnasium.vector.AutoresetMode.NEXT_STEP\}'):
        results("Clocks", 1, declared=None, real="Silent")


def test_a_next_step_env_that_never_resets_is_refused():
    with pytest.raises(UserError, match="which is only to reset it, ends an episode"):
        results("Clocks", 4, declared="NextStep", real="Disabled")


def test_a_nan_is_no_end_of_an_episode():
    assert results("Counter", 3, terminal=np.nan)[-1].problems == {0: "terminated is nan"}


def test_atari_declares_no_mode_for_other_vector_envs(monkeypatch):
    monkeypatch.setattr(gym.vector.VectorEnv, "metadata", {})
    EnvFactory("ALE/Pong-v5").probe()
    assert gym.vector.VectorEnv.metadata == {}


@pytest.mark.parametrize("name", ["NormalizeObservation", "NormalizeReward"])
@pytest.mark.parametrize("place", ["around", "around a vector", "held", "SyncVectorEnv", "AsyncVectorEnv"])
def test_a_normalising_wrapper_is_refused_wherever_it_is(name, place):
    source = {
        "around": EnvFactory("simulators:Counter", wrappers=({"name": f"gymnasium.wrappers:{name}"},)),
        "held": EnvFactory("simulators:Holder", {"wrapper": name}),
        "around a vector": EnvFactory(
            "simulators:counters", {"mode": "NextStep"}, wrappers=({"name": f"gymnasium.wrappers.vector:{name}"},)
        ),
    }.get(place, EnvFactory("simulators:counters", {"kind": place, "wrapper": name}))
    with pytest.raises(UserError, match=f"wrapped in {name}"):
        source.probe()


@pytest.mark.parametrize("where", ["info", "method", "obs"])
@pytest.mark.parametrize("last", [None, [], [0, 0, 0]])
@pytest.mark.parametrize("end", ["terminated", "truncated"])
def test_a_game_s_last_step_needs_no_mask(where, last, end):
    final = results("Game", 3, action_mask="info" if where == "info" else "auto", where=where, last=last, end=end)[-1]
    assert (final.stepped[0], final.reward[0], final.obs[MASK_COLUMN][0].tolist()) == (True, 1, [1, 0, 1])
    assert end == "terminated" or final.final_obs[MASK_COLUMN].all(), "it is bootstrapped from"


@pytest.mark.parametrize("end", ["terminated", "truncated"])
def test_a_finished_game_may_raise_when_asked_for_its_mask(end):
    assert results("Game", 3, where="method", last="raises", end=end)[-1].final_obs[MASK_COLUMN].all()


def test_a_negative_number_in_an_observed_mask_is_refused(monkeypatch):
    monkeypatch.setattr("simulators.Game._mask", lambda _: np.int8([1, -1, 0]))
    with pytest.raises(UserError, match="action_mask holds -1"):
        results("Game", 1, where="obs", last=None)


@pytest.mark.parametrize("where", ["method", "obs"])
def test_a_mask_that_allows_nothing_is_refused_before_the_end(where):
    with pytest.raises(UserError, match="allows no action, but its episode has not ended"):
        results("Game", 1, where=where, last=None, stuck=True)


@pytest.mark.slow
@pytest.mark.parametrize("env", ["Counter", "counters"])
def test_a_reward_stream_may_be_sparse_but_not_misspelt_or_nan(env, tmp_path):
    def train(key, steps=192, **kwargs):
        settings = {"env_kwargs": kwargs, "actors": {"count": 1, "envs": 2}}
        return train_briefly(
            tmp_path / key, "ppo", f"simulators:{env}", steps, {"reward_streams": {key: {}}}, **settings
        )

    assert train("bonus", length=50).state == "finished"
    with pytest.raises(volery.RunFailed, match=r"has not appeared in any step's info\. Did you mean bonus\?"):
        train("bonsu", 2000)
    with pytest.raises(volery.RunFailed, match="prize was to be learned from, but no info had a number under it"):
        train("prize")
    source = EnvFactory(f"simulators:{env}", {"length": 1, "bonus": "nan"}, reward_keys=("bonus",))
    (envs := make_envs(source, source.probe().spec, 1, training=True)).reset([0])
    assert "the reward info['bonus'] is" in envs.step(np.zeros(1, int)).problems[0]
