"""Every algorithm learns, through the whole inline pipeline."""

import filecmp

import numpy as np
import pytest
import torch
from inline import train_counting

import volery
from volery.learner.algorithms import ALGORITHMS

SMALL = {"warmup_steps": 300, "tau": 0.05, "width": 64, "batch_size": 64}


def final_return(name, folder, precision="auto", **algo):
    settings = {"algo": SMALL | algo, "eval": {"episodes": 50}, "learner": {"precision": precision, "device": "cpu"}}
    return volery.train(name, "toy_envs:Target", steps=1500, runtime="inline", run_dir=folder, **settings).eval_return


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("name", ALGORITHMS)
def test_learns_a_trivial_task(name, precision, tmp_path):
    assert final_return(name, tmp_path, precision) > -0.04
    action = volery.load_policy(tmp_path).act([0.4, 0, 0])
    np.testing.assert_allclose((action - [400, 0]) / [100, 0.1], [0.4, -0.4], atol=0.25)


@pytest.mark.slow
def test_learns_with_every_option_on(tmp_path):
    options = {"prioritized": True, "n_step": 2, "layer_norm": True, "normalize_observations": True}
    assert (
        final_return("sac", tmp_path, activation="swish", critic_loss="huber", state_independent_std=True, **options)
        > -0.04
    )


@pytest.mark.parametrize("name", ALGORITHMS)
def test_two_inline_runs_with_one_seed_are_identical(name, tmp_path):
    def run(folder, seed, checkpoint_seconds):
        settings = {"actors": {"count": 3, "envs": 2}, "replay": {"shards": 2}, "eval": {"every": 100, "episodes": 2}}
        algo = {"prioritized": True, "n_step": 3, "width": 64}
        settings |= {"checkpoint": {"every_seconds": checkpoint_seconds}, "learner": {"device": "cpu"}}
        train_counting(tmp_path / folder, 400, name, algo=algo, seed=seed, **settings)
        return tmp_path / folder / "policy" / "latest.safetensors"

    callers_state = torch.get_rng_state()
    first = run("first", 1, 1000)
    assert filecmp.cmp(first, run("second", 1, 0.02), shallow=False), "not even the times of checkpoints matter"
    assert not filecmp.cmp(first, run("other", 2, 1000), shallow=False)
    assert torch.equal(torch.get_rng_state(), callers_state)
