"""A long run in a bucket with kills, and whether its memory, file handles and size stay flat.

python benchmarks/bucket_soak.py [--minutes 120]

A role is killed every two minutes. A new process would hide a leak, so the supervisor is spared after the first eighth
of the time, the learner after the first half, and actor 1 and shard 1 always.
"""

import argparse
import contextlib
import itertools
import random
import tempfile
import time
from collections import Counter
from pathlib import Path
from statistics import median

import psutil
from chaos import Victim, recorded, stored_steps
from commands import volery
from ledger_env import STEP
from s3 import BUCKET, S3Server, s3_server

from volery.runs.experiments import stored_experiment
from volery.runs.folder import RunFolder
from volery.runs.status import read_status

FLAGS = "sac --algo.width 64 --algo.batch-size 64 --algo.updates-per-step 0.25 --replay.capacity 20000"
FLAGS += " --eval.every 10000 --learner.threads 1"
LAST_KILLS = {"supervisor": 1 / 8, "learner": 1 / 2, "shard": 1, "actor": 1, "evaluator": 1}
SAMPLE_SECONDS, SAMPLES_PER_KILL, PERIODS = 20, 6, 8


def sample(victim: Victim, server: S3Server) -> Counter[str]:
    found: Counter[str] = Counter()
    names = {role.pid: f"{role.role} {role.index}" for role in victim.wait_for(lambda _: True).roles}
    for process in [root := psutil.Process(victim.process.pid), *root.children(recursive=True)]:
        with contextlib.suppress(psutil.NoSuchProcess, psutil.AccessDenied):
            name = names.get(process.pid, "Ray")
            found[f"MB of {name}"] += process.memory_full_info().uss / 1e6
            found[f"handles of {name}"] += process.num_fds()
            found["threads"] += process.num_threads()
    for key, size in server.objects(BUCKET).items():
        part = key.split("/")[1]
        found[f"bucket MB of {part if part in ('replay', 'checkpoints') else 'metrics, logs and the rest'}"] += (
            size / 1e6
        )
        found["bucket objects"] += 1
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--minutes", type=float, default=120)
    seconds, rng, kills = 60 * parser.parse_args().minutes, random.Random(0), Counter[str]()
    periods: list[list[Counter[str]]] = [[] for _ in range(PERIODS)]
    with s3_server() as server, tempfile.TemporaryDirectory() as ledger, contextlib.chdir(Path(__file__).parent):
        folder, roles = RunFolder.at(f"s3://{BUCKET}/soak"), itertools.cycle(LAST_KILLS)
        victim = Victim([*FLAGS.split(), *recorded(Path(ledger), seconds=0.025)], folder)
        started, count = time.monotonic(), itertools.count(1)
        try:
            while (done := (time.monotonic() - started) / seconds) < 1:
                periods[int(done * PERIODS)].append(sample(victim, server))
                time.sleep(SAMPLE_SECONDS * rng.uniform(0.8, 1.2))
                if next(count) % SAMPLES_PER_KILL == 0:
                    kills[role := next(role for role in roles if done < LAST_KILLS[role])] += 1
                    print(
                        f"{done * seconds / 60:.0f} min: {role} is back in {victim.kill(role, rng, 0):.0f} s",
                        flush=True,
                    )
        finally:
            victim.process.terminate()
            victim.process.wait()
        print(f"\nmedians in each {seconds / 60 / PERIODS:g} minutes")
        for name in sorted(set().union(*itertools.chain(*periods))):
            print(f"{name:42}", *(f"{median(each[name] for each in part):7.1f}" for part in periods if part))
        faults = {f"{role.role} {role.index}": role.restarts for role in read_status(folder).roles}
        print(f"kills: {dict(kills)}\nrestarts by the last supervisor: {faults}", flush=True)

        volery("resume", folder, "--steps", (read_status(folder).env_steps // 1_000 + 2) * 1_000)
        status, due = read_status(folder), stored_experiment(folder).regime.total_updates
        print(f"{status.state} at {status.env_steps:,}/{status.steps:,} steps and {status.updates:,}/{due:,} updates")
        data, stored = b"".join(path.read_bytes() for path in Path(ledger).glob("*.steps")), stored_steps(folder)
        taken = Counter(data[start : start + STEP.size] for start in range(0, len(data), STEP.size))
        print(f"in replay {stored.total():,}; doubled or never taken {(stored - taken).total()}")


if __name__ == "__main__":
    main()
