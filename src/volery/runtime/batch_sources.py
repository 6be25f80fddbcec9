"""Choosing where the learner gets its batches: from the shards or a mirror of them, and from demonstrations."""

import logging
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

import torch

from volery.common.errors import RunFailed, UserError
from volery.common.replay import BatchSource, ConnectToShard, ReplayBuffer
from volery.common.roles import seeded_rng
from volery.config.experiment import Experiment, mirror_bytes, mirrors_on_cpu
from volery.learner.device_memory import TorchMemory
from volery.replay_server.config import ShardLayout
from volery.replay_server.samplers import ReplaySampler
from volery.runtime.base import RoleJob

if TYPE_CHECKING:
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
    if experiment.regime.rollout_steps or not experiment.regime.collects_steps:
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
    job: RoleJob, connect: ConnectToShard, updates: int, device: torch.device, stored_steps: Callable[[], int]
) -> BatchSource:
    """The batch source of the distributed layout, for a learner that has already done `updates`."""
    config = job.experiment.config
    replay: ReplayBuffer
    if mirror_device(job.experiment, device):
        from volery.replay_server.mirror import MirrorSampler

        replay = MirrorSampler(new_mirror(job, connect, device), stored_steps)
    else:
        rng = seeded_rng(config.seed, "learner", job.incarnation)
        replay = ReplaySampler(connect, config.replay.shards, config.algo.batch_size, rng)
    return with_demonstrations(job, job.experiment.regime.batch_source(replay, connect, updates), replay)


def with_demonstrations(job: RoleJob, own_steps: BatchSource, replay: ReplayBuffer | None) -> BatchSource:
    """The algorithm decides how demonstrations join the run's own steps."""
    config, needs = job.experiment.config, job.experiment.needs
    if not config.demos:
        return own_steps
    from volery.demos.file import Demos
    from volery.replay_server.demonstrations import (  # here, as they need a whole shard
        DemoSampler,
        MixedSampler,
        PairedSampler,
    )

    try:
        demos = Demos.read(job.folder.demos)
    except UserError as error:
        raise RunFailed(f"{job.folder.demos}: {str(error).splitlines()[0]}\nRestore it from a copy.") from error
    # Where the environment's reward is not learned from, a demonstrated step is worth 1.
    window = replace(needs.window, extras={}, reward=None if needs.window.reward is None else 1.0)
    rng = seeded_rng(config.seed, "demonstrations", job.incarnation)
    demonstrations = DemoSampler(ShardLayout(demos.spec, window, demos.steps), demos.rows, config.algo.batch_size, rng)
    match needs.demonstrations:
        case "only":
            return demonstrations
        case "paired":
            return PairedSampler(own_steps, demonstrations)
        case _:
            assert replay is not None, "an on-policy run refuses to mix demonstrations into its rollouts"
            return MixedSampler(replay, demonstrations, config.algo.demo_share, rng)
