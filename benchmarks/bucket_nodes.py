"""Two Ray nodes that share only a bucket: each is destroyed with its disk, and the bucket is cut off for a minute.

sudo python benchmarks/bucket_nodes.py

It needs Linux, `bwrap`, `ip` and `minio`. Everything runs in network namespaces with no route out. A node sees this
machine's files read-only, and can write only to a disk in memory of its own.
"""

import contextlib
import json
import os
import secrets
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable
from pathlib import Path

import psutil
from commands import volery
from s3 import BUCKET, s3_server

# isort: split
from audit import all_samples, assert_each_step_once, assert_exact, stored_shards
from processes import SUPPORT, wait_until
from stack import Network

from volery.common.errors import UserError
from volery.runs.folder import RunFolder
from volery.runs.manifest import Manifest
from volery.runs.status import Status, read_status

HUB, STORE, RUN = "192.0.2.1", "192.0.2.250", f"s3://{BUCKET}/run"
WARMUP, N_STEP, CUT_SECONDS = 200, 3, 60
SERVING = "--metrics-host", "0.0.0.0", "--metrics-port", 9464
TRAIN = f"td3 --env toy_envs:Counting-v0 --steps 1e6 --actors.count 4 --replay.shards 2 --algo.warmup-steps {WARMUP}"
TRAIN += f" --algo.n-step {N_STEP} --algo.updates-per-step 0.5 --algo.width 16 --algo.batch-size 8 --eval.every 0"


class Node:
    """With its own network, host name, process ids, home and /tmp."""

    def __init__(self, number: int, hosts: Path, head: "Node | None") -> None:
        self.name, self.address, self._network = f"node-{number}", f"192.0.2.{number}", Network()
        ip(f"link add v{number} type veth peer eth0 netns {self._network.pid}", f"link set v{number} master hub up")
        self._network.ip(f"addr add {self.address}/24 dev eth0", "link set eth0 up")
        place = f"--address={head.address}:6379" if head else "--head --dashboard-host=0.0.0.0"
        ray = f"ray start {place} --node-ip-address={self.address} --num-cpus=2 --object-store-memory=200000000 --block"
        variables = {"HOME": "/mnt", "TMPDIR": "/mnt", "XDG_STATE_HOME": "/mnt", "NUMBA_CACHE_DIR": "/mnt"}
        variables |= {"RAY_USAGE_STATS_ENABLED": "0", "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
        disk = f"--ro-bind / / --ro-bind {hosts} /etc/hosts --dev /dev --proc /proc --tmpfs /mnt --chdir /mnt"
        command = f"bwrap {disk} --unshare-pid --unshare-uts --hostname {self.name} --die-with-parent sh -c".split()
        start = f"echo '{{}}' > ray_bootstrap_config.yaml && exec {ray}"  # that file keeps Ray from metadata addresses
        self._process = subprocess.Popen(
            [*self._network.enter, *command, start], env=os.environ | variables, stdout=subprocess.DEVNULL
        )
        if not head:
            wait_until(lambda: self.get(8265, "api/version"), "the dashboard answers", 600, 1)

    def get(self, port: int, path: str) -> str | None:
        with contextlib.suppress(OSError):
            login = {"Authorization": f"Bearer {os.environ['RAY_AUTH_TOKEN']}"}
            request = urllib.request.Request(f"http://{self.address}:{port}/{path}", headers=login)
            return urllib.request.urlopen(request, timeout=10).read().decode()

    def metric(self, name: str) -> float:
        lines = wait_until(lambda: self.get(9464, "metrics"), "the metrics are served").splitlines()
        return sum(float(line.rpartition(" ")[2]) for line in lines if line.startswith(f"volery_{name}{{"))

    def submit(self, *arguments: object) -> None:
        volery("submit", "--address", f"http://{self.address}:8265", "--detach", "--", *arguments, *SERVING)

    def destroy(self) -> None:
        if self._process.poll() is None:
            self._network.ip("link set eth0 down")  # so that nobody hears of its processes' end
            for init in psutil.Process(self._process.pid).children():
                init.kill()
            self._process.wait()
            self._network.close()


def ip(*commands: str) -> None:
    subprocess.run(["ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)


def wait_for(condition: Callable[[Status], object], what: str) -> Status:
    def check() -> Status | None:
        with contextlib.suppress(UserError):
            return status if condition(status := read_status(RunFolder.at(RUN))) else None

    started, status = time.monotonic(), wait_until(check, what, 900, 1)
    hosts = ", ".join(f"{role.role} {role.index} on {role.host}" for role in status.roles if role.role != "actor")
    print(f"{what} after {time.monotonic() - started:.0f} s: {status.env_steps:,} steps; {hosts}", flush=True)
    return status


def trains_on(nodes: list[Node], before: Status | None, what: str) -> Status:
    names, updates = {node.name for node in nodes}, before.updates if before else 0
    return wait_for(
        lambda now: (
            now.state == "running" and {role.host for role in now.roles} <= names and now.updates > updates + 300
        ),
        what,
    )


def cut_the_store(head: Node) -> None:
    ip(f"addr del {STORE}/32 dev hub")  # packets to it are dropped without a word
    for seconds in range(10, CUT_SECONDS + 1, 10):
        time.sleep(10)
        names = "env_steps_total", "storage_backlog_bytes", "storage_outage", "memory_bytes", "restarts_total"
        print(f"  {seconds} s:", *(f"{name} {head.metric(name):,.0f}" for name in names), flush=True)
    ip(f"addr add {STORE}/32 dev hub")


def main() -> None:
    ip("link set lo up", "link add hub address 02:00:00:00:00:01 type bridge", f"addr add {HUB}/24 dev hub")
    ip("link set hub up", f"addr add {STORE}/32 dev hub")
    with s3_server(STORE), tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        stack.enter_context(contextlib.chdir(SUPPORT))
        os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32))
        names = "".join(f"192.0.2.{number} node-{number}\n" for number in range(2, 7))
        (hosts := Path(scratch, "hosts")).write_text(f"127.0.0.1 localhost\n{names}")

        def start(number: int, head: Node | None = None) -> Node:
            stack.callback((node := Node(number, hosts, head)).destroy)
            return node

        worker = start(3, head := start(2))
        wait_until(lambda: (head.get(8265, "api/v0/nodes") or "").count("ALIVE") == 2, "both nodes are up", 600, 1)
        head.submit(*TRAIN.split(), "--env-kwargs", json.dumps({"delay": 0.02}), "--run-dir", RUN)
        status = trains_on([head, worker], None, "it trains")
        assert {role.host for role in status.roles if role.role == "shard"} == {head.name, worker.name}

        cut_the_store(head)
        status = trains_on([head, worker], read_status(RunFolder.at(RUN)), "it trains with the store back")

        worker.destroy()
        worker = start(4, head)
        status = trains_on([head, worker], status, "it trains without the worker's node")

        counted = head.metric("env_steps_total")
        head.destroy()
        stored = sum(shard.ingest.inserted for shard in stored_shards(RUN, scratch))
        print(f"the head is lost at {counted:,.0f} counted steps, and the bucket has {stored:,}")
        assert stored >= counted
        worker = start(6, head := start(5))  # the old worker's node is left running
        head.submit("resume", RUN, "--steps", steps := (stored // 1_000 + 4) * 1_000)
        status = wait_for(lambda now: now.state == "finished", "it has finished on a new cluster")

        samples = all_samples(stored_shards(RUN, scratch))
        assert_exact(samples, N_STEP)
        held = sum(assert_each_step_once(samples, from_start=False).values())
        lost = Manifest.read(RunFolder.at(RUN)).lost_steps
        print(f"{status.env_steps:,} steps, {held:,} in replay, {lost} lost, {status.updates:,} updates")
        assert (status.env_steps, held, lost, status.updates) == (steps, steps, 0, (steps - WARMUP) // 2)
        print(RunFolder.at(RUN).log("supervisor").read_bytes().decode())


if __name__ == "__main__":
    if sys.argv[1:] != ["--inside"]:
        os.execvp("unshare", ["unshare", "--net", sys.executable, __file__, "--inside"])
    assert set(psutil.net_if_addrs()) <= {"lo"}, "it must have a network of its own"
    main()
