"""Push a sliding puck onto a target, and stop it there."""

from typing import ClassVar

import gymnasium as gym
import numpy as np


class Puck(gym.Env):
    metadata: ClassVar = {"render_modes": ["rgb_array"], "render_fps": 10}

    def __init__(self, render_mode=None):
        self.render_mode = render_mode
        self.observation_space = gym.spaces.Box(-1, 1, (6,), np.float32)  # position, velocity, target
        self.action_space = gym.spaces.Box(-2, 2, (2,), np.float32)  # acceleration, in m/s²

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.target = self.np_random.uniform(-0.8, 0.8, (2, 2))
        self.velocity = np.zeros(2)
        return self._observe(), {}

    def step(self, action):
        self.velocity = np.clip(self.velocity + 0.1 * action, -1, 1)
        self.position = np.clip(self.position + 0.1 * self.velocity, -1, 1)
        distance = float(np.linalg.norm(self.position - self.target))
        return self._observe(), -distance, False, False, {"distance": distance, "is_success": distance < 0.1}

    def render(self):
        x, y = np.meshgrid(np.linspace(-1, 1, 192), np.linspace(1, -1, 192))
        image = np.full((192, 192, 3), 235, np.uint8)
        image[np.hypot(x - self.target[0], y - self.target[1]) < 0.16] = 120, 200, 120
        image[np.hypot(x - self.position[0], y - self.position[1]) < 0.06] = 30, 60, 160
        return image

    def _observe(self):
        return np.concatenate([self.position, self.velocity, self.target], dtype=np.float32)


gym.register("Puck-v0", entry_point=Puck, max_episode_steps=50)
