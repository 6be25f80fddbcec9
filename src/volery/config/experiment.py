"""A config together with its environment's spaces, and all that follows from the two."""

import math
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Self

import torch

from volery.actors.config import AtariConfig
from volery.actors.source import EnvFacts, EnvSource
from volery.actors.trial import Rules
from volery.common import machine
from volery.common.errors import UserError, summary
from volery.common.pacing import Pacing
from volery.common.picture import WHAT_AN_IMAGE_IS
from volery.common.replay import INFO
from volery.common.spec import Spec, by_column
from volery.config.schema import Config
from volery.learner.algorithms import find_algorithm
from volery.learner.algorithms.base import Algorithm, Needs
from volery.learner.backend.hardware import resolve_device
from volery.learner.networks.encoders import Encoder
from volery.learner.networks.policy import Policy, UnfitSpace
from volery.replay_server.config import Layout, even_shares

_DEFAULT_LAG = 256
_LOOKS_LIKE_AN_IMAGE = 16
_DEFAULT_EPISODE_CAP = 10_000


def _try_policy(config: Config, spec: Spec) -> None:
    """So that what it cannot take is refused before the run starts."""
    try:
        with torch.random.fork_rng(devices=[]):
            policy = find_algorithm(config.algorithm).make_policy(config.algo, spec)
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"the policy of {config.algorithm} cannot be made: {summary(error)}") from error
    if not isinstance(policy, Policy) or not isinstance(getattr(policy, "encoder", None), Encoder):
        raise UserError(
            f"make_policy of {config.algorithm} must give a volery.Policy, with a volery.Encoder as encoder."
        )


def _check_data(config: Config, needs: Needs) -> None:
    name = config.algorithm
    if needs.demonstrations and not config.demos:
        raise UserError(f"{name} learns from demonstrations.\nGive them with --demos; `volery record` makes some.")
    if config.algo.demo_share and not config.demos:
        raise UserError("algo.demo_share is set, but there are no --demos.")
    if needs.round_steps and config.demos and not needs.demonstrations:
        raise UserError(
            f"{name} learns only from its own fresh steps.\nFor --demos, use gail or airl with --algo.learner ppo."
        )
    if needs.round_steps and (config.actors.free_running or config.actors.max_lag):
        raise UserError(f"{name} acts only with its newest weights. Leave out actors.max_lag and actors.free_running.")


@dataclass(frozen=True)
class Experiment:
    config: Config
    source: EnvSource
    spec: Spec
    time_limit: int | None
    needs: Needs
    keeps_statistics: tuple[str, ...] = ()

    @classmethod
    def checked(cls, config: Config, facts: EnvFacts | None = None) -> Self:
        source = config.source
        facts = facts or source.probe()
        try:
            algorithm = find_algorithm(config.algorithm)
            config.algo.check_images(facts.spec)
            needs = algorithm.needs(config.algo, facts.spec)
            _try_policy(config, facts.spec)
        except UnfitSpace as error:
            needed, found, way_out = error.args
            name = config.algorithm + (f" over {over}" if (over := getattr(config.algo, "learner", None)) else "")
            raise UserError(f"{name} needs {needed}, but {config.env} has {found}.\n{way_out}") from None
        if config.atari != AtariConfig() and not source.name.is_atari:
            raise UserError(f"there are atari settings, from a preset or given, but {config.env} is not an ALE game.")
        _check_data(config, needs)
        keys = tuple(name.removeprefix(INFO) for name in needs.window.extras if name.startswith(INFO))
        if keys and config.pixels.action_repeat > 1:
            raise UserError(
                f"{keys[0]} is learned from info, of which pixels.action_repeat keeps only the last.\n"
                "Repeat actions inside the environment, summing it there, and give --pixels.action-repeat 1."
            )
        source = replace(source, info_keys=tuple(dict.fromkeys(config.info_keys + keys)))
        capacity = config.replay.capacity
        if config.algo.warmup_steps > capacity:
            raise UserError(
                f"algo.warmup_steps is {config.algo.warmup_steps:,}, but replay.capacity holds only {capacity:,}.\n"
                "Shorten the warm-up, or raise the capacity."
            )
        if capacity < config.replay.shards * needs.window.horizon:
            raise UserError(
                f"replay.capacity is {capacity:,}, too few steps for {config.replay.shards} shards with windows of "
                f"{needs.window.horizon}.\nRaise the capacity."
            )
        if config.runtime == "ray" and (not source.name.is_importable or "__main__" in config.modules):
            raise UserError(
                f"{'a class in the settings' if source.name.is_importable else config.env} is known only to this script or "
                "notebook, so Ray's processes could not make it.\n"
                'Put it in a module and name it as module:Name, or train in one process, with runtime="inline".'
            )
        if config.address and config.runtime == "inline":
            raise UserError("--address names a Ray cluster, but the runtime is inline. Leave out one of the two.")
        return cls(config, source, facts.spec, facts.time_limit, needs, facts.keeps_statistics)

    def check_machine(self) -> None:
        """Refuse what this machine cannot run. On a cluster, others do the running."""
        if self.config.cluster:
            return
        resolve_device(self.config.learner.device)
        if self.replay_bytes > (free := machine.memory_bytes()):
            fitting = int(0.8 * self.config.replay.capacity * free / self.replay_bytes)
            raise UserError(
                f"replay.capacity {self.config.replay.capacity:,} needs {self.replay_bytes / 1e9:,.1f} GB of memory, "
                f"but {free / 1e9:,.1f} GB is available.\nLower it to {fitting:,} or less."
            )

    def warnings(self) -> list[str]:
        config, found = self.config, self.config.algo.warnings()
        if not self.is_offline and config.steps / self.total_envs < (self.time_limit or 100):
            found.append(
                f"{config.steps:,} steps over {self.total_envs:,} environments is {config.steps // self.total_envs:,} "
                "each, which may be too few for episodes to finish. Use more steps, or fewer actors or envs."
            )
        if self.pacing.total_updates == 0:
            cause = (
                f"a round of {steps:,}"
                if (steps := self.needs.round_steps)
                else f"the warm-up of {config.algo.warmup_steps:,}"
            )
            found.append(f"{cause} steps leaves no update: nothing will be learned.")
        found += (
            f"{wrapper} keeps statistics of its own in every environment, which evaluation, checkpoints and exports "
            "never get. Leave it out; --algo.normalize-observations is kept with the policy."
            for wrapper in self.keeps_statistics
        )
        declared = by_column(config.pixels.per_key, self.spec.observation, "pixels.per_key")
        for name, leaf in self.spec.observation.items():
            if (
                not leaf.picture
                and name not in declared
                and sum(side >= _LOOKS_LIKE_AN_IMAGE for side in leaf.shape) >= 2
            ):
                found.append(f"{name} is not taken as an image, and will be flattened. {WHAT_AN_IMAGE_IS}")
            elif leaf.picture and leaf.shape[0] == 4 and leaf.picture.channels_last and not config.pixels.stack:
                found.append(f"the 4 channels of {name} are taken as a stack of frames. If not, set --pixels.stack.")
        return found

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
