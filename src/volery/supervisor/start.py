"""Opening a run folder, for a new run or a resumed one."""

import contextlib
import dataclasses
import logging
import secrets
from collections.abc import Iterator, Mapping
from typing import Any

from volery.common.errors import UserError
from volery.common.files import write_atomically
from volery.common.roles import INCARNATIONS_PER_EPOCH
from volery.config.checks import check_machine, checked
from volery.config.experiment import Experiment
from volery.config.stored import refuse_contradictions, stored_config
from volery.demos.file import Demos
from volery.demos.load import load_demos
from volery.runs import commands, lease
from volery.runs.folder import RunFolder, refuse_if_temporary, runs_root
from volery.runs.initial import initial_weights
from volery.runs.manifest import Manifest, ManifestFile
from volery.runs.starts import record_start
from volery.runs.status import Status, read_status
from volery.supervisor.announce import announce_end
from volery.supervisor.conduct import conduct
from volery.telemetry.logs import file_handler, logging_to
from volery.telemetry.prometheus import Exporter
from volery.telemetry.terminal import ConsoleHandler

logger = logging.getLogger(__name__)


def start_run(experiment: Experiment, folder: RunFolder | None, resume_if_present: bool) -> Status:
    if folder and folder.holds_run:
        if not resume_if_present:
            raise _already_holds(folder)
        refuse_contradictions(stored := stored_config(folder.config), experiment.config)
        reached = (experiment.pacing.position(c.env_steps, c.updates) for c in Manifest.read(folder).checkpoints)
        if max(reached, default=0) > experiment.config.steps:
            longer = experiment.config.model_copy(update={"steps": stored.steps})  # a resume has extended it
            experiment = dataclasses.replace(experiment, config=longer)
    return _open(experiment, folder, may_resume=resume_if_present)


def resume_run(folder: RunFolder, changes: Mapping[str, Any]) -> Status:
    Manifest.read(folder)  # a newer format is the cause to name, before its config is misread
    return _open(checked(stored_config(folder.config, changes)), folder, may_resume=True)


def _open(experiment: Experiment, folder: RunFolder | None, may_resume: bool) -> Status:
    """Everything that can be refused is refused before the folder is touched."""
    config = experiment.config
    with contextlib.ExitStack() as stack:
        stack.enter_context(logging_to(ConsoleHandler()))
        previous = _previous_status(experiment, folder) if folder and folder.holds_run else None
        if previous and previous.state == "finished" and previous.position == config.steps:
            announce_end(previous)
            return previous
        if folder:
            refuse_if_temporary(folder.path)
            lease.refuse_if_held(folder)
        check_machine(experiment)
        is_new = not (folder and folder.holds_run)
        initial = initial_weights(experiment, config.init_from) if config.init_from and is_new else None
        demos = _demonstrations(experiment, config.demos) if config.demos and is_new else None
        if config.redis:
            from volery.store.redis import RedisStore

            RedisStore(config.redis, "check").check()
        exporter = stack.enter_context(contextlib.closing(Exporter(config.metrics_host, config.metrics_port)))
        with _as_bad_input(folder):
            if config.cluster:
                from volery.runtime.ray.cluster import joined_cluster

                stack.enter_context(joined_cluster(experiment, folder.path if folder else runs_root()))
            folder = folder or RunFolder.fresh(config.algorithm, config.env)
            if not folder.holds_run:
                folder.refuse_strangers()
            held = stack.enter_context(lease.hold(folder, _last_epoch(folder)))
            if folder.holds_run and not may_resume:  # another run got here first
                raise _already_holds(folder)
            folder.make_subfolders()
        stack.enter_context(logging_to(file_handler(folder.log("supervisor"))))
        for command in commands.STOP, commands.SCALE:  # left for an earlier supervisor
            commands.take(folder, command)

        carried = {"env_steps", "updates", "replay_steps", "episode_return", "eval_return"}
        carried |= {"success_rate", "eval_success_rate"}
        status = Status(
            run_dir=folder.path,
            algorithm=config.algorithm,
            env=config.env,
            steps=config.steps,
            offline=experiment.is_offline,
            replay_capacity=config.replay.capacity,
            metrics_url=exporter.url,
            **(previous.model_dump(include=carried) if previous else {}),
        )
        status.write()
        record_start(folder)
        write_atomically(folder.config, config.to_toml().encode())
        if demos:
            demos.write(folder.demos)
            logger.info("demonstrations: %s steps in %s episodes", f"{demos.steps:,}", f"{demos.episodes:,}")
        if initial:
            write_atomically(folder.initial, initial[0])
            logger.info("starting from %s: %s", config.init_from, initial[1])
        if folder.holds_run:
            manifest = ManifestFile(folder, Manifest.read(folder))
        else:
            fresh = Manifest(spec=experiment.spec, shards=config.replay.shards, warmup_steps=config.algo.warmup_steps)
            manifest = ManifestFile(folder, fresh)
            manifest.commit()
        return conduct(experiment, manifest, held, exporter, status, run_id=secrets.token_hex(8))


def _demonstrations(experiment: Experiment, source: str) -> Demos:
    demos = load_demos(source, experiment.spec, experiment.time_limit)
    if not (demos.has_rewards or experiment.needs.demonstrations):
        raise UserError(
            f"--demos {source} has no rewards, which {experiment.config.algorithm} needs.\n"
            "Add an array named rewards, or use sqil, gail, airl or bc."
        )
    if 2 * demos.episodes > demos.steps:
        logger.warning(
            "most episodes in --demos have one step. If they should not, check that the end flags are true only at an "
            "end, and that each next state is the following step's state."
        )
    return demos


def _previous_status(experiment: Experiment, folder: RunFolder) -> Status | None:
    manifest = Manifest.read(folder)
    if not manifest.spec.matches(experiment.spec):
        raise UserError(
            f"{experiment.config.env} no longer has the spaces that {folder} was trained on.\n"
            "Put the environment back as it was, or start a new run."
        )
    try:
        status = read_status(folder)
    except UserError:
        return None
    if experiment.config.steps < status.position:
        raise UserError(f"{folder} has {status.position:,} steps already, so --steps cannot be fewer.")
    return status


def _last_epoch(folder: RunFolder) -> int:
    """The logs know it too, in case a copy of the folder left out leases/."""
    epochs = [int(path.stem) // INCARNATIONS_PER_EPOCH for path in folder.replay.glob("*/*/[0-9]*.owner")]
    epochs += [int(path.name.partition("-")[0]) for path in folder.checkpoints.glob("[0-9]*-[0-9]*")]
    return max(epochs, default=0)


@contextlib.contextmanager
def _as_bad_input(folder: RunFolder | None) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(
            f"the run folder {folder or f'under {runs_root()}'} cannot be written: {error.strerror}."
        ) from error


def _already_holds(folder: RunFolder) -> UserError:
    return UserError(
        f"{folder} already holds a run.\nContinue it with: volery resume {folder}\nOr choose another --run-dir."
    )
