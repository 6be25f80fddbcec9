"""The estimate of a run's memory beside its measured peak. Linux only.

python benchmarks/memory.py sac --env Pendulum-v1 --steps 1500 --actors.count 2      # every flag needs a value
"""

import contextlib
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from commands import VOLERY

from volery.config.memory.estimate import MemoryEstimator
from volery.runs.experiments import new_experiment


def held_bytes(process: psutil.Process, kind: str) -> int:
    with contextlib.suppress(OSError):
        for line in Path(f"/proc/{process.pid}/status").read_text().splitlines():
            if line.startswith(kind):
                return int(line.split()[1]) * 1024
    return 0


def peak_bytes(arguments: list[str]) -> int:
    """Of all its processes, without the files that they map, which the kernel can drop."""
    peak = 0
    with tempfile.TemporaryDirectory() as folder:
        run = psutil.Popen([*VOLERY, "train", *arguments, f"--run-dir={folder}"], stdout=subprocess.DEVNULL)
        while run.poll() is None:
            processes = [run, *run.children(recursive=True)]
            shared = max(held_bytes(process, "RssShmem") for process in processes)
            peak = max(peak, shared + sum(held_bytes(process, "RssAnon") for process in processes))
            time.sleep(0.03)
    if run.returncode:
        raise SystemExit("the run failed")
    return peak


def main(arguments: list[str]) -> None:
    algorithm, *flags = arguments
    settings = {flag.removeprefix("--"): value for flag, value in zip(flags[::2], flags[1::2], strict=True)}
    experiment = new_experiment({"algorithm": algorithm} | settings)
    estimate = held_bytes(psutil.Process(), "RssAnon") + MemoryEstimator().estimate(experiment).bytes
    peak = peak_bytes(arguments)
    print(f"estimate {estimate / 1e6:,.0f} MB, peak {peak / 1e6:,.0f} MB, ratio {estimate / peak:.2f}")


if __name__ == "__main__":
    main(sys.argv[1:])
