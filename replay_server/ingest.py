"""A shard's accounts: what it has accepted from whom. They outlive the steps themselves."""

from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from volery.common.chunk import Chunk
from volery.common.spec import Array
from volery.replay_server.episode_links import NO_ROW


def _no_tails(envs: int = 0) -> Array:
    return np.full((envs, 2), NO_ROW, np.int64)


@dataclass
class WriterOffset:
    """How far the latest actor in a slot has come."""

    incarnation: int
    sequence: int = -1
    steps: int = 0
    retired: bool = False
    tails: Array = field(default_factory=_no_tails)
    """[envs, 2]: the serial and index of each stream's last row."""

    def advance(self, chunk: Chunk) -> None:
        self.sequence = chunk.sequence
        self.steps += chunk.steps
        if (unseen := int(chunk.rows["env"].max(initial=0)) + 1 - len(self.tails)) > 0:
            self.tails = np.concatenate([self.tails, _no_tails(unseen)])


@dataclass
class IngestState:
    inserted: int = 0
    offsets: dict[int, WriterOffset] = field(default_factory=dict)

    def to_dict(self) -> dict[str, Any]:
        offsets = [
            {**vars(offset), "slot": slot, "tails": offset.tails.tolist()} for slot, offset in self.offsets.items()
        ]
        return {"inserted": self.inserted, "marks": offsets}

    @classmethod
    def from_dict(cls, plain: dict[str, Any]) -> Self:
        ingest = cls(plain["inserted"])
        for offset in plain["marks"]:
            tails = np.array(offset["tails"], np.int64).reshape(-1, 2)
            ingest.offsets[offset["slot"]] = WriterOffset(
                offset["incarnation"], offset["sequence"], offset["steps"], offset["retired"], tails
            )
        return ingest
