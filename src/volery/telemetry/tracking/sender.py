"""The process that follows a run's folder, and sends what is new to one tracker.

The folder is its only queue, so nothing is lost while the tracker cannot be reached, or when the run is killed.
"""

import contextlib
import hashlib
import json
import logging
import os
import re
import select
import sys
import tomllib
from collections.abc import Iterator
from typing import Any

from volery.common.locations import on_disk
from volery.common.secrets import redact_text, redacted, register_secrets
from volery.runs.folder import RunFolder
from volery.runs.history import Row, parse_rows, read_rows
from volery.telemetry.tracking.trackers import TRACKERS, TrackedRun, Tracker

_SEND_EVERY_SECONDS, _RETRY_SECONDS, _BYTES_AT_ONCE = 10.0, 30.0, 100_000


class Sender:
    """Connects when it can, and goes on from what the tracker has."""

    def __init__(self, name: str, folder: RunFolder) -> None:
        self._name, self._folder = name, folder
        self._tracker: Tracker | None = None
        self._offset = self._rows_read = 0
        self._downloads = contextlib.ExitStack()  # kept to the end, as a tracker may read a video later

    def send(self, is_last: bool) -> None:
        if self._tracker is None:
            self._tracker = TRACKERS[self._name](_describe(self._folder))
            _say(logging.INFO, f"tracking in {self._name}: {self._tracker.place}")
        for rows, offset in self._new_rows():
            if unsent := rows[max(0, self._tracker.rows - self._rows_read) :]:
                self._tracker.add_rows(unsent)
            self._offset, self._rows_read = offset, self._rows_read + len(rows)
        videos = (file for file in self._folder.videos.iterdir() if re.fullmatch(r"[0-9].*\.mp4", file.name))
        for file in sorted((x for x in videos if x.name not in self._tracker.videos), key=lambda x: x.stat().st_mtime):
            self._tracker.add_video(self._downloads.enter_context(on_disk(str(file))))
        if is_last:
            self._tracker.finish(_status(self._folder)["state"])
            self._downloads.close()

    def _new_rows(self) -> Iterator[tuple[list[Row], int]]:
        """Yields rows with the offset after them. A line that is still being written is left for the next time."""
        with contextlib.suppress(FileNotFoundError), self._folder.metrics.open("rb") as file:
            file.seek(offset := self._offset)
            while lines := [line for line in file.readlines(_BYTES_AT_ONCE) if line.endswith(b"\n")]:
                file.seek(offset := offset + sum(map(len, lines)))
                yield list(parse_rows(lines)), offset


def _describe(folder: RunFolder) -> TrackedRun:
    starts = list(read_rows(folder.starts))
    run_id = hashlib.sha256(json.dumps(starts[:1] or folder.path.name).encode()).hexdigest()[:16]
    settings = dict(_dotted(tomllib.loads(folder.config.read_bytes().decode("utf-8-sig"))))
    register_secrets(settings)
    masked = {key: redacted(value, key) for key, value in settings.items()}
    earlier = sum(row["time"] < starts[-1]["time"] for row in read_rows(folder.metrics)) if starts else 0
    return TrackedRun(run_id, folder.path, masked, "updates" if _status(folder)["offline"] else "env_steps", earlier)


def _dotted(table: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        if isinstance(value, dict) and not prefix:
            yield from _dotted(value, f"{key}.")
        else:
            yield (
                prefix + key,
                json.loads(value) if key in ("env_kwargs", "wrappers") and isinstance(value, str) else value,
            )


def _status(folder: RunFolder) -> Any:
    return json.loads(folder.status.read_bytes())


def _say(level: int, message: str) -> None:
    with contextlib.suppress(OSError):  # the supervisor was killed
        os.write(1, f"{level} {' '.join(redact_text(message).split())[:300]}\n".encode())


def main(name: str, folder: RunFolder) -> int:
    register_secrets({key: value for key, value in os.environ.items() if key.startswith(("MLFLOW", "WANDB", "AWS"))})
    sender, is_failing, is_last = Sender(name, folder), False, False
    while True:
        try:
            sender.send(is_last)
            is_failing = False
        except Exception as error:  # noqa: BLE001 (each library has its own types)
            if not is_failing:
                _say(logging.WARNING, f"{name} cannot be reached, and is tried again: {type(error).__name__}: {error}")
            is_failing = True
        if is_last:
            return int(is_failing)
        is_last = bool(select.select([sys.stdin], [], [], _RETRY_SECONDS if is_failing else _SEND_EVERY_SECONDS)[0])


if __name__ == "__main__":
    sys.stdout = sys.stderr  # whatever the libraries print is dropped
    sys.exit(main(sys.argv[1], RunFolder.at(sys.argv[2])))
