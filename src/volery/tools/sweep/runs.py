"""The runs of a sweep, and training a list of them. The run folders are the only record of their progress."""

import contextlib
import json
import subprocess
import sys
import time
from collections import Counter, deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import tomli_w

from volery.actors.env_factory import caching_probes
from volery.common.errors import RunFailed, UserError
from volery.common.files import printable
from volery.common.locations import Location
from volery.common.roles import DEFAULT_START_SECONDS
from volery.common.secrets import redacted
from volery.common.signals import StopSignals
from volery.common.storage import Storage
from volery.config.experiment import Experiment
from volery.config.keys import FlatSettings, read_toml
from volery.config.layers import validate, with_presets
from volery.config.memory.estimate import MemoryEstimator
from volery.config.memory.limits import check_memory, check_memory_together
from volery.config.stored import stored_config
from volery.runs.experiments import new_experiment, repeated_experiment
from volery.runs.folder import RunFolder
from volery.runs.lease import live_holder
from volery.runs.manifest import Manifest
from volery.runs.status import Status, read_status
from volery.telemetry.terminal import print_message, status_fields

_POLL_SECONDS = 0.2
_USER_ERROR_STATUS = 2


@dataclass
class SweepRun:
    folder: RunFolder
    settings: FlatSettings
    steps: int
    trust_code: bool = False
    needs_evaluation: bool = False
    """Whether the stored run has other `eval` or `stop` settings, and so must be started again."""
    process: subprocess.Popen[bytes] | None = None
    folder_error: str | None = None
    """Why its folder cannot be used. The run counts as failed, and the others continue."""
    _capture: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)

    def __post_init__(self) -> None:
        self.folder = self.folder.with_timeout(DEFAULT_START_SECONDS)

    @property
    def poll_seconds(self) -> float:
        return max(_POLL_SECONDS, self.folder.storage.poll_seconds)

    @property
    def name(self) -> str:
        return self.folder.path.name

    @property
    def status(self) -> Status | None:
        try:
            return None if self.folder_error else read_status(self.folder)
        except (UserError, OSError, RecursionError):
            return None

    @property
    def is_finished(self) -> bool:
        is_trained = (
            (status := self.status)
            and status.state == "finished"
            and (status.position >= self.steps or status.stop_rule)
        )
        return bool(is_trained) and not (
            self.needs_evaluation and (self.process is None or self.process.returncode != 0)
        )

    @property
    def is_busy(self) -> bool:
        """Whether it is running. Another command may have started it, such as a sweep that was killed."""
        if self.folder_error:
            return False
        if self.process and self.process.poll() is None:
            return True
        self._capture.close()
        is_held = live_holder(self.folder) is not None
        if is_held and self.process and self.process.returncode == _USER_ERROR_STATUS:  # another command took it first
            self.process = None
        return is_held

    @property
    def output(self) -> Storage:
        return self.folder.storage / "output.log"

    def start(self) -> None:
        file = self.folder.storage / "sweep.toml"
        command = [sys.executable, "-P", "-m", "volery", "train", f"--config={file}", f"--run-dir={self.folder.path}"]
        command += ["--resume-if-present", *["--trust-code"] * self.trust_code]
        try:
            file.write(tomli_w.dumps(self.settings).encode(), private=redacted(self.settings) != self.settings)
            output = self._capture.enter_context(self.output.output())
            self.process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
        except RunFailed as error:
            self.folder_error = str(error)

    def wait(self) -> None:
        with self._capture:
            if self.process:
                self.process.wait()

    def last_error(self) -> str:
        """The first line of the error that the process ended with. Its environment may have printed more since."""
        lines = self.output.read_bytes().decode(errors="replace").splitlines()
        return next((line.removeprefix("error: ") for line in reversed(lines) if line.startswith("error: ")), "")


def train_all(runs: list[SweepRun], root: Location, parallel: int) -> bool:
    """Trains the unfinished runs, and then raises RunFailed if any failed. A signal stops them, and starts no more.

    Returns whether all have finished.
    """
    queue = deque(sorted((run for run in runs if not run.is_finished), key=lambda run: not run.is_busy))
    counts = f"{len(runs) - len(queue):,} finished, {len(queue):,} to do, {parallel} at a time"
    print_message(f"{len(runs):,} runs in {printable(str(root))}: {counts}")
    results, active = Counter(finished=len(runs) - len(queue)), list[SweepRun]()
    with StopSignals() as signals:
        while (queue or active) and not signals.received:
            while queue and len(active) < parallel:
                active.append(run := queue.popleft())
                if not run.folder_error:
                    verb = "waiting for" if run.is_busy else "resuming" if run.folder.holds_run else "starting"
                    print_message(f"{verb} {run.name}")
            for run in [run for run in active if not run.is_busy]:
                if run.process or run.folder_error or run.is_finished:
                    active.remove(run)
                    results[report_end(run)] += 1
                else:
                    run.start()
            time.sleep(runs[0].poll_seconds)
        results.update(stop_all([run for run in active if run.process]))

    left = len(runs) - results["finished"] - results["failed"]
    summary = f"{results['finished']:,} finished, {results['failed']:,} failed, {left:,} left"
    if results["failed"]:
        raise RunFailed(f"{summary}.\nRepeat the command to try those again.")
    print_message(f"{summary}. Repeat the command to continue." if left else summary)
    return not left


@caching_probes()
def checked_runs(named: Mapping[str, FlatSettings], root: Location, parallel: int, trust_code: bool) -> list[SweepRun]:
    """Checks every run, so that a mistake in the last is found before the first starts."""
    runs, to_start, estimator = [], [], MemoryEstimator()
    new_experiments: dict[str, Experiment] = {}
    for name, settings in named.items():
        with naming_run(name):
            config = validate(with_presets(settings), skip_algo=True)
            if "redis" in settings:
                raise UserError("its Redis URL would be stored with the run. Give it in VOLERY_REDIS instead.")
            folder = RunFolder(root / name)
            runs.append(
                run := SweepRun(folder, settings, config.steps, trust_code, folder_error=folder_error_of(folder))
            )
            if not run.folder_error and folder.holds_run:
                experiment = repeated_experiment(settings, None, folder, trust_code)
                config, stored = experiment.config, stored_config(folder.config)
                run.needs_evaluation = (config.eval, config.stop) != (stored.eval, stored.stop)
            else:
                if (unseeded := json.dumps(settings | {"seed": 0}, default=str)) not in new_experiments:
                    untimed = {"actors.count": 1} if config.has_env else {}
                    new_experiments[unseeded] = new_experiment(untimed | settings, None, trust_code)
                experiment = new_experiments[unseeded]
            if not (experiment.config.cluster or run.folder_error or run.is_finished or run.is_busy):
                check_memory(experiment, estimator)
                to_start.append(experiment)
    check_memory_together(to_start, parallel, estimator)
    return runs


def folder_error_of(folder: RunFolder) -> str | None:
    try:
        folder.refuse_special_files()
        live_holder(folder)
        if folder.holds_run:
            Manifest.read(folder)
            read_toml(folder.config)
    except (UserError, OSError, ValueError, RecursionError) as error:
        return str(error)
    return None


@contextlib.contextmanager
def naming_run(name: str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"in the run {name}: {error}") from error


def stop_all(runs: list[SweepRun]) -> list[str]:
    for process in filter(None, (run.process for run in runs)):
        process.terminate()
    for run in runs:
        run.wait()
    return [report_end(run, interrupted=True) for run in runs]


def report_end(run: SweepRun, interrupted: bool = False) -> str:
    """Prints how the run ended, and returns "finished", "failed" or "stopped"."""
    if run.is_finished and (status := run.status):
        print_message(
            f"finished {run.name}: return {status_fields(status)['return']}, eval {status_fields(status)['eval']}"
        )
        return "finished"
    if run.folder_error:
        print_message(
            printable(f"failed {run.name}: {run.folder_error}\n  Repair or delete {run.folder.path}"), is_problem=True
        )
        return "failed"
    if interrupted or (run.process and run.process.returncode == 0):
        print_message(f"stopped {run.name}")
        return "stopped"
    status = run.status
    if run.process and run.process.returncode == _USER_ERROR_STATUS:
        cause = run.last_error()
    else:
        cause = status.error.partition("\n")[0] if status and status.error else "it did not start"
    print_message(printable(f"failed {run.name}: {cause}\n  see {run.output}"), is_problem=True)
    return "failed"
