"""Opening a run folder, for a new run or a resumed one."""

import contextlib
import json
import logging
import secrets
import time
from dataclasses import dataclass
from typing import Self

from volery.actors.config import PixelsConfig
from volery.actors.goals import GoalEnv
from volery.common.address import Address
from volery.common.errors import UserError
from volery.common.replay import DESIRED_GOAL
from volery.config.checks import check_machine
from volery.config.experiment import Experiment
from volery.config.keys import flatten
from volery.config.schema import Config
from volery.config.stored import stored_config
from volery.demos.file import Demos
from volery.gateway.credentials import Credentials
from volery.gateway.listening import require_free
from volery.learner.translation.translator import Translator
from volery.runs import commands
from volery.runs.experiments import write_config
from volery.runs.fingerprint import fingerprint
from volery.runs.folder import RunFolder, runs_root
from volery.runs.init_from import initial_weights
from volery.runs.manifest import Manifest, ManifestFile
from volery.runs.opening import already_holds, as_bad_input, holding, refuse_unavailable
from volery.runs.starts import changed_code, record_start
from volery.runs.status import Status, read_status
from volery.runs.translators import translator_file
from volery.runs.trust import address_reference, code_references, remember_trusted, tracker_references
from volery.runtime.ray.releases import require_private_ray
from volery.supervisor.callback import find_callback
from volery.supervisor.demonstrations import checked_demos
from volery.supervisor.summary import log_end
from volery.supervisor.training import run_training
from volery.telemetry.files import LogFileHandler, logging_to
from volery.telemetry.prometheus import PrometheusExporter
from volery.telemetry.terminal import ConsoleHandler
from volery.telemetry.tracking.processes import require_trackers, tracking

_KEPT_ON_RESUME = "env_steps", "updates", "replay_steps", "episode_return", "success_rate", "bad_steps", "seconds"
_UNSCORED = {"eval_return": None, "eval_success_rate": None, "eval_bad_episodes": 0, "eval_cut_episodes": 0}

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Inputs:
    """What is read and checked before the folder is opened, and then copied into it."""

    demos: Demos | None
    initial: tuple[bytes, str] | None
    translator: bytes | None

    @classmethod
    def read(cls, experiment: Experiment, resumed: RunFolder | None) -> Self:
        """A resumed run has its own copies."""
        config = experiment.config
        initial = initial_weights(experiment, config.init_from) if config.init_from and not resumed else None
        demos = checked_demos(experiment, config.demos) if config.demos and not resumed else None
        return cls(demos, initial, _translator(config.pixels, resumed))

    def write(self, folder: RunFolder, experiment: Experiment) -> None:
        if demos := self.demos:
            folder.demos.write(demos.encode())
            logger.info("demonstrations: %s steps in %s episodes", f"{demos.steps:,}", f"{demos.episodes:,}")
        if self.translator:
            folder.translator.write(self.translator)
        if self.initial:
            weights, description = self.initial
            folder.initial.write(weights)
            logger.info("starting from %s: %s", experiment.config.init_from, description)
            settings = ", ".join(f"{key} = {json.dumps(value)}" for key, value in experiment.carried.items())
            logger.info("settings carried over: %s", settings or "none that differ from this run's own")


def start_run(experiment: Experiment, folder: RunFolder | None, may_resume: bool) -> Status:
    """Opens the folder and trains. Every check of the input comes before anything is written to the folder."""
    resumed = folder if folder and folder.holds_run else None
    if resumed and not may_resume:
        raise already_holds(resumed)
    config, code = experiment.config, fingerprint(experiment)
    with contextlib.ExitStack() as stack:
        stack.enter_context(logging_to(ConsoleHandler()))
        require_trackers(config.track)
        previous, changed, has_new_task = None, [], False
        if resumed:
            stored, changed = stored_config(resumed.config), changed_code(resumed, code, since_training=False)
            previous, has_new_task = _previous_status(config, stored, resumed), stored.eval.task != config.eval.task
            if previous and previous.state == "finished" and (previous.position >= config.steps or previous.stop_rule):
                if not changed and stored.eval == config.eval:
                    _store_changes(resumed, stored, config, previous)
                    with tracking(resumed, config.track):  # which sends what it could not before
                        log_end(previous)
                    return previous
                previous = previous.model_copy(update=_UNSCORED)

        callback = find_callback(config.callback) if config.callback else None
        refuse_unavailable(folder)
        check_machine(experiment)
        if config.runtime != "inline" and not config.cluster:
            require_private_ray()
        inputs = _Inputs.read(experiment, resumed)
        if experiment.needs.window.hindsight and not resumed:
            GoalEnv(experiment.goal_env_factory).try_out(experiment.spec.observation[DESIRED_GOAL])
        _check_connections(config)
        exporter = stack.enter_context(contextlib.closing(PrometheusExporter(config.metrics_host, config.metrics_port)))
        with as_bad_input(folder):
            if config.cluster:
                from volery.runtime.ray.cluster import joined_cluster

                stack.enter_context(joined_cluster(experiment, folder.path if folder else runs_root()))
            folder = folder or RunFolder.fresh(config.algorithm, config.env_label)
            lease = stack.enter_context(holding(folder, not resumed, config.recovery.start_seconds))

        _grant_access(folder := lease.folder, config)
        stack.enter_context(logging_to(LogFileHandler(folder.log("supervisor"))))
        commands.clear(folder)
        (status := _first_status(experiment, folder, previous, exporter.url)).write(folder)
        record_start(folder, status, code, changed if status.position else [], experiment.registered_env)
        if changed and status.position:
            logger.warning(
                "the code of %s has changed at step %s, as starts.jsonl records. Replay keeps the earlier steps.",
                ", ".join(changed),
                f"{status.position:,}",
            )
        write_config(folder, config)
        inputs.write(folder, experiment)
        manifest = _open_manifest(experiment, folder, has_new_task)
        stack.enter_context(tracking(folder, config.track))
        return run_training(experiment, manifest, lease, exporter, status, secrets.token_hex(8), callback)


def _check_connections(config: Config) -> None:
    if config.listen:
        require_free(Address.parse(config.listen))
    if config.redis:
        from volery.runtime.redis_store import RedisStore

        RedisStore(config.redis, "check").check()


def _grant_access(folder: RunFolder, config: Config) -> None:
    """Records that the user has named this code, these trackers and this address, and makes the clients' token."""
    remember_trusted(code_references(flatten(config.model_dump(mode="json"), "")))
    remember_trusted(tracker_references(folder.path, config.track))
    if config.listen:
        Credentials.ensure(folder.token, folder.certificate, Address.parse(config.listen))
        remember_trusted({address_reference(folder.path, config.listen)})


def _first_status(experiment: Experiment, folder: RunFolder, previous: Status | None, metrics_url: str) -> Status:
    config = experiment.config
    return Status(
        run_dir=folder.path,
        algorithm=config.algorithm,
        env=config.env_label,
        listen=config.listen,
        steps=config.steps,
        offline=experiment.regime.unit == "updates",
        replay_capacity=config.replay.capacity,
        metrics_url=metrics_url,
        stop_reason=previous.stop_rule if previous else None,
        **(previous.model_dump(include={*_KEPT_ON_RESUME, *_UNSCORED}) if previous else {}),
    )


def _open_manifest(experiment: Experiment, folder: RunFolder, has_new_task: bool) -> ManifestFile:
    """Writing the first manifest is what makes the folder a run."""
    config = experiment.config
    if not folder.holds_run:
        fresh = Manifest(spec=experiment.spec, shards=config.replay.shards, warmup_steps=config.algo.warmup_steps)
        (manifest := ManifestFile(folder, fresh)).commit()
        return manifest
    manifest = ManifestFile(folder, Manifest.read(folder))
    if config.forget_env_values:
        manifest.commit(env_values={})
    if has_new_task:
        manifest.commit(scores_since=time.time())
    return manifest


def _store_changes(folder: RunFolder, stored: Config, config: Config, finished: Status) -> None:
    if stored.to_toml() != config.to_toml():
        with as_bad_input(folder), holding(folder, is_new=False) as run_lease:
            write_config(run_lease.folder, config)
        when = "trains further" if finished.stop_rule else f"is given more --steps than {finished.position:,}"
        logger.info("the changed settings are stored, and apply once the run %s", when)
    if finished.stop_rule:
        logger.info("to train further, change --%s, or set it to none", finished.stop_rule.replace("_", "-"))


def _translator(pixels: PixelsConfig, resumed: RunFolder | None) -> bytes | None:
    """Checks the run's translator, if it has one. Returns its file, if the run has no copy yet."""
    if not pixels.translator:
        return None
    file = resumed.translator if resumed else translator_file(pixels.translator)
    Translator(file, pixels.reverse_translator)
    return None if resumed else file.read_bytes()


def _previous_status(config: Config, stored: Config, folder: RunFolder) -> Status | None:
    try:
        status = read_status(folder)
    except UserError:
        return None
    if config.steps < status.position and not config.may_exceed_steps:
        raise UserError(f"{folder} has {status.position:,} steps already, so --steps cannot be fewer.")
    return (
        status.model_copy(update={"stop_reason": None}) if status.stop_rule and stored.stop != config.stop else status
    )
