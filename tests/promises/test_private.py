"""Promise 5: a local run listens on loopback only and contacts nobody; nothing that is stored is ever executed."""

import ipaddress
import pickle  # noqa: TID251
import re
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from inline import train_counting
from processes import TINY, command_environment, counting, require_namespaces, require_program

import volery

# A network of the test's own, which looks as if it led somewhere: an address and a default route, and nothing behind.
LURE = (
    "ip link set lo up && ip link add lure type veth peer name nowhere && ip addr add 192.0.2.2/24 dev lure && "
    'ip link set lure up && ip link set nowhere up && ip route add default via 192.0.2.1 && exec "$@"'
)


def is_loopback(text):
    address = ipaddress.ip_address(text)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


@pytest.mark.slow
def test_a_ray_run_binds_and_connects_to_loopback_only(start, tmp_path):
    require_namespaces("--net")
    require_program("strace")
    require_program("ip")
    folder, trace, home = tmp_path / "run", tmp_path / "trace", tmp_path / "home"
    home.mkdir()
    tracer = (
        "strace",
        "-f",
        "-qq",
        "--seccomp-bpf",
        "-e",
        "trace=bind,listen,connect,sendto,sendmmsg",
        "-s",
        "0",
        "-o",
        trace,
    )
    prefix = ("unshare", "--map-root-user", "--net", "sh", "-c", LURE, "sh", *tracer)
    settings = (*counting(delay=0.002), "--run-dir", folder, "--steps", "1e6", "--algo.warmup-steps", 50, *TINY)
    run = start(folder, "train", "sac", *settings, "--actors.count", 1, prefix=prefix, env={"HOME": str(home)})
    status = run.wait_for_progress()

    sockets = [
        "nsenter",
        "--target",
        str(status.roles[0].pid),
        "--user",
        "--net",
        "--preserve-credentials",
        "ss",
        "-Hltun",
    ]
    lines = subprocess.check_output(sockets, text=True).splitlines()
    listening = [line.split()[4].rpartition(":")[0].strip("[]").replace("*", "::") for line in lines]
    assert len(listening) > len(status.roles)
    assert all(map(is_loopback, listening))
    for name in "gcs_server", "raylet":
        settings = run.process_with(name).environ()
        assert (Path(settings["HOME"]) / "ray_bootstrap_config.yaml").exists()
        assert (settings["RAY_USAGE_STATS_ENABLED"], settings["RAY_USAGE_STATS_REPORT_URL"]) == ("0", "disabled")
        assert (settings["RAY_AUTH_MODE"], len(settings["RAY_AUTH_TOKEN"])) == ("token", 64)

    psutil.Process(status.roles[0].pid).terminate()
    run.finish()
    assert not Path(settings["HOME"]).exists()
    assert not (home / ".ray").exists()
    lines = trace.read_text().splitlines()
    reached = {
        address
        for line in lines
        if " bind(" not in line
        for address in re.findall(r'(?:inet_addr\(|AF_INET6, )"([^"]+)"', line)
    }
    assert reached
    assert all(map(is_loopback, reached)), reached
    assert not any("htons(53)" in line for line in lines), "no name is looked up"


class Bomb:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_a_pickle_in_place_of_any_stored_file_is_never_run(tmp_path):
    train_counting(tmp_path / "run", 60, algo={"prioritized": True})
    files = [path for path in (tmp_path / "run").rglob("*") if path.suffix in (".safetensors", ".log", ".json")]
    refused = 0
    for number, path in enumerate(files):
        copy = shutil.copytree(tmp_path / "run", tmp_path / str(number))
        (copy / path.relative_to(tmp_path / "run")).write_bytes(pickle.dumps(Bomb(tmp_path / "exploded")))
        try:
            volery.load_policy(copy)
            volery.resume(copy, steps=70)
        except (volery.UserError, volery.RunFailed):
            refused += 1
    assert 4 <= refused < len(files)
    assert not (tmp_path / "exploded").exists()


def test_load_policy_imports_neither_the_environment_nor_ray(tmp_path):
    train_counting(tmp_path, 30)
    script = (
        "import sys, volery; print(volery.load_policy(sys.argv[1]).act([0] * 6).shape);"
        "print({'toy_envs', 'ray', 'gymnasium'} & set(sys.modules))"
    )
    output = subprocess.check_output([sys.executable, "-c", script, tmp_path], env=command_environment(), text=True)
    assert output.splitlines() == ["(2,)", "set()"]
