"""docker-compose.yml without Docker: each service's own command, user, mounts and health check, as real processes.

Every container has its own network, process ids, host name and /tmp. The networks meet at one bridge, and no route
leads out. Redis and Prometheus are this machine's, and Grafana is left out. The host is awkward: its user's id is not
1000, the checkout was made with umask 077, and Docker's client config names a proxy, at which nothing listens.
"""

import contextlib
import itertools
import json
import os
import shutil
import subprocess
import urllib.parse
from pathlib import Path

import container_forks
import psutil
from fork_server import RAY_SETTINGS
from image import CLEAN, ROOT, Image
from processes import CAN_FORK, require_program, wait_until

_FOREIGN = {"redis": {}, "prom/prometheus": {"user": "65534:65534", "entrypoint": ["prometheus"]}}
_PROXY = dict.fromkeys(["http_proxy", "HTTP_PROXY", "https_proxy", "HTTPS_PROXY"], "http://192.0.2.1:3128")
OWNER = 1234


def compose_config(*files, checkout=ROOT, **variables):
    require_program("docker-compose")
    files = [f"--file={checkout / file}" for file in ("docker-compose.yml", *files)]
    command = ["docker-compose", *files, f"--env-file={os.devnull}", "--profile=*", "config", "--format=json"]
    text = subprocess.check_output(command, env={"PATH": os.environ["PATH"], **variables}, text=True)
    return json.loads(text.replace("$$", "$"))


def environment_of(service):
    """A variable without a value is not set."""
    return {name: value for name, value in service.get("environment", {}).items() if value is not None}


def _private_checkout(folder):
    wanted = {"actors", "common", "deploy", "learner", "replay_server", "src"}

    def left_out(at, names):
        is_top = at == str(ROOT)
        return [name for name in names if name not in wanted and Path(at, name).is_dir()] if is_top else ["__pycache__"]

    shutil.copytree(ROOT, folder, symlinks=True, ignore=left_out)
    subprocess.run(["chmod", "-R", "go=", folder], check=True)
    return folder


class Network:
    """A network namespace, which lasts as long as a process that waits on a pipe from this one."""

    def __init__(self):
        self._holder = subprocess.Popen(["unshare", "--net", "cat"], stdin=subprocess.PIPE)
        self.pid = self._holder.pid
        wait_until(lambda: psutil.Process(self.pid).name() == "cat", "the namespace exists")
        self.enter = ["nsenter", f"--target={self.pid}", "--net"]
        self.ip("link set lo up")

    def ip(self, *commands):
        subprocess.run([*self.enter, "ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)

    def close(self):
        self._holder.communicate()


class Container:
    def __init__(self, stack, service, number):
        self.service, self.name, self.address = service, f"{service}-{number}", f"192.0.2.{number}"
        self._stack, self._settings = stack, stack.config["services"][service]
        self._image = stack.image(self._settings)
        self.tmp = stack.folder / self.name
        self.tmp.mkdir()
        self._log = stack.folder / f"{self.name}.log"
        self._network = Network()
        stack.bridge.ip(
            f"link add v{number} type veth peer eth0 netns {self._network.pid}", f"link set v{number} master hub up"
        )
        self._network.ip(f"addr add {self.address}/24 dev eth0", "link set eth0 up")
        with stack.hosts.open("a") as hosts:
            hosts.write(f"{self.address} {self.name} {service}\n")
        self.process = None

    def start(self):
        with self._log.open("a") as log:
            command = self._inside([*self._image.entrypoint, *self._settings["command"]])
            self.process = subprocess.Popen(command, stdout=log, stderr=log, stdin=subprocess.DEVNULL, env={})

    def run(self, *command, workdir=None, **variables):
        """Like `docker compose exec`, through the image's entrypoint unless the first word is a path."""
        command = command if command[0].startswith("/") else [*self._image.entrypoint, *command]
        inside = self._inside(list(map(str, command)), workdir, variables)
        return subprocess.run(inside, capture_output=True, text=True, timeout=300, env={})

    @property
    def output(self):
        return self._log.read_text() if self._log.exists() else ""

    def is_healthy(self):
        assert self.process.poll() is None, f"{self.name} has ended:\n{self.output}"
        kind, *test = self._settings["healthcheck"]["test"]
        return self.run("/usr/bin/env", *(["sh", "-c", *test] if kind == "CMD-SHELL" else test)).returncode == 0

    def stop(self):
        """SIGTERM to its command, and then its grace period."""
        if self.process and self.process.poll() is None:
            (init,) = psutil.Process(self.process.pid).children()
            min(init.children(), key=psutil.Process.create_time).terminate()
            grace = self._settings.get("stop_grace_period", "10s").removesuffix("s").split("m")
            self.process.wait(sum(int(part) * 60**place for place, part in enumerate(reversed(grace))))

    def kill(self):
        if self.process and self.process.poll() is None:
            (init,) = psutil.Process(self.process.pid).children()
            init.kill()
            self.process.wait()

    def remove(self):
        self.kill()
        self._network.close()
        lines = self._stack.hosts.read_text().splitlines(keepends=True)
        self._stack.hosts.write_text("".join(line for line in lines if self.name not in line.split()))

    def _inside(self, command, workdir=None, variables=()):
        settings, stack = self._settings, self._stack
        user, group = settings.get("user", self._image.user).split(":")
        mounts = [("--ro-bind", stack.hosts, "/etc/hosts")]
        for volume in settings.get("volumes", ()):
            source = Path(volume["source"]) if volume["type"] == "bind" else stack.volume(volume["source"], self._image)
            source.mkdir(0o755, exist_ok=True)
            mounts.append(("--ro-bind" if volume.get("read_only") else "--bind", source, volume["target"]))
        if server := stack.fork_servers.get(self._image):
            mounts.append(("--bind", server.address, container_forks.SOCKET))
        for config in settings.get("configs", ()):
            path = self._image.root / config["target"].lstrip("/")
            if not path.exists():
                path.parent.mkdir(exist_ok=True)
                path.write_text(stack.config["configs"][config["source"]]["content"])
        environment = self._image.environment | _PROXY | environment_of(settings) | stack.variables | dict(variables)
        return [
            *(*self._network.enter, *self._image.sandbox(self.tmp), *itertools.chain(*mounts)),
            *("--unshare-uts", "--hostname", self.name, "--chdir", workdir or self._image.workdir),
            *(
                "setpriv",
                f"--reuid={user}",
                f"--regid={group}",
                "--clear-groups",
                "--inh-caps=-all",
                "--ambient-caps=-all",
            ),
            *("env", "-i", *(f"{name}={value}" for name, value in environment.items()), *command),
        ]


class Stack:
    variables = RAY_SETTINGS | {
        "OMP_NUM_THREADS": "1",  # tests run side by side
        "RAY_health_check_period_ms": "500",  # a killed node is missed sooner. A busy one has as long to answer
        "RAY_enable_metrics_collection": "0",  # nobody reads Ray's own metrics or task events, and they cost CPU
        "RAY_task_events_report_interval_ms": "0",
        "RAY_raylet_report_resources_period_milliseconds": "500",
    }

    def __init__(self, folder, **variables):
        self.folder, self.runs, self.project = folder, folder / "runs", folder / "project"
        self.project.mkdir(0o700)
        os.chown(self.project, OWNER, OWNER)
        self._checkout = _private_checkout(folder / "checkout")
        self.configure(**variables)
        self.hosts = folder / "hosts"
        self.hosts.write_text("127.0.0.1 localhost\n")
        self.bridge = Network()
        self.bridge.ip("link add hub type bridge", "addr add 192.0.2.1/24 dev hub", "link set hub up")
        self.fork_servers = {}
        self.containers, self.removed, self._images, self._numbers = [], [], {}, itertools.count(2)

    def configure(self, **variables):
        folders = {"VOLERY_RUNS": str(self.runs), "VOLERY_PROJECT": str(self.project)}
        self.config = compose_config(checkout=self._checkout, **folders, **variables)

    def image(self, settings):
        key = json.dumps(settings.get("build") or settings["image"])
        if key not in self._images:
            traits = {} if "build" in settings else _FOREIGN[settings["image"].partition(":")[0]]
            image = Image(self.folder / f"image-{len(self._images)}", settings.get("build"), **traits)
            if CAN_FORK and not CLEAN and settings.get("build") == self.config["services"]["worker"]["build"]:
                self.fork_servers[image] = container_forks.serve(image, ROOT / "src" / "volery")
            self._images[key] = image
        return self._images[key]

    def volume(self, name, image):
        """Prometheus's image gives a new volume to its user. Ours have no such folder, so it is root's."""
        path = self.folder / f"volume-{name}"
        if not path.exists():
            path.mkdir()
            if name == "prometheus":
                os.chown(path, *map(int, image.user.split(":")))
        return path

    def of(self, service):
        return [container for container in self.containers if container.service == service]

    def create(self, service):
        self.containers.append(Container(self, service, next(self._numbers)))
        return self.containers[-1]

    def up(self, *services):
        """Each after what it depends on."""
        for service in services:
            if self.of(service):
                continue
            settings = self.config["services"][service]
            self.up(*settings.get("depends_on", ()))
            for other, needs in settings.get("depends_on", {}).items():
                for container in self.of(other):
                    if needs["condition"] == "service_healthy":
                        wait_until(container.is_healthy, f"{container.name} is healthy", pause=1)
                    else:
                        assert container.process.wait(60) == 0, container.output
            for _ in range(settings.get("deploy", {}).get("replicas", 1)):
                self.create(service).start()

    def down(self):
        for container in reversed(self.containers):
            container.stop()
        self.remove_all()

    def remove_all(self):
        while self.containers:
            self.removed.append(self.containers.pop())
            self.removed[-1].remove()

    def query(self, expression):
        """Prometheus's answer now, as its series."""
        url = f"http://{self.of('prometheus')[0].address}:9090/api/v1/query?query={urllib.parse.quote(expression)}"
        reply = subprocess.run([*self.bridge.enter, "wget", "--no-proxy", "-qO-", url], capture_output=True)
        assert reply.returncode in (0, 4), f"Prometheus refuses {expression}"  # 4: it does not listen yet
        return json.loads(reply.stdout)["data"]["result"] if reply.stdout else []

    def close(self):
        with contextlib.closing(self.bridge):
            self.remove_all()
        for server in self.fork_servers.values():
            server.close()
