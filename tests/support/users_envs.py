"""Environments as users bring them: with every ordinary space, or with one usual mistake."""

import os
import random
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces

EVERYTHING = spaces.Dict(
    arm=spaces.Tuple((spaces.Box(-1, 1, (2, 2), np.float64), spaces.Discrete(3, start=-1))),
    clock=spaces.Box(0, 9, ()),
    eyes=spaces.Dict(
        left=spaces.Box(0, 255, (20, 30, 3), np.uint8),
        right=spaces.Box(-1, 1, (3, 12, 12), np.float64),
        depth=spaces.Box(0.5, 8, (40, 32)),
    ),
    flags=spaces.MultiBinary(2),
    gears=spaces.MultiDiscrete([2, 3], start=[1, -1]),
    ticks=spaces.Box(0, 5, (2,), np.int32),
)
PARTS = ["arm", "clock", "eyes/left", "eyes/right", "eyes/depth", "flags", "gears", "ticks"]
PER_KEY = {"eyes/left": {"size": 16, "grey": True}, "eyes/depth": {"size": 12}}
ACTIONS = {
    "box": spaces.Box(np.array([[300, -0.1], [0, 7]]), np.array([[500, 0.1], [1, 9]]), dtype=np.float64),
    "scalar": spaces.Box(-2, 2, ()),
    "discrete": spaces.Discrete(3, start=-1),
    "several": spaces.MultiDiscrete([2, 3], start=[5, -1]),
    "binary": spaces.MultiBinary(3),
}


class Everything(gym.Env):
    def __init__(self, actions="box", parts=PARTS):
        eyes = {key: space for key, space in EVERYTHING["eyes"].items() if f"eyes/{key}" in parts}
        kept = {key: space for key, space in EVERYTHING.items() if key in parts}
        self.observation_space = spaces.Dict(kept | ({"eyes": spaces.Dict(eyes)} if eyes else {}))
        self.action_space = ACTIONS[actions]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self._observe(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.steps += 1
        return self._observe(), float(np.sum(action)) / 500, False, self.steps == 5, {}

    def _observe(self):
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        return self.observation_space.sample()


class Flawed(gym.Env):
    """Sound, but for `flaw`. Episodes have four steps, and every second one is a success."""

    def __init__(self, flaw=None, home=None):
        self.flaw, self.episode = flaw, 0
        self.observation_space = spaces.Box(-1, 1, (2,))
        self.action_space = spaces.Box(-np.inf, np.inf, (1,)) if flaw == "unbounded" else spaces.Box(-1, 1, (1,))
        if flaw == "constructor" or (flaw == "here" and os.getpid() != home):
            raise OSError("the licence server said no")
        if flaw == "once":
            Path(home).touch(exist_ok=False)

    def reset(self, *, seed=None, options=None):
        if self.flaw == "reseeded" and seed is not None and self.episode:
            raise RuntimeError("already seeded")
        super().reset(seed=seed)
        self.steps, self.episode = 0, self.episode + 1
        obs = self.np_random.uniform(-1, 1, 2).astype(np.float32)
        if self.flaw == "unseeded":
            obs[0] = random.random()
        return obs if self.flaw == "old_reset" else (obs, {})

    def step(self, action):
        self.steps += 1
        obs, reward, over = np.zeros(2, np.float32), 1.0, self.steps == 4 and self.flaw != "endless"
        info = {"steps": self.steps, "word": "text"} | ({"is_success": np.True_} if over and self.episode % 2 else {})
        match self.flaw if self.steps == 3 else None:
            case "outside":
                obs[1] = 7
            case "nan":
                obs[0] = np.nan
            case "reward":
                reward = np.inf
            case "dtype":
                obs = obs.astype(np.float64)
            case "raise":
                raise KeyError("joint")
            case "old_step":
                return obs, reward, over, info
        return obs, reward, over, False, info


def flawed_vector(num_envs, mode):
    return gym.vector.SyncVectorEnv([Flawed] * num_envs, autoreset_mode=gym.vector.AutoresetMode[mode])


class Indexed(Flawed):
    """Holds a file named after its index, as a simulator would a port."""

    def __init__(self, folder, env_index):
        super().__init__()
        self.claim = Path(folder, str(env_index))
        self.claim.touch(exist_ok=False)
        Path(folder, f"seen-{env_index}").touch()

    def close(self):
        self.claim.unlink()


class Pendulum(Flawed):
    pass


class Paid(gym.RewardWrapper):
    def __init__(self, env, times=1.0, plus=0.0):
        super().__init__(env)
        self.times, self.plus = times, plus

    def reward(self, reward):
        return reward * self.times + self.plus


gym.register("Indexed-v0", Indexed)
