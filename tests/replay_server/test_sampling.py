from collections import Counter

import numpy as np
import pytest
import torch
from audit import all_samples
from hypothesis import given
from hypothesis import strategies as st
from streams import Streams, connection_to, make_shard

from volery.common.replay import BatchGroup, SampleRequest
from volery.common.roles import Waiting
from volery.learner.device_memory import TorchMemory
from volery.learner.prefetcher import importance_weights
from volery.replay_server.mirror import Mirror, MirrorSampler
from volery.replay_server.samplers import ReplaySampler
from volery.replay_server.sum_tree import SumTree


def filled(sizes, exponent=0.0):
    shards = [make_shard(exponent=exponent, seed=seed) for seed in range(len(sizes))]
    for slot, (shard, size) in enumerate(zip(shards, sizes, strict=True)):
        Streams(slot=slot).run(size, shard)
    return shards


def client_of(shards, batch_size=100):
    return ReplaySampler(connection_to(shards), len(shards), batch_size, np.random.default_rng(0))


def mirror_of(shards):
    layouts, rng = [shard.ring.layout for shard in shards], np.random.default_rng(0)
    return MirrorSampler(Mirror(layouts, TorchMemory(torch.device("cpu")), connection_to(shards), 100, rng), lambda: 0)


def assert_frequencies(shards, shares):
    for client in client_of(shards), mirror_of(shards):
        assert_frequencies_of(client, shards, shares)


def assert_frequencies_of(client, shards, shares):
    """Pearson's statistic stays within five deviations of its mean."""
    drawn = np.concatenate([client.poll(50, (1,) * len(shards)).columns["action"].ravel() for _ in range(40)])
    counts = Counter(drawn.tolist())
    assert counts.keys() == shares.keys()
    expected = {step: len(drawn) * share / sum(shares.values()) for step, share in shares.items()}
    statistic = sum((counts[step] - value) ** 2 / value for step, value in expected.items())
    assert statistic < len(shares) + 5 * (2 * len(shares)) ** 0.5


def test_very_uneven_shards_sample_like_one_uniform_buffer():
    shards = filled([400, 0, 1, 20])
    assert_frequencies(shards, dict.fromkeys(all_samples(shards)["action"].tolist(), 1))


def test_very_uneven_shards_sample_like_one_prioritised_buffer():
    shards, shares = filled([400, 2, 20], exponent=0.5), {}
    for shard, scale in zip(shards, (1, 10_000, 0.25), strict=True):
        actions = all_samples([shard])["action"]
        errors = scale * (1.0 + actions % 9)
        shard.update_priorities(shard.ring.ready_serials(), -errors)
        shares |= dict(zip(actions.tolist(), np.sqrt(errors), strict=True))
    assert_frequencies(shards, shares)


def test_each_batch_mixes_the_shards():
    actions = client_of(filled([50, 50])).poll(20, (1, 1)).columns["action"]
    from_second = (actions > actions.mean()).mean(axis=1)
    assert from_second.min() > 0.25
    assert from_second.max() < 0.75


def test_errors_return_to_the_steps_that_they_belong_to():
    shards = filled([10, 30], exponent=1.0)
    block = client_of(shards).poll(20, (1, 1))
    block.update_priorities(block.columns["action"] % 100 + 2.0)
    for shard in shards:
        columns = shard.sample(SampleRequest(500, 0.0)).columns
        np.testing.assert_allclose(columns["priority"], columns["action"] % 100 + 2.0, rtol=1e-5)


def test_a_late_priority_does_not_land_on_the_step_that_took_the_slot():
    shard, actor = make_shard(capacity=20, exponent=1.0), Streams()
    actor.run(20, shard)
    keys = shard.ring.ready_serials()
    actor.run(400, shard)
    for late in keys, keys + shard.ring.size:  # between them, they cover the slots now in use
        shard.update_priorities(late, np.full(20, 0.001))
    shard.update_priorities(shard.ring.ready_serials() - shard.ring.size, np.full(20, 0.001))
    assert shard.stats().total_priority == 20


def test_new_steps_start_at_the_highest_priority_of_any_shard():
    shards = filled([5, 0], exponent=1.0)
    shards[0].update_priorities(shards[0].ring.ready_serials()[:1], np.array([9.0]))
    client_of(shards).poll(1, (1, 1))
    Streams(slot=2).run(3, shards[1])
    assert shards[1].stats().total_priority == pytest.approx(27)


def test_the_client_says_what_it_waits_for():
    shards = filled([0, 0])
    client = client_of(shards)
    assert client.poll(1, (1, None)) == Waiting("replay")
    assert (client.poll(1, (1, 1)), client.starved) == (Waiting("actors"), True)
    Streams().run(1, shards[1])
    assert isinstance(client.poll(1, (1, 1)), BatchGroup)
    assert not client.starved


def test_importance_weights_worked_by_hand():
    np.testing.assert_allclose(
        importance_weights(np.array([[1.0, 4, 16], [9, 9, 36]]), 0.5), [[1, 0.5, 0.25], [1, 1, 0.5]]
    )


@given(st.lists(st.sampled_from([0.0, 1e-12, 0.1, 1e9]), min_size=1).filter(any), st.floats(0, 1))
def test_the_tree_never_finds_an_empty_leaf(values, fraction):
    tree = SumTree(len(values))
    tree.set(np.arange(len(values)), np.array(values))
    assert tree.total == pytest.approx(sum(values))
    assert all(values[leaf] > 0 for leaf in tree.find(np.array([0.0, fraction, 1.0])))


def test_a_mirror_passes_priorities_on_to_its_shards_and_a_new_one_reads_them_back():
    shards = filled([30, 10], exponent=1.0)
    sampler, directory = mirror_of(shards), (1, 1)
    for _ in range(8):
        group = sampler.poll(8, directory)
        group.update_priorities(1.0 + group.columns["action"].numpy() % 4)
    for each in sampler, mirror_of(shards), client_of(shards):
        columns = each.poll(4, directory).columns
        np.testing.assert_allclose(columns["priority"], 1.0 + np.asarray(columns["action"]) % 4, atol=1e-4)


def test_a_mirror_forgets_a_shard_that_comes_back_empty():
    shards = filled([30, 10], exponent=1.0)
    sampler = mirror_of(shards)
    stale = sampler.poll(64, (1, 1))
    shards[0] = make_shard(exponent=1.0)
    Streams(slot=5).run(3, shards[0])
    drawn = sampler.poll(8, (2, 1)).columns["action"].unique().tolist()
    assert drawn == sorted(all_samples(shards)["action"])
    stale.update_priorities(np.full((64, 100), 9.0))
    assert (sampler.poll(1, (2, 1)).columns["priority"] == 1).all(), "its keys meant other steps"
