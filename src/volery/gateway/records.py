"""Checking a client's records, and turning them into rows for replay."""

import math
from dataclasses import dataclass

import numpy as np

from volery.actors.info import MAX_REWARD
from volery.common.metrics import SUCCESS_KEY, EpisodeStats
from volery.common.replay import INTERVENED
from volery.common.spec import MASK_COLUMN, MASK_KEY, Array, ArraySpec, Columns, Spec, empty_mask_parts, is_valid_action
from volery.gateway.protocol import Record, Refused, Steps, bytes_array


@dataclass(frozen=True)
class Received:
    """The contents of one message."""

    rows: Columns
    episodes: Array
    """The number of each row's episode."""
    ended: list[EpisodeStats]


class RecordReader:
    """Reads the `steps` messages of one connection, in order."""

    def __init__(self, spec: Spec, is_new_client: bool) -> None:
        """After a reconnection, the first message may begin anywhere."""
        self._spec = spec
        self._next = (0, -1, True) if is_new_client else None  # the index, the last episode, and whether that is over
        self._return, self._length = 0.0, 0
        self._success: float | None = None
        self._has_seen_reset = False

    @property
    def is_at_start(self) -> bool:
        """Whether the client has never sent a record."""
        return self._next is not None and self._next[0] == 0

    def read(self, message: Steps) -> Received:
        """Raises Refused, and then nothing in the message counts."""
        records = message.records
        first = np.array([record.action is None for record in records])
        terminated, truncated, intervened = np.array([[x.terminated, x.truncated, x.intervened] for x in records]).T
        episodes = message.episode + np.cumsum(first) - first[0]
        self._check_order(message, first, terminated | truncated)
        for index, record in enumerate(records, message.index):
            _check_record(index, record)
        rows = read_observations(
            self._spec, [record.obs for record in records], message.prepared, terminated | truncated
        ) | {
            "action": self._actions(records, first),
            "reward": np.array([record.reward or 0.0 for record in records], np.float32),
            "terminated": terminated,
            "truncated": truncated,
            INTERVENED: intervened,
            "version": np.array([record.updates for record in records], np.int64),
            "env": np.zeros(len(records), np.uint16),
            "index": message.index + np.arange(len(records)),
            "first": first,
            "counted": ~first,
        }
        self._next = message.index + len(records), int(episodes[-1]), bool(terminated[-1] or truncated[-1])
        return Received(rows, episodes, [stats for record in records if (stats := self._track(record))])

    def _check_order(self, message: Steps, first: Array, ends: Array) -> None:
        was_over = False
        if self._next:
            index, episode, was_over = self._next
            if (message.index, message.episode) != (expected := (index, max(0, episode + int(first[0])))):
                raise Refused(
                    f"the next record has the index {expected[0]} and the episode {expected[1]}, "
                    f"not {message.index} and {message.episode}"
                )
        if (lacks_reset := np.append(was_over, ends[:-1]) & ~first).any():
            raise Refused(f"record {message.index + lacks_reset.argmax()} must be a reset, as an episode begins there")

    def _actions(self, records: list[Record], first: Array) -> Array:
        field = self._spec.action
        actions = _column("action", field, [bytes(field.nbytes) if x.action is None else x.action for x in records])
        if not is_valid_action(field, actions.reshape(len(actions), -1)[~first]).all():
            raise Refused(f"an action is a NaN, an infinity, or outside {self._spec.action_space}")
        return actions

    def _track(self, record: Record) -> EpisodeStats | None:
        """An episode that began on an earlier connection has no statistics."""
        if record.reward is None:
            self._return, self._length, self._success, self._has_seen_reset = 0.0, 0, None, True
            return None
        self._return, self._length = self._return + record.reward, self._length + 1
        self._success = self._success if record.is_success is None else float(record.is_success)
        if not (self._has_seen_reset and (record.terminated or record.truncated)):
            return None
        info = {} if self._success is None else {SUCCESS_KEY: (self._success, self._success)}
        return EpisodeStats(self._return, self._length, info)


def _check_record(index: int, record: Record) -> None:
    if record.action is None:
        if record.reward is not None or record.terminated or record.truncated or record.intervened:
            raise Refused(f"record {index} has no action, so it is a reset, and may have only an obs")
    elif record.reward is None or not math.isfinite(record.reward) or abs(record.reward) > MAX_REWARD:
        raise Refused(f"the reward of record {index} is {record.reward}")


def read_observations(
    spec: Spec, observations: list[dict[str, bytes]], is_prepared: bool = False, is_final: Array | bool = False
) -> Columns:
    """Returns the columns as they are stored, or raises Refused."""
    if any(each.keys() != spec.observation.keys() for each in observations):
        raise Refused(f"each obs must have exactly the keys {', '.join(spec.observation)}")
    columns, given = {}, (spec if is_prepared else spec.raw).observation
    for name, leaf in spec.observation.items():
        column = _column(name, given[name], [each[name] for each in observations])
        try:
            with np.errstate(over="ignore", invalid="ignore"):
                columns[name] = column if is_prepared else leaf.stored(column)
        except ValueError as error:
            raise Refused(f"{name} cannot be used: {error}") from None
        if problem := leaf.problem(columns[name]):
            raise Refused(f"{name} {problem}")
    return checked_observations(spec, columns, is_final)


def checked_observations(spec: Spec, columns: Columns, is_final: Array | bool) -> Columns:
    """Raises Refused for a mask that allows nothing. After an episode's last step, such a mask allows everything."""
    if not (spec.action.discrete and MASK_COLUMN in columns):
        return columns
    masks, is_empty = columns[MASK_COLUMN], empty_mask_parts(columns[MASK_COLUMN], spec.action)
    if (is_empty.any(axis=1) & ~np.asarray(is_final)).any():
        raise Refused(f"the {MASK_KEY} allows no action, but the episode has not ended")
    return columns | {MASK_COLUMN: np.where(is_empty.reshape(masks.shape), masks.dtype.type(1), masks)}


def _column(name: str, field: ArraySpec, values: list[bytes]) -> Array:
    size = field.nbytes
    if (wrong := next((len(each) for each in values if len(each) != size), None)) is not None:
        raise Refused(f"{name} has {wrong:,} bytes, but {field.dtype} of the shape {field.shape} takes {size:,}")
    return bytes_array(b"".join(values), field.dtype, (len(values), *field.shape))
