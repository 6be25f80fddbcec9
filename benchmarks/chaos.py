"""Fifty kills during one SAC run on Pendulum-v1, audited against a ledger that the environment itself keeps.

python benchmarks/chaos.py

Each of the five roles, the supervisor included, is sent SIGKILL ten times, in a shuffled order. A role has recovered
when a new process holds its place and the run has got further than it was at the kill, in steps and in updates.
"""

import argparse
import contextlib
import json
import random
import statistics
import subprocess
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from pathlib import Path

import numpy as np
import psutil
from commands import VOLERY, mean_return, volery
from ledger_env import STEP

from volery.common.errors import UserError
from volery.config.checks import checked
from volery.config.stored import stored_config
from volery.replay_server.gather import gather
from volery.replay_server.log import Log
from volery.replay_server.shard import ReplayShard
from volery.runs.folder import RunFolder
from volery.runs.status import Status, read_status

ROLES = ("actor", "shard", "learner", "evaluator", "supervisor")
WARMUP = 1_000


class Victim:
    def __init__(self, folder: RunFolder, ledger: Path) -> None:
        self.folder = folder
        env = ["--env", "ledger_env:Recorded", "--env-kwargs", json.dumps({"folder": str(ledger)})]
        flags = "--steps 1e6 --replay.shards 2 --eval.every 1000 --eval.episodes 2 --checkpoint.every-seconds 2"
        self.start(
            "train", "sac", *env, *flags.split(), "--eval.max-episode-steps", "200", "--run-dir", str(folder.path)
        )

    def start(self, *arguments: str) -> None:
        self.process = subprocess.Popen([*VOLERY, *arguments], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)

    def wait_for(self, condition: Callable[[Status], bool]) -> Status:
        deadline = time.monotonic() + 300
        while self.process.poll() is None and time.monotonic() < deadline:
            try:
                status = read_status(self.folder)
            except UserError:
                status = None
            ready = status and status.state == "running" and status.roles[0].pid == self.process.pid
            if (
                status
                and ready
                and all(r.pid and r.waiting_on != "start-up" for r in status.roles)
                and condition(status)
            ):
                return status
            time.sleep(0.05)
        self.process.terminate()
        raise SystemExit(f"the run did not recover:\n{self.folder.log('supervisor').read_text()[-3000:]}")

    def kill(self, role: str, rng: random.Random) -> float:
        """Seconds until it has recovered."""
        before = self.wait_for(lambda status: status.updates > 0)
        pid = rng.choice([member.pid for member in before.roles if member.role == role])
        supervisor = psutil.Process(self.process.pid)
        next(process for process in [supervisor, *supervisor.children(recursive=True)] if process.pid == pid).kill()
        killed_at = time.monotonic()
        if role == "supervisor":
            self.process.wait()
            self.start("resume", str(self.folder.path))
        self.wait_for(
            lambda now: (
                pid not in {member.pid for member in now.roles}
                and now.env_steps > before.env_steps
                and now.updates > before.updates
            )
        )
        return time.monotonic() - killed_at


def stored_steps(folder: RunFolder) -> Counter[bytes]:
    found: Counter[bytes] = Counter()
    for index, layout in enumerate(checked(stored_config(folder.config)).layouts()):
        ring = ReplayShard(layout, np.random.default_rng(0), Log(folder.shard_log(1, index), 10**12), 10**12).ring
        steps = gather(ring, ring.ready_serials() % ring.size)
        found.update(
            row.tobytes() for row in np.column_stack([steps[k] for k in ("obs", "action", "next_obs", "reward")])
        )
    return found


def audit(stored: Counter[bytes], ledger: Path) -> str:
    taken, acknowledged = set(), []
    for path in ledger.glob("*.steps"):
        data = path.read_bytes()
        steps = [data[start : start + STEP.size] for start in range(0, len(data), STEP.size)]
        taken.update(steps)
        if (counts := path.with_suffix(".acknowledged")).exists():
            acknowledged += steps[: max(map(int, counts.read_text().split()), default=0)]
    return (
        f"stored {stored.total():,}; acknowledged {len(acknowledged):,}; "
        f"lost {sum(step not in stored for step in acknowledged)}; duplicated {stored.total() - len(stored)}; "
        f"never taken {len(stored.keys() - taken)}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=10, help="of each role")
    rng, order = random.Random(0), list(ROLES) * parser.parse_args().kills
    rng.shuffle(order)
    with tempfile.TemporaryDirectory() as name, contextlib.chdir(Path(__file__).parent):
        folder, ledger = RunFolder.at(Path(name, "run")), Path(name, "ledger")
        ledger.mkdir()
        victim, recoveries = Victim(folder, ledger), defaultdict(list)
        try:
            for role in order:
                time.sleep(rng.uniform(0, 1))  # so that kills fall on every phase of the roles' work
                recoveries[role].append(victim.kill(role, rng))
                print(f"{role}: {recoveries[role][-1]:.1f} s", flush=True)
        finally:
            victim.process.terminate()
            victim.process.wait()
        steps = (read_status(folder).env_steps // 1_000 + 1) * 1_000
        volery("resume", folder.path, "--steps", steps)
        status = read_status(folder)
        print(
            f"\n{status.state} at {status.env_steps:,} steps and {status.updates:,} updates, of {steps - WARMUP:,} due"
        )
        print(audit(stored_steps(folder), ledger))
        print(f"mean return over 100 episodes: {mean_return(folder.path):.0f}")
    for role, seconds in {**recoveries, "all": [s for each in recoveries.values() for s in each]}.items():
        print(f"{role:11} {len(seconds)} kills, median {statistics.median(seconds):.1f} s, worst {max(seconds):.1f} s")


if __name__ == "__main__":
    main()
