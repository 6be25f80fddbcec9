"""SAC's steps per second on HalfCheetah-v5, with 2x256 networks, batches of 256 and one update a step."""

import peers
import torch
from commands import service
from figures import Comparison
from updates import SPEC, random_batch, rate

from volery.common import machine
from volery.config.resolve import resolve
from volery.config.sizing import learner_threads
from volery.learner.trainer import Trainer
from volery.runtime.ray.private import private_environment

ENV, WARMUP, SECONDS = "HalfCheetah-v5", 1_000, 15
FLAGS = ("sac", "--env", ENV, "--algo.warmup-steps", WARMUP, "--learner.device", "cpu")


def against_peers(rounds: int) -> list[Comparison]:
    """Volery is counted in updates, as a step is not done until its update is. Peers get every core, up to 4."""
    found, threads = Comparison("SAC from end to end", "steps/s"), min(4, machine.cores())
    common = {"env": ENV, "threads": threads}
    libraries = [("SBX", "sbx", 1_600), ("Stable-Baselines3", "stable_baselines3", 800)]
    for _ in range(rounds):
        with service(*FLAGS) as run:
            run.wait_for(lambda status: status["updates"] > 500)
            found.add("Volery, through Ray", run.rate("updates", SECONDS))
        settings = {"learning_starts": WARMUP, "train_freq": 32, "gradient_steps": 32}
        for name, library, steps in libraries:
            result = peers.run("sbx", "run_baselines.py", library=library, settings=settings, steps=steps, **common)
            found.add(f"{name} {result['version']}, rounds of 32", result["rate"])
        peers.python("rllib")
        with private_environment():
            result = peers.run("rllib", "run_rllib.py", warmup=WARMUP, seconds=SECONDS / 2, **common)
        found.add(f"RLlib {result['version']}, rounds of 32", result["rate"])
    return [found]


def against_a_bare_loop(rounds: int) -> list[Comparison]:
    """The service is paused while the loop runs, on the same number of threads."""
    experiment = resolve({"algorithm": "sac", "env": ENV, "learner.device": "cpu"})
    torch.set_num_threads(learner_threads(experiment))
    machine.keep_freed_memory()
    trainer = Trainer(experiment.algorithm, experiment.config.algo, SPEC, experiment.config.learner, 0)
    batches, found = [random_batch("cpu") for _ in range(64)], Comparison("SAC's learner", "updates/s")
    rate(trainer, batches)
    with service(*FLAGS) as run:
        run.wait_for(lambda status: status["updates"] > 500)
        for _ in range(2 * rounds):
            found.add("Inside a running service", run.rate("updates", SECONDS / 2))
            with run.paused():
                found.add("In a bare loop", rate(trainer, 8 * batches))
    return [found]
