"""Outside clients that step the counting environment."""

import contextlib
import threading

import msgpack
import numpy as np
from processes import TINY, free_port, wait_until
from toy_envs import HIGH, Counting
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

import volery
from volery.actors.space_descriptions import describe_spaces

SPACES = Counting.observation_space, Counting.action_space
HELLO = {"type": "hello", "protocol": 1, "weights": False, **describe_spaces(*SPACES)}


def start_listening(start, folder, *settings):
    """Gives the run, its address and its token."""
    address = f"127.0.0.1:{free_port()}"
    run = start(folder, "train", "sac", "--listen", address, "--run-dir", folder, *TINY, *settings)
    wait_until(lambda: (folder / "token").exists() or run.process.poll() is not None, "there is a token")
    assert run.process.poll() is None, run.output
    return run, address, (folder / "token").read_text()


def is_intervention(total):
    return total % 10 == 3


class Robot(threading.Thread):
    """A client in a thread of its own. In every tenth step somebody takes over, with the highest action."""

    def __init__(self, address, token, stream, period=0.005):
        super().__init__(daemon=True)
        self.address, self.token, self.stream, self.period = address, token, stream, period
        self.agent = self.error = None
        self.leave = threading.Event()
        self.start()

    def run(self):
        try:
            with volery.connect(self.address, self.token, *SPACES) as self.agent:
                env = Counting()
                action = self.agent.reset(env.reset(seed=self.stream - 1)[0])
                while not (self.agent.finished or self.leave.wait(self.period)):
                    executed = HIGH if is_intervention(env.total) else None
                    obs, reward, terminated, truncated, _ = env.step(action if executed is None else executed.copy())
                    action = self.agent.step(obs, reward, terminated, truncated, executed)
                    action = self.agent.reset(env.reset()[0]) if action is None else action
        except Exception as error:  # noqa: BLE001 (`finish` raises it)
            self.error = error

    @property
    def steps(self):
        if self.error:
            raise self.error
        return self.agent.steps if self.agent else 0

    def wait_for_delivery(self, steps=30):
        """Until all steps so far, and some more, are acknowledged."""
        wanted = self.steps + steps
        wait_until(lambda: self.steps >= wanted and self.steps - self.agent.held_steps >= wanted, "steps are delivered")

    def finish(self):
        self.leave.set()
        wait_until(lambda: not self.is_alive(), "the client has closed")
        return self.steps


def open_raw(address, token):
    return connect(f"ws://{address}/", additional_headers={"Authorization": f"Bearer {token.strip()}"}, proxy=None)


def answer_to(address, token, *messages):
    """The gateway's error, or else the code with which it closes the connection."""
    with open_raw(address, token) as websocket:
        with contextlib.suppress(ConnectionClosed):
            for message in messages:
                websocket.send(msgpack.packb(message) if isinstance(message, dict) else message)
        with contextlib.suppress(ConnectionClosed):
            while (reply := msgpack.unpackb(websocket.recv(60)))["type"] != "error":
                pass
            return reply["message"]
    return websocket.close_code


def record(value=0.0, **fields):
    return {"obs": {"obs": np.full(6, value, "<f4").tobytes()}, **fields}


def step(value=0.0, **fields):
    return record(value, **{"action": HIGH.tobytes(), "reward": 1.0} | fields)


def steps(*records, index=0, episode=0):
    return {"type": "steps", "index": index, "episode": episode, "records": list(records)}
