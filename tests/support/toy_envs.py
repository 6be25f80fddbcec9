"""Environments whose every step can be checked, or whose best policy is known."""

import contextlib
import os
import signal
import subprocess
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces

LOW, HIGH = np.array([300, -0.1], np.float32), np.array([500, 0.1], np.float32)


def episode_length(stream, episode):
    return 1 + (stream + 5 * episode) % 13


def ends_in_terminal(stream, episode):
    return (stream + episode) % 2 == 0


def reward_of(stream, episode, step):
    """For the step that leaves position `step` of the episode."""
    return float((stream + 3 * episode + 7 * step) % 11 - 5)


class Counting(gym.Env):
    """Observes [stream, episode, step in the episode, steps ever taken, the last action]: always in the same array.

    The stream is drawn from the seed. With `ledger`, each step is appended to a file named after the stream.
    `fault` happens at step `at` of each `every`, past step `after`. With `once`, a path, it is a list, and each of
    its faults happens in only one of all the envs. While the folder `child` exists, it starts a process and notes
    its pid there. While `delay_file` exists, each step takes the seconds that it holds.
    """

    observation_space = spaces.Box(-np.inf, np.inf, (6,), np.float32)
    action_space = spaces.Box(LOW, HIGH)

    def __init__(
        self,
        ledger=None,
        delay=0.0,
        endless=False,
        fault=None,
        at=0,
        every=10**9,
        after=0,
        once=None,
        child=None,
        delay_file=None,
    ):
        self.ledger, self.delay, self.endless = ledger, delay, endless
        self.fault, self.at, self.every, self.once, self.child = fault, at, every, once, child
        self.delay_file = delay_file
        self.obs = np.zeros(6, np.float32)
        self.episode, self.total, self.after = -1, 0, after

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.stream = 1 + seed % 16_000_000  # float32 holds it exactly
            if self.child and Path(self.child).exists():
                helper = subprocess.Popen(["sleep", "600"])
                Path(self.child, str(os.getpid())).write_text(str(helper.pid))
        self.episode, self.position = self.episode + 1, 0
        self.obs[:] = self.stream, self.episode, 0, self.total, 0, 0
        return self.obs, {}

    def step(self, action):
        assert self.action_space.contains(action), action
        if self.delay:
            time.sleep(self.delay)
        if self.delay_file:
            with contextlib.suppress(FileNotFoundError, ValueError):
                time.sleep(float(Path(self.delay_file).read_text()))
        reward = reward_of(self.stream, self.episode, self.position)
        self.position, self.total = self.position + 1, self.total + 1
        self.obs[:] = self.stream, self.episode, self.position, self.total, *action
        action[:] = 0  # environments do this too
        if self.ledger:
            with Path(self.ledger, str(self.stream)).open("a") as file:
                file.write(f"{self.total}\n")
        over = not self.endless and self.position == episode_length(self.stream, self.episode)
        terminal = ends_in_terminal(self.stream, self.episode)
        result = self.obs, reward, over and terminal, over and not terminal, {}
        is_due = self.fault and self.total > self.after and self.total % self.every == self.at
        return self._fail(*result) if is_due else result

    def _fail(self, obs, reward, *rest):
        match self._claim_fault() if self.once else self.fault:
            case "raise":
                raise ZeroDivisionError("the simulator broke")
            case "hang":
                time.sleep(600)
            case "segfault":
                os.kill(os.getpid(), signal.SIGSEGV)
            case "nan":
                obs = obs * np.nan
            case "inf_reward":
                reward = np.inf
            case "huge_reward":
                reward = 1e38
            case "shape":
                obs = obs[:3]
        return obs, reward, *rest

    def _claim_fault(self):
        for fault in self.fault:
            with contextlib.suppress(FileExistsError):
                Path(f"{self.once}-{fault}").touch(exist_ok=False)
                return fault
        return None


class _CopyingCounting(gym.ObservationWrapper):
    """Gymnasium's same-step autoreset keeps the last observation by reference, and then resets into it."""

    def observation(self, observation):
        return observation.copy()


def counting_vector(num_envs, mode, **kwargs):
    mode = gym.vector.AutoresetMode[mode]
    return gym.vector.SyncVectorEnv([lambda: _CopyingCounting(Counting(**kwargs))] * num_envs, autoreset_mode=mode)


class Target(gym.Env):
    """Two steps. The second pays for how near the *first* action was to a target, so values must be bootstrapped.

    The best return is 0. A random policy gets about -0.8, and always choosing the middle about -0.16.
    """

    observation_space = spaces.Box(-4, 4, (3,), np.float64)
    action_space = spaces.Box(LOW, HIGH)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.goal, self.miss = self.np_random.uniform(-0.5, 0.5), None
        return np.array([self.goal, 0, 0]), {}

    def step(self, action):
        if self.miss is not None:
            return np.zeros(3), -self.miss, True, False, {}
        unit = 2 * (action - LOW) / (HIGH - LOW) - 1
        self.miss = float(np.square(unit - [self.goal, -self.goal]).sum())
        return np.array([0, 1, self.miss]), 0.0, False, False, {}


class Choice(Target):
    """The same with three goals and three actions. A random policy gets about -0.67."""

    action_space = spaces.Discrete(3, start=-1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.goal = int(self.np_random.integers(-1, 2)) / 2
        return np.array([self.goal, 0, 0]), {}

    def step(self, action):
        return super().step((LOW + HIGH) / 2 + np.array([action, -action]) * (HIGH - LOW) / 4)


def expert(env, path, episodes=200):
    steps = []
    for episode in range(episodes):
        obs, _ = env.reset(seed=episode)
        best = (
            int(2 * env.goal)
            if isinstance(env, Choice)
            else np.float32(LOW + (HIGH - LOW) * [1 + env.goal, 1 - env.goal] / 2)
        )
        for _ in range(2):
            later, reward, terminated, *_ = env.step(best)
            steps.append((obs, best, later, terminated, reward))
            obs = later
    np.savez(
        path,
        **dict(zip(["states", "actions", "next_states", "dones", "rewards"], zip(*steps, strict=True), strict=True)),
    )
    return path


class Nested(gym.Env):
    observation_space = spaces.Dict(
        arm=spaces.Tuple((spaces.Box(-1, 1, (2, 2), np.float64), spaces.Discrete(3, start=-1))),
        flags=spaces.MultiBinary(2),
        gears=spaces.MultiDiscrete([2, 3]),
    )
    action_space = spaces.Box(-1, 1, (2, 2), np.float64)

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        return self.observation_space.sample(), float(action.sum()), False, False, {}


class Unbounded(Target):
    action_space = spaces.Box(-np.inf, np.inf, (6,))


class Wordy(Target):
    observation_space = spaces.Dict(note=spaces.Text(5))


gym.register("Counting-v0", Counting)


class Helped(gym.Wrapper):
    """The counting env, in which somebody takes over in every `every`th step, and says so in the info."""

    def __init__(self, every=5, executed=HIGH):
        super().__init__(Counting())
        self.every, self.executed = every, np.array(executed, np.float32)

    def step(self, action):
        if self.env.total % self.every:
            return self.env.step(action)
        return *self.env.step(HIGH.copy())[:4], {"executed": self.executed}


def helped_vector(num_envs, mode):
    return gym.vector.SyncVectorEnv([Helped] * num_envs, autoreset_mode=gym.vector.AutoresetMode[mode])
