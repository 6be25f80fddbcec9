"""Opening the run folder of a translator, for a new run or a resumed one."""

import contextlib
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from volery.common.errors import UserError
from volery.learner.backend.hardware import resolve_device
from volery.learner.translation.algorithms import CycleGANConfig, picture_spec
from volery.runs import commands
from volery.runs.folder import RunFolder
from volery.runs.manifest import Manifest, ManifestFile
from volery.runs.opening import already_holds, as_bad_input, holding, refuse_unavailable
from volery.runs.starts import record_start
from volery.runs.status import Status
from volery.telemetry.files import LogFileHandler, logging_to
from volery.telemetry.prometheus import PrometheusExporter
from volery.telemetry.terminal import ConsoleHandler
from volery.translation.config import TranslationConfig, new_config, stored_translation
from volery.translation.dataset import Dataset, load_dataset
from volery.translation.training import TranslatorTraining

logger = logging.getLogger(__name__)


def start_translation(settings: Mapping[str, Any], folder: RunFolder | None) -> Status:
    """Every check of the input comes before anything is written."""
    config = new_config(settings)
    if folder and folder.holds_run:
        raise already_holds(folder)
    refuse_unavailable(folder)
    resolve_device(config.learner.device)
    with logging_to(ConsoleHandler()):
        dataset = load_dataset(config)
        is_chosen, fixed = "generator" in config.algo.model_fields_set or config.paired, dataset.fixed_backgrounds()
        config = new_config(settings, min(dataset.size), fixed > 0)
        if fixed == 1 and not is_chosen:
            logger.warning(
                "only one side has a fixed background. The local generator suits a fixed camera under changing light "
                "or scenery. For a moving camera or photographs, add --algo.generator resnet."
            )
        if min(dataset.size) >> config.algo.discriminator_halvings < 3:
            raise UserError(
                f"pictures of {min(dataset.size)} pixels cannot be halved {config.algo.discriminator_halvings} times.\n"
                "Lower --algo.discriminator-halvings, or raise --size."
            )
        return _train(config, dataset, folder, is_new=True)


def resume_translation(folder: RunFolder, changes: Mapping[str, Any]) -> Status:
    config, checkpoints = stored_translation(folder, changes), Manifest.read(folder, "translator").checkpoints
    if checkpoints and config.steps < checkpoints[-1].updates:
        raise UserError(f"{folder} has {checkpoints[-1].updates:,} updates already, so --steps cannot be fewer.")
    refuse_unavailable(folder)
    resolve_device(config.learner.device)
    with logging_to(ConsoleHandler()):
        return _train(config, Dataset.read(folder.pictures), folder, is_new=False)


def _train(config: TranslationConfig, dataset: Dataset, folder: RunFolder | None, is_new: bool) -> Status:
    names = " to ".join(Path(side).expanduser().absolute().name for side in (config.source, config.target))
    with contextlib.ExitStack() as stack:
        exporter = stack.enter_context(contextlib.closing(PrometheusExporter(config.metrics_host, config.metrics_port)))
        with as_bad_input(folder):
            lease = stack.enter_context(holding(folder or RunFolder.fresh(config.algorithm, names[:100]), is_new))
        folder = lease.folder
        stack.enter_context(logging_to(LogFileHandler(folder.log("supervisor"))))
        commands.clear(folder)
        spec = picture_spec(dataset.size)
        fresh = Manifest(kind="translator", spec=spec, shards=0, warmup_steps=0)
        manifest = ManifestFile(folder, fresh if is_new else Manifest.read(folder, "translator"))
        status = Status(
            run_dir=folder.path,
            kind="translator",
            algorithm=config.algorithm,
            env=names,
            steps=config.steps,
            offline=True,
            updates=max((checkpoint.updates for checkpoint in manifest.current.checkpoints), default=0),
            replay_capacity=0,
            bottleneck="learner",
            metrics_url=exporter.url,
        )
        status.write(folder)
        record_start(folder, status, {}, [])
        folder.config.write(config.to_toml().encode())
        if is_new:
            folder.pictures.write(dataset.encode())
            manifest.commit()
        logger.info("%s from %s for %s updates, seed %d", config.algorithm, names, f"{config.steps:,}", config.seed)
        logger.info("  pictures %s and %s, %d high and %d wide", *(f"{len(side):,}" for side in dataset), *dataset.size)
        if isinstance(config.algo, CycleGANConfig):
            logger.info("  networks %s generators (--algo.generator)", config.algo.generator)
        logger.info("  folder   %s", folder)
        logger.info("  metrics  %s", exporter.url)
        return TranslatorTraining(config, dataset, manifest, lease, exporter, status).run()
