"""Updates per second of the learner alone, on HalfCheetah's shapes with standard settings. Needs neither Ray nor Redis.

python benchmarks/updates.py [--device cuda]
"""

import argparse
import itertools
import statistics
import time

import torch

from volery.common import machine
from volery.common.spec import ArraySpec, Spec
from volery.learner.algorithms import find_algorithm
from volery.learner.batch import Batch
from volery.learner.trainer import LearnerConfig, Trainer

SPEC = Spec(
    observation={"obs": ArraySpec(shape=(17,), dtype="float32")},
    action=ArraySpec(shape=(6,), dtype="float32", low=(-1.0,) * 6, high=(1.0,) * 6),
    action_space="Box(-1, 1, (6,))",
)


def random_batch(device: str) -> Batch:
    shapes = {"obs": (17,), "next_obs": (17,), "action": (6,), "reward": (), "discount": (), "weight": ()}
    return Batch({name: torch.rand(256, *shape, device=device) for name, shape in shapes.items()})


def rate(trainer: Trainer, batches: list[Batch]) -> float:
    started = time.perf_counter()
    for batch in batches:
        trainer.update(batch, 0.0)
    trainer.metrics()  # waits for the device
    return len(batches) / (time.perf_counter() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    torch.set_num_threads(1)
    machine.keep_freed_memory()
    on_gpu = options.device != "cpu"
    print(torch.cuda.get_device_name() if on_gpu else "CPU, one thread", "torch", torch.__version__)
    batches = [random_batch(options.device) for _ in range(200 if on_gpu else 40)]
    for name in "sac", "ddpg", "td3":
        algorithm, trainers = find_algorithm(name), {}
        for precision, captured in itertools.product(["fp32", "bf16"], [False, True][: 1 + on_gpu]):
            config = LearnerConfig(device=options.device, precision=precision, capture=captured)
            trainers[f"{precision} {'captured' if captured else 'eager'}"] = Trainer(
                algorithm, algorithm.Config(), SPEC, config, 0
            )
        # The variants take turns, so that a busy moment on the machine slows them all. The first round warms up.
        rounds = [[rate(trainer, batches) for trainer in trainers.values()] for _ in range(options.rounds + 1)][1:]
        for label, rates in zip(trainers, zip(*rounds, strict=True), strict=True):
            print(f"{name:5}{label:15}{statistics.median(rates):7,.0f}  ({min(rates):,.0f} to {max(rates):,.0f})")


if __name__ == "__main__":
    main()
