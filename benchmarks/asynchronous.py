"""APPO's steps per second, against PPO and Sample Factory: 2x64 tanh networks, 10 epochs of 32 batches of 64."""

import json

import peers
from commands import service
from figures import Comparison

STEP_SECONDS, SECONDS = 0.0005, 18
NAMES = {"appo": "Volery's APPO", "ppo": "Volery's PPO"}


def compare(title: str, others: list[str], actors: int, envs: int, step_seconds: float, rounds: int) -> Comparison:
    found = Comparison(title, "steps/s")
    flags = "--env", "synthetic_envs:Uneven", "--env-kwargs", json.dumps({"step_seconds": step_seconds})
    flags += "--actors.count", actors, "--actors.envs", envs, "--eval.every", 0, "--learner.device", "cpu"
    for seed in range(rounds):
        for name in "appo", *others:
            if name in NAMES:
                with service(name, *flags, "--steps", 10**7, "--seed", seed) as run:
                    run.wait_for(lambda status: status["updates"] > 1)
                    found.add(NAMES[name], run.rate("env_steps", SECONDS))
            else:
                work = {"actors": actors, "envs": envs, "step_seconds": step_seconds, "seconds": SECONDS}
                result = peers.run(name, f"run_{name}.py", **work)
                found.add(f"Sample Factory {result['version']}", result["rate"])
    return found


def on_uneven_steps(rounds: int) -> list[Comparison]:
    title = "Steps of 0.5 to 5 ms, 4 actors with 1 env"
    return [compare(title, ["ppo", "sample_factory"], 4, 1, STEP_SECONDS, rounds)]


def where_it_gains_less(rounds: int) -> list[Comparison]:
    """The envs of one actor average out each other's delays. Without any, the learner is the limit."""
    return [
        compare("Steps of 0.5 to 5 ms, 2 actors with 8 envs", ["ppo"], 2, 8, STEP_SECONDS, rounds),
        compare("Steps that take no time, 2 actors with 8 envs", ["sample_factory"], 2, 8, 0, rounds),
    ]
