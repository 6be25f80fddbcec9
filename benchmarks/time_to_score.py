"""Wall time from the command to a mean return, over 5 episodes every 5,000 steps. Round N has the seed N.

Evaluations are not counted: Volery saves its policy every second, and is paused while the first past the mark plays.
"""

import math
import time
from typing import Any

import peers
from commands import service
from figures import Comparison

from volery.common import machine
from volery.runs.folder import RunFolder
from volery.runs.manifest import Manifest
from volery.tools.evaluate import evaluate
from volery.tools.players import open_player

ROUNDS_OF_32 = {"train_freq": 32, "gradient_steps": 32}
TUNED = ROUNDS_OF_32 | {"learning_rate": 1e-3, "batch_size": 128, "policy_delay": 2, "tau": 0.01}
TUNED |= {"learning_starts": 5_000, "policy_kwargs": {"layer_norm": True}}
LIKE_FAST = {
    "train_freq": 16,
    "gradient_steps": 32,
    "n_steps": 2,
    "policy_delay": 2,
    "learning_rate": 3e-3,
    "tau": 0.03,
}
LIKE_FAST |= {"learning_starts": 1_000, "policy_kwargs": {"net_arch": [128, 128]}}
"""With 8 envs and normalised observations, the settings of `--preset fast`."""
EVERY, EPISODES = 5_000, 5


def ours(env: str, score: float, seed: int, limit_seconds: float) -> float:
    flags = "--preset", "fast", "--learner.device", "cpu", "--eval.every", 0, "--checkpoint.every-seconds", 1
    started, curve, due = time.time(), [(0.0, -math.inf)], EVERY
    with service("sac", "--env", env, "--seed", seed, *flags) as run:
        folder = RunFolder(run.folder)
        while curve[-1][1] < score and curve[-1][0] < limit_seconds:
            run.wait_for(lambda status: status["env_steps"] >= due)  # noqa: B023
            while not (saved := Manifest.read(folder).checkpoints) or saved[-1].env_steps < due:
                time.sleep(0.1)
            with run.paused():
                paused = time.time()
                curve.append((paused - started, evaluate(open_player(folder.path), EPISODES, seed).mean_return))
                started += time.time() - paused
            due = saved[-1].env_steps - saved[-1].env_steps % EVERY + EVERY
    return _first(curve[1:], score, limit_seconds)


def sbx(
    env: str, score: float, seed: int, limit_seconds: float, settings: dict[str, Any], **more: Any
) -> tuple[str, float]:
    peers.python("sbx")
    until = {"score": score, "started": time.time(), "limit_seconds": limit_seconds}
    arguments = {"env": env, "settings": settings | {"seed": seed}, "threads": machine.cores(), "until": until}
    result = peers.run("sbx", "run_baselines.py", library="sbx", **arguments, **more)
    return f"SBX {result['version']}", _first(result["curve"], score, limit_seconds)


def _first(curve: list[tuple[float, float]], score: float, limit_seconds: float) -> float:
    print("  " + ", ".join(f"{mean:,.0f} at {seconds:.0f} s" for seconds, mean in curve), flush=True)
    return next((seconds for seconds, mean in curve if mean >= score and seconds <= limit_seconds), math.inf)


def _comparison(title: str, limit_seconds: float) -> Comparison:
    return Comparison(title, "s", lower_is_better=True, note=f"A run is given up after {limit_seconds} s.")


def compare(env: str, score: float, limit_seconds: float, rounds: int) -> list[Comparison]:
    found = _comparison(f"Time to a return of {score:,} on {env}", limit_seconds)
    for seed in range(rounds):
        found.add("Volery, --preset fast", ours(env, score, seed, limit_seconds))
        name, seconds = sbx(env, score, seed, limit_seconds, TUNED)
        found.add(f"{name}, tuned", seconds)
    return [found]


def sbx_defaults(env: str, score: float, limit_seconds: float, rounds: int) -> list[Comparison]:
    """Apart from the others, as it takes much longer."""
    found = _comparison(f"Time to a return of {score:,} on {env}, against SBX untuned", limit_seconds)
    for seed in range(rounds):
        found.add("Volery, --preset fast", ours(env, score, seed, limit_seconds))
        name, seconds = sbx(env, score, seed, limit_seconds, ROUNDS_OF_32)
        found.add(f"{name}, defaults in rounds of 32", seconds)
    return [found]


def same_settings(env: str, score: float, limit_seconds: float, rounds: int) -> list[Comparison]:
    """Tells the share of the settings in Volery's lead from that of the system."""
    found = _comparison(f"Time to a return of {score:,} on {env}, with the same settings", limit_seconds)
    for seed in range(rounds):
        found.add("Volery, --preset fast", ours(env, score, seed, limit_seconds))
        name, seconds = sbx(env, score, seed, limit_seconds, LIKE_FAST, normalized_envs=8)
        found.add(f"{name}, with the settings of --preset fast", seconds)
    return [found]
