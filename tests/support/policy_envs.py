"""Small tasks that need memory, a mask or several rewards."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Cue(gym.Env):
    """The first observation shows a side, and after `delay` blank ones the last action must name it.

    The best return is 1. Without memory it is 0.5 on average.
    """

    observation_space = spaces.Box(-1, 1, (2,))
    action_space = spaces.Discrete(2)

    def __init__(self, delay=3):
        self.delay = delay

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.side, self.steps = int(self.np_random.integers(2)), 0
        return np.float32([2 * self.side - 1, 0]), {}

    def step(self, action):
        self.steps += 1
        over = self.steps > self.delay
        return np.float32([0, self.steps == self.delay]), float(over and action == self.side), over, False, {}


class Forbidding(gym.Env):
    """Higher actions pay more, and a forbidden one raises. `where` the mask is: obs, info or method."""

    def __init__(self, where="obs", parts=(4,)):
        self.where, self.parts = where, parts
        self.action_space = (
            spaces.MultiDiscrete(parts, start=[-1] * len(parts)) if parts[1:] else spaces.Discrete(*parts)
        )
        plain = spaces.Box(0, 1, (1,))
        self.observation_space = (
            spaces.Dict(x=plain, action_mask=spaces.MultiBinary(sum(parts))) if where == "obs" else plain
        )
        if where == "method":
            self.action_masks = lambda: self.masks

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self._observe()

    def step(self, action):
        chosen = np.ravel(action - self.action_space.start)
        assert all(mask[choice] for mask, choice in zip(self.masks, chosen, strict=True)), "a forbidden action"
        reward = sum(float(choice - np.flatnonzero(mask)[-1]) for mask, choice in zip(self.masks, chosen, strict=True))
        self.steps += 1
        obs, info = self._observe()
        return obs, reward, False, self.steps == 4, info

    def _observe(self):
        self.masks = [self.np_random.permutation(size) < self.np_random.integers(1, size) for size in self.parts]
        mask, x = np.concatenate(self.masks), np.zeros(1, np.float32)
        return {"x": x, "action_mask": mask} if self.where == "obs" else x, {
            "action_mask": mask
        } if self.where == "info" else {}


def forbidding_vector(num_envs):
    return gym.vector.SyncVectorEnv([lambda: Forbidding("method")] * num_envs)


def mask_in_parts():
    env = Forbidding(parts=(2, 3))
    env.observation_space["action_mask"] = spaces.Tuple([spaces.MultiBinary(2), spaces.MultiBinary(3)])
    return env


def mask_as_an_array():
    env = Forbidding("method")
    env.action_masks = np.ones(4)
    return env


def forbidding_with_frames(render_mode):
    return Forbidding()


class TwoWishes(gym.Env):
    """The first of two steps decides: the environment pays at once for -1, and `later` pays on the second for +1."""

    observation_space = spaces.Box(-9, 9, (2,))
    action_space = spaces.Box(-np.inf, np.inf, (1,))

    def reset(self, *, seed=None, options=None):
        self.first = None
        return np.zeros(2, np.float32), {}

    def step(self, action):
        if self.first is not None:
            return np.zeros(2, np.float32), 0.0, True, False, {"later": -((self.first - 1) ** 2)}
        self.first = float(action[0])
        return np.float32([1, np.clip(self.first, -9, 9)]), -((self.first + 1) ** 2), False, False, {}


class NoisyReward(gym.RewardWrapper):
    def reward(self, reward):
        return np.random.default_rng().normal(0, 100)
