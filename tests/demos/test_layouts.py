"""Each layout gives the transitions that the environment made, and never one across two episodes."""

import gymnasium as gym
import numpy as np
import pytest
from learning import spec_of

from volery.common.errors import UserError
from volery.demos.load import load_demos

LEVER = gym.spaces.Box(-2, 2, (1,))
SPEC = spec_of(gym.spaces.Box(-99, 99, (1,)), LEVER)
DISCRETE = spec_of(gym.spaces.Discrete(5), LEVER)
# The time limit is 3. Each episode is its observations, and whether it ends in a terminal.
EPISODES = [
    ([0.5, 1.5, 2.5], True),
    ([10.5, 11.5, 12.5, 13.5], False),
    ([20.5, 21.5], True),
    ([30.5, 31.5, 32.5], False),
]
WITHOUT_FINALS = [([0.5, 1.5, 1.5], True), ([10.5, 11.5, 12.5], False), ([20.5, 20.5], True), ([30.5, 31.5], False)]


def flat(episodes):
    last = np.concatenate([np.arange(len(seen) - 1) == len(seen) - 2 for seen, _ in episodes])
    terminal = np.concatenate([[end] * (len(seen) - 1) for seen, end in episodes])
    obs = np.concatenate([seen[:-1] for seen, _ in episodes])
    return {
        "observations": obs,
        "next_observations": np.concatenate([seen[1:] for seen, _ in episodes]),
        "actions": np.float32(obs / 64),
        "rewards": obs + 1,
        "terminals": last & terminal,
        "timeouts": last & ~terminal,
    }


@pytest.fixture
def load(tmp_path):
    def episodes(arrays, time_limit=3, spec=SPEC, **changes):
        np.savez(tmp_path / "demos.npz", **{name: x for name, x in (arrays | changes).items() if x is not None})
        rows = load_demos(str(tmp_path / "demos.npz"), spec, time_limit).rows
        obs, steps = rows["obs"].ravel(), np.flatnonzero(~rows["first"])
        np.testing.assert_allclose(rows["action"][steps, 0], obs[steps - 1] / 64, rtol=1e-6)
        np.testing.assert_allclose(rows["reward"][steps], obs[steps - 1] + 1, rtol=1e-6)
        last = np.append(rows["first"][1:], True)
        assert (rows["terminated"] ^ rows["truncated"]).tolist() == last.tolist()
        seen = [part.tolist() for part in np.split(obs, np.flatnonzero(rows["first"])[1:])]
        return list(zip(seen, rows["terminated"][last].tolist(), strict=True))

    return episodes


STEPS = flat(EPISODES)
OBS, DONES = STEPS["observations"], STEPS["terminals"] | STEPS["timeouts"]
ALL_OBS = np.concatenate([seen for seen, _ in EPISODES])
NO_FLAGS = {"terminals": None, "timeouts": None}
NOT_REAL = {
    "left out": None,
    "rolled": np.roll(OBS, -1),
    "last repeated": np.append(OBS[1:], OBS[-1]),
    "padded with zero": np.append(OBS[1:], 0),
    "final one added": np.append(OBS[1:], 32.5),
    "each episode rolled": np.concatenate([np.roll(seen[:-1], -1) for seen, _ in EPISODES]),
    "each half rolled": np.append(np.roll(OBS[:5], -1), np.roll(OBS[5:], -1)),
}


@pytest.mark.parametrize("how", NOT_REAL)
def test_a_step_without_its_next_observation_is_kept_only_if_terminal(how, load):
    assert load(STEPS, next_observations=NOT_REAL[how]) == WITHOUT_FINALS


@pytest.mark.parametrize("how", ["left out", "rolled"])
@pytest.mark.parametrize(
    "flags",
    [
        NO_FLAGS | {"dones": np.append(DONES[:-1], False)},
        {"timeouts": None, "episode_starts": np.roll(DONES, 1)},
    ],
)
def test_other_ways_to_flag_the_ends(how, flags, load):
    assert load(STEPS | flags, next_observations=NOT_REAL[how]) == WITHOUT_FINALS


@pytest.mark.parametrize("how", ["left out", "rolled", "last repeated", "padded with zero", "final one added"])
@pytest.mark.parametrize("terminals", [STEPS["terminals"], np.zeros(8, bool), np.arange(8) == 7])
def test_an_episode_longer_than_the_time_limit_is_refused(how, terminals, load):
    with pytest.raises(UserError, match=r"time limit is 3.*\nSet terminals or timeouts"):
        load(STEPS, next_observations=NOT_REAL[how], terminals=terminals, timeouts=None)


@pytest.mark.parametrize("how", ["left out", "rolled", "last repeated", "padded with zero"])
def test_without_flags_or_a_time_limit_the_ends_are_unknown(how, load):
    with pytest.raises(UserError, match="unknown where its episodes end"):
        load(STEPS, None, next_observations=NOT_REAL[how], terminals=np.zeros(8), timeouts=None)


def test_an_episode_of_one_timed_out_step_is_left_out(load):
    episodes = [([1.5, 2.5], False), ([3.5, 4.5, 5.5], False)]
    assert load(flat(episodes), next_observations=None) == [([3.5, 4.5], False)]
    with pytest.raises(UserError, match="no step whose next observation is known"):
        load(flat(episodes[:1]), next_observations=None)


def test_flagged_episodes_of_a_longer_time_limit(load):
    assert load(STEPS, 1) == EPISODES
    assert load(STEPS, 1, next_observations=None) == WITHOUT_FINALS


def test_the_imitation_librarys_trajectories(load):
    arrays = {"obs": ALL_OBS, "acts": STEPS["actions"], "rews": STEPS["rewards"], "indices": [2, 5, 6]}
    arrays |= {"infos": np.array([{}] * 8), "terminal": [True, True, True, False]}  # true at the time limit too
    assert load(arrays) == EPISODES
    assert load(arrays, None, terminal=[True, False, True, False]) == EPISODES
    for changes, words in [
        ({"indices": [0, 2, 5]}, "indices do not split"),
        ({"indices": [2, 6, 5]}, "indices do not split"),
        ({"terminal": [True] * 3}, "3 rows of terminal, but 4 episodes"),
        ({"terminal": None}, "does not say whether"),
        ({"obs": ALL_OBS[:-1]}, "11 rows of obs, but 8 actions in 4 episodes"),
    ]:
        with pytest.raises(UserError, match=words):
            load(arrays | changes)


def test_final_observations_among_the_others(load):
    assert load(STEPS, observations=ALL_OBS, next_observations=None) == EPISODES
    one = flat(EPISODES[1:2]) | {"observations": EPISODES[1][0], "next_observations": None}
    assert load(one) == load(one | NO_FLAGS) == load(one | NO_FLAGS, 2, indices=[], terminal=False) == EPISODES[1:2]
    joined = STEPS | {"observations": np.append(OBS, 32.5), "next_observations": None}
    with pytest.raises(UserError, match="9 rows of obs, but 8 actions in 4 episodes"):
        load(joined)
    with pytest.raises(UserError, match="time limit is 3"):
        load(joined | NO_FLAGS)


def test_episode_starts_alone_do_only_for_episodes_of_the_time_limit(load):
    full = flat([EPISODES[1]] * 2) | NO_FLAGS | {"next_observations": None}
    assert load(full, episode_starts=np.arange(6) % 3 == 0) == [WITHOUT_FINALS[1]] * 2
    with pytest.raises(UserError, match="does not say whether"):
        load(STEPS | NO_FLAGS, next_observations=None, episode_starts=np.roll(DONES, 1))


@pytest.mark.parametrize("shape", [(2, 3), (2, 4), (1, 4)])
def test_an_axis_of_episodes_is_refused(shape, load):
    with pytest.raises(UserError, match=r"\[episodes, steps, ...\]"):
        load({"obs": np.zeros((*shape, 1)), "acts": np.zeros((shape[0], 3, 1)), "dones": np.zeros((shape[0], 3))})


def test_a_vector_environments_reset_steps_are_refused(load):
    with pytest.raises(UserError, match="vector environment's reset"):
        load(STEPS, next_observations=NOT_REAL["rolled"], rewards=np.append(True, ~DONES[:-1]))


@pytest.mark.parametrize(
    "episodes",
    [
        [([0, 0, 0, 0], False)] * 30,
        [([0, 0], False)] * 30,
        [([0, 0], False)],
        [([0, 1, 0, 1, 0], False)] * 30,
        [([0, 1, 2, 1], False), ([1, 2, 1, 3], False)],
        [([0, 1, 2, 0], False), ([0, 1, 3], True), ([0, 2, 2, 4], False)],
    ],
)
def test_a_final_observation_may_be_the_next_first_by_chance(episodes, load):
    assert load(flat(episodes), spec=DISCRETE) == episodes


def test_shifted_discrete_observations_are_found(load):
    episodes = [(seen, False) for seen in np.random.default_rng(0).integers(3, size=(20, 4)).tolist()]
    steps = flat(episodes)
    assert load(steps, spec=DISCRETE) == episodes
    rolled = load(steps, spec=DISCRETE, next_observations=np.roll(steps["observations"], -1))
    assert rolled == [(seen[:-1], False) for seen, _ in episodes]


def test_states_and_next_states_saved_at_different_precisions(load):
    spec = SPEC.model_copy(
        update={"observation": {"obs": SPEC.observation["obs"].model_copy(update={"dtype": "float64"})}}
    )
    steps = flat([([0.1, 0.2, 0.3], True)])
    assert load(steps, spec=spec, observations=np.float32(steps["observations"])) == [
        ([float(np.float32(0.1)), 0.2, 0.3], True)
    ]


def test_a_shift_of_most_episodes_that_share_their_first_observation(load):
    episodes = [([0, 0.5 + number, 20.5 + number], False) for number in range(4)]
    steps = flat(episodes)
    shifted = np.append(steps["observations"][1:], 23.5)
    shifted[3] = 21.5  # where two files were joined
    expected = [(seen if number % 2 else seen[:-1], False) for number, (seen, _) in enumerate(episodes)]
    assert load(steps, next_observations=shifted) == expected


def test_discrete_observations_that_may_be_shifted_must_keep_to_the_time_limit(load):
    steps = flat([([0, 1, 0, 1, 1, 0, 0], True), ([0, 1, 1], True)])
    with pytest.raises(UserError, match="time limit is 3"):
        load(steps, spec=DISCRETE)
