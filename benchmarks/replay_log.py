"""What the replay log costs: its share of a run's CPU time, and the time to load a million steps from it.

python benchmarks/replay_log.py
"""

import tempfile
import time
from pathlib import Path

import numpy as np

import volery
from volery.common.chunk import PLACEMENT, Chunk
from volery.config.resolve import resolve
from volery.replay_server.log import Log
from volery.replay_server.shard import ReplayShard


def cpu_share() -> float:
    """Inline, where no time goes to Ray, so the log's share is at its largest."""
    spent, append = 0.0, Log.append

    def timed(log: Log, record: bytes) -> None:
        nonlocal spent
        started = time.process_time()
        append(log, record)
        spent += time.process_time() - started

    Log.append = timed
    with tempfile.TemporaryDirectory() as folder:
        started = time.process_time()
        volery.train("sac", "Pendulum-v1", steps=5_000, runtime="inline", run_dir=folder, replay={"shards": 2})
        Log.append = append
        return spent / (time.process_time() - started)


def reload_seconds(chunk_steps: int) -> tuple[float, float]:
    """HalfCheetah's columns, filled with random numbers, in one shard. Also gives the bytes per step on disk."""
    (layout,) = resolve({"algorithm": "sac", "env": "HalfCheetah-v5"}).layouts()
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as name:
        shard = ReplayShard(layout, rng, Log(Path(name), 1))
        for sequence, start in enumerate(range(0, 1_000_001, chunk_steps)):
            rows = {column: field.zeros(chunk_steps) for column, field in (layout.schema | PLACEMENT).items()}
            rows |= {
                column: rng.standard_normal(rows[column].shape, np.float32) for column in ("obs", "action", "reward")
            }
            index = np.arange(start, start + chunk_steps)
            rows |= {"index": index, "first": index == 0, "counted": index > 0}
            assert shard.insert(Chunk(0, 1, sequence, rows).encode()) is None
        shard.close()
        started = time.perf_counter()
        held = ReplayShard(layout, rng, Log(Path(name), 2)).ring.held
        seconds = time.perf_counter() - started
        assert held == 1_000_000
        return seconds, sum(path.stat().st_size for path in Path(name).iterdir()) / held


def main() -> None:
    share = cpu_share()
    print(f"\nthe log took {share:.2%} of the run's CPU time")
    for chunk_steps in 64, 16:
        seconds, size = reload_seconds(chunk_steps)
        print(f"1M steps in chunks of {chunk_steps}: loaded in {seconds:.1f} s, from {size:.0f} bytes a step")


if __name__ == "__main__":
    main()
