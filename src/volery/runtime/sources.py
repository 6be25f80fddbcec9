"""Where a learner's batches come from: replay, rounds, demonstrations, or a mixture."""

from dataclasses import replace

from volery.common import seeds
from volery.common.errors import RunFailed, UserError
from volery.common.replay import BatchSource, Connect
from volery.replay_server.client import ReplayClient
from volery.replay_server.config import Layout
from volery.replay_server.rounds import Rounds
from volery.runtime.base import RoleJob

_BLOCK_BYTES = 4 << 20
_BLOCK_BATCHES = 64
_PRIORITIZED_BLOCK_BATCHES = 8  # a block is drawn by the priorities from before its own updates


def block_batches(job: RoleJob) -> int:
    experiment, algo, window = job.experiment, job.experiment.config.algo, job.experiment.needs.window
    if experiment.needs.round_steps:
        return 1
    batch_bytes = algo.batch_size * (2 * window.stack + window.sequence) * experiment.layouts()[0].row_bytes
    return max(2, min(_PRIORITIZED_BLOCK_BATCHES if algo.prioritized else _BLOCK_BATCHES, _BLOCK_BYTES // batch_bytes))


def batch_source(job: RoleJob, connect: Connect, updates: int) -> BatchSource:
    config, needs = job.experiment.config, job.experiment.needs
    rng = seeds.generator(config.seed, "learner", job.incarnation)
    replay = ReplayClient(connect, config.replay.shards, config.algo.batch_size, rng)
    own: BatchSource = Rounds(connect, needs.round_steps, updates) if needs.round_steps else replay
    if not config.demos:
        return own
    from volery.demos.file import Demos
    from volery.replay_server.demonstrations import Among, Beside, Demonstrations  # here, as they need a whole shard

    try:
        demos = Demos.read(job.folder.demos)
    except UserError as error:
        raise RunFailed(f"{job.folder.demos}: {str(error).splitlines()[0]}\nRestore it from a copy.") from error
    # Where the environment's reward is not learned from, a demonstrated step is worth 1.
    window = replace(needs.window, extras={}, reward=None if needs.window.reward is None else 1.0)
    demonstrations = Demonstrations(Layout(demos.spec, window, demos.steps), demos.rows, config.algo.batch_size, rng)
    match needs.demonstrations:
        case "alone":
            return demonstrations
        case "beside":
            return Beside(own, demonstrations)
        case _:
            return Among(replay, demonstrations, config.algo.demo_share, rng)
