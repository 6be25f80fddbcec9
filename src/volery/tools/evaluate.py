"""Scoring a stored policy."""

import contextlib
from statistics import fmean, pstdev
from typing import Any

import torch

from volery.actors.evaluator import Trial
from volery.actors.vector import as_envs
from volery.common.errors import UserError
from volery.common.messages import success_rate
from volery.config.experiment import Experiment
from volery.config.resolve import stored_config
from volery.runs.folder import RunFolder, policy_file
from volery.runs.policies import build_agent, read_policy
from volery.tools.outputs import output_path
from volery.tools.video import SUFFIXES, filmed


def evaluate(folder: RunFolder, which: str, episodes: int, seed: int, video: str | None = None) -> dict[str, Any]:
    video_path = output_path(video, *SUFFIXES) if video is not None else None
    info, tensors = read_policy(policy_file(folder.path, which))
    experiment = Experiment.checked(stored_config(folder.config))
    if not info.spec.matches(experiment.spec):
        raise UserError(f"{experiment.config.env} no longer has the spaces that this policy was trained on.")
    torch.set_num_threads(1)  # beside a live run, more threads would spend their time waiting for one another
    agent, source = build_agent(info, tensors), experiment.source
    making = filmed(source, info.spec, video_path) if video_path else contextlib.nullcontext(source.make(1))
    with making as env, contextlib.closing(as_envs(env, info.spec)) as envs:
        trial = Trial(experiment.evaluation_rules, envs, agent, episodes, seed)
        while not trial.finished:
            trial.step()
    return {
        "mean_return": fmean(trial.returns),
        "std_return": pstdev(trial.returns),
        "success_rate": success_rate(trial.episodes),
        "returns": trial.returns,
        "lengths": trial.lengths,
        "faults": trial.faults,
        "updates": info.updates,
    }
