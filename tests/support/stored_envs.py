"""The environments of the run folders in tests/runs/fixtures. They must stay as they are."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Gauge(gym.Env):
    """Two float64 readings, of which one is tiny, and a small picture of the first. Five steps make an episode."""

    action_space = spaces.Discrete(2)

    def __init__(self, camera=False):
        self.camera = camera
        parts = [("level", spaces.Box(-9, 9, (1,), np.float64)), ("drift", spaces.Box(-1, 1, (1,), np.float64))]
        self.observation_space = spaces.Dict(parts + [("camera", spaces.Box(0, 255, (8, 8), np.uint8))] * camera)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self._observe(), {}

    def step(self, action):
        self.steps += 1
        reward = self.level * (2 * int(action) - 1)
        return self._observe(), reward, False, self.steps == 5, {}

    def _observe(self):
        self.level = self.np_random.uniform(-3, 3)
        obs = {"level": np.array([self.level]), "drift": self.np_random.normal(0, 1e-5, 1)}
        return obs | ({"camera": np.full((8, 8), int(40 + 10 * self.level), np.uint8)} if self.camera else {})
