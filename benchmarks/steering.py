"""Checks that curricula, searches, the zoo's entries, shared policies and diagnoses work, and what a callback costs.

python benchmarks/steering.py [PART ...]
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

from commands import VOLERY
from commands import volery as command

import volery
from volery.runs.folder import RunFolder
from volery.runs.history import read_rows
from volery.runs.trials import SearchRecord

EXAMPLES = Path(__file__).parents[1] / "examples"
sys.path.append(str(EXAMPLES))
os.environ["PYTHONPATH"] = os.pathsep.join([str(EXAMPLES), os.environ.get("PYTHONPATH", "")])

ACROBOT = {"normalize": True, "n_envs": 16, "n_timesteps": 1e6, "n_steps": 256, "gae_lambda": 0.94, "n_epochs": 4}
"""The zoo's entry for PPO, for which it publishes -73.5 ± 18.2."""


def train(scratch: Path, algorithm: str, env: Any, steps: int, **settings: Any) -> Any:
    folder = Path(tempfile.mkdtemp(dir=scratch))
    return volery.train(algorithm, env, steps=steps, run_dir=folder, **{"runtime": "inline"} | settings)


def show(text: str) -> None:
    print(f"result: {text}", flush=True)


def curriculum(scratch: Path) -> None:
    for callback in "curriculum:move_away", None:
        runs = [
            train(scratch, "ppo", "curriculum:Maze", 40_000, seed=seed, callback=callback, eval={"episodes": 100})
            for seed in range(3)
        ]
        show(f"success rates with the callback {callback}: {[run.eval_success_rate for run in runs]}")


def search(scratch: Path) -> None:
    arguments = ["sweep", str(EXAMPLES / "search.toml"), "--dir", str(scratch), "--parallel", "2"]
    with subprocess.Popen([*VOLERY, *arguments]) as first:
        while first.poll() is None and not ((record := SearchRecord.read(scratch)) and len(record.trials) > 7):
            time.sleep(1)
        first.kill()
    lines, record = command(*arguments).splitlines(), SearchRecord.read(scratch)
    assert record
    show(f"{len(record.trials)} trials, killed once: {Counter(trial.state for trial in record.trials)}")
    show("; ".join(line for line in lines if "on fresh seeds" in line))


def zoo(scratch: Path) -> None:
    (scratch / "ppo.yml").write_text(json.dumps({"Acrobot-v1": ACROBOT}))
    (scratch / "ppo.toml").write_text(
        command("config", "ppo", "--env", "Acrobot-v1", "--from-zoo", scratch / "ppo.yml")
    )
    volery.train(config=scratch / "ppo.toml", run_dir=scratch / "run", runtime="inline", eval={"every": 0})
    scores = volery.evaluate(scratch / "run", episodes=100)
    show(f"the zoo's PPO on Acrobot: {scores.mean_return:.1f} ± {scores.std_return:.1f} over 100 episodes")


def agents(scratch: Path) -> None:
    status = train(
        scratch,
        "ppo",
        "mpe2.simple_spread_v4:parallel_env",
        600_000,
        algo={"batch_size": 256, "learning_rate": 1e-3, "discount": 0.9},
    )
    command("report", status.run_dir, "--episodes", 200, "--baseline", "random", "--out", scratch / "report.html")
    show(" ".join((scratch / "report.csv").read_text().splitlines()))


SMALL = {"width": 64, "batch_size": 64}
BROKEN = {
    "no_improvement": ("dqn", "MountainCar-v0", 6_000, {"algo": SMALL}),
    "exploding_values": (
        "dqn",
        "CartPole-v1",
        10_000,
        {"algo": SMALL | {"target_interval": 1, "double": False, "learning_rate": 0.05, "n_step": 1}},
    ),
    "collapsed_entropy": ("ppo", "Pendulum-v1", 12_000, {"algo": {"initial_std": 1e-3, "round_steps": 512}}),
    "useless_critic": ("ppo", "CartPole-v1", 12_000, {"algo": {"value_weight": 0, "round_steps": 512}}),
    "saturated_actions": (
        "ddpg",
        "Pendulum-v1",
        6_000,
        {"algo": SMALL | {"policy_learning_rate": 1, "noise_std": 1e-3, "warmup_steps": 200}},
    ),
}
"""By the diagnosis that each should get."""
HEALTHY = [
    ("sac", "Pendulum-v1", 8_000, {"algo": SMALL}),
    ("td3", "Pendulum-v1", 12_000, {"algo": SMALL}),
    ("ddpg", "Pendulum-v1", 12_000, {"algo": SMALL}),
    ("sac", "turret:Turret", 4_000, {"algo": SMALL, "env_kwargs": {"step_seconds": 0}}),
    ("sac", "InvertedPendulum-v5", 6_000, {"algo": SMALL}),
    ("dqn", "CartPole-v1", 20_000, {}),
    ("ppo", "CartPole-v1", 60_000, {}),
    ("ppo", "Acrobot-v1", 60_000, {}),
    ("ppo", "Hopper-v5", 50_000, {}),
    ("reinforce", "CartPole-v1", 40_000, {}),
]


def diagnosis(scratch: Path) -> None:
    """It lists the signs at the end, and counts the warnings on the way."""
    for wanted, (algorithm, env, steps, settings) in [*BROKEN.items(), *(("healthy", each) for each in HEALTHY)]:
        status = train(scratch, algorithm, env, steps, eval={"every": steps // 5}, **settings)
        warnings = RunFolder(status.run_dir).log("supervisor").read_bytes().count(b"may not be learning")
        problems = [each.problem for each in status.diagnosis]
        show(f"{wanted}, {algorithm} on {env}: {problems}, {warnings} warnings, return {status.eval_return:.4g}")


def overhead(scratch: Path) -> None:
    """SAC on Ray, in turns without and with both. The start and the end of each run are left out."""
    os.environ["WANDB_MODE"] = "offline"
    rates: dict[bool, list[float]] = {False: [], True: []}
    for is_steered in False, True, True, False, False, True:
        extras = {"callback": lambda run: run.metrics.get("episode_return"), "track": "wandb"} if is_steered else {}
        settings = {"runtime": "ray", "actors": {"count": 1}, "eval": {"every": 0}, "stop": {"seconds": 50}} | extras
        status = train(scratch, "sac", "Pendulum-v1", 10**6, **settings)
        first, *_, last = [row for row in read_rows(RunFolder(status.run_dir).metrics) if row["updates"] > 500][:-1]
        rates[is_steered].append((last["env_steps"] - first["env_steps"]) / (last["time"] - first["time"]))
    ratio = statistics.fmean(rates[True]) / statistics.fmean(rates[False])
    show(f"steps/s with a callback and W&B: {ratio:.3f} of those without; {rates}")


PARTS = {part.__name__: part for part in (curriculum, search, zoo, agents, diagnosis, overhead)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    for name in parser.parse_args().parts or PARTS:
        with tempfile.TemporaryDirectory() as scratch:
            PARTS[name](Path(scratch))


if __name__ == "__main__":
    main()
