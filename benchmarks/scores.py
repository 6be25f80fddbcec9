"""The final policy's mean return over 100 episodes, trained through Ray with 2 actors and 2 shards, for seeds 0 to 2.

python benchmarks/scores.py [--parallel N] [CASE ...]

Imitation learns from 20 episodes of the first seed of sac-pendulum.
"""

import argparse
import statistics
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from commands import mean_return, volery

CASES = {
    "sac-pendulum": "sac --env Pendulum-v1 --steps 1e4",
    "ddpg-pendulum": "ddpg --env Pendulum-v1 --steps 2e4",
    "td3-pendulum": "td3 --env Pendulum-v1 --steps 2e4",
    "sac-halfcheetah": "sac --env HalfCheetah-v5 --steps 1e5",
    "dqn-cartpole": "dqn --env CartPole-v1 --steps 1e5",
    "ppo-cartpole": "ppo --env CartPole-v1 --steps 1e5",
    "ppo-halfcheetah-1": "ppo --env HalfCheetah-v5 --steps 1e6 --actors.count 1",
    "ppo-halfcheetah-4": "ppo --env HalfCheetah-v5 --steps 1e6 --actors.count 4",
    "appo-cartpole": "appo --env CartPole-v1 --steps 1e5",
    "appo-halfcheetah": "appo --env HalfCheetah-v5 --steps 1e6",
    "impala-cartpole": "appo --preset impala --env CartPole-v1 --steps 3e5",
    "reinforce-cartpole": "reinforce --env CartPole-v1 --steps 1e5",
    **{name: f"{name} --env Pendulum-v1 --steps 1e4 --demos DEMOS" for name in ("gail", "airl", "sqil", "bc")},
}


def score(case: str, seed: int, scratch: Path) -> float:
    folder, layout = scratch / f"{case}-{seed}", ("--actors.count", 2, "--replay.shards", 2, "--eval.every", 0)
    algorithm, *flags = (scratch / "demos" if word == "DEMOS" else word for word in CASES[case].split())
    volery("train", algorithm, *layout, *flags, "--seed", seed, "--run-dir", folder, "--resume-if-present")
    return mean_return(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--parallel", type=int, default=1, help="runs at a time")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(options.parallel) as pool:
        cases, folder = options.cases or list(CASES), Path(scratch)
        if any("DEMOS" in CASES[case] for case in cases):
            print(f"the expert: {score('sac-pendulum', 0, folder):,.0f}", flush=True)
            volery("record", folder / "sac-pendulum-0", "--episodes", 20, "--seed", 1000, "--out", folder / "demos")
        for case, runs in {
            case: [pool.submit(score, case, seed, folder) for seed in range(3)] for case in cases
        }.items():
            scores = [run.result() for run in runs]
            print(
                f"{case}: median {statistics.median(scores):,.0f} ({', '.join(f'{s:,.0f}' for s in scores)})",
                flush=True,
            )


if __name__ == "__main__":
    main()
