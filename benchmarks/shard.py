"""One shard: prioritised sampling against cpprb, and the memory and speed of compressed Atari frames."""

import gc
import itertools
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import peers
import psutil
from figures import Comparison
from pixels import fill, play

from volery.common.chunk import POSITION_COLUMNS, Chunk
from volery.common.replay import SampleRequest
from volery.config.resolve import resolve
from volery.learner.prefetcher import importance_weights
from volery.replay_server.shard import ReplayShard

BATCH, CALLS, CHUNK = 256, 4_000, 10_000
GAMES, FRAMES = ("Assault", "Breakout", "MsPacman", "Seaquest", "BattleZone"), 20_000


def full_shard(capacity: int) -> ReplayShard:
    settings = {"algorithm": "sac", "env": "HalfCheetah-v5", "algo.prioritized": True, "replay.capacity": capacity}
    (layout,), rng = resolve(settings).layouts(), np.random.default_rng(0)
    ReplayShard.compile_kernels(layout)
    shard, rows = (
        ReplayShard(layout, rng),
        {name: field.zeros(CHUNK) for name, field in (layout.schema | POSITION_COLUMNS).items()},
    )
    first = np.arange(CHUNK) % 1_000 == 0
    rows |= {
        "obs": rng.random(rows["obs"].shape, rows["obs"].dtype),
        "first": first,
        "counted": ~first,
        "truncated": np.roll(first, -1),
    }
    for sequence in range(capacity // CHUNK + capacity // CHUNK // 100 + 1):
        assert (
            shard.insert(Chunk(0, 0, sequence, rows | {"index": np.arange(CHUNK) + sequence * CHUNK}).encode()) is None
        )
    assert shard.ring.held == capacity
    return shard


def against_cpprb(rounds: int) -> list[Comparison]:
    """Each call is one batch: its sample, its importance weights and its new priorities."""
    found = []
    for capacity in 10**6, 10**7:
        found.append(comparison := Comparison(f"Prioritised replay of {capacity:,} steps", "samples/s"))
        shard, errors = full_shard(capacity), np.random.default_rng(0).random((CALLS, BATCH), np.float32)
        for _ in range(rounds):
            started = time.perf_counter()
            for each in errors:
                columns = shard.sample(SampleRequest(BATCH, 0.0)).columns
                importance_weights(columns["priority"][None], 0.4)
                shard.update_priorities(columns["key"], each)
            comparison.add("One shard", CALLS * BATCH / (time.perf_counter() - started))
            result = peers.run("cpprb", "run_cpprb.py", capacity=capacity, batch=BATCH, calls=CALLS)
            comparison.add(f"cpprb {result['version']}", result["rate"])
    return found


def _store_game(game: str, compress: bool) -> tuple[float, float]:
    experiment = resolve({"algorithm": "spr", "env": f"ALE/{game}-v5", "replay.compress": compress})
    chunks, (layout,) = enumerate(play(experiment)), experiment.layouts()
    ReplayShard.compile_kernels(layout)
    chunks = itertools.chain([next(chunks), next(chunks)], chunks)  # the emulator is not part of the count
    shard = ReplayShard(layout, np.random.default_rng(0))
    fill(shard, chunks, FRAMES // 10)  # nor is what a shard takes however little it holds
    gc.collect()
    before, held = psutil.Process().memory_info().rss, shard.ring.held
    fill(shard, chunks, FRAMES)
    each = (psutil.Process().memory_info().rss - before) / (shard.ring.held - held)
    started = time.perf_counter()
    for _ in range(200):
        shard.sample(SampleRequest(32, 0.0))
    return each, 200 / (time.perf_counter() - started)


def compression(_: int) -> list[Comparison]:
    """The growth of a fresh process's resident size, while a random policy plays. Each game is a round."""
    note = f"The ranges are over {', '.join(GAMES)}; uncompressed, the first alone."
    memory = Comparison("Memory for an Atari step", "bytes", lower_is_better=True, note=note)
    speed = Comparison("Sampling SPR's batches from one shard", "batches/s", note=note)
    for game, compress in [*((game, True) for game in GAMES), (GAMES[0], False)]:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            for comparison, value in zip(
                (memory, speed), fresh.submit(_store_game, game, compress).result(), strict=True
            ):
                comparison.add("--replay.compress" if compress else "Uncompressed", value)
    return [memory, speed]
