"""Resharding: redistributing the steps of some shards over a different number of shards."""

from collections.abc import Iterator, Sequence

import numpy as np

from volery.common.chunk import Chunk
from volery.common.spec import Array, Columns
from volery.replay_server import episode_links
from volery.replay_server.config import even_shares
from volery.replay_server.ring import RingBuffer
from volery.replay_server.shard import ReplayShard

_MIN_PASSES = 16
_MAX_CHUNK_BYTES = 32 << 20


def fill_shard(target: ReplayShard, index: int, count: int, sources: Sequence[ReplayShard]) -> None:
    """Give `target`, shard `index` of `count` new ones, an even part of the sources' old and recent steps alike.

    The sources' actors must all be retired, so that every step they hold has a complete window.
    """
    serials = [source.ring.ready_serials() for source in sources]
    by_age = np.argsort(np.concatenate([np.linspace(0, 1, len(part)) for part in serials]), kind="stable")
    owners = np.repeat(np.arange(len(sources)), [len(part) for part in serials])[by_age]
    ordered = np.concatenate(serials)[by_age]

    sequence = 0
    for part in _shard_slices(len(ordered), index, count, target.ring.layout.row_bytes):
        for owner, source in enumerate(sources):
            if len(steps := ordered[part][owners[part] == owner]):
                rows, priorities = _rows_with_context(source.ring, steps)
                rows["index"] += 2 * target.ring.end  # beyond the previous chunk's, so the two do not join
                refusal = target.insert(Chunk(0, 0, sequence, rows).encode())
                assert refusal is None, refusal
                target.ring.truncate(target.ingest.offsets[0].tails)
                target.ring.prioritize(np.arange(target.ring.end - len(priorities), target.ring.end), priorities)
                target.sync()
                sequence += 1
    target.retire(0, 0)


def _shard_slices(total: int, index: int, count: int, row_bytes: int) -> Iterator[slice]:
    """The slices of all steps, ordered by age, that go to shard `index` when they are distributed round-robin."""
    passes = max(_MIN_PASSES, total * row_bytes // count // _MAX_CHUNK_BYTES)
    sizes = np.array([even_shares(share, passes) for share in even_shares(total, count)]).T  # [passes, count]
    ends = np.cumsum(sizes).reshape(sizes.shape)
    return (slice(end - size, end) for end, size in zip(ends[:, index], sizes[:, index], strict=True))


def _rows_with_context(ring: RingBuffer, steps: Array) -> tuple[Columns, Array]:
    """Returns these steps and the context rows that their windows need, and each row's priority.

    The rows form one stream, with a gap between episodes.
    """
    window = ring.layout.window
    path = episode_links.trace(
        ring.links.previous, ring.links.following, steps % ring.size, window.stack, window.horizon
    )
    serials = np.unique(ring.serials(path[path != episode_links.NO_ROW]))
    previous = ring.links.previous[serials % ring.size]

    heads = np.where(np.isin(previous, serials), np.searchsorted(serials, previous), np.arange(len(serials)))
    while (heads != heads[heads]).any():
        heads = heads[heads]
    order = np.argsort(heads, kind="stable")  # each episode's rows together, in their order
    serials, previous = serials[order], previous[order]

    rows = {name: column.take(serials % ring.size, 0) for name, column in ring.columns.items()}
    rows["env"] = np.zeros(len(serials), np.uint16)
    rows["index"] = np.cumsum(1 + (heads[order] == order))
    rows["first"] = previous == episode_links.NO_ROW
    rows["counted"] = np.isin(serials, steps)
    return rows, ring.tree.leaves[serials % ring.size]
