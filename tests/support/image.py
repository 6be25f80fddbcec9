"""The Dockerfile's steps without Docker: run by bubblewrap, in a root folder that borrows this machine's programs.

A fresh venv stands for the base image's Python, and the step that calls apt is left out. The venv borrows the
dependencies that the tests run on, unless VOLERY_CLEAN_IMAGE is set: then pip downloads them all.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
from pathspec import PathSpec

ROOT = Path(__file__).parents[2]
CLEAN = bool(os.environ.get("VOLERY_CLEAN_IMAGE"))
_SYSTEM = [path for path in ("/usr", "/bin", "/sbin", "/lib", "/lib64", "/sys", sys.base_prefix) if Path(path).exists()]
_BORROWED = str(Path(psutil.__file__).parents[1])  # site-packages


class Image:
    """Without a `build` section, it has only this machine's programs."""

    def __init__(self, root, build=None, *, user="0:0", entrypoint=()):
        self.root, self.user, self.entrypoint, self.workdir = root, user, list(entrypoint), "/"
        self.environment = {"PATH": "/opt/python/bin:/usr/sbin:/usr/bin:/bin", "LANG": "C.UTF-8"}
        self._mounts = _SYSTEM if CLEAN else [*_SYSTEM, _BORROWED]
        for name in "opt", "tmp":
            (root / name).mkdir(parents=True)
        subprocess.run(["cp", "-a", "/etc", root], check=True)
        if build:
            self._make_python()
            self._build(Path(build["context"]), build["dockerfile"], build["args"])

    def sandbox(self, tmp):
        tmp.chmod(0o1777)
        for path in map(Path, self._mounts):  # made here, as bubblewrap would close their parents to other users
            inside = (
                tmp / path.relative_to("/tmp") if path.is_relative_to("/tmp") else self.root / path.relative_to("/")
            )
            inside.mkdir(parents=True, exist_ok=True)
        binds = ["--bind", tmp, "/tmp"] + [word for path in self._mounts for word in ("--ro-bind", path, path)]
        private = ["--proc", "/proc", "--dev", "/dev", "--perms", "1777", "--tmpfs", "/dev/shm"]
        return [
            "bwrap",
            "--die-with-parent",
            "--unshare-pid",
            "--cap-add",
            "ALL",
            "--bind",
            self.root,
            "/",
            *binds,
            *private,
        ]

    def _make_python(self):
        venv = self.root / "opt" / "python"
        python, options = Path(sys.base_prefix, "bin", "python3"), "" if CLEAN else "--without-pip"
        self._run(f"{python} -m venv {options} /opt/python", {})
        if not CLEAN:
            (next(venv.glob("lib/*/site-packages")) / "borrowed.pth").write_text(_BORROWED)
            (venv / "bin" / "ray").write_text("#!/opt/python/bin/python\nfrom ray.scripts.scripts import main\nmain()")
            (venv / "bin" / "ray").chmod(0o755)

    def _build(self, context, dockerfile, given):
        ignored, arguments = PathSpec.from_lines("gitignore", (context / ".dockerignore").read_text().splitlines()), {}
        for line in re.sub(r"\\\n", " ", (context / dockerfile).read_text()).splitlines():
            match line.split(maxsplit=1):
                case ["ARG", text]:
                    name, _, default = shlex.split(text)[0].partition("=")
                    arguments[name] = given.get(name, default)
                case ["ENV", text]:
                    self.environment |= self._expand(text)
                case ["WORKDIR", text]:
                    self.workdir = text
                    (self.root / self.workdir.lstrip("/")).mkdir(parents=True, exist_ok=True)
                case ["COPY", text]:
                    *sources, target = text.split()
                    for source in sources:
                        self._copy(context, source, self.root / self.workdir.lstrip("/") / target, ignored)
                case ["RUN", text]:
                    if not text.startswith("apt-get"):
                        self._run(text, arguments)
                case ["USER", text]:
                    self.user = text
                case ["ENTRYPOINT", text]:
                    self.entrypoint = json.loads(text)
                case words:
                    assert not words or words[0] in ("#", "FROM", "CMD"), f"this test does not know: {line}"
        assert set(given) <= set(arguments)

    def _expand(self, text):
        """ENV's variables are written as in a shell."""
        pairs = subprocess.check_output(["/bin/sh", "-c", f"printf '%s\\n' {text}"], env=self.environment, text=True)
        return dict(pair.split("=", 1) for pair in pairs.splitlines())

    def _copy(self, context, source, target, ignored):
        def left_out(folder, names):
            return [name for name in names if ignored.match_file(Path(folder, name).relative_to(context))]

        assert not ignored.match_file(source), f".dockerignore hides {source}"
        if (context / source).is_dir():
            shutil.copytree(context / source, target, symlinks=True, ignore=left_out)
        else:
            shutil.copy(context / source, target)

    def _run(self, script, arguments):
        if CLEAN:  # pip's settings may name any folder of this machine
            pip = {
                name: value for name, value in os.environ.items() if re.match("PIP_|SSL_|.*_(PROXY|BUNDLE)", name, re.I)
            }
            extra = [word for path in Path("/opt").iterdir() for word in ("--ro-bind", path, path)]
        else:
            pip, extra = (
                {"PIP_NO_INDEX": "1", "PIP_NO_BUILD_ISOLATION": "0", "PIP_CONFIG_FILE": os.devnull},
                ["--unshare-net"],
            )
        command = [*self.sandbox(self.root / "tmp"), *extra, "--chdir", self.workdir, "sh", "-c", script]
        done = subprocess.run(command, env=self.environment | pip | arguments, capture_output=True, text=True)
        assert done.returncode == 0, f"{script}\n{done.stdout[-2000:]}\n{done.stderr}"
