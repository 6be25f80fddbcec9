"""Offline RL on HalfCheetah data of mixed quality, and going on online from it.

python benchmarks/offline.py DIR [bc] [iql] [td3bc] [iql-online] [td3bc-online] [--seeds 0 1 2]

SAC trains for 100,000 steps. Its policy at every 10,000th plays 10 episodes with action noise of 0.1, which gives
100,000 steps. Each algorithm learns from them for 30,000 updates, without the environment, and plays 20 episodes. The
online ones go on for 10,000 steps, and play 10 episodes at every 1,000th. The first of those policies is the
pretrained one. What DIR holds already is not made again.
"""

import argparse
from pathlib import Path

import gymnasium as gym
import numpy as np
from commands import volery

from volery import evaluate, load_policy

ENV, UPDATES = "HalfCheetah-v5", 30_000
BEHAVIOUR = f"sac --env {ENV} --preset fast --steps 100000 --checkpoint.policy-every 10000 --eval.every 0"
NAMES = "bc", "iql", "td3bc", "iql-online", "td3bc-online"


def train(folder: Path, *arguments: object) -> None:
    volery("train", *arguments, "--runtime", "inline", "--run-dir", folder, "--resume-if-present")


def record(run: Path, file: Path) -> None:
    env, rng, steps = gym.make(ENV), np.random.default_rng(0), []
    for kept in range(10_000, 100_001, 10_000):
        policy = load_policy(run, kept)
        for _ in range(10):
            observation, truncated = env.reset(seed=int(rng.integers(2**31)))[0], False
            while not truncated:
                action = np.clip(policy.act(observation) + rng.normal(0, 0.1, 6), -1, 1).astype(np.float32)
                following, reward, terminated, truncated, _ = env.step(action)
                steps.append((observation, action, reward, following, terminated, truncated))
                observation = following
    names = "observations", "actions", "rewards", "next_observations", "terminated", "truncated"
    np.savez(file, **{name: np.array(column) for name, column in zip(names, zip(*steps, strict=True), strict=True)})


def measure(name: str, seed: int, data: Path) -> str:
    algorithm, is_online, _ = name.partition("-online")
    run = data.with_name(f"{name}-{seed}")
    shared = algorithm, "--demos", data, "--seed", seed, "--eval.every", 0
    if not is_online:
        train(run, *shared, "--steps", UPDATES)
        return f"{evaluate(run, ENV, 20).mean_return:,.0f}"
    online = "--env", ENV, "--algo.pretrain-updates", UPDATES, "--steps", 10_000, "--checkpoint.policy-every", 1_000
    train(run, *shared, *online)
    return ", ".join(f"{evaluate(run, policy=steps).mean_return:,.0f}" for steps in range(1_000, 10_001, 1_000))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dir", type=Path)
    parser.add_argument("names", nargs="*", default=NAMES)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    options = parser.parse_args()
    if not (data := options.dir.absolute() / "mixed.npz").exists():
        train(options.dir / "behaviour", *BEHAVIOUR.split())
        record(options.dir / "behaviour", data)
    returns = np.load(data)["rewards"].reshape(10, 10, -1).sum(axis=2)
    print(f"data: mean {returns.mean():,.0f}; by policy {returns.mean(axis=1).round().tolist()}", flush=True)
    for seed in options.seeds:
        for name in options.names:
            print(f"{name}, seed {seed}: {measure(name, seed, data)}", flush=True)


if __name__ == "__main__":
    main()
