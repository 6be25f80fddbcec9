"""A translator's training: one loop in one process, with the progress, metrics and checkpoints of any run."""

import contextlib
import itertools
import logging
import time

import numpy as np
import torch

from volery.common.errors import RunFailed
from volery.common.pictures import contact_sheet
from volery.common.signals import StopSignals
from volery.common.spec import Array
from volery.learner.backend.hardware import torch_threads
from volery.learner.batch import Batch
from volery.learner.trainer import Trainer
from volery.learner.translation.algorithms import TRANSLATORS, CycleGAN, picture_batch, to_bytes, to_signed
from volery.learner.translation.translator import TranslatorInfo, encode_translator
from volery.runs import commands
from volery.runs.lease import Lease
from volery.runs.manifest import LEARNER_FILE, POLICY_FILE, ManifestFile
from volery.runs.status import LiveFiles, RunState, Status
from volery.telemetry.collector import state_metric
from volery.telemetry.files import MetricsWriter
from volery.telemetry.metrics import METRICS, MetricValue
from volery.telemetry.prometheus import PrometheusExporter
from volery.telemetry.terminal import StatusDisplay
from volery.translation.config import TranslationConfig
from volery.translation.dataset import Dataset, spread_over

_SHEETS, _SHEET_COLUMNS, _REPORT_SECONDS = 20, 8, 1.0
_COMMON_METRICS = {metric.name: metric for metric in METRICS}

logger = logging.getLogger(__name__)


class TranslatorTraining:
    """Trains a translator whose run folder is open."""

    def __init__(
        self,
        config: TranslationConfig,
        dataset: Dataset,
        manifest: ManifestFile,
        lease: Lease,
        exporter: PrometheusExporter,
        status: Status,
    ) -> None:
        self._config, self._dataset, self._manifest, self._lease = config, dataset, manifest, lease
        self._exporter, self._status, self._folder = exporter, status, manifest.folder
        self._names = (f"{lease.epoch}-{number}" for number in itertools.count(1))
        self._reported_at = self._saved_at = time.monotonic()
        self._values: list[MetricValue] = []

    def run(self) -> Status:
        """Returns the last status, or raises what ended the run."""
        with contextlib.ExitStack() as stack:
            signals = stack.enter_context(StopSignals(on_interrupt=self._folder.storage.stop_waiting))
            stack.enter_context(torch_threads(self._config.learner.threads))
            writer = MetricsWriter(self._folder.metrics, self._folder.tensorboard, self._lease.epoch)
            self._writer = stack.enter_context(contextlib.closing(writer))
            self._live_files = LiveFiles(self._folder)
            self._display = stack.enter_context(contextlib.closing(StatusDisplay()))
            try:
                self._end(self._train(signals))
            except KeyboardInterrupt:
                self._end("stopped")
            except Exception as error:
                logger.error("%s", error, exc_info=not isinstance(error, RunFailed))
                with contextlib.suppress(RunFailed):
                    self._end("failed", str(error) or repr(error))
                if isinstance(error, FloatingPointError | torch.OutOfMemoryError):
                    raise RunFailed(str(error)) from error
                raise
        status, folder = self._status, self._folder
        logger.info("%s at %s updates; sample sheets are in %s", status.state, f"{status.updates:,}", folder.samples)
        is_finished = status.state == "finished"
        logger.info(
            "next: volery %s", f"translate {folder} --apply IMAGE --out FILE" if is_finished else f"resume {folder}"
        )
        return status

    def _train(self, signals: StopSignals) -> RunState:
        config = self._config
        trainer = Trainer(
            TRANSLATORS[config.algorithm], config.algo, self._manifest.current.spec, config.learner, config.seed
        )
        if checkpoint := self._manifest.newest_intact():
            trainer.load(self._folder.checkpoints / checkpoint.name / LEARNER_FILE)
        elif isinstance(trainer.algorithm, CycleGAN):
            trainer.algorithm.use_backgrounds(torch.from_numpy(self._dataset.backgrounds()))
        precision = "bf16" if trainer.backend.dtype == torch.bfloat16 else "fp32"
        logger.info("learner: on %s in %s, from update %s", trainer.backend.device, precision, f"{trainer.updates:,}")
        self._status = self._status.model_copy(update={"state": "running", "updates": trainer.updates})
        receive = commands.receiver(self._folder)
        while trainer.updates < config.steps and not signals.received:
            trainer.update(self._batch(trainer), trainer.updates / config.steps)
            if trainer.updates * _SHEETS // config.steps > (trainer.updates - 1) * _SHEETS // config.steps:
                self._write_sheet(trainer)
            if time.monotonic() - self._reported_at >= _REPORT_SECONDS:
                self._report(trainer)
                if commands.STOP in (receive() or {}):
                    break
            if time.monotonic() - self._saved_at >= config.checkpoint.every_seconds:
                self._save(trainer)
        self._save(trainer)
        self._report(trainer)
        return "finished" if trainer.updates == config.steps else "stopped"

    def _batch(self, trainer: Trainer) -> Batch:
        """It depends only on the seed and the update's number, so a resumed run draws what an unbroken one would."""
        rng, count = np.random.default_rng([self._config.seed, trainer.updates]), self._config.algo.batch_size
        source, target = self._dataset
        rows = rng.integers(len(source), size=count)
        others = rows if self._config.paired else rng.integers(len(target), size=count)
        return picture_batch(*(torch.from_numpy(x).to(trainer.backend.device) for x in (source[rows], target[others])))

    def _save(self, trainer: Trainer) -> None:
        config, path = self._config, self._folder.checkpoints / (name := next(self._names))
        algo = config.algo.model_dump(mode="json")
        info = TranslatorInfo(algorithm=config.algorithm, algo=algo, size=self._dataset.size, updates=trainer.updates)
        (path / LEARNER_FILE).write(trainer.checkpoint())
        (path / POLICY_FILE).write(encode_translator(info, trainer.policy_weights()))
        files, counts = [LEARNER_FILE, POLICY_FILE], {"updates": trainer.updates, "env_steps": 0, "episodes": 0}
        self._manifest.commit_checkpoint(name, self._manifest.checksums(name, files), counts, config.checkpoint.keep)
        self._manifest.follow_commit(self._folder.translator)
        self._saved_at = time.monotonic()

    @torch.no_grad()
    def _write_sheet(self, trainer: Trainer) -> None:
        """Its rows are source pictures, their translations, target pictures and, for CycleGAN, their translations."""
        networks, rows = trainer.algorithm.policy.get_submodule("networks").eval(), list[Array]()
        for side, network in itertools.zip_longest(self._dataset, networks.children()):
            rows += list(pictures := side[spread_over(range(len(side)), _SHEET_COLUMNS)])
            if network:
                translated = network(to_signed(torch.from_numpy(pictures).to(trainer.backend.device)))
                rows += list(to_bytes(translated).numpy(force=True))
        networks.train()
        sheet = contact_sheet(rows, _SHEET_COLUMNS)
        (self._folder.samples / f"{trainer.updates:07}.png").write(sheet, durable=False)
        self._writer.write_image(trainer.updates, "samples", sheet)

    def _report(self, trainer: Trainer) -> None:
        losses, now = trainer.metrics(), time.monotonic()
        rate = (trainer.updates - self._status.updates) / (now - self._reported_at)
        detail = ", ".join(f"{name.removesuffix('_loss')} {value:.3g}" for name, value in losses.items())
        self._reported_at = now
        self._status = self._status.model_copy(
            update={"updates": trainer.updates, "updates_per_second": rate, "detail": detail}
        )
        known = {metric.name: metric for metric in trainer.algorithm.metrics} | _COMMON_METRICS
        numbers = {"updates": trainer.updates, "updates_per_second": rate} | losses
        self._values = [MetricValue(known[name], {(): value}) for name, value in numbers.items()]
        self._writer.write(trainer.updates, self._values)
        self._publish()
        self._display.show(self._status)

    def _end(self, state: RunState, error: str | None = None) -> None:
        self._status = self._status.model_copy(update={"state": state, "error": error, "metrics_url": None})
        self._publish()

    def _publish(self) -> None:
        status = self._status
        about = MetricValue(_COMMON_METRICS["info"], {(status.algorithm, status.env): 1})
        self._exporter.publish(status.run_dir.name, [about, state_metric(status.state), *self._values])
        self._live_files.write(status, self._exporter.text())
