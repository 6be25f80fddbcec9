"""A sparse task: put a peg into a narrow hole, whose place changes. Only reaching its bottom earns a reward.

python peg.py demos.npz
volery train sac --env peg:Peg --preset rlpd --demos demos.npz

For interventions, add: --env-kwargs '{"helper": true}' --intervention-key executed
"""

import sys

import gymnasium as gym
import numpy as np

SPEED, HALF_WIDTH, DEPTH, MAX_STEPS = 0.05, 0.04, 0.2, 60


def expert(observation: np.ndarray) -> np.ndarray:
    """Moves over the hole, and then down."""
    x, y, hole = observation
    height = -1 if abs(hole - x) < HALF_WIDTH else SPEED
    return np.clip([(hole - x) / SPEED, (height - y) / SPEED], -1, 1).astype(np.float32)


class Peg(gym.Env):
    """The table is at y = 0. With `helper`, a scripted person takes over for a few steps when the peg makes no way."""

    observation_space = gym.spaces.Box(-1, 1, (3,))
    action_space = gym.spaces.Box(-1, 1, (2,))

    def __init__(self, helper: bool = False, for_evaluation: bool = False) -> None:
        self.has_helper = helper and not for_evaluation

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.x, self.y, self.hole = self.np_random.uniform([-0.6, 0.3, -0.4], [0.6, 0.6, 0.4])
        self.steps, self.nearest, self.stalled, self.helping = 0, np.inf, 0, 0
        return self.observe(), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        info = {}
        if self.helping:
            self.helping -= 1
            action = info["executed"] = expert(self.observe())
        x, y = np.clip([self.x, self.y] + SPEED * np.clip(action, -1, 1), -1, 1)
        if self.y < 0:  # between the hole's walls
            x = np.clip(x, self.hole - HALF_WIDTH, self.hole + HALF_WIDTH)
        elif abs(x - self.hole) > HALF_WIDTH:
            y = max(y, 0.0)
        self.x, self.y, self.steps = x, y, self.steps + 1

        distance = abs(x - self.hole) + y
        self.nearest, self.stalled = min(distance, self.nearest), (self.stalled + 1) * (distance > self.nearest - 0.01)
        if self.has_helper and self.stalled >= 3:
            self.helping, self.stalled = 5, 0
        success = bool(y < -DEPTH)
        return self.observe(), float(success), success, self.steps >= MAX_STEPS, info | {"is_success": success}

    def observe(self) -> np.ndarray:
        return np.array([self.x, self.y, self.hole], np.float32)


def demonstrate(file: str, episodes: int = 20, seed: int = 0) -> None:
    """Saves episodes of the expert, with a shaky hand."""
    env, rng, steps = Peg(), np.random.default_rng(seed), []
    for _ in range(episodes):
        observation, ended = env.reset(seed=int(rng.integers(2**31)))[0], False
        while not ended:
            action = np.clip(expert(observation) + rng.normal(0, 0.3, 2), -1, 1).astype(np.float32)
            following, reward, terminated, truncated, _ = env.step(action)
            steps.append((observation, action, reward, following, terminated, truncated))
            observation, ended = following, terminated or truncated
    names = "observations", "actions", "rewards", "next_observations", "terminated", "truncated"
    np.savez(file, **{name: np.array(column) for name, column in zip(names, zip(*steps, strict=True), strict=True)})


if __name__ == "__main__":
    demonstrate(sys.argv[1])
