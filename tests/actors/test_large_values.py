"""The largest float32, which sensors report for "no reading", never reaches the observation statistics."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

import volery
from volery.colocated.envs import _LeafReader
from volery.common.spec import TOO_LARGE, ArraySpec
from volery.runs.folder import RunFolder
from volery.runs.policies import read_policy


class Rangefinder(gym.Env):
    observation_space = spaces.Box(0, np.inf, (1,))
    action_space = spaces.Discrete(2)
    steps = 0

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.steps += 1
        reading = np.finfo(np.float32).max if self.steps == 15 else self.steps % 2
        return np.float32([reading]), 0.0, False, False, {}


def test_such_a_step_is_a_bad_step(tmp_path, capsys):
    settings = {"algo": {"round_steps": 32, "width": 8}, "actors": {"count": 1, "envs": 1}, "eval": {"every": 0}}
    volery.train("reinforce", Rangefinder, steps=32, run_dir=tmp_path, runtime="inline", **settings)
    assert f"step 15 of its episode: obs {TOO_LARGE}" in capsys.readouterr().err
    weights = read_policy(RunFolder.at(tmp_path).policy("latest"))[1]
    assert weights["encoder.normalizer.variance"] == pytest.approx(0.25, abs=0.01)


@pytest.mark.parametrize(
    ("dtype", "large", "invalid"),
    [("float16", 6e4, [2, 3]), ("float32", 3e38, [1, 2, 3]), ("float64", 1e99, [1, 2, 3])],
)
def test_arrays_and_tensors_have_the_same_invalid_rows(dtype, large, invalid):
    leaf, checks = ArraySpec(shape=(2,), dtype=dtype), {}
    batch = np.array([[1, -6e4], [0, -large], [np.nan, 0], [0, -np.inf]], dtype)
    _LeafReader("obs", leaf, 4, torch.device("cpu")).read(torch.from_numpy(batch), checks)
    assert leaf.invalid_rows(batch).tolist() == invalid
    for row, value in enumerate(batch):
        failed = [problem for problem, passed in checks.items() if not passed[row]]
        assert failed == [f"obs {leaf.problem(value)}"] * (row in invalid)
