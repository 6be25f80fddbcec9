"""APPO: V-trace by hand, its place in the update, and what it learns through the inline pipeline."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from learning import batch_for, make_trainer, state_of

import volery
from volery.common.errors import UserError
from volery.config.resolve import resolve
from volery.learner.batch import Batch
from volery.learner.losses.policy import generalized_advantages, vtrace

QUICK = {"round_steps": 128, "epochs": 4, "learning_rate": 3e-3}


@pytest.mark.parametrize(
    ("discount", "next_value", "continues", "rho_clip", "targets", "advantages"),
    [
        pytest.param(0.9, 3, True, 1, [4.168, 3.52, 5.6], [3.168, 1.52, 2.6], id="no ending"),
        pytest.param(0.0, 5, False, 1, [1.9, 1, 5.6], [0.9, -1, 2.6], id="terminal"),
        pytest.param(0.9, 5, False, 1, [3.925, 3.25, 5.6], [2.925, 1.25, 2.6], id="time limit"),
        pytest.param(0.9, 3, False, 1, [3.115, 2.35, 5.6], [2.115, 0.35, 2.6], id="end of a segment"),
        pytest.param(0.9, 3, True, 2, [5.968, 3.52, 5.6], [6.336, 1.52, 2.6], id="a higher cap on rho"),
    ],
)
def test_vtrace_by_hand(discount, next_value, continues, rho_clip, targets, advantages):
    """Three steps, of which the middle one varies. Without an ending their weighted errors are 1.8, 0.35 and 2.6."""
    columns = torch.tensor([[1, 0, 2], [0.9, discount, 0.9], [1, 2, 3], [2, next_value, 4]])[..., None]
    weight = torch.tensor([2, 0.5, 1])
    found = vtrace(*columns, torch.tensor([True, continues, False]), weight.clamp(max=rho_clip), weight.clamp(max=1))
    np.testing.assert_allclose(torch.cat(found, dim=1).T, [targets, advantages], rtol=1e-6)


numbers = st.floats(-9, 9)


@given(st.lists(st.tuples(numbers, numbers, numbers, st.sampled_from(["on", "on", "cut", "terminal"])), min_size=1))
def test_at_no_lag_vtrace_is_the_on_policy_return(steps):
    rows, returns, value_after, return_after = [], [], None, None
    for reward, value, final_value, ending in reversed(steps):
        continues, discount = ending == "on" and bool(rows), 0.9 * (ending != "terminal")
        rows.insert(0, [reward, discount, value, value_after if continues else final_value, continues])
        value_after, return_after = value, reward + discount * (return_after if continues else final_value)
        returns.insert(0, return_after)
    *columns, flags = torch.tensor(rows, dtype=torch.float64).T[..., None]
    continues, ones = flags[:, 0] > 0, torch.ones(len(rows))
    targets, advantages = vtrace(*columns, continues, ones, ones)
    np.testing.assert_allclose(targets[:, 0], returns, atol=1e-9)
    np.testing.assert_allclose(advantages, targets - columns[2], atol=1e-9)
    with_lambda = vtrace(*columns, continues, ones, ones, 0.5)[1]
    np.testing.assert_allclose(with_lambda, generalized_advantages(*columns, continues, 0.5), atol=1e-9)


def acted_on(trainer, number, lag=0.0):
    """A rollout as the trainer's own policy would have stored it, but for `lag` added to each log-probability."""
    policy, batch = trainer.algorithm.policy, batch_for(trainer, number)
    columns, state = dict(batch.columns), policy.initial_state(1)
    with torch.no_grad():
        for row, encoded in enumerate(policy.encoder(batch.obs)[:, None]):
            if state and row and columns["continues"][row - 1]:
                columns["memory"][row] = state["memory"]
            features, state = policy.step(encoded, {name: columns[name][row, None] for name in state})
            distribution = policy.distribution(policy.head(features), {})
            columns["log_prob"][row] = policy.actions.log_prob(distribution, columns["choice"][row, None]) + lag
    return Batch(columns)


@pytest.mark.parametrize("variant", ["", "-memory"])
def test_at_no_lag_an_update_is_ppo_s(variant):
    states = []
    for name in "ppo", "appo":
        trainer = make_trainer(name + variant, capture=False, epochs=2, learning_rate=1e-3, ratio_clip=0.02)
        for number in range(3):
            trainer.update(acted_on(trainer, number), 0)
        states.append(state_of(trainer))
    assert trainer.metrics()["clipped_share"] > 0
    torch.testing.assert_close(*states, atol=1e-4, rtol=1e-3)


def test_the_lag_weighs_the_steps_and_leaves_the_clip_range_alone():
    """Only the LSTM states at the start of a sequence or a segment are read, as older weights computed them."""
    trainer = make_trainer("appo-memory", capture=False, batch_size=32, epochs=1, ratio_clip=1e-4, learning_rate=0.01)
    trainer.update(acted_on(trainer, 0), 0)
    batch = acted_on(trainer, 1, lag=np.log(4))
    batch.columns["memory"][batch.columns["continues"].roll(1) & (torch.arange(32) % 4 > 0)] = 9
    trainer.update(batch, 0)
    assert (trainer.metrics()["importance_weight"], trainer.metrics()["clipped_share"]) == (pytest.approx(0.25), 0)


def test_a_constant_in_the_advantages_does_not_move_the_policy_whatever_the_weights():
    trainer = make_trainer("appo", capture=False, discount=0)
    columns = batch_for(trainer, 0).columns | {"reward": torch.full((32,), 7.0)}
    metrics = trainer.algorithm.estimate_advantages(Batch(columns)).metrics
    assert metrics["importance_weight"].std() > 0.1
    assert trainer.algorithm.advantages.abs().max() < 1e-4


def test_the_impala_preset_takes_one_step_of_the_plain_policy_gradient():
    settings = {"algorithm": "appo", "presets": "impala", "runtime": "inline", "pixels.smallest_image": 8}
    algo = resolve(settings | {"env": "pixel_envs:Recall"}).config.algo
    assert (algo.epochs, algo.batch_size, algo.gae_lambda, algo.importance_clip) == (1, algo.round_steps, 1, 1)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"actors.colocate": True}, "Use ppo, or leave out actors.colocate"),
        ({"actors.free_running": True}, "raise actors.max_lag"),
        ({"listen": "127.0.0.1:7400"}, "cannot take outside clients"),
    ],
)
def test_what_would_break_the_bound_on_the_lag_is_refused(settings, words):
    with pytest.raises(UserError, match=words):
        resolve({"algorithm": "appo", "env": "CartPole-v1"} | settings)


def final_return(folder, env, steps, algo=QUICK, **settings):
    """In one turn these actors take more than a rollout, so there is a policy lag."""
    settings = {"eval": {"episodes": 50, "every": 10**6}, "actors": {"count": 2, "envs": 8}} | settings
    settings |= {"runtime": "inline", "learner": {"device": "cpu"}}
    return volery.train("appo", env, steps=steps, run_dir=folder, algo=algo, **settings).eval_return


@pytest.mark.slow
def test_learns_a_trivial_task_and_hands_it_on(tmp_path):
    assert final_return(tmp_path / "first", "toy_envs:Target", 4000) > -0.04
    assert final_return(tmp_path / "second", "toy_envs:Target", 128, init_from=tmp_path / "first") > -0.06


@pytest.mark.slow
def test_learns_a_task_that_needs_memory(tmp_path):
    assert final_return(tmp_path, "policy_envs:Cue", 4096, QUICK | {"memory_units": 16, "sequence_steps": 8}) == 1


@pytest.mark.slow
def test_learns_from_an_earlier_frame(tmp_path):
    pixels = {"stack": 2, "action_repeat": 1, "smallest_image": 8}
    algo = QUICK | {"batch_size": 64, "width": 32, "image_features": 32, "learning_rate": 1e-3, "ratio_clip": 0.2}
    assert final_return(tmp_path, "pixel_envs:Recall", 5000, algo, pixels=pixels) > -0.2


@pytest.mark.slow
def test_impala_learns_the_best_action_that_a_mask_allows(tmp_path):
    algo = {"round_steps": 64, "batch_size": 64, "learning_rate": 0.01}
    assert final_return(tmp_path, "policy_envs:Forbidding", 3000, algo, presets="impala") > -0.2
    assert "forbidden" not in (tmp_path / "logs" / "supervisor.log").read_text()
