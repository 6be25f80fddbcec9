"""Promise 5 for files that change hands: they run no code on their own word, and hold no secret."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from inline import train_briefly
from processes import SOAK
from processes import volery as command

import volery
from volery.cli.main import main
from volery.common import secrets
from volery.config.grid import read_grid
from volery.runs.policies import encode_policy, read_policy

MARKER = "open('ran', 'w').close()\n"
FACTORY = "import gymnasium\ndef make(**_): return gymnasium.make('CartPole-v1')\n"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    train_briefly(folder := tmp_path_factory.mktemp("sent") / "run", "dqn", "CartPole-v1", 64, eval={"episodes": 1})
    return folder


@pytest.fixture(autouse=True)
def project(trained, tmp_path, monkeypatch):
    """The user's own folder, with somebody's run in sent/run. Nothing has been trusted or imported from it."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    shutil.copytree(trained, "sent/run")
    known = set(sys.modules)
    yield
    for name in set(sys.modules) - known:
        if str(tmp_path) in repr(getattr(sys.modules[name], "__spec__", None)):
            del sys.modules[name]


def edit(old, new, file="sent/run/config.toml"):
    text = Path(file).read_text()
    assert old in text
    Path(file).write_text(text.replace(old, new))


def name_env(env, **kwargs):
    edit('env = "CartPole-v1"', f'env = "{env}"')
    edit('env_kwargs = "{}"', f"env_kwargs = '{json.dumps(kwargs)}'")


def rewrite_policy(which="latest", **changes):
    info, tensors = read_policy(path := Path(f"sent/run/policy/{which}.safetensors"))
    path.write_bytes(encode_policy(info.model_copy(update=changes), tensors))


def install(name, source, requires=None):
    (info := Path(f"site-packages/{name}-1.dist-info")).mkdir(parents=True)
    (info / "METADATA").write_text(f"Name: {name}\nVersion: 1\n" + f"Requires-Dist: {requires}\n" * bool(requires))
    (info / "top_level.txt").write_text(name)
    Path(f"site-packages/{name}.py").write_text(source)
    sys.path.append(str(info.parent.resolve()))


def assert_refused(capsys, *lines):
    for line in lines:
        assert main(line.split()) == 2, line
        assert "--trust-code" in capsys.readouterr().err, line
        assert not Path("ran").exists(), line


@pytest.mark.parametrize(
    ("env", "kwargs"),
    [
        ("os:mkdir", {"path": "ran"}),
        ("os.path:isdir", {"s": "ran"}),
        ("numpy:savetxt", {"fname": "ran", "X": [1]}),
        ("logging:FileHandler", {"filename": "ran"}),
        ("gymnasium:make", {"id": "sent.run.inside:Any-v0"}),
        ("volery.cli.main:main", {}),
        ("mine:mkdir", {"path": "ran"}),
        ("unrelated:Any-v0", {}),
        ("sent.run.inside:make", {}),
        ("sent.beside:make", {}),
        ("gym.inside:make", {}),
    ],
)
def test_a_config_calls_nothing_on_its_own_word(env, kwargs, capsys):
    shutil.copytree("sent/run", "gym")
    for file in "sent/run/inside.py", "sent/beside.py", "gym/inside.py":
        Path(file).write_text(MARKER + FACTORY)
    Path("mine.py").write_text("from os import mkdir")
    install("unrelated", MARKER)
    name_env(env, **kwargs)
    assert_refused(capsys, "eval sent/run", "resume sent/run --steps 70", "record sent/run --out demos")
    assert main(["export", "sent/run", "--out", "p.safetensors"]) == 0, "which makes no environment"
    assert not Path("ran").exists()


def test_nor_as_a_wrapper_an_algorithm_or_a_network(capsys):
    Path("sent/run/inside.py").write_text(MARKER + "X = 1")
    original, again = Path("sent/run/config.toml").read_text(), "--env CartPole-v1 --run-dir sent/run"
    for old, new in (
        ('wrappers = "[]"', 'wrappers = "sent.run.inside.X"'),
        ('algorithm = "dqn"', 'algorithm = "sent.run.inside:X"'),
        ("[algo]", '[algo]\nnetwork = "sent.run.inside:X"'),
    ):
        edit(old, new)
        assert_refused(capsys, "eval sent/run", "resume sent/run", f"train dqn {again} --resume-if-present")
        Path("sweep.toml").write_text("algorithm = 'dqn'\nenv = 'CartPole-v1'\n[grid]\nseed = [0]")
        shutil.copytree("sent/run", "swept/seed=0", dirs_exist_ok=True)
        assert_refused(capsys, "sweep sweep.toml --dir swept")
        Path("sent/run/config.toml").write_text(original)
    rewrite_policy(algo={"Network": "sent.run.inside:X"})
    assert_refused(capsys, "eval sent/run")


def test_a_resume_contacts_nobody_and_changes_nothing_outside_on_the_folder_s_word():
    edit("format = 2", 'format = 2\nredis = "not a URL"\naddress = "nor this"\nmetrics_host = "nor this"')
    mine = [Path("mine/2024/results.csv"), Path("mine/2024-05/results.csv")]
    for name, file in zip(("replay", "checkpoints"), mine, strict=True):
        file.parent.mkdir(parents=True)
        file.write_text("mine")
        shutil.copytree(f"sent/run/{name}", "mine", dirs_exist_ok=True)
        shutil.rmtree(f"sent/run/{name}")
        Path("sent/run", name).symlink_to(Path("mine").resolve())
    assert volery.resume("sent/run", steps=70).state == "finished"
    Path("sent/run/logs/supervisor.log").unlink()
    Path("sent/run/logs/supervisor.log").symlink_to(mine[0].resolve())
    assert main(["resume", "sent/run", "--steps", "80"]) == 1
    assert [file.read_text() for file in mine] == ["mine", "mine"]


@pytest.mark.parametrize("path", ["sent.run.inside:X", "cleanup:X", "this:X", "unrelated:X"])
def test_a_policy_imports_nothing_on_its_own_word(path, capsys):
    Path("sent/run/inside.py").write_text(MARKER + "X = 1")
    Path("cleanup.py").write_text(MARKER)
    install("unrelated", MARKER)
    rewrite_policy("best", algorithm=path)
    assert volery.resume("sent/run", steps=70).state == "finished", "such a best policy is passed over"
    rewrite_policy(algorithm=path)
    start = "train dqn --env CartPole-v1 --runtime inline --init-from sent/run"
    assert_refused(capsys, "eval sent/run", "export sent/run --out p.onnx", start, f"{start} --resume-if-present")
    with pytest.raises(volery.UserError, match="trust_code=True"):
        volery.load_policy("sent/run/policy/latest.safetensors")


def test_the_wrappers_that_init_from_carries_are_checked(capsys):
    rewrite_policy(observation={"wrappers": [{"name": "numpy:savetxt", "X": [1]}]})
    assert_refused(capsys, "train dqn --env CartPole-v1 --runtime inline --init-from sent/run")


def test_a_sweep_that_starts_from_such_a_run_takes_the_flag(capsys, monkeypatch):
    rewrite_policy(observation={"wrappers": [{"name": "tools:keep"}]})
    install("tools", "def keep(env): return env")
    Path("s.toml").write_text("algorithm = 'dqn'\nenv = 'CartPole-v1'\ninit_from = 'sent/run'\n[grid]\nseed = [1]")
    assert_refused(capsys, "sweep s.toml")
    commands, start = [], subprocess.Popen
    monkeypatch.setattr(subprocess, "Popen", lambda command, **rest: commands.append(command) or start("true", **rest))
    main(["sweep", "s.toml", "--trust-code"])
    assert commands[-1][-1] == "--trust-code"


def test_from_inside_the_folder_its_code_needs_the_flag(monkeypatch, capsys):
    name_env("inside:make")
    monkeypatch.chdir("sent/run")
    Path("inside.py").write_text(MARKER + FACTORY)
    assert_refused(capsys, "eval .")
    assert (main(["eval", ".", "--trust-code"]), Path("ran").exists()) == (0, True)


@pytest.mark.parametrize("env", ["mine:make", "mine:partly", "games:Game-v0", "games:CartPoleEnv"])
def test_the_user_s_project_and_packages_for_gymnasium_need_no_flag(env):
    Path("mine.py").write_text(FACTORY + "import functools\npartly = functools.partial(make)")
    classes = "import gymnasium\nfrom gymnasium.envs.classic_control import CartPoleEnv\n"
    install("games", classes + "gymnasium.register('Game-v0', CartPoleEnv)", requires="gymnasium>=1")
    name_env(env)
    assert main(["eval", "sent/run"]) == 0


def test_what_the_user_has_trained_with_needs_no_flag_until_the_folder_says_otherwise(capsys):
    install("vendor", FACTORY)
    train_briefly("own", "dqn", "vendor:make", 64, env_kwargs={"level": 1}, eval={"every": 0})
    assert main(["eval", "own", "--episodes", "1"]) == 0
    edit('level\\": 1', 'level\\": 2', "own/config.toml")
    assert_refused(capsys, "eval own")


@pytest.mark.slow
def test_dependencies_never_come_from_the_working_directory(monkeypatch):
    name_env("wave:make")  # the user's own modules are found, though others have their names
    Path("wave.py").write_text("import hypothesis\nhypothesis.is_mine\n" + FACTORY)
    Path("hypothesis.py").write_text("is_mine = True")
    for name in "jinja2", "sympy", "numba", "msgpack", "difflib", "statistics", "onnxruntime", "pydantic":
        Path(f"{name}.py").write_text(MARKER)
    runtime = "ray" if SOAK else "inline"  # tests/test_packaging.py has such files on Ray too
    for line in "report sent", f"resume sent/run --steps 70 --runtime {runtime} --actors.count 1 --eval.every 0":
        result = command(*line.split(), fresh=True)
        assert (result.returncode, Path("ran").exists()) == (0, False), result.stderr
    subprocess.run([sys.executable, "-c", "import volery; volery.load_policy('sent/run')"], check=True)
    assert not Path("ran").exists()
    for name in "dill", "pynvml", "colorama":  # which torch and others try, and which are not installed
        Path(f"sent/run/{name}.py").write_text(MARKER)
    subprocess.run([sys.executable, "-c", "import volery; volery.load_policy('.')"], check=True, cwd="sent/run")
    assert not Path("sent/run/ran").exists()


SIMULATOR = """
import gymnasium
def make(api_key, url, level):
    return gymnasium.make("CartPole-v1")
class Login(gymnasium.Wrapper):
    def __init__(self, env, password):
        super().__init__(env)
        self.password = password
    def step(self, action):
        if __import__("os").path.exists("expired"):
            raise PermissionError(f"{self.password} has expired")
        return self.env.step(action)
"""


@pytest.mark.slow
def test_a_secret_stays_in_the_config(monkeypatch, capsys):
    Path("simulator.py").write_text(SIMULATOR)
    for seed in 0, 1:
        kwargs = {
            "api_key": f"SECRET-key-{seed}",
            "url": "https://me:SECRET-url@host/?token=SECRET-query",
            "level": 7777,
        }
        wrappers = [{"name": "simulator:Login", "password": "SECRET-wrapper"}]
        line = ["train", "dqn", "--env", "simulator:make", "--runtime", "inline", "--steps", "20", "--seed", str(seed)]
        line += ["--env-kwargs", json.dumps(kwargs), f"--wrappers={json.dumps(wrappers)}", "--eval.episodes", "1"]
        monkeypatch.setattr(sys, "argv", ["volery", *line])
        assert main([*line, "--run-dir", f"runs/{seed}"]) == 0
    for line in "export runs/0 --out out/p.onnx", "export runs/0 --out out/p.safetensors", "report runs":
        assert main(line.split()) == 0
    Path("expired").touch()
    assert main(["resume", "runs/0", "--steps", "30", "--recovery.max-repeats", "2"]) == 1
    assert main(["eval", "runs/1"]) == 1
    assert main(["check", "CartPole-v1", "--env-kwargs", '{"token": "SECRET-unknown"}']) == 2
    assert main(["train", "dqn", "--env", "CartPole-v1", "--init-from", "runs/1"]) == 2
    said = "".join(capsys.readouterr())
    assert ("*** has expired" in said, "Give --wrappers again" in said, "SECRET" in said) == (True, True, False)
    holders = {path for path in Path().rglob("*") if path.is_file() and b"SECRET" in path.read_bytes()}
    assert holders == {Path(f"runs/{seed}/config.toml") for seed in (0, 1)}
    assert {path.stat().st_mode & 0o777 for path in holders} == {0o600}
    assert set(json.loads(Path("out/p.json").read_text())["outside"]["env_kwargs"].values()) == {"***"}
    assert len(Path("report.csv").read_text().splitlines()) == 2, "a new key makes no new variant"


@pytest.mark.parametrize(
    "name", ["key", "apiKey", "OPENAI_API_KEY", "wandb-key", "db_password", "hf_token", "auth_header"]
)
def test_names_that_mark_a_secret(name):
    assert secrets.redacted({"a": [{name: "x7Gh"}]}) == {"a": [{name: "***"}]}
    assert secrets.redacted(["--level", "3", f"--{name}", "x7Gh"]) == ["--level", "3", f"--{name}", "***"]


def test_names_that_do_not():
    plain = {"obs_key": "a", "keyboard": "b", "max_tokens": 5, "pad_token": 0, "use_auth": True, "author": "c"}
    plain |= {"url": "https://host/a@b?level=1", "per_key": {"a": 1}, "passes": 3, "monkey": "d", "key": "position"}
    assert secrets.redacted(plain) == plain


def test_a_report_tells_runs_apart_by_a_value_that_may_be_no_secret():
    for seed, colour in enumerate(["Crimson7", "Turquoise7"]):
        shutil.copytree("sent/run", f"runs/{seed}")
        edit('env_kwargs = "{}"', f"env_kwargs = '{json.dumps({'door_key': colour})}'", f"runs/{seed}/config.toml")
        edit("seed = 0", f"seed = {seed}", f"runs/{seed}/config.toml")
    assert main(["report", "runs"]) == 0
    table = Path("report.csv").read_text()
    assert (len(table.splitlines()), "Crimson" in table) == (3, False)


def test_a_sweep_names_no_folder_after_a_secret():
    Path("sweep.toml").write_text('[grid]\nenv_kwargs.api_key = ["SECRET-1", "SECRET-2"]')
    assert ["SECRET" in name for name in read_grid(Path("sweep.toml"))] == [False, False]


NETWORK = """
import torch, volery
class Net(torch.nn.Module):
    class Config(volery.Settings):
        wandb_key: str = ""
        is_picky: bool = False
    def __init__(self, config, shapes):
        super().__init__()
        assert not config.is_picky or config.wandb_key.startswith("SECRET")
    def forward(self, obs):
        return obs["obs"]
"""


@pytest.mark.parametrize(("is_picky", "status"), [(False, 0), (True, 2)])
def test_an_export_holds_no_secret_of_a_network_or_is_refused(is_picky, status):
    Path("logged.py").write_text(NETWORK)
    algo = {"network": "logged:Net", "wandb_key": "SECRET-1", "is_picky": is_picky}
    train_briefly("own", "dqn", "CartPole-v1", 8, algo, eval={"every": 0})
    assert main(["export", "own", "--out", "out/p.safetensors"]) == status
    assert [b"SECRET" in path.read_bytes() for path in Path("out").iterdir()] == [False] * (2 - status)
