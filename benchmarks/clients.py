"""Outside clients: what kills and a cut link cost them, how long a step takes, and many of them at once.

python benchmarks/clients.py kills|many

kills: one client plays Pendulum at 50 Hz for 15,000 steps, on a core of its own. The gateway, a shard, the learner and
the supervisor are killed in turn, and the link is cut for 30 s. The replay log is then compared with what it did.
many: 64 clients play at 10 Hz each for five minutes, into a replay that is full after the first.
"""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

import gymnasium as gym
import numpy as np
import psutil
from commands import VOLERY, Service, mean_return

import volery

sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))

from audit import all_samples, stored_shards
from processes import free_port
from relay import Relay


@contextlib.contextmanager
def running(folder: Path, *arguments: object) -> Iterator[Service]:
    with subprocess.Popen([*VOLERY, *map(str, arguments)], stdout=subprocess.DEVNULL) as process:
        try:
            while not (folder / "token").exists():
                time.sleep(0.2)
            yield Service(process, folder)
            process.wait()
        finally:
            process.terminate()


def play(address: str, folder: Path, hertz: float, on_step: Callable[[bytes, float], None]) -> int:
    """Calls `on_step` with each transition's bytes and the seconds that `step` took. Returns the recorded steps."""
    robot, token = gym.make("Pendulum-v1"), (folder / "token").read_text()
    with volery.connect(address, token, robot.observation_space, robot.action_space) as agent:
        action, due = None, time.monotonic()
        while not agent.finished:
            if action is None:
                action = agent.reset(observation := robot.reset()[0])
            time.sleep(max(0.0, (due := due + 1 / hertz) - time.monotonic()))
            following, reward, terminated, truncated, _ = robot.step(action)
            taken, before = transition(observation, action, reward, following), time.perf_counter()
            observation, action = following, agent.step(following, reward, terminated, truncated)
            on_step(taken, time.perf_counter() - before)
    return agent.steps


def transition(*parts: object) -> bytes:
    return np.hstack(parts).astype(np.float32).tobytes()


def kills(folder: Path) -> None:
    *for_run, for_client = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, for_run)  # which threads and processes inherit
    steps: list[tuple[bytes, float]] = []
    relay, recorded = Relay(port := free_port()), []

    def client() -> None:
        os.sched_setaffinity(0, [for_client])
        recorded.append(play(relay.address, folder, 50, lambda *step: steps.append(step)))

    def wait_for_step(count: int) -> None:
        while len(steps) < count:
            time.sleep(1)

    def kill(run: Service, name: str) -> None:
        os.kill(next(role["pid"] for role in run.status()["roles"] if role["role"] == name), signal.SIGKILL)

    settings = "--listen", f"127.0.0.1:{port}", "--steps", 15_000, "--replay.shards", 2, "--run-dir", folder
    with running(folder, "train", "sac", *settings) as run:
        (thread := threading.Thread(target=client, daemon=True)).start()
        for at, name in (1_500, "gateway"), (3_000, "shard"), (4_500, "learner"), (6_500, "supervisor"):
            wait_for_step(at)
            kill(run, name)
    with running(folder, "resume", folder):
        wait_for_step(9_500)
        relay.is_cut = True
        time.sleep(30)
        relay.restore()
        thread.join()

    samples = all_samples(stored_shards(folder, folder.parent))
    stored = Counter(map(transition, *(samples[name] for name in ("obs", "action", "reward", "next_obs"))))
    taken = Counter(each for each, _ in steps[: recorded[0]])
    print(f"{taken.total():,} steps: {(taken - stored).total()} missing, {(stored - taken).total()} extra or twice")
    median, p99, longest = np.percentile([1e3 * seconds for _, seconds in steps], [50, 99, 100])
    print(f"step: median {median:.2f} ms, 99th percentile {p99:.2f} ms, longest {longest:.1f} ms")
    print(f"return over 100 episodes: {mean_return(folder, 100, '--env', 'Pendulum-v1'):.0f}")


def many(folder: Path) -> None:
    address, recorded = f"127.0.0.1:{free_port()}", []
    settings = "--steps", 64 * 10 * 300, "--replay.capacity", 30_000, "--algo.updates-per-step", 0.05

    def client() -> None:
        recorded.append(play(address, folder, 10, lambda *_: None))

    with running(folder, "train", "sac", "--listen", address, *settings, "--run-dir", folder) as run:
        for thread in (threads := [threading.Thread(target=client, daemon=True) for _ in range(64)]):
            thread.start()
        for share in 0.2, 0.4, 0.6, 0.8, 0.98:
            status = run.wait_for(lambda now, share=share: now["env_steps"] >= share * settings[1])
            pids = {role["role"]: role["pid"] for role in status["roles"]} | {"all clients": os.getpid()}
            sizes = ", ".join(
                f"{name} {psutil.Process(pid).memory_info().rss / 1e6:.0f} MB" for name, pid in pids.items()
            )
            print(f"step {status['env_steps']:,}, {len(status['clients'])} clients: {sizes}", flush=True)
        for thread in threads:
            thread.join()
    inserted = sum(shard.stats().inserted for shard in stored_shards(folder, folder.parent))
    print(f"{len(recorded)} clients recorded {sum(recorded):,} steps, and replay counts {inserted:,}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("name", choices=["kills", "many"])
    name = parser.parse_args().name
    with tempfile.TemporaryDirectory() as scratch:
        {"kills": kills, "many": many}[name](Path(scratch, "run"))


if __name__ == "__main__":
    main()
