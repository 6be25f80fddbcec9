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
    is sent the steps that complete its last windows: both as context, which is neither counted nor sampled. Each
    visit is a chunk of its own, oldest first, so whenever an actor dies the shards hold its streams without a gap.
    """

    def __init__(self, shard_count: int, first_shard: int, window: Window, stretch: int) -> None:
        self._shard_count = shard_count
        self._visit = first_shard  # rises by one with each move
        self._window = window
        self._stretch = stretch
        self._age = 0
        self._trailing = 0  # vector steps that the previous shard still needs
        self._current: list[Columns] = []
        self._recent: deque[list[Columns]] = deque(maxlen=window.stack)
        self._pending: defaultdict[int, list[Columns]] = defaultdict(list)  # by visit

    def add(self, rows: Columns, completes_step: bool) -> None:
        """Take one vector step's rows, or the next part of them."""
        if self._age >= self._stretch and self._shard_count > 1:
            self._move()
        if self._trailing:
            self._pending[self._visit - 1].append(as_context(rows))
        self._pending[self._visit].append(rows)
        self._current.append(rows)
        if completes_step:
            self._recent.append(self._current)
            self._current = []
            self._age += 1
            self._trailing = max(0, self._trailing - 1)

    def drain(self) -> list[tuple[int, Columns]]:
        """The rows that have gathered for each shard, in the order in which to send them."""
        drained = [(visit % self._shard_count, concatenate(self._pending[visit])) for visit in sorted(self._pending)]
        self._pending.clear()
        return drained

    def _move(self) -> None:
        self._visit += 1
        self._age, self._trailing = 0, self._window.horizon - 1
        self._pending[self._visit] += [as_context(rows) for step in self._recent for rows in step]
