"""Preparing the run folder's replay logs for a start, which may mean resharding them."""

import logging

from volery.common.roles import INCARNATIONS_PER_EPOCH, seeded_rng
from volery.config.experiment import Experiment
from volery.runs.manifest import ManifestFile, priorities_file
from volery.runtime.shard_server import ShardServer
from volery.supervisor.workers import shard_job

logger = logging.getLogger(__name__)


def prepare_replay(experiment: Experiment, manifest: ManifestFile, epoch: int) -> None:
    """New logs go into a new generation, and only the manifest switches to it: a kill on the way changes nothing."""
    folder, replay = manifest.folder, experiment.config.replay
    _remove_other_generations(manifest)
    generation = manifest.current.replay_generation
    if not (folder.replay / str(generation)).exists():  # saved priorities must not land on the steps that refill it
        manifest.commit(shards=replay.shards, replay_generation=generation + bool(manifest.current.checkpoints))
    elif replay.shards != manifest.current.shards:
        logger.info("changing the number of replay shards from %d to %d", manifest.current.shards, replay.shards)
        _reshard(experiment, manifest, epoch)
        manifest.commit(shards=replay.shards, replay_generation=generation + 1)
        _remove_other_generations(manifest)


def _reshard(experiment: Experiment, manifest: ManifestFile, epoch: int) -> None:
    from volery.replay_server.log import WriteAheadLog
    from volery.replay_server.reshard import fill_shard
    from volery.replay_server.shard import ReplayShard

    incarnation = epoch * INCARNATIONS_PER_EPOCH
    jobs = [shard_job(index, incarnation, experiment, manifest, epoch) for index in range(manifest.current.shards)]
    sources = [ShardServer(job).shard for job in jobs]
    for source in sources:  # the actors have been retired already
        for offset in source.ingest.clients.values():
            source.ring.truncate(offset.tails)
    evicted = sum(source.ingest.inserted - source.ring.held for source in sources)
    for index, layout in enumerate(layouts := experiment.layouts()):
        path = manifest.folder.shard_log(manifest.current.replay_generation + 1, index)
        target = ReplayShard(layout, seeded_rng(0, "unused"), WriteAheadLog(path, incarnation))
        fill_shard(target, index, len(layouts), sources)
        if index == 0:
            target.count_evicted(evicted)
        target.save(path / priorities_file(index) if experiment.config.algo.prioritized else None)
        target.sync()
        target.close()
    for source in sources:
        source.close()


def _remove_other_generations(manifest: ManifestFile) -> None:
    for path in manifest.folder.replay.iterdir():
        is_ours = all(log.name.startswith(("shard-", ".")) for log in path.iterdir())  # replay/ may be a link
        if (
            path.name.isdecimal()
            and int(path.name) != manifest.current.replay_generation
            and is_ours
            and path.iterdir()
        ):
            path.delete()
