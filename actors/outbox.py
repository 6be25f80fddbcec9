"""Delivering chunks until they are acknowledged."""

from collections import deque
from concurrent.futures import Future

from volery.common.chunk import Chunk
from volery.common.replay import Connect, Directory
from volery.common.roles import Waiting
from volery.common.spec import Columns


class Outbox:
    """One chunk is in flight at a time, so a shard sees them in order and one number tells it a retry from news.

    A chunk is retried only at its own shard or that shard's successor. The queue needs no limit of its own, because
    the supervisor grants more steps only as earlier ones are acknowledged.
    """

    def __init__(self, slot: int, incarnation: int, connect: Connect) -> None:
        self.acknowledged = 0
        self._slot = slot
        self._incarnation = incarnation
        self._connect = connect
        self._sequence = 0
        self._queue: deque[tuple[int, bytes, int]] = deque()  # shard, chunk, steps
        self._attempt: tuple[int, Future[str | None]] | None = None  # the shard's incarnation, and its reply

    def put(self, shard: int, rows: Columns) -> None:
        chunk = Chunk(self._slot, self._incarnation, self._sequence, rows)
        self._sequence += 1
        self._queue.append((shard, chunk.encode(), chunk.steps))

    def pump(self, shards: Directory) -> Waiting | None:
        """Move the queue along. None means that everything is acknowledged."""
        while self._queue:
            shard, data, steps = self._queue[0]
            if (serving := shards[shard]) is None:
                return Waiting("replay")
            if self._attempt is None or self._attempt[0] != serving:
                self._attempt = serving, self._connect(shard, serving).insert(data)
            reply = self._attempt[1]
            if not reply.done():
                return Waiting("replay", reply)
            self._attempt = None
            if reply.exception():
                return Waiting("replay")
            if refusal := reply.result():
                raise RuntimeError(f"shard {shard} refused a chunk: {refusal}")
            self._queue.popleft()
            self.acknowledged += steps
        return None
