"""A shard's ingest state: which chunks it has accepted from each actor. It is kept after the steps are evicted."""

from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from volery.common.chunk import FIRST_CLIENT_SLOT, Chunk
from volery.common.spec import Array
from volery.replay_server.ring import RingBuffer


@dataclass
class WriterOffset:
    """The last chunk that a shard accepted from the latest actor in a slot, and that actor's steps so far."""

    incarnation: int
    sequence: int = -1
    steps: int = 0
    retired: bool = False
    tails: Array = field(default_factory=lambda: RingBuffer.new_tails(0))
    """[envs, 2]: the serial and index of each stream's last row."""

    def advance(self, chunk: Chunk) -> None:
        self.sequence = chunk.sequence
        self.steps += chunk.steps
        if (unseen := int(chunk.rows["env"].max(initial=0)) + 1 - len(self.tails)) > 0:
            self.tails = np.concatenate([self.tails, RingBuffer.new_tails(unseen)])


@dataclass
class IngestState:
    """The steps that a shard has ever accepted, and the offset of each actor slot."""

    inserted: int = 0
    offsets: dict[int, WriterOffset] = field(default_factory=dict)
    from_clients: int = 0
    """How many of the inserted steps are in the clients' offsets."""

    @property
    def clients(self) -> dict[int, WriterOffset]:
        return {slot: offset for slot, offset in self.offsets.items() if slot >= FIRST_CLIENT_SLOT}

    def to_dict(self) -> dict[str, Any]:
        """The keys are stored in the log, so they must not change."""
        offsets = [
            {**vars(offset), "slot": slot, "tails": offset.tails.tolist()} for slot, offset in self.offsets.items()
        ]
        return {"inserted": self.inserted, "marks": offsets}

    @classmethod
    def from_dict(cls, state: dict[str, Any]) -> Self:
        ingest = cls(state["inserted"])
        for offset in state["marks"]:
            tails = np.array(offset["tails"], np.int64).reshape(-1, 2)
            ingest.offsets[offset["slot"]] = WriterOffset(
                offset["incarnation"], offset["sequence"], offset["steps"], offset["retired"], tails
            )
        ingest.from_clients = sum(each.steps for each in ingest.clients.values())
        return ingest
