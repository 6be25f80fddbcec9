"""Checks every algorithm and translator on a GPU, and times SAC, DrQ-v2, SPR and PPO there. It needs no download.

python benchmarks/gpu.py [PART ...] [--device cuda]

Each part runs in a process of its own, so one that fails or hangs does not hide the others. The checks run side by
side, and the timings one after another. PPO is compared with rsl_rl if that is installed.
"""

import argparse
import contextlib
import importlib.util
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

HERE = Path(__file__).parent
os.environ["PYTHONPATH"] = os.pathsep.join([str(HERE.parent / "tests" / "support"), os.environ.get("PYTHONPATH", "")])
sys.path.append(str(HERE.parent / "tests" / "support"))

import numpy as np  # noqa: E402
import torch  # noqa: E402
from commands import service  # noqa: E402
from learning import batch_for, make_trainer, on_the_cpu_s_generator, state_of  # noqa: E402
from pictures import folder_of, painting_settings, plain_colours, squares  # noqa: E402
from toy_envs import Target, expert  # noqa: E402

import volery  # noqa: E402
from volery.common import machine  # noqa: E402
from volery.config.resolve import resolve  # noqa: E402
from volery.learner.algorithms import ALGORITHMS  # noqa: E402
from volery.learner.batch import Batch  # noqa: E402
from volery.learner.trainer import Trainer  # noqa: E402
from volery.learner.translation.algorithms import CycleGAN, Pix2Pix, picture_spec  # noqa: E402

PART_SECONDS, STOP_SECONDS, TIMED_SECONDS, ENVS = 120, 15, 6, 4096
_SMALL = {"warmup_steps": 200, "width": 64, "batch_size": 64}
_ACTOR_CRITIC = _SMALL | {"tau": 0.05}
_PIXELS = {"env": "pixel_envs:Recall", "pixels": {"stack": 2, "action_repeat": 1, "smallest_image": 8}}
_ON_POLICY = {"round_steps": 128, "learning_rate": 3e-3}
TASKS: dict[str, tuple[int, float, dict[str, Any]]] = {
    **dict.fromkeys(["sac", "ddpg", "td3"], (1500, -0.06, {"algo": _ACTOR_CRITIC})),
    **dict.fromkeys(["gail", "airl", "sqil"], (1500, -0.1, {"algo": _ACTOR_CRITIC | {"temperature": 0.1}})),
    "bc": (500, -0.06, {"algo": {"width": 64, "batch_size": 64}}),
    "iql": (1500, -0.06, {"algo": {"width": 64, "batch_size": 64}}),
    # The expert's rewards are nearly 0, and TD3+BC divides by the values' size.
    "td3bc": (1500, -0.06, {"algo": {"width": 64, "batch_size": 64, "value_weight": 0.01}}),
    **dict.fromkeys(["ppo", "appo"], (4000, -0.06, {"algo": _ON_POLICY})),
    "reinforce": (10_000, -0.1, {"algo": _ON_POLICY}),
    "dqn": (1500, -0.1, {"env": "toy_envs:Choice", "algo": _SMALL | {"learning_rate": 1e-3, "target_interval": 20}}),
    "spr": (1500, -0.2, _PIXELS | {"algo": _SMALL | {"updates_per_step": 0.5, "learning_rate": 1e-3, "jumps": 2}}),
    "paint": (2000, 0.75, {}),
    "drqv2": (
        2000,
        -0.2,
        _PIXELS
        | {
            "env_kwargs": {"continuous": True},
            "algo": _ACTOR_CRITIC | {"critic_learning_rate": 1e-3, "noise_steps": 1500, "encoder": "simple"},
        },
    ),
}
"""For each algorithm: its steps, the return that it must beat (the best is 0, or 1 for paint), and its settings."""
TRANSLATORS: dict[str, tuple[type[volery.Algorithm], dict[str, Any]]] = {
    "cyclegan-local": (CycleGAN, {"generator": "local"}),
    "cyclegan-resnet": (CycleGAN, {"generator": "resnet", "blocks": 1}),
    "pix2pix": (Pix2Pix, {}),
}
TIMED: dict[str, dict[str, Any]] = {
    "sac": {"env": "synthetic_envs:Noise"},
    "drqv2": {"env": "synthetic_envs:Noise", "env_kwargs": '{"image": [84, 84, 3]}', "replay.capacity": 50_000},
    "spr": {
        "env": "synthetic_envs:Noise",
        "env_kwargs": '{"image": [84, 84], "choices": 7}',
        "replay.capacity": 100_000,
    },
    "ppo": {"env": "synthetic_envs:Reach", "presets": "parallel", "actors.envs": ENVS},
}


def check(name: str, device: str) -> str:
    torch.set_num_threads(1)
    return f"{agreement(name, device)}; {learning(name, device)}"


def check_translator(name: str, device: str) -> str:
    """It must turn white squares on black into red ones on grey, with less error than the best constant picture."""
    algorithm, settings = TRANSLATORS[name]
    algo, paired = settings | {"channels": 8, "discriminator_halvings": 1}, algorithm is Pix2Pix
    agrees = agreement(algorithm, device, spec=picture_spec((16, 16)), **algo)
    red: dict[str, Any] = {"colour": (220, 30, 30), "background": 90}
    with tempfile.TemporaryDirectory() as scratch:
        status = volery.translate(
            folder_of(Path(scratch, "white"), squares(40)),
            folder_of(Path(scratch, "red"), squares(40, seed=int(not paired), **red)),
            run_dir=Path(scratch, "run"),
            paired=paired,
            steps=400,
            algo=algo | {"learning_rate": 2e-3},
            learner={"device": device, "threads": 1},
        )
        translated, wanted = volery.load_translator(status.run_dir)(squares(seed=5)), squares(seed=5, **red).astype(int)
    error = np.abs(translated - wanted).mean() / np.abs(np.median(wanted, axis=0) - wanted).mean()
    assert error < 0.7, f"its error is {error:.0%} of a constant picture's"
    return f"{agrees}; learns an error that is {error:.0%} of a constant picture's"


def agreement(name: str | type[volery.Algorithm], device: str, **settings: Any) -> str:
    """Three fp32 updates with the same random numbers. The error is relative to how far the weights moved."""
    torch.backends.cudnn.allow_tf32 = False
    weights = []
    for each in "cpu", device:
        trainer = make_trainer(name, device=each, capture=False, **settings)
        before = state_of(trainer)
        with on_the_cpu_s_generator():
            for number in range(3):
                trainer.update(batch_for(trainer, number), 0.0)
        moved = [
            (x - before[key]).flatten().cpu() for key, x in trainer.algorithm.named_parameters(remove_duplicate=False)
        ]
        weights.append(torch.cat(moved).detach())
    error = float((weights[0] - weights[1]).norm() / weights[0].norm())
    assert error < 0.05, f"its update differs from the CPU's by {error:.1%}"
    return f"within {error:.2%} of the CPU's update"


def learning(name: str, device: str) -> str:
    steps, bar, settings = TASKS[name]
    with tempfile.TemporaryDirectory() as scratch:
        demos = (
            {"demos": expert(Target(), Path(scratch, "demos.npz"))}
            if name in ("gail", "airl", "sqil", "bc", "iql", "td3bc")
            else {}
        )
        if name == "paint":
            settings = painting_settings(plain_colours(Path(scratch, "pictures")))
        common = {
            "env": "toy_envs:Target",
            "runtime": "inline",
            "eval": {"episodes": 50},
            "learner": {"device": device},
        }
        status = volery.train(name, steps=steps, run_dir=Path(scratch, "run"), **common | settings | demos)
    assert status.eval_return is not None
    assert status.eval_return > bar, f"it returns {status.eval_return:.3f}, and should beat {bar}"
    return f"learns a return of {status.eval_return:.3f}"


def timed_settings(name: str, device: str) -> dict[str, Any]:
    on_device = {"env_kwargs": json.dumps({"device": device})} if name == "ppo" else {"actors.count": 2}
    return TIMED[name] | on_device | {"learner.device": device, "eval.every": 0, "steps": 10**10}


def bare(name: str, device: str) -> str:
    """The update alone, on one batch that is on the device already."""
    experiment = resolve({"algorithm": name} | timed_settings(name, device))
    config = experiment.config
    trainer = Trainer(experiment.algorithm, config.algo, experiment.spec, config.learner, 0)
    trainer.spec, trainer.config = experiment.spec, config.algo  # as `batch_for` wants them
    batch: Batch = batch_for(trainer, 0, size=config.algo.samples_per_update)
    for _ in range(4):
        trainer.update(batch, 0.0)
    trainer.metrics()  # waits for the device
    started, updates = time.perf_counter(), 0
    while (seconds := time.perf_counter() - started) < TIMED_SECONDS / 2:
        for _ in range(8):
            trainer.update(batch, 0.0)
        trainer.metrics()
        updates += 8
    captured = type(trainer.execute).__name__ == "CapturedUpdate"
    return f"{updates / seconds:,.1f} updates/s, {'captured' if captured else 'eager'} in {trainer.backend.dtype}"


def end_to_end(name: str, device: str) -> str:
    with service(
        name,
        *(
            f"--{key.replace('presets', 'preset').replace('_', '-')}={x}"
            for key, x in timed_settings(name, device).items()
        ),
    ) as run:
        run.wait_for(lambda status: status["updates"] > 10)
        steps, updates = run.rates(TIMED_SECONDS)
    return f"{steps:,.0f} steps/s and {updates:,.1f} updates/s, through Ray"


def rsl_rl(device: str) -> str:
    arguments = {"envs": ENVS, "widths": [256] * 3, "device": device, "threads": 4, "seconds": TIMED_SECONDS}
    command = [sys.executable, HERE / "peers" / "run_rsl_rl.py", json.dumps(arguments)]
    result = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.splitlines()[-1])
    return f"{result['rate']:,.0f} steps/s in version {result['version']}"


CHECKS: dict[str, Callable[[str], str]] = {f"check-{name}": partial(check, name) for name in ALGORITHMS}
CHECKS |= {f"check-{name}": partial(check_translator, name) for name in TRANSLATORS}
TIMINGS = {
    f"{kind.__name__.replace('_', '-')}-{name}": partial(kind, name) for name in TIMED for kind in (bare, end_to_end)
}
PARTS = CHECKS | TIMINGS | ({"rsl-rl-ppo": rsl_rl} if importlib.util.find_spec("rsl_rl") else {})


def run_part(name: str, device: str) -> bool:
    command = [sys.executable, __file__, name, "--device", device, "--in-this-process"]
    with tempfile.TemporaryFile("w+") as output, subprocess.Popen(command, stdout=output, stderr=output) as process:
        try:
            process.wait(PART_SECONDS)
        except subprocess.TimeoutExpired:
            process.send_signal(signal.SIGINT)  # so that it stops the run that it has started
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(STOP_SECONDS)
            process.kill()
            process.wait()
        output.seek(0)
        lines = output.read().splitlines()
    shown = lines[-1] if process.returncode == 0 else "\n    ".join(["FAILED", *lines[-25:]])
    print(f"{name:22}{shown}", flush=True)
    return process.returncode == 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--in-this-process", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"there is no part {min(unknown)}")
    if options.device != "cpu" and not torch.cuda.is_available():
        parser.error("torch sees no GPU")
    if options.in_this_process:
        print(PARTS[options.parts[0]](options.device))
        return
    started, names = time.monotonic(), options.parts or list(PARTS)
    hardware = "CPU" if options.device == "cpu" else torch.cuda.get_device_name()
    print(f"{hardware}, {machine.cores()} cores, torch {torch.__version__}", flush=True)
    with ThreadPoolExecutor(machine.cores()) as pool:
        passed = list(pool.map(partial(run_part, device=options.device), [name for name in names if name in CHECKS]))
    passed += [run_part(name, options.device) for name in names if name not in CHECKS]
    print(f"{sum(passed)} of {len(passed)} parts passed in {time.monotonic() - started:.0f} s")
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
