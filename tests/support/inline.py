"""Small inline runs."""

import volery
from volery.learner.trainer import Trainer

TINY = {"width": 16, "depth": 1, "batch_size": 8, "warmup_steps": 20}
BATCHED = {"count": 1, "envs": 4}
"""Actor settings for longer runs: a policy call costs more than a toy environment's step."""


def train_counting(folder, steps, algorithm="ddpg", env="toy_envs:Counting-v0", algo=None, **settings):
    defaults = {"runtime": "inline", "eval": {"every": 0}, "learner": {"precision": "fp32", "device": "cpu"}}
    return volery.train(algorithm, env, run_dir=folder, steps=steps, algo=TINY | (algo or {}), **defaults | settings)


def recording_batches(monkeypatch):
    """Gives a list that gets the columns of each batch that an algorithm is given."""
    batches, update = [], Trainer.update

    def record(self, batch, *rest):
        batches.append({name: column.numpy().copy() for name, column in batch.columns.items()})
        return update(self, batch, *rest)

    monkeypatch.setattr(Trainer, "update", record)
    return batches


def train_briefly(folder, algorithm, env, steps=None, algo=None, **settings):
    """Long enough to learn a task of one step."""
    is_in_rounds = algorithm in ("ppo", "reinforce")
    usual = {"round_steps": 64, "learning_rate": 0.01} if is_in_rounds else {"warmup_steps": 60, "batch_size": 32}
    usual |= {"batch_size": 64} if algorithm == "ppo" else {}
    usual |= {"learning_rate": 0.01, "updates_per_step": 0.5} if algorithm == "dqn" else {}
    settings = {"runtime": "inline", "eval": {"episodes": 30}, "learner": {"device": "cpu"}} | settings
    algo = usual | {"width": 32} | (algo or {})
    return volery.train(algorithm, env, run_dir=folder, steps=steps or 384, algo=algo, **settings)
