"""The manual is true today: its tables, links, commands, flags and metrics."""

import contextlib
import io
import re
import shlex
import shutil
import subprocess
import tomllib
from pathlib import Path

import generate
import pytest
from gymnasium.spaces import Box
from pictures import plain_colours

import volery
from volery import api
from volery.actors.space_descriptions import spaces_to_json
from volery.cli.commands import COMMANDS
from volery.cli.main import main
from volery.learner.algorithms import ALGORITHMS
from volery.tools.check import findings
from volery.translation.config import new_config

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FLAG = r"(?<![\w-])--[a-z][a-z0-9-]*(?:\.[a-z0-9-]+|\.(?=[*`]))?"
"""`--algo.` and `--pixels.*` name a whole section."""
OTHER_PROGRAMS = r"`(?:\w+=\S* )*(?:docker|ray|python|tensorboard) [^`]*`|`--power-cuts`"

every_page = pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def volery_commands(page):
    """The arguments of each, including those that Docker Compose or `volery submit` passes on."""
    for line in "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines():
        match shlex.split(line.partition(" > ")[0], comments=True):
            case ["volery", *arguments] | ["docker", "compose", "run", "--rm", "volery", *arguments]:
                yield arguments
                if arguments[0] == "submit":
                    job = arguments[arguments.index("--") + 1 :]
                    yield job if job[0] in COMMANDS else ["train", *job]
            case [variable] if variable.startswith("VOLERY_JOB="):
                yield ["train", *shlex.split(variable.partition("=")[2])]


def flags_in_help(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as printed, contextlib.suppress(SystemExit):
        main(arguments)
    return set(re.findall(FLAG, printed.getvalue()))


@pytest.fixture(scope="module")
def all_flags():
    of_commands = [flags_in_help(name, "--help") for name in COMMANDS]
    return set().union(*of_commands, *(flags_in_help("train", name, "--help-all") for name in ALGORITHMS))


@pytest.fixture
def without_running(tmp_path, monkeypatch):
    """Every command is parsed, and `volery config` resolves its settings. Nothing else happens."""
    config = COMMANDS["config"]

    def resolve(options, settings):
        if options.command not in ("train", "config") or getattr(options, "from_zoo", None):
            if options.command == "translate" and settings:
                new_config(settings)
            elif settings and options.command != "config":  # of `check` or `resume`
                assert main(["config", "sac", "--env=Pendulum-v1", *(f"--{k}={v}" for k, v in settings.items())]) == 0
            return
        # The reader's own environment and earlier runs do not exist here, and MuJoCo may be unable to render.
        settings = {key: value for key, value in settings.items() if key != "init_from"}
        if settings.get("env") == "arm:make" or settings.get("pixels.render"):
            settings["env"] = "turret:Turret"
        if "env" not in settings and settings.keys() & {"listen", "demos"}:
            settings["spaces"] = spaces_to_json(*[Box(-1, 1)] * 2)
        if settings.get("env") == "volery:Paint-v0":
            settings["env_kwargs"] = {"images": str(plain_colours(tmp_path, 2))}
        options.from_zoo = None
        config(options, settings and settings | {"runtime": "inline"})

    for name in COMMANDS:
        monkeypatch.setitem(COMMANDS, name, resolve)


@pytest.fixture
def in_miniature(tmp_path, monkeypatch):
    """In a folder with the examples. Every run is inline, with a thousandth of its steps."""

    def train(*arguments, real=api.train, **settings):
        steps = 20 + int(float(settings.get("steps", 0))) // 1000
        small = {"steps": steps, "runtime": "inline", "replay.capacity": 100, "algo.warmup_steps": 18}
        small |= {"algo.batch_size": 2, "eval.episodes": 1, "eval.max_episode_steps": 5, "learner.capture": False}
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


@every_page
def test_every_link_leads_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        text = linked.read_text() if anchor else ""
        headings = [
            re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in re.findall(r"(?m)^#+ (.*)", text)
        ]
        assert not anchor or anchor in headings or f'<a id="{anchor}">' in text, f"{target}#{anchor}"


@every_page
@pytest.mark.usefixtures("without_running")
def test_every_command_parses_and_its_settings_resolve(page):
    for arguments in volery_commands(page):
        assert main(arguments) == 0, arguments
        if arguments[0] == "resume":  # which takes only some settings
            assert set(re.findall(FLAG, shlex.join(arguments))) <= flags_in_help("resume", "--help"), arguments


@every_page
def test_every_flag_in_the_prose_exists(page, all_flags):
    prose = re.sub(OTHER_PROGRAMS, "", re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL))
    sections = {flag.partition(".")[0] + "." for flag in all_flags if "." in flag}
    assert set(re.findall(FLAG, prose)) - all_flags - sections == set()


@pytest.mark.parametrize("name", ["does-not-learn.md", "slow.md"])
def test_every_metric_that_a_symptom_leads_to_exists(name):
    metrics = re.findall(r"(?m)^\| `(\w+)`", (ROOT / "docs" / "metrics.md").read_text())
    to_check = "".join(re.findall(r"(?m)^\|[^|]*\|([^|]*)", (ROOT / "docs" / name).read_text()))
    values = {"learner", "actors", "replay", "hung", "non_finite", "speed", "input"}  # of labels, and of `volery check`
    assert set(re.findall(r"`(\w+)`", to_check)) - values - set(metrics) == set()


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
            case ["volery", "check", *arguments]:
                assert main(["check", *arguments, "--runtime", "inline"]) == 0, line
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


def test_every_metric_on_the_dashboard_exists():
    metrics = re.findall(r"(?m)^\| `(\w+)`", (ROOT / "docs" / "metrics.md").read_text())
    shown = re.findall(r"volery_(\w+?)(?:_total)?\{", (ROOT / "deploy/grafana/dashboards/volery.json").read_text())
    assert {"approximate_kl", "explained_variance", "success_rate", "env_info_mean"} <= set(shown) <= set(metrics)
