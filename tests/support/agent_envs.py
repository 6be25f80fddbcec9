"""A PettingZoo env whose every step can be checked."""

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

LIVES = {0: [(0, 6)], 1: [(0, 2), (4, 6)], 2: [(3, 5)], 3: []}
"""For each agent, the steps at which it joins and leaves. A game is truncated after 6."""


class Relay(ParallelEnv):
    """An agent observes [its number, the step], and gets 10 times its number plus its action."""

    metadata = {"name": "relay"}  # noqa: RUF012

    def __init__(self, uneven=False, nan_at=None):
        self.possible_agents, self.uneven, self.nan_at, self.bonus = list(LIVES), uneven, nan_at, 0

    def observation_space(self, agent):
        return spaces.Box(0, 9, (2 + (self.uneven and agent == 2),))

    def action_space(self, agent):
        return spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.time, self.agents = 0, [0, 1]
        return self.observe(self.agents), {}

    def step(self, actions):
        assert list(actions) == self.agents
        self.time += 1
        self.agents = [agent for agent, lives in LIVES.items() if any(a <= self.time < b for a, b in lives)]
        rewards = {agent: 10 * agent + action + self.bonus for agent, action in actions.items()}
        terminated = {agent: agent not in self.agents and self.time < 6 for agent in actions}
        infos = {agent: {"number": agent, "is_success": agent == 0} for agent in actions}
        return (
            self.observe({*actions, *self.agents}),
            rewards,
            terminated,
            dict.fromkeys(actions, self.time == 6),
            infos,
        )

    def observe(self, agents):
        is_bad = self.time == self.nan_at
        self.nan_at = None if is_bad else self.nan_at
        return {agent: np.float32([agent, np.nan if is_bad else self.time]) for agent in agents}
