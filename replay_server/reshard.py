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

    The sources' streams must all be truncated, so that every step they hold has a complete window.
    """
    serials, owners, starts = _steps_by_age(sources)
    sequence = 0
    for part in _shard_slices(len(serials), index, count, target.ring.layout.row_bytes):
        part = slice(*starts[np.searchsorted(starts, [part.start, part.stop])])
        for owner, source in enumerate(sources):
            if len(steps := serials[part][owners[part] == owner]):
                rows, priorities = _rows_with_context(source.ring, steps)
                rows["index"] += 2 * target.ring.end  # beyond the previous chunk's, so the two do not join
                refusal = target.insert(Chunk(0, 0, sequence, rows).encode())
                assert refusal is None, refusal
                target.ring.truncate(target.ingest.offsets[0].tails)
                target.ring.prioritize(np.arange(target.ring.end - len(priorities), target.ring.end), priorities)
                target.sync()
                sequence += 1
    target.retire(0, 0)
    _hand_over_clients(target, sources)


def _steps_by_age(sources: Sequence[ReplayShard]) -> tuple[Array, Array, Array]:
    """Returns all steps' serials and shards, oldest first, and the positions at which that list may be cut.

    Hindsight needs whole episodes, so with it an episode's steps all have the age of its first row.
    """
    serials, ages = [], []
    for ring in (source.ring for source in sources):
        serials.append(steps := ring.ready_serials())
        if ring.layout.window.hindsight:
            held = np.arange(ring.oldest, ring.end)
            steps = held[_episode_heads(held, ring.links.previous[held % ring.size])][steps - ring.oldest]
        ages.append((steps - ring.oldest) / max(1, ring.end - ring.oldest))
    owners, age = np.repeat(np.arange(len(sources)), [len(part) for part in serials]), np.concatenate(ages)
    order = np.argsort(age, kind="stable")
    is_start = (np.diff(age[order], prepend=-1) != 0) | (np.diff(owners[order], prepend=-1) != 0)
    return np.concatenate(serials)[order], owners[order], np.append(np.flatnonzero(is_start), len(order))


def _hand_over_clients(target: ReplayShard, sources: Sequence[ReplayShard]) -> None:
    """Gives `target` each client's last rows as context, so that it knows a repeated row, and can link the next."""
    offsets = [(offset.sequence, slot, source) for source in sources for slot, offset in source.ingest.clients.items()]
    latest = {slot: source for _, slot, source in sorted(offsets, key=lambda each: each[0])}
    for slot, source in latest.items():
        ring, offset = source.ring, source.ingest.offsets[slot]
        serials = offset.tails[:1, 0].tolist()
        while serials and serials[0] >= ring.oldest and len(serials) <= ring.layout.window.stack:
            serials.insert(0, int(ring.links.previous[serials[0] % ring.size]))
        held = np.array(serials[1:], np.int64)
        rows = _stored_rows(ring, held) | {"index": offset.sequence + np.arange(1 - len(held), 1)}
        refusal = target.insert(Chunk(slot, 0, offset.sequence, rows | {"counted": np.zeros(len(held), bool)}).encode())
        assert refusal is None, refusal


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
    heads = _episode_heads(serials, ring.links.previous[serials % ring.size])
    order = np.argsort(heads, kind="stable")  # each episode's rows together, in their order
    serials = serials[order]
    positions = {"index": np.cumsum(1 + (heads[order] == order)), "counted": np.isin(serials, steps)}
    return _stored_rows(ring, serials) | positions, ring.tree.leaves[serials % ring.size]


def _stored_rows(ring: RingBuffer, serials: Array) -> Columns:
    rows = {name: column.take(serials % ring.size, 0) for name, column in ring.columns.items()}
    is_first = ring.links.previous[serials % ring.size] == episode_links.NO_ROW
    return rows | {"env": np.zeros(len(serials), np.uint16), "first": is_first}


def _episode_heads(serials: Array, previous: Array) -> Array:
    """For each of the sorted `serials`, the position of the earliest one that it is linked to."""
    heads = np.where(np.isin(previous, serials), np.searchsorted(serials, previous), np.arange(len(serials)))
    while (heads != heads[heads]).any():
        heads = heads[heads]
    return heads
