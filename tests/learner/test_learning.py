"""Every algorithm learns, through the whole inline pipeline."""

import filecmp

import numpy as np
import pytest
import torch
from inline import BATCHED, train_counting
from pixel_envs import Recall

import volery
from volery.learner.algorithms import ALGORITHMS

pytestmark = pytest.mark.slow

SMALL = {"warmup_steps": 300, "width": 64, "batch_size": 64}
ON_VECTORS = ["sac", "ddpg", "td3"]
_CONTINUOUS = {"tau": 0.05, "batch_size": 32, "critic_learning_rate": 1e-3, "updates_per_step": 1}
ON_PIXELS = {
    "dqn": {"updates_per_step": 0.5, "learning_rate": 1e-3, "target_interval": 20},
    "spr": {"updates_per_step": 0.5, "learning_rate": 1e-3, "jumps": 2},
    "drqv2": _CONTINUOUS | {"policy_learning_rate": 1e-4, "noise_steps": 1500, "encoder": "simple"},
    "sac": _CONTINUOUS | {"policy_learning_rate": 3e-4, "temperature": 0.05},
}


def final_return(name, folder, precision="auto", env="toy_envs:Target", steps=900, **algo):
    algo = SMALL | ({"tau": 0.05} if name in ON_VECTORS else {}) | algo
    settings = {"algo": algo, "eval": {"episodes": 50}, "learner": {"precision": precision, "device": "cpu"}}
    return volery.train(
        name, env, steps=steps, runtime="inline", run_dir=folder, actors=BATCHED, **settings
    ).eval_return


def train_on_pixels(name, folder, steps, algo=None, **settings):
    algo = {"warmup_steps": 200, "width": 64, "batch_size": 16} | ON_PIXELS[name] | (algo or {})
    env = {
        "env_kwargs": {"continuous": name in ("sac", "drqv2")},
        "pixels": {"stack": 2, "action_repeat": 1, "smallest_image": 8},
    }
    return volery.train(
        name, "pixel_envs:Recall", steps=steps, runtime="inline", run_dir=folder, algo=algo, **env, **settings
    )


def test_every_algorithm_is_covered():
    in_files_of_their_own = "ppo", "appo", "reinforce", "gail", "airl", "sqil", "bc", "iql", "td3bc", "paint"
    assert {*ON_VECTORS, *ON_PIXELS, *in_files_of_their_own} == ALGORITHMS.keys()


@pytest.mark.parametrize(
    ("name", "precision"), [("dqn", "fp32"), ("dqn", "bf16"), ("spr", "auto"), ("drqv2", "auto"), ("sac", "auto")]
)
def test_learns_from_an_earlier_frame_across_a_resume(name, precision, tmp_path):
    train_on_pixels(name, tmp_path, 300, eval={"every": 0}, learner={"precision": precision, "device": "cpu"})
    status = volery.resume(tmp_path, steps=1000, eval={"every": 1000, "episodes": 30}, replay={"shards": 2})
    assert status.updates == 800 * ON_PIXELS[name]["updates_per_step"]
    assert status.eval_return > -0.2
    assert (tmp_path / "augmentation.png").exists()

    policy, env = volery.load_policy(tmp_path), Recall(continuous=name in ("sac", "drqv2"))
    for place in 1, -1, 0:
        policy.reset()
        policy.act(env.frame(place))
        assert policy.act(env.frame()).item() == pytest.approx(place, abs=0.6)


@pytest.mark.parametrize("rainbow", [False, True])
def test_dqn_learns_to_bootstrap(rainbow, tmp_path):
    options = dict.fromkeys(["double", "dueling", "noisy", "categorical", "prioritized"], rainbow)
    options |= ON_PIXELS["dqn"]
    assert final_return("dqn", tmp_path, env="toy_envs:Choice", steps=1500, n_step=1, **options) > -1e-6


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("name", ON_VECTORS)
def test_learns_a_trivial_task(name, precision, tmp_path):
    assert final_return(name, tmp_path, precision) > -0.04
    action = volery.load_policy(tmp_path).act([0.4, 0, 0])
    np.testing.assert_allclose((action - [400, 0]) / [100, 0.1], [0.4, -0.4], atol=0.25)


def test_learns_with_every_option_on(tmp_path):
    options = {"prioritized": True, "n_step": 2, "layer_norm": True, "normalize_observations": True}
    assert (
        final_return("sac", tmp_path, activation="swish", critic_loss="huber", state_independent_std=True, **options)
        > -0.04
    )


@pytest.mark.parametrize("name", dict.fromkeys([*ON_VECTORS, *ON_PIXELS]))
def test_two_inline_runs_with_one_seed_are_identical(name, tmp_path):
    def run(folder, seed, checkpoint_seconds):
        settings = {"actors": {"count": 3, "envs": 2}, "replay": {"shards": 2}, "eval": {"every": 100, "episodes": 2}}
        algo = {"prioritized": True, "n_step": 3, "width": 64, "updates_per_step": 0.25}
        settings |= {"checkpoint": {"every_seconds": checkpoint_seconds}, "learner": {"device": "cpu"}}
        if name in ON_VECTORS:
            train_counting(tmp_path / folder, 240, name, algo=algo, seed=seed, **settings)
        else:
            algo |= {
                "warmup_steps": 50,
                "batch_size": 4,
                "updates_per_step": 0.1,
                "augment": "shift,blur",
                "augment_acting": True,
            }
            train_on_pixels(name, tmp_path / folder, 150, algo, seed=seed, **settings)
        return tmp_path / folder / "policy" / "latest.safetensors"

    callers_state = torch.get_rng_state()
    first = run("first", 1, 1000)
    assert filecmp.cmp(first, run("second", 1, 0.02), shallow=False), "not even the times of checkpoints matter"
    assert not filecmp.cmp(first, run("other", 2, 1000), shallow=False)
    assert torch.equal(torch.get_rng_state(), callers_state)
