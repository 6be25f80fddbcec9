"""Volery's own demonstration file: one stream of rows, as `volery.common.chunk` describes them, in safetensors."""

from dataclasses import dataclass
from typing import Literal, Self

import numpy as np

from volery.common import tensor_file
from volery.common.errors import UserError
from volery.common.settings import JsonModel
from volery.common.spec import ArraySpec, Columns, Spec
from volery.common.storage import Readable

_METADATA_KEY = "volery_demonstrations"


class _Header(JsonModel):
    format: Literal[1, 2] = 2
    spec: Spec
    has_rewards: bool


def schema(spec: Spec) -> dict[str, ArraySpec]:
    flags = dict.fromkeys(["terminated", "truncated", "first"], ArraySpec(dtype="bool"))
    return {**spec.observation, "action": spec.action, "reward": ArraySpec(dtype="float32"), **flags}


@dataclass(frozen=True)
class Demos:
    """Demonstrated episodes as one stream of rows, with the spec of their environment."""

    spec: Spec
    rows: Columns
    has_rewards: bool = True

    @property
    def episodes(self) -> int:
        return int(np.count_nonzero(self.rows["first"]))

    @property
    def steps(self) -> int:
        return len(self.rows["first"]) - self.episodes

    @property
    def lacks_terminal_observations(self) -> bool:
        """Whether each terminal step repeats the observation before it, as in data that had no next states."""
        ends = np.flatnonzero(self.rows["terminated"])
        repeats = (np.array_equal(self.rows[name][ends], self.rows[name][ends - 1]) for name in self.spec.observation)
        return len(ends) > 0 and all(repeats)

    def encode(self) -> bytes:
        header = _Header(spec=self.spec, has_rewards=self.has_rewards).model_dump_json()
        return tensor_file.encode(self.rows, {_METADATA_KEY: header})

    @classmethod
    def read(cls, file: Readable) -> Self:
        try:
            tensors, metadata = tensor_file.read(file)
            header = _Header.model_validate_json(metadata[_METADATA_KEY])
            tensor_file.require_checksum(metadata, header.format)
            rows = {name: tensors[name] for name in schema(header.spec)}
            for name, field in schema(header.spec).items():
                if (rows[name].shape, rows[name].dtype.name) != ((len(rows["first"]), *field.shape), field.dtype):
                    raise ValueError(f"its {name} has another shape or dtype than its header says")
            if not rows["first"][:1].any():
                raise ValueError("it does not start with an episode")
        except (OSError, KeyError, ValueError, TypeError) as error:
            raise UserError(
                f"it is not what `volery record` writes, or is damaged: {error}\n"
                "Other demonstrations are a .npz or .npy file, a folder of .npy files, or a Minari dataset."
            ) from error
        return cls(header.spec, rows, header.has_rewards)


def holds_demos(file: Readable) -> bool:
    return _METADATA_KEY in tensor_file.read_metadata(file)
