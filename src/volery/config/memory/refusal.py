"""Refusing a run that cannot fit in this machine's memory, with the setting that costs most."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter

import torch

from volery.common import machine
from volery.common.errors import UserError
from volery.config.experiment import Experiment
from volery.config.memory.allocations import MOST_TENSORS
from volery.config.memory.estimate import Estimate, Estimator
from volery.config.memory.lowering import Lowering, lowerings
from volery.learner.backend.hardware import resolve_device

_SAFE_SHARE = 0.85


@dataclass(frozen=True)
class _Limit:
    what: str
    free_bytes: int
    needed_bytes: Callable[[Estimate], int]
    way_out: str

    def allows(self, estimate: Estimate) -> bool:
        return not estimate.too_many_tensors and self.needed_bytes(estimate) <= self.free_bytes


def check_memory(experiment: Experiment, estimator: Estimator | None = None) -> None:
    estimator = estimator or Estimator()
    bound = estimator.upper_bound(experiment)
    for limit in _limits(experiment):
        if not limit.allows(bound) and not limit.allows(estimate := estimator.estimate(experiment)):
            raise UserError(f"{_shortfall(estimate, limit)}\n{_advice(experiment, estimate, limit, estimator)}")


def check_memory_together(experiments: Sequence[Experiment], at_once: int, estimator: Estimator) -> None:
    """For a sweep, of whose runs any may meet. Each fits by itself."""
    free = machine.memory_bytes()
    for estimate in estimator.upper_bound, estimator.estimate:
        own = machine.resident_bytes() // 2  # each has a process like this one, and shares its libraries
        largest = sorted((own + estimate(experiment).bytes for experiment in experiments), reverse=True)[:at_once]
        if len(largest) < 2 or sum(largest) <= free:
            return
    fitting = max(1, sum(sum(largest[: count + 1]) <= free for count in range(len(largest))))
    raise UserError(
        f"{len(largest):,} of these runs at a time need about {_gb(sum(largest))} of memory, but {_gb(free)} is "
        f"available.\nLower --parallel to {fitting}."
    )


def _limits(experiment: Experiment) -> Iterator[_Limit]:
    """The smallest first, so that advice for one holds for the next."""
    limits = [_Limit("memory", machine.memory_bytes(), attrgetter("bytes"), "free some memory")]
    if (unmapped := machine.address_space_bytes()) is not None:
        what = "memory in one process, under its ulimit"
        limits.append(_Limit(what, unmapped, attrgetter("address_space_bytes"), "raise that limit"))
    yield from sorted(limits, key=attrgetter("free_bytes"))
    if (device := resolve_device(experiment.config.learner.device)).type == "cuda":
        # All of it: asking what is free would make this process take some of it.
        total = torch.cuda.get_device_properties(device).total_memory
        yield _Limit("GPU memory", total, attrgetter("gpu_bytes"), "use a larger GPU")


def _shortfall(estimate: Estimate, limit: _Limit) -> str:
    if estimate.too_many_tensors:
        return f"the networks have more than {MOST_TENSORS:,} tensors, too many to count their memory or to train."
    needed = limit.needed_bytes(estimate)
    text = f"this run needs about {_gb(needed)} of {limit.what}, but {_gb(limit.free_bytes)} is available."
    if needed == estimate.gpu_bytes:
        return text
    shown = [f"{part} {_gb(size)}" for part, size in estimate.parts.most_common() if size >= estimate.bytes / 20]
    return f"{text} In all: {', '.join(shown)}."


def _advice(experiment: Experiment, estimate: Estimate, limit: _Limit, estimator: Estimator) -> str:
    """Each setting that may matter is lowered in turn, and the run is estimated again."""
    footprint, needed = estimator.footprint(experiment), limit.needed_bytes(estimate)
    after: list[tuple[int, Lowering]] = []
    for lowering in lowerings(experiment):
        if not (lowered := estimator.estimate(lowering.experiment, footprint)).too_many_tensors:
            after.append((limit.needed_bytes(lowered), lowering))
    after = [each for each in after if estimate.too_many_tensors or each[0] < 0.95 * needed]
    if not after:
        smaller = "--runtime inline" if experiment.config.runtime == "ray" else "a smaller network or environment"
        return f"Use {smaller}, or {limit.way_out}."
    after.sort(key=lambda each: (each[0] > limit.free_bytes or each[1].is_usual, each[0]))
    (least, worst), *others = after
    opening = f"{worst.key} {worst.value:,} costs most."
    if least > limit.free_bytes:
        rest = " and ".join(other.key for _, other in others[:2])
        return f"{opening} Lower it{f', and also {rest}' if rest else ''}, or {limit.way_out}."
    # No cost grows more slowly than in proportion, so the straight line between the two errs on the safe side.
    share = 0 if estimate.too_many_tensors else max(0, (_SAFE_SHARE * limit.free_bytes - least) / (needed - least))
    return f"{opening} Lower it to {worst.between(share):,} or less, or {limit.way_out}."


def _gb(size: int) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e9:.2f} GB"
