"""The layout of a run folder, and finding run folders."""

import itertools
import os
import re
import shlex
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from volery.common.errors import UserError
from volery.common.files import refuse_special_files
from volery.common.locations import AnyPath, Location, locate, storage_at
from volery.common.ray_job import job_working_dir
from volery.common.storage import Storage

_MAX_SEARCH_DEPTH = 4
_RESULTS: tuple[str, ...] = ("checkpoints", "policy", "replay", "tensorboard", "metrics.jsonl", "metrics.prom")
_RESULTS += ("augmentation.png", "evaluation.png", "samples", "videos", "wandb")
"""The entries that are written only after the manifest."""
_NAMES: tuple[str, ...] = (*_RESULTS, "commands", "logs", "config.toml", "demos.safetensors", "initial.safetensors")
_NAMES += ("starts.jsonl", "status.json", "pictures.safetensors", "translator.safetensors")
RESERVED_NAMES = frozenset({*_NAMES, "leases", "manifest.json", "output.log", "sweep.toml", "token", "gateway.pem"})
"""Every name that Volery uses at the top of a run folder."""


def runs_root() -> Location:
    """The folder under which runs without a --run-dir are created."""
    return locate(os.environ.get("VOLERY_RUNS") or ("~/volery-runs" if job_working_dir() else "runs")).resolve()


def refuse_unusable_path(path: Location) -> None:
    if not isinstance(path, Path):
        return
    if (name := os.fsencode(path).decode(errors="replace")) != str(path):
        raise UserError(f"the name of {name} is not UTF-8, which logs and metrics need. Rename it, or choose another.")
    if (job_dir := job_working_dir()) and path.is_relative_to(job_dir):
        raise UserError(
            f"{path.relative_to(job_dir)} is inside the job's copy of the working directory, which Ray deletes.\n"
            "Give an s3:// address, or an absolute path on storage that every node shares."
        )


@dataclass(frozen=True)
class RunFolder:
    """The folder that holds everything about one run, with a property for each of its files."""

    path: Location
    _storage: Storage | None = field(default=None, compare=False)

    @property
    def storage(self) -> Storage:
        return self._storage or storage_at(self.path)

    def claim(self, epoch: int) -> Self:
        """Returns the folder as the supervisor of this epoch and its workers write to it. See `Storage.claim`."""
        return replace(self, _storage=self.storage.claim(self.leases.name, epoch))

    def with_timeout(self, seconds: float) -> Self:
        """A run waits far longer for a bucket than a command that somebody is watching."""
        return replace(self, _storage=self.storage.with_timeout(seconds))

    @classmethod
    def at(cls, path: AnyPath) -> Self:
        return cls(locate(path).resolve())

    @classmethod
    def existing(cls, path: AnyPath) -> Self:
        """Raises UserError unless `path` holds a run."""
        folder = cls.at(path)
        if not folder.holds_run:
            folder.refuse_if_manifest_is_lost()
            if folder.token.exists():
                raise UserError(f"{path} holds no run yet. The run begins when its first client connects.")
            cause = "has no manifest.json" if folder.storage.exists() else "does not exist"
            raise UserError(f"{path} is not a run folder: it {cause}.")
        return folder

    @classmethod
    def fresh(cls, algorithm: str, env: str) -> Self:
        """Creates a new folder under `runs_root`. Runs that start at the same time get different ones."""
        name = f"{algorithm}-{env.rpartition(':')[2]}-{time.strftime('%Y%m%d-%H%M%S')}"
        folders = (cls.named(f"{name}-{n}" if n > 1 else name) for n in itertools.count(1))
        return next(folder for folder in folders if _create_if_absent(folder))

    @classmethod
    def named(cls, name: str) -> Self:
        return cls.at(runs_root() / re.sub(r"[^\w-]+", "-", name))

    @property
    def holds_run(self) -> bool:
        return self.manifest.exists()

    def refuse_if_manifest_is_lost(self) -> None:
        """Refuses results without a manifest. A start killed before its manifest leaves none, and may be repeated."""
        found = [each for name in _RESULTS if (each := self.storage / name).exists()]
        results = [each for each in found if "." in each.name or each.iterdir()]
        if results and (self.leases.exists() or self.starts.exists()) and not self.holds_run:
            fix = "Put it back from a copy, or leave this folder as it is and choose another --run-dir."
            if self.policy("latest").exists():
                fix += f"\nA new run can start from its policy: --init-from {self}/policy/latest.safetensors"
            raise UserError(f"{self} holds a run's {results[0].name}, but its manifest.json is missing.\n{fix}")

    def refuse_to_overwrite(self) -> None:
        """A new run must not overwrite an old one, or files that only happen to have its names."""
        self.refuse_if_manifest_is_lost()
        taken = [name for name in _NAMES if (self.storage / name).exists()]
        if taken and not self.leases.exists():
            raise UserError(f"{self} has a {taken[0]} that the run would overwrite. Choose another --run-dir.")

    def refuse_special_files(self, *subfolders: str) -> None:
        """Looks at the top of the folder, in leases/ and in `subfolders`. A bucket has no such files."""
        if isinstance(self.path, Path):
            refuse_special_files(self.path, *(self.path / name for name in ("leases", *subfolders)))

    def __str__(self) -> str:
        """The path as it would be typed in a shell in the working directory."""
        if not isinstance(self.path, Path):
            return shlex.quote(str(self.path))
        inside = self.path.is_relative_to(Path.cwd())
        text = str(self.path.relative_to(Path.cwd()) if inside else self.path)
        return shlex.quote(f"./{text}" if text.startswith(("-", "~")) else text)  # not a flag or a home folder

    @property
    def augmentation(self) -> Storage:
        return self.storage / "augmentation.png"

    @property
    def evaluation_images(self) -> Storage:
        return self.storage / "evaluation.png"

    @property
    def translator(self) -> Storage:
        return self.storage / "translator.safetensors"

    @property
    def pictures(self) -> Storage:
        return self.storage / "pictures.safetensors"

    @property
    def videos(self) -> Storage:
        return self.storage / "videos"

    @property
    def samples(self) -> Storage:
        return self.storage / "samples"

    @property
    def config(self) -> Storage:
        return self.storage / "config.toml"

    @property
    def token(self) -> Storage:
        return self.storage / "token"

    @property
    def certificate(self) -> Storage:
        return self.storage / "gateway.pem"

    @property
    def demos(self) -> Storage:
        return self.storage / "demos.safetensors"

    @property
    def initial(self) -> Storage:
        return self.storage / "initial.safetensors"

    @property
    def manifest(self) -> Storage:
        return self.storage / "manifest.json"

    @property
    def status(self) -> Storage:
        return self.storage / "status.json"

    @property
    def starts(self) -> Storage:
        return self.storage / "starts.jsonl"

    @property
    def metrics(self) -> Storage:
        return self.storage / "metrics.jsonl"

    @property
    def latest_metrics(self) -> Storage:
        return self.storage / "metrics.prom"

    @property
    def tensorboard(self) -> Storage:
        return self.storage / "tensorboard"

    @property
    def leases(self) -> Storage:
        return self.storage / "leases"

    @property
    def commands(self) -> Storage:
        return self.storage / "commands"

    @property
    def checkpoints(self) -> Storage:
        return self.storage / "checkpoints"

    @property
    def replay(self) -> Storage:
        return self.storage / "replay"

    @property
    def logs(self) -> Storage:
        return self.storage / "logs"

    def shard_log(self, generation: int, index: int) -> Storage:
        return self.replay / str(generation) / f"shard-{index}"

    def policy(self, which: str) -> Storage:
        return self.storage / "policy" / f"{which}.safetensors"

    def log(self, name: str) -> Storage:
        return self.logs / f"{name}.log"


def run_folders(root: Location, depth: int = _MAX_SEARCH_DEPTH) -> Iterator[RunFolder]:
    """Yields `root` if it holds a run, or else the run folders up to `depth` levels below it."""
    if (folder := RunFolder(root)).manifest.is_file():
        yield folder
    elif depth:
        for each in folder.storage.subfolders():
            yield from run_folders(root / each.name, depth - 1)


def _create_if_absent(folder: RunFolder) -> bool:
    if not isinstance(path := folder.path, Path):  # a bucket has no empty folders
        return not folder.storage.exists() and (folder.leases / "0").create(b"")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        path.mkdir()
    except FileExistsError:
        return False
    return True
