"""Refusing a run that cannot fit in memory, and finding the setting whose reduction would help most."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter

import torch

from volery.actors.images import DEFAULT_SIZE
from volery.common import machine
from volery.common.errors import UserError
from volery.common.settings import Settings
from volery.common.spec import Spec
from volery.config.experiment import Experiment
from volery.config.memory.allocations import MAX_TENSORS
from volery.config.memory.estimate import MemoryEstimate, MemoryEstimator
from volery.learner.backend.hardware import resolve_device

_ALWAYS_TRIED = "replay.capacity", "algo.batch_size", "algo.round_steps"
_NON_ALGO_KEYS = "actors.count", "actors.envs", "replay.shards", "replay.capacity"
_REDUCTION_FACTOR, _TYPICAL_STACK = 8, 4
_SAFE_SHARE = 0.85


@dataclass(frozen=True)
class SettingReduction:
    """A setting with a lower value to try, and the experiment that would result."""

    key: str
    value: int
    lower: int
    experiment: Experiment
    is_within_default: bool = False
    """Whether the present value is no higher than the default."""
    max_effective: int | None = None
    """The value beyond which the setting costs no more memory."""

    def suggested_value(self, share: float) -> int:
        """A round number, at most `share` of the way from the lower value back up to the present one."""
        exact = int(self.lower + share * ((self.max_effective or self.value) - self.lower))
        if self.key == "replay.capacity":
            return max(self.lower, exact - exact % int(10 ** max(0, len(str(exact)) - 2)))
        return max(self.lower, 1 << max(0, exact.bit_length() - 1))  # as such settings must often divide one another


def reductions(experiment: Experiment) -> Iterator[SettingReduction]:
    """Lowers each integer setting that is above its default to that. Those in `_ALWAYS_TRIED` go lower still."""
    config = experiment.config
    for key in (*(f"algo.{name}" for name in type(config.algo).model_fields), *_NON_ALGO_KEYS):
        section, name = key.split(".")
        settings: Settings = getattr(config, section)
        value, field = getattr(settings, name), type(settings).model_fields[name]
        if type(value) is not int or field.exclude:
            continue
        default = config.algo.defaults_for(experiment.spec).get(name) if section == "algo" else None
        default = default or field.get_default()
        used = min(value, config.steps) if key == "replay.capacity" else value
        is_within_default = type(default) is int and used <= default
        if is_within_default and key not in _ALWAYS_TRIED:
            continue
        lower = (
            default if type(default) is int and default and not is_within_default else max(1, used // _REDUCTION_FACTOR)
        )
        changed = config.model_copy(update={section: settings.model_copy(update={name: lower})})
        with contextlib.suppress(UserError):
            yield SettingReduction(
                key, value, lower, _rebuilt(replace(experiment, config=changed)), is_within_default, used
            )
    yield from _pixel_reductions(experiment)


def _pixel_reductions(experiment: Experiment) -> Iterator[SettingReduction]:
    spec = experiment.spec
    with contextlib.suppress(UserError):
        if spec.stack > _TYPICAL_STACK:
            lowered = _rebuilt(experiment, spec.model_copy(update={"stack": _TYPICAL_STACK}))
            yield SettingReduction("pixels.stack", spec.stack, _TYPICAL_STACK, lowered)
        large = {name: leaf for name, leaf in spec.images.items() if max(leaf.shape[1:]) > DEFAULT_SIZE}
        if large:
            shrunk = {
                name: leaf.model_copy(update={"shape": (leaf.shape[0], DEFAULT_SIZE, DEFAULT_SIZE)})
                for name, leaf in large.items()
            }
            lowered = _rebuilt(experiment, spec.model_copy(update={"observation": spec.observation | shrunk}))
            side = max(max(leaf.shape[1:]) for leaf in large.values())
            yield SettingReduction("pixels.size", side, DEFAULT_SIZE, lowered)


def _rebuilt(experiment: Experiment, spec: Spec | None = None) -> Experiment:
    spec = spec or experiment.spec
    return replace(experiment, spec=spec, needs=experiment.algorithm.needs(experiment.config.algo, spec))


@dataclass(frozen=True)
class _Limit:
    name: str
    free_bytes: int
    needed_bytes: Callable[[MemoryEstimate], int]
    fix: str

    def allows(self, estimate: MemoryEstimate) -> bool:
        return not estimate.too_many_tensors and self.needed_bytes(estimate) <= self.free_bytes


def check_memory(experiment: Experiment, estimator: MemoryEstimator | None = None) -> None:
    """Raises UserError if the run would not fit, naming the setting to lower."""
    estimator = estimator or MemoryEstimator()
    bound = estimator.upper_bound(experiment)
    for limit in _limits(experiment):
        if not limit.allows(bound) and not limit.allows(estimate := estimator.estimate(experiment)):
            raise UserError(f"{_shortfall(estimate, limit)}\n{_advice(experiment, estimate, limit, estimator)}")


def check_memory_together(experiments: Sequence[Experiment], at_once: int, estimator: MemoryEstimator) -> None:
    """Checks that any `at_once` of a sweep's runs fit at the same time. Each is known to fit alone."""
    free = machine.memory_bytes()
    for estimate in estimator.upper_bound, estimator.estimate:
        process_bytes = machine.resident_bytes() // 2  # each has a process like this one, and shares its libraries
        largest = sorted((process_bytes + estimate(experiment).bytes for experiment in experiments), reverse=True)[
            :at_once
        ]
        if len(largest) < 2 or sum(largest) <= free:
            return
    fitting = max(1, sum(sum(largest[: count + 1]) <= free for count in range(len(largest))))
    raise UserError(
        f"{len(largest):,} of these runs at a time need about {_gb(sum(largest))} of memory, but {_gb(free)} is "
        f"available.\nLower --parallel to {fitting}."
    )


def _limits(experiment: Experiment) -> Iterator[_Limit]:
    """Yields the tightest host limit first, so that the advice for it also satisfies the next."""
    limits = [_Limit("memory", machine.memory_bytes(), attrgetter("bytes"), "free some memory")]
    if (unmapped := machine.address_space_bytes()) is not None:
        name = "memory in one process, under its ulimit"
        limits.append(_Limit(name, unmapped, attrgetter("address_space_bytes"), "raise that limit"))
    yield from sorted(limits, key=attrgetter("free_bytes"))
    if (device := resolve_device(experiment.config.learner.device)).type == "cuda":
        # The total, because asking how much is free would make this process take some.
        total = torch.cuda.get_device_properties(device).total_memory
        yield _Limit("GPU memory", total, attrgetter("gpu_bytes"), "use a larger GPU")


def _shortfall(estimate: MemoryEstimate, limit: _Limit) -> str:
    if estimate.too_many_tensors:
        return f"the networks have more than {MAX_TENSORS:,} tensors, too many to count their memory or to train."
    needed = limit.needed_bytes(estimate)
    text = f"this run needs about {_gb(needed)} of {limit.name}, but {_gb(limit.free_bytes)} is available."
    if needed == estimate.gpu_bytes:
        return text
    shown = [f"{part} {_gb(size)}" for part, size in estimate.parts.most_common() if size >= estimate.bytes / 20]
    return f"{text} In all: {', '.join(shown)}."


def _advice(experiment: Experiment, estimate: MemoryEstimate, limit: _Limit, estimator: MemoryEstimator) -> str:
    """Each setting that may matter is lowered in turn, and the run is estimated again."""
    footprint, needed = estimator.footprint(experiment), limit.needed_bytes(estimate)
    after: list[tuple[int, SettingReduction]] = []
    for reduction in reductions(experiment):
        if not (lowered := estimator.estimate(reduction.experiment, footprint)).too_many_tensors:
            after.append((limit.needed_bytes(lowered), reduction))
    after = [each for each in after if estimate.too_many_tensors or each[0] < 0.95 * needed]
    if not after:
        smaller = "--runtime inline" if experiment.config.runtime == "ray" else "a smaller network or environment"
        return f"Use {smaller}, or {limit.fix}."
    after.sort(key=lambda each: (each[0] > limit.free_bytes or each[1].is_within_default, each[0]))
    (lowered_bytes, costliest), *others = after
    opening = f"{costliest.key} {costliest.value:,} costs most."
    if lowered_bytes > limit.free_bytes:
        rest = " and ".join(other.key for _, other in others[:2])
        return f"{opening} Lower it{f', and also {rest}' if rest else ''}, or {limit.fix}."
    # No cost grows more slowly than in proportion, so linear interpolation errs on the safe side.
    share = (
        0
        if estimate.too_many_tensors
        else max(0, (_SAFE_SHARE * limit.free_bytes - lowered_bytes) / (needed - lowered_bytes))
    )
    return f"{opening} Lower it to {costliest.suggested_value(share):,} or less, or {limit.fix}."


def _gb(size: int) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e9:.2f} GB"
