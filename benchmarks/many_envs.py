"""Runs with thousands of environments: PPO on a tensor env against rsl_rl, collection in one actor, and memory."""

import collection
import peers
import psutil
from commands import service
from figures import Comparison

from volery.common import machine

SECONDS = 12


def against_rsl_rl(rounds: int) -> list[Comparison]:
    """Both do 5 epochs of 4 minibatches on rollouts of 24 steps, with two 2x128 ELU networks, on every core."""
    found, envs = Comparison("PPO on 1,024 tensor envs", "steps/s"), 1024
    flags = "--env", "synthetic_envs:Reach", "--preset", "parallel", "--algo.depth", 2, "--algo.width", 128
    for _ in range(rounds):
        with service("ppo", *flags, "--actors.envs", envs, "--eval.every", 0, "--learner.device", "cpu") as run:
            run.wait_for(lambda status: status["updates"] > 3)
            found.add("Volery, colocated through Ray", run.rate("env_steps", 2 * SECONDS))
        arguments = {"envs": envs, "widths": [128, 128], "device": "cpu", "threads": machine.cores()}
        result = peers.run("rsl_rl", "run_rsl_rl.py", seconds=SECONDS, **arguments)
        found.add(f"rsl_rl {result['version']}", result["rate"])
    return [found]


def collecting(rounds: int) -> list[Comparison]:
    return [collection.one_actor("CartPole-v1", "dqn", 4096, rounds)]


def memory(rounds: int) -> list[Comparison]:
    """The proportional set size of all of a run's processes once replay is full. Replay is the same 11 MB in both."""
    found = Comparison("Memory of a DQN run on CartPole-v1", "MB", lower_is_better=True)
    flags = "--env", "CartPole-v1", "--steps", 10**9, "--actors.count", 1, "--replay.capacity", 150_000
    for _ in range(rounds):
        for envs in 16, 4096:
            with service("dqn", *flags, "--actors.envs", envs, "--algo.updates-per-step", 0.001) as run:
                run.wait_for(lambda status: status["env_steps"] > 400_000 and status["eval_return"] is not None)
                found.add(f"{envs:,} envs", sum(map(_proportional_bytes, run.processes())) / 1e6)
    return [found]


def _proportional_bytes(process: psutil.Process) -> int:
    try:
        return process.memory_full_info().pss
    except psutil.NoSuchProcess:
        return 0
