"""A config together with its environment's spaces, and all that follows from the two."""

import math
from dataclasses import dataclass, field
from fractions import Fraction

from volery.actors.source import EnvSource
from volery.actors.trial import Rules
from volery.common.episode import EPISODE_LIMIT
from volery.common.pacing import Pacing
from volery.common.spec import Spec
from volery.config.keys import Flat
from volery.config.schema import Config
from volery.learner.algorithms import find_algorithm
from volery.learner.algorithms.base import Algorithm, Needs
from volery.replay_server.config import Layout, even_shares

DEFAULT_LAG = 256


@dataclass(frozen=True)
class Experiment:
    config: Config
    source: EnvSource
    spec: Spec
    time_limit: int | None
    needs: Needs
    registered_env: str | None = None
    env_classes: tuple[str, ...] = ()
    first_env_bytes: int = 0
    """These three as in `EnvFacts`."""
    carried: Flat = field(default_factory=dict)
    """The settings that `init_from` has changed."""

    @property
    def algorithm(self) -> type[Algorithm]:
        return find_algorithm(self.config.algorithm)

    @property
    def total_envs(self) -> int:
        return self.config.actors.count * self.config.actors.envs

    @property
    def is_offline(self) -> bool:
        return self.needs.demonstrations == "alone"

    @property
    def pacing(self) -> Pacing:
        if self.needs.round_steps:
            return Pacing.rounds(self.config.steps, self.needs.round_steps)
        if self.is_offline:
            return Pacing.offline(self.config.steps, DEFAULT_LAG)
        config, ratio = self.config, Fraction(str(self.config.algo.updates_per_step))  # so that 0.1 is a tenth
        default_lag = max(DEFAULT_LAG, math.ceil(2 * ratio * self.total_envs))
        lag = default_lag if config.actors.max_lag is None else config.actors.max_lag
        return Pacing(config.steps, config.algo.warmup_steps, ratio, lag, config.actors.free_running)

    def layouts(self, shards: int | None = None, episode_steps: float | None = None) -> list[Layout]:
        """By default, episodes are taken to last until their time limit."""
        length = episode_steps or self.time_limit
        algo, replay = self.config.algo, self.config.replay
        exponent = algo.priority_exponent if algo.prioritized else 0.0
        new_priority = algo.new_priority if algo.prioritized else None
        shares = even_shares(replay.capacity, shards or replay.shards)
        shares = [max(share, 2 * (self.needs.round_steps or 0)) for share in shares]  # any one may get a whole round
        expected = math.ceil(self.config.steps / len(shares))
        return [
            Layout(self.spec, self.needs.stored, share, exponent, new_priority, replay.compress, expected, length)
            for share in shares
        ]

    @property
    def replay_bytes(self) -> int:
        return sum(layout.bytes for layout in self.layouts())

    @property
    def most_replay_bytes(self) -> int:
        """If every episode has one step."""
        return sum(layout.bytes for layout in self.layouts(episode_steps=1))

    @property
    def evaluation_rules(self) -> Rules:
        limit = self.config.eval.max_episode_steps or self.time_limit
        return Rules(self.config.env, self.spec.action, limit or EPISODE_LIMIT, self.config.eval.epsilon, not limit)

    def evaluation_envs(self, episodes: int) -> int:
        """How many play side by side. `volery eval` has as many as the run, so that it rounds alike."""
        return min(self.config.actors.envs, episodes) if self.source.makes_identical_copies else 1
