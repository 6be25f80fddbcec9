"""Replay as fresh rollouts: all the steps that one version of the weights took, once, in their order."""

import logging
from concurrent.futures import Future

import numpy as np

from volery.common.chunk import concatenate
from volery.common.replay import POSITION, STREAM, Block, Connect, Directory, Request, Samples
from volery.common.roles import Waiting

logger = logging.getLogger(__name__)


class Rounds:
    """A `BatchSource` whose batch n is the steps of the weights with n updates.

    Rounds stay in replay until they are evicted, so a restarted learner does those since its checkpoint again.
    """

    def __init__(self, connect: Connect, steps: int, first: int) -> None:
        self.starved = False
        self._connect, self._steps, self._round = connect, steps, first
        self._directory: Directory = ()
        self._replies: list[Future[Samples]] = []

    def poll(self, batches: int, shards: Directory) -> Block | Waiting:
        """Steps come stream by stream. The column `continues` says where the next is the same episode's next step."""
        if shards != self._directory:
            self._directory, self._replies = shards, []
        if not self._replies:
            if None in shards:
                return Waiting("replay")
            handles = (self._connect(index, serving) for index, serving in enumerate(shards) if serving is not None)
            self._replies = [shard.sample(Request(0, 0.0, self._round)) for shard in handles]
        for reply in self._replies:
            if not reply.done():
                return Waiting("replay", reply)
        replies, self._replies = self._replies, []
        if any(reply.exception() for reply in replies):
            return Waiting("replay")

        self._round += 1
        parts = [reply.result().columns for reply in replies if reply.result().columns]
        if (found := sum(len(part["key"]) for part in parts)) != self._steps:
            logger.warning("round %d is passed over: replay holds %d of its %d steps", self._round, found, self._steps)
            return Block({})
        columns = concatenate(parts)
        order = np.lexsort((columns[POSITION], columns[STREAM]))
        columns = {name: column[order] for name, column in columns.items() if name != "key"}
        # The row of a reset takes a position, so an episode's end is a gap too.
        follows = (np.diff(columns.pop(STREAM)) == 0) & (np.diff(columns.pop(POSITION)) == 1)
        columns["continues"] = np.append(follows, False)
        return Block({name: column[None] for name, column in columns.items()})
