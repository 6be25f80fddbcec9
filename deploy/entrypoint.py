"""What a container runs: `setup`, `head`, `worker`, `job`, `healthy PORT PATH`, or else any `volery` command."""

import http.client
import os
import secrets
import shlex
import socket
import stat
import subprocess
import sys
from pathlib import Path
from typing import NoReturn

SECRETS, RUNS = Path("/secrets"), Path("/runs")
JOB_FILE = Path("job.toml")
DEFAULT_JOB = "sac --env Pendulum-v1"
HEAD = "head:6379"
OBJECT_STORE_BYTES = 512 << 20  # within the containers' shm_size


def setup() -> None:
    """As root: make the secrets once, and let the services' user write the runs."""
    user, group = map(int, os.environ["VOLERY_USER"].split(":"))
    _keep("ray-token", secrets.token_hex(32), user)
    password = _keep("redis-password", secrets.token_hex(32), user)
    _keep("redis.conf", f'requirepass {password}\nsave ""\n', user)
    found = RUNS.stat()
    try:
        if found.st_uid == 0 and not any(RUNS.iterdir()):  # Docker has just made it
            os.chown(RUNS, user, group)
        elif found.st_uid != user:  # its owner keeps it
            os.chown(RUNS, -1, group)
            RUNS.chmod(found.st_mode | stat.S_IRWXG)
    except OSError as error:  # as on NFS, where it may be writable all the same
        print(f"warning: the runs folder was left as it is ({error.strerror}). Set VOLERY_UID to its owner.")


def _keep(name: str, text: str, user: int) -> str:
    path, partial = SECRETS / name, SECRETS / f"{name}.partial"
    if not path.exists():
        partial.touch(0o600)
        partial.write_text(text)
        partial.replace(path)
    os.chown(path, user, -1)
    return path.read_text()


def ray_start(*options: str, takes_roles: bool) -> list[str]:
    """Given its address and a count of TPUs, Ray has no reason to look beyond the machine."""
    command = ["ray", "start", f"--node-ip-address={_address()}", '--resources={"TPU": 0}', *options]
    command.append(f"--object-store-memory={OBJECT_STORE_BYTES}")
    return command if takes_roles else [*command, "--num-cpus=0", "--num-gpus=0"]


def job() -> NoReturn:
    """The supervisor needs a Ray node of its own. It runs in the foreground, so that it gets the stop signal."""
    chosen = os.environ.get("VOLERY_JOB") or (f"--config {JOB_FILE}" if JOB_FILE.exists() else DEFAULT_JOB)
    try:
        arguments = shlex.split(chosen) + shlex.split(os.environ.get("VOLERY_JOB_FLAGS", ""))
    except ValueError as error:
        sys.exit(f"error: VOLERY_JOB cannot be split into arguments: {error}.")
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


def main(arguments: list[str]) -> None:
    if (password := SECRETS / "redis-password").exists():
        os.environ.setdefault("VOLERY_REDIS", f"redis://:{password.read_text()}@redis:6379")
    match arguments:
        case ["setup"]:
            setup()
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
