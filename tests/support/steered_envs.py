"""Environments and callbacks for the tests of steering a run."""

import time

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Dial(gym.Env):
    """Its one step pays `level`, and the observation shows the level at the reset."""

    observation_space = spaces.Box(-np.inf, np.inf, (1,))
    action_space = spaces.Box(-1, 1, (1,))

    def __init__(self, level=0, delay=0.0, render_mode=None):
        self.level, self.delay = level, delay

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.float32([self.level]), {}

    def step(self, action):
        time.sleep(self.delay)
        return np.float32([self.level]), float(self.level), True, False, {"is_success": self.level > 1}

    def render(self):
        return np.zeros((16, 16, 3), np.uint8)


def raise_level(run):
    if run.status.env_steps >= 30 and not run.status.env_values:
        run.set_env(level=7)
