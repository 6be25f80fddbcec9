"""The messages between a client and the gateway: msgpack maps in WebSocket frames. docs/protocol.md describes them."""

import re
import secrets
from typing import Annotated, Any, Literal, NamedTuple, Self, TypeVar

import msgpack
import numpy as np
from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError

from volery.common.spec import Array, Columns

VERSION = 1
MAX_MESSAGE_BYTES = 16 << 20
MAX_RECORDS = 4096
MAX_UNACKNOWLEDGED_BYTES = 2 * MAX_MESSAGE_BYTES
MIN_COUNTED_BYTES = 4096
"""A smaller message counts as this large towards that limit, as it takes this much memory."""
HEARTBEAT_SECONDS = 10.0
"""After this long without traffic a ping is sent, and without an answer in half as long the link counts as cut."""
MAX_CLIENT_ID = (1 << 53) - 1  # so that a language with only doubles can hold it
MAX_VALUES = 1 << 18
"""The most values in one message. A byte of msgpack can become a Python object of 60."""

_ID_MODULUS, _ID_REMAINDER = 1021, 613
_TOKEN = re.compile(r"([0-9a-f]{64})(?:\.([0-9a-f]{64}))?")
_Natural = Annotated[int, Field(ge=0, le=MAX_CLIENT_ID)]
T = TypeVar("T", list[Any], dict[Any, Any])


class Refused(ValueError):
    """A client's message is wrong. It is told why, and its connection is closed."""


class Token(NamedTuple):
    """What a client needs to join a run. With a fingerprint, the link is encrypted."""

    secret: str
    fingerprint: str | None
    """The SHA-256 of the run's certificate."""

    @classmethod
    def parse(cls, text: str) -> Self:
        """Raises ValueError, which does not quote the text."""
        if not (found := _TOKEN.fullmatch(text.removeprefix("\ufeff").strip())):
            raise ValueError("it is not the whole text of a run folder's file token")
        return cls(found[1], found[2])

    def __repr__(self) -> str:
        return "Token(***)"

    @property
    def text(self) -> str:
        return ".".join(filter(None, self))

    @property
    def authorization(self) -> str:
        return f"Bearer {self.secret}"


class _Message(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True)


class Hello(_Message):
    """A connection's first message."""

    type: Literal["hello"]
    protocol: int
    observation_space: Any
    action_space: Any
    client: _Natural | None = None
    """The id that an earlier welcome gave it."""
    weights: bool = True


class Record(_Message):
    """A reset, which has only an observation, or a step with the observation that it led to."""

    obs: dict[str, bytes]
    action: bytes | None = None
    reward: float | None = None
    terminated: bool = False
    truncated: bool = False
    intervened: bool = False
    is_success: bool | None = None
    updates: _Natural = 0
    """Of the weights that chose the action."""


class Steps(_Message):
    """Consecutive records. `index` and `episode` are those of the first."""

    type: Literal["steps"]
    index: _Natural
    episode: _Natural
    records: Annotated[list[Record], Field(min_length=1, max_length=MAX_RECORDS)]
    prepared: bool = False
    """Whether images are resized and laid out as the run stores them."""


class Act(_Message):
    """A request for an action, from a client that does not run the policy itself."""

    type: Literal["act"]
    obs: dict[str, bytes]
    reset: bool = False


class Bye(_Message):
    """The client has no more records."""

    type: Literal["bye"]


ClientMessage = Hello | Steps | Act | Bye
_CLIENT_MESSAGE: TypeAdapter[ClientMessage] = TypeAdapter(Annotated[ClientMessage, Field(discriminator="type")])


def new_client_id() -> int:
    return secrets.randbelow(MAX_CLIENT_ID // _ID_MODULUS) * _ID_MODULUS + _ID_REMAINDER


def is_issued(client: int) -> bool:
    """Clients that made up an id, such as 0, would share it, and their steps would be taken for repeats."""
    return client % _ID_MODULUS == _ID_REMAINDER


def parse(data: bytes) -> ClientMessage:
    """Raises Refused, and nothing else, whatever the bytes."""
    values = 0

    def count(container: T) -> T:
        nonlocal values
        if (values := values + 1 + len(container)) > MAX_VALUES:
            raise Refused(f"the message has more than {MAX_VALUES:,} values")
        return container

    try:
        message = msgpack.unpackb(
            data, list_hook=count, object_hook=count, max_array_len=1 << 16, max_map_len=1 << 10, max_ext_len=0
        )
    except Refused:
        raise
    except (ValueError, msgpack.UnpackException) as error:
        raise Refused(f"the message is not one msgpack value within the limits ({error!r:.100})") from None
    if isinstance(message, dict) and message.get("type") == "hello" and message.get("protocol") != VERSION:
        raise Refused(f"the client speaks protocol {message.get('protocol')!r:.20}, and this run speaks {VERSION}")
    try:
        return _CLIENT_MESSAGE.validate_python(message)
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        place = ".".join(map(str, first["loc"])) or "the message"
        raise Refused(f"{place!r:.100} is not valid: {first['msg']!r:.200}") from None


def encode(kind: str, **fields: Any) -> bytes:
    data: bytes = msgpack.packb({"type": kind, **fields})
    return data


def array_bytes(array: Array) -> bytes:
    return array.astype(array.dtype.newbyteorder("<"), copy=False).tobytes()


def bytes_array(data: bytes, dtype: str, shape: tuple[int, ...]) -> Array:
    """Raises ValueError unless the sizes agree."""
    if dtype == "bool":
        return np.frombuffer(data, np.uint8).reshape(shape).astype(bool)
    return np.frombuffer(data, np.dtype(dtype).newbyteorder("<")).reshape(shape)


def pack_tensors(tensors: Columns) -> dict[str, Any]:
    return {name: {"dtype": x.dtype.name, "shape": x.shape, "data": array_bytes(x)} for name, x in tensors.items()}


def unpack_tensors(packed: dict[str, Any]) -> Columns:
    return {name: bytes_array(x["data"], x["dtype"], tuple(x["shape"])) for name, x in packed.items()}
