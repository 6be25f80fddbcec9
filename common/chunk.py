"""Chunks: the batches of rows that actors send to replay shards.

Each environment yields a stream of rows. A row holds an action, the reward and flags that it earned, and the
observation that it *led to*, so the observation that a step acted on is the previous row's and travels only once.
An episode opens with a `first` row, which carries the reset observation and is not a step.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from volery.common import wire
from volery.common.spec import Array, ArraySpec, Columns, Spec

MAX_ENVS = 65_536
FIRST_CLIENT_SLOT = 1 << 32
"""An outside client's slot is this plus its id. It has one stream, and its chunks have the incarnation 0."""

Schema = dict[str, ArraySpec]

POSITION_COLUMNS: Schema = {
    "env": ArraySpec(dtype="uint16"),  # which of the actor's streams
    "index": ArraySpec(dtype="int64"),  # the row's position in it; a gap ends the episode there, as a truncation
    "first": ArraySpec(dtype="bool"),
    "counted": ArraySpec(dtype="bool"),  # false for `first` rows and for context repeated from another shard
}
"""The columns that tell a shard where a row belongs. The shard does not store them."""


def stored_schema(spec: Spec) -> Schema:
    """The columns that a shard stores."""
    return {
        **spec.observation,
        "action": spec.action,
        "reward": ArraySpec(dtype="float32"),
        "terminated": ArraySpec(dtype="bool"),
        "truncated": ArraySpec(dtype="bool"),
        "version": ArraySpec(dtype="int64"),  # the update count of the weights that chose the action
    }


def concatenate(parts: list[Columns]) -> Columns:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def select_rows(rows: Columns, selection: Array | slice) -> Columns:
    return {name: column[selection] for name, column in rows.items()}


@dataclass(frozen=True)
class Chunk:
    """Rows from one actor. Its slot, incarnation and sequence number identify the chunk, so it is stored only once.

    A client's rows may be cut into other chunks when they are sent again. So each row's index identifies it, and the
    sequence number is that of the last row.
    """

    slot: int
    incarnation: int
    sequence: int
    rows: Columns

    @property
    def steps(self) -> int:
        return int(np.count_nonzero(self.rows["counted"]))

    @property
    def is_from_client(self) -> bool:
        return self.slot >= FIRST_CLIENT_SLOT

    def after(self, index: int) -> Self:
        """A client's chunk without the rows up to this index."""
        return replace(self, rows=select_rows(self.rows, self.rows["index"] > index))

    def encode(self) -> bytes:
        return wire.encode((self.slot, self.incarnation, self.sequence), self.rows)

    @classmethod
    def decode(cls, data: bytes) -> Self:
        (slot, incarnation, sequence), rows = wire.decode(data, header_size=3)
        return cls(slot, incarnation, sequence, rows)

    def validate(self, stored: Schema) -> None:
        schema = stored | POSITION_COLUMNS
        if self.rows.keys() != schema.keys():
            raise wire.WireError(f"the chunk has the columns {list(self.rows)}, not {list(schema)}")
        count = self.rows["env"].size
        for name, field in schema.items():
            column, shape = self.rows[name], (count, *field.shape)
            if column.shape != shape or column.dtype != field.dtype:
                raise wire.WireError(f"{name} is {column.dtype}{column.shape}, not {field.dtype}{shape}")
            if column.dtype.kind == "f" and not np.isfinite(column).all():
                raise wire.WireError(f"{name} holds a NaN or an infinity")
        if (self.rows["first"] & self.rows["counted"]).any():
            raise wire.WireError("a reset is counted as a step")
