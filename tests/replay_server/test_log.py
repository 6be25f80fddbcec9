"""Exactly once, across retries, restarts, torn files and writers that wake up late."""

import shutil

import numpy as np
import pytest
from audit import all_samples
from hypothesis import given, settings
from hypothesis import strategies as st
from streams import Streams, assert_like_naive, make_shard, naive_samples

from volery.common.replay import SampleWindow
from volery.common.storage import ClaimLost

WINDOW = SampleWindow(n_step=3, discount=0.5, stack=2)


def assert_same(first, second):
    assert (first.ingest.to_dict(), first.ring.held) == (second.ingest.to_dict(), second.ring.held)
    np.testing.assert_array_equal(first.ring.ready_serials(), second.ring.ready_serials())
    np.testing.assert_equal(all_samples([first]), all_samples([second]))


def one_chunk(actor, steps=4):
    for _ in range(steps):
        actor.step()
    return actor.chunks()[0][1]


@settings(max_examples=25)
@given(st.integers(8, 60), st.lists(st.tuples(st.integers(0, 1), st.integers(1, 25), st.booleans()), max_size=14))
def test_a_shard_that_keeps_restarting_equals_one_that_never_does(tmp_path_factory, capacity, events):
    folder = tmp_path_factory.mktemp("log")
    steady, restarting = make_shard(capacity, WINDOW), make_shard(capacity, WINDOW, folder=folder)
    actors = [Streams(envs, window=WINDOW, slot=slot) for slot, envs in enumerate((1, 2))]
    for incarnation, (slot, steps, restart) in enumerate(events, start=2):
        chunk = one_chunk(actors[slot], steps)
        assert steady.insert(chunk) is restarting.insert(chunk) is None
        if restart:
            restarting = make_shard(capacity, WINDOW, folder=folder, incarnation=incarnation)
            assert restarting.insert(chunk) is None, "the acknowledgement was lost, and the actor tries again"
        assert_same(steady, restarting)


def test_disk_use_is_bounded_and_the_accounts_outlive_the_steps(tmp_path):
    shard, early, late = make_shard(400, folder=tmp_path), Streams(slot=0), Streams(slot=1)
    shard.insert(first := one_chunk(early))
    sizes = []
    for _ in range(20):
        late.run(400, shard, chunk_steps=20)
        sizes.append(sum(path.stat().st_size for path in tmp_path.iterdir()))
    assert max(sizes) < 1.3 * sizes[0]
    successor = make_shard(400, folder=tmp_path, incarnation=2)
    assert successor.insert(first) is None
    assert (successor.ingest.inserted, successor.ring.held, successor.retire(0, 1)) == (8004, 400, 4)


def test_a_torn_tail_is_cut_off_wherever_it_tears(tmp_path):
    shard, actor = make_shard(folder=tmp_path / "log"), Streams()
    shard.insert(one_chunk(actor))
    (segment,) = (tmp_path / "log").glob("*.log")
    intact = segment.stat().st_size
    shard.insert(last := one_chunk(actor))
    data = segment.read_bytes()
    for number, tail in enumerate([data[intact:end] for end in range(intact, len(data), 23)] + [bytes(500)]):
        copy = shutil.copytree(tmp_path / "log", tmp_path / str(number))
        (copy / segment.name).write_bytes(data[:intact] + tail)
        successor = make_shard(folder=copy, incarnation=2)
        assert successor.ingest.inserted == 4
        successor.insert(last)
        assert_same(make_shard(folder=copy, incarnation=3), shard)


def test_damage_in_the_middle_loses_only_the_rest_of_that_segment(tmp_path, caplog):
    shard, actor = make_shard(800, WINDOW, folder=tmp_path), Streams(window=WINDOW)
    actor.run(600, shard, episode_steps=10**9)
    segment = sorted(tmp_path.glob("*.log"))[2]
    data = bytearray(segment.read_bytes())
    data[len(data) // 2] ^= 1
    segment.write_bytes(data)
    successor = make_shard(800, WINDOW, folder=tmp_path, incarnation=2)
    assert "is damaged" in caplog.text
    assert successor.ingest.inserted == 600
    assert 500 < successor.ring.held < 600
    samples = all_samples([successor])
    whole = samples["discount"] == 0.125
    assert np.count_nonzero(~whole) == 2, "the two steps before the gap have shorter windows"
    assert_like_naive({name: column[whole] for name, column in samples.items()}, naive_samples(actor.episodes, WINDOW))


def test_a_shard_that_wakes_after_its_replacement_acknowledges_nothing(tmp_path):
    zombie, actor, other = make_shard(folder=tmp_path), Streams(), Streams(slot=1)
    zombie.insert(one_chunk(actor))
    successor = make_shard(folder=tmp_path, incarnation=2)
    with pytest.raises(ClaimLost):
        zombie.insert(one_chunk(other))
    successor.insert(one_chunk(actor))
    assert successor.ingest.inserted == 8
    assert_same(make_shard(folder=tmp_path, incarnation=4), successor)
    with pytest.raises(ClaimLost):
        make_shard(folder=tmp_path, incarnation=3)


def test_a_retired_actor_is_refused_for_good_and_its_episode_is_truncated(tmp_path):
    shard, actor = make_shard(window=WINDOW, folder=tmp_path), Streams(window=WINDOW)
    shard.insert(one_chunk(actor))
    assert (shard.stats().total_priority, shard.retire(0, 1), shard.retire(0, 1), shard.retire(5, 1)) == (2, 4, 4, 0)
    for current in shard, make_shard(window=WINDOW, folder=tmp_path, incarnation=2):
        assert "replaced" in current.insert(one_chunk(actor))
        assert "replaced" in current.insert(one_chunk(Streams(slot=5)))
        assert list(all_samples([current])["discount"]) == [0.125, 0.125, 0.25, 0.5]


def test_a_resume_retires_the_actors_of_the_last_supervisor(tmp_path):
    make_shard(window=WINDOW, folder=tmp_path).insert(one_chunk(Streams(window=WINDOW)))
    resumed = make_shard(window=WINDOW, folder=tmp_path, incarnation=11, min_incarnation=10)
    assert resumed.stats().total_priority == 4
    assert "replaced" in resumed.insert(one_chunk(Streams(slot=3, incarnation=9)))
    assert resumed.insert(one_chunk(Streams(incarnation=12))) is None


def test_priorities_come_back_and_later_steps_count_as_new(tmp_path):
    shard, actor = make_shard(30, exponent=1.0, folder=tmp_path / "log"), Streams()
    actor.run(100, shard)
    shard.update_priorities(shard.ring.ready_serials(), np.arange(1.0, 31.0))
    shard.save(tmp_path / "priorities")
    actor.run(10, shard)
    successor = make_shard(30, exponent=1.0, folder=tmp_path / "log", incarnation=2)
    successor.load_priorities(tmp_path / "priorities")
    priorities = successor.ring.tree.leaves[successor.ring.ready_serials() % successor.ring.size]
    np.testing.assert_allclose(priorities, [*range(11, 31), *[30] * 10], rtol=1e-5)
