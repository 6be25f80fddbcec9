"""End-to-end SAC steps per second on HalfCheetah-v5, taken in turn with Stable-Baselines3; and the time to start.

python benchmarks/speed.py

Both use 2x256 networks, batches of 256 and one update a step, and are timed after their warm-up. Stable-Baselines3
is installed into an environment of its own under benchmarks/.peers, and tried at every thread count.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from commands import VOLERY

from volery.common import machine

ROOT = Path(__file__).parents[1]
WARMUP = 1_000

SB3 = """
import sys, time, torch, stable_baselines3
threads, warmup, steps = map(int, sys.argv[1:])
torch.set_num_threads(threads)
model = stable_baselines3.SAC("MlpPolicy", "HalfCheetah-v5", learning_starts=warmup, device="cpu", seed=0)
model.learn(warmup + 50)
started = time.perf_counter()
model.learn(steps, reset_num_timesteps=False)
print(stable_baselines3.__version__, steps / (time.perf_counter() - started))
"""

STAMPED_ENV = """
import pathlib, time, gymnasium as gym

class Stamped(gym.Wrapper):
    stamped = False

    def step(self, action):
        if not self.stamped:
            self.stamped = True
            pathlib.Path(f"stepped-{time.time()}").touch()
        return self.env.step(action)

def make():
    return Stamped(gym.make("HalfCheetah-v5"))
"""


def peer_python() -> Path:
    python = ROOT / "benchmarks" / ".peers" / "sb3" / "bin" / "python"
    if not python.exists():
        subprocess.run([sys.executable, "-m", "venv", python.parents[1]], check=True)
    packages = ["stable-baselines3", "gymnasium[mujoco]", "--constraint", str(ROOT / "constraints.txt")]
    subprocess.run([python, "-m", "pip", "install", "--quiet", *packages], check=True, capture_output=True)
    return python


def sb3_rate(python: Path, threads: int, steps: int) -> tuple[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        command = [python, "-c", SB3, str(threads), str(WARMUP), str(steps)]
        output = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stdout
    version, rate = output.split()[-2:]
    return f"Stable-Baselines3 {version}, {threads} threads", float(rate)


def volery_run(steps: int) -> tuple[float, float]:
    """Steps per second, and seconds from the command to the first step. All but the run's length are defaults."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "stamped.py").write_text(STAMPED_ENV)
        flags = f"--env stamped:make --preset mujoco --algo.warmup-steps {WARMUP} --steps {WARMUP + steps + 1_000}"
        started = time.time()
        subprocess.run(
            [*VOLERY, "train", "sac", *flags.split(), "--run-dir", "run"], cwd=folder, check=True, capture_output=True
        )
        first_step = min(float(path.name.removeprefix("stepped-")) for path in folder.glob("stepped-*"))
        rows = [json.loads(line) for line in (folder / "run" / "metrics.jsonl").read_text().splitlines()]
    # Counted in updates: the steps run a little ahead of them, and a step is not done until its update is.
    first, *_, last = (row for row in rows if 0 < row["updates"] < steps + 1_000)
    return (last["updates"] - first["updates"]) / (last["time"] - first["time"]), first_step - started


def summary(values: list[float], digits: int = 0) -> str:
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=6_000, help="timed in each of Volery's runs; a sixth for the peer")
    options = parser.parse_args()
    python, ours, starts = peer_python(), [], []
    peers: dict[str, list[float]] = {}
    for _ in range(options.rounds):
        rate, start = volery_run(options.steps)
        ours.append(rate)
        starts.append(start)
        for threads in (count for count in (1, 2, 4, 8) if count <= machine.cores()):
            label, rate = sb3_rate(python, threads, options.steps // 6)
            peers.setdefault(label, []).append(rate)
    for label, rates in {"Volery, through Ray": ours, **peers}.items():
        print(f"{label:40} {summary(rates)} steps/s")
    print(f"ratio to the best peer: {statistics.median(ours) / max(map(statistics.median, peers.values())):.2f}")
    print(f"from the command to the first env step: {summary(starts, 1)} s")


if __name__ == "__main__":
    main()
