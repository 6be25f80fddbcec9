"""What a container runs: `setup`, `choose-job`, `head`, `worker`, `job`, `healthy PORT PATH`, or a `volery` command."""

import contextlib
import http.client
import json
import os
import secrets
import shlex
import shutil
import socket
import stat
import subprocess
import sys
from pathlib import Path
from typing import NoReturn

SECRETS, RUNS, PROJECT = Path("/secrets"), Path("/runs"), Path("/project")
MONITORING_SOURCE, MONITORING = Path("/monitoring-source"), Path("/monitoring")
DEFAULT_JOB = "sac --env Pendulum-v1"
HEAD = "head:6379"
OBJECT_STORE_BYTES = 512 << 20  # within the containers' shm_size
REDIS_USER = 65534  # as in docker-compose.yml


def setup() -> None:
    """As root: make the secrets once, and check that the services' user can use the folders."""
    found = RUNS.stat()
    if (found.st_uid, stat.S_IMODE(found.st_mode)) == (0, 0o755) and not any(RUNS.iterdir()):  # Docker has just made it
        with contextlib.suppress(PermissionError):  # as on NFS. The check below says what to do
            os.chown(RUNS, *_user(PROJECT))
    user, group = _user(RUNS)
    for folder, test, need in (RUNS, "-w", "write to the runs"), (PROJECT, "-r", "read the project"):
        command = ["test", test, str(folder), "-a", "-x", str(folder)]
        if folder.exists() and subprocess.run(command, user=user, group=group, extra_groups=[]).returncode:
            sys.exit(
                f"error: the services would run as user {user}, who may not {need} folder of user "
                f"{folder.stat().st_uid}.\nThey run as VOLERY_UID, or else as the owner of the runs folder. "
                "Give both folders to that user with chown -R, or change VOLERY_UID and VOLERY_GID."
            )
    _keep("ray-token", secrets.token_hex(32), user)
    password = _keep("redis-password", secrets.token_hex(32), user)
    _keep("redis.conf", f'requirepass {password}\nsave ""\n', REDIS_USER)


def _user(folder: Path) -> tuple[int, int]:
    """The user and group that were asked for, or else the folder's."""
    found = folder.stat()
    user, group = os.environ.get("VOLERY_UID"), os.environ.get("VOLERY_GID")
    return int(user or found.st_uid), int(group or user or found.st_gid)


def _keep(name: str, text: str, user: int) -> str:
    if not (path := SECRETS / name).exists():
        _write(path, text, user)
    os.chown(path, user, -1)
    return path.read_text()


def _write(path: Path, text: str, user: int) -> None:
    partial = path.with_name(f"{path.name}.partial")
    partial.touch(0o600)
    partial.write_text(text)
    os.chown(partial, user, -1)
    partial.replace(path)


def copy_monitoring_files() -> None:
    """Prometheus and Grafana run as users of their own, who may not be allowed to read the checkout."""
    shutil.copytree(MONITORING_SOURCE, MONITORING, dirs_exist_ok=True, copy_function=shutil.copyfile)
    for path in sorted([MONITORING, *MONITORING.rglob("*")], reverse=True):
        if (MONITORING_SOURCE / path.relative_to(MONITORING)).exists():
            path.chmod(0o755 if path.is_dir() else 0o644)
        else:
            (path.rmdir if path.is_dir() else path.unlink)()


def choose_job() -> None:
    """As root: write down what `job` is to run. A variable that is left out never changes it; an empty one does."""
    record, has_file = SECRETS / "job.json", (PROJECT / "job.toml").exists()
    last = json.loads(record.read_text())["variables"] if record.exists() else {}
    folders = "VOLERY_PROJECT", "VOLERY_RUNS"
    given = {name: os.environ[name] for name in ("VOLERY_JOB", *folders) if name in os.environ}
    is_another_job = "VOLERY_JOB" in given and given["VOLERY_JOB"] != last.get("VOLERY_JOB", "")
    if not is_another_job and (lost := [name for name in folders if last.get(name) and name not in given]):
        sys.exit(
            f"error: the last job ran with {' '.join(f'{name}={shlex.quote(last[name])}' for name in lost)}, "
            "which this command lacks.\nTo go on with that job, put that in .env. "
            f"For the default folders, run once: {' '.join(f'{name}=' for name in lost)} docker compose up"
        )
    if last.get("VOLERY_JOB") and "VOLERY_JOB" not in given:
        if has_file or any(given.get(name, "") != last.get(name, "") for name in folders):
            sys.exit(
                "error: the last job came from VOLERY_JOB, which this command lacks, and there is now a job.toml or "
                "another folder.\nPut VOLERY_JOB in .env, or to drop it, run once: VOLERY_JOB= docker compose up"
            )
        given["VOLERY_JOB"] = last["VOLERY_JOB"]
        print("going on with the last VOLERY_JOB. To drop it, run once: VOLERY_JOB= docker compose up")
    try:
        arguments = shlex.split(given.get("VOLERY_JOB") or ("--config job.toml" if has_file else DEFAULT_JOB))
    except ValueError as error:
        sys.exit(f"error: VOLERY_JOB cannot be split into arguments: {error}.")
    _write(record, json.dumps({"variables": given, "arguments": arguments}), _user(RUNS)[0])


def ray_start(*options: str, takes_roles: bool) -> list[str]:
    """Given its address and a count of TPUs, Ray has no reason to look beyond the machine."""
    command = ["ray", "start", f"--node-ip-address={_address()}", '--resources={"TPU": 0}', *options]
    command.append(f"--object-store-memory={OBJECT_STORE_BYTES}")
    return command if takes_roles else [*command, "--num-cpus=0", "--num-gpus=0"]


def job() -> NoReturn:
    """The supervisor needs a Ray node of its own. It runs in the foreground, so that it gets the stop signal."""
    arguments = json.loads((SECRETS / "job.json").read_text())["arguments"]
    arguments += shlex.split(os.environ.get("VOLERY_JOB_FLAGS", ""))
    subprocess.run(ray_start(f"--address={HEAD}", takes_roles=False), check=True, stdout=subprocess.DEVNULL)
    _become(["volery", "train", *arguments, "--resume-if-present", f"--address={HEAD}"])


def healthy(port: str, path: str) -> bool:
    connection = http.client.HTTPConnection(_address(), int(port), timeout=10)
    connection.request("GET", path)
    return connection.getresponse().status == http.client.OK


def _address() -> str:
    return socket.gethostbyname(socket.gethostname())


def _become(command: list[str]) -> NoReturn:
    os.execvp(command[0], command)


def _become_the_owner() -> None:
    """Compose cannot ask who owns a folder, so without VOLERY_UID it starts a container as root."""
    if os.geteuid() == 0:
        user, group = _user(RUNS)
        os.setgroups([])
        os.setgid(group)
        os.setuid(user)


def _reach_the_stack_directly() -> None:
    """Docker hands every container the proxy in its client's config. An environment may need it for other hosts."""
    given = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    if given != "*":
        os.environ["no_proxy"] = os.environ["NO_PROXY"] = ",".join(filter(None, [given, "head,localhost,127.0.0.1"]))


def main(arguments: list[str]) -> None:
    if arguments not in (["setup"], ["choose-job"]):
        _become_the_owner()
    _reach_the_stack_directly()
    if (password := SECRETS / "redis-password").exists():
        os.environ.setdefault("VOLERY_REDIS", f"redis://:{password.read_text()}@redis:6379")
    match arguments:
        case ["setup"]:
            setup()
            copy_monitoring_files()
        case ["choose-job"]:
            choose_job()
        case ["head"]:
            _become(ray_start("--head", "--block", "--dashboard-host=0.0.0.0", takes_roles=False))
        case ["worker"]:
            _become(ray_start(f"--address={HEAD}", "--block", takes_roles=True))
        case ["job"]:
            job()
        case ["healthy", port, path]:
            sys.exit(not healthy(port, path))
        case _:
            _become(["volery", *arguments])


if __name__ == "__main__":
    main(sys.argv[1:])
