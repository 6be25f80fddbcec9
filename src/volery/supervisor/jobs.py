"""What each role is started with."""

from volery.common.roles import INCARNATIONS_PER_EPOCH
from volery.common.storage import Storage
from volery.config.experiment import Experiment
from volery.runs.manifest import ManifestFile, priorities_file
from volery.runtime.base import RoleJob, ShardJob
from volery.supervisor.crew import Member


def job_for(member: Member, experiment: Experiment, manifest: ManifestFile, epoch: int) -> RoleJob | ShardJob:
    if member.role == "shard":
        return shard_job(member.index, member.incarnation, experiment, manifest, epoch)
    checkpoint = manifest.newest_intact() if member.role == "learner" else None
    path = manifest.folder.checkpoints / checkpoint.name if checkpoint else None
    return RoleJob(member.role, member.index, member.incarnation, manifest.folder, experiment, path)


def shard_job(index: int, incarnation: int, experiment: Experiment, manifest: ManifestFile, epoch: int) -> ShardJob:
    config, current = experiment.config, manifest.current
    log = manifest.folder.shard_log(current.replay_generation, index) if config.replay.log else None
    return ShardJob(
        "shard",
        index,
        incarnation,
        manifest.folder,
        experiment.layouts(current.shards)[index],
        config.seed,
        log,
        _priorities(index, log, manifest) if log and config.algo.prioritized else None,
        min_incarnation=epoch * INCARNATIONS_PER_EPOCH,
    )


def _priorities(index: int, log: Storage, manifest: ManifestFile) -> Storage | None:
    """The newest that were saved for this log: in a checkpoint, or else beside the log when it was dealt out."""
    checkpoint = manifest.newest_intact()
    saved = checkpoint and checkpoint.replay_generation == manifest.current.replay_generation
    path = (manifest.folder.checkpoints / checkpoint.name if checkpoint and saved else log) / priorities_file(index)
    return path if path.exists() else None
