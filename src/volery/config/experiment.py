"""A config together with its environment's spaces, and what follows from the two."""

import math
import os
from dataclasses import dataclass, field, replace

from volery.actors.env_factory import EnvFactory
from volery.actors.evaluator import EvaluationSettings
from volery.common.metrics import DEFAULT_MAX_EPISODE_STEPS
from volery.common.replay import INTERVENED, SampleWindow
from volery.common.spec import ArraySpec, Spec, keys_to_columns
from volery.config.keys import FlatSettings
from volery.config.regimes import Regime, regime_for
from volery.config.schema import Config
from volery.learner.algorithms import find_algorithm
from volery.learner.algorithms.base import Algorithm, Requirements
from volery.replay_server.config import ShardLayout, even_shares, row_bytes


@dataclass(frozen=True)
class Experiment:
    """A checked config, with what is known about its environment. Every role is built from one."""

    config: Config
    env_factory: EnvFactory
    spec: Spec
    time_limit: int | None
    needs: Requirements
    registered_env: str | None = None
    env_classes: tuple[str, ...] = ()
    first_env_bytes: int = 0
    is_tensor_env: bool = False
    """This and the three fields above are copied from `EnvInfo`."""
    agents: int = 1
    """The possible agents in each environment."""
    eval_experiment: "Experiment | None" = None
    """The same experiment in the evaluation's environment, if that differs."""
    carried: FlatSettings = field(default_factory=dict)
    """The settings that were carried over from the run that `init_from` names, and would otherwise differ."""
    thread_limit: str | None = field(default_factory=lambda: os.environ.get("OMP_NUM_THREADS"))
    """As the user has it. Ray sets another in its workers."""

    @property
    def algorithm(self) -> type[Algorithm]:
        return find_algorithm(self.config.algorithm)

    @property
    def total_envs(self) -> int:
        return self.config.actors.count * self.config.actors.envs * self.agents

    @property
    def regime(self) -> Regime:
        return regime_for(self.config)

    @property
    def stored_window(self) -> SampleWindow:
        """The algorithm's window, with the columns that the regime and interventions add."""
        extras = {**self.needs.window.extras, **self.regime.stored_columns}
        extras |= {INTERVENED: ArraySpec(dtype="bool")} if self.config.may_have_interventions else {}
        return replace(self.needs.window, extras=extras)

    @property
    def random_steps(self) -> int:
        """How many of the run's first steps have random actions."""
        return self.config.algo.warmup_steps if self.regime.has_random_warmup and not self.config.init_from else 0

    @property
    def goal_env_factory(self) -> EnvFactory:
        """Makes the environment that computes the rewards of relabelled goals."""
        return self.env_factory if self.config.has_env else self.config.for_evaluation.env_factory

    @property
    def has_replay(self) -> bool:
        """False if rollouts stay on the learner's device. A checkpoint then makes their steps durable."""
        return not (self.config.actors.colocate and self.regime.rollout_steps)

    @property
    def evaluates_in_training_envs(self) -> bool:
        return self.config.actors.colocate and self.is_tensor_env and not self.eval_experiment

    @property
    def eval_env_factory(self) -> EnvFactory:
        return (self.eval_experiment or self).env_factory

    @property
    def row_bytes(self) -> int:
        return row_bytes(self.spec, self.stored_window.extras.values())

    @property
    def deduplicated_columns(self) -> tuple[str, ...]:
        keys = dict.fromkeys(self.config.replay.deduplicate)
        return tuple(keys_to_columns(keys, self.spec.observation, "replay.deduplicate"))

    def layouts(self, shards: int | None = None, episode_steps: float | None = None) -> list[ShardLayout]:
        """The layout of each replay shard. By default, episodes are assumed to last until their time limit."""
        if not self.has_replay:
            return []
        length = episode_steps or self.time_limit
        algo, replay = self.config.algo, self.config.replay
        priority_exponent = algo.priority_exponent if algo.prioritized else 0.0
        new_priority = algo.new_priority if algo.prioritized else None
        window, min_capacity = self.stored_window, self.regime.min_shard_capacity
        shares = [max(share, min_capacity) for share in even_shares(replay.capacity, shards or replay.shards)]
        expected_steps = math.ceil(self.config.steps / len(shares))
        return [
            ShardLayout(
                self.spec,
                window,
                share,
                priority_exponent,
                new_priority,
                replay.compress,
                expected_steps,
                length,
                self.deduplicated_columns,
            )
            for share in shares
        ]

    @property
    def replay_bytes(self) -> int:
        return sum(layout.bytes for layout in self.layouts())

    @property
    def max_replay_bytes(self) -> int:
        """The worst case, in which every episode has one step."""
        return sum(layout.bytes for layout in self.layouts(episode_steps=1))

    @property
    def evaluation_settings(self) -> EvaluationSettings:
        if self.eval_experiment:
            return self.eval_experiment.evaluation_settings
        limit = self.config.eval.max_episode_steps or self.time_limit
        return EvaluationSettings(
            self.config.env,
            self.spec.action,
            limit or DEFAULT_MAX_EPISODE_STEPS,
            self.config.eval.epsilon,
            not limit,
            tuple(keys_to_columns(dict.fromkeys(self.config.eval.images), self.spec.images, "eval.images")),
            self.agents,
        )

    def evaluation_envs(self, episodes: int) -> int:
        """How many environments evaluate at once. `volery eval` uses as many as the run, to get the same rounding."""
        if self.evaluates_in_training_envs:
            return self.config.actors.envs
        are_alike = self.config.for_evaluation.has_env and self.eval_env_factory.makes_identical_copies
        return min(self.config.actors.envs, episodes) if are_alike else 1
