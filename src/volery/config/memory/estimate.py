"""The memory that a run will take at its peak, beyond what the process that starts it holds already.

The numbers of copies follow the code that makes them. `benchmarks/memory.py` compares the sums with real runs.
"""

from collections import Counter
from dataclasses import dataclass

import torch

from volery.actors.measure import EnvFootprint, measure_footprint
from volery.config.experiment import Experiment
from volery.config.memory.allocations import NetworkTooLarge
from volery.config.memory.networks import (
    ActivationSizes,
    NetworkSizes,
    batch_schema,
    measure_networks,
    trace_update,
)
from volery.config.sizing import mirror_bytes, mirrors_on_cpu
from volery.learner.backend.hardware import resolve_device
from volery.learner.trainer import MAX_TAPED_SIZE, precision_for

BytesByPart = Counter[str]
"""Bytes, by what they hold: networks, batches, replay, environments or processes."""

_MB = 10**6
_INLINE_BYTES = 150 * _MB
"""The memory of one process's compiled kernels and their compiler."""
_RAY_BYTES, _TORCH_ROLE_BYTES, _SHARD_BYTES = 420 * _MB, 195 * _MB, 100 * _MB
"""Ray's own processes, a worker that imports torch, and a shard's worker. Shared libraries are not counted."""
_ROLE_BYTES, _MODULE_BYTES = 20_000, 2_000
_MAPPED_BYTES = 400 * _MB
"""Address space that a process reserves and does not use, for libraries and threads."""

_STATE_COPIES_IN_A_CHECKPOINT, _STATE_COPIES_IN_A_CAPTURE = 3, 5
_OBSERVATION_COPIES = 6
_ROUGH_MARGIN, _MAX_RESERVED_BYTES = 6, 32 * _MB


@dataclass(frozen=True)
class MemoryEstimate:
    """The peak memory of a run."""

    parts: BytesByPart
    """Summed over all processes."""
    address_space_bytes: int
    """The address space of the largest process."""
    gpu_bytes: int = 0
    too_many_tensors: bool = False
    """Whether counting was abandoned because the networks have too many tensors."""

    @property
    def bytes(self) -> int:
        return self.parts.total()


class MemoryEstimator:
    """Estimates the memory of experiments. It caches measurements for those that share a network or an environment."""

    def __init__(self) -> None:
        self._networks: dict[str, NetworkSizes | NetworkTooLarge] = {}
        self._activations: dict[str, ActivationSizes | None] = {}
        self._footprints: dict[tuple[str, int, int], EnvFootprint] = {}

    def upper_bound(self, experiment: Experiment) -> MemoryEstimate:
        """A quick overestimate, which runs no update and makes no environment. Most runs fit even by this."""
        if isinstance(networks := self._network_sizes(experiment), NetworkTooLarge):
            return _partial_estimate(networks)
        rough = _rough_activations(experiment, networks, _ROUGH_MARGIN)
        env_bytes = experiment.first_env_bytes + _MB  # the first may have been made in memory that had been freed
        if experiment.evaluates_in_training_envs:
            return _estimate(experiment, networks, rough, EnvFootprint(episode_steps=1))
        worst_case = EnvFootprint(env_bytes=env_bytes, reserved_bytes=_MAX_RESERVED_BYTES, episode_steps=1)
        return _estimate(experiment, networks, rough, worst_case)

    def estimate(self, experiment: Experiment, footprint: EnvFootprint | None = None) -> MemoryEstimate:
        if isinstance(networks := self._network_sizes(experiment), NetworkTooLarge):
            return _partial_estimate(networks)
        if (key := _learner_key(experiment)) not in self._activations:
            self._activations[key] = trace_update(experiment, _precision(experiment))
        activations = self._activations[key] or _rough_activations(experiment, networks, 1)
        return _estimate(experiment, networks, activations, footprint or self.footprint(experiment))

    def footprint(self, experiment: Experiment) -> EnvFootprint:
        key = experiment.env_factory.cache_key, experiment.config.actors.envs, experiment.total_envs
        # A simulator is built once, and has taken its memory already.
        if experiment.evaluates_in_training_envs or not experiment.config.has_env:
            return EnvFootprint()
        if key not in self._footprints:
            self._footprints[key] = measure_footprint(experiment.env_factory, *key[1:])
        return self._footprints[key]

    def _network_sizes(self, experiment: Experiment) -> NetworkSizes | NetworkTooLarge:
        if (key := _learner_key(experiment)) not in self._networks:
            try:
                self._networks[key] = measure_networks(experiment)
            except NetworkTooLarge as error:
                self._networks[key] = NetworkTooLarge(
                    error.counted_bytes, error.too_many_tensors
                )  # without the traceback, which holds tensors
        return self._networks[key]


def _learner_key(experiment: Experiment) -> str:
    config = experiment.config
    return repr((config.algorithm, config.algo, config.learner, experiment.spec))


def _precision(experiment: Experiment) -> torch.dtype:
    learner = experiment.config.learner
    return precision_for(learner.precision, resolve_device(learner.device), experiment.needs)


def _partial_estimate(error: NetworkTooLarge) -> MemoryEstimate:
    size = error.counted_bytes
    return MemoryEstimate(BytesByPart(networks=size), size, too_many_tensors=error.too_many_tensors)


def _rough_activations(experiment: Experiment, networks: NetworkSizes, margin: int) -> ActivationSizes:
    passes = experiment.config.algo.samples_per_update * (1 + experiment.needs.window.sequence)
    size = margin * (networks.trained_bytes + passes * networks.sample_bytes)
    return ActivationSizes(size, margin * size)


def _estimate(
    experiment: Experiment, networks: NetworkSizes, activations: ActivationSizes, footprint: EnvFootprint
) -> MemoryEstimate:
    config = experiment.config
    learner, gpu_bytes = _learner_bytes(experiment, networks, activations)
    if mirrors_on_cpu(experiment) and not gpu_bytes:
        learner += BytesByPart(replay=mirror_bytes(experiment))
    actor = _actor_bytes(experiment, networks, footprint, config.actors.envs)
    evaluator = _actor_bytes(experiment, networks, footprint, experiment.evaluation_envs(config.eval.episodes))
    collects = experiment.regime.collects_steps
    layouts = experiment.layouts(episode_steps=footprint.episode_steps) if collects else []
    shards = [BytesByPart(replay=layout.peak_bytes) for layout in layouts]
    # The store holds the published weights, and actors take a copy of them to load.
    store, loading = BytesByPart(networks=networks.policy_bytes), BytesByPart(networks=2 * networks.policy_bytes)
    acting_roles = [(actor, config.actors.count if collects else 0), (evaluator, int(bool(config.eval.every)))]

    acting_roles.append(
        (_actor_bytes(experiment, networks, EnvFootprint(), 1), int(bool(config.listen)))
    )  # the gateway
    reserved = config.actors.envs * footprint.reserved_bytes

    if config.actors.colocate:  # a simulator serves evaluation too
        learner += actor if experiment.evaluates_in_training_envs else _summed(acting_roles)
        acting_roles = []
    if config.runtime == "inline":
        roles = [
            (learner + store + BytesByPart(processes=_INLINE_BYTES), 1),
            *acting_roles,
            *((shard, 1) for shard in shards),
        ]
        parts = _summed(roles)
        return MemoryEstimate(parts, parts.total() + _MAPPED_BYTES + config.actors.count * reserved, gpu_bytes)
    imported = max(0, experiment.first_env_bytes - footprint.env_bytes)
    worker = loading + BytesByPart(processes=_TORCH_ROLE_BYTES, environments=imported)
    roles = [
        (learner + BytesByPart(processes=_TORCH_ROLE_BYTES + _INLINE_BYTES // 3), 1),
        *((role_bytes + worker, count) for role_bytes, count in acting_roles),
        *((shard + BytesByPart(processes=_SHARD_BYTES), 1) for shard in shards),
        (store + store + BytesByPart(processes=_RAY_BYTES), 1),
    ]
    largest = max((actor + worker).total() + reserved, *(role.total() for role, count in roles if count))
    return MemoryEstimate(_summed(roles), largest, gpu_bytes)


def _summed(roles: list[tuple[BytesByPart, int]]) -> BytesByPart:
    return sum(
        (BytesByPart({part: size * count for part, size in role.items()}) for role, count in roles), BytesByPart()
    )


def _learner_bytes(
    experiment: Experiment, networks: NetworkSizes, activations: ActivationSizes
) -> tuple[BytesByPart, int]:
    """Returns the learner's bytes on the host, and on its GPU.

    An update, a fetch and a checkpoint take turns, so only the largest of them counts.
    """
    config, samples, state = experiment.config, experiment.config.algo.samples_per_update, networks.state_bytes
    held = state + networks.trained_bytes  # and the gradient
    if _precision(experiment) != torch.float32:
        held += networks.weights_bytes // 2
    batch = samples * sum(column.nbytes for column in batch_schema(experiment).values())
    # A batch group is gathered, joined and, for a rollout, sorted, while the previous one is still in use.
    queued, fetching = min(4, experiment.regime.max_batches_per_fetch) * batch, 2 * batch
    fetching += batch * 2 * (config.runtime == "ray")
    gradients = min(networks.trained_bytes, activations.peak_bytes)
    update = BytesByPart(networks=gradients, batches=activations.peak_bytes - gradients)
    checkpoint = BytesByPart(networks=_STATE_COPIES_IN_A_CHECKPOINT * state)
    capture = BytesByPart(networks=_STATE_COPIES_IN_A_CAPTURE * state) + update
    is_captured = config.learner.capture and bool(vars(experiment.algorithm).get("capturable"))

    if resolve_device(config.learner.device).type == "cuda":
        on_gpu = held + queued + (capture if is_captured else update).total()
        return max(checkpoint, BytesByPart(batches=queued + fetching), key=BytesByPart.total), on_gpu
    resident, transient = (
        BytesByPart(networks=held, batches=queued),
        [update, checkpoint, BytesByPart(batches=fetching)],
    )
    if is_captured and not experiment.spec.images and samples * networks.weights_bytes / 4 <= MAX_TAPED_SIZE:
        resident += BytesByPart(batches=activations.total_bytes)
        transient.append(capture)
    return resident + max(transient, key=BytesByPart.total), 0


def _actor_bytes(experiment: Experiment, networks: NetworkSizes, footprint: EnvFootprint, envs: int) -> BytesByPart:
    """The memory of an actor or the evaluator, including the rows that are on their way to replay."""
    spec, is_inline = experiment.spec, experiment.config.runtime == "inline"
    frames = spec.stack * sum(leaf.nbytes for leaf in spec.observation.values())
    rows = _OBSERVATION_COPIES * experiment.row_bytes
    acting = networks.acting_bytes // (
        max(1, experiment.config.actors.count) if is_inline else 1
    )  # there, they take turns
    return BytesByPart(
        networks=networks.policy_bytes + networks.policy_modules * _MODULE_BYTES,
        environments=envs * (footprint.env_bytes + frames + rows + acting),
        processes=_ROLE_BYTES,
    )
