"""Running a stored policy: to score it, or to record its episodes as demonstrations."""

import contextlib
from collections.abc import Callable, Mapping
from pathlib import Path
from statistics import fmean, pstdev
from typing import Any

import numpy as np
import torch

from volery.actors.envs import as_envs, make_envs
from volery.actors.evaluator import Evaluation
from volery.actors.step_result import BatchedEnvs, StepResult
from volery.actors.writer import RowWriter, select_rows
from volery.common.chunk import concatenate
from volery.common.errors import RunFailed, UserError
from volery.common.files import write_atomically
from volery.common.metrics import success_rate
from volery.common.spec import Array, Columns, Spec
from volery.demos.file import Demos, schema
from volery.runs.experiments import stored_experiment
from volery.runs.fingerprint import fingerprint
from volery.runs.folder import RunFolder
from volery.runs.policies import build_agent, open_policy
from volery.runs.starts import changed_code
from volery.runs.translators import describe_translation, translator_file, with_translator
from volery.telemetry.terminal import print_message
from volery.tools.outputs import output_path
from volery.tools.video import recording_video


class PolicyRunner:
    """A run's stored policy and experiment, ready to play episodes."""

    def __init__(
        self,
        folder: RunFolder,
        which: str,
        max_episode_steps: int | None = None,
        trust_code: bool = False,
        elsewhere: Mapping[str, Any] | None = None,
    ) -> None:
        """`elsewhere` are settings that replace the run's environment or its translator."""
        self.info, tensors = open_policy(folder.path, which, trust_code)
        limit = {} if max_episode_steps is None else {"eval.max_episode_steps": max_episode_steps}
        self.experiment = stored_experiment(folder, limit, trust_code, elsewhere)
        other = self.experiment.config.pixels.translator if "pixels.translator" in (elsewhere or {}) else None
        self._translator = translator_file(other) if other else folder.translator
        if "env" not in (elsewhere or {}) and (changed := changed_code(folder, fingerprint(self.experiment))):
            print_message(
                f"warning: the code of {', '.join(changed)} has changed since {folder} was trained", is_problem=True
            )
        if (pixels := self.experiment.config.pixels).translator and not other:
            print_message(
                f"{describe_translation(pixels)} (to leave it out: --pixels.translator none)", is_problem=True
            )
        torch.set_num_threads(1)  # beside a live run, more threads would spend their time waiting for one another
        self._agent = build_agent(self.info, tensors)

    def translated(self, envs: BatchedEnvs) -> BatchedEnvs:
        return with_translator(envs, self.experiment.spec, self.experiment.config.pixels, self._translator)

    def play(self, envs: BatchedEnvs, episodes: int, seed: int) -> Evaluation:
        evaluation = Evaluation(self.experiment.evaluation_settings, envs, self._agent, episodes, seed)
        while not evaluation.finished:
            evaluation.step()
        return evaluation


def evaluate(runner: PolicyRunner, episodes: int | None, seed: int, video: Path | None = None) -> dict[str, Any]:
    """Returns the result that `volery eval --json` prints. After a NaN or other invalid value there is no score."""
    experiment = runner.experiment
    env_factory, spec = experiment.env_factory, experiment.spec
    episodes = episodes or experiment.config.eval.episodes
    with contextlib.ExitStack() as stack:
        if video:
            envs = as_envs(stack.enter_context(recording_video(env_factory, spec, video)), spec)
        else:
            envs = make_envs(env_factory, spec, experiment.evaluation_envs(episodes))
        stack.callback((envs := runner.translated(envs)).close)
        evaluation = runner.play(envs, episodes, seed)
    is_scored = not evaluation.faults
    return {
        "mean_return": fmean(evaluation.returns) if is_scored else None,
        "std_return": pstdev(evaluation.returns) if is_scored else None,
        "success_rate": success_rate(evaluation.episodes) if is_scored else None,
        "returns": [each.total_reward if each.length else None for each in evaluation.episodes],
        "lengths": [each.length or None for each in evaluation.episodes],
        "faults": evaluation.faults,
        "cut_episodes": evaluation.cut_off,
        "updates": runner.info.updates,
    }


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


def record(open_runner: Callable[[], PolicyRunner], episodes: int, seed: int, out: str) -> tuple[Demos, float]:
    """Records the episodes that `volery eval` would play. Returns the demonstrations and their mean return."""
    path = output_path(out)
    if path.suffix.lower() in (".npy", ".npz"):
        raise UserError(
            f"{out} would not be a NumPy file, as demonstrations are written as safetensors. Choose another suffix."
        )
    if path.exists() and path.stat().st_size:
        raise UserError(f"{out} exists, and is something else. Choose another --out.")
    runner = open_runner()
    spec = runner.experiment.spec
    with contextlib.closing(
        envs := _RecordingEnvs(runner.translated(make_envs(runner.experiment.env_factory, spec, 1)), spec)
    ):
        if envs.count > 1:
            raise UserError("recording needs one environment at a time. Give the factory the argument num_envs.")
        evaluation = runner.play(envs, episodes, seed)
    if evaluation.faults:
        raise RunFailed(f"nothing was recorded, as a bad step cut an episode short: {evaluation.faults[0]}.")
    rows = concatenate(envs.parts)
    rows["truncated"] |= np.roll(rows["first"], -1) & ~rows["first"] & ~rows["terminated"]  # where it was cut off
    demos = Demos(spec, {name: rows[name] for name in schema(spec)})
    write_atomically(output_path(out), demos.encode())  # checked again, as recording takes long
    return demos, fmean(evaluation.returns)
