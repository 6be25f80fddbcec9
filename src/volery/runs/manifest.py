"""The one file that says which checkpoints and which replay belong to a run. Replacing it commits a change."""

import contextlib
import hashlib
import io
import json
import logging
import re
from collections.abc import Iterator
from typing import Annotated, Any, Self, cast

from pydantic import Field, JsonValue, ValidationError

from volery.common.errors import RunFailed, UserError
from volery.common.secrets import redacted
from volery.common.settings import JsonModel
from volery.common.spec import Spec
from volery.common.storage import Storage
from volery.runs.folder import RunFolder
from volery.runs.status import RunKind

FORMAT = 2
CHECKPOINT_NAME = r"^[0-9]+-[0-9]+$"
LEARNER_FILE = "learner.safetensors"
POLICY_FILE = "policy.safetensors"

logger = logging.getLogger(__name__)


def priorities_file(shard: int) -> str:
    return f"priorities-{shard}.safetensors"


def checksum(file: Storage) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(cast(io.BufferedIOBase, stream), "sha256").hexdigest()


class Checkpoint(JsonModel):
    """The manifest's entry for one checkpoint."""

    name: Annotated[str, Field(pattern=CHECKPOINT_NAME)]
    updates: int
    env_steps: int
    episodes: int
    replay_generation: int
    files: dict[Annotated[str, Field(pattern=r"^[\w-]+\.safetensors$")], str]
    """Each file's SHA-256."""

    def damage(self, folder: RunFolder, only: str | None = None) -> str | None:
        """Says which file is missing or fails its checksum, if any. With `only`, just that file is checked."""
        for name, expected in self.files.items():
            path = folder.checkpoints / self.name / name
            if only in (None, name) and (not path.exists() or checksum(path) != expected):
                return f"{name} is {'damaged' if path.exists() else 'missing'}"
        return None


class Manifest(JsonModel):
    """The contents of manifest.json."""

    format: int = FORMAT
    kind: RunKind = "policy"
    spec: Spec
    shards: int
    replay_generation: int = 1
    """Names the folder of replay logs in use. It rises when replay is resharded or started afresh."""
    warmup_steps: int
    """The value of algo.warmup_steps, plus the steps that went into refilling lost replay."""
    lost_steps: int = 0
    """Steps that were acknowledged once, but that no shard counts any more."""
    checkpoints: tuple[Checkpoint, ...] = ()
    """Oldest first."""
    env_values: dict[str, JsonValue] = Field(default_factory=dict)
    """The attributes that a callback has set in the training envs."""
    scores_since: float = 0.0
    """The time at which the evaluation's task last changed. Earlier scores decide nothing."""

    @classmethod
    def read(cls, folder: RunFolder, kind: RunKind | None = "policy") -> Self:
        """Raises UserError if the run is not of this kind. None accepts both."""
        try:
            values = json.loads(folder.manifest.read_bytes())
            if (version := values["format"]) > FORMAT:
                raise UserError(f"{folder} has format {version}, which needs a newer Volery.")
            manifest = cls.model_validate(values)
        except (OSError, ValueError, KeyError, TypeError, ValidationError) as error:
            raise UserError(f"{folder.manifest} is damaged or unreadable: {error}") from error
        if kind not in (None, manifest.kind):
            raise UserError(f"{folder} trains a {manifest.kind}, and this needs a run that trains a {kind}.")
        return manifest


class ManifestFile:
    """The current manifest and its file. Only the supervisor writes it."""

    def __init__(self, folder: RunFolder, manifest: Manifest) -> None:
        self.folder = folder
        self.current = manifest

    def commit(self, **changes: Any) -> None:
        changed = self.current.model_copy(update=changes | {"format": FORMAT})
        self.folder.manifest.write(
            changed.model_dump_json(indent=1).encode(), private=redacted(dict(changed.env_values)) != changed.env_values
        )
        self.current = changed

    def checksums(self, name: str, files: list[str]) -> dict[str, str]:
        """The first step in adding a checkpoint whose files are written. It may run in another thread."""
        with self._reading(path := self.folder.checkpoints / name):
            return {file: checksum(path / file) for file in files}

    def commit_checkpoint(self, name: str, checksums: dict[str, str], counts: dict[str, int], keep: int) -> None:
        checkpoint = Checkpoint(name=name, replay_generation=self.current.replay_generation, files=checksums, **counts)
        self.commit(checkpoints=(*self.current.checkpoints, checkpoint)[-keep:])

    def follow_commit(self, latest: Storage) -> None:
        """Copies the new checkpoint's policy file to `latest`, and deletes the checkpoints that are not kept.

        It may run in another thread, but must end before the next checkpoint is begun.
        """
        kept = [checkpoint.name for checkpoint in self.current.checkpoints]
        with self._reading(path := self.folder.checkpoints / kept[-1]):
            policy = (path / POLICY_FILE).read_bytes()
        latest.write(policy)
        for old in self.folder.checkpoints.iterdir():  # those that were never committed too
            if old.name not in kept and _is_checkpoint(old):
                old.delete()

    @contextlib.contextmanager
    def _reading(self, checkpoint: Storage) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.folder.storage.check_claim()
            raise RunFailed(f"cannot read the checkpoint {checkpoint}: {error.strerror}.") from error

    def newest_intact(self) -> Checkpoint | None:
        """Returns the newest intact checkpoint, and drops newer, damaged ones. None if the run has never had one."""
        checkpoints = self.current.checkpoints
        for position in reversed(range(len(checkpoints))):
            if (damage := checkpoints[position].damage(self.folder)) is None:
                if position + 1 < len(checkpoints):
                    self.commit(checkpoints=checkpoints[: position + 1])
                return checkpoints[position]
            next_step = "falling back to the one before" if position else "and there is none before it"
            logger.warning("checkpoint %s cannot be used (%s), %s", checkpoints[position].name, damage, next_step)
        if checkpoints:
            raise RunFailed(f"every checkpoint in {self.folder} is damaged or missing. Restore one from a copy.")
        return None


def _is_checkpoint(folder: Storage) -> bool:
    """The name alone does not tell: checkpoints/ may link to a place with other folders named like 2024-05."""
    files = [file.name for file in folder.iterdir()]
    is_ours = all(name.startswith((LEARNER_FILE, POLICY_FILE, "priorities-", ".")) for name in files)
    return bool(re.fullmatch(CHECKPOINT_NAME, folder.name) and files and is_ours)
