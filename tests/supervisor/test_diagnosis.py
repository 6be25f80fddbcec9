"""Each sign that a run is not learning, the healthy runs that look like it, and the measurements behind them."""

import math
from pathlib import Path

import pytest
import torch
from inline import train_briefly
from learning import batch_for, make_trainer

from volery.common.metrics import EpisodeStats
from volery.config.resolve import resolve
from volery.runs.history import Score
from volery.runs.status import Status
from volery.supervisor.diagnosis import Diagnostician

FLAT, LEARNED, DIPPED = [10, 11, 12], [10, 50, 90], [10, 90, 10]


@pytest.mark.parametrize(
    ("algorithm", "steps", "means", "metrics", "problems"),
    [
        ("ppo", 6000, FLAT, {"entropy": 1}, ["no_improvement"]),
        ("ppo", 4000, FLAT, {"entropy": 1}, []),
        ("ppo", 6000, DIPPED, {}, []),
        ("ppo", 3000, FLAT, {"entropy": -3, "saturated_actions": 0.9}, ["collapsed_entropy", "saturated_actions"]),
        ("ppo", 6000, LEARNED, {"entropy": -3, "saturated_actions": 0.9}, []),
        ("ppo", 6000, LEARNED, {"explained_variance": 0.02}, ["useless_critic"]),
        ("ppo", 6000, LEARNED, {"explained_variance": 0.02, "earlier": 0.6}, []),
        ("sac", 2000, LEARNED, {"q_value": -700, "max_reward": 2}, ["exploding_values"]),
        ("sac", 2000, LEARNED, {"q_value": -500, "max_reward": 2}, []),
        ("sac", 2000, LEARNED, {"q_value": 700, "max_reward": 2, "temperature": 1, "entropy": 1}, []),
    ],
)
def test_the_signs(algorithm, steps, means, metrics, problems):
    experiment = resolve({"algorithm": algorithm, "env": "Pendulum-v1", "runtime": "inline"})
    diagnostician = Diagnostician(experiment, [{"explained_variance": metrics.get("earlier")}, metrics])
    status = Status(run_dir=Path(), algorithm="", env="", steps=10_000, env_steps=steps, updates=50, replay_capacity=1)
    scores = [Score(number * steps // 2, number, mean, 4, 10, None) for number, mean in enumerate(means)]
    found = diagnostician.diagnose(status, metrics, scores, [EpisodeStats(-20, 10, {})])
    assert [each.problem for each in found] == problems
    flags = {word.strip(".,") for each in found for word in each.message.split() if word.startswith("--algo.")}
    assert {flag.removeprefix("--algo.").replace("-", "_") for flag in flags} <= dict(experiment.config.algo).keys()


@pytest.mark.parametrize("case", ["sac", "dqn"])
def test_the_gradient_norm_is_from_before_clipping_also_when_captured(case):
    norms = []
    for capture in False, True:
        trainer = make_trainer(case, capture=capture, **({"max_gradient_norm": 1e-4} if case == "dqn" else {}))
        for number in range(3):
            batch = batch_for(trainer, number)
            batch.action[:8] = torch.tensor(trainer.spec.action.low).squeeze()
            trainer.update(batch, 0)
        norms.append(trainer.health())
    assert norms[0] == pytest.approx(norms[1], rel=1e-3)
    assert norms[0]["max_reward"] == batch.reward.abs().max()
    if case == "dqn":
        assert norms[0]["gradient_norm/all"] > 0.01
    else:
        assert 0.25 <= norms[0]["saturated_actions"] < 0.3
        squares = sum(x.square().sum() for x in trainer.algorithm.critic_optimizer._gradients)
        assert norms[1]["gradient_norm/critic"] == pytest.approx(math.sqrt(squares))


@pytest.mark.slow
def test_a_run_that_cannot_learn_says_so_everywhere(tmp_path, capsys):
    status = train_briefly(tmp_path, "ppo", "steered_envs:Dial", 2048, {"epochs": 1}, eval={"episodes": 2})
    assert [each.problem for each in status.diagnosis] == ["no_improvement"]
    assert "it may not be learning: the return, 0, is no better than the first policy's" in capsys.readouterr().err
    assert 'volery_diagnosis{problem="no_improvement"' in (text := (tmp_path / "metrics.prom").read_text())
    assert "volery_gradient_norm{optimizer=" in text
