"""The queue's cursor against a set, and what a shard lists for it."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from learning import SPEC

from volery.common.chunk import POSITION_COLUMNS, Chunk
from volery.common.files import LocalStorage
from volery.common.replay import SampleRequest, SampleWindow
from volery.config.regimes.on_policy import Asynchronous
from volery.replay_server.config import ShardLayout
from volery.replay_server.log import WriteAheadLog
from volery.replay_server.shard import ReplayShard
from volery.replay_server.step_queue import Cursor

STEPS = [(actor, number) for actor in (1, 2, 9 * 10**9) for number in (*range(6), 2**39)]


@given(st.permutations(STEPS), st.lists(st.integers(0, 8), max_size=6))
def test_the_cursor_is_a_set_of_steps_in_the_fewest_ranges(steps, sizes):
    cursor, count = Cursor(np.zeros((0, 3), np.int64)), 0
    for size in sizes:
        cursor, count = cursor.with_steps(*np.array(steps)[count : count + size].T), count + size
        assert cursor.has(*np.array(STEPS).T).tolist() == [step in steps[:count] for step in STEPS]
        assert len(cursor.ranges) == sum((actor, number - 1) not in steps[:count] for actor, number in steps[:count])


def test_a_shard_lists_only_durable_steps_and_returns_only_those_that_it_holds(tmp_path):
    layout = ShardLayout(SPEC, SampleWindow(extras=Asynchronous.stored_columns), capacity=5)
    shard = ReplayShard(layout, np.random.default_rng(0), WriteAheadLog(LocalStorage(tmp_path), 1))

    def insert(sequence):
        """A reset and three steps."""
        rows = {name: field.zeros(4) for name, field in (layout.schema | POSITION_COLUMNS).items()}
        rows |= {"index": 4 * sequence + np.arange(4), "first": np.arange(4) == 0, "counted": np.arange(4) > 0}
        assert shard.insert(Chunk(0, 0, sequence, rows).encode()) is None

    insert(0)
    assert shard.list_steps(0)["key"].tolist() == []
    shard.sync()
    assert shard.list_steps(2)["key"].tolist() == [2, 3]
    insert(1)  # which evicts the first step
    assert shard.list_steps(0)["key"].tolist() == [2, 3]
    shard.sync()
    assert shard.list_steps(0)["key"].tolist() == [2, 3, 5, 6, 7]
    assert shard.sample(SampleRequest(0, 0.0, keys=np.array([1, 2, 7]))).columns["key"].tolist() == [2, 7]
    shard.close()
