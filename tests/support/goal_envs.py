"""A goal env whose every sample can be checked."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

STEPS = 8


class Trail(gym.Env):
    """It achieves [episode id, step]. The goal is met at its exact point, which ends the episode.

    Every third episode ends with a fall at step 5, and every other one has its goal at step 6.
    """

    _GOAL = spaces.Box(-np.inf, np.inf, (2,), np.float64)
    observation_space = spaces.Dict(observation=_GOAL, achieved_goal=_GOAL, desired_goal=_GOAL)
    action_space = spaces.Box(-1, 1, (1,))

    def __init__(self, cost=0.0):
        self.cost = cost

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.id, self.steps = int(self.np_random.integers(1, 10**9)), 0
        return self.observe(), {}

    def step(self, action):
        self.steps += 1
        obs = self.observe()
        goals = obs["achieved_goal"], obs["desired_goal"], {}
        terminated = self.compute_terminated(*goals) or falls(self.id, self.steps)
        return obs, self.compute_reward(*goals) - self.cost, terminated, self.steps == STEPS, {}

    def observe(self):
        achieved = np.array([self.id, self.steps], float)
        return {"observation": achieved, "achieved_goal": achieved, "desired_goal": np.array(own_goal(self.id), float)}

    def compute_reward(self, achieved, desired, info):
        return -(achieved != desired).any(axis=-1).astype(float)

    def compute_terminated(self, achieved, desired, info):
        return bool((achieved == desired).all())  # of a whole batch too, as the mazes do


def own_goal(episode):
    return [episode, 6 if episode % 2 else 99]


def falls(episode, step):
    return episode % 3 == 0 and step == 5


def length(episode):
    return 5 if episode % 3 == 0 else 6 if episode % 2 else STEPS


class NoTermination(Trail):
    compute_terminated = None

    def step(self, action):
        self.steps += 1
        return self.observe(), -1.0, self.steps == 3, False, {}


class NotImplementedTermination(NoTermination):
    def compute_terminated(self, achieved, desired, info):
        raise NotImplementedError


class EndsOnSuccessUnsaid(gym.Wrapper):
    def __init__(self):
        super().__init__(Trail())

    def compute_terminated(self, achieved, desired, info):
        return False


class GoesOnAfterSuccess(Trail):
    def step(self, action):
        obs, reward, _, truncated, info = super().step(action)
        return obs, reward, False, truncated, info


class NeedsInfo(Trail):
    def compute_reward(self, achieved, desired, info):
        return info["distance"]


class Lamps(gym.Env):
    """Switch six lamps to match a pattern, in six steps. By chance that is seldom done."""

    _LAMPS = spaces.MultiBinary(6)
    observation_space = spaces.Dict(achieved_goal=_LAMPS, desired_goal=_LAMPS)
    action_space = spaces.Discrete(6)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        (self.lamps, self.goal), self.steps = self.np_random.integers(2, size=(2, 6), dtype=np.int8), 0
        return {"achieved_goal": self.lamps.copy(), "desired_goal": self.goal}, {}

    def step(self, action):
        self.lamps[action] ^= 1
        self.steps, done = self.steps + 1, self.compute_terminated(self.lamps, self.goal, {})
        obs = {"achieved_goal": self.lamps.copy(), "desired_goal": self.goal}
        return obs, float(done) - 1, done, self.steps == 6, {"is_success": done}

    def compute_reward(self, achieved, desired, info):
        return (achieved == desired).all(axis=-1) - 1.0

    def compute_terminated(self, achieved, desired, info):
        return (achieved == desired).all(axis=-1)
