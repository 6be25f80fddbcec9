"""Wall time from the command to a mean return, over 5 episodes every 5,000 steps. Round N has the seed N.

SBX's evaluations are not counted. Volery's run beside its training, and the last one is counted whole.
"""

import json
import math
import time
from typing import Any

import peers
from commands import service
from figures import Comparison

from volery.common import machine

ROUNDS_OF_32 = {"train_freq": 32, "gradient_steps": 32}
TUNED = ROUNDS_OF_32 | {"learning_rate": 1e-3, "batch_size": 128, "policy_delay": 2, "tau": 0.01}
TUNED |= {"learning_starts": 5_000, "policy_kwargs": {"layer_norm": True}}
LIMIT_SECONDS = 480


def ours(env: str, score: float, seed: int, *flags: str) -> float:
    started = time.time()
    with service("sac", "--env", env, "--seed", seed, "--eval.every", 5_000, "--eval.episodes", 5, *flags) as run:
        run.wait_for(lambda now: (now.get("eval_return") or 0) >= score or now["time"] > started + LIMIT_SECONDS)
        time.sleep(0.5)
        rows = [json.loads(line) for line in (run.folder / "metrics.jsonl").read_text().splitlines()]
    return _first([(row["time"] - started, row["eval_return"]) for row in rows if "eval_return" in row], score)


def sbx(env: str, score: float, seed: int, settings: dict[str, Any]) -> tuple[str, float]:
    peers.python("sbx")
    until = {"score": score, "started": time.time(), "limit_seconds": LIMIT_SECONDS}
    arguments = {"env": env, "settings": settings | {"seed": seed}, "threads": machine.cores(), "until": until}
    result = peers.run("sbx", "run_baselines.py", library="sbx", **arguments)
    return f"SBX {result['version']}", _first(result["curve"], score)


def _first(curve: list[tuple[float, float]], score: float) -> float:
    print("  " + ", ".join(f"{mean:,.0f} at {seconds:.0f} s" for seconds, mean in curve), flush=True)
    return next((seconds for seconds, mean in curve if mean >= score and seconds <= LIMIT_SECONDS), math.inf)


def _comparison(title: str) -> Comparison:
    return Comparison(title, "s", lower_is_better=True, note=f"A run is given up after {LIMIT_SECONDS} s.")


def compare(env: str, score: float, rounds: int) -> list[Comparison]:
    found = _comparison(f"Time to a return of {score:,} on {env}")
    for seed in range(rounds):
        found.add("Volery, --preset fast", ours(env, score, seed, "--preset", "fast", "--learner.device", "cpu"))
        name, seconds = sbx(env, score, seed, TUNED)
        found.add(f"{name}, tuned", seconds)
    return [found]


def sbx_defaults(env: str, score: float, rounds: int) -> list[Comparison]:
    """Apart from the others, as it takes much longer."""
    found = _comparison(f"The same on {env}, untuned")
    for seed in range(rounds):
        name, seconds = sbx(env, score, seed, ROUNDS_OF_32)
        found.add(f"{name}, defaults in rounds of 32", seconds)
    return [found]
