"""A tensor env, with Isaac Lab's conventions: many robots at once, each moving its joints to a goal and holding them.

volery train ppo --env joints:Joints --preset parallel --actors.envs 256 --steps 5e5 --algo.privileged critic
"""

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces

JOINTS = 4


class Joints(gym.Env):
    """The policy sees each joint's distance from its goal. Only the simulator knows the load that pulls on it."""

    single_observation_space = spaces.Dict(
        policy=spaces.Box(-np.inf, np.inf, (JOINTS,)), critic=spaces.Box(-1, 1, (JOINTS,))
    )
    single_action_space = spaces.Box(-1, 1, (JOINTS,))
    max_episode_length = 50

    def __init__(self, num_envs: int = 1024, device: str = "cpu") -> None:
        self.num_envs, self.device = num_envs, device
        self.generator = torch.Generator(device)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[dict, dict]:
        if seed is not None:
            self.generator.manual_seed(seed)
        self.error, self.load, self.age = self.uniform(), self.uniform(), 0
        return {"policy": self.error, "critic": self.load}, {}

    def step(self, action: torch.Tensor) -> tuple:
        self.error, self.age = self.error + 0.2 * action + 0.05 * self.load, self.age + 1
        reward = (-4 * self.error.square().mean(dim=1)).exp()
        terminated = torch.zeros(self.num_envs, dtype=torch.bool, device=self.device)
        obs = {"policy": self.error, "critic": self.load}
        if self.age < self.max_episode_length:
            return obs, reward, terminated, terminated, {}
        return self.reset()[0], reward, terminated, ~terminated, {"final_obs": obs}  # the same step resets

    def uniform(self) -> torch.Tensor:
        return 2 * torch.rand(self.num_envs, JOINTS, generator=self.generator, device=self.device) - 1
