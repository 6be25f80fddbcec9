"""The one file that says which checkpoints and which replay belong to a run. Replacing it commits a change."""

import hashlib
import json
import logging
from typing import Annotated, Any, Self

from pydantic import Field, ValidationError

from volery.common.errors import RunFailed, UserError
from volery.common.settings import Record
from volery.common.spec import Spec
from volery.common.storage import Storage
from volery.runs.folder import RunFolder

FORMAT = 2
CHECKPOINT_NAME = r"^[0-9]+-[0-9]+$"
LEARNER_FILE = "learner.safetensors"
POLICY_FILE = "policy.safetensors"

logger = logging.getLogger(__name__)


def priorities_file(shard: int) -> str:
    return f"priorities-{shard}.safetensors"


def checksum(file: Storage) -> str:
    digest = hashlib.sha256()
    with file.open("rb") as stream:
        while block := stream.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


class Checkpoint(Record):
    name: Annotated[str, Field(pattern=CHECKPOINT_NAME)]
    updates: int
    env_steps: int
    episodes: int
    replay_generation: int
    files: dict[Annotated[str, Field(pattern=r"^[\w-]+\.safetensors$")], str]
    """Each file's SHA-256."""

    def damage(self, folder: RunFolder, only: str | None = None) -> str | None:
        for name, expected in self.files.items():
            path = folder.checkpoints / self.name / name
            if only in (None, name) and (not path.exists() or checksum(path) != expected):
                return f"{name} is {'damaged' if path.exists() else 'missing'}"
        return None


class Manifest(Record):
    format: int = FORMAT
    spec: Spec
    shards: int
    replay_generation: int = 1
    """Names the folder of logs in use. It rises when they are dealt out again, or begun anew."""
    warmup_steps: int
    """The setting, plus the steps that went into refilling lost replay."""
    lost_steps: int = 0
    """Acknowledged once, but no longer in any shard's accounts."""
    checkpoints: tuple[Checkpoint, ...] = ()
    """Oldest first."""

    @classmethod
    def read(cls, folder: RunFolder) -> Self:
        try:
            plain = json.loads(folder.manifest.read_bytes())
            if (version := plain["format"]) > FORMAT:
                raise UserError(f"{folder} has format {version}, which needs a newer Volery.")
            return cls.model_validate(plain)
        except (OSError, ValueError, KeyError, TypeError, ValidationError) as error:
            raise UserError(f"{folder.manifest} is damaged or unreadable: {error}") from error


class ManifestFile:
    """The manifest as its one writer, the supervisor, keeps it."""

    def __init__(self, folder: RunFolder, manifest: Manifest) -> None:
        self.folder = folder
        self.current = manifest

    def commit(self, **changes: Any) -> None:
        changed = self.current.model_copy(update=changes | {"format": FORMAT})
        self.folder.manifest.write(changed.model_dump_json(indent=1).encode())
        self.current = changed

    def newest_intact(self) -> Checkpoint | None:
        """Damaged checkpoints that are newer than it are dropped. None if the run has never had one."""
        checkpoints = self.current.checkpoints
        for position in reversed(range(len(checkpoints))):
            if (damage := checkpoints[position].damage(self.folder)) is None:
                if position + 1 < len(checkpoints):
                    self.commit(checkpoints=checkpoints[: position + 1])
                return checkpoints[position]
            way_out = "falling back to the one before" if position else "and there is none before it"
            logger.warning("checkpoint %s cannot be used (%s), %s", checkpoints[position].name, damage, way_out)
        if checkpoints:
            raise RunFailed(f"every checkpoint in {self.folder} is damaged or missing. Restore one from a copy.")
        return None
