"""A client's connection to the gateway. It has a thread of its own, and reconnects until the buffer is delivered."""

import asyncio
import contextlib
import logging
import os
import threading
import time
from typing import Any

import aiohttp
import msgpack

from volery.client.buffer import RecordBuffer
from volery.common.address import Address
from volery.common.errors import RunFailed, UserError, summarize_error
from volery.common.spec import Columns
from volery.gateway import protocol
from volery.gateway.protocol import Token

_SEND_EVERY_SECONDS, _RETRY_SECONDS, _CONNECT_SECONDS = 0.2, 0.5, 5.0

logger = logging.getLogger("volery.client")


class Link:
    """Its attributes are written only by its own thread, and each is replaced as a whole."""

    def __init__(self, address: Address, token: Token, spaces: dict[str, Any], buffer: RecordBuffer) -> None:
        self.welcome: dict[str, Any] | None = None
        self.weights: tuple[int, Columns] | None = None
        """The latest that have arrived, with their updates."""
        self.env_steps = 0
        """The run's steps, as last heard."""
        self.is_connected = self.has_ended = False
        self.error: Exception | None = None
        """Why it has given up."""
        self.problem = "it has not answered yet"
        """Why it is not connected."""
        self.contact_at = time.monotonic()
        """When it was last welcomed or acknowledged."""
        self._address, self._token, self._buffer = address, token, buffer
        self._hello = {"protocol": protocol.VERSION, **spaces}
        self._loop = asyncio.new_event_loop()
        self._task = self._loop.create_task(self._keep_connected())
        self._thread = threading.Thread(target=self._run, name="volery client", daemon=True)
        self._thread.start()

    def wait(self, seconds: float) -> bool:
        """Returns whether its thread has ended: the buffer is closed and delivered, or there is an `error`."""
        self._thread.join(seconds)
        return not self._thread.is_alive()

    def abandon(self) -> None:
        with contextlib.suppress(RuntimeError):  # its loop has closed
            self._loop.call_soon_threadsafe(self._task.cancel)
        self._thread.join()

    def _run(self) -> None:
        try:
            self._loop.run_until_complete(self._task)
        except asyncio.CancelledError:
            pass
        except (UserError, RunFailed) as error:
            self.error = error
        except Exception as error:  # noqa: BLE001 (the user's thread raises it)
            self.error = RunFailed(f"the link to {self._address} has failed: {summarize_error(error)}")
        finally:
            self.is_connected = False
            self._loop.close()

    async def _keep_connected(self) -> None:
        async with aiohttp.ClientSession() as session:
            while True:
                try:
                    async with await self._open(session) as websocket:
                        await self._exchange(websocket)
                    self.problem = "it closed the connection"
                except (aiohttp.ClientError, OSError) as error:
                    self.problem = _describe(error)
                if self._buffer.is_closed and not self._buffer:
                    return
                if self.is_connected:
                    self.is_connected = False
                    logger.warning(
                        "lost the link to %s (%s). Steps are held until it is back.", self._address, self.problem
                    )
                await asyncio.sleep(_RETRY_SECONDS)

    async def _open(self, session: aiohttp.ClientSession) -> aiohttp.ClientWebSocketResponse:
        """The certificate is checked before the secret is sent."""
        fingerprint = self._token.fingerprint
        try:
            async with asyncio.timeout(_CONNECT_SECONDS):
                return await session.ws_connect(
                    f"{'wss' if fingerprint else 'ws'}://{self._address}/",
                    headers={"Authorization": self._token.authorization},
                    ssl=aiohttp.Fingerprint(bytes.fromhex(fingerprint)) if fingerprint else True,
                    heartbeat=protocol.HEARTBEAT_SECONDS,
                    max_msg_size=0,
                )
        except (aiohttp.ServerFingerprintMismatch, aiohttp.ClientSSLError, aiohttp.WSServerHandshakeError) as error:
            # After a welcome it is another run that has the port for now, and the held steps wait for their own.
            if self.welcome is None and getattr(error, "status", 401) == 401:
                raise UserError(f"this is not the token of the run at {self._address}.") from None
            raise

    async def _exchange(self, websocket: aiohttp.ClientWebSocketResponse) -> None:
        await websocket.send_bytes(protocol.encode("hello", **self._hello))
        acknowledged = asyncio.Event()
        sending: asyncio.Task[None] | None = None
        try:
            async for frame in websocket:
                if frame.type is aiohttp.WSMsgType.BINARY:
                    self._take(message := msgpack.unpackb(frame.data))
                    if message["type"] == "welcome":
                        sending = asyncio.create_task(self._send(websocket, acknowledged))
                    elif message["type"] == "ack":
                        acknowledged.set()
        finally:
            if sending:
                sending.cancel()

    def _take(self, message: dict[str, Any]) -> None:
        match message["type"]:
            case "welcome":
                if self.welcome:
                    logger.warning("the link to %s is back, with %d steps held", self._address, self._buffer.steps)
                self._hello["client"], self.welcome, self.is_connected = message["client"], message, True
            case "ack":
                self._buffer.acknowledge(message["index"])
            case "weights":
                self.weights = message["updates"], protocol.unpack_tensors(message["tensors"])
            case "finished":
                self._buffer.close()
                self.has_ended = True
            case "error":
                raise UserError(f"the run at {self._address} refused this client: {message['message']}")
        if "env_steps" in message:
            self.env_steps, self.contact_at = max(self.env_steps, message["env_steps"]), time.monotonic()

    async def _send(self, websocket: aiohttp.ClientWebSocketResponse, acknowledged: asyncio.Event) -> None:
        """One message is on its way at a time. If sending fails, so does receiving, which reconnects."""
        with contextlib.suppress(aiohttp.ClientError, OSError):
            while not (self._buffer.is_closed and not self._buffer):
                has_more = False
                if self._buffer:
                    message, has_more = self._buffer.message()
                    acknowledged.clear()
                    await websocket.send_bytes(message)
                    await acknowledged.wait()
                if not (has_more or self._buffer.is_closed):
                    await asyncio.sleep(_SEND_EVERY_SECONDS)
            await websocket.send_bytes(protocol.encode("bye"))
            await asyncio.sleep(_CONNECT_SECONDS)  # the gateway closes the connection
            await websocket.close()


def _describe(error: Exception) -> str:
    if isinstance(error, aiohttp.WSServerHandshakeError | aiohttp.ServerFingerprintMismatch):
        return "it is full" if getattr(error, "status", None) == 503 else "something else listens there"
    if isinstance(error, aiohttp.ClientConnectorError) and error.errno and error.errno > 0:
        return os.strerror(error.errno).lower()
    return str(error) or "no answer"
