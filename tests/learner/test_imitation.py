"""GAIL, AIRL, SQIL and behaviour cloning, and demonstrations for any off-policy algorithm."""

import filecmp
import math
from types import SimpleNamespace

import pytest
import torch
from inline import BATCHED
from learning import batch_for, make_trainer
from torch import nn
from toy_envs import Choice, Target, expert

import volery
from volery.config.resolve import resolve
from volery.learner.algorithms import find_algorithm
from volery.learner.losses.auxiliary import discriminator_loss, gradient_penalty
from volery.learner.trainer import Trainer
from volery.runs.experiments import job_name

_SAC = {"warmup_steps": 200, "width": 64, "batch_size": 64, "tau": 0.05, "temperature": 0.1}
_PPO = {"learner": "ppo", "round_steps": 128, "epochs": 4, "learning_rate": 3e-3}
CASES = {
    "gail": ("gail", Target, 1000, _SAC),
    "gail-ppo": ("gail", Choice, 1500, _PPO),
    "airl": ("airl", Target, 1000, _SAC),
    "airl-ppo": ("airl", Target, 4000, _PPO),
    "sqil": ("sqil", Target, 1000, _SAC),
    "sqil-dqn": ("sqil", Choice, 1000, {"warmup_steps": 200, "width": 64, "batch_size": 64, "learning_rate": 3e-3}),
    "bc": ("bc", Target, 500, {"width": 64, "batch_size": 64}),
}


def train(folder, case, steps, **settings):
    name, env, _, algo = CASES[case]
    demos = expert(env(), folder.with_suffix(".npz"))
    settings = {"eval": {"episodes": 50}, "learner": {"device": "cpu"}} | settings
    if name != "bc":
        settings["actors"] = BATCHED | ({"envs": 16} if case.endswith("ppo") else {})
    return volery.train(name, env, run_dir=folder, steps=steps, runtime="inline", demos=demos, algo=algo, **settings)


def test_the_discriminator_s_losses_by_hand():
    loss = discriminator_loss(torch.tensor([math.log(3)]), torch.tensor([0.0, -math.log(3)]))
    assert loss.item() == pytest.approx((math.log(4 / 3) + (math.log(2) + math.log(4 / 3)) / 2) / 2)
    x = torch.tensor([[1.0, 2], [0, 3]], requires_grad=True)
    assert gradient_penalty(x.square().sum(dim=1), x).item() == (4 + 16 + 36) / 2


class First(nn.Module):
    def forward(self, x):
        return x[:, 0]


@pytest.mark.parametrize("name", ["gail", "airl"])
def test_the_learned_rewards_by_hand(name):
    algorithm = (trainer := make_trainer(name, discount=0.5, normalize_observations=False)).algorithm
    algorithm.discriminator = nn.ModuleDict({"step": First(), "potential": First()})
    batch = batch_for(trainer, 0)
    now, later, goes_on = batch.obs["obs"][:, 0], batch.next_obs["obs"][:, 0], batch.discount > 0
    algorithm.relabel(batch)
    expected = -(1 - now.sigmoid()).log() if name == "gail" else now + 0.5 * later * goes_on - now
    torch.testing.assert_close(batch.reward, expected)
    assert not goes_on.all()
    if name == "airl":
        mean, log_std = algorithm.policy.head(batch.obs["obs"])
        squashed = torch.distributions.TransformedDistribution(
            torch.distributions.Normal(mean, log_std.exp()), torch.distributions.TanhTransform()
        )
        log_density = squashed.log_prob(algorithm.policy.actions.to_unit(batch.action)).sum(dim=1).clamp(min=-10)
        torch.testing.assert_close(algorithm.logit(algorithm._steps(batch)), expected - log_density, atol=1e-3, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_imitates_across_a_resume(case, tmp_path):
    train(tmp_path / "run", case, 300)
    (tmp_path / "run.npz").unlink()
    status = volery.resume(tmp_path / "run", steps=CASES[case][2])
    assert status.eval_return > -0.05, "a random policy gets -0.8, and the middle action -0.16"
    assert (status.state, status.env_steps) == ("finished", 0 if case == "bc" else CASES[case][2])


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_noise_in_place_of_the_reward_changes_nothing_that_is_learned(case, tmp_path):
    steps = {"bc": 20, "gail-ppo": 260, "airl-ppo": 260}.get(case, 220)  # two rounds, or 20 steps past the warm-up
    plain, noisy = (
        train(tmp_path / name, case, steps, wrappers=each, eval={"episodes": 2})
        for name, each in (("a", []), ("b", ["policy_envs:NoisyReward"]))
    )
    assert plain.updates > 0
    assert plain.eval_return != noisy.eval_return
    assert filecmp.cmp(
        *(max(run.run_dir.glob("checkpoints/*/learner.safetensors")) for run in (plain, noisy)), shallow=False
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "algo", "share"),
    [("td3", {}, 400 / 1000), ("td3", {"demo_share": 0.25, "prioritized": True}, 0.25), ("sqil", {}, 0.5)],
)
def test_demonstrations_have_their_share_of_every_batch(name, algo, share, tmp_path, monkeypatch):
    batches = []
    monkeypatch.setattr(
        Trainer,
        "update",
        lambda self, batch, _: batches.append(batch) or setattr(self, "updates", len(batches)) or batch.reward.abs(),
    )
    demos, algo = (
        expert(Target(), tmp_path / "demos.npz"),
        algo | {"warmup_steps": 580, "batch_size": 200, "n_step": 2, "discount": 0.5},
    )
    volery.train(
        name,
        Target,
        run_dir=tmp_path / "run",
        steps=600,
        runtime="inline",
        demos=demos,
        algo=algo,
        eval={"every": 0},
        actors=BATCHED,
    )
    reward, weight = (torch.stack([batch.columns[column] for batch in batches]) for column in ("reward", "weight"))
    is_demonstrated = reward > 0 if name == "sqil" else reward > -1e-8
    assert is_demonstrated.float().mean().item() == pytest.approx(share, abs=0.03 if share == 0.4 else 0)
    assert (weight[is_demonstrated] == 1).all()
    assert name != "sqil" or set(reward.unique().tolist()) == {0, 1, 1.5}


@pytest.mark.parametrize("name", ["bc", "gail", "airl", "sqil"])
def test_a_preset_may_set_what_imitation_has_no_use_for(name):
    experiment = resolve({"algorithm": name, "env": "ALE/Pong-v5", "demos": "unread", "runtime": "inline"})
    assert (experiment.config.presets, experiment.spec.stack) == (("atari",), 4)


@pytest.mark.parametrize(
    ("env", "given", "expected"),
    [
        ("Pendulum-v1", {}, ("sac", "linear")),
        ("Pendulum-v1", {"learning_rate_schedule": "constant"}, ("sac", "constant")),
        ("CartPole-v1", {}, ("dqn", "linear")),
    ],
)
def test_sqil_s_defaults_follow_the_actions(env, given, expected):
    algo = resolve({"algorithm": "sqil", "env": env, "demos": "unread", "runtime": "inline", "algo": given}).config.algo
    assert (algo.learner, algo.learning_rate_schedule) == expected


@pytest.mark.parametrize(("name", "learner"), [("gail", "sac"), ("gail", "ppo"), ("airl", "ppo"), ("sqil", "dqn")])
def test_the_learner_s_metrics_keep_their_help_and_tags(name, learner):
    assert set(find_algorithm(learner).metrics) <= set(
        find_algorithm(name).metrics_for(SimpleNamespace(learner=learner))
    )


def test_a_job_is_named_by_settings_of_the_learner_that_the_actions_choose():
    settings = {"algorithm": "gail", "env": "CartPole-v1", "demos": "unread"}
    assert job_name(settings | {"algo.epochs": 4}) == job_name(settings | {"algo.epochs": "4"}) != job_name(settings)
