"""Volery as users install it, in a project that has a `common.py` and a `learner.py` of its own."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PIP = [sys.executable, "-m", "pip", "--quiet"]
OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation"]

USERS_ENV = """
import gymnasium as gym, volery
from common import GRAVITY

def make():
    assert "installed" in volery.__file__, volery.__file__
    return gym.make("Pendulum-v1", g=GRAVITY)
"""


@pytest.mark.slow
@pytest.mark.parametrize(("source", "runtime"), [("wheel", "ray"), ("git", "inline")])
def test_an_installed_copy_trains(source, runtime, tmp_path):
    copy = tmp_path / "source"
    wanted = {"actors", "common", "learner", "replay_server", "src", "pyproject.toml", "README.md", "LICENSE"}
    shutil.copytree(
        ROOT,
        copy,
        symlinks=True,
        ignore=lambda at, names: set(names) - wanted if at == str(ROOT) else {"__pycache__", "volery.egg-info"},
    )
    if source == "wheel":
        subprocess.run([*PIP, "wheel", *OFFLINE, "--wheel-dir", tmp_path, copy], check=True)
        (requirement,) = tmp_path.glob("*.whl")
    else:
        git = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"]
        for arguments in ["init", "--quiet"], ["add", "."], ["commit", "--quiet", "--message", "Copy"]:
            subprocess.run([*git, *arguments], cwd=copy, check=True)
        requirement = f"git+{copy.as_uri()}"
    subprocess.run([*PIP, "install", *OFFLINE, "--target", tmp_path / "installed", requirement], check=True)
    assert {path.name.partition("-")[0] for path in (tmp_path / "installed").iterdir()} == {"bin", "volery"}

    (project := tmp_path / "project").mkdir()
    (project / "common.py").write_text("GRAVITY = 3.7")
    (project / "learner.py").write_text("raise SystemExit('this is the user\\'s own module')")
    (project / "mars.py").write_text(USERS_ENV)
    command, env = tmp_path / "installed" / "bin" / "volery", os.environ | {"PYTHONPATH": str(tmp_path / "installed")}
    flags = f"--runtime {runtime} --steps 1100 --run-dir run --eval.episodes 1 --actors.count 1 --algo.width 16"
    subprocess.run([command, "train", "sac", "--env", "mars:make", *flags.split()], cwd=project, env=env, check=True)
    status = json.loads(subprocess.check_output([command, "status", "run", "--json"], cwd=project, env=env))
    assert (status["state"], status["updates"], sum(role["restarts"] for role in status["roles"])) == (
        "finished",
        100,
        0,
    )
