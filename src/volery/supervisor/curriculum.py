"""The attributes that a callback sets in the training environments."""

import json
import logging
import math
import time
from collections.abc import Iterable, Mapping

from pydantic import JsonValue

from volery.common.errors import RunFailed
from volery.common.messages import EnvChange, EnvChangeResult
from volery.common.secrets import redacted
from volery.runs.manifest import ManifestFile

_SHOW_EVERY_SECONDS = 10.0

logger = logging.getLogger(__name__)


class EnvChangeFailed(RunFailed):
    """An actor could not set an attribute."""


class Curriculum:
    """Publishes changes to the actors. One is stored once an actor has made it, so a resume never meets a wrong one."""

    def __init__(self, manifest: ManifestFile) -> None:
        self.change = EnvChange(values=manifest.current.env_values)
        self._manifest = manifest
        self._unconfirmed: dict[int, dict[str, JsonValue]] = {}
        self._shown_at = -math.inf

    def set(self, values: Mapping[str, JsonValue]) -> None:
        if (wanted := self.change.values | dict(values)) != self.change.values:
            self.change = EnvChange(number=self.change.number + 1, values=wanted)
            self._unconfirmed[self.change.number] = wanted

    def poll(self, results: Iterable[EnvChangeResult], env_steps: int) -> None:
        for result in results:
            if result.error:
                raise EnvChangeFailed(f"run.set_env failed: {result.error}")
            if values := self._unconfirmed.get(result.number):
                self._unconfirmed = {number: x for number, x in self._unconfirmed.items() if number > result.number}
                self._log(values, env_steps)
                self._manifest.commit(env_values=values)

    def _log(self, values: dict[str, JsonValue], env_steps: int) -> None:
        """The log file has every change, and the terminal as many as one can read."""
        old, now = self._manifest.current.env_values, time.monotonic()
        changed = [f"{k} = {json.dumps(redacted(x, k))}" for k, x in values.items() if k not in old or old[k] != x]
        if is_shown := now - self._shown_at >= _SHOW_EVERY_SECONDS:
            self._shown_at = now
        level = logging.INFO if is_shown else logging.DEBUG
        logger.log(level, "the envs have %s from about step %s", ", ".join(changed), f"{env_steps:,}")
