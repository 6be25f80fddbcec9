"""Scoring a policy with deterministic actions."""

from dataclasses import dataclass

import numpy as np

from volery.actors.episodes import Episodes
from volery.actors.outcome import Envs, Outcome
from volery.actors.rows import select
from volery.common import seeds
from volery.common.agent import Agent
from volery.common.episode import Episode
from volery.common.masks import random_actions
from volery.common.spec import Array, Field


@dataclass(frozen=True)
class Rules:
    """How evaluation episodes are played."""

    env_id: str
    action: Field
    max_steps: int
    epsilon: float = 0.0
    has_default_limit: bool = False
    """Neither the environment nor the user chose `max_steps`, so an episode that is cut off there is counted."""


class Trial:
    """A fixed number of episodes, played in waves of one for each env, so that short ones are not favoured.

    Episode i starts from the seed `seed + i`.
    """

    def __init__(self, rules: Rules, envs: Envs, agent: Agent, episodes: int, seed: int) -> None:
        self.episodes = [Episode(0.0, 0, {})] * episodes
        self.faults: list[str] = []
        """For each episode that a bad number cut short, whose return is therefore no score."""
        self.cut_off = 0
        self._rules = rules
        self._envs = envs
        self._agent = agent
        self._seed = seed
        self._started = 0
        self._outcome: Outcome
        self._playing: dict[int, int] = {}  # env: episode

    @property
    def returns(self) -> list[float]:
        return [episode.total_reward for episode in self.episodes]

    @property
    def lengths(self) -> list[int]:
        return [episode.length for episode in self.episodes]

    @property
    def finished(self) -> bool:
        return self._started >= len(self.episodes) and not self._playing

    def step(self) -> None:
        if self._playing:
            self._outcome = self._envs.step(self._actions())
            sound = self._outcome.stepped
        else:
            wave = range(self._started, self._started + self._envs.count)
            self._started = wave.stop
            self._playing = {env: episode for env, episode in enumerate(wave) if episode < len(self.episodes)}
            self._episodes = Episodes(f"evaluation: {self._rules.env_id}", self._envs.count)
            self._rng = seeds.generator(self._seed + wave.start, "evaluation")  # not the env's own stream
            self._outcome = self._envs.reset([self._seed + episode for episode in wave])
            sound = self._outcome.began
        over = self._episodes.add(self._outcome)
        for env in np.flatnonzero(self._episodes.lengths >= self._rules.max_steps).tolist():
            over.append((env, self._episodes.end(env)))
            self.cut_off += self._rules.has_default_limit and env in self._playing
        for env, episode in over:
            if (number := self._playing.pop(env, None)) is not None:
                self.episodes[number] = episode
        for env in np.flatnonzero(~sound).tolist() if self._outcome.problems else ():
            if self._playing.pop(env, None) is not None:
                self.faults.append(str(self._episodes.last_bad_step))

    def _actions(self) -> Array:
        actions = self._agent.act(self._outcome.obs, self._outcome.began, None)
        if self._rules.epsilon:
            random = self._rng.random(len(actions)) < self._rules.epsilon
            actions[random] = random_actions(self._rules.action, select(self._outcome.obs, random), self._rng)
        return actions
