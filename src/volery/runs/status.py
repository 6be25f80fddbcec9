"""The state of a run, as `volery status` shows it and `volery.train` returns it."""

import json
from typing import Annotated, Literal

from pydantic import Field, JsonValue, PlainSerializer, PlainValidator

from volery.common.errors import UserError
from volery.common.locations import Location, locate
from volery.common.messages import ClientStatus
from volery.common.metrics import BottleneckPart, ProgressUnit, position_in
from volery.common.settings import JsonModel
from volery.runs.folder import RunFolder
from volery.runs.lease import live_holder

RunKind = Literal["policy", "translator"]
"""What a run trains."""
RunState = Literal["starting", "running", "stopped", "finished", "failed"]
CLOSING = "close()"
"""What a role is waiting on while its environments close."""


class RoleStatus(JsonModel):
    """The state of one worker, or of the supervisor."""

    role: Literal["supervisor", "learner", "shard", "actor", "evaluator", "gateway"]
    index: int = 0
    host: str | None = None
    pid: int | None = None
    """None until the role has a process."""
    restarts: int = 0
    waiting_on: str | None = None
    last_fault: str | None = None


class Diagnosis(JsonModel):
    """A sign that a run is not learning."""

    problem: str
    """One of `volery.telemetry.metrics.PROBLEMS`."""
    message: str
    """What was seen, and what to try."""


class Status(JsonModel):
    """The progress and health of a run, as stored in status.json."""

    format: int = 2
    run_dir: Annotated[Location, PlainValidator(locate), PlainSerializer(str, when_used="json")]
    kind: RunKind = "policy"
    algorithm: str
    env: str
    state: RunState = "starting"
    error: str | None = None
    stop_reason: str | None = None
    """What ended the run before its steps: a setting such as stop.return, or callback."""
    seconds: float = 0.0
    """The wall time of all its starts."""
    steps: int
    """The env steps at which the run ends, or the updates if it is offline."""
    offline: bool = False
    env_steps: int = 0
    warmup_steps: int = 0
    updates: int = 0
    replay_steps: int = 0
    replay_capacity: int
    bottleneck: BottleneckPart = "actors"
    advice: str = ""
    """What would relieve the bottleneck."""
    detail: str = ""
    """Progress that the counts do not show, as text: an algorithm's preparation, or a translator's losses."""
    steps_per_second: float = 0.0
    updates_per_second: float = 0.0
    episode_return: float | None = None
    eval_return: float | None = None
    success_rate: float | None = None
    eval_success_rate: float | None = None
    eval_bad_episodes: int = 0
    """Episodes of the latest evaluation that a NaN or other invalid value ended. With any, it has no score."""
    eval_cut_episodes: int = 0
    """Episodes of the latest evaluation that were truncated at the default step limit."""
    bad_steps: int = 0
    diagnosis: tuple[Diagnosis, ...] = ()
    env_values: dict[str, JsonValue] = Field(default_factory=dict)
    """The attributes that a callback has set in the training envs."""
    listen: str | None = None
    """The address at which outside clients connect."""
    clients: tuple[ClientStatus, ...] = ()
    intervention_rate: float | None = None
    metrics_url: str | None = None
    roles: tuple[RoleStatus, ...] = ()

    @property
    def is_live(self) -> bool:
        return self.state in ("starting", "running")

    @property
    def stop_rule(self) -> str | None:
        """The `stop.*` setting that has ended the training, if any."""
        return self.stop_reason if (self.stop_reason or "").startswith("stop.") else None

    @property
    def unit(self) -> ProgressUnit:
        return "updates" if self.offline else "steps"

    @property
    def position(self) -> int:
        """How many of `steps` are done."""
        return position_in(self.unit, self.env_steps, self.updates)

    def encode(self) -> bytes:
        return self.model_dump_json(indent=1, exclude={"run_dir"}).encode()  # a folder may be moved

    def write(self, folder: RunFolder) -> None:
        folder.status.write(self.encode(), durable=not self.is_live)


class LiveFiles:
    """status.json and metrics.prom, which a run rewrites several times a second."""

    def __init__(self, folder: RunFolder) -> None:
        self._status, self._metrics = folder.status.rewriter(), folder.latest_metrics.rewriter()

    def write(self, status: Status, metrics: bytes) -> None:
        """Call it for each change, so that after a kill the counters start no lower than any scrape saw."""
        self._metrics.rewrite(metrics, durable=not status.is_live)
        self._status.rewrite(status.encode(), durable=not status.is_live)


def read_status(folder: RunFolder) -> Status:
    """Reads status.json. A run that claims to be live but has no supervisor is reported as failed."""
    supervised = live_holder(folder) is not None  # first: a supervisor writes its last status, then releases
    try:
        status = Status.model_validate(json.loads(folder.status.read_bytes()) | {"run_dir": folder.path})
    except (OSError, ValueError, TypeError) as error:
        raise UserError(f"{folder.status} is missing or damaged. To write it again: volery resume {folder}") from error
    if status.is_live and not supervised and live_holder(folder) is None:
        return status.model_copy(update={"state": "failed", "error": "the supervisor was killed, or its machine lost."})
    return status
