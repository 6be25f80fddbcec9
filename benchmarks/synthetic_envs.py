"""Environments that cost almost nothing and need no download, for timing everything else."""

import time

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces

JOINTS, EPISODE_STEPS = 12, 100


class Reach(gym.Env):
    """A tensor env of a quadruped's size, with Isaac Lab's conventions: move 12 joints to their goals, and stay there.

    It observes positions, speeds, goals and the last action. A random policy returns about 22, and a good one over 85.
    """

    single_observation_space = spaces.Box(-np.inf, np.inf, (4 * JOINTS,), np.float32)
    single_action_space = spaces.Box(-1, 1, (JOINTS,), np.float32)
    max_episode_length = EPISODE_STEPS

    def __init__(self, num_envs: int = 1024, device: str = "cpu") -> None:
        self.num_envs, self.device = num_envs, torch.device(device)
        self.observation_space = gym.vector.utils.batch_space(self.single_observation_space, num_envs)
        self.action_space = gym.vector.utils.batch_space(self.single_action_space, num_envs)
        self.generator = torch.Generator(self.device)
        self.state = torch.zeros(num_envs, 4, JOINTS, device=self.device)
        self.age = torch.zeros(num_envs, dtype=torch.long, device=self.device)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        if seed is not None:
            self.generator.manual_seed(seed)
        self._start(torch.ones_like(self.age, dtype=torch.bool))
        return self.state.flatten(1), {}

    def step(self, action: torch.Tensor) -> tuple:
        position, speed, goal, last_action = self.state.unbind(1)
        last_action.copy_(action.clamp(-1, 1))
        position.add_(speed.lerp_(last_action, 0.5), alpha=0.2).clamp_(-2, 2)
        reward = (-2 * (position - goal).square().mean(1)).exp()
        timed_out = self.age.add_(1) >= EPISODE_STEPS
        self._start(timed_out)
        return self.state.flatten(1), reward, torch.zeros_like(timed_out), timed_out, {}

    def _start(self, envs: torch.Tensor) -> None:
        self.state.mul_(~envs[:, None, None])
        goal = self.state[:, 2]
        goal.add_(envs[:, None] * torch.empty_like(goal).uniform_(-1, 1, generator=self.generator))
        self.age.mul_(~envs)


class Noise(gym.Env):
    """One environment that observes noise: HalfCheetah's numbers, or with `image` a frame of that shape."""

    def __init__(self, image: list[int] | None = None, choices: int = 0) -> None:
        self.observation_space = spaces.Box(0, 255, image, np.uint8) if image else spaces.Box(-1, 1, (17,), np.float32)
        self.action_space = spaces.Discrete(choices) if choices else spaces.Box(-1, 1, (6,), np.float32)
        self.frames = [self.observation_space.sample() for _ in range(64)]

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        self.age = 0
        return self.frames[0], {}

    def step(self, action: np.ndarray) -> tuple:
        self.age += 1
        return self.frames[self.age % 64], self.age % 3 - 1.0, False, self.age == 1000, {}


class Uneven(Noise):
    """Noise whose steps sleep for `step_seconds` in one episode, and ten times as long in the next.

    The first episode is either kind and is cut short at random, so that copies are out of phase.
    """

    def __init__(self, step_seconds: float = 0.0005) -> None:
        super().__init__()
        self.step_seconds, self.is_slow = step_seconds, None

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        result = super().reset()
        if self.is_slow is None:
            self.is_slow, self.age = divmod(int(np.random.default_rng(seed).integers(2000)), 1000)
        self.is_slow = not self.is_slow
        return result

    def step(self, action: np.ndarray) -> tuple:
        if self.step_seconds:
            time.sleep(self.step_seconds * (10 if self.is_slow else 1))
        return super().step(action)
