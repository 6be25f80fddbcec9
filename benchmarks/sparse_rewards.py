"""Learning from sparse rewards: with hindsight, with demonstrations, and with interventions.

python benchmarks/sparse_rewards.py [her] [plain] [sac] [rlpd] [interventions] [--seeds 0 1 2]

her and plain train SAC on FetchReach for 20,000 steps, with and without --algo.her, and print the success rate over 100
episodes. They need the extra robotics. The others train on examples/peg.py, and print the steps after which the policy
first succeeds in 90 of 100 episodes. rlpd has 20 demonstrations, and interventions has the scripted helper too.
"""

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path

from commands import volery

EXAMPLES = str(Path(__file__).parents[1] / "examples")
sys.path.append(EXAMPLES)
os.environ["PYTHONPATH"] = os.pathsep.join([EXAMPLES, os.environ.get("PYTHONPATH", "")])

from peg import demonstrate  # noqa: E402

FETCH = "sac --env FetchReach-v4 --steps 20000 --eval.every 0"
# With a lag of 20 updates, no run collects steps ahead of the updates for them.
PEG = "sac --env peg:Peg --eval.episodes 100 --stop.success-rate 0.9 --actors.count 1 --actors.max-lag 20"
RLPD = f"{PEG} --preset rlpd --demos {{demos}} --steps 5000 --eval.every 50"
RUNS = {
    "her": f"{FETCH} --algo.her",
    "plain": FETCH,
    "sac": f"{PEG} --steps 30000 --eval.every 500",
    "rlpd": RLPD,
    "interventions": RLPD + ' --intervention-key executed --env-kwargs {{"helper":true}}',
}


def measure(name: str, seed: int, scratch: Path) -> str:
    demonstrate(demos := str(scratch / "demos.npz"), seed=seed)
    run = scratch / "run"
    volery("train", *RUNS[name].format(demos=demos).split(), "--seed", seed, "--runtime", "inline", "--run-dir", run)
    final = json.loads(volery("eval", run, "--episodes", 100, "--json"))["success_rate"]
    rows = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    reached = next((row["eval_env_steps"] for row in rows if row.get("eval_success_rate", 0) >= 0.9), None)
    return f"{final:.0%} at the end" + (f", 90% after {reached:,.0f} steps" if reached else "")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=list(RUNS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    options = parser.parse_args()
    for seed in options.seeds:
        for name in options.names:
            with tempfile.TemporaryDirectory() as scratch:
                print(f"{name}, seed {seed}: {measure(name, seed, Path(scratch))}", flush=True)


if __name__ == "__main__":
    main()
