"""The final policy's mean return over 100 episodes, trained through Ray with 2 actors and 2 shards, for seeds 0 to 2.

python benchmarks/scores.py [CASE ...]
"""

import argparse
import statistics
import tempfile
from pathlib import Path

from commands import mean_return, volery

CASES = {
    "sac-pendulum": ("sac", "Pendulum-v1", 10_000),
    "ddpg-pendulum": ("ddpg", "Pendulum-v1", 20_000),
    "td3-pendulum": ("td3", "Pendulum-v1", 20_000),
    "sac-halfcheetah": ("sac", "HalfCheetah-v5", 100_000),
    "dqn-cartpole": ("dqn", "CartPole-v1", 100_000),
}


def score(algorithm: str, env: str, steps: int, seed: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        layout = ("--actors.count", 2, "--replay.shards", 2, "--eval.every", 0)
        volery("train", algorithm, "--env", env, "--steps", steps, "--seed", seed, "--run-dir", folder, *layout)
        return mean_return(Path(folder))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    for case in parser.parse_args().cases or CASES:
        scores = [score(*CASES[case], seed) for seed in range(3)]
        each = ", ".join(f"{value:,.0f}" for value in scores)
        print(f"{case} at {CASES[case][2]:,} steps: median {statistics.median(scores):,.0f} ({each})", flush=True)


if __name__ == "__main__":
    main()
