"""Shards, fed through the router, against lists of episodes."""

import itertools

import numpy as np
import pytest
import torch
from audit import all_samples
from hypothesis import given, settings
from hypothesis import strategies as st
from learning import DEVICES
from streams import Streams, assert_like_naive, connection_to, make_shard, naive_samples

from volery.common.replay import SampleWindow
from volery.learner.device_memory import TorchMemory
from volery.replay_server import mirror
from volery.replay_server.config import even_shares
from volery.replay_server.gather import gather
from volery.replay_server.reshard import fill_shard

windows = st.builds(SampleWindow, st.integers(1, 5), st.just(0.5), st.integers(1, 4), st.integers(0, 4))
endings = st.sampled_from([None] * 6 + ["terminal", "limit"])
events = st.lists(st.tuples(st.integers(0, 1), st.lists(endings, min_size=3, max_size=3), st.booleans()), max_size=90)


def play(window, shard_count, capacity, events, after_send=lambda shards, actors: None, **options):
    shards = [make_shard(capacity, window, **options) for _ in range(shard_count)]
    actors = [Streams(envs, shard_count, window, window.horizon + 2, slot) for slot, envs in enumerate((1, 3))]
    for slot, ends, send in events:
        actors[slot].step(ends[: actors[slot].envs])
        if send:
            actors[slot].send(*shards)
            after_send(shards, actors)
    for actor in actors:
        actor.send(*shards)
        for shard in shards:
            shard.retire(actor.slot, actor.incarnation)
    return shards, naive_samples([episode for actor in actors for episode in actor.episodes], window)


@given(windows, st.integers(1, 3), events)
def test_every_step_is_held_once_with_its_exact_window(window, shard_count, events):
    seen_early = []
    shards, expected = play(window, shard_count, 1000, events, lambda shards, _: seen_early.append(all_samples(shards)))
    samples = all_samples(shards)
    assert sorted(samples["action"]) == sorted(expected)
    assert (
        sum(shard.stats().held for shard in shards) == sum(shard.ingest.inserted for shard in shards) == len(expected)
    )
    for found in samples, *seen_early[::7]:  # nothing could be sampled before its window was final
        assert_like_naive(found, expected)


@given(windows, st.integers(1, 3), st.integers(5, 30), events)
def test_a_ring_that_wraps_stays_exact_and_full(window, shard_count, capacity, events):
    shards, expected = play(window, shard_count, capacity, events)
    samples = all_samples(shards)
    assert len(set(samples["action"])) == len(samples["action"])
    assert_like_naive(samples, expected)
    for shard in shards:
        stats = shard.stats()
        assert stats.total_priority == stats.held <= capacity
        if window.stack == 1 and shard_count == 1:  # otherwise steps also go with an older frame that they show
            assert stats.held == min(stats.inserted, capacity)


@pytest.mark.parametrize("device", DEVICES)
@settings(max_examples=50)
@given(
    windows,
    st.integers(1, 3),
    st.sampled_from([6, 25, 1000]),
    st.sampled_from([1, 300, 10**6]),
    st.integers(1, 9),
    events,
)
def test_a_mirror_holds_what_its_shards_do_however_seldom_it_reads(
    device, window, count, capacity, read_bytes, every, events
):
    mirrors, sends = [], itertools.count()

    def follow(shards, _=None, always=False):
        if not mirrors:
            layouts, memory = [shard.ring.layout for shard in shards], TorchMemory(torch.device(device))
            mirrors.append(mirror.Mirror(layouts, memory, connection_to(shards), 1, np.random.default_rng(0)))
        if always or next(sends) % every == 0:
            while mirrors[0].follow((1,) * count):
                pass
            for ring, shard in zip(mirrors[0].rings, shards, strict=True):
                assert (ring.held, ring.tree.total) == (shard.ring.held, shard.ring.tree.total)
                np.testing.assert_array_equal(serials := ring.ready_serials(), shard.ring.ready_serials())
                copied = {
                    name: torch.as_tensor(x).cpu().numpy() for name, x in gather(ring, serials % ring.size).items()
                }
                np.testing.assert_equal(copied, all_samples([shard]))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(mirror, "_READ_BYTES", read_bytes)
        follow(play(window, count, capacity, events, follow)[0], always=True)


@settings(max_examples=40)
@given(windows, st.integers(1, 3), st.integers(1, 4), st.sampled_from([12, 1000]), events)
def test_dealing_out_to_other_shards_keeps_every_step_and_priority(window, old_count, new_count, capacity, events):
    old, expected = play(window, old_count, capacity, events, exponent=1.0)
    for shard in old:
        shard.update_priorities(shard.ring.ready_serials(), all_samples([shard])["action"] % 5 + 1.0)
    new = [make_shard(share, window, 1.0) for share in even_shares(capacity * old_count, new_count)]
    for index, shard in enumerate(new):
        fill_shard(shard, index, new_count, old)
        priorities = shard.ring.tree.leaves[shard.ring.ready_serials() % shard.ring.size]
        assert np.allclose(priorities, all_samples([shard])["action"] % 5 + 1.0, atol=1e-4)
    assert sorted(all_samples(new)["action"]) == sorted(all_samples(old)["action"])
    assert_like_naive(all_samples(new), expected)
    assert np.ptp([shard.ring.held for shard in new]) <= 1


def test_the_newest_steps_are_kept_even_if_every_episode_is_one_step():
    shard, actor = make_shard(capacity=2000), Streams()
    actor.run(5000, shard, chunk_steps=50, episode_steps=1)
    expected = naive_samples(actor.episodes, SampleWindow())
    assert list(all_samples([shard])["action"]) == sorted(expected)[-2000:]
    assert_like_naive(all_samples([shard]), expected)


def test_a_step_can_be_sampled_as_soon_as_its_window_is_complete():
    window = SampleWindow(n_step=3)
    shard, actor = make_shard(window=window), Streams(window=window)
    masses = []
    for ending in None, None, None, None, "limit":
        actor.step([ending])
        actor.send(shard)
        masses.append(shard.stats().total_priority)
    assert masses == [0, 0, 1, 2, 5]


def test_one_endless_episode_spreads_evenly_and_stores_each_frame_about_once():
    window = SampleWindow(n_step=3, stack=4)
    shards = [make_shard(10_000, window) for _ in range(4)]
    Streams(1, 4, window, stretch=250).run(4000, *shards, chunk_steps=1, episode_steps=10**9)
    assert all(999 <= shard.ring.held <= 1001 for shard in shards)
    assert sum(shard.ring.end for shard in shards) < 1.03 * 4000


@pytest.mark.parametrize("delivered", range(1, 8))
def test_an_actor_that_dies_between_two_chunks_leaves_no_gap(delivered):
    window = SampleWindow(n_step=3, stack=2)
    streams, shards = Streams(shards=2, window=window, stretch=4), [make_shard(window=window) for _ in range(2)]
    for _ in range(30):  # many moves in one flush
        streams.step()
    for index, chunk in streams.chunks()[:delivered]:
        shards[index].insert(chunk)
    stored = sum(shard.retire(0, 1) for shard in shards)
    samples = all_samples(shards)
    assert sorted(samples["action"]) == streams.episodes[0]["ids"][1 : 1 + stored]
    assert_like_naive(samples, naive_samples(streams.episodes, window))
