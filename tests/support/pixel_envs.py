"""Small environments with images."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Recall(gym.Env):
    """A spot shows left, in the middle or right, and then the screen is dark. The second action must say where it was.

    The best return is 0. Without the earlier frame it is -2/3 at most.
    """

    def __init__(self, continuous=False):
        self.continuous = continuous
        self.observation_space = spaces.Box(0, 255, (16, 16, 3) if continuous else (1, 16, 16), np.uint8)
        self.action_space = spaces.Box(-2, 2, (1,)) if continuous else spaces.Discrete(3, start=-1)

    def frame(self, place=None):
        image = np.zeros((16, 16), np.uint8)
        if place is not None:
            image[6:10, 6 + 5 * place : 10 + 5 * place] = 255
        return image[..., None].repeat(3, 2) if self.continuous else image[None]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.is_dark = int(self.np_random.integers(-1, 2)), False
        return self.frame(self.place), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        if not self.is_dark:
            self.is_dark = True
            return self.frame(), 0.0, False, False, {}
        return self.frame(), -float(np.square(action - self.place).sum()), True, False, {}


class Constant(gym.Env):
    """Always the same image."""

    action_space = spaces.Discrete(2)

    def __init__(self, shape=(16, 16), high=255):
        self.observation_space = spaces.Box(0, high, shape, np.uint8)

    def reset(self, *, seed=None, options=None):
        return np.full(self.observation_space.shape, 9, np.uint8), {}

    def step(self, action):
        return self.reset()[0], 1.0, False, False, {}
