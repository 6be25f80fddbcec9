"""Scoring a stored policy."""

import contextlib
from statistics import fmean, pstdev
from typing import Any

import torch

from volery.actors.envs import as_envs
from volery.actors.outcome import Envs
from volery.actors.trial import Trial
from volery.common.episode import success_rate
from volery.common.errors import UserError
from volery.config.checks import checked
from volery.config.stored import stored_config
from volery.runs.folder import RunFolder, policy_file
from volery.runs.policies import build_agent, read_policy
from volery.tools.outputs import output_path
from volery.tools.video import SUFFIXES, filmed


class Player:
    def __init__(self, folder: RunFolder, which: str) -> None:
        self.info, tensors = read_policy(policy_file(folder.path, which))
        self.experiment = checked(stored_config(folder.config))
        if not self.info.spec.matches(self.experiment.spec):
            raise UserError(f"{self.experiment.config.env} no longer has the spaces that this policy was trained on.")
        torch.set_num_threads(1)  # beside a live run, more threads would spend their time waiting for one another
        self._agent = build_agent(self.info, tensors)

    def play(self, envs: Envs, episodes: int, seed: int) -> Trial:
        trial = Trial(self.experiment.evaluation_rules, envs, self._agent, episodes, seed)
        while not trial.finished:
            trial.step()
        return trial


def evaluate(folder: RunFolder, which: str, episodes: int, seed: int, video: str | None = None) -> dict[str, Any]:
    video_path = output_path(video, *SUFFIXES) if video is not None else None
    player = Player(folder, which)
    info, source = player.info, player.experiment.source
    making = filmed(source, info.spec, video_path) if video_path else contextlib.nullcontext(source.make(1))
    with making as env, contextlib.closing(as_envs(env, info.spec)) as envs:
        trial = player.play(envs, episodes, seed)
    return {
        "mean_return": fmean(trial.returns),
        "std_return": pstdev(trial.returns),
        "success_rate": success_rate(trial.episodes),
        "returns": trial.returns,
        "lengths": trial.lengths,
        "faults": trial.faults,
        "updates": info.updates,
    }
