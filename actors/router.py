"""Spreading an actor's streams over the shards."""

from collections import defaultdict, deque

from volery.actors.rows import as_context
from volery.common.chunk import concatenate
from volery.common.replay import Window
from volery.common.spec import Columns


def stretch_length(window: Window, shard_capacity: int, envs: int) -> int:
    """Vector steps for each visit to a shard: many beside the context that a move repeats, few beside its capacity."""
    context = window.stack + window.horizon - 1
    return max(window.horizon, min(max(256, 64 * context), shard_capacity // (16 * envs)))


class Router:
    """Sends all streams to one shard for a stretch, then moves on to the next.

    A window never spans shards. So the new shard is first sent the frames that its first steps show, and the old one
    is sent the steps that complete its last windows: both as context, which is neither counted nor sampled. The
    old shard's chunk goes first, so that an actor's death between the two leaves no window short of a counted step.
    """

    def __init__(self, shard_count: int, first_shard: int, window: Window, stretch: int) -> None:
        self._shard_count = shard_count
        self._shard = first_shard % shard_count
        self._window = window
        self._stretch = stretch
        self._age = 0
        self._trailing = 0  # vector steps that the previous shard still needs
        self._current: list[Columns] = []
        self._recent: deque[list[Columns]] = deque(maxlen=window.stack)
        self._pending: defaultdict[int, list[Columns]] = defaultdict(list)

    def add(self, rows: Columns, completes_step: bool) -> None:
        """Take one vector step's rows, or the next part of them."""
        if moves := self._age >= self._stretch and self._shard_count > 1:
            self._shard = (self._shard + 1) % self._shard_count
            self._age, self._trailing = 0, self._window.horizon - 1
        if self._trailing:
            self._pending[(self._shard - 1) % self._shard_count].append(as_context(rows))
        if moves:
            self._pending[self._shard] += [as_context(part) for step in self._recent for part in step]
        self._pending[self._shard].append(rows)
        self._current.append(rows)
        if completes_step:
            self._recent.append(self._current)
            self._current = []
            self._age += 1
            self._trailing = max(0, self._trailing - 1)

    def drain(self) -> list[tuple[int, Columns]]:
        """The rows that have gathered for each shard."""
        drained = [(shard, concatenate(parts)) for shard, parts in self._pending.items()]
        self._pending.clear()
        return drained
