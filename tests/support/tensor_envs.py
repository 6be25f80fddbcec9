"""Tensor envs whose every step can be checked: `toy_envs.Counting` for a whole batch, in each simulator's manner."""

import os
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from toy_envs import HIGH, LOW


class _Counting:
    """Every tensor that it returns is rewritten by the next call.

    `final` names the key of the final observations, if it gives any. Env 1 has a `fault` in each step whose total is in
    `at`. Each construction and `close` is noted in the file `ledger`.
    """

    single_observation_space = spaces.Box(-np.inf, np.inf, (6,), np.float32)
    single_action_space = spaces.Box(LOW, HIGH)
    max_episode_length = 13

    def __init__(self, num_envs, mode="SAME_STEP", final=None, fault=None, at=(), ledger=None, delay=0, device="cpu"):
        self.num_envs, self.mode, self.final, self.fault, self.at = num_envs, mode, final, fault, at
        self.ledger, self.delay, self.device = ledger, delay, device
        self.obs, self.final_obs = torch.zeros(2, num_envs, 6, device=device)
        self.reward = torch.zeros(num_envs, device=device)
        self.terminated, self.truncated = torch.zeros(2, num_envs, dtype=torch.bool, device=device)
        self.stream, self.episode, self.position, self.total = torch.zeros(4, num_envs, dtype=torch.long, device=device)
        self.calls, self.info = 0, {}
        self._note("built")

    def reset(self, *, seed=None, options=None):
        envs = options["reset_mask"] if options else torch.ones_like(self.terminated)
        if seed is not None:
            self.stream[:] = 1 + (seed + torch.arange(self.num_envs, device=self.device)) % 16_000_000
            self.episode[:], self.total[:] = -1, 0
        self._start(envs)
        self.terminated[:] = self.truncated[:] = False
        return self.obs, {}

    def step(self, action):
        assert action.device == self.obs.device
        time.sleep(self.delay)
        resetting = (self.terminated | self.truncated) & (self.mode == "NEXT_STEP")
        self.reward[:] = ((self.stream + 3 * self.episode + 7 * self.position) % 11 - 5) * ~resetting
        self.position += ~resetting
        self.total += ~resetting
        self.obs[:, 2], self.obs[:, 3], self.obs[:, 4:] = self.position, self.total, action
        action.zero_()
        over = (self.position == 1 + (self.stream + 5 * self.episode) % 13) & ~resetting
        self.terminated[:] = over & ((self.stream + self.episode) % 2 == 0)
        self.truncated[:] = over & ~self.terminated
        self.info["is_success"] = self.terminated
        if self.final:
            self.info[self.final] = self.obs if self.fault == "overwritten" else self.final_obs.copy_(self.obs)
        self._start(over if self.mode == "SAME_STEP" else resetting)
        if self.fault == "no_reset":
            self.terminated[:], self.truncated[:] = self.total > 2, False
        self.calls += 1
        obs, reward = self.obs, self.reward
        if self.calls in self.at:
            obs, reward = obs.clone(), reward.clone()
            {"nan": obs, "inf_reward": reward}[self.fault][1] = torch.nan if self.fault == "nan" else torch.inf
        return obs, reward, self.terminated, self.truncated, self.info

    def close(self, **kwargs):
        self._note("closed")

    def _start(self, envs):
        self.episode += envs
        self.position *= ~envs
        zeros = torch.zeros_like(self.total)
        first = torch.stack([self.stream, self.episode, zeros, self.total, zeros, zeros], dim=1)
        self.obs[:] = torch.where(envs[:, None], first, self.obs)

    def _note(self, event):
        if self.ledger:
            with Path(self.ledger).open("a") as file:
                file.write(f"{event} {self.num_envs} {os.getpid()}\n")


class Batched(_Counting, gym.Env):
    """As in Isaac Lab: a `gym.Env` that declares no autoreset mode."""


class Vector(_Counting, VectorEnv):
    def __init__(self, num_envs=4, **kwargs):
        super().__init__(num_envs, **kwargs)
        self.metadata = {"autoreset_mode": AutoresetMode[self.mode]}


def four_batched(**kwargs):
    return Batched(4, **kwargs)


class Aim(gym.Env):
    """`toy_envs.Target` for a whole batch, with Isaac Lab's groups. Only `critic` shows the first action's miss.

    The best return is 0. A random policy gets about -0.8, and always choosing the middle about -0.16.
    """

    single_observation_space = spaces.Dict(policy=spaces.Box(-4, 4, (2,)), critic=spaces.Box(0, 8, (1,)))
    single_action_space = spaces.Box(-1, 1, (2,))
    max_episode_length = 2

    def __init__(self, num_envs=32, device="cpu"):
        self.num_envs, self.device = num_envs, device
        self.generator = torch.Generator(device)

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.generator.manual_seed(seed)
        self.goal, self.miss = torch.rand(self.num_envs, 1, generator=self.generator, device=self.device) - 0.5, None
        return {"policy": torch.cat([self.goal, 0 * self.goal], 1), "critic": 0 * self.goal}, {}

    def step(self, action):
        no = torch.zeros(self.num_envs, dtype=torch.bool, device=self.device)
        if self.miss is not None:
            reward = -self.miss[:, 0]
            return self.reset()[0], reward, ~no, no, {}
        self.miss = (action - torch.cat([self.goal, -self.goal], 1)).square().sum(1, keepdim=True)
        return {"policy": torch.cat([0 * self.goal, 0 * self.goal + 1], 1), "critic": self.miss}, 0.0 * no, no, no, {}
