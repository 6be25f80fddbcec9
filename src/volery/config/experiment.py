"""A config together with its environment's spaces, and all that follows from the two."""

import math
from dataclasses import dataclass
from fractions import Fraction

from volery.actors.source import EnvSource
from volery.actors.trial import Rules
from volery.common.pacing import Pacing
from volery.common.spec import Spec
from volery.config.schema import Config
from volery.learner.algorithms import find_algorithm
from volery.learner.algorithms.base import Algorithm, Needs
from volery.replay_server.config import Layout, even_shares

_DEFAULT_LAG = 256
_DEFAULT_EPISODE_CAP = 10_000


@dataclass(frozen=True)
class Experiment:
    config: Config
    source: EnvSource
    spec: Spec
    time_limit: int | None
    needs: Needs
    keeps_statistics: tuple[str, ...] = ()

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
            return Pacing.offline(self.config.steps, _DEFAULT_LAG)
        config, ratio = self.config, Fraction(str(self.config.algo.updates_per_step))  # so that 0.1 is a tenth
        default_lag = max(_DEFAULT_LAG, math.ceil(2 * ratio * self.total_envs))
        lag = default_lag if config.actors.max_lag is None else config.actors.max_lag
        return Pacing(config.steps, config.algo.warmup_steps, ratio, lag, config.actors.free_running)

    def layouts(self, shards: int | None = None) -> list[Layout]:
        algo, replay = self.config.algo, self.config.replay
        exponent = algo.priority_exponent if algo.prioritized else 0.0
        new_priority = algo.new_priority if algo.prioritized else None
        shares = even_shares(replay.capacity, shards or replay.shards)
        shares = [max(share, 2 * (self.needs.round_steps or 0)) for share in shares]  # any one may get a whole round
        return [
            Layout(self.spec, self.needs.stored, share, exponent, new_priority, replay.compress) for share in shares
        ]

    @property
    def replay_bytes(self) -> int:
        return sum(layout.bytes for layout in self.layouts())

    @property
    def evaluation_rules(self) -> Rules:
        max_steps = self.config.eval.max_episode_steps or self.time_limit or _DEFAULT_EPISODE_CAP
        return Rules(self.config.env, self.spec.action, max_steps, self.config.eval.epsilon)
