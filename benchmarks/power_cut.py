"""A power cut, simulated: a folder goes back to what `fsync` had made durable, and keeps nothing else.

A file keeps the bytes that it had when it was last synced. A folder keeps the names that it had when it was.
"""

import contextlib
import json
import os
import shutil
import time
from pathlib import Path

VARIABLE = "POWER_CUT_DISK"


class Disk:
    def __init__(self, path: Path) -> None:
        """`path` holds a journal of the syncs, and a link to each file, so that its content outlasts its name."""
        self._path = path
        path.mkdir(exist_ok=True)

    def environment(self) -> dict[str, str]:
        """With these variables, every Python process reports its syncs."""
        (self._path / "sitecustomize.py").write_text("import power_cut\npower_cut.watch_this_process()\n")
        folders = str(self._path), str(Path(__file__).parent), os.environ.get("PYTHONPATH")
        return {VARIABLE: str(self._path), "PYTHONPATH": os.pathsep.join(filter(None, folders))}

    def fsync(self, descriptor: int, real=os.fsync) -> None:
        entry = self._state_of(Path(f"/proc/self/fd/{descriptor}").readlink())
        real(descriptor)
        self._note(entry)

    def copy_durable(self, folder: Path, to: Path) -> None:
        lines = (self._path / "journal").read_text().split("\n")[:-1]
        latest = {key: state for _, key, state in sorted(map(json.loads, lines), key=lambda entry: entry[0])}

        def copy(source: Path, target: Path) -> None:
            target.mkdir()
            for name, inode in latest.get(str(source), {}).items():
                if inode is None:
                    copy(source / name, target / name)
                else:
                    (target / name).write_bytes((self._path / str(inode)).read_bytes()[: latest.get(inode, 0)])

        copy(folder, to)

    def cut(self, folder: Path) -> None:
        """Whoever writes there must be dead."""
        self.copy_durable(folder, left := self._path / "left")
        shutil.rmtree(folder)
        left.rename(folder)
        for path in folder, *folder.rglob("*"):
            self._note(self._state_of(path))

    def _state_of(self, path: Path) -> list:
        now = time.time_ns()
        if not path.is_dir():
            return [now, self._keep(path), path.stat().st_size]
        names = {}
        for child in path.iterdir():
            with contextlib.suppress(FileNotFoundError):
                names[child.name] = None if child.is_dir() else self._keep(child)
        return [now, str(path), names]

    def _keep(self, file: Path) -> int:
        os.link(file, link := self._path / f"{os.getpid()}-{time.time_ns()}")
        inode = link.stat().st_ino
        link.replace(self._path / str(inode))
        link.unlink(missing_ok=True)  # a rename onto the same file does nothing
        return inode

    def _note(self, entry: list) -> None:
        with (self._path / "journal").open("ab", buffering=0) as journal:
            journal.write(json.dumps(entry).encode() + b"\n")


def watch_this_process() -> None:
    os.fsync = Disk(Path(os.environ[VARIABLE])).fsync
