"""What a run says when it starts and when it ends."""

import logging
import math

from volery.config.doubts import doubts
from volery.config.experiment import Experiment
from volery.config.treatment import treatments
from volery.runs.folder import RunFolder
from volery.runs.status import Status
from volery.telemetry.terminal import facts

logger = logging.getLogger(__name__)


def announce_start(experiment: Experiment, status: Status) -> None:
    config, replay = experiment.config, experiment.config.replay
    logger.info("%s on %s for %s steps, seed %d", config.algorithm, config.env, f"{config.steps:,}", config.seed)
    logger.info("  presets  %s", ", ".join(config.presets) or "none")
    logger.info("  actors   %d x %d envs, %s runtime", config.actors.count, config.actors.envs, config.runtime)
    for line in treatments(experiment.spec, config.algo.normalize_observations):
        logger.info("  input    %s", line)
    usual, most = (math.ceil(size / 1e6) for size in (experiment.replay_bytes, experiment.most_replay_bytes))
    size = f"{usual:,} MB" if usual == most else f"about {usual:,} MB; with very short episodes {most:,} MB"
    logger.info("  replay   %d x %s steps, %s at most", replay.shards, f"{replay.capacity // replay.shards:,}", size)
    logger.info("  folder   %s", RunFolder(status.run_dir))
    logger.info("  metrics  %s", status.metrics_url)
    for warning in doubts(experiment):
        logger.warning("%s", warning)


def announce_end(status: Status) -> None:
    folder, shown = RunFolder(status.run_dir), facts(status)
    steps = "" if status.offline else f"{status.env_steps:,} steps and "
    logger.info("%s at %s%s updates", status.state, steps, shown["updates"])
    if status.bad_steps:
        logger.info("bad steps: %s", shown["bad steps"])
    if status.eval_return is not None or status.eval_bad_episodes:
        logger.info("%s evaluation: mean return %s", "final" if status.state == "finished" else "last", shown["eval"])
    elif status.episode_return is not None:
        logger.info("last training episodes: mean return %s", shown["return"])
    logger.info("next: volery %s %s", "eval" if status.state == "finished" else "resume", folder)
