"""What holds for every registered algorithm."""

import functools

import pytest
import torch
from learning import CASES, EVERYTHING_ON, WITH_TD_ERRORS, batch_for, fixed_batch, make_trainer, state_of, train
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

every_algorithm = pytest.mark.parametrize("name", CASES)
both_precisions = pytest.mark.parametrize("precision", ["fp32", "bf16"])
both_settings = pytest.mark.parametrize("settings", [{}, EVERYTHING_ON], ids=["default", "everything"])

fixed_batch_on_meta = fixed_batch(0, device="meta")


class OneDevice(TorchDispatchMode):
    """Stricter than torch, which lets a CPU scalar through: a captured graph would freeze its value."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        devices = {leaf.device.type for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)}
        assert devices <= {"meta"}, f"{function} got a tensor on {devices}"
        if function.overloadpacket is torch.ops.aten._fused_adam_:  # it has no meta kernel for a tensor learning rate
            return None
        return function(*args, **(kwargs or {}))


@pytest.mark.slow
@every_algorithm
@pytest.mark.parametrize(("precision", "settings"), [("fp32", {}), ("bf16", EVERYTHING_ON)])
def test_14_updates_equal_7_save_load_7(name, precision, settings, tmp_path):
    """The save falls inside the periods of both delayed policy updates and target copies."""
    expected = train(make_trainer(name, precision, **settings), range(14))
    first = make_trainer(name, precision, **settings)
    train(first, range(7))
    (tmp_path / "saved").write_bytes(first.checkpoint())
    second = make_trainer(name, precision, seed=1, **settings)
    second.load(tmp_path / "saved")
    torch.testing.assert_close(train(second, range(7, 14)), expected, rtol=0, atol=0)
    assert second.updates == 14


@pytest.mark.slow
@every_algorithm
@both_precisions
@both_settings
def test_every_parameter_learns_and_stays_fp32(name, precision, settings):
    trainer = make_trainer(name, precision, **settings)
    before, after = state_of(trainer), train(trainer, range(4))
    assert [key for key, _ in trainer.algorithm.named_parameters() if torch.equal(before[key], after[key])] == []
    assert {parameter.dtype for parameter in trainer.algorithm.parameters()} == {torch.float32}
    declared = trainer.algorithm.metrics_for(getattr(trainer.algorithm, "config", None))
    assert trainer.metrics().keys() == {metric.name for metric in declared}


@pytest.mark.slow
@every_algorithm
@both_precisions
@both_settings
def test_no_update_reads_back_to_the_host_or_mixes_devices(name, precision, settings):
    """On the meta device tensors have no values to read, and one left on the CPU does not combine with them."""
    trainer = make_trainer(name, precision, **settings)
    on_meta = type(trainer.backend)(torch.device("meta"), trainer.backend.dtype)
    algorithm = type(trainer.algorithm)(trainer.config, trainer.spec, on_meta)
    batch = batch_for(trainer, 0, "meta")
    run_once = functools.cache(lambda step: step(algorithm.augmented(batch)))  # meta kernels are slow
    with OneDevice():
        for updates in range(4):
            assert any([run_once(step).metrics for step in algorithm.plan(updates)])  # noqa: C419


def test_that_check_catches_both_mistakes():
    with pytest.raises(RuntimeError), OneDevice():
        fixed_batch_on_meta.reward.sum().item()
    with pytest.raises(AssertionError, match="cpu"), OneDevice():
        fixed_batch_on_meta.reward * torch.tensor(2.0)


@pytest.mark.parametrize("name", WITH_TD_ERRORS)
def test_a_sample_without_weight_does_not_move_the_critic(name):
    unscaled = {"normalize_rewards": False} | ({"value_max": 10} if name in ("spr", "rainbow") else {})

    def critic_after(reward):
        batch = batch_for(trainer := make_trainer(name, **unscaled), 0)
        if name == "td3-atoms":  # its support would stretch to hold the reward
            trainer.algorithm.values.returns.support.copy_(torch.linspace(-10, 10, 11))
            trainer.algorithm.values.returns.follows_targets = False
        batch.weight[0], batch.reward[0] = 0, reward
        errors = trainer.update(batch, 0.0)
        return errors, state_of(trainer)

    (small_errors, small), (large_errors, large) = critic_after(0), critic_after(1000)
    torch.testing.assert_close(small, large, rtol=0, atol=0)
    assert large_errors.shape == (8 if CASES[name][1].images else 32,)
    assert large_errors[0] != small_errors[0]
    assert name in ("spr", "rainbow", "td3-atoms") or large_errors[0] == pytest.approx(1000, abs=5), (
        "theirs is a divergence"
    )
    assert torch.equal(small_errors[1:], large_errors[1:])


@every_algorithm
def test_a_non_finite_loss_is_neither_published_nor_saved(name, tmp_path):
    batch = batch_for(trainer := make_trainer(name, "bf16"), 0)
    floats = batch.obs.get("obs/joints", batch.obs.get("obs", batch.action))
    (batch.reward if name in WITH_TD_ERRORS else floats)[0] = torch.nan
    trainer.update(batch, 0.0)
    with pytest.raises(FloatingPointError, match=r"(critic|q)_loss" if name in WITH_TD_ERRORS else "is not finite"):
        trainer.policy_weights()
    with pytest.raises(FloatingPointError):
        (tmp_path / "saved").write_bytes(trainer.checkpoint())
    assert list(tmp_path.iterdir()) == []


@every_algorithm
def test_a_linear_learning_rate_reaches_zero(name):
    unscaled = {"normalize_rewards": False} if name in WITH_TD_ERRORS else {}  # a new scale changes the last layer
    trainer = make_trainer(name, learning_rate_schedule="linear", **unscaled)
    before = train(trainer, range(2))
    after = train(trainer, [100, 100])
    learned = [key for key, p in trainer.algorithm.named_parameters() if p.requires_grad]
    learned = [key for key in learned if "discriminator" not in key and "renderer" not in key]  # which have their own
    assert all(torch.equal(before[key], after[key]) for key in learned)
