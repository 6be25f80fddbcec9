"""W&B and MLflow behind one interface. Each finds a run again by its id, and knows how much it has of it."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from volery.common.locations import Location
from volery.runs.history import Row

PROJECT = "volery"
_MAX_BATCH = 1_000  # MLflow's limit


@dataclass(frozen=True)
class TrackedRun:
    """What a tracker is told of a run."""

    id: str
    """The same for all of its starts."""
    folder: Location
    settings: Mapping[str, Any]
    """By dotted key, with secrets masked."""
    step_key: str
    earlier_rows: int
    """The rows of metrics.jsonl from before this start."""


class Tracker(Protocol):
    rows: int
    """How many rows of metrics.jsonl it has."""
    videos: set[str]
    place: str

    def add_rows(self, rows: Sequence[Row]) -> None: ...

    def add_video(self, file: Path) -> None: ...

    def finish(self, state: str) -> None: ...


class Wandb:
    """W&B's own step is the number of the row. Its charts use the run's steps."""

    def __init__(self, run: TrackedRun) -> None:
        import wandb

        home = run.folder if isinstance(run.folder, Path) else Path.cwd()  # W&B needs a disk for its own files
        was_offline = any((home / "wandb").glob(f"offline-run-*-{run.id}"))
        settings = wandb.Settings(
            console="off", disable_git=True, save_code=False, silent=True, init_timeout=15, symlink=False,
            x_disable_meta=True, x_disable_stats=True, x_save_requirements=False,
        )  # fmt: skip
        self._video_type = wandb.Video
        self._run = wandb.init(
            id=run.id,
            name=os.environ.get("WANDB_NAME", run.folder.name),
            project=os.environ.get("WANDB_PROJECT", PROJECT),
            dir=home,
            resume="allow",
            settings=settings,
        )
        self._run.config.update(dict(run.settings), allow_val_change=True)
        self._run.define_metric("*", step_metric=run.step_key)
        self.rows = run.earlier_rows if was_offline and self._run.settings.mode == "offline" else self._run.step
        self.videos = set(self._run.summary.get("videos_sent", "").split())
        self.place = self._run.url or f"{home / 'wandb'} (offline)"

    def add_rows(self, rows: Sequence[Row]) -> None:
        for row in rows:
            self._run.log(row, step=self.rows, commit=True)
            self.rows += 1

    def add_video(self, file: Path) -> None:
        """It joins the next row, or else ends up in one of its own."""
        self._run.log({"eval_video": self._video_type(str(file), format="mp4")}, step=self.rows, commit=False)
        self.videos.add(file.name)
        self._run.summary["videos_sent"] = " ".join(sorted(self.videos))

    def finish(self, state: str) -> None:
        self._run.finish(exit_code=int(state not in ("finished", "stopped")))


class Mlflow:
    """The run has the tags `volery.id` and `volery.rows`. MLflow cannot change a parameter, so changes become tags."""

    def __init__(self, run: TrackedRun) -> None:
        import mlflow

        self._entities, self._client, self._step_key = mlflow.entities, mlflow.MlflowClient(), run.step_key
        client, name = self._client, os.environ.get("MLFLOW_EXPERIMENT_NAME", PROJECT)
        known = client.get_experiment_by_name(name)
        experiment = known.experiment_id if known else client.create_experiment(name)
        found = client.search_runs([experiment], f"tags.`volery.id` = '{run.id}'")
        tracked = found[0] if found else client.create_run(experiment, None, {"volery.id": run.id}, run.folder.name)
        self._id, stored = tracked.info.run_id, tracked.data.params
        client.update_run(self._id, "RUNNING")
        settings = {_mlflow_key(key): str(value)[:5_000] for key, value in run.settings.items()}
        client.log_batch(
            self._id,
            params=[mlflow.entities.Param(key, value) for key, value in settings.items() if key not in stored],
            tags=[
                mlflow.entities.RunTag(key, value) for key, value in settings.items() if stored.get(key, value) != value
            ],
        )
        self.rows = int(tracked.data.tags.get("volery.rows", 0))
        self.videos = {Path(each.path).name for each in client.list_artifacts(self._id, "videos")} if found else set()
        self.place = f"the experiment {name}, run {self._id}"

    def add_rows(self, rows: Sequence[Row]) -> None:
        metrics = [
            self._entities.Metric(_mlflow_key(key), value, int(1000 * row["time"]), int(row.get(self._step_key, 0)))
            for row in rows
            for key, value in row.items()
            if key not in ("format", "time")
        ]
        for start in range(0, len(metrics), _MAX_BATCH):
            self._client.log_batch(self._id, metrics[start : start + _MAX_BATCH])
        self._client.set_tag(self._id, "volery.rows", self.rows + len(rows))
        self.rows += len(rows)

    def add_video(self, file: Path) -> None:
        self._client.log_artifact(self._id, str(file), "videos")
        self.videos.add(file.name)

    def finish(self, state: str) -> None:
        self._client.set_terminated(self._id, {"finished": "FINISHED", "failed": "FAILED"}.get(state, "KILLED"))


def _mlflow_key(name: str) -> str:
    return re.sub(r"[^\w./ -]|\.\.+|//+", "_", name)[:250]


TRACKERS: dict[str, type[Wandb | Mlflow]] = {"wandb": Wandb, "mlflow": Mlflow}
