"""A goal that random actions never find, and a curriculum that brings it within reach.

volery train ppo --env curriculum:Maze --steps 40000 --callback curriculum:move_away
"""

import gymnasium as gym
import numpy as np

FULL_DISTANCE, AXES = 20, 4


class Maze(gym.Env):
    """Walk to the goal on a grid of four dimensions. Only arriving is rewarded, and there is little time to spare."""

    observation_space = gym.spaces.Box(-1, 1, (AXES,))
    action_space = gym.spaces.Discrete(2 * AXES)

    def __init__(self):
        self.distance = FULL_DISTANCE

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        signs = self.np_random.choice([-1, 1], AXES)
        self.offset = signs * self.np_random.multinomial(self.distance, [1 / AXES] * AXES)
        self.steps_left = self.distance + 4
        return self.observe(), {}

    def step(self, action):
        self.offset[action // 2] += 1 if action % 2 else -1
        self.steps_left -= 1
        arrived = not self.offset.any()
        return self.observe(), float(arrived), arrived, self.steps_left == 0, {"is_success": arrived}

    def observe(self):
        return np.sign(self.offset).astype(np.float32)


def move_away(run):
    """It depends on the status alone, so it goes on from the right place after a resume."""
    progress = run.status.env_steps / run.status.steps
    run.set_env(distance=max(1, round(FULL_DISTANCE * progress**2)))
