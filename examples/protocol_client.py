"""A client that speaks the protocol itself, without Volery or torch: a model for one in C# or C++.

pip install gymnasium msgpack websockets
volery train sac --listen 127.0.0.1:7400 --steps 10000 --run-dir runs/robot
python protocol_client.py 127.0.0.1:7400 runs/robot/token

It asks the gateway for each action, so it waits while the link is down. See docs/protocol.md.
"""

import contextlib
import hashlib
import socket
import ssl
import sys
import time
from pathlib import Path

import gymnasium as gym
import msgpack
import numpy as np
from websockets.exceptions import ConnectionClosed, InvalidMessage
from websockets.sync.client import ClientConnection, connect

SPACES = {
    "observation_space": {"type": "Box", "shape": [3], "dtype": "float32"},
    "action_space": {"type": "Box", "shape": [1], "dtype": "float32", "low": -2.0, "high": 2.0},
}
RECORDS_PER_MESSAGE = 10


def open_websocket(address: str, token: str) -> contextlib.AbstractContextManager[ClientConnection]:
    host, _, port = address.rpartition(":")
    secret, _, fingerprint = token.strip().partition(".")
    link = socket.create_connection((host, int(port)), timeout=5)
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    if fingerprint:  # TLS. The certificate is self-signed, so check its fingerprint, and before sending the secret.
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        link = context.wrap_socket(link)
        if hashlib.sha256(link.getpeercert(binary_form=True)).hexdigest() != fingerprint:
            raise SystemExit("this is not the run that the token is for")
    return connect(
        f"ws://{address}/", sock=link, additional_headers={"Authorization": f"Bearer {secret}"}, max_size=None
    )


class Client:
    def __init__(self, address: str, token: str) -> None:
        self.address, self.token = address, token
        self.websocket: ClientConnection | None = None
        self.opened = contextlib.ExitStack()
        self.id: int | None = None
        self.finished = False
        self.held: list[tuple[int, dict]] = []  # the records that have no ack yet, each with its episode
        self.first_index, self.sent, self.episode = 0, 0, -1

    def record(self, **record: object) -> None:
        self.episode += "action" not in record
        self.held.append((self.episode, record))

    def act(self, obs: dict, reset: bool) -> bytes:
        return self.exchange({"type": "act", "obs": obs, "reset": reset})["action"]

    def close(self) -> None:
        while self.held:
            self.exchange(None)
        self.websocket.send(msgpack.packb({"type": "bye"}))
        self.opened.close()

    def exchange(self, request: dict | None) -> dict:
        """Sends held records. Then it waits for the request's action or, without a request, for an ack."""
        while True:
            with contextlib.suppress(OSError, ConnectionClosed, InvalidMessage):
                if self.websocket is None:
                    self.websocket, self.sent = self.opened.enter_context(open_websocket(self.address, self.token)), 0
                    self.send({"type": "hello", "protocol": 1, "client": self.id, "weights": False, **SPACES})
                    self.id = self.receive("welcome")["client"]
                if len(unsent := self.held[self.sent : self.sent + 1000]) >= (RECORDS_PER_MESSAGE if request else 1):
                    position = {"index": self.first_index + self.sent, "episode": unsent[0][0]}
                    self.send({"type": "steps", **position, "records": [record for _, record in unsent]})
                    self.sent += len(unsent)
                if request:
                    self.send(request)
                return self.receive("action" if request else "ack")
            self.opened.close()
            self.websocket = None  # connect again, and send again all that has no ack
            time.sleep(0.5)

    def send(self, message: dict) -> None:
        self.websocket.send(msgpack.packb(message))

    def receive(self, wanted: str) -> dict:
        while True:
            message = msgpack.unpackb(self.websocket.recv())
            if message["type"] == "error":
                raise SystemExit(message["message"])
            if message["type"] == "ack":
                stored = message["index"] - self.first_index
                self.held, self.first_index, self.sent = self.held[stored:], message["index"], self.sent - stored
            self.finished |= message["type"] == "finished"
            if message["type"] == wanted:
                return message


def main(address: str, token: str) -> None:
    client, robot, steps, has_ended = Client(address, token), gym.make("Pendulum-v1"), 0, True
    while not client.finished:
        if has_ended:
            obs = {"obs": robot.reset()[0].astype("<f4").tobytes()}
            client.record(obs=obs)
        action = client.act(obs, reset=has_ended)
        observation, reward, terminated, truncated, _ = robot.step(np.frombuffer(action, "<f4"))
        obs, steps, has_ended = {"obs": observation.astype("<f4").tobytes()}, steps + 1, terminated or truncated
        client.record(obs=obs, action=action, reward=float(reward), terminated=terminated, truncated=truncated)
    client.close()
    print(f"delivered {steps} steps")


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]).read_text())
