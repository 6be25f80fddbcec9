"""SPR's update on the tuned path against a plain one, in turn.

python benchmarks/pixels.py [--device cuda]

The plain update is the same algorithm and networks in eager fp32, with Kornia's RandomCrop as its shift.
"""

import argparse
import statistics
import time
from collections.abc import Iterator

import numpy as np
import torch

from volery.actors.envs import make_envs
from volery.actors.writer import RowWriter
from volery.common import machine
from volery.common.chunk import Chunk, concatenate
from volery.common.replay import SampleRequest
from volery.common.spec import Columns
from volery.config.experiment import Experiment
from volery.config.resolve import resolve
from volery.learner.batch import Batch
from volery.learner.trainer import Trainer
from volery.replay_server.shard import ReplayShard

GAME = {"algorithm": "spr", "env": "ALE/Assault-v5"}
KORNIA = [{"name": "RandomCrop", "size": [84, 84], "padding": 4, "padding_mode": "replicate"}, "intensity"]
CHUNK_STEPS = 100


def play(experiment: Experiment) -> Iterator[Columns]:
    """A random policy's rows, CHUNK_STEPS calls at a time."""
    envs, action = make_envs(experiment.env_factory, experiment.spec, 1, training=True), experiment.spec.action
    writer, rng = RowWriter(1), np.random.default_rng(0)
    yield writer.rows(envs.reset([0]), action.zeros(1), 0)
    while True:
        yield concatenate([writer.rows(envs.step(each), each, 0) for each in action.draw(CHUNK_STEPS, rng)[:, None]])


def fill(shard: ReplayShard, chunks: Iterator[tuple[int, Columns]], steps: int) -> None:
    while shard.ring.held < steps:
        sequence, rows = next(chunks)
        assert shard.insert(Chunk(0, 0, sequence, rows).encode()) is None


def compare_updates(device: str, rounds: int) -> None:
    tuned = resolve(GAME | {"learner.device": device})
    plain = resolve(
        GAME | {"algo.augment": KORNIA, "learner": {"device": device, "precision": "fp32", "capture": False}}
    )
    shard, batches = ReplayShard(tuned.layouts()[0], np.random.default_rng(0)), []
    fill(shard, enumerate(play(tuned)), 1_000)
    for _ in range(5 if device == "cpu" else 40):
        columns = shard.sample(SampleRequest(32, 0.0)).columns | {"weight": np.ones(32, np.float32)}
        batches.append(Batch({name: torch.from_numpy(column).to(device) for name, column in columns.items()}))

    def milliseconds(trainer: Trainer) -> float:
        started = time.perf_counter()
        for batch in batches:
            trainer.update(batch, 0.0)
        trainer.metrics()  # waits for the device
        return 1000 * (time.perf_counter() - started) / len(batches)

    trainers = [Trainer(each.algorithm, each.config.algo, each.spec, each.config.learner, 0) for each in (tuned, plain)]
    times = [[milliseconds(trainer) for trainer in trainers] for _ in range(rounds + 1)][1:]  # the first warms up
    for label, each in zip((f"tuned, {trainers[0].backend.dtype}", "plain"), zip(*times, strict=True), strict=True):
        print(f"{label:22}{statistics.median(each):7.1f} ms  ({min(each):.1f} to {max(each):.1f})")
    print(f"ratio: {statistics.median(slow / fast for fast, slow in times):.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    torch.set_num_threads(1)
    machine.keep_freed_memory()
    compare_updates(options.device, options.rounds)


if __name__ == "__main__":
    main()
