"""A sparse task: put a peg into a narrow hole, whose place changes. Only reaching its bottom earns a reward.

python peg.py demos.npz
volery train sac --env peg:Peg --preset rlpd --demos demos.npz

For interventions, add: --env-kwargs '{"helper": true}' --intervention-key executed
"""

import sys

import gymnasium as gym
import numpy as np

SPEED, HALF_WIDTH, DEPTH, MAX_STEPS = 0.05, 0.04, 0.2, 60


def expert(observation: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Moves over the hole, and then down, with a shaky hand."""
    (height,), (peg, hole) = observation[:1], np.split(observation[1:], 2)
    wanted_height = -1 if (abs(hole - peg) < HALF_WIDTH).all() else SPEED
    meant = np.clip(np.append(wanted_height - height, hole - peg) / SPEED, -1, 1).astype(np.float32)
    return np.clip(meant + rng.normal(0, 0.3, len(meant)), -1, 1).astype(np.float32)


class Peg(gym.Env):
    """The table is at height 0, and has 1 or 2 `axes`. It observes the peg's height and place, and the hole's place.

    With `helper`, the expert takes over for a few steps whenever the peg makes no way.
    """

    def __init__(self, axes: int = 1, helper: bool = False, for_evaluation: bool = False) -> None:
        self.observation_space = gym.spaces.Box(-1, 1, (1 + 2 * axes,))
        self.action_space = gym.spaces.Box(-1, 1, (1 + axes,))
        self.axes, self.has_helper = axes, helper and not for_evaluation

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.height = self.np_random.uniform(0.3, 0.6)
        self.peg, self.hole = (self.np_random.uniform(-reach, reach, self.axes) for reach in (0.6, 0.4))
        self.steps, self.nearest, self.stalled, self.helping = 0, np.inf, 0, 0
        return self.observe(), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        info = {}
        if self.helping:
            self.helping -= 1
            action = info["executed"] = expert(self.observe(), self.np_random)
        moved = np.clip(np.append(self.height, self.peg) + SPEED * np.clip(action, -1, 1), -1, 1)
        height, peg = moved[0], moved[1:]
        if self.height < 0:  # between the hole's walls
            peg = np.clip(peg, self.hole - HALF_WIDTH, self.hole + HALF_WIDTH)
        elif (abs(peg - self.hole) > HALF_WIDTH).any():
            height = max(height, 0.0)
        self.height, self.peg, self.steps = height, peg, self.steps + 1

        distance = abs(peg - self.hole).sum() + height
        self.nearest, self.stalled = min(distance, self.nearest), (self.stalled + 1) * (distance > self.nearest - 0.01)
        if self.has_helper and self.stalled >= 3:
            self.helping, self.stalled = 5, 0
        success = bool(height < -DEPTH)
        return self.observe(), float(success), success, self.steps >= MAX_STEPS, info | {"is_success": success}

    def observe(self) -> np.ndarray:
        return np.hstack([self.height, self.peg, self.hole]).astype(np.float32)


def demonstrate(file: str, episodes: int = 20, seed: int = 0, axes: int = 1) -> None:
    """Saves episodes of the expert."""
    env, rng, steps = Peg(axes), np.random.default_rng(seed), []
    for _ in range(episodes):
        observation, ended = env.reset(seed=int(rng.integers(2**31)))[0], False
        while not ended:
            action = expert(observation, rng)
            following, reward, terminated, truncated, _ = env.step(action)
            steps.append((observation, action, reward, following, terminated, truncated))
            observation, ended = following, terminated or truncated
    names = "observations", "actions", "rewards", "next_observations", "terminated", "truncated"
    np.savez(file, **{name: np.array(column) for name, column in zip(names, zip(*steps, strict=True), strict=True)})


if __name__ == "__main__":
    demonstrate(sys.argv[1])
