"""Native Windows, as far as Linux can stand in for it: its name, and a checkout whose links do not work."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import volery

LINE = "Volery does not run on native Windows: use it inside WSL, which `wsl --install` sets up."


@pytest.fixture
def python(tmp_path):
    links = shutil.ignore_patterns("actors", "common", "learner", "replay_server", "__pycache__")
    shutil.copytree(Path(volery.__file__).parent, tmp_path / "site" / "volery", ignore=links)
    (tmp_path / "site" / "sitecustomize.py").write_text("import sys\nsys.platform = 'win32'")
    (tmp_path / "volery.exe").write_text("from volery.cli.main import main\nmain()")
    options = {"cwd": tmp_path, "env": {"PYTHONPATH": str(tmp_path / "site")}, "capture_output": True, "text": True}
    return lambda *arguments: subprocess.run([sys.executable, *arguments], **options)


@pytest.mark.parametrize("command", [["volery.exe"], ["-m", "volery"]])
def test_the_command_says_in_one_line_to_use_wsl(command, python):
    done = python(*command, "train", "sac")
    assert (done.returncode, done.stdout, done.stderr) == (2, "", f"error: {LINE}\n")


def test_so_does_the_import_and_a_program_can_catch_that(python):
    done = python("-c", "try: import volery\nexcept ImportError as error: print(error)")
    assert (done.returncode, done.stdout) == (0, f"{LINE}\n")
