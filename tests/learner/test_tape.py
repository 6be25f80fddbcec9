"""Replayed updates on a CPU against eager ones."""

import itertools

import keypoints
import pytest
import torch
from learning import CASES, EVERYTHING_ON, make_trainer, train

from volery.learner.algorithms.ddpg import DDPG
from volery.learner.backend import capture
from volery.learner.batch import Update

CALLS = itertools.count()


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{}, EVERYTHING_ON, {"layer_norm": True}], ids=["default", "everything", "norm"])
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("name", [name for name, (_, spec, _) in CASES.items() if not spec.images])
def test_replayed_updates_equal_eager_ones_to_the_bit(name, precision, settings):
    eager = make_trainer(name, precision, capture=False, **settings)
    expected = train(eager, range(7))
    replayed = make_trainer(name, precision, **settings)
    torch.testing.assert_close(train(replayed, range(7)), expected, rtol=0, atol=0)
    assert (type(replayed.execute), eager.execute) == (capture.CapturedUpdate, capture.eager)
    assert replayed.metrics() == eager.metrics()


def ddpg_with(extra, plan=DDPG.plan):
    class Changed(DDPG):
        capturable = True

        def update_policy(self, batch):
            with torch.no_grad():
                self.policy.head.layers.output.bias += extra(self, batch)
            return super().update_policy(batch)

    Changed.plan = plan
    return Changed


@pytest.mark.parametrize(
    ("extra", "cause"),
    [
        (lambda _, batch: batch.reward[0].item(), "makes a number or a shape"),
        (lambda _, batch: batch.reward[batch.reward > 0].sum(), "makes a number or a shape"),
        (lambda _, batch: float(batch.reward.numpy()[0]), "differ"),
        (lambda *_: 1e-3 * next(CALLS), "differ"),
        (lambda self, _: setattr(self, "calls", getattr(self, "calls", 0) + 1) or 0, "it changes Changed.calls"),
    ],
)
def test_an_update_that_a_tape_would_get_wrong_runs_eagerly(extra, cause, caplog):
    train(trainer := make_trainer(ddpg_with(extra)), range(1))
    assert trainer.execute is capture.eager
    assert cause in caplog.text
    assert trainer.algorithm.critic_optimizer.steps == 1, "the rehearsals leave no trace"


def test_constants_changed_in_place_and_steps_that_come_late_are_right():
    def plan(self, updates):
        yield self.update_policy
        if updates > 3:
            yield self.update_critic

    algorithm = ddpg_with(lambda _, batch: torch.tensor([0.01]).add_(batch.reward[0]).unsqueeze_(0)[0], plan)
    expected = train(make_trainer(algorithm, capture=False), range(8))
    torch.testing.assert_close(train(trainer := make_trainer(algorithm), range(8)), expected, rtol=0, atol=0)
    assert isinstance(trainer.execute, capture.CapturedUpdate)


def test_only_a_class_that_says_so_itself_is_captured():
    class Late(DDPG):
        """No rehearsal of a few updates could find this out."""

        def plan(self, updates):
            self.settings = {"push": float(updates > 5)}
            yield self.push

        @torch.no_grad()
        def push(self, batch):
            self.policy.head.layers.output.bias += self.settings["push"]
            return Update()

    trainer = make_trainer(Late)
    before = trainer.algorithm.policy.head.layers.output.bias.clone()
    torch.testing.assert_close(train(trainer, range(10))["policy.head.layers.output.bias"], before + 4)
    assert trainer.execute is capture.eager


class Passing(keypoints.Keypoints):
    pass


@pytest.mark.parametrize("is_subclass", [False, True])
def test_a_network_must_say_so_too(is_subclass, monkeypatch):
    monkeypatch.setattr(keypoints, "Passing", Passing, raising=False)
    train(trainer := make_trainer("ddpg", network=f"keypoints:{'Passing' if is_subclass else 'Keypoints'}"), range(1))
    assert (trainer.execute is capture.eager) == is_subclass
