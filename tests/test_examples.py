"""The user's own environment, algorithm and network, as `examples/` has them."""

import itertools
import json
import subprocess
import sys
from pathlib import Path

import pytest
from inline import BATCHED
from soft_q import SoftQ
from toy_envs import Choice

import volery
from volery.cli.main import main
from volery.config.grid import read_grid
from volery.config.resolve import resolve
from volery.tools.report.statistics import RANDOM_AND_HUMAN

EXAMPLES = Path(__file__).parents[1] / "examples"

SCRIPT = """
import asyncio, sys, volery

sys.executable = sys.argv[2]  # for Ray's processes

async def cell():  # as in a notebook, an event loop is running
    small = {"steps": 150, "actors": {"count": 1}, "eval": {"every": 0}}
    algo = {"warmup_steps": 100, "batch_size": 8, "network": "keypoints:Keypoints", "points": 2}
    first = volery.train("soft_q:SoftQ", "CartPole-v1", run_dir=sys.argv[1] + "/first", algo=algo, **small)
    fast = {"step_seconds": 0}
    second = volery.train("sac", "turret:Turret", run_dir=sys.argv[1] + "/second", env_kwargs=fast, algo=algo, **small)
    print("RESULT", [(run.state, run.updates, sum(role.restarts for role in run.roles)) for run in (first, second)])

asyncio.run(cell())
"""


def test_an_algorithm_s_and_a_network_s_settings_become_flags(capsys):
    assert main(["train", "soft_q:SoftQ", "--algo.network", "keypoints:Keypoints", "--help"]) == 0
    printed = capsys.readouterr().out
    assert "--algo.temperature VALUE  (default: 0.1)\n        The weight of entropy" in printed
    assert "--algo.points VALUE  (default: 8)\n        The number of keypoints to find in each image." in printed


@pytest.mark.slow
def test_an_own_algorithm_learns_across_a_resume_with_its_metrics(tmp_path):
    algo = {"warmup_steps": 300, "batch_size": 64, "tau": 0.05, "temperature": 0.02, "prioritized": True}
    settings = {"runtime": "inline", "algo": algo, "actors": BATCHED, "eval": {"episodes": 30}}
    volery.train(SoftQ, Choice, steps=600, run_dir=tmp_path, **settings)
    assert volery.resume(tmp_path, steps=1000).eval_return > -1e-6
    assert json.loads((tmp_path / "metrics.jsonl").read_text().splitlines()[-1])["soft_q_loss"] < 0.01
    assert "volery_soft_q_loss{" in (tmp_path / "metrics.prom").read_text()
    assert "captured in" in (tmp_path / "logs" / "supervisor.log").read_text()


@pytest.mark.slow
def test_a_script_trains_twice_on_ray_with_code_of_its_own(forked_python, tmp_path):
    command = [sys.executable, "-c", SCRIPT, tmp_path, sys.executable]
    done = subprocess.run(command, cwd=EXAMPLES, capture_output=True, text=True)
    assert "RESULT [('finished', 50, 0), ('finished', 50, 0)]" in done.stdout, done.stderr


def test_the_atari_sweep_is_the_published_protocol_on_every_game_that_reports_normalise():
    runs = list(read_grid(EXAMPLES / "atari100k.toml").values())
    assert sorted((run["env"], run["seed"]) for run in runs) == sorted(itertools.product(RANDOM_AND_HUMAN, range(5)))
    config = resolve(runs[0]).config
    assert (config.steps, config.algo.env_steps(196_000), config.eval.episodes) == (100_000, 100_000, 100)
    assert config.atari.sticky_actions == 0


@pytest.mark.slow
def test_the_tensor_env_learns_with_the_preset_for_many_envs(tmp_path):
    algo = {"privileged": "critic", "width": 64, "depth": 2}
    settings = {"actors": {"envs": 32}, "steps": 15_000, "runtime": "inline", "run_dir": tmp_path}
    assert volery.train("ppo", "joints:Joints", preset="parallel", algo=algo, **settings).eval_return > 35  # of 50
