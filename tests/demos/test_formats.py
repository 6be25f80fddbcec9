"""Every way of giving the same demonstrations gives the same rows."""

import json
import warnings

import gymnasium as gym
import minari
import numpy as np
import pytest
from gymnasium.vector.utils import concatenate, create_empty_array
from inline import train_counting
from learning import spec_of
from minari.data_collector import EpisodeBuffer
from toy_envs import Nested

from volery.actors.env_factory import EnvFactory
from volery.cli.main import main
from volery.common.errors import UserError
from volery.demos.load import load_demos

SPEC = spec_of(gym.spaces.Box(-99, 99, (1,)), gym.spaces.Box(-2, 2, (1,)))
# Into a terminal; up to the time limit of 3; cut off without a flag; and unfinished.
STEPS = {
    "states": np.array([0, 1, 10, 11, 12, 20, 30.0])[:, None],
    "actions": np.linspace(-2, 2, 7),
    "next_states": np.array([1, 2, 11, 12, 13, 21, 31.0])[:, None],
    "dones": np.array([0, 1, 0, 0, 1, 0, 0.0]),
}


def appended(path, *arrays):
    with path.open("ab") as file:
        for array in arrays:
            np.save(file, array)


@pytest.mark.parametrize("form", ["npz", "unnamed", "mixed", "two flags", "dones and timeouts", "one npy", "folder"])
def test_numpy_files(form, tmp_path):
    path, halves = tmp_path / "my démos.npz", (slice(3), slice(3, None))
    if form == "npz":
        np.savez_compressed(path, notes=["unused"], **{name.upper(): array for name, array in STEPS.items()})
    elif form == "unnamed":
        np.savez(path, *STEPS.values())
    elif form == "mixed":
        np.savez(path, *STEPS.values(), notes=["unused"])
    elif form == "dones and timeouts":
        np.savez(path, **STEPS, timeouts=np.arange(7) == 4)
    elif form == "two flags":
        flags = {"terminals": np.arange(7) == 1, "timeouts": np.arange(7) == 4}
        np.savez(path, observations=STEPS["states"], actions=STEPS["actions"], next_obs=STEPS["next_states"], **flags)
    elif form == "one npy":
        appended(path := tmp_path / "all.npy", *(array[half] for half in halves for array in STEPS.values()))
    else:
        for name, array in STEPS.items():
            appended((path := tmp_path) / f"{name}.npy", *(array[half] for half in halves))
    demos = load_demos(str(path), SPEC, time_limit=3)
    assert demos.rows["obs"][:, 0].tolist() == [0, 1, 2, 10, 11, 12, 13, 20, 21, 30, 31]
    flagged = {name: np.flatnonzero(demos.rows[name]).tolist() for name in ("first", "terminated", "truncated")}
    assert flagged == {"first": [0, 3, 7, 9], "terminated": [2], "truncated": [6, 8, 10]}
    np.testing.assert_allclose(demos.rows["action"][~demos.rows["first"], 0], STEPS["actions"], atol=1e-6)
    assert (demos.steps, demos.has_rewards) == (7, False)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"states": np.zeros((7, 3))}, r"each obs has the shape \(3,\), but the environment's has \(1,\)"),
        ({"next_states": np.zeros((6, 1))}, "6 rows of next_obs, but 7 actions"),
        ({"actions": np.arange(7.0)}, "the action of step 3 is 3, outside the bounds -2 to 2"),
        ({"states": np.full(7, np.nan)}, "its obs holds a NaN"),
        ({"dones": np.full(7, 0.5)}, "its ended holds 0.5"),
        ({"dones": None}, "it has no end flags"),
        ({"obs": STEPS["states"]}, "both states and obs"),
        ({"states": np.array([print] * 7)}, "pickled objects"),
        ({name: array[:0] for name, array in STEPS.items()}, "holds no step"),
    ],
)
def test_what_does_not_fit_is_named(changes, words, tmp_path):
    np.savez(tmp_path / "bad.npz", **{name: array for name, array in (STEPS | changes).items() if array is not None})
    with pytest.raises(UserError, match=f"bad.npz: .*{words}"):
        load_demos(str(tmp_path / "bad.npz"), SPEC, None)


def test_five_unnamed_arrays_are_ambiguous(tmp_path):
    np.savez(tmp_path / "five.npz", *STEPS.values(), np.ones(7))
    with pytest.raises(UserError, match="5 arrays without a name"):
        load_demos(str(tmp_path / "five.npz"), SPEC, None)


def test_an_action_that_its_own_mask_forbids_is_named(tmp_path):
    spec = EnvFactory("policy_envs:Forbidding", {"parts": [2, 3]}).probe().spec
    masks = np.array([[1, 0, 0, 0, 1], [0, 1, 1, 0, 0], [1, 0, 0, 1, 0]])
    steps = {"states/action_mask": masks[:-1], "next_states/action_mask": masks[1:], "dones": [0, 1]}
    steps |= {"states/x": np.zeros(2), "next_states/x": np.zeros(2)}
    np.savez(tmp_path / "good.npz", actions=[[-1, 1], [0, -1]], **steps)
    assert load_demos(str(tmp_path / "good.npz"), spec, None).steps == 2
    np.savez(tmp_path / "bad.npz", actions=[[-1, 1], [0, 0]], **steps)
    with pytest.raises(UserError, match="the action of step 1 is forbidden"):
        load_demos(str(tmp_path / "bad.npz"), spec, None)


@pytest.mark.parametrize("name", ["cut.npy", "cut.npz", "demos.pkl"])
def test_a_damaged_file_is_refused(name, tmp_path):
    appended(path := tmp_path / name, *STEPS.values())
    path.write_bytes(path.read_bytes()[:-3])
    with pytest.raises(UserError, match=r"cannot be read|is damaged"):
        load_demos(str(path), SPEC, None)


def test_record_writes_the_episodes_that_eval_plays(tmp_path, capsys):
    train_counting(run := tmp_path / "run", 22, eval={"every": 0, "max_episode_steps": 6})
    capsys.readouterr()
    assert main(["eval", str(run), "--episodes", "5", "--json"]) == 0
    played = json.loads(capsys.readouterr().out)
    assert main(["record", str(run), "--episodes", "5", "--out", str(tmp_path / "demos")]) == 0
    rows = load_demos(str(tmp_path / "demos"), EnvFactory("toy_envs:Counting").probe().spec, None).rows
    assert np.add.reduceat(rows["reward"], np.flatnonzero(rows["first"])).tolist() == played["returns"]
    assert rows["obs"][rows["terminated"] | rows["truncated"], 2].tolist() == played["lengths"]
    np.testing.assert_array_equal(rows["action"], rows["obs"][:, 4:])
    with pytest.raises(UserError, match=r"its obs is float32 \(6,\), but here it is float32 \(1,\)"):
        load_demos(str(tmp_path / "demos"), SPEC, None)
    assert main(["record", str(run), "--out", str(run / "config.toml")]) == 2


def stacked(space, values):
    return concatenate(space, values, create_empty_array(space, len(values)))


def test_a_minari_dataset_by_its_id_and_by_its_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    env, seen, episodes = Nested(), [], []
    for number in range(2):
        seen += [env.observation_space.sample() for _ in range(4)]
        steps = {"rewards": [1.0] * 3, "terminations": [False] * 3, "truncations": [False, False, True]}
        actions = stacked(env.action_space, [env.action_space.sample() for _ in range(3)])
        observations = stacked(env.observation_space, seen[-4:])
        episodes.append(EpisodeBuffer(id=number, observations=observations, actions=actions, **steps))
    with warnings.catch_warnings(action="ignore"):
        spaces = {"observation_space": env.observation_space, "action_space": env.action_space}
        minari.create_dataset_from_buffers("nested/random-v0", episodes, **spaces)
    spec = EnvFactory("toy_envs:Nested").probe().spec
    for source in "minari:nested/random-v0", str(tmp_path / "nested" / "random-v0"):
        demos = load_demos(source, spec, None)
        assert (demos.episodes, demos.steps, np.flatnonzero(demos.rows["truncated"]).tolist()) == (2, 6, [3, 7])
        for name in spec.observation:
            np.testing.assert_array_equal(demos.rows[name], [spec.leaves(obs)[name] for obs in seen])
    with pytest.raises(UserError, match="minari download nested/other-v0"):
        load_demos("minari:nested/other-v0", spec, None)
