"""A config together with its environment's spaces, and what follows from the two: sizes, actors and preprocessing."""

import math
import os
from dataclasses import dataclass, field, replace

from volery.actors.env_factory import EnvFactory
from volery.actors.evaluator import EvaluationSettings
from volery.common import machine
from volery.common.metrics import DEFAULT_MAX_EPISODE_STEPS
from volery.common.replay import INTERVENED, SampleWindow
from volery.common.spec import MASK_COLUMN, ArraySpec, Spec, keys_to_columns
from volery.config.keys import FlatSettings
from volery.config.regimes import Regime, regime_for
from volery.config.regimes.base import DEFAULT_MAX_LAG
from volery.config.schema import Config
from volery.learner.algorithms import find_algorithm
from volery.learner.algorithms.base import Algorithm, Requirements
from volery.learner.backend.hardware import resolve_device
from volery.replay_server.config import ShardLayout, even_shares, row_bytes

_CPU_UPDATE_SECONDS, _GPU_UPDATE_SECONDS = (2.5e-3, 1e-8), (6e-4, 4e-10)
"""The rough cost of an update: fixed seconds, and seconds for each pixel of its batch."""
_POLICY_SECONDS = {False: 1.5e-4, True: 1e-3}
"""The rough cost of one policy call, by whether the observation has images."""
_ACTOR_BYTES = 500 << 20
_MAX_CPU_MIRROR_BYTES = 500 * 10**6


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
    elsewhere: "Experiment | None" = None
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
        return self.config.actors.colocate and self.is_tensor_env and not self.elsewhere

    @property
    def eval_env_factory(self) -> EnvFactory:
        return (self.elsewhere or self).env_factory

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
        if self.elsewhere:
            return self.elsewhere.evaluation_settings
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


def actors_needed(experiment: Experiment, step_seconds: float) -> int:
    """How many actors keep the learner busy, if each has a core."""
    config, has_images = experiment.config, bool(experiment.spec.images)
    on_gpu = config.learner.device.startswith("cuda") or (
        config.learner.device == "auto" and resolve_device("auto").type == "cuda"
    )
    seconds = step_seconds + _POLICY_SECONDS[has_images] / config.actors.envs
    pixels = config.algo.batch_size * experiment.spec.stack * sum(leaf.size for leaf in experiment.spec.images.values())
    per_update, per_pixel = _GPU_UPDATE_SECONDS if on_gpu else _CPU_UPDATE_SECONDS
    return experiment.regime.actors_needed(seconds, per_update + per_pixel * pixels, config.actors.envs)


def actor_count(experiment: Experiment, step_seconds: float) -> int:
    """The default of actors.count: `actors_needed`, limited by this machine's cores and memory.

    Each environment must also get enough steps to finish a few episodes.
    """
    config = experiment.config
    if config.algo.depends_on_actor_count:
        return config.actors.count
    # With more actors, the default of actors.max_lag would rise, and so depend on the machine.
    within_lag = max(2, int(DEFAULT_MAX_LAG / (2 * config.algo.updates_per_step * config.actors.envs)))
    cores = max(2, machine.cores() - learner_threads(experiment))
    memory = machine.memory_bytes() // 2 // _ACTOR_BYTES
    episodes = config.steps // (4 * config.actors.envs * (experiment.time_limit or 100))
    return max(1, min(actors_needed(experiment, step_seconds), cores, memory, episodes, within_lag))


def learner_threads(experiment: Experiment) -> int:
    config, cores = experiment.config, machine.cores()
    has_machine_to_itself = config.actors.colocate or experiment.regime.takes_turns
    default = min(cores, 8 if has_machine_to_itself else max(2, min(4, cores // 2)))
    if experiment.thread_limit and experiment.thread_limit.isdecimal() and not config.cluster:
        default = min(default, max(1, int(experiment.thread_limit)))
    return config.learner.threads or default


def mirror_bytes(experiment: Experiment) -> int:
    return sum(replace(layout, compress=False).bytes for layout in experiment.layouts())


def mirrors_on_cpu(experiment: Experiment) -> bool:
    """Whether a learner on a CPU keeps a mirror of replay. Inline, the shards are as near as a mirror would be."""
    config = experiment.config
    if not experiment.regime.samples_replay:
        return False
    if config.actors.colocate or config.replay.mirror is not None:
        return config.actors.colocate or bool(config.replay.mirror)
    return config.runtime == "ray" and mirror_bytes(experiment) <= _MAX_CPU_MIRROR_BYTES


def describe_preprocessing(spec: Spec, is_standardized: bool) -> list[str]:
    """One line for each part of the observation, saying how the network receives it."""
    stacked = f", in stacks of {spec.stack}"
    return [
        f"{name}: {_preprocessing(name, leaf, is_standardized)}{stacked * bool(spec.stack > 1 or leaf.picture)}"
        for name, leaf in spec.observation.items()
    ]


def _preprocessing(name: str, leaf: ArraySpec, is_standardized: bool) -> str:
    shape = "x".join(map(str, leaf.shape)) or "1"
    if leaf.picture:
        return f"{shape} {leaf.kind} image"
    if name == MASK_COLUMN:
        return f"the mask of {leaf.size} actions"
    if leaf.discrete:
        return f"{shape} categor{'y' if leaf.size == 1 else 'ies'}, one-hot"
    summary = f"{shape} {leaf.raw_dtype or leaf.dtype} number{'s' * (leaf.size > 1)}"
    steps = [f"stored as {leaf.dtype}"] * bool(leaf.raw_dtype) + ["flattened"] * (len(leaf.shape) > 1)
    scaling = "standardised" if is_standardized else "divided by 255" if leaf.dtype == "uint8" else "not standardised"
    return ", ".join([summary, *steps, scaling])
