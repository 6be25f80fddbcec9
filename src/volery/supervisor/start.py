"""Opening a run folder, for a new run or a resumed one."""

import contextlib
import json
import logging
import secrets
import time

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
from volery.supervisor.training import log_end, run_training
from volery.telemetry.files import LogFileHandler, logging_to
from volery.telemetry.prometheus import PrometheusExporter
from volery.telemetry.terminal import ConsoleHandler
from volery.telemetry.tracking.processes import require_trackers, tracking

_UNSCORED = {"eval_return": None, "eval_success_rate": None, "eval_bad_episodes": 0, "eval_cut_episodes": 0}

logger = logging.getLogger(__name__)


def start_run(experiment: Experiment, folder: RunFolder | None, may_resume: bool) -> Status:
    """Opens the folder and trains. Every check of the input comes before anything is written to the folder."""
    if folder and folder.holds_run and not may_resume:
        raise already_holds(folder)
    config, code = experiment.config, fingerprint(experiment)
    with contextlib.ExitStack() as stack:
        stack.enter_context(logging_to(ConsoleHandler()))
        require_trackers(config.track)
        previous = _previous_status(experiment, folder) if folder and folder.holds_run else None
        changed = changed_code(folder, code, since_training=False) if folder and folder.holds_run else []
        if folder and previous and previous.stop_rule and stored_config(folder.config).stop != config.stop:
            previous = previous.model_copy(update={"stop_reason": None})
        is_trained = previous and (previous.position >= config.steps or previous.stop_rule)
        if folder and previous and previous.state == "finished" and is_trained:
            if not changed and (stored := stored_config(folder.config)).eval == config.eval:
                _store_changes(folder, stored, config, previous)
                with tracking(folder, config.track):  # which sends what it could not before
                    log_end(previous)
                return previous
            previous = previous.model_copy(update=_UNSCORED)
        callback = find_callback(config.callback) if config.callback else None
        refuse_unavailable(folder)
        check_machine(experiment)
        if config.runtime != "inline" and not config.cluster:
            require_private_ray()
        is_new = not (folder and folder.holds_run)
        has_new_task = folder and not is_new and stored_config(folder.config).eval.task != config.eval.task
        initial = initial_weights(experiment, config.init_from) if config.init_from and is_new else None
        demos = checked_demos(experiment, config.demos) if config.demos and is_new else None
        if experiment.needs.window.hindsight and is_new:
            GoalEnv(experiment.goal_env_factory).try_out(experiment.spec.observation[DESIRED_GOAL])
        if config.listen:
            require_free(Address.parse(config.listen))
        translator = _translator(config.pixels, None if is_new else folder)
        if config.redis:
            from volery.runtime.redis_store import RedisStore

            RedisStore(config.redis, "check").check()
        exporter = stack.enter_context(contextlib.closing(PrometheusExporter(config.metrics_host, config.metrics_port)))
        with as_bad_input(folder):
            if config.cluster:
                from volery.runtime.ray.cluster import joined_cluster

                stack.enter_context(joined_cluster(experiment, folder.path if folder else runs_root()))
            folder = folder or RunFolder.fresh(config.algorithm, config.env_label)
            run_lease = stack.enter_context(holding(folder, is_new or not may_resume))
        folder = run_lease.folder
        remember_trusted(code_references(flatten(config.model_dump(mode="json"), "")))
        remember_trusted(tracker_references(folder.path, config.track))
        if config.listen:
            Credentials.ensure(folder.token, folder.certificate, Address.parse(config.listen))
            remember_trusted({address_reference(folder.path, config.listen)})
        stack.enter_context(logging_to(LogFileHandler(folder.log("supervisor"))))
        commands.clear(folder)

        kept_fields = {
            "env_steps",
            "updates",
            "replay_steps",
            "episode_return",
            "success_rate",
            "bad_steps",
            "seconds",
            *_UNSCORED,
        }
        status = Status(
            run_dir=folder.path,
            algorithm=config.algorithm,
            env=config.env_label,
            listen=config.listen,
            steps=config.steps,
            offline=experiment.regime.unit == "updates",
            replay_capacity=config.replay.capacity,
            metrics_url=exporter.url,
            stop_reason=previous.stop_rule if previous else None,
            **(previous.model_dump(include=kept_fields) if previous else {}),
        )
        status.write(folder)
        record_start(folder, status, code, changed if status.position else [], experiment.registered_env)
        if changed and status.position:
            logger.warning(
                "the code of %s has changed at step %s, as starts.jsonl records. Replay keeps the earlier steps.",
                ", ".join(changed),
                f"{status.position:,}",
            )
        write_config(folder, config)
        if demos:
            folder.demos.write(demos.encode())
            logger.info("demonstrations: %s steps in %s episodes", f"{demos.steps:,}", f"{demos.episodes:,}")
        if translator:
            folder.translator.write(translator)
        if initial:
            folder.initial.write(initial[0])
            logger.info("starting from %s: %s", config.init_from, initial[1])
            settings = ", ".join(f"{key} = {json.dumps(value)}" for key, value in experiment.carried.items())
            logger.info("settings carried over: %s", settings or "none that differ from this run's own")
        if folder.holds_run:
            manifest = ManifestFile(folder, Manifest.read(folder))
            if config.forget_env_values:
                manifest.commit(env_values={})
            if has_new_task:
                manifest.commit(scores_since=time.time())
        else:
            fresh = Manifest(spec=experiment.spec, shards=config.replay.shards, warmup_steps=config.algo.warmup_steps)
            manifest = ManifestFile(folder, fresh)
            manifest.commit()
        stack.enter_context(tracking(folder, config.track))
        return run_training(experiment, manifest, run_lease, exporter, status, secrets.token_hex(8), callback)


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


def _previous_status(experiment: Experiment, folder: RunFolder) -> Status | None:
    try:
        status = read_status(folder)
    except UserError:
        return None
    if experiment.config.steps < status.position and not experiment.config.listen:  # clients may deliver more
        raise UserError(f"{folder} has {status.position:,} steps already, so --steps cannot be fewer.")
    return status
