import contextlib

import msgpack
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from streams import SPEC, Streams

from volery.common import wire
from volery.common.chunk import Chunk, stored_schema


@given(arrays(st.sampled_from(["?", "u1", "i2", "i8", "f2", "f4", "f8"]), array_shapes(min_dims=0, min_side=0)))
def test_arrays_survive_the_round_trip(array):
    header, decoded = wire.decode(wire.encode((3, 4), {"x": array.T}), header_size=2)
    assert header == [3, 4]
    np.testing.assert_array_equal(decoded["x"], array.T, strict=True)


@pytest.mark.parametrize(
    "message",
    [
        [2, [], {}],
        [1, [-1], {}],
        [1, [], {"x": ["|O", [1], bytes(8)]}],
        [1, [], {"x": ["<f4", [3], bytes(8)]}],
        [1, [], {"x": ["<f4", [2**62, 2**62], b""]}],
        [1, [], {"x": "text"}],
        [1, [], []],
        "text",
    ],
)
def test_a_malformed_message_is_refused(message):
    with pytest.raises(wire.WireError):
        wire.decode(msgpack.packb(message), header_size=0)


@given(st.data())
def test_a_damaged_chunk_is_refused_or_still_fits_the_schema(data):
    streams = Streams(envs=2)
    streams.step()
    damaged = bytearray(streams.chunks()[0][1])
    damaged[data.draw(st.integers(0, len(damaged) - 1))] = data.draw(st.integers(0, 255))
    with contextlib.suppress(wire.WireError):
        chunk = Chunk.decode(bytes(damaged))
        chunk.validate(stored_schema(SPEC))
        assert chunk.rows["obs/image"].shape == (4, 2, 2)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"reward": np.array([0, np.nan], np.float32)}, "reward holds a NaN"),
        ({"reward": np.zeros(2)}, "reward is float64"),
        ({"obs/image": np.zeros((2, 3, 3), np.uint8)}, "obs/image is"),
        ({"action": np.zeros(3, np.int64)}, "action is"),
        ({"surprise": np.zeros(2)}, "columns"),
        ({"counted": np.ones(2, bool)}, "reset is counted"),
    ],
)
def test_a_chunk_must_fit_the_schema(change, cause):
    streams = Streams()
    streams.step()
    rows = Chunk.decode(streams.chunks()[0][1]).rows
    with pytest.raises(wire.WireError, match=cause):
        Chunk(0, 0, 0, rows | change).validate(stored_schema(SPEC))
