"""Running a stored policy: to score it, or to record its episodes as demonstrations."""

import contextlib
from collections.abc import Callable
from statistics import fmean, pstdev

import numpy as np

from volery.actors.envs import as_envs, make_envs
from volery.actors.step_result import BatchedEnvs, StepResult
from volery.actors.video import recording_video
from volery.actors.writer import RowWriter
from volery.common.chunk import concatenate, select_rows
from volery.common.errors import RunFailed, UserError
from volery.common.locations import Location, storage_at, write_atomically
from volery.common.metrics import success_rate
from volery.common.settings import JsonModel
from volery.common.spec import Array, Columns, Spec
from volery.demos.file import Demos, schema
from volery.learner.backend.hardware import torch_threads
from volery.runs.outputs import output_path
from volery.tools.players import Player


class Scores(JsonModel):
    """The result of `volery.evaluate` and `volery eval --json`. After an invalid value there is no score."""

    mean_return: float | None
    std_return: float | None
    success_rate: float | None
    returns: list[float | None]
    lengths: list[int | None]
    faults: list[str]
    cut_episodes: int
    updates: int


def evaluate(player: Player, episodes: int | None, seed: int, video: Location | None = None) -> Scores:
    episodes = episodes or player.episodes
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch_threads(1))  # beside a live run, more threads would only wait for one another
        if video:
            envs = as_envs(stack.enter_context(recording_video(player.env_factory, player.spec, video)), player.spec)
        else:
            envs = make_envs(player.env_factory, player.spec, player.envs_for(episodes))
        stack.callback((envs := player.translated(envs)).close)
        evaluation = player.play(envs, episodes, seed)
    is_scored = not evaluation.faults
    return Scores(
        mean_return=fmean(evaluation.returns) if is_scored else None,
        std_return=pstdev(evaluation.returns) if is_scored else None,
        success_rate=success_rate(evaluation.episodes) if is_scored else None,
        returns=[each.total_reward if each.length else None for each in evaluation.episodes],
        lengths=[each.length or None for each in evaluation.episodes],
        faults=evaluation.faults,
        cut_episodes=evaluation.cut_off,
        updates=player.updates,
    )


class _RecordingEnvs:
    """Keeps one environment's steps as rows. The reset after an episode is left out, as the next has its own."""

    def __init__(self, envs: BatchedEnvs, spec: Spec) -> None:
        self.count, self.close = envs.count, envs.close
        self.parts: list[Columns] = []
        self._envs, self._spec, self._writer = envs, spec, RowWriter(envs.count)

    def reset(self, seeds: list[int]) -> StepResult:
        result = self._envs.reset(seeds)
        self.parts.append(self._writer.rows(result, self._spec.action.zeros(self.count), 0))
        return result

    def step(self, actions: Array) -> StepResult:
        result = self._envs.step(actions)
        rows = self._writer.rows(result, actions, 0)
        self.parts.append(select_rows(rows, rows["counted"]))
        return result


def record(open_player: Callable[[], Player], episodes: int, seed: int, out: str) -> tuple[Demos, float]:
    """Records the episodes that `volery eval` would play. Returns the demonstrations and their mean return."""
    path = output_path(out)
    if path.suffix.lower() in (".npy", ".npz"):
        raise UserError(
            f"{out} would not be a NumPy file, as demonstrations are written as safetensors. Choose another suffix."
        )
    if (file := storage_at(path)).exists() and file.stat().st_size:
        raise UserError(f"{out} exists, and is something else. Choose another --out.")
    spec = (player := open_player()).spec
    envs = _RecordingEnvs(player.translated(make_envs(player.env_factory, spec, 1)), spec)
    with contextlib.closing(envs), torch_threads(1):
        if player.settings.agents > 1:
            raise UserError("an environment with several agents cannot be recorded.")
        if envs.count > 1:
            raise UserError("recording needs one environment at a time. Give the factory the argument num_envs.")
        evaluation = player.play(envs, episodes, seed)
    if evaluation.faults:
        raise RunFailed(f"nothing was recorded, as a bad step cut an episode short: {evaluation.faults[0]}.")
    rows = concatenate(envs.parts)
    rows["truncated"] |= np.roll(rows["first"], -1) & ~rows["first"] & ~rows["terminated"]  # where it was cut off
    demos = Demos(spec, {name: rows[name] for name in schema(spec)})
    write_atomically(output_path(out), demos.encode())  # checked again, as recording takes long
    return demos, fmean(evaluation.returns)
