"""Volery on other releases of Ray. `tests/promises/test_private.py` has their local runs."""

import ast
import json
import os
import re
import secrets
import shlex
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

import pytest
from audit import all_samples, assert_each_step_once, assert_exact, stored_shards
from other_ray import ADDRESS, other_ray, own_network
from processes import SOAK, SUPPORT, TINY, counting

import volery
from volery.runs.folder import RunFolder
from volery.runs.status import read_status
from volery.runtime.ray import releases
from volery.runtime.ray.environment import COMMON_SETTINGS, cluster_environment

ROOT = Path(__file__).parents[2]
PUBLIC_MODULES = {"ray", "ray.exceptions", "ray.job_submission", "ray.util.scheduling_strategies"}


def internals(source):
    """The names in this code that may be Ray's internals: other modules, and whatever starts with an underscore."""
    found = set()
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Import(names=names):
                found |= {each.name for each in names if each.name.startswith("ray.")} - PUBLIC_MODULES
            case ast.ImportFrom(module=str(module), names=names) if module.partition(".")[0] == "ray":
                found |= {module} - PUBLIC_MODULES | {each.name for each in names if each.name.startswith("_")}
            case ast.Attribute(value=ast.Name(id="self")):
                pass
            case ast.Attribute(attr=name) | ast.keyword(arg=str(name)) if re.match("_[^_]", name):
                found.add(name)
            case ast.Constant(value=str(text)) if re.match(r"ray\.\w", text):
                found.add(text)
            case ast.Call(args=[_, ast.Constant(value=str(name)), *_]) if re.match("_[^_]", name):  # as by getattr
                found.add(name)
    return found


@pytest.mark.parametrize(
    "line",
    [
        "import ray._private.worker",
        "from ray.dashboard.modules.job.sdk import JobSubmissionClient",
        "from ray import _raylet",
        "ray._private.worker.global_worker",
        "self._client._server_ray_version",
        "NodeAffinitySchedulingStrategy(node, soft=True, _spill_on_unavailable=True)",
        "getattr(client, '_headers')",
        "importlib.import_module('ray._private.services')",
    ],
)
def test_each_way_into_ray_s_internals_is_noticed(line):
    assert internals(line)


def test_only_the_private_ray_uses_internals():
    found = {path.name: internals(path.read_text()) for path in Path(releases.__file__).parent.glob("*.py")}
    assert "_worker_logs_enabled" in found.pop("private.py")
    assert {name: names for name, names in found.items() if names} == {}


def test_the_requirement_and_the_tests_name_the_oldest_release_and_the_installed_one_is_audited():
    required = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert f"ray[default]>={releases.OLDEST}" in required
    assert f"ray=={releases.OLDEST}.0\n" in (ROOT / "Makefile").read_text()
    assert f"\nray=={releases.NEWEST_AUDITED}." in (ROOT / "constraints.txt").read_text()


def test_an_older_release_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("ray.__version__", "2.52.1")
    with pytest.raises(volery.UserError, match=r"needs Ray 2\.53 or later, and this Python has Ray 2\.52\.1"):
        volery.train("sac", "Pendulum-v1", run_dir=tmp_path, address="127.0.0.1:1", actors={"count": 1})


@pytest.mark.slow
def test_a_job_trains_on_a_cluster_of_another_release(tmp_path):
    """The installed Ray submits it. The long form also joins the cluster, and submits with the other release."""
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    (project := tmp_path / "project").mkdir()
    (project / "own_envs.py").write_text((SUPPORT / "toy_envs.py").read_text())
    folder, dashboard = tmp_path / "run", ("--address", "http://127.0.0.1:8265")

    other = "env", f"PYTHONPATH={other_ray().folder}"
    head = *other, "RAY_AUTH_MODE=token", "python3", "-m", "ray.scripts.scripts", "start", "--head"
    head += ("--object-store-memory=100000000",)
    command = sys.executable, "-m", "volery"  # with the token, but no RAY_AUTH_MODE
    task = "td3", *counting(), "--env", "own_envs:Counting-v0", "--actors.count", 1, "--eval.every", 0, *TINY
    train = *task, "--steps", 200, "--algo.warmup-steps", 100, "--run-dir", folder
    lines = [(*head, f"--node-ip-address={ADDRESS}", "--num-cpus=2", '--resources={"TPU": 0}')]
    lines += [(*command, "submit", *dashboard, "--", *train)]
    lines += [(*other, *command, "resume", folder, "--steps", 300, "--address", f"{ADDRESS}:6379")] * SOAK
    lines += [(*other, *command, "status", folder, "--json", *dashboard)] * SOAK
    script = "sh", "-c", " && ".join(shlex.join(map(str, line)) for line in lines)

    env = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")} | COMMON_SETTINGS
    env |= {"HOME": str(tmp_path), "PATH": f"{Path(sys.executable).parent}:{env['PATH']}"}
    env |= {"RAY_AUTH_TOKEN": secrets.token_hex(32), "RAY_enable_metrics_collection": "0"}
    for name in "STARTUP_TIMEOUT_S", "SUBPROCESS_MODULE_WAIT_READY_TIMEOUT":  # for a busy machine
        env[f"RAY_DASHBOARD_{name}"] = "240"
    env["NUMBA_DISABLE_JIT"] = "1"  # or each uploaded copy would spend most of the test compiling its kernels
    sandbox = own_network("--pid", "--kill-child", "--mount-proc")  # so that the cluster ends with the script
    with tempfile.TemporaryDirectory(dir="/tmp") as scratch:  # the path of a socket must be short
        env["RAY_TMPDIR"] = scratch
        done = subprocess.run([*sandbox, *script], cwd=project, env=env, capture_output=True, text=True)
        logs = "".join(path.read_text() for path in Path(scratch).glob("ray/session_2*/logs/gcs_server.out"))
    assert done.returncode == 0, done.stdout + done.stderr
    assert "finished at 200 steps" in done.stdout
    assert not re.search("INFO|Warning", done.stdout.partition("submitted")[2] + done.stderr)
    assert f"ray_version={other_ray().version}" in logs

    steps, status = 300 if SOAK else 200, read_status(RunFolder.at(folder))
    assert (status.state, status.env_steps, status.updates) == ("finished", steps, steps - 100)
    assert not any(role.restarts for role in status.roles)
    if SOAK:
        assert json.loads(done.stdout[done.stdout.index("\n{") :])["env_steps"] == steps
    config = folder / "config.toml"
    config.write_text(config.read_text().replace("own_envs:", "toy_envs:"))
    samples = all_samples(stored_shards(folder, tmp_path))
    assert sum(assert_each_step_once(samples).values()) == steps
    assert_exact(samples)


@pytest.mark.parametrize(
    ("given", "mode"),
    [({}, "disabled"), ({"RAY_AUTH_TOKEN": "x"}, "token"), ({"RAY_AUTH_MODE": "token"}, "token")],
)
def test_a_cluster_is_asked_with_a_token_only_if_the_user_has_one(given, mode, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", {"HOME": str(tmp_path)} | given)
    with cluster_environment():
        assert os.environ["RAY_AUTH_MODE"] == mode
