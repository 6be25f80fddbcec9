"""Kills during a run on Pendulum-v1, audited against a ledger that the environment itself keeps.

python benchmarks/chaos.py [sac|rainbow|ppo] [--kills N] [--power-cuts]

Each of the five roles, the supervisor included, is sent SIGKILL N times, in a shuffled order. A role has recovered
when a new process holds its place and the run has got further than it was at the kill, in steps and in updates.
With --power-cuts, a killed shard's log loses all that was not synced. A killed supervisor takes every process with it,
and the whole run folder loses all that was not synced.
"""

import argparse
import contextlib
import json
import os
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
from power_cut import Disk

from volery.common.errors import UserError
from volery.replay_server.gather import gather
from volery.replay_server.log import WriteAheadLog
from volery.replay_server.shard import ReplayShard
from volery.runs.experiments import stored_experiment
from volery.runs.folder import RunFolder
from volery.runs.status import Status, read_status

ROLES = ("actor", "shard", "learner", "evaluator", "supervisor")
CASES = {
    "sac": "sac --algo.width 64 --algo.batch-size 64",
    "rainbow": "dqn --preset rainbow --algo.warmup-steps 1000 --algo.width 64",
    "ppo": "ppo --algo.round-steps 256",
}


def recorded(ledger: Path, **env_kwargs: object) -> list[str]:
    """The flags of a run whose environments keep a ledger."""
    flags = (
        "--steps 1e7 --replay.shards 2 --eval.episodes 2 --eval.max-episode-steps 200 --actors.count 2 --actors.envs 1"
    )
    arguments = json.dumps({"folder": str(ledger)} | env_kwargs)
    return [*flags.split(), "--env", "ledger_env:Recorded", "--env-kwargs", arguments]


class Victim:
    def __init__(self, arguments: list[str], folder: RunFolder, disk: Disk | None = None) -> None:
        self.folder, self.disk = folder, disk
        self.start("train", *arguments, "--run-dir", str(folder.path))

    def start(self, *arguments: str) -> None:
        env = os.environ | (self.disk.environment() if self.disk else {})
        quiet = subprocess.DEVNULL
        self.process = subprocess.Popen([*VOLERY, *arguments], stdout=quiet, stderr=quiet, env=env)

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
            time.sleep(self.folder.storage.poll_seconds)
        self.process.terminate()
        raise SystemExit(f"the run did not recover:\n{self.folder.log('supervisor').read_bytes()[-3000:].decode()}")

    def kill(self, role: str, rng: random.Random, index: int | None = None) -> float:
        """Seconds until it has recovered."""
        before = self.wait_for(lambda status: status.updates > 0)
        member = rng.choice(
            [member for member in before.roles if member.role == role and index in (None, member.index)]
        )
        supervisor, pid = psutil.Process(self.process.pid), member.pid
        processes = [supervisor, *supervisor.children(recursive=True)]
        killed_at = time.monotonic()
        if role == "supervisor":
            end(processes if self.disk else [supervisor])
            self.process.wait()
            if self.disk:
                self.disk.cut(self.folder.path)
            self.start("resume", str(self.folder.path))
        else:
            supervisor.suspend()  # so that no successor reads the log before it is cut
            end([process for process in processes if process.pid == pid])
            if self.disk and role == "shard":
                self.disk.cut(self.folder.shard_log(1, member.index).path)
            supervisor.resume()
        self.wait_for(
            lambda now: (
                pid not in {member.pid for member in now.roles}
                and now.env_steps > before.env_steps
                and now.updates > before.updates
            )
        )
        return time.monotonic() - killed_at


def end(processes: list[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            while process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1:
                time.sleep(0.01)


def stored_steps(folder: RunFolder) -> Counter[bytes]:
    found: Counter[bytes] = Counter()
    for index, layout in enumerate(stored_experiment(folder).layouts()):
        ring = ReplayShard(
            layout, np.random.default_rng(0), WriteAheadLog(folder.shard_log(1, index), 10**12), 10**12
        ).ring
        steps = gather(ring, ring.ready_serials() % ring.size)
        rows = np.column_stack([steps["obs"], steps["action"]]).astype(np.float32)
        found.update(row.tobytes() for row in rows)
    return found


def audit(stored: Counter[bytes], ledger: Path) -> str:
    """With counts, as a pendulum at rest can repeat a step."""
    taken, acknowledged = Counter(), Counter()
    for path in ledger.glob("*.steps"):
        data = path.read_bytes()
        steps = [data[start : start + STEP.size] for start in range(0, len(data), STEP.size)]
        taken.update(steps)
        if (counts := path.with_suffix(".acknowledged")).exists():
            acknowledged.update(steps[: max(map(int, counts.read_text().split()), default=0)])
    return (
        f"stored {stored.total():,}; acknowledged {acknowledged.total():,}; lost {(acknowledged - stored).total()}; "
        f"doubled or never taken {(stored - taken).total()}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("case", nargs="?", choices=CASES, default="sac")
    parser.add_argument("--kills", type=int, default=10, help="of each role")
    parser.add_argument("--power-cuts", action="store_true")
    options = parser.parse_args()
    rng, order = random.Random(0), list(ROLES) * options.kills
    rng.shuffle(order)
    with tempfile.TemporaryDirectory() as name, contextlib.chdir(Path(__file__).parent):
        folder, ledger = RunFolder.at(Path(name, "run")), Path(name, "ledger")
        ledger.mkdir()
        disk = Disk(Path(name, "disk")) if options.power_cuts else None
        flags = f"{CASES[options.case]} --eval.every 1000 --checkpoint.every-seconds 2 --replay.capacity 1e6".split()
        victim = Victim([*flags, *recorded(ledger, discrete=options.case == "rainbow")], folder, disk)
        recoveries = defaultdict(list)
        try:
            for role in order:
                time.sleep(rng.uniform(0, 1))  # so that kills fall on every phase of the roles' work
                recoveries[role].append(victim.kill(role, rng))
                print(f"{role}: {recoveries[role][-1]:.1f} s", flush=True)
        finally:
            victim.process.terminate()
            victim.process.wait()
        steps = (read_status(folder).env_steps // 1_000 + 2) * 1_000
        volery("resume", folder.path, "--steps", steps)
        status, due = read_status(folder), stored_experiment(folder).regime.total_updates
        print(f"\n{status.state} at {status.env_steps:,} steps and {status.updates:,} updates, of {due:,} due")
        print(audit(stored_steps(folder), ledger))
        print(f"mean return over 100 episodes: {mean_return(folder.path):.0f}")
    for role, seconds in {**recoveries, "all": [s for each in recoveries.values() for s in each]}.items():
        print(f"{role:11} {len(seconds)} kills, median {statistics.median(seconds):.1f} s, worst {max(seconds):.1f} s")


if __name__ == "__main__":
    main()
