"""Scoring a stored policy."""

import contextlib
from pathlib import Path
from statistics import fmean, pstdev
from typing import Any

import torch

from volery.actors.envs import as_envs, make_envs
from volery.actors.outcome import Envs
from volery.actors.trial import Trial
from volery.common.episode import success_rate
from volery.runs.code import fingerprint
from volery.runs.folder import RunFolder
from volery.runs.policies import build_agent, open_policy
from volery.runs.request import stored_experiment
from volery.runs.starts import changed_code
from volery.telemetry.terminal import say
from volery.tools.video import filmed


class Player:
    def __init__(
        self, folder: RunFolder, which: str, max_episode_steps: int | None = None, trust_code: bool = False
    ) -> None:
        self.info, tensors = open_policy(folder.path, which, trust_code)
        limit = {} if max_episode_steps is None else {"eval.max_episode_steps": max_episode_steps}
        self.experiment = stored_experiment(folder, limit, trust_code)
        if changed := changed_code(folder, fingerprint(self.experiment)):
            say(f"warning: the code of {', '.join(changed)} has changed since {folder} was trained", is_problem=True)
        torch.set_num_threads(1)  # beside a live run, more threads would spend their time waiting for one another
        self._agent = build_agent(self.info, tensors)

    def play(self, envs: Envs, episodes: int, seed: int) -> Trial:
        trial = Trial(self.experiment.evaluation_rules, envs, self._agent, episodes, seed)
        while not trial.finished:
            trial.step()
        return trial


def evaluate(player: Player, episodes: int | None, seed: int, video: Path | None = None) -> dict[str, Any]:
    """By default as many episodes as the run's own evaluations have. With faults there is no score."""
    experiment = player.experiment
    source, spec = experiment.source, experiment.spec
    episodes = episodes or experiment.config.eval.episodes
    with contextlib.ExitStack() as stack:
        if video:
            envs = as_envs(stack.enter_context(filmed(source, spec, video)), spec)
        else:
            envs = make_envs(source, spec, experiment.evaluation_envs(episodes))
        stack.callback(envs.close)
        trial = player.play(envs, episodes, seed)
    is_scored = not trial.faults
    return {
        "mean_return": fmean(trial.returns) if is_scored else None,
        "std_return": pstdev(trial.returns) if is_scored else None,
        "success_rate": success_rate(trial.episodes) if is_scored else None,
        "returns": [each.total_reward if each.length else None for each in trial.episodes],
        "lengths": [each.length or None for each in trial.episodes],
        "faults": trial.faults,
        "cut_episodes": trial.cut_off,
        "updates": player.info.updates,
    }
