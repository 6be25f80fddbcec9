"""Choosing where the learner gets its batches: from the shards or a mirror of them, and from demonstrations."""

import logging
import math
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import torch

from volery.actors.goals import GoalEnv
from volery.common.errors import RunFailed, UserError
from volery.common.replay import BatchSource, ConnectToShard, ReplayBuffer
from volery.common.roles import seeded_rng
from volery.config.experiment import Experiment
from volery.config.sizing import mirror_bytes, mirrors_on_cpu
from volery.learner.device_memory import TorchMemory
from volery.learner.trainer import Trainer
from volery.replay_server.config import ShardLayout
from volery.replay_server.samplers import ReplaySampler
from volery.runtime.base import RoleJob

if TYPE_CHECKING:
    from volery.replay_server.demonstrations import DemoSampler
    from volery.replay_server.mirror import Mirror

_FETCH_BYTES = 4 << 20
_PRIORITIZED_FETCH_BATCHES = 8  # a group is drawn by the priorities from before its own updates

logger = logging.getLogger(__name__)


def batches_per_fetch(experiment: Experiment) -> int:
    algo, window = experiment.config.algo, experiment.needs.window
    batch_bytes = algo.batch_size * (2 * window.stack + window.sequence) * experiment.row_bytes
    batches = min(experiment.regime.max_batches_per_fetch, max(2, _FETCH_BYTES // batch_bytes))
    return min(batches, _PRIORITIZED_FETCH_BATCHES) if algo.prioritized else batches


def mirror_device(experiment: Experiment, device: torch.device) -> torch.device | None:
    """The learner's device if replay is to be mirrored there. The other half of a GPU's memory is for updates."""
    if device.type == "cpu":
        return device if mirrors_on_cpu(experiment) else None
    if not experiment.regime.samples_replay:
        return None
    if (wanted := experiment.config.replay.mirror) is None:
        wanted = 2 * mirror_bytes(experiment) <= torch.cuda.mem_get_info(device)[0]
    logger.info("replay is sampled %s", "on the GPU" if wanted else "on the host (see replay.mirror)")
    return device if wanted else None


def new_mirror(job: RoleJob, connect: ConnectToShard, device: torch.device) -> "Mirror":
    from volery.replay_server.mirror import Mirror  # here, so that actors need no numba

    config = job.experiment.config
    rng = seeded_rng(config.seed, "learner", job.incarnation)
    return Mirror(job.experiment.layouts(), TorchMemory(device), connect, config.algo.batch_size, rng)


def shard_batch_source(
    job: RoleJob, connect: ConnectToShard, trainer: Trainer, stored_steps: Callable[[], int]
) -> BatchSource:
    """The batch source of the distributed layout, from where the trainer's checkpoint left off."""
    config, updates, device = job.experiment.config, trainer.updates, trainer.backend.device
    replay: ReplayBuffer
    if mirror_device(job.experiment, device):
        from volery.replay_server.mirror import MirrorSampler

        replay = MirrorSampler(new_mirror(job, connect, device), stored_steps)
    else:
        rng = seeded_rng(config.seed, "learner", job.incarnation)
        replay = ReplaySampler(connect, config.replay.shards, config.algo.batch_size, rng)
    own_steps = job.experiment.regime.batch_source(replay, connect, updates, trainer.cursor)
    return with_other_sources(job, own_steps, replay, connect, updates)


def with_other_sources(
    job: RoleJob, own_steps: BatchSource, replay: ReplayBuffer | None, connect: ConnectToShard, updates: int
) -> BatchSource:
    """Adds demonstrations, interventions and the rewards of relabelled goals to the run's own steps."""
    source, window = _with_demonstrations(job, own_steps, replay, connect, updates), job.experiment.needs.window
    if not window.hindsight:
        return source
    from volery.replay_server.hindsight import HindsightRewards

    return HindsightRewards(source, GoalEnv(job.experiment.goal_env_factory), window)


def _with_demonstrations(
    job: RoleJob, own_steps: BatchSource, replay: ReplayBuffer | None, connect: ConnectToShard, updates: int
) -> BatchSource:
    """The algorithm decides how demonstrations join the run's own steps."""
    config, needs, regime = job.experiment.config, job.experiment.needs, job.experiment.regime
    if not (config.demos or config.may_have_interventions):
        return own_steps
    from volery.replay_server.demonstrations import (  # here, as they need a whole shard
        MixedSampler,
        PairedSampler,
        PretrainingSampler,
    )

    rng = seeded_rng(config.seed, "demonstrations", job.incarnation)
    demonstrations = _demo_sampler(job, rng) if config.demos else None
    if demonstrations and (needs.demonstrations == "only" or not regime.collects_steps):
        return demonstrations
    if demonstrations and needs.demonstrations == "paired":
        return PairedSampler(own_steps, demonstrations)
    assert replay is not None, "an on-policy run refuses to mix demonstrations into its rollouts"
    interventions = None
    if config.may_have_interventions and not needs.demonstrations:  # imitation would give them its own steps' reward
        places = math.ceil((config.algo.demo_share or 1) * config.algo.batch_size)
        interventions = ReplaySampler(connect, config.replay.shards, places, rng, only_interventions=True)
    mixed = MixedSampler(replay, demonstrations, config.algo.demo_share, rng, interventions)
    return PretrainingSampler(demonstrations, regime.pretrain_updates - updates, mixed) if demonstrations else mixed


def _demo_sampler(job: RoleJob, rng: np.random.Generator) -> "DemoSampler":
    from volery.demos.file import Demos
    from volery.replay_server.demonstrations import DemoSampler

    try:
        demos = Demos.read(job.folder.demos)
    except UserError as error:
        raise RunFailed(f"{job.folder.demos}: {str(error).splitlines()[0]}\nRestore it from a copy.") from error
    # Where the environment's reward is not learned from, a demonstrated step is worth 1.
    window = job.experiment.needs.window
    window = replace(window, extras={}, reward=None if window.reward is None else 1.0)
    layout = ShardLayout(demos.spec, window, demos.steps)
    return DemoSampler(layout, demos.rows, job.experiment.config.algo.batch_size, rng)
