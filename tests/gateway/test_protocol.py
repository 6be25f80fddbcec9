"""Reading clients' messages: whatever arrives is either valid or refused."""

import contextlib
import copy
import time

import msgpack
import numpy as np
import pytest
from clients import HELLO, SPACES, record, step, steps
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from processes import SOAK

from volery.actors.config import PixelsConfig
from volery.actors.space_descriptions import describe_spaces, parse_spaces, spaces_from_json, spaces_to_json
from volery.actors.spaces import spec_from_spaces
from volery.common.chunk import Chunk, stored_schema
from volery.common.errors import UserError
from volery.common.spec import ArraySpec
from volery.gateway import protocol
from volery.gateway.gateway import read_hello
from volery.gateway.protocol import Refused
from volery.gateway.records import RecordReader, read_observations

SPEC = spec_from_spaces(*SPACES, PixelsConfig())
NESTED = spaces.Dict(
    [
        ("camera", spaces.Box(0, 255, (48, 64, 3), np.uint8)),
        (3, spaces.Tuple([spaces.Discrete(4, start=-1), spaces.MultiBinary((2, 2))])),
        ("arm", spaces.Dict(angle=spaces.Box(np.array([-1, -np.inf]), np.array([2, np.inf]), dtype=np.float64))),
        ("gears", spaces.MultiDiscrete([[2, 3]], start=[[1, 0]])),
    ]
)
VALID = [
    HELLO,
    HELLO | describe_spaces(NESTED, spaces.MultiDiscrete([2, 3])),
    steps(record(), step(), step(terminated=True, is_success=True), record(), step(intervened=True, updates=3)),
    {"type": "act", "obs": record()["obs"], "reset": True},
]
VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-(2**63), 2**64 - 1)
    | st.floats()
    | st.text(max_size=5)
    | st.binary(max_size=24),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=5), inner, max_size=3),
    max_leaves=5,
)


def read(data, reader=None):
    """As the gateway does. What it lets through must be fit for a shard."""
    match message := protocol.parse(data if isinstance(data, bytes) else msgpack.packb(data)):
        case protocol.Hello():
            with contextlib.suppress(UserError):
                spec_from_spaces(*read_hello(message)[1], PixelsConfig())
        case protocol.Steps():
            received = (reader or RecordReader(SPEC, is_new_client=True)).read(message)
            Chunk(0, 0, 0, received.rows).validate(stored_schema(SPEC) | {"intervened": ArraySpec(dtype="bool")})
            return received
        case protocol.Act():
            read_observations(SPEC, [message.obs])
    return None


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


@settings(max_examples=2000 if SOAK else 250)
@given(st.sampled_from(VALID), st.data())
def test_a_message_with_any_value_in_any_place(message, data):
    container, key = data.draw(st.sampled_from(list(places(message := copy.deepcopy(message)))))
    container[key] = data.draw(VALUES)
    with contextlib.suppress(Refused):
        read(message)


def test_damaged_and_random_bytes():
    rng, refused = np.random.default_rng(0), 0
    for number in range(4000):
        data = bytearray(msgpack.packb(VALID[number % len(VALID)]))
        for _ in range(rng.integers(1, 4)):
            at = rng.integers(len(data))
            data[at : at + rng.integers(2)] = rng.bytes(rng.integers(3))
        try:
            read(bytes(data))
        except Refused:
            refused += 1
    assert 2000 < refused < 4000


@pytest.mark.parametrize(
    "data",
    [
        b"\x91" * 100_000,
        b"\xdd\xff\xff\xff\xff",
        b"\xdc\x00\xff" + (b"\xdc\xff\xff" + b"\x90" * 0xFFFF) * 0xFF,
        msgpack.packb(HELLO | {"observation_space": {"type": "Box", "shape": [10**6, 10**6]}}),
        msgpack.packb(HELLO | {"action_space": {"type": "Discrete", "n": 10**12}}),
    ],
    ids=["deep", "long", "many", "huge box", "huge choice"],
)
def test_what_would_take_much_memory_is_refused_at_once(data):
    before = time.process_time()
    with pytest.raises(Refused):
        read(data)
    assert time.process_time() - before < 2


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        (steps(step()), "record 0 must be a reset"),
        (steps(record(), step(truncated=True), step()), "record 2 must be a reset"),
        (steps(record(), index=1), "has the index 0"),
        (steps(record(), episode=1), "and the episode 0"),
        (steps(record(reward=1.0)), "it is a reset"),
        (steps(record(), step(reward=None)), "reward of record 1 is None"),
        (steps(record(), step(reward=1e39)), "reward of record 1"),
        (steps(record(), step(np.inf)), "obs holds a NaN or an infinity"),
        (steps(record(), step(action=bytes(8))), "outside Box"),
        (steps(record(), step(action=bytes(16))), "action has 16 bytes, but float32 of the shape"),
        (steps({"obs": {"state": b""}}), "exactly the keys obs"),
        (steps(record(done=True)), "records.0.done"),
        (steps(record(-3.4e38)), "counts as an infinity"),
        (HELLO | {"client": 0}, "no welcome gave the id 0"),
        (HELLO | {"protocol": 2, "news": 1}, "speaks protocol 2, and this run speaks 1"),
    ],
)
def test_a_refusal_names_its_cause(message, cause):
    with pytest.raises(Refused, match=cause):
        read(message)


def test_records_become_rows_and_episodes():
    reader = RecordReader(SPEC, is_new_client=True)
    first = read(steps(record(1), step(2, reward=2)), reader)
    second = read(steps(step(3, terminated=True, is_success=True), record(4), record(5), step(6), index=2), reader)
    assert (first.ended, second.ended) == ([], [(3.0, 2, {"is_success": (1.0, 1.0)})])
    assert (list(second.episodes), list(second.rows["index"])) == ([0, 1, 2, 2], [2, 3, 4, 5])
    assert (list(second.rows["obs"][:, 0]), list(second.rows["counted"])) == ([3, 4, 5, 6], [True, False, False, True])


def test_a_mask_may_be_empty_only_at_an_episode_s_end():
    spec = spec_from_spaces(spaces.Dict(action_mask=spaces.MultiBinary(2)), spaces.Discrete(2), PixelsConfig())
    empty = [{"obs/action_mask": bytes(2)}]
    assert read_observations(spec, empty, is_final=True)["obs/action_mask"].tolist() == [[1, 1]]
    with pytest.raises(Refused, match="allows no action"):
        read_observations(spec, empty)


def test_an_integer_box_has_its_dtype_s_bounds_by_default():
    camera = {"type": "Box", "shape": [48, 64, 3], "dtype": "uint8"}
    assert parse_spaces(camera, HELLO["action_space"])[0] == NESTED["camera"]


def test_a_raw_image_is_stored_as_an_actor_stores_it():
    spec = spec_from_spaces(NESTED["camera"], SPACES[1], PixelsConfig(size=32, grey=True))
    image = NESTED["camera"].sample()
    stored = read_observations(spec, [{"obs": image.tobytes()}])["obs"]
    np.testing.assert_array_equal(stored[0], spec.leaves(image)["obs"])
    np.testing.assert_array_equal(read_observations(spec, [{"obs": stored.tobytes()}], True)["obs"], stored)


@pytest.mark.parametrize("action", [SPACES[1], spaces.Discrete(3), spaces.MultiBinary(2), spaces.Box(0, 9, (2,), int)])
def test_spaces_survive_msgpack_and_json(action):
    expected = spec_from_spaces(NESTED, action, PixelsConfig())
    sent = msgpack.unpackb(msgpack.packb(describe_spaces(NESTED, action)))
    for parsed in parse_spaces(**sent), spaces_from_json(spaces_to_json(NESTED, action)):
        assert parsed == (NESTED, action)
        assert spec_from_spaces(*parsed, PixelsConfig()).matches(expected)
