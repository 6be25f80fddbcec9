"""The gateway's transport: a WebSocket server in a thread of its own. It checks the token, and reads no message."""

import asyncio
import contextlib
import hmac
import logging
import socket
import threading
from collections import deque
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import Future, InvalidStateError
from typing import Any

from aiohttp import WSMsgType, web

from volery.common.address import Address
from volery.gateway import protocol
from volery.gateway.credentials import Credentials
from volery.gateway.listening import listening_socket

MAX_CONNECTIONS = 512
_CLOSING_SECONDS = 1.0

_http_logger = logging.getLogger(f"{__name__}.http")
_http_logger.disabled = True  # or anybody who can reach the port could fill the run's log


class Connection:
    """One client's WebSocket. Any thread may call `send` and `close`."""

    def __init__(self, peer: str, websocket: web.WebSocketResponse) -> None:
        self.peer = peer
        self._websocket, self._loop = websocket, asyncio.get_running_loop()
        self._outbox: dict[str, bytes | None] = {}
        self._has_mail = asyncio.Event()

    def send(self, kind: str, data: bytes) -> None:
        """Replaces an unsent message of the same kind, so that a client which reads slowly costs no memory."""
        self._loop.call_soon_threadsafe(self._put, kind, data)

    def close(self, error: str | None = None) -> None:
        """Closes it once all that was sent before has gone."""
        if error:
            self.send("error", protocol.encode("error", message=error))
        self._loop.call_soon_threadsafe(self._put, "close", None)

    def _put(self, kind: str, data: bytes | None) -> None:
        self._outbox[kind] = data
        self._has_mail.set()

    async def write(self) -> None:
        with contextlib.suppress(ConnectionError):
            while not self._websocket.closed:
                await self._has_mail.wait()
                if (data := self._outbox.pop(next(iter(self._outbox)))) is None:
                    await self._websocket.close()
                    return
                if not self._outbox:
                    self._has_mail.clear()
                await self._websocket.send_bytes(data)


class Server:
    """Accepts the connections that have the token, and hands their messages to one other thread."""

    def __init__(self, address: Address, credentials: Credentials) -> None:
        """Raises OSError if it cannot listen."""
        self.refusals = 0
        self.last_refusal: str | None = None
        self._authorization = credentials.token.authorization.encode()
        self._inbox: deque[tuple[Connection, bytes | None, Callable[[], None]]] = deque()
        self._wakeup: Future[None] = Future()
        self._connections: set[Connection] = set()
        self._counting = threading.Lock()
        listener = listening_socket(address)
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="gateway", daemon=True)
        self._thread.start()
        self._run(self._start(listener, credentials))

    def receive(self) -> Iterator[tuple[Connection, bytes | None]]:
        """Yields what has arrived, without blocking: at most one message for each connection, and None at its end."""
        if self._wakeup.done():
            self._wakeup = Future()
        for _ in range(len(self._inbox)):
            connection, data, on_taken = self._inbox.popleft()
            self._loop.call_soon_threadsafe(on_taken)
            yield connection, data

    @property
    def wakeup(self) -> Future[None]:
        """Done once something has happened since `receive` was last called."""
        return self._wakeup

    def wake(self, _: object = None) -> None:
        with contextlib.suppress(InvalidStateError):
            self._wakeup.set_result(None)

    def refuse(self, connection: Connection, reason: str) -> None:
        self._count_refusal(connection.peer, reason)
        connection.close(reason)

    def close(self) -> None:
        self._run(self._stop())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def _count_refusal(self, peer: str, reason: str) -> None:
        with self._counting:
            self.refusals, self.last_refusal = self.refusals + 1, f"{peer}: {reason}"

    def _run(self, coroutine: Coroutine[Any, Any, None]) -> None:
        asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    async def _start(self, listener: socket.socket, credentials: Credentials) -> None:
        server = web.Server(
            self._serve, logger=_http_logger, access_log=None, keepalive_timeout=protocol.HEARTBEAT_SECONDS
        )
        self._runner = web.ServerRunner(server, shutdown_timeout=_CLOSING_SECONDS)
        await self._runner.setup()
        await web.SockSite(
            self._runner, listener, ssl_context=credentials.ssl_context(), backlog=MAX_CONNECTIONS
        ).start()

    async def _stop(self) -> None:
        for connection in self._connections:
            connection.close()
        for _, _, on_taken in self._inbox:
            on_taken()
        await self._runner.cleanup()
        for task in (left := asyncio.all_tasks() - {asyncio.current_task()}):  # of clients that left unanswered
            task.cancel()
        await asyncio.gather(*left, return_exceptions=True)

    async def _serve(self, request: web.BaseRequest) -> web.StreamResponse:
        peer = request.remote or "unknown"
        given = request.headers.get("Authorization", "").encode(errors="replace")
        if not hmac.compare_digest(given, self._authorization):
            self._count_refusal(peer, "its token is missing or wrong")
            return web.Response(status=401, text="The token is missing or wrong.")
        if len(self._connections) >= MAX_CONNECTIONS:
            self._count_refusal(peer, f"{MAX_CONNECTIONS} clients are connected already")
            return web.Response(status=503, text="Too many clients are connected.")
        websocket = web.WebSocketResponse(
            timeout=_CLOSING_SECONDS,
            heartbeat=protocol.HEARTBEAT_SECONDS,
            compress=False,
            max_msg_size=protocol.MAX_MESSAGE_BYTES + 1,
        )
        await websocket.prepare(request)
        self._connections.add(connection := Connection(peer, websocket))
        writer = asyncio.create_task(connection.write())
        try:
            await self._read(connection, websocket)
        finally:
            writer.cancel()
            self._connections.remove(connection)
            self._inbox.append((connection, None, lambda: None))
            self.wake()
        return websocket

    async def _read(self, connection: Connection, websocket: web.WebSocketResponse) -> None:
        async for message in websocket:
            if message.type is WSMsgType.BINARY:
                self._inbox.append((connection, message.data, (taken := asyncio.Event()).set))
                self.wake()
                await taken.wait()
            elif message.type is WSMsgType.TEXT:
                self.refuse(connection, "messages must be binary frames")
            elif hasattr(message.data, "code"):  # aiohttp has closed it, as for a message that is too large
                self._count_refusal(connection.peer, str(message.data)[:200])
