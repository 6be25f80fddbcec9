"""The manual is true today: its tables, its links and its commands."""

import re
import shlex
import shutil
import subprocess
import tomllib
from pathlib import Path

import generate
import pytest

import volery
from volery import api
from volery.cli.main import main
from volery.tools.check import findings

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.fixture
def in_miniature(tmp_path, monkeypatch):
    """In a folder with the examples. Every run is inline, with a thousandth of its steps."""

    def train(*arguments, real=api.train, **settings):
        steps = 20 + int(float(settings.get("steps", 0))) // 1000
        small = {"steps": steps, "runtime": "inline", "replay.capacity": 100, "algo.warmup_steps": 18}
        small |= {"algo.batch_size": 2, "eval.episodes": 1, "eval.max_episode_steps": 5}
        return real(*arguments, **settings | small)

    def resume(folder, real=api.resume, **settings):
        return real(folder, **settings | {"steps": 20 + int(float(settings["steps"])) // 1000})

    monkeypatch.setattr(api, "train", train)
    monkeypatch.setattr(api, "resume", resume)
    monkeypatch.setattr(findings, "_MAX_STEPS", 25)
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)


def test_the_generated_pages_are_current():
    for path, text in generate.pages().items():
        assert path.read_text() == text, "run: python docs/generate.py"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]


def test_every_public_name_is_in_the_manual():
    manual = "".join(page.read_text() for page in PAGES)
    assert [name for name in volery.__all__ if not re.search(rf"`(volery\.)?{name}\b", manual)] == []
    assert all(getattr(volery, name) for name in volery.__all__)


@pytest.mark.slow
@pytest.mark.usefixtures("in_miniature")
def test_the_readme_s_commands_run(tmp_path, monkeypatch):
    """Those for Docker and a cluster are run by the stack test."""
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    for line in "".join(blocks(ROOT / "README.md", "sh")).splitlines():
        match shlex.split(line, comments=True):
            case ["volery", *arguments]:
                assert main(arguments) == 0, line
            case ["pip", "install", wanted]:
                assert set(wanted.strip(".[]").split(",")) <= extras.keys()
            case ["make", target]:
                subprocess.run(["make", "--dry-run", target], cwd=ROOT, check=True, capture_output=True)
            case ["cd", folder]:
                monkeypatch.chdir(folder)
            case other:
                assert other == []
    assert all((tmp_path / name).stat().st_size for name in ("first.mp4", "first.onnx", "report.html"))
    exec(*blocks(ROOT / "README.md", "python"), names := {})
    assert names["action"].shape == (1,)
