"""Steps per second of one actor, with the log on and no updates, against the same envs and policy in a bare loop."""

import time

import gymnasium as gym
import numpy as np
import torch
from commands import service
from figures import Comparison

from volery.common import machine
from volery.common.agent import Explore
from volery.config.experiment import Experiment
from volery.config.resolve import resolve
from volery.learner.agent import TorchAgent

CASES = {"CartPole-v1": "dqn", "HalfCheetah-v5": "sac", "ALE/Assault-v5": "dqn"}
ENVS, SECONDS = (1, 16), 4


def bare_rate(experiment: Experiment) -> float:
    """Nothing is checked, recorded or sent. As in a run, a call that only resets an env is not a step."""
    count, spec = experiment.config.actors.envs, experiment.spec
    agent, explore = (
        TorchAgent(experiment.algorithm, experiment.config.algo, spec),
        Explore(np.random.default_rng(0), 0, 0),
    )
    first = experiment.env_factory.make(count, training=True)
    is_vector = isinstance(first, gym.vector.VectorEnv)
    envs = [first] if is_vector else [first, *(experiment.env_factory.make(1) for _ in range(count - 1))]
    obs = first.reset(seed=0)[0] if is_vector else np.array([env.reset(seed=0)[0] for env in envs], np.float32)
    ended, steps, started = np.zeros(count, bool), 0, time.perf_counter()
    while (seconds := time.perf_counter() - started) < SECONDS:
        actions = agent.act({"obs": obs}, ended, explore)
        if is_vector:
            steps += count - np.count_nonzero(ended)
            obs, _, terminated, truncated, _ = first.step(actions)
            ended = terminated | truncated
            continue
        steps += count
        for index, env in enumerate(envs):
            obs[index], _, terminated, truncated, _ = env.step(actions[index])
            ended[index] = terminated or truncated
            if ended[index]:
                obs[index] = env.reset()[0]
    return steps / seconds


def one_actor(env: str, algorithm: str, count: int, rounds: int) -> Comparison:
    torch.set_num_threads(1)
    machine.keep_freed_memory()
    settings = {"env": env, "steps": 10**9, "actors.count": 1, "actors.envs": count, "eval.every": 0}
    settings |= {"algo.updates_per_step": 1e-9, "algo.warmup_steps": 0, "replay.capacity": 200_000}
    experiment = resolve({"algorithm": algorithm} | settings)
    comparison = Comparison(f"Collecting {env}, {count:,} at a time", "steps/s")
    with service(algorithm, *(f"--{key}={value}" for key, value in settings.items())) as run:
        run.wait_for(lambda status: status["env_steps"])
        for _ in range(rounds):
            comparison.add("One actor", run.rate("env_steps", SECONDS))
            with run.paused():
                comparison.add("A bare loop", bare_rate(experiment))
    return comparison


def compare(rounds: int) -> list[Comparison]:
    return [one_actor(env, algorithm, count, rounds) for env, algorithm in CASES.items() for count in ENVS]
