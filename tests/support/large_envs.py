"""Environments for the estimate of memory."""

import gymnasium as gym
import numpy as np


class Heavy(gym.Env):
    """Its episodes end by termination, so their length is not declared."""

    action_space = gym.spaces.Discrete(2)

    def __init__(self, megabytes=0, episode_steps=1, features=1000):
        self.observation_space = gym.spaces.Box(0, 1, (features,))
        self._ballast, self._episode_steps = np.ones(megabytes * 10**6, np.uint8), episode_steps
        self._untouched = np.zeros(2 * megabytes * 10**6, np.uint8)

    def reset(self, *, seed=None, options=None):
        self._steps = 0
        return np.zeros(self.observation_space.shape, np.float32), {}

    def step(self, action):
        self._steps += 1
        return np.zeros(self.observation_space.shape, np.float32), 0.0, self._steps >= self._episode_steps, False, {}


class Camera(gym.Env):
    observation_space = gym.spaces.Box(0, 255, (40, 40, 3), np.uint8)

    def __init__(self, discrete):
        self.action_space = gym.spaces.Discrete(2) if discrete else gym.spaces.Box(-1, 1, (2,))
