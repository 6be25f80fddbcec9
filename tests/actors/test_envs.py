"""Environments, from their id to the rows that are stored."""

import gymnasium as gym
import numpy as np
import pytest
from toy_envs import Counting, Nested

from volery.actors.env_factory import EnvFactory
from volery.actors.envs import SerialEnvs, make_envs
from volery.actors.episodes import EpisodeTracker
from volery.actors.evaluator import Evaluation, EvaluationSettings
from volery.actors.vector_adapter import VectorEnvAdapter
from volery.actors.writer import RowWriter
from volery.common.chunk import concatenate
from volery.common.errors import RunFailed, UserError

SPEC = EnvFactory("toy_envs:Counting-v0").probe().spec


class Follower:
    """An agent whose action depends on the observation alone."""

    def act(self, obs, first, explore):
        return np.stack([300 + obs["obs"][:, 3] % 200, obs["obs"][:, 2] / 1000], axis=1).astype(np.float32)


def streams_of(envs, vector_steps):
    writer, result = RowWriter(envs.count), envs.reset([10 + i for i in range(envs.count)])
    parts = [writer.rows(result, SPEC.action.zeros(envs.count), 0)]
    for _ in range(vector_steps):
        actions = Follower().act(result.obs, result.is_first, None)
        result = envs.step(actions)
        parts.append(writer.rows(result, actions, 0))
    rows = concatenate(parts)
    return [{name: column[rows["env"] == env] for name, column in rows.items()} for env in range(envs.count)]


@pytest.mark.parametrize("mode", ["NEXT_STEP", "SAME_STEP", "DISABLED"])
def test_every_autoreset_mode_gives_the_same_rows_as_single_envs(mode):
    expected = streams_of(make_envs(EnvFactory("toy_envs:Counting"), SPEC, 3), 100)
    actual = streams_of(make_envs(EnvFactory("toy_envs:counting_vector", {"mode": mode}), SPEC, 3), 100)
    for ours, theirs in zip(expected, actual, strict=True):
        assert ours["terminated"][:100].any()
        assert ours["truncated"][:100].any()
        np.testing.assert_equal({k: v[:100] for k, v in theirs.items()}, {k: v[:100] for k, v in ours.items()})


def test_a_native_vector_env_stores_no_reset_as_a_step():
    spec = EnvFactory("CartPole-v1").probe().spec
    envs = VectorEnvAdapter(gym.make_vec("CartPole-v1", 4, vectorization_mode="vector_entry_point"), spec)
    envs.reset([0])
    results = [envs.step(np.ones(4, np.int64)) for _ in range(50)]
    assert sum(result.is_first.sum() for result in results) >= 12
    assert all((result.reward[result.stepped] == 1).all() for result in results)


@pytest.mark.parametrize(
    ("fault", "words"),
    [("nan", "obs holds a NaN"), ("inf_reward", "reward is inf"), ("shape", r"obs has the shape (3,), not (6,)")],
)
def test_a_bad_number_resets_that_env_alone_and_is_named(fault, words):
    def make():
        return SerialEnvs([Counting(endless=True), Counting(endless=True, fault=fault, at=4)], SPEC)

    healthy, faulty = streams_of(make(), 6)
    assert healthy["counted"].sum() == 6
    assert faulty["obs"][:, 2].tolist() == [0, 1, 2, 3, 0, 1, 2]
    assert faulty["first"].tolist() == [True, False, False, False, True, False, False]

    envs, episodes = make(), EpisodeTracker("Counting", 2)
    envs.reset([0, 1])
    for _ in range(6):
        episodes.add(envs.step(np.array([[400, 0]] * 2, np.float32)))
    assert (episodes.bad_steps, episodes.last_bad_step[:42]) == (
        1,
        "Counting, env 1, step 4 of its episode: " + words[:2],
    )
    assert words in episodes.last_bad_step


def test_a_bad_number_in_a_vector_env_is_not_stored():
    source = EnvFactory("toy_envs:counting_vector", {"mode": "NEXT_STEP", "fault": "nan", "at": 3, "endless": True})
    for stream in streams_of(make_envs(source, SPEC, 2), 5):
        assert stream["obs"][:, 2].tolist() == [0, 1, 2, 0, 1, 2]


def test_a_bad_reset_is_tried_again_until_it_is_hopeless():
    class BadResets(Counting):
        def reset(self, **options):
            obs, info = super().reset(**options)
            return obs * np.nan if self.episode != 2 else obs, info

    envs, episodes = SerialEnvs([BadResets()], SPEC), EpisodeTracker("Counting", 1)
    results = [envs.reset([0]), *(envs.step(np.array([[400, 0]], np.float32)) for _ in range(50))]
    assert [result.is_first[0] for result in results[:3]] == [False, False, True]
    with pytest.raises(RunFailed, match="after a reset"):
        list(map(episodes.add, results))


@pytest.mark.parametrize("count", [1, 3, 8])
def test_a_trial_plays_the_same_whole_episodes_on_any_number_of_envs(count):
    spec = EnvFactory("Pendulum-v1").probe().spec

    class Still:
        def act(self, obs, first, explore):
            return np.zeros((len(first), 1), np.float32)

    trial = Evaluation(
        EvaluationSettings("Pendulum-v1", spec.action, 30),
        make_envs(EnvFactory("Pendulum-v1"), spec, count),
        Still(),
        5,
        7,
    )
    while not trial.finished:
        trial.step()
    env = gym.make("Pendulum-v1")
    for episode in range(5):
        env.reset(seed=7 + episode)
        assert trial.returns[episode] == pytest.approx(sum(env.step(np.zeros(1))[1] for _ in range(30)))
    assert trial.lengths == [30] * 5


def test_a_missing_simulator_comes_with_its_install_command(monkeypatch):
    def missing():
        raise gym.error.DependencyNotInstalled

    monkeypatch.setattr(gym.envs.registration, "load_env_creator", lambda _: missing())
    with pytest.raises(UserError, match=r'pip install "gymnasium\[mujoco\]"'):
        EnvFactory("HalfCheetah-v5").probe()


def test_a_category_outside_its_space_is_a_bad_number():
    class Stray(Nested):
        def step(self, action):
            obs, *rest = super().step(action)
            return obs | {"gears": np.array([0, 3])}, *rest

    envs = SerialEnvs([Nested(), Stray()], EnvFactory("toy_envs:Nested").probe().spec)
    envs.reset([0, 1])
    assert envs.step(np.zeros((2, 2, 2))).problems == {1: "obs/gears is outside its space"}


@pytest.mark.parametrize(
    "methods",
    [
        {"reset": lambda self: self.obs},
        {"reset": lambda self, seed=None: self.obs},
        {"step": lambda self, action: (self.obs, 0.0, False, {})},
    ],
)
def test_the_old_gym_api_is_named(methods):
    envs = SerialEnvs([type("Old", (Counting,), methods)()], SPEC)
    with pytest.raises(UserError, match="old Gym API"):
        envs.reset([0]) and envs.step(np.array([[400, 0]], np.float32))
