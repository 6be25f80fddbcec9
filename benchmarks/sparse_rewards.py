"""Learning from sparse rewards: with hindsight, with demonstrations, and with interventions.

python benchmarks/sparse_rewards.py [her] [plain] [sac] [rlpd] [interventions] [--seeds 0 1 2] [options]

her and plain train SAC on FetchReach for 10,000 steps, with and without --algo.her. They need the extra robotics. The
others train on examples/peg.py until a kept policy succeeds in 90 of 100 episodes. rlpd has 20 demonstrations, and
interventions has the scripted helper too. The last policy then plays 100 other episodes.
"""

import argparse
import contextlib
import io
import sys
import tempfile
from pathlib import Path
from typing import Any

import volery

sys.path.append(str(Path(__file__).parents[1] / "examples"))

from peg import demonstrate

FETCH = {"env": "FetchReach-v4", "steps": 10_000}
PEG = {"env": "peg:Peg", "actors.count": 1, "actors.max_lag": 20}  # so that no steps are taken ahead of their updates
RLPD = PEG | {"preset": "rlpd", "steps": 5_000, "checkpoint.policy_every": 50}
RUNS: dict[str, dict[str, Any]] = {
    "her": FETCH | {"algo.her": True},
    "plain": FETCH,
    "sac": PEG | {"steps": 40_000, "checkpoint.policy_every": 500},
    "rlpd": RLPD,
    "interventions": RLPD | {"intervention_key": "executed"},
}


def measure(name: str, seed: int, axes: int, width: int, episodes: int, scratch: Path) -> str:
    settings, run, rates = RUNS[name] | {"seed": seed, "runtime": "inline", "eval.every": 0}, scratch / "run", {}
    settings["algo.width"] = width
    if settings["env"] == PEG["env"]:
        settings["env_kwargs"] = {"axes": axes, "helper": "intervention_key" in settings}
    if "preset" in settings and episodes:
        demonstrate(demos := str(scratch / "demos.npz"), episodes, seed, axes)
        settings["demos"] = demos

    def score_kept_policies(handle: Any) -> None:
        for steps in sorted({int(file.stem) for file in run.glob("policy/[1-9]*.safetensors")} - rates.keys()):
            rates[steps] = volery.evaluate(run, episodes=100, seed=10**6, policy=steps).success_rate
            print(f"{name}, seed {seed}: {rates[steps]:.0%} at {steps:,}", file=sys.stderr)
            if rates[steps] >= 0.9:
                handle.stop()

    with contextlib.redirect_stdout(io.StringIO()):
        volery.train("sac", run_dir=run, callback=score_kept_policies, **settings)
    reached = "".join(f"90% after {steps:,} steps, " for steps in [x for x, rate in rates.items() if rate >= 0.9][:1])
    return f"{reached}{volery.evaluate(run, episodes=100).success_rate:.0%} at the end"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=list(RUNS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--axes", type=int, default=1, help="of the peg's table")
    parser.add_argument("--width", type=int, default=256, help="of the networks")
    parser.add_argument("--demos", type=int, default=20, help="how many episodes are demonstrated")
    options = parser.parse_args()
    for seed in options.seeds:
        for name in options.names:
            with tempfile.TemporaryDirectory() as scratch:
                result = measure(name, seed, options.axes, options.width, options.demos, Path(scratch))
                print(f"{name}, seed {seed}: {result}", flush=True)


if __name__ == "__main__":
    main()
