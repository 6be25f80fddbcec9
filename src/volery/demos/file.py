"""Volery's own file: one stream of rows, as `volery.common.chunk` describes them, in safetensors."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

import numpy as np
import safetensors
import safetensors.numpy

from volery.common.errors import UserError
from volery.common.files import write_atomically
from volery.common.settings import Record
from volery.common.spec import Columns, Field, Spec

_METADATA_KEY = "volery_demonstrations"


class _Header(Record):
    format: Literal[1] = 1
    spec: Spec
    has_rewards: bool


def schema(spec: Spec) -> dict[str, Field]:
    flags = dict.fromkeys(["terminated", "truncated", "first"], Field(dtype="bool"))
    return {**spec.observation, "action": spec.action, "reward": Field(dtype="float32"), **flags}


@dataclass(frozen=True)
class Demos:
    spec: Spec
    rows: Columns
    has_rewards: bool = True

    @property
    def episodes(self) -> int:
        return int(np.count_nonzero(self.rows["first"]))

    @property
    def steps(self) -> int:
        return len(self.rows["first"]) - self.episodes

    def write(self, path: Path) -> None:
        header = _Header(spec=self.spec, has_rewards=self.has_rewards).model_dump_json()
        rows = {name: np.ascontiguousarray(column) for name, column in self.rows.items()}
        write_atomically(path, safetensors.numpy.save(rows, {_METADATA_KEY: header}))

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            with safetensors.safe_open(path, "np") as file:
                header = _Header.model_validate_json((file.metadata() or {})[_METADATA_KEY])
                rows = {name: file.get_tensor(name) for name in schema(header.spec)}
            for name, field in schema(header.spec).items():
                if (rows[name].shape, rows[name].dtype) != ((len(rows["first"]), *field.shape), field.dtype):
                    raise ValueError(f"its {name} has another shape or dtype than its header says")
            if not rows["first"][:1].any():
                raise ValueError("it does not start with an episode")
        except (OSError, KeyError, ValueError, TypeError, safetensors.SafetensorError) as error:
            raise UserError(
                f"it is not what `volery record` writes, or is damaged: {error}\n"
                "Other demonstrations are a .npz or .npy file, a folder of .npy files, or a Minari dataset."
            ) from error
        return cls(header.spec, rows, header.has_rewards)
