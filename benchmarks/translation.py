"""The return that a pixel policy loses on another look of its env, and regains through a translator.

python benchmarks/translation.py [LOOK ...]

For each of seeds 0 to 2, DQN learns examples/catch.py in the look "sim". `volery translate` then runs with its default
settings, on 100 unrelated episodes of each look. Each return is the mean of 200 episodes.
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

from catch import LOOKS  # noqa: E402

POLICY = (
    "dqn --env catch:Catch --steps 8000 --pixels.stack 1 --algo.encoder simple --algo.updates-per-step 0.25 "
    "--algo.batch-size 32 --algo.epsilon-steps 4000 --algo.n-step 3 --runtime inline --eval.every 0"
)


def measure(looks: list[str], seed: int, scratch: Path) -> None:
    policy = scratch / "policy"

    def in_look(look: str) -> tuple[object, ...]:
        return policy, "--env-kwargs", json.dumps({"look": look})

    def mean_return(look: str, *flags: object) -> float:
        return float(json.loads(volery("eval", *in_look(look), "--episodes", 200, "--json", *flags))["mean_return"])

    def frames(look: str, first_seed: int) -> Path:
        volery("record", *in_look(look), "--episodes", 100, "--seed", first_seed, "--out", scratch / look)
        return scratch / look

    volery("train", *POLICY.split(), "--seed", seed, "--run-dir", policy)
    at_home, target = mean_return("sim"), frames("sim", 10_000)
    for look in looks:
        run = scratch / f"{look}-to-sim"
        volery("translate", "--source", frames(look, 20_000), "--target", target, "--seed", seed, "--run-dir", run)
        away, translated = mean_return(look), mean_return(look, "--pixels.translator", run)
        regained = f"{(translated - away) / (at_home - away):.0%} regained" if at_home > away else "nothing lost"
        print(f"seed {seed}: sim {at_home:.3f}, {look} {away:.3f}, translated {translated:.3f}, {regained}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("looks", nargs="*", metavar="LOOK", default=["real"], help=", ".join(LOOKS))
    looks = parser.parse_args().looks
    for seed in range(3):
        with tempfile.TemporaryDirectory() as scratch:
            measure(looks, seed, Path(scratch))


if __name__ == "__main__":
    main()
