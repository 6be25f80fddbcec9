"""A shard's accounts: what it has accepted from whom. They outlive the steps themselves."""

from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from volery.common.chunk import Chunk
from volery.common.spec import Array
from volery.replay_server.links import NO_ROW


def _no_tails(envs: int = 0) -> Array:
    return np.full((envs, 2), NO_ROW, np.int64)


@dataclass
class Mark:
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
class Book:
    inserted: int = 0
    marks: dict[int, Mark] = field(default_factory=dict)

    def to_plain(self) -> dict[str, Any]:
        marks = [{**vars(mark), "slot": slot, "tails": mark.tails.tolist()} for slot, mark in self.marks.items()]
        return {"inserted": self.inserted, "marks": marks}

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> Self:
        book = cls(plain["inserted"])
        for mark in plain["marks"]:
            tails = np.array(mark["tails"], np.int64).reshape(-1, 2)
            book.marks[mark["slot"]] = Mark(
                mark["incarnation"], mark["sequence"], mark["steps"], mark["retired"], tails
            )
        return book
