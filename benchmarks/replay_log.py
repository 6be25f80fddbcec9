"""What the replay log costs: syncing it during a SAC run, and the time to load a million steps from it.

python benchmarks/replay_log.py
"""

import os
import statistics
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np
from commands import service

import volery
from volery.common.chunk import POSITION_COLUMNS, Chunk
from volery.common.files import LocalStorage
from volery.config.resolve import resolve
from volery.replay_server.log import WriteAheadLog
from volery.replay_server.shard import ReplayShard


def sync_share() -> float:
    """Of the time of a run that is inline, where everything waits for each sync."""
    spent, sync = 0.0, WriteAheadLog.sync

    def timed(log: WriteAheadLog) -> None:
        nonlocal spent
        started = time.perf_counter()
        sync(log)
        spent += time.perf_counter() - started

    with tempfile.TemporaryDirectory() as folder, mock.patch.object(WriteAheadLog, "sync", timed):
        started = time.perf_counter()
        volery.train("sac", "Pendulum-v1", steps=5_000, runtime="inline", run_dir=folder, eval={"every": 0})
        return spent / (time.perf_counter() - started)


def rate_ratios(pairs: int = 12, seconds: float = 5) -> list[float]:
    """Steps a second of one run on Ray, while its shard syncs, over those while it skips every fsync."""
    with tempfile.TemporaryDirectory() as scratch:
        skip = Path(scratch, "skip")
        Path(scratch, "sitecustomize.py").write_text(
            f"import os\nos.fsync = lambda file, real=os.fsync: os.path.exists({str(skip)!r}) or real(file)\n"
        )
        path = os.pathsep.join([scratch, *sys.path])
        with (
            mock.patch.dict(os.environ, PYTHONPATH=path),
            service("sac", "--env", "Pendulum-v1", "--steps", "1e7", "--eval.every", 0) as run,
        ):
            run.wait_for(lambda status: status["updates"] > 500)

            def rate(syncs: bool) -> float:
                skip.unlink(missing_ok=True) if syncs else skip.touch()
                return run.rate("updates", seconds)  # one for each step, and counted more finely

            rates = [{syncs: rate(syncs) for syncs in (pair % 2 == 0, pair % 2 == 1)} for pair in range(pairs)]
    return [each[True] / each[False] for each in rates]


def reload_seconds(chunk_steps: int) -> tuple[float, float]:
    """HalfCheetah's columns, filled with random numbers, in one shard. Also gives the bytes per step on disk."""
    (layout,) = resolve({"algorithm": "sac", "env": "HalfCheetah-v5"}).layouts()
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as name:
        shard = ReplayShard(layout, rng, WriteAheadLog(LocalStorage(Path(name)), 1))
        for sequence, start in enumerate(range(0, 1_000_001, chunk_steps)):
            rows = {column: field.zeros(chunk_steps) for column, field in (layout.schema | POSITION_COLUMNS).items()}
            for column in "obs", "action", "reward":
                rows[column][:] = rng.standard_normal(rows[column].shape)
            index = np.arange(start, start + chunk_steps)
            rows |= {"index": index, "first": index == 0, "counted": index > 0}
            assert shard.insert(Chunk(0, 1, sequence, rows).encode()) is None
        shard.sync()
        shard.close()
        started = time.perf_counter()
        held = ReplayShard(layout, rng, WriteAheadLog(LocalStorage(Path(name)), 2)).ring.held
        seconds = time.perf_counter() - started
        assert held == 1_000_000
        return seconds, sum(path.stat().st_size for path in Path(name).iterdir()) / held


def main() -> None:
    print(f"\ninline, writing and syncing the log took {sync_share():.2%} of the run's time")
    mean, error = statistics.fmean(ratios := rate_ratios()), statistics.stdev(ratios) / len(ratios) ** 0.5
    print(f"on Ray, the rate with syncs is {mean:.3f} ± {error:.3f} of that without")
    for chunk_steps in 64, 16:
        seconds, size = reload_seconds(chunk_steps)
        print(f"1M steps in chunks of {chunk_steps}: loaded in {seconds:.1f} s, from {size:.0f} bytes a step")


if __name__ == "__main__":
    main()
