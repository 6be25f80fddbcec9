"""Where things are in a run folder."""

import itertools
import os
import re
import shlex
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from volery.common.errors import UserError
from volery.common.ray_job import working_copy

_DEEPEST = 4
_SUBFOLDERS = ("checkpoints", "commands", "logs", "policy", "replay", "tensorboard")
_FILES = (
    *("augmentation.png", "config.toml", "demos.safetensors", "initial.safetensors"),
    *("metrics.jsonl", "metrics.prom", "starts.jsonl", "status.json"),
)


def runs_root() -> Path:
    """Where runs go that are given no folder."""
    return Path(os.environ.get("VOLERY_RUNS") or ("~/volery-runs" if working_copy() else "runs")).expanduser().resolve()


def refuse_if_temporary(path: Path) -> None:
    if (copy := working_copy()) and path.is_relative_to(copy):
        raise UserError(
            f"{path.relative_to(copy)} is inside the job's copy of the working directory, which Ray deletes.\n"
            "Give an absolute path on storage that every node shares."
        )


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @classmethod
    def at(cls, path: str | os.PathLike[str]) -> Self:
        return cls(Path(path).expanduser().resolve())

    @classmethod
    def existing(cls, path: str | os.PathLike[str]) -> Self:
        folder = cls.at(path)
        if not folder.holds_run:
            cause = "has no manifest.json" if folder.path.exists() else "does not exist"
            raise UserError(f"{path} is not a run folder: it {cause}.")
        return folder

    @classmethod
    def fresh(cls, algorithm: str, env: str) -> Self:
        """A new folder under `runs_root`, which no other run can be given too."""
        name = f"{algorithm}-{env.rpartition(':')[2]}-{time.strftime('%Y%m%d-%H%M%S')}"
        folders = (cls.named(f"{name}-{n}" if n > 1 else name) for n in itertools.count(1))
        return next(folder for folder in folders if _created(folder.path))

    @classmethod
    def named(cls, name: str) -> Self:
        return cls.at(runs_root() / re.sub(r"[^\w-]+", "-", name))

    @property
    def holds_run(self) -> bool:
        return self.manifest.is_file()

    def refuse_strangers(self) -> None:
        """A new run must not overwrite files that only happen to have its names."""
        taken = [name for name in (*_FILES, *_SUBFOLDERS) if (self.path / name).exists()]
        if taken and not self.leases.exists():
            raise UserError(f"{self} has a {taken[0]} that the run would overwrite. Choose another --run-dir.")

    def make_subfolders(self) -> None:
        for name in _SUBFOLDERS:
            (self.path / name).mkdir(exist_ok=True)

    def __str__(self) -> str:
        """As it would be typed in a command here."""
        inside = self.path.is_relative_to(Path.cwd())
        text = str(self.path.relative_to(Path.cwd()) if inside else self.path)
        return shlex.quote(f"./{text}" if text.startswith(("-", "~")) else text)  # or it is a flag, or a home

    @property
    def augmentation(self) -> Path:
        return self.path / "augmentation.png"

    @property
    def config(self) -> Path:
        return self.path / "config.toml"

    @property
    def demos(self) -> Path:
        return self.path / "demos.safetensors"

    @property
    def initial(self) -> Path:
        return self.path / "initial.safetensors"

    @property
    def manifest(self) -> Path:
        return self.path / "manifest.json"

    @property
    def status(self) -> Path:
        return self.path / "status.json"

    @property
    def starts(self) -> Path:
        return self.path / "starts.jsonl"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def latest_metrics(self) -> Path:
        return self.path / "metrics.prom"

    @property
    def tensorboard(self) -> Path:
        return self.path / "tensorboard"

    @property
    def leases(self) -> Path:
        return self.path / "leases"

    @property
    def commands(self) -> Path:
        return self.path / "commands"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def replay(self) -> Path:
        return self.path / "replay"

    def shard_log(self, generation: int, index: int) -> Path:
        return self.replay / str(generation) / f"shard-{index}"

    def policy(self, which: str) -> Path:
        return self.path / "policy" / f"{which}.safetensors"

    def log(self, name: str) -> Path:
        return self.path / "logs" / f"{name}.log"


def run_folders(root: Path) -> Iterator[RunFolder]:
    """It, if it holds a run, or else those up to four folders below it."""
    for path, subfolders, _ in os.walk(root):
        folder = RunFolder(Path(path))
        if holds_run := os.path.isfile(folder.manifest):  # noqa: PTH113 (a Path raises if it may not look)
            yield folder
        subfolders[:] = [] if holds_run or len(folder.path.relative_to(root).parts) >= _DEEPEST else sorted(subfolders)


def _created(path: Path) -> bool:
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        path.mkdir()
    except FileExistsError:
        return False
    return True


def policy_file(path: str | os.PathLike[str], which: str) -> Path:
    if which not in ("latest", "best"):
        raise UserError(f"a run has a latest and a best policy, but none called {which!r}.")
    if Path(path).expanduser().is_file():
        return Path(path).expanduser()
    folder = RunFolder.existing(path)
    if not folder.policy(which).exists():
        when = "each checkpoint" if which == "latest" else "an evaluation"
        raise UserError(f"{folder} has no {which} policy. One is written after {when}.")
    return folder.policy(which)
