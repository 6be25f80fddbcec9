"""Filming a run's evaluations: see `eval.video`."""

import contextlib
import logging
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from volery.actors.envs import as_envs
from volery.actors.evaluator import TEST_SEED, Evaluation, play
from volery.actors.step_result import BatchedEnvs
from volery.actors.video import recording_video
from volery.common.agent import Agent, Weights
from volery.common.errors import UserError, summarize_error
from volery.common.messages import EvaluationRequest
from volery.runtime.base import RoleJob

logger = logging.getLogger(__name__)


class EvaluationFilmer:
    """Plays one more episode in an environment that renders. If that fails, the run goes on without videos."""

    def __init__(self, job: RoleJob, agent: Agent, translated: Callable[[BatchedEnvs], BatchedEnvs]) -> None:
        self._experiment, self._videos, self._agent = job.experiment, job.folder.videos, agent
        self._translated, self._wanted = translated, job.experiment.config.eval.video

    def __call__(self, request: EvaluationRequest, weights: Weights) -> Iterator[None]:
        if self._wanted == "all" or (self._wanted == "final" and request.final):
            try:
                yield from self._film(request, weights)
            except Exception as error:  # noqa: BLE001 (rendering is the user's code)
                cause = str(error).partition("\n")[0] if isinstance(error, UserError) else summarize_error(error)
                logger.warning("there is no video of the evaluation: %s", cause)
                self._wanted = "none"

    def _film(self, request: EvaluationRequest, weights: Weights) -> Iterator[None]:
        experiment = self._experiment
        if experiment.evaluates_in_training_envs:
            raise UserError("a tensor env is built only once. Use volery eval --video after the run.")
        with tempfile.TemporaryDirectory() as scratch:
            with recording_video(experiment.eval_env_factory, experiment.spec, file := Path(scratch, "a.mp4")) as env:
                self._agent.load(weights.tensors)
                with contextlib.closing(self._translated(as_envs(env, experiment.spec))) as envs:
                    yield from play(Evaluation(experiment.evaluation_settings, envs, self._agent, 1, TEST_SEED))
            (self._videos / f"{request.env_steps}.mp4").write(file.read_bytes(), durable=False)
