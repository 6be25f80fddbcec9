"""Small inline runs."""

import volery

TINY = {"width": 16, "depth": 1, "batch_size": 8, "warmup_steps": 20}


def train_counting(folder, steps, algorithm="ddpg", env="toy_envs:Counting-v0", algo=None, **settings):
    defaults = {"runtime": "inline", "eval": {"every": 0}, "learner": {"precision": "fp32", "device": "cpu"}}
    return volery.train(algorithm, env, run_dir=folder, steps=steps, algo=TINY | (algo or {}), **defaults | settings)
