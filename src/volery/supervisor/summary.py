"""The lines that a run logs when it starts, and when it ends."""

import logging
import math

from volery.config.checks import experiment_warnings
from volery.config.experiment import Experiment
from volery.config.preprocessing import describe_preprocessing
from volery.config.schema import NO_ENV_LABELS
from volery.runs.folder import RunFolder
from volery.runs.status import Status
from volery.runs.translators import describe_translation
from volery.telemetry.terminal import status_fields

logger = logging.getLogger(__name__)


def log_start(experiment: Experiment, status: Status) -> None:
    config, replay = experiment.config, experiment.config.replay
    logger.info(
        "%s on %s for %s %s, seed %d", config.algorithm, status.env, f"{config.steps:,}", status.unit, config.seed
    )
    logger.info("  presets  %s", ", ".join(config.presets) or "none")
    layout = ", colocated with the learner" * config.actors.colocate
    has_actors = config.actors.count and experiment.regime.collects_steps
    actors = f"{config.actors.count} x {config.actors.envs} envs{layout}" if has_actors else "none"
    logger.info("  actors   %s, %s runtime", actors, config.runtime)
    if config.listen:
        logger.info("  clients  at %s, with the token in %s/token", config.listen, RunFolder(status.run_dir))
    if not config.has_env:
        logger.info("  actions  %s", experiment.spec.action_space)
    if experiment.agents > 1:
        logger.info("  agents   up to %d in each env, with one policy; each agent's step counts", experiment.agents)
    if experiment.eval_experiment:
        kwargs = f", with its own {', '.join(config.eval.env_kwargs)}" * bool(config.eval.env_kwargs)
        logger.info("  eval     in %s%s", experiment.eval_experiment.config.env, kwargs)
    for line in describe_preprocessing(experiment.spec, config.algo.normalize_observations):
        logger.info("  input    %s", line)
    if config.pixels.translator:
        logger.info("  input    %s", describe_translation(config.pixels))
    usual, largest = (math.ceil(size / 1e6) for size in (experiment.replay_bytes, experiment.max_replay_bytes))
    size = f"{usual:,} MB" if usual == largest else f"about {usual:,} MB; with very short episodes {largest:,} MB"
    if experiment.has_replay:
        logger.info(
            "  replay   %d x %s steps, %s at most", replay.shards, f"{replay.capacity // replay.shards:,}", size
        )
    logger.info("  folder   %s", RunFolder(status.run_dir))
    logger.info("  metrics  %s", status.metrics_url)
    for warning in experiment_warnings(experiment):
        logger.warning("%s", warning)


def log_end(status: Status) -> None:
    folder, shown = RunFolder(status.run_dir), status_fields(status)
    steps = f"{status.env_steps:,} steps and " if status.unit == "steps" else ""
    logger.info("%s at %s%s updates", status.state, steps, shown["updates"])
    if status.stop_reason:
        logger.info("ended by %s", status.stop_reason)
    if status.bad_steps:
        logger.info("bad steps: %s", shown["bad steps"])
    if status.eval_return is not None or status.eval_bad_episodes:
        logger.info("%s evaluation: mean return %s", "final" if status.state == "finished" else "last", shown["eval"])
    elif status.episode_return is not None:
        logger.info("last training episodes: mean return %s", shown["return"])
    command = "resume" if status.state != "finished" else "eval" if status.env not in NO_ENV_LABELS else "export"
    logger.info("next: volery %s %s%s", command, folder, " --out policy.onnx" * (command == "export"))
