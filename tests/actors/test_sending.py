"""Chunks on their way to several shards, with calls that overtake one another and replies that get lost."""

from concurrent.futures import Future

import numpy as np
from audit import all_samples
from hypothesis import given
from hypothesis import strategies as st
from streams import Streams, assert_like_naive, make_shard, naive_samples

from volery.actors.writer import ChunkSender, EnvRouter, ShardRouter, make_router
from volery.common.replay import SampleWindow
from volery.runtime.shard_server import ShardHandle

WINDOW = SampleWindow(n_step=2, discount=0.5, stack=2)


@given(st.integers(1, 3), st.booleans(), st.integers(0, 2**32))
def test_every_chunk_is_stored_once_and_in_order(shard_count, by_env, seed):
    shards, calls, rng = [make_shard(window=WINDOW) for _ in range(shard_count)], [], np.random.default_rng(seed)

    def connect(index, _):
        return ShardHandle(lambda _, *arguments: calls.append((index, arguments, Future())) or calls[-1][2])

    actor = Streams(3, shard_count, WINDOW, stretch=3, router=EnvRouter(shard_count, 0) if by_env else None)
    sender, most_in_flight = ChunkSender(0, 1, connect), 0
    for step in range(12):
        actor.step(["limit" if step % 5 == 4 else None] * 3)
        for shard, rows in actor.router.drain():
            sender.put(shard, rows)
    while sender.pump((1,) * shard_count):
        assert sender.acknowledged <= sum(shard.ingest.inserted for shard in shards)
        most_in_flight = max(most_in_flight, len(calls))
        if calls:
            index, arguments, reply = calls.pop(rng.integers(len(calls)))
            answer = shards[index].insert(*arguments) if (fate := rng.random()) > 0.1 else None
            reply.set_result(answer) if fate > 0.2 else reply.set_exception(ConnectionError())
    for shard in shards:
        shard.retire(0, 1)
    samples, expected = all_samples(shards), naive_samples(actor.episodes, WINDOW)
    assert sorted(samples["action"]) == sorted(expected)
    assert_like_naive(samples, expected)
    assert (sender.acknowledged, sender.queued_bytes, most_in_flight) == (36, 0, 8)


def test_many_envs_are_divided_among_the_shards_and_few_take_turns():
    assert isinstance(make_router(4, 0, WINDOW, 10**6, 64), EnvRouter)
    assert isinstance(make_router(4, 0, WINDOW, 10**6, 63), ShardRouter)
