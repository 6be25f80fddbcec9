"""Scoring a stored policy."""

import contextlib
from statistics import fmean, pstdev
from typing import Any

import torch

from volery.actors.evaluator import Trial
from volery.actors.vector import make_envs
from volery.common.errors import UserError
from volery.config.experiment import Experiment
from volery.config.resolve import stored_config
from volery.runs.folder import RunFolder
from volery.runs.policies import build_agent, policy_file, read_policy


def evaluate(folder: RunFolder, which: str, episodes: int, seed: int) -> dict[str, Any]:
    info, tensors = read_policy(policy_file(folder.path, which))
    experiment = Experiment.checked(stored_config(folder.config))
    if not info.spec.matches(experiment.spec):
        raise UserError(f"{experiment.config.env} no longer has the spaces that this policy was trained on.")
    torch.set_num_threads(1)  # beside a live run, more threads would spend their time waiting for one another
    agent = build_agent(info, tensors)
    with contextlib.closing(make_envs(experiment.source, info.spec, 1)) as envs:
        trial = Trial(experiment.evaluation_rules, envs, agent, episodes, seed)
        while not trial.finished:
            trial.step()
    return {
        "mean_return": fmean(trial.returns),
        "std_return": pstdev(trial.returns),
        "returns": trial.returns,
        "lengths": trial.lengths,
        "updates": info.updates,
    }
