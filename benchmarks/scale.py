"""Simulated: 256 actors and 16 shards on a virtual clock, and the load that their traffic would put on real servers.

python benchmarks/scale.py

The supervisor, actors, learner and shards are the real ones, in the loop that Ray's workers run. Only time is made up:
an env step, an update and a call each take what is set below. The cost of a call and of a byte is then measured on a
real Ray and a real Redis (`redis-server` must be installed), and each load is given in cores. One is the limit.
"""

import contextlib
import heapq
import itertools
import socket
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest import mock

import gymnasium as gym
import numpy as np
import psutil

from volery.common.store import MemoryStore, StoreUnavailable
from volery.config.resolve import resolve
from volery.runs.folder import RunFolder
from volery.runs.manifest import Manifest, ManifestFile
from volery.runtime import wiring
from volery.runtime.base import Backoff, ShardJob
from volery.runtime.inline import InlineRuntime
from volery.runtime.ray.launcher import ray_session
from volery.runtime.redis_store import RedisStore
from volery.supervisor.supervisor import Supervisor

STEP_SECONDS, UPDATE_SECONDS, CALL_SECONDS = 0.02, 1 / 1_600, 0.001
RATIO, WARMUP = 0.1, 5_000


class World:
    """Runs generators that yield their pauses. Each sees a time of its own, which its work moves on."""

    now = 0.0

    def __init__(self) -> None:
        self.current = ""
        self.cpu_seconds: Counter[str] = Counter()
        self.traffic: Counter[tuple[str, str, str]] = Counter()  # by caller, server, and calls or bytes
        self._queue: list[tuple[float, int, str, Iterator[Any]]] = []
        self._order = itertools.count()

    @staticmethod
    def clock() -> float:
        return World.now

    def add(self, role: str, pauses: Iterator[Any]) -> None:
        heapq.heappush(self._queue, (World.now, next(self._order), role, pauses))

    def run(self, seconds: float) -> None:
        end = self._queue[0][0] + seconds
        while self._queue[0][0] < end:
            World.now, _, self.current, pauses = heapq.heappop(self._queue)
            role, started = self.current, time.process_time()
            pause = next(pauses)
            spent = time.process_time() - started
            self.cpu_seconds[role] += spent
            World.now += pause + spent * (role == "supervisor")  # whose work is all real
            self.add(role, pauses)

    def call(self, server: str, size: int) -> None:
        """A role waits for the store, but not for a shard."""
        World.now += CALL_SECONDS * (server == "store")
        self.traffic.update({(self.current, server, "calls"): 1, (self.current, server, "bytes"): size})


class SlowEnv(gym.Env):
    """With HalfCheetah's shapes."""

    observation_space, action_space = gym.spaces.Box(-1, 1, (17,)), gym.spaces.Box(-1, 1, (6,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        return np.zeros(17), {}

    def step(self, action: Any) -> Any:
        World.now += STEP_SECONDS
        return np.zeros(17), 0.0, False, False, {}


class CountedStore(MemoryStore):
    def __init__(self, world: World) -> None:
        super().__init__()
        self._world = world

    def exchange(self, reads: Any, writes: Any) -> Any:
        found = super().exchange(reads, writes)
        self._world.call("store", sum(len(value) for value in (*found, *writes.values()) if value))
        return found


class SimulatedRuntime(InlineRuntime):
    def __init__(self, world: World) -> None:
        super().__init__(CountedStore(world), 0, lambda: False)
        self._world = world

    def launch(self, job: Any) -> Any:
        process = super().launch(job)
        assert process.exit_status is None, process.exit_status
        if not isinstance(job, ShardJob):
            self._world.add(job.role, process.runner.run())
        return process

    def _call(self, incarnation: int, method: str, *arguments: Any) -> Any:
        reply = super()._call(incarnation, method, *arguments)
        sent = sum(len(each) for each in arguments if isinstance(each, bytes))
        columns = getattr(reply.result(), "columns", {})
        self._world.call("shards", sent + sum(column.nbytes for column in columns.values()))
        return reply


class NoPolicy:
    def __init__(self, *_: Any) -> None:
        self.extras: dict[str, Any] = {}

    def load(self, *_: Any) -> None: ...

    def observe(self, *_: Any) -> None: ...

    def act(self, *_: Any) -> Any:
        return np.zeros((1, 6), np.float32)


def _update(trainer: Any, *_: Any) -> None:
    World.now += UPDATE_SECONDS
    trainer.updates += 1


def _supervise(supervisor: Supervisor, backlogs: list[int]) -> Iterator[float]:
    backoff = Backoff(0.1)
    while True:
        if supervisor.tick():
            backoff.reset()
        backlogs.append(supervisor.regime.updates_due(supervisor.quotas.env_steps) - supervisor.counters.updates)
        yield backoff.next_delay()


def simulate(actors: int, shards: int, max_lag: int, seconds: float) -> dict[str, Any]:
    """Rates over `seconds`, after the warm-up."""
    settings = {"algorithm": "sac", "env": f"{__name__}:SlowEnv", "steps": 10**9, "runtime": "inline", "eval.every": 0}
    settings |= {"actors": {"count": actors, "max_lag": max_lag}, "replay": {"shards": shards, "log": False}}
    settings |= {"algo": {"updates_per_step": RATIO, "warmup_steps": WARMUP}, "checkpoint.every_seconds": 1e9}
    experiment, world, backlogs = resolve(settings), World(), []
    with contextlib.ExitStack() as stack:
        folder = RunFolder.at(stack.enter_context(tempfile.TemporaryDirectory()))
        stack.enter_context(mock.patch("time.monotonic", World.clock))
        stack.enter_context(mock.patch.object(wiring, "_agent", NoPolicy))
        stack.enter_context(mock.patch.object(wiring.Trainer, "update", _update))
        manifest = ManifestFile(folder, Manifest(spec=experiment.spec, shards=shards, warmup_steps=WARMUP))
        runtime = SimulatedRuntime(world)
        runtime.clock = World.clock
        supervisor = Supervisor(experiment, manifest, runtime, 1)
        world.add("supervisor", _supervise(supervisor, backlogs))
        while not supervisor.counters.updates:
            world.run(1)
        steps, updates = supervisor.quotas.env_steps, supervisor.counters.updates
        world.traffic.clear()
        world.cpu_seconds.clear()
        world.run(seconds)
    held = [stats.held for stats in supervisor.shards.stats]
    return {key: value / seconds for key, value in world.traffic.items()} | {
        "steps": (supervisor.quotas.env_steps - steps) / seconds,
        "updates": (supervisor.counters.updates - updates) / seconds,
        "backlog": (min(backlogs), max(backlogs)),
        "unevenness": max(held) / min(held) - 1,
        "supervisor": world.cpu_seconds["supervisor"] / seconds,
    }


def _costs(exchange: Callable[..., Any], processes: list[psutil.Process]) -> list[tuple[float, float]]:
    """Each process's CPU seconds for a call, and for a byte."""
    exchange([], {"small": bytes(500), "large": bytes(300_000)})
    spent = []
    for key in "small", "large":
        before = np.array([sum(process.cpu_times()[:2]) for process in processes])
        for _ in range(3_000):
            exchange(["a", "b", key], {"c": bytes(500)})
        spent.append((np.array([sum(process.cpu_times()[:2]) for process in processes]) - before) / 3_000)
    return list(zip(spent[0], (spent[1] - spent[0]) / 300_000, strict=True))


def measure_costs() -> dict[str, tuple[float, float]]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = ["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as server, contextlib.ExitStack() as stack:
        stack.callback(server.terminate)
        store = RedisStore(f"redis://127.0.0.1:{port}", "benchmark")
        while True:
            with contextlib.suppress(StoreUnavailable):
                store.exchange([], {})
                break
        (of_redis,) = _costs(store.exchange, [psutil.Process(server.pid)])
    with ray_session(None):
        import ray

        from volery.runtime.ray.connections import MemoryStoreActor, RayStore

        actor = ray.remote(MemoryStoreActor).remote()
        pid = ray.get(actor.__ray_call__.remote(lambda _: psutil.Process().pid))
        of_actor, of_caller = _costs(RayStore(actor).exchange, [psutil.Process(pid), psutil.Process()])
    return {"redis": of_redis, "ray server": of_actor, "ray caller": of_caller}


def main() -> None:
    costs = measure_costs()
    for name, (call, byte) in costs.items():
        print(f"{name}: {1e6 * call:,.0f} µs a call and {1e9 * byte:.2f} ms a MB")
    for max_lag in 256, 2_560:
        found = simulate(256, 16, max_lag, seconds=12)
        print(f"\nactors.max_lag {max_lag:,}: {found['steps']:,.0f} steps/s, {found['updates']:,.0f} updates/s")
        print(f"  updates due and not done: {found['backlog']}; shards differ by {found['unevenness']:.1%}")
        load = partial(_load, found, costs)
        print(f"  Redis:           {load('redis', None, 'store')}")
        print(f"  embedded store:  {load('ray server', None, 'store')}")
        print(f"  one shard:       {load('ray server', None, 'shards', 1 / 16)}")
        print(f"  learner:         {load('ray caller', 'learner', None)}")
        print(f"  supervisor:      {load('ray caller', 'supervisor', None)}, and {found['supervisor']:.2f} of its own")


def _load(
    found: dict[Any, Any], costs: Any, cost: str, caller: str | None, server: str | None, share: float = 1
) -> str:
    traffic = {key: value for key, value in found.items() if isinstance(key, tuple)}
    calls, size = (
        share * sum(v for (a, b, c), v in traffic.items() if c == unit and caller in (None, a) and server in (None, b))
        for unit in ("calls", "bytes")
    )
    return f"{calls:,.0f} calls/s, {size / 1e6:,.1f} MB/s: {calls * costs[cost][0] + size * costs[cost][1]:.2f} cores"


if __name__ == "__main__":
    main()
