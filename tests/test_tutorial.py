"""The tutorial runs as it is written, and prints what it shows."""

import re
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from volery.cli.main import main
from volery.telemetry import terminal

ROOT = Path(__file__).parents[1]
BLOCKS = re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs" / "tutorial.md").read_text(), re.DOTALL)

IN_MINIATURE = (
    "--runtime inline --steps 40 --algo.warmup-steps 32 --algo.batch-size 2 --learner.capture false "
    "--replay.capacity 100 --eval.episodes 1 --eval.max-episode-steps 3"
)
"""Added to `volery train`, where a later flag overrides an earlier one."""
WITHOUT_VOLERY = "import sys; sys.modules.update(volery=None, torch=None, ray=None)\n"
"""A module that is None cannot be imported."""


def labels(output):
    """The first word of each line, and of each field of a progress line."""
    return {field.split()[0] for line in output.splitlines() for field in line.split(" | ") if field.strip()} - {"..."}


def run_commands(block):
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    for line in block.splitlines():
        match shlex.split(line, comments=True):
            case ["volery", "train", *arguments]:
                assert main(["train", *arguments, *IN_MINIATURE.split()]) == 0, line
            case ["volery", *arguments]:
                assert main(arguments) == 0, line
            case ["pip", "install", wanted]:
                assert set(wanted.strip(".[]").split(",")) <= extras.keys()
            case other:
                assert other == ["cd", "examples"]


@pytest.mark.slow
def test_the_tutorial_runs_and_prints_the_labels_that_it_shows(tmp_path, monkeypatch, capfd):
    environment, deployment = (block for language, block in BLOCKS if language == "python")
    assert environment == (ROOT / "examples" / "puck.py").read_text()
    (tmp_path / "puck.py").write_text(environment)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(terminal, "_LINE_EVERY_SECONDS", 0)

    for language, block in BLOCKS:
        if language == "text":
            assert labels(block) - labels(capfd.readouterr().out) == set(), block
            continue
        capfd.readouterr()
        if language == "sh":
            run_commands(block)
        elif block == deployment:
            subprocess.run([sys.executable, "-c", WITHOUT_VOLERY + block], check=True)
        else:
            assert block == environment
    assert all((tmp_path / name).stat().st_size for name in ("puck.mp4", "puck.onnx", "report.html"))
