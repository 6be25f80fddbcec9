"""The gateway role: it stores the steps of outside clients, and sends them weights or actions.

It keeps nothing that a restart could lose. A client holds each record until it is acknowledged, and shards drop
repeats.
"""

from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import numpy as np

from volery.actors.config import PixelsConfig
from volery.actors.space_descriptions import Spaces, parse_spaces
from volery.actors.spaces import spec_from_spaces
from volery.actors.writer import ChunkRefused
from volery.common.agent import Agent, Explore, Weights, training_actions
from volery.common.errors import UserError
from volery.common.messages import CONTROL_KEY, ClientStatus, ControlState, GatewayReport, StepQuota, Version, quota_key
from volery.common.metrics import EpisodeStats
from volery.common.replay import INTERVENED, ConnectToShard
from volery.common.roles import RoleFinished, Waiting
from volery.common.spec import Columns, Spec
from volery.common.store import StoreClient
from volery.gateway import protocol
from volery.gateway.delivery import ClientDelivery
from volery.gateway.protocol import Act, Bye, ClientMessage, Hello, Refused, Steps
from volery.gateway.records import Received, RecordReader, read_observations
from volery.gateway.server import Connection, Server

_REPORTED_EPISODES = 100


@dataclass(frozen=True)
class RunTerms:
    """What a client must fit, and what it is told about the run."""

    spec: Spec
    pixels: PixelsConfig
    policy: dict[str, Any]
    random_steps: int
    shards: int


@dataclass(eq=False)
class _Session:
    """A client, from its hello until its connection has closed and all that it sent is stored."""

    id: int
    connection: Connection
    reader: RecordReader
    delivery: ClientDelivery
    wants_weights: bool
    is_open: bool = True
    steps: int = 0
    version: Version | None = None
    knows_of_end: bool = False
    agent: Agent | None = None
    request: tuple[Columns, bool] | None = None
    """The observation that it wants an action for, and whether that is an episode's first."""
    watched: Future[Any] | None = None


def read_hello(message: ClientMessage) -> tuple[Hello, Spaces]:
    if not isinstance(message, Hello):
        raise Refused("the first message must be a hello")
    if message.client is not None and not protocol.is_issued(message.client):
        raise Refused(f"no welcome gave the id {message.client}. Leave out client, except when reconnecting")
    try:
        return message, parse_spaces(message.observation_space, message.action_space)
    except ValueError as error:
        raise Refused(str(error)) from None


class Gateway:
    """The role through which outside clients take part in a run."""

    def __init__(
        self,
        incarnation: int,
        server: Server,
        terms: RunTerms,
        agent: Agent,
        connect: ConnectToShard,
        store: StoreClient,
        rng: np.random.Generator,
    ) -> None:
        self._incarnation, self._server, self._terms = incarnation, server, terms
        self._agent, self._connect, self._store, self._rng = agent, connect, store, rng
        self._sessions: dict[Connection, _Session] = {}
        self._refused: set[Connection] = set()  # until they have closed
        self._version: Version | None = None
        self._weights_message = b""
        self._steps = self._interventions = self._episodes = 0
        self._recent: deque[EpisodeStats] = deque(maxlen=_REPORTED_EPISODES)

    def step(self) -> Waiting | None:
        control = self._store.watch(CONTROL_KEY, ControlState)
        quota = self._store.watch(quota_key(self._incarnation), StepQuota)
        if control is None or quota is None:
            return Waiting("supervisor")
        # Unless the run has ended, clients keep what is not acknowledged for its resume.
        if quota.stop_now or (quota.stop_requested and not (control.has_ended and self._sessions)):
            raise RoleFinished
        self._follow_weights(control)
        has_worked = False
        for connection, data in self._server.receive():
            has_worked = True
            self._receive(connection, data, control)
        for session in list(self._sessions.values()):
            self._deliver(session, control)
            if session.is_open:
                self._answer(session, control)
            elif session.delivery.is_idle:
                self._sessions.pop(session.connection, None)
        is_delivering = any(session.delivery.waiting for session in self._sessions.values())
        return None if has_worked else Waiting("replay" if is_delivering else "clients", self._server.wakeup)

    def report(self) -> GatewayReport:
        connected = (each for each in self._sessions.values() if each.is_open)
        return GatewayReport(
            progress=self._steps,
            acknowledged=self._steps,
            acting_updates=None,
            steps=self._steps,
            interventions=self._interventions,
            episodes=self._episodes,
            recent_episodes=tuple(self._recent),
            bad_steps=0,
            last_bad_step=None,
            clients=tuple(
                ClientStatus(id=each.id, address=each.connection.peer, steps=each.steps) for each in connected
            ),
            refusals=self._server.refusals,
            last_refusal=self._server.last_refusal,
        )

    def close(self) -> None:
        self._server.close()

    def _follow_weights(self, control: ControlState) -> None:
        wanted = control.weights
        is_new = wanted and wanted in control.required_weights and (self._version is None or wanted > self._version)
        if wanted and is_new and (weights := Weights.fetch(self._store, wanted)):
            self._agent.load(weights.tensors)
            self._version, tensors = weights.version, protocol.pack_tensors(weights.tensors)
            self._weights_message = protocol.encode("weights", updates=weights.updates, tensors=tensors)

    def _receive(self, connection: Connection, data: bytes | None, control: ControlState) -> None:
        session = self._sessions.get(connection)
        if data is None:
            self._refused.discard(connection)
            if session:
                session.is_open = False
        elif connection not in self._refused:
            try:
                if session:
                    self._take(session, protocol.parse(data), len(data))
                else:
                    self._welcome(connection, *read_hello(protocol.parse(data)), control)
            except Refused as refusal:
                self._close(connection, str(refusal))

    def _close(self, connection: Connection, error: str | None = None) -> None:
        if (session := self._sessions.get(connection)) and not session.is_open:
            return
        if session:
            session.is_open = False
        self._refused.add(connection)
        if error:
            self._server.refuse(connection, error)
        else:
            connection.close()

    def _welcome(self, connection: Connection, hello: Hello, spaces: Spaces, control: ControlState) -> None:
        terms = self._terms
        try:
            spec = spec_from_spaces(*spaces, terms.pixels).stored_like(terms.spec)
        except UserError as error:
            raise Refused(f"the client's spaces do not fit this run: {error!s:.500}") from None
        if not spec.matches(terms.spec):
            raise Refused(f"the client has {spec.summary!r:.500}, but this run has {terms.spec.summary!r:.500}")
        client = protocol.new_client_id() if hello.client is None else hello.client
        for other in list(self._sessions.values()):
            if other.id == client:  # its link was cut, and it will send again what is not stored yet
                self._close(other.connection)
                del self._sessions[other.connection]
        delivery = ClientDelivery(client, terms.shards, self._connect)
        reader = RecordReader(terms.spec, is_new_client=hello.client is None)
        self._sessions[connection] = _Session(client, connection, reader, delivery, hello.weights)
        fields = {
            "spec": terms.spec.model_dump(mode="json"),
            "policy": terms.policy,
            "random_steps": terms.random_steps,
        }
        connection.send("welcome", protocol.encode("welcome", client=client, env_steps=control.env_steps, **fields))

    def _take(self, session: _Session, message: ClientMessage, size: int) -> None:
        match message:
            case Steps():
                if session.delivery.queued_bytes + size > protocol.MAX_UNACKNOWLEDGED_BYTES:
                    raise Refused(f"more than {protocol.MAX_UNACKNOWLEDGED_BYTES:,} bytes were sent without an ack")
                session.delivery.put(session.reader.read(message), max(size, protocol.MIN_COUNTED_BYTES))
            case Act():
                if session.request:
                    raise Refused("an act was sent before the previous one was answered")
                session.request = read_observations(self._terms.spec, [message.obs]), message.reset
            case Bye():
                if not session.reader.is_at_start:
                    session.delivery.retire()
                self._close(session.connection)
            case _:
                raise Refused("only the first message may be a hello")

    def _deliver(self, session: _Session, control: ControlState) -> None:
        try:
            stored = session.delivery.pump(control.shards)
        except ChunkRefused as refusal:
            self._close(session.connection, str(refusal))
            del self._sessions[session.connection]
            return
        for received in stored:
            self._count(session, received)
        if stored:
            index = int(stored[-1].rows["index"][-1]) + 1
            session.connection.send("ack", protocol.encode("ack", index=index, env_steps=control.env_steps))
        if (waiting := session.delivery.waiting) and waiting.until and waiting.until is not session.watched:
            session.watched = waiting.until
            waiting.until.add_done_callback(self._server.wake)

    def _count(self, session: _Session, received: Received) -> None:
        steps = int(np.count_nonzero(received.rows["counted"]))
        session.steps, self._steps = session.steps + steps, self._steps + steps
        self._interventions += int(np.count_nonzero(received.rows[INTERVENED]))
        self._episodes += len(received.ended)
        self._recent += received.ended

    def _answer(self, session: _Session, control: ControlState) -> None:
        if session.wants_weights and session.version != self._version:
            session.version = self._version
            session.connection.send("weights", self._weights_message)
        if session.request and self._version:
            (obs, is_first), session.request = session.request, None
            session.agent = session.agent or self._agent.with_own_state()
            explore, is_warmup = Explore(self._rng, control.env_steps, 0), control.env_steps < self._terms.random_steps
            action = training_actions(
                session.agent, self._terms.spec.action, obs, np.array([is_first]), explore, is_warmup
            )
            if problem := self._terms.spec.action.problem(action):
                self._close(session.connection, f"the policy's action for this observation {problem}")
                return
            message = protocol.encode("action", action=protocol.array_bytes(action), updates=self._version[1])
            session.connection.send("action", message)
        if control.has_ended and not session.knows_of_end:
            session.knows_of_end = True
            session.connection.send("finished", protocol.encode("finished"))
