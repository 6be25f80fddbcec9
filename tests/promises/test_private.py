"""Promise 5: a local run listens on loopback only and contacts nobody; nothing that is stored is ever executed."""

import ipaddress
import os
import pickle  # noqa: TID251
import re
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from inline import train_counting
from other_ray import other_ray, own_network
from processes import SOAK, TINY, command_environment, counting, require_program

import volery
from volery.runtime.ray.launcher import ray_session

SCRIPT = """
import subprocess, ray
from volery.runtime.ray.launcher import ray_session

with ray_session(None):
    assert ray.get(ray.remote(lambda: __import__("os").environ["CUDA_VISIBLE_DEVICES"]).remote()) == "0"
    print(ray.__version__, flush=True)
    subprocess.run(["ss", "-Hltun"], check=True)
"""


def is_loopback(text):
    address = ipaddress.ip_address(text)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def traced(trace):
    """The start of a command that runs in a network of its own, with its network calls written to `trace`."""
    require_program("strace")
    calls = "trace=bind,listen,connect,sendto,sendmmsg"
    return *own_network(), "strace", "-f", "-qq", "--seccomp-bpf", "-e", calls, "-s", "0", "-o", trace


def assert_listens_on_loopback(sockets, at_least):
    """`sockets` are the lines of `ss -Hltun`."""
    listening = [line.split()[4].rpartition(":")[0].strip("[]").replace("*", "::") for line in sockets]
    assert len(listening) >= at_least
    assert all(map(is_loopback, listening)), sockets


def assert_contacted_nobody(trace):
    lines = [line for line in trace.read_text().splitlines() if " bind(" not in line]
    reached = {address for line in lines for address in re.findall(r'(?:inet_addr\(|AF_INET6, )"([^"]+)"', line)}
    assert reached
    assert all(map(is_loopback, reached)), reached
    assert not any("htons(53)" in line for line in lines), "no name is looked up"


@pytest.mark.slow
@pytest.mark.parametrize("release", ["installed", "other"] if SOAK else ["installed"])
def test_a_ray_run_binds_and_connects_to_loopback_only(release, start, tmp_path):
    folder, trace, home = tmp_path / "run", tmp_path / "trace", tmp_path / "home"
    home.mkdir()
    env = {"HOME": str(home)} | (other_ray().environment if release == "other" else {})
    settings = (*counting(delay=0.002), "--run-dir", folder, "--steps", "1e6", "--algo.warmup-steps", 50, *TINY)
    settings += ("--actors.count", 1, "--eval.every", 0)
    run = start(folder, "train", "sac", *settings, prefix=traced(trace), env=env)
    status = run.wait_for_progress()

    inside = "nsenter", f"--target={status.roles[0].pid}", "--user", "--net", "--preserve-credentials"
    sockets = subprocess.check_output([*inside, "ss", "-Hltun"], text=True).splitlines()
    assert_listens_on_loopback(sockets, at_least=len(status.roles) + 1)
    if release == "other":
        assert Path(run.process_with("raylet").exe()).is_relative_to(other_ray().folder)
    for name in "gcs_server", "raylet":
        settings = run.process_with(name).environ()
        assert (Path(settings["HOME"]) / "ray_bootstrap_config.yaml").exists()
        assert (settings["RAY_USAGE_STATS_ENABLED"], settings["RAY_USAGE_STATS_REPORT_URL"]) == ("0", "disabled")
        assert (settings["RAY_AUTH_MODE"], len(settings["RAY_AUTH_TOKEN"])) == ("token", 64)

    psutil.Process(status.roles[0].pid).terminate()
    assert (run.finish().state, "volery resume" in run.output) == ("stopped", True)
    assert not Path(settings["HOME"]).exists()
    assert not (home / ".ray").exists()
    assert_contacted_nobody(trace)


@pytest.mark.slow
def test_another_release_is_as_private_in_a_script_that_has_imported_it_already(tmp_path):
    env = os.environ | other_ray().environment | {"HOME": str(tmp_path), "CUDA_VISIBLE_DEVICES": "0"}
    command = [*traced(tmp_path / "trace"), sys.executable, "-c", SCRIPT]
    done = subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, "FutureWarning" in done.stderr) == (0, False), done.stderr
    version, *sockets = done.stdout.splitlines()
    assert version == other_ray().version
    assert_listens_on_loopback(sockets, at_least=4)
    assert_contacted_nobody(tmp_path / "trace")


@pytest.mark.parametrize("version", ["2.62.0", "2.100.1", "3.0.0.dev0"])
def test_a_release_that_has_not_been_audited_is_not_started(version, tmp_path, monkeypatch):
    monkeypatch.setattr("ray.__version__", version)
    monkeypatch.setattr("ray.init", lambda **_: pytest.fail("Ray was started"))
    with pytest.raises(volery.UserError, match=f"(?s)does not start Ray {version}.*pip install.*--runtime inline"):
        volery.train("sac", "Pendulum-v1", run_dir=tmp_path / "run", actors={"count": 1})
    assert not (tmp_path / "run").exists()
    with pytest.raises(volery.UserError, match="does not start Ray"), ray_session(None):
        pass
    assert train_counting(tmp_path / "run", 30).state == "finished"


class Bomb:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize(
    ("algorithm", "algo"), [("ddpg", {"prioritized": True, "warmup_steps": 20}), ("appo", {"round_steps": 8})]
)
def test_a_pickle_in_place_of_any_stored_file_is_never_run(algorithm, algo, tmp_path):
    settings = {"runtime": "inline", "eval": {"every": 0}, "algo": {"width": 16, "batch_size": 8} | algo}
    volery.train(algorithm, "toy_envs:Counting-v0", run_dir=tmp_path / "run", steps=64, **settings)
    files = [path for path in (tmp_path / "run").rglob("*") if path.suffix in (".safetensors", ".log", ".json")]
    refused = set()
    for number, path in enumerate(files):
        copy = shutil.copytree(tmp_path / "run", tmp_path / str(number))
        (copy / path.relative_to(tmp_path / "run")).write_bytes(pickle.dumps(Bomb(tmp_path / "exploded")))
        try:
            volery.load_policy(copy)
            volery.resume(copy, steps=72)
        except (volery.UserError, volery.RunFailed):
            refused.add(path)
    assert refused == {tmp_path / "run/manifest.json", *(tmp_path / "run").glob("checkpoints/*/*")}
    assert not (tmp_path / "exploded").exists()


def test_load_policy_imports_neither_the_environment_nor_ray(tmp_path):
    train_counting(tmp_path, 30)
    script = (
        "import sys, volery; print(volery.load_policy(sys.argv[1]).act([0] * 6).shape);"
        "print({'toy_envs', 'ray', 'gymnasium'} & set(sys.modules))"
    )
    output = subprocess.check_output([sys.executable, "-c", script, tmp_path], env=command_environment(), text=True)
    assert output.splitlines() == ["(2,)", "set()"]
