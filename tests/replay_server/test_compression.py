"""Compressed frames are the same frames."""

import dataclasses

import numpy as np
import pytest
from audit import all_samples
from pixels import play

from volery.common.chunk import Chunk
from volery.common.replay import SampleRequest
from volery.common.spec import ArraySpec
from volery.config.resolve import resolve
from volery.replay_server import reshard
from volery.replay_server.compression import CompressedFrames
from volery.replay_server.shard import ReplayShard


@pytest.mark.parametrize("dtype", ["uint8", "float32"])
def test_a_packed_column_behaves_like_an_array(dtype):
    field, rng = ArraySpec(shape=(2, 5, 5), dtype=dtype), np.random.default_rng(0)
    packed, plain = CompressedFrames(field, 10), field.zeros(10)
    assert not packed.take(np.array([[3, -1]])).any()
    for rows in slice(0, 4), slice(3, 3), slice(2, 8), np.array([8, 0]):
        frames = rng.integers(0, 3, plain[rows].shape).astype(dtype)[..., ::-1]
        packed[rows] = plain[rows] = frames
        asked = rng.integers(-1, 10, (4, 3))
        np.testing.assert_array_equal(packed.take(asked), plain.take(asked, 0), strict=True)
    before = packed.nbytes
    packed[0:9] = plain[0:9]
    assert packed.nbytes == before, "what is overwritten is no longer counted"


@pytest.mark.slow
def test_atari_samples_are_unchanged_over_wraps_growth_and_resharding_and_take_a_fraction():
    experiment = resolve({"algorithm": "spr", "env": "ALE/Assault-v5", "replay.capacity": 300, "algo.warmup_steps": 0})
    (layout,), chunks = experiment.layouts(), [rows for rows, _ in zip(play(experiment), range(9), strict=False)]
    shards, dealt = [], []
    for each in layout, dataclasses.replace(layout, compress=True):
        shards.append(shard := ReplayShard(each, np.random.default_rng(0)))
        for sequence, rows in enumerate(chunks):
            assert shard.insert(Chunk(0, 0, sequence, rows).encode()) is None
        assert shard.ring.end > shard.ring.size > each.rows
        shard.retire(0, 0)
        dealt.append(ReplayShard(each, np.random.default_rng(0)))
        reshard.fill_shard(dealt[-1], 0, 1, [shard])
    for plain, packed in shards, dealt:
        np.testing.assert_equal(all_samples([packed]), all_samples([plain]))
        np.testing.assert_equal(*(shard.sample(SampleRequest(8, 0.0)).columns for shard in (packed, plain)))
        assert packed.stats().bytes < plain.stats().bytes / 5
