"""The CUDA path. These need a GPU; `test_updates.py` checks without one what capture depends on."""

import logging

import pytest
import torch
from learning import CASES, EVERYTHING_ON, fixed_batch, make_trainer, state_of, train

import volery
from volery.learner.algorithms.ddpg import DDPG
from volery.learner.backend import capture

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(autouse=True)
def deterministic_convolutions():
    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        yield


@pytest.mark.parametrize("settings", [{}, EVERYTHING_ON], ids=["default", "everything"])
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("name", CASES)
def test_captured_updates_equal_eager_ones(name, precision, settings):
    expected = train(make_trainer(name, precision, "cuda", capture=False, **settings), range(30))
    trainer = make_trainer(name, precision, "cuda", **settings)
    torch.testing.assert_close(train(trainer, range(30)), expected, rtol=0, atol=0)
    assert isinstance(trainer.execute, capture.CapturedUpdate)
    assert (trainer.augment is not None) == trainer.algorithm.policy.encoder.augment.is_random


def test_kornia_runs_outside_the_graph():
    expected = train(make_trainer("drqv2", device="cuda", capture=False, augment="crop,simclr"), range(5))
    trainer = make_trainer("drqv2", device="cuda", augment="crop,simclr")
    torch.testing.assert_close(train(trainer, range(5)), expected, rtol=0, atol=0)
    assert isinstance(trainer.execute, capture.CapturedUpdate)


def test_a_gpu_computes_what_a_cpu_does():
    expected = train(make_trainer("ddpg"), range(5))
    torch.testing.assert_close(
        train(make_trainer("ddpg", device="cuda"), range(5)), expected, check_device=False, atol=1e-4, rtol=1e-3
    )


@pytest.mark.parametrize("name", CASES)
def test_a_checkpoint_continues_exactly_and_opens_on_a_cpu(name, tmp_path):
    expected = train(make_trainer(name, "bf16", "cuda"), range(20))
    first = make_trainer(name, "bf16", "cuda")
    halfway = train(first, range(9))
    (tmp_path / "saved").write_bytes(first.checkpoint())
    second = make_trainer(name, "bf16", "cuda", seed=1)
    second.load(tmp_path / "saved")
    torch.testing.assert_close(train(second, range(9, 20)), expected, rtol=0, atol=0)
    on_cpu = make_trainer(name, "bf16")
    on_cpu.load(tmp_path / "saved")
    torch.testing.assert_close(state_of(on_cpu), halfway, rtol=0, atol=0, check_device=False)


class ReadsBack(DDPG):
    def update_policy(self, batch):
        assert batch.reward.sum().item() != 0
        return super().update_policy(batch)


class CountsOnTheHost(DDPG):
    calls = 0

    def update_policy(self, batch):
        self.calls += 1
        self.target_critic.follow(0.1 * (self.calls % 5))
        return super().update_policy(batch)


@pytest.mark.parametrize(("algorithm", "cause"), [(CountsOnTheHost, "calls"), (ReadsBack, "synchronizing")])
def test_an_update_that_cannot_be_captured_runs_eagerly_with_a_warning(algorithm, cause, caplog):
    trainer = make_trainer(algorithm, device="cuda")
    with caplog.at_level(logging.WARNING):
        trainer.update(fixed_batch(0, device="cuda"), 0.0)
    assert trainer.execute is capture.eager
    assert cause in caplog.text.partition("CUDA graphs:")[2]
    assert trainer.algorithm.critic_optimizer.steps.item() == 1, "the rehearsals leave no trace"
    assert all(tensor.isfinite().all() for tensor in train(make_trainer("sac", device="cuda"), range(3)).values())


@pytest.mark.parametrize("prioritized", [False, True])
@pytest.mark.parametrize("name", ["sac", "ddpg", "td3"])
def test_learns_on_a_gpu(name, prioritized, tmp_path):
    algo = {"warmup_steps": 300, "prioritized": prioritized, "tau": 0.05}
    status = volery.train(
        name, "toy_envs:Target", steps=3000, runtime="inline", run_dir=tmp_path, algo=algo, eval={"episodes": 50}
    )
    assert status.updates == 2700
    assert status.eval_return > -0.05
    assert "captured in CUDA graphs" in (tmp_path / "logs" / "supervisor.log").read_text()
