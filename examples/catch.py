"""Catch a falling ball, from pixels, in two looks. docs/translation.md trains a translator between them."""

import gymnasium as gym
import numpy as np

SIDE, FALL, MOVE, REACH = 32, 4, 4, 4
ROWS, COLUMNS = np.mgrid[:SIDE, :SIDE]
LOOKS = {  # the background, the ball, the paddle, and the strength of a camera's noise
    "sim": (np.full((SIDE, SIDE, 3), 20.0), (250, 250, 250), (40, 220, 60), 0),
    "real": (
        (150, 110, 70) + 25 * np.sin(ROWS / 1.5 + np.sin(COLUMNS / 5))[..., None],
        (30, 60, 200),
        (220, 40, 40),
        4,
    ),
}


class Catch(gym.Env):
    """The return is 1 if the paddle is under the ball when it lands, and 0 if not."""

    observation_space = gym.spaces.Box(0, 255, (SIDE, SIDE, 3), np.uint8)
    action_space = gym.spaces.Discrete(3)

    def __init__(self, look="sim"):
        self.background, self.ball_colour, self.paddle_colour, self.noise = LOOKS[look]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.height, (self.ball, self.paddle) = 2, self.np_random.integers(3, SIDE - 3, 2)
        return self.frame(), {}

    def step(self, action):
        self.paddle = np.clip(self.paddle + MOVE * (action - 1), 3, SIDE - 4)
        self.height += FALL
        has_landed = self.height >= SIDE - 6
        return self.frame(), float(has_landed and abs(self.ball - self.paddle) < REACH), has_landed, False, {}

    def frame(self):
        frame = self.background.copy()
        frame[np.hypot(ROWS - self.height, COLUMNS - self.ball) < 2.5] = self.ball_colour
        frame[-3:, self.paddle - 3 : self.paddle + 4] = self.paddle_colour
        return (frame + self.np_random.normal(0, self.noise, frame.shape)).clip(0, 255).astype(np.uint8)
