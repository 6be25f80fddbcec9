"""Measuring the sizes of an algorithm's networks, batches and activations. It works for any algorithm."""

import contextlib
import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from volery.common.chunk import Schema, stored_schema
from volery.common.spec import ArraySpec
from volery.config.experiment import Experiment
from volery.config.memory.allocations import META, AllocationCounter, NetworkTooLarge, counting, dry_build
from volery.learner.backend.backend import Backend, ModuleT
from volery.learner.backend.hardware import with_torch_defaults
from volery.learner.backend.optimizer import Optimizer, TargetNetwork
from volery.learner.batch import Batch
from volery.learner.networks.policy import Policy

_MAX_PLANNED_STEPS = 100_000
_FLOAT = ArraySpec(dtype="float32")


@dataclass(frozen=True)
class NetworkSizes:
    """The memory that an algorithm's networks take."""

    policy_bytes: int = 0
    trained_bytes: int = 0
    """The parameters that have an optimiser."""
    weights_bytes: int = 0
    """The weights of all networks, targets included."""
    policy_modules: int = 0
    acting_bytes: int = 0
    """The activations of the policy for one observation."""
    sample_bytes: int = 0
    """The activations of all networks for one sample, roughly."""

    @property
    def state_bytes(self) -> int:
        """What a checkpoint holds: the weights and Adam's two moments."""
        return self.weights_bytes + 2 * self.trained_bytes


@dataclass(frozen=True)
class ActivationSizes:
    """The memory of one update's activations and gradients."""

    peak_bytes: int
    total_bytes: int
    """The sum if none is freed, as in a captured update."""


class _SharedTarget(TargetNetwork):
    def __init__(self, source: nn.Module) -> None:
        nn.Module.__init__(self)
        self.network = source

    def follow(self, tau: float) -> None:
        pass


class _CountingBackend(Backend):
    """Counts the bytes that a real backend would copy, without copying them."""

    def __init__(self) -> None:
        self.device, self.dtype, self.fuse = torch.device("cpu"), torch.float32, False
        self._scalars, self._values, self._flats = [], [], []
        self.trained_bytes = self.target_bytes = 0

    def place(self, module: ModuleT) -> ModuleT:
        return module

    def optimizer(self, module: nn.Module, *_: Any, **__: Any) -> Optimizer:
        self.trained_bytes += _bytes(module.parameters())
        return Optimizer()

    def target(self, module: nn.Module) -> TargetNetwork:
        self.target_bytes += _bytes(_tensors(module))
        return _SharedTarget(module)


@with_torch_defaults
def measure_networks(experiment: Experiment) -> NetworkSizes:
    """Measures without running an update. May raise TooLarge. Errors in user code are left to the learner to report."""
    algo, spec = experiment.config.algo, experiment.spec

    def build() -> NetworkSizes:
        algorithm = experiment.algorithm(algo, spec, backend := _CountingBackend())
        weights_bytes = _bytes(_tensors(algorithm)) + backend.target_bytes
        return _network_sizes(experiment, algorithm.policy, algorithm, weights_bytes, backend.trained_bytes)

    def build_policy() -> NetworkSizes:
        policy = experiment.algorithm.make_policy(algo, spec)
        return _network_sizes(experiment, policy, policy, _bytes(_tensors(policy)), _bytes(policy.parameters()))

    for attempt in build, build_policy:
        with contextlib.suppress(Exception, SystemExit):
            return dry_build(attempt, experiment.config.has_own_model)
    return NetworkSizes()


def _network_sizes(
    experiment: Experiment, policy: Policy, all_networks: nn.Module, weights_bytes: int, trained_bytes: int
) -> NetworkSizes:
    encoded, convolved = _encoder_bytes(experiment, policy), 0
    if not policy.encoder.size:  # it reads the images itself, so each convolution is taken to be as large as they are
        convolutions = sum(isinstance(module, nn.Conv2d) for module in all_networks.modules())
        convolved = convolutions * sum(4 * leaf.size for leaf in experiment.spec.images.values())
    return NetworkSizes(
        _bytes(_tensors(policy)),
        trained_bytes,
        weights_bytes,
        sum(1 for _ in policy.modules()),
        encoded + 2 * max(_layer_outputs(policy), default=0),
        encoded + convolved + 2 * sum(_layer_outputs(all_networks)),
    )


def _layer_outputs(module: nn.Module) -> list[int]:
    """The bytes that each dense layer, or ensemble of them, outputs for one sample."""
    return [weight.nbytes // max(1, weight.shape[-1]) for weight in module.parameters() if weight.dim() in (2, 3)]


def _encoder_bytes(experiment: Experiment, policy: Policy) -> int:
    """The bytes that the encoder allocates for one observation."""
    with contextlib.suppress(Exception), torch.no_grad():
        obs = {name: _zeros(leaf, 2) for name, leaf in _stacked(experiment).items()}
        with AllocationCounter() as allocations:
            policy.encoder.eval().perceive(obs, None)
        return int(allocations.total_bytes) // 2
    return 0


@with_torch_defaults
def trace_update(experiment: Experiment, dtype: torch.dtype) -> ActivationSizes | None:
    """Runs each step of an update on the meta device, which takes seconds. None if it does not work there."""
    if experiment.config.has_own_model:  # a module that it has cached would be left there
        return None
    samples = experiment.config.algo.samples_per_update
    with contextlib.suppress(Exception, SystemExit, NetworkTooLarge), counting(AllocationCounter()) as allocations:
        algorithm = experiment.algorithm(experiment.config.algo, experiment.spec, Backend(META, dtype))
        batch = Batch({name: _zeros(column, samples, META) for name, column in batch_schema(experiment).items()})
        plans = itertools.chain.from_iterable(map(algorithm.plan, range(experiment.needs.period)))
        allocations.peak_bytes = allocations.total_bytes = before = allocations.live_bytes
        batch = algorithm.augmented(batch)
        for step in dict.fromkeys(itertools.islice(plans, _MAX_PLANNED_STEPS)):
            step(batch)
        return ActivationSizes(allocations.peak_bytes - before, allocations.total_bytes - before)
    return None


def batch_schema(experiment: Experiment) -> Schema:
    """The columns of one sample, as `volery.replay_server.gather` and the batch sources make them."""
    needs, spec, observations = experiment.needs, experiment.spec, _stacked(experiment)
    window, flag = needs.window, ArraySpec(dtype="bool")
    schema = observations | {f"next_{name}": leaf for name, leaf in observations.items()}
    schema |= {"action": spec.action, "reward": _FLOAT, "discount": _FLOAT}
    if needs.demonstrations == "paired":
        schema |= {f"demo_{name}": column for name, column in schema.items()}
    if window.sequence:
        for name, column in (stored_schema(spec) | dict(window.extras) | {"mask": flag}).items():
            schema[f"sequence_{name}"] = _repeated(column, window.sequence + window.stack * (name in observations))
    return schema | dict(window.extras) | {"weight": _FLOAT} | dict(experiment.regime.batch_columns)


def _stacked(experiment: Experiment) -> Schema:
    spec = experiment.spec
    return {name: _repeated(leaf, spec.stack) if spec.stack > 1 else leaf for name, leaf in spec.observation.items()}


def _repeated(column: ArraySpec, count: int) -> ArraySpec:
    return ArraySpec(shape=(count, *column.shape), dtype=column.dtype)


def _zeros(column: ArraySpec, count: int, device: torch.device | None = None) -> Tensor:
    return torch.zeros(count, *column.shape, dtype=getattr(torch, column.dtype), device=device)


def _tensors(module: nn.Module) -> list[Tensor]:
    return [*module.parameters(), *module.buffers()]


def _bytes(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)
