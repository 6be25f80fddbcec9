"""Delivering one client's rows to the shards."""

from collections import deque
from concurrent.futures import Future

import numpy as np

from volery.actors.writer import ChunkSender
from volery.common.chunk import FIRST_CLIENT_SLOT, select_rows
from volery.common.replay import ConnectToShard, ShardDirectory
from volery.common.roles import Waiting
from volery.common.spec import Columns
from volery.gateway.records import Received


class ClientDelivery:
    """Sends a client's rows in order, one chunk at a time, so that what is stored is always all rows up to some index.

    An episode's shard follows from its number. So a row that is sent again goes to the shard that may have it already.
    """

    def __init__(self, client: int, shard_count: int, connect: ConnectToShard) -> None:
        self.queued_bytes = 0
        self.waiting: Waiting | None = None
        self._client, self._shard_count, self._connect = client, shard_count, connect
        self._sender = ChunkSender(FIRST_CLIENT_SLOT + client, 0, connect)
        self._messages: deque[tuple[Received, int, deque[tuple[int, Columns]]]] = deque()
        self._unretired: dict[int, tuple[int, Future[int]] | None] = {}

    @property
    def is_idle(self) -> bool:
        return not (self._messages or self._unretired)

    def put(self, received: Received, size: int) -> None:
        shards = (self._client + received.episodes) % self._shard_count
        starts = np.flatnonzero(np.diff(shards, prepend=-1)).tolist()
        spans = zip(starts, [*starts[1:], len(shards)], strict=True)
        chunks = deque((int(shards[start]), select_rows(received.rows, slice(start, end))) for start, end in spans)
        self._messages.append((received, size, chunks))
        self.queued_bytes += size

    def retire(self) -> None:
        """Ends its open episode once all rows are stored, so that its last steps can be sampled."""
        self._unretired = dict.fromkeys(range(self._shard_count))

    def pump(self, shards: ShardDirectory) -> list[Received]:
        """Returns the messages whose rows have all become durable. It never blocks, and may raise ChunkRefused."""
        stored: list[Received] = []
        while self._messages:
            if waiting := self._sender.pump(shards):
                self.waiting = waiting
                return stored
            received, size, chunks = self._messages[0]
            if chunks:
                shard, rows = chunks.popleft()
                self._sender.put(shard, rows, int(rows["index"][-1]))
            else:
                self._messages.popleft()
                self.queued_bytes -= size
                stored.append(received)
        self.waiting = None
        for shard, attempt in list(self._unretired.items()):
            if attempt and attempt[1].done() and not attempt[1].exception():
                del self._unretired[shard]
            elif (serving := shards[shard]) and (not attempt or attempt[0] != serving or attempt[1].done()):
                self._unretired[shard] = (
                    serving,
                    self._connect(shard, serving).retire(FIRST_CLIENT_SLOT + self._client, 0),
                )
        return stored
