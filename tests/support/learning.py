"""Trainers and fixed batches for tests of the learner."""

import torch

from volery.common.spec import Field, Spec
from volery.learner.algorithms import find_algorithm
from volery.learner.batch import Batch
from volery.learner.config import LearnerConfig
from volery.learner.trainer import Trainer

SPEC = Spec(
    observation={"obs": Field(shape=(5,), dtype="float32")},
    action=Field(shape=(2,), dtype="float32", low=(300.0, -0.1), high=(500.0, 0.1)),
    action_space="Box",
)


def make_trainer(name, precision="fp32", device="cpu", seed=0, cuda_graphs=True, **settings):
    algorithm = find_algorithm(name) if isinstance(name, str) else name
    config = algorithm.Config(**{"width": 64} | settings)
    return Trainer(
        algorithm, config, SPEC, LearnerConfig(device=device, precision=precision, cuda_graphs=cuda_graphs), seed
    )


def fixed_batch(number, size=32, device="cpu"):
    generator = torch.Generator().manual_seed(number)
    low, high = torch.tensor(SPEC.action.low), torch.tensor(SPEC.action.high)
    columns = {
        "obs": torch.randn(size, 5, generator=generator),
        "next_obs": torch.randn(size, 5, generator=generator),
        "action": low + (high - low) * torch.rand(size, 2, generator=generator),
        "reward": torch.randn(size, generator=generator),
        "discount": 0.9 * (torch.rand(size, generator=generator) > 0.2),
        "weight": 0.5 + torch.rand(size, generator=generator) / 2,
    }
    return Batch({name: column.to(device) for name, column in columns.items()})


def train(trainer, numbers, total=100):
    for number in numbers:
        trainer.update(fixed_batch(number, device=trainer.backend.device), number / total)
    return state_of(trainer)


def state_of(trainer):
    return {name: tensor.clone() for name, tensor in trainer.algorithm.state_dict().items()}
