"""A client's rows are stored once, however they are cut into messages and however often they are sent."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from streams import Streams, assert_like_naive, connection_to, make_shard, naive_samples

from volery.common.chunk import concatenate, select_rows
from volery.common.replay import SampleWindow
from volery.gateway.delivery import ClientDelivery
from volery.gateway.records import Received
from volery.replay_server.gather import gather
from volery.replay_server.reshard import fill_shard

WINDOW = SampleWindow(stack=2)


def client_rows():
    streams = Streams()
    for step in range(40):
        streams.step(["terminal" if step % 7 == 6 else None])
    return concatenate([rows for _, rows in streams.router.drain()]), streams.episodes


@settings(max_examples=30)
@given(st.lists(st.tuples(st.integers(0, 10), st.integers(1, 15), st.integers(1, 3)), max_size=6))
def test_any_repeats_and_changes_of_shards(sendings):
    rows, episodes = client_rows()
    numbers, shards, sent = np.cumsum(rows["first"]) - 1, [make_shard(window=WINDOW)], 0
    for repeated, count, shard_count in [*sendings, (3, 100, 2)]:
        if shard_count != len(shards):
            sources, shards = shards, [make_shard(window=WINDOW) for _ in range(shard_count)]
            for index, shard in enumerate(shards):
                fill_shard(shard, index, shard_count, sources)
        part = slice(max(0, sent - repeated), max(0, sent - repeated) + count)
        if part.start < len(numbers):
            delivery = ClientDelivery(5, shard_count, connection_to(shards))
            delivery.put(Received(select_rows(rows, part), numbers[part], []), 1)
            assert len(delivery.pump([1] * shard_count)) == 1
            sent = max(sent, min(part.stop, len(numbers)))

    samples = concatenate([gather(each.ring, each.ring.ready_serials() % each.ring.size) for each in shards])
    expected = naive_samples(episodes, WINDOW)
    assert sorted(samples["action"]) == sorted(expected)
    assert_like_naive(samples, expected)
    assert sum(shard.stats().inserted for shard in shards) == 40
