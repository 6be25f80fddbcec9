"""Volery as users install it, in a project that has its own `common.py`, `learner.py`, `numba.py` and so on."""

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


def install(requirement, target):
    """Gives the package's files."""
    subprocess.run([*PIP, "install", *OFFLINE, "--no-compile", "--target", target, requirement], check=True)
    assert {path.name.partition("-")[0] for path in target.iterdir()} == {"bin", "volery"}
    files = [target / "bin" / "volery", *(target / "volery").rglob("*")]
    return {path.relative_to(target): path.read_bytes() for path in files if path.is_file()}


@pytest.mark.slow
def test_a_wheel_and_a_git_url_install_the_same_files_and_they_train(tmp_path):
    copy = tmp_path / "source"
    wanted = {"actors", "common", "learner", "replay_server", "src", "pyproject.toml", "README.md", "LICENSE"}
    shutil.copytree(
        ROOT,
        copy,
        symlinks=True,
        ignore=lambda at, names: set(names) - wanted if at == str(ROOT) else {"__pycache__", "volery.egg-info"},
    )
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"]
    for arguments in ["init", "--quiet"], ["add", "."], ["commit", "--quiet", "--message", "Copy"]:
        subprocess.run([*git, *arguments], cwd=copy, check=True)
    subprocess.run([*PIP, "wheel", *OFFLINE, "--wheel-dir", tmp_path, copy], check=True)
    (wheel,) = tmp_path.glob("*.whl")
    assert install(wheel, tmp_path / "installed") == install(f"git+{copy.as_uri()}", tmp_path / "from-git")

    (project := tmp_path / "project").mkdir()
    (project / "common.py").write_text("GRAVITY = 3.7")
    for name in "learner", "sympy", "numba", "msgpack", "difflib", "statistics", "pydantic":
        (project / f"{name}.py").write_text("open('ran', 'w').close()")
    (project / "mars.py").write_text(USERS_ENV)
    command, env = tmp_path / "installed" / "bin" / "volery", os.environ | {"PYTHONPATH": str(tmp_path / "installed")}
    env["NUMBA_DISABLE_JIT"] = "1"  # or this copy would spend most of the test compiling its own kernels
    flags = "--steps 200 --algo.warmup-steps 100 --run-dir run --eval.every 0 --actors.count 1 --algo.width 16"
    subprocess.run([command, "train", "sac", "--env", "mars:make", *flags.split()], cwd=project, env=env, check=True)
    assert not (project / "ran").exists(), "no process has imported the user's module in place of a library"
    status = json.loads(subprocess.check_output([command, "status", "run", "--json"], cwd=project, env=env))
    assert (status["state"], status["updates"], sum(role["restarts"] for role in status["roles"])) == (
        "finished",
        100,
        0,
    )
