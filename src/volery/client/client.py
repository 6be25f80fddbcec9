"""`Client`: a run's policy in the user's own loop. `volery.connect` returns one."""

import atexit
import logging
import time
from pathlib import Path
from typing import Any, Self

import msgpack
import numpy as np
from gymnasium import Space

from volery.actors.masks import with_final_mask
from volery.actors.space_descriptions import describe_spaces, parse_spaces
from volery.actors.spaces import leaf_spaces
from volery.actors.step_result import InvalidStep, PrecisionCheck, read_flags, validate_obs, validate_reward
from volery.client.buffer import RecordBuffer
from volery.client.link import Link
from volery.common.address import Address
from volery.common.agent import Explore, training_actions
from volery.common.errors import BufferFull, RunFailed, UserError
from volery.common.spec import MASK_COLUMN, Columns, Spec, validate_action
from volery.gateway.protocol import MAX_MESSAGE_BYTES, Record, Token, array_bytes
from volery.gateway.records import checked_observations
from volery.learner.backend.hardware import torch_threads
from volery.runs.policies import PolicyInfo, build_agent
from volery.runs.trust import refuse_untrusted

_POLL_SECONDS, _REMIND_SECONDS = 0.02, 10.0
_WARM_UP_CALLS = 4  # the first calls of a policy record it, and are slow

logger = logging.getLogger("volery.client")


class Client:
    """Chooses actions with the run's latest weights, and sends the steps to the run. Use it from one thread."""

    def __init__(
        self,
        address: str,
        token: str,
        observation_space: Space[Any],
        action_space: Space[Any],
        buffer_bytes: int,
        timeout_seconds: float,
        trust_code: bool,
    ) -> None:
        self.steps = 0
        """The steps that it has recorded for the run."""
        self._address, parsed_token = _read_arguments(address, token)
        try:
            parse_spaces(**(spaces := describe_spaces(observation_space, action_space)))
        except ValueError as error:
            raise UserError(f"the spaces cannot be used: {error}.") from None
        self._max_bytes, self._timeout_seconds = buffer_bytes, timeout_seconds
        self._buffer = RecordBuffer(len(list(leaf_spaces(observation_space))) + len(Record.model_fields) + 3)
        self._link = Link(self._address, parsed_token, spaces, self._buffer)
        self._rng = np.random.default_rng()
        self._action: bytes | None = None  # None until a reset
        self._has_warned = self._is_closed = False
        try:
            self._start(trust_code)
        except BaseException:
            self._link.abandon()
            raise
        atexit.register(self.close)

    @property
    def finished(self) -> bool:
        """True once the run has ended. Actions are still returned, but no step is recorded."""
        return self._link.has_ended

    @property
    def connected(self) -> bool:
        return self._link.is_connected

    @property
    def held_steps(self) -> int:
        """The steps that the run has not acknowledged yet."""
        return self._buffer.steps

    def reset(self, observation: Any) -> Any:
        """Begins an episode, and returns its first action. An episode that was under way counts as truncated."""
        self._require_usable()
        self._action = None
        self._require_room()
        obs = self._read_observation(observation, is_final=False)
        self._record({"obs": _packed(obs)}, is_step=False)
        return self._act(obs, is_first=True)

    def step(
        self,
        observation: Any,
        reward: float,
        terminated: bool,
        truncated: bool,
        executed: Any = None,
        *,
        is_success: bool | None = None,
    ) -> Any:
        """Records what the previous action led to, and returns the next action, or None if the episode has ended.

        `executed` is the action that was really taken, if somebody took over. It never waits for the network.
        It raises ValueError for an invalid value, and BufferFull. After either, call `reset`.
        """
        self._require_usable()
        action, self._action = self._action, None
        if action is None:
            raise UserError("call reset() before the first step, after an episode's end, and after an error.")
        try:
            if problems := read_flags("terminated", terminated)[1] or read_flags("truncated", truncated)[1]:
                raise InvalidStep(problems[0])
            record = {"reward": validate_reward(reward), "terminated": bool(terminated), "truncated": bool(truncated)}
        except InvalidStep as problem:
            raise ValueError(str(problem)) from None
        has_ended = bool(terminated or truncated)
        obs = self._read_observation(observation, has_ended)
        if executed is not None:
            action = array_bytes(validate_action(self._spec.action, executed, "executed"))
        extras = {"intervened": executed is not None, "is_success": None if is_success is None else bool(is_success)}
        self._record({**record, **extras, "obs": _packed(obs), "action": action, "updates": self.updates}, is_step=True)
        self._require_room()
        return None if has_ended else self._act(obs, is_first=False)

    def close(self) -> None:
        """Delivers what it still holds. Raises RunFailed if that makes no progress, and can then be called again."""
        atexit.unregister(self.close)
        self._is_closed = True
        self._buffer.close()
        began_at = reminded_at = time.monotonic()
        while not self._link.wait(_POLL_SECONDS):
            if not self.held_steps and not self.connected:
                self._link.abandon()
            elif time.monotonic() - max(began_at, self._link.contact_at) > self._timeout_seconds:
                raise RunFailed(
                    f"{self.held_steps:,} steps are not delivered to {self._address}, as {self._delay}.\n"
                    "Resume the run, with more --steps if it has finished, and call close() again."
                )
            elif time.monotonic() - reminded_at > _REMIND_SECONDS:
                reminded_at = time.monotonic()
                logger.warning("waiting to deliver %d steps to %s: %s", self.held_steps, self._address, self._delay)
        if self._link.error and self.held_steps:
            raise RunFailed(f"{self.held_steps:,} steps are not delivered: {self._link.error}")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def _delay(self) -> str:
        return (
            "the run has not acknowledged them" if self.connected else f"the run is out of reach ({self._link.problem})"
        )

    def _start(self, trust_code: bool) -> None:
        link, reminded_at = self._link, time.monotonic()
        while not (link.welcome and link.weights):
            if link.wait(_POLL_SECONDS) and not link.weights:
                raise link.error or RunFailed(f"the run at {self._address} has ended.")
            if not link.is_connected and time.monotonic() - link.contact_at > self._timeout_seconds:
                raise RunFailed(
                    f"no run has answered at {self._address} for {self._timeout_seconds:g} s: {link.problem}"
                )
            if time.monotonic() - reminded_at > _REMIND_SECONDS:
                reminded_at = time.monotonic()
                cause = "it is starting or pretraining" if link.is_connected else link.problem
                logger.warning("waiting for the run at %s: %s", self._address, cause)
        info, self._spec = PolicyInfo.model_validate(link.welcome["policy"]), Spec.model_validate(link.welcome["spec"])
        if not trust_code:
            refuse_untrusted(Path(str(self._address)), info.code)
        if sum(leaf.nbytes for leaf in self._spec.observation.values()) > 0.9 * MAX_MESSAGE_BYTES:
            raise UserError(f"an observation does not fit in a message of {MAX_MESSAGE_BYTES:,} bytes.")
        self.action_repeat = info.action_repeat
        """How many times to apply each action, as the run's own actors do."""
        self._random_steps, self._weights = link.welcome["random_steps"], link.weights
        self.updates = self._weights[0]
        """The updates of the weights that chose the latest action."""
        self._agent, self._precision_check = build_agent(info, self._weights[1]), PrecisionCheck(self._spec)
        examples = {
            name: np.full_like(leaf.zeros(1), name == MASK_COLUMN) for name, leaf in self._spec.observation.items()
        }
        with torch_threads(1):
            for _ in range(_WARM_UP_CALLS):
                self._agent.act(examples, np.ones(1, bool), Explore(self._rng, 0, 0))

    def _require_usable(self) -> None:
        if self._is_closed:
            raise UserError("this client is closed.")
        if self._link.error:
            raise self._link.error

    def _require_room(self) -> None:
        held = self._buffer.bytes
        if held >= self._max_bytes and not self.finished:
            raise BufferFull(
                f"the client holds {self.held_steps:,} steps, which fill its buffer of {self._max_bytes:,} bytes, as "
                f"{self._delay}.\nNone is lost. Pause, and call reset() once held_steps has fallen."
            )
        if 2 * held >= self._max_bytes and not self._has_warned:
            logger.warning("the client's buffer is half full, with %d steps, as %s", self.held_steps, self._delay)
        self._has_warned = 2 * held >= self._max_bytes or (self._has_warned and 4 * held >= self._max_bytes)

    def _read_observation(self, observation: Any, is_final: bool) -> Columns:
        spec = self._spec
        try:
            obs = validate_obs(spec, observation := with_final_mask(spec, observation) if is_final else observation)
        except InvalidStep as problem:
            raise ValueError(str(problem)) from None
        self._precision_check.add(observation)
        return checked_observations(spec, {name: value[None] for name, value in obs.items()}, is_final)

    def _record(self, record: dict[str, Any], is_step: bool) -> None:
        self.steps += self._buffer.append(msgpack.packb(record), is_step) and is_step

    def _act(self, obs: Columns, is_first: bool) -> Any:
        first, env_steps = np.array([is_first]), max(self.steps, self._link.env_steps + self.held_steps)
        with torch_threads(1):
            if (weights := self._link.weights) and weights is not self._weights:
                self._weights, self.updates = weights, weights[0]
                self._agent.load(weights[1])
            explore, is_warmup = Explore(self._rng, env_steps, 0), env_steps < self._random_steps
            actions = training_actions(self._agent, self._spec.action, obs, first, explore, is_warmup)
        if problem := self._spec.action.problem(actions):
            raise ValueError(f"the policy's action for this observation {problem}")
        self._action = array_bytes(actions)
        return actions[0] if self._spec.action_space.startswith("Discrete(") else actions[0, ...]


def _read_arguments(address: str, token: str) -> tuple[Address, Token]:
    try:
        parsed_address = Address.parse(address)
    except ValueError as error:
        raise UserError(f"the address {error}.") from None
    try:
        parsed_token = Token.parse(str(token))
    except ValueError as error:
        raise UserError(f"the token cannot be used: {error}.") from None
    if not (parsed_token.fingerprint or parsed_address.is_loopback):
        raise UserError(
            f"this token is of a run that listens on loopback, so the link to {address} would not be encrypted.\n"
            "Give the run a --listen address beyond loopback, and copy its token again."
        )
    return parsed_address, parsed_token


def _packed(obs: Columns) -> dict[str, bytes]:
    return {name: array_bytes(value) for name, value in obs.items()}
