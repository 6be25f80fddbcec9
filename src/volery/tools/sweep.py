"""Training every combination of a grid, a few at a time. The run folders are the only record of how far it is."""

import contextlib
import json
import subprocess
import sys
import time
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import tomli_w

from volery.actors.env_factory import probing_once
from volery.common.errors import RunFailed, UserError
from volery.common.files import printable, refuse_special_files, write_atomically, writing
from volery.common.secrets import redacted
from volery.common.signals import StopSignals
from volery.config.experiment import Experiment
from volery.config.grid import read_grid
from volery.config.keys import FlatSettings, read_toml
from volery.config.layers import given_layers, validate, with_presets
from volery.config.memory.estimate import MemoryEstimator
from volery.config.memory.limits import check_memory, check_memory_together
from volery.config.resolve import experiment_for
from volery.config.stored import stored_config
from volery.runs.experiments import new_experiment, repeated_experiment
from volery.runs.folder import RunFolder, refuse_if_unfit, runs_root
from volery.runs.lease import live_holder
from volery.runs.manifest import Manifest
from volery.runs.status import Status, read_status
from volery.telemetry.terminal import print_message, status_fields

_LOOK_EVERY_SECONDS = 0.2
_REFUSED = 2


@dataclass
class _Run:
    folder: RunFolder
    settings: FlatSettings
    steps: int
    needs_scoring: bool = False
    """It is stored with other settings for its evaluation."""
    process: subprocess.Popen[bytes] | None = None
    damage: str | None = None
    """Why its folder cannot be used. It counts as failed, and the others go on."""

    @property
    def name(self) -> str:
        return self.folder.path.name

    @property
    def status(self) -> Status | None:
        try:
            return None if self.damage else read_status(self.folder)
        except (UserError, OSError, RecursionError):
            return None

    @property
    def is_finished(self) -> bool:
        is_trained = (status := self.status) and status.state == "finished" and status.position >= self.steps
        return bool(is_trained) and not (self.needs_scoring and (self.process is None or self.process.returncode != 0))

    @property
    def is_busy(self) -> bool:
        """A run that another command has started, such as a sweep that was killed, is waited for."""
        if self.damage:
            return False
        if self.process and self.process.poll() is None:
            return True
        is_held = live_holder(self.folder) is not None
        if is_held and self.process and self.process.returncode == _REFUSED:  # the other was just ahead
            self.process = None
        return is_held

    @property
    def output(self) -> Path:
        return self.folder.path / "output.log"

    def start(self) -> None:
        file = self.folder.path / "sweep.toml"
        command = [sys.executable, "-P", "-m", "volery", "train", f"--config={file}", f"--run-dir={self.folder.path}"]
        try:
            with writing(self.folder.path):
                has_secret = redacted(self.settings) != self.settings
                write_atomically(file, tomli_w.dumps(self.settings).encode(), private=has_secret)
                with self.output.open("ab") as output:
                    self.process = subprocess.Popen(
                        [*command, "--resume-if-present"], stdin=subprocess.DEVNULL, stdout=output, stderr=output
                    )
        except RunFailed as error:
            self.damage = str(error)


def sweep(file: Path, folder: str | None, parallel: int) -> None:
    """Raises RunFailed at the end if any run failed. A signal stops the runs, and starts no more."""
    root = RunFolder.at(folder).path if folder else runs_root() / file.stem
    refuse_if_unfit(root)
    runs = _checked_runs(file, root, parallel)
    queue = deque(sorted((run for run in runs if not run.is_finished), key=lambda run: not run.is_busy))
    counts = f"{len(runs) - len(queue):,} finished, {len(queue):,} to do, {parallel} at a time"
    print_message(f"{len(runs):,} runs in {printable(root)}: {counts}")
    results, active = Counter(finished=len(runs) - len(queue)), list[_Run]()
    with StopSignals() as signals:
        while (queue or active) and not signals.received:
            while queue and len(active) < parallel:
                active.append(run := queue.popleft())
                if not run.damage:
                    doing = "waiting for" if run.is_busy else "resuming" if run.folder.holds_run else "starting"
                    print_message(f"{doing} {run.name}")
            for run in [run for run in active if not run.is_busy]:
                if run.process or run.damage or run.is_finished:
                    active.remove(run)
                    results[_conclude(run)] += 1
                else:
                    run.start()
            time.sleep(_LOOK_EVERY_SECONDS)
        results.update(_stop([run for run in active if run.process]))

    left = len(runs) - results["finished"] - results["failed"]
    summary = f"{results['finished']:,} finished, {results['failed']:,} failed, {left:,} left"
    if results["failed"]:
        raise RunFailed(f"{summary}.\nRepeat the command to try those again.")
    print_message(f"{summary}. Repeat the command to go on." if left else summary)


def submit_sweep(address: str, file: Path, folder: str | None, parallel: int) -> int:
    from volery.tools.submit import submit

    if not file.resolve().is_relative_to(Path.cwd()):
        raise UserError(f"{file} must be inside the working directory, which is what the cluster gets.")
    with probing_once():
        for name, settings in read_grid(file).items():
            with _about(name):
                _check_for_cluster(settings)
    arguments = ["sweep", f"./{file.resolve().relative_to(Path.cwd())}", f"--parallel={parallel}"]
    return submit(address, [*arguments, f"--dir={folder}"] if folder else arguments, detach=True)


def _check_for_cluster(settings: FlatSettings) -> None:
    """The environment may exist only there. It is made here only for settings that its spaces might make right."""
    try:
        validate(with_presets(settings))
    except UserError as doubt:
        try:
            env_info = validate(with_presets(settings), skip_algo=True).env_factory.probe()
        except UserError:
            raise doubt from None
        experiment_for(given_layers(settings), env_info)


@probing_once()
def _checked_runs(file: Path, root: Path, parallel: int) -> list[_Run]:
    """A mistake in the last run is found before the first starts."""
    runs, to_start, estimator = [], [], MemoryEstimator()
    new: dict[str, Experiment] = {}
    for name, settings in read_grid(file).items():
        with _about(name):
            config = validate(with_presets(settings), skip_algo=True)
            if "redis" in settings:
                raise UserError("its Redis URL would be stored with the run. Give it in VOLERY_REDIS instead.")
            folder = RunFolder(root / name)
            runs.append(run := _Run(folder, settings, config.steps, damage=_damage(folder)))
            if not run.damage and folder.holds_run:
                experiment = repeated_experiment(settings, None, folder)
                run.needs_scoring = experiment.config.eval != stored_config(folder.config).eval
            else:
                if (unseeded := json.dumps(settings | {"seed": 0}, default=str)) not in new:
                    new[unseeded] = new_experiment({"actors.count": 1} | settings)  # which needs no timing
                experiment = new[unseeded]
            if not (experiment.config.cluster or run.damage or run.is_finished or run.is_busy):
                check_memory(experiment, estimator)
                to_start.append(experiment)
    check_memory_together(to_start, parallel, estimator)
    return runs


def _damage(folder: RunFolder) -> str | None:
    try:
        refuse_special_files(folder.path, folder.path / "leases")
        live_holder(folder)
        if folder.holds_run:
            Manifest.read(folder)
            read_toml(folder.config)
    except (UserError, OSError, ValueError, RecursionError) as error:
        return str(error)
    return None


@contextlib.contextmanager
def _about(name: str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"in the run {name}: {error}") from error


def _stop(runs: list[_Run]) -> list[str]:
    processes = [run.process for run in runs if run.process]
    for process in processes:
        process.terminate()
    for process in processes:
        process.wait()
    return [_conclude(run, interrupted=True) for run in runs]


def _conclude(run: _Run, interrupted: bool = False) -> str:
    if run.is_finished and (status := run.status):
        print_message(
            f"finished {run.name}: return {status_fields(status)['return']}, eval {status_fields(status)['eval']}"
        )
        return "finished"
    if run.damage:
        print_message(
            printable(f"failed {run.name}: {run.damage}\n  Repair or delete {run.folder.path}"), is_problem=True
        )
        return "failed"
    if interrupted or (run.process and run.process.returncode == 0):
        print_message(f"stopped {run.name}")
        return "stopped"
    status = run.status
    if run.process and run.process.returncode == _REFUSED:
        cause = run.output.read_text(errors="replace").rpartition("error: ")[2].partition("\n")[0]
    else:
        cause = status.error.partition("\n")[0] if status and status.error else "it did not start"
    print_message(printable(f"failed {run.name}: {cause}\n  see {run.output}"), is_problem=True)
    return "failed"
