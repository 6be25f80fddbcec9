"""An experiment with one of its settings lowered, to find out what that setting costs."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace

from volery.actors.images import DEFAULT_SIZE
from volery.common.errors import UserError
from volery.common.settings import Settings
from volery.common.spec import Spec
from volery.config.experiment import Experiment

_ALWAYS_TRIED = "replay.capacity", "algo.batch_size", "algo.round_steps"
_OTHERS = "actors.count", "actors.envs", "replay.shards", "replay.capacity"
_FACTOR, _USUAL_STACK = 8, 4


@dataclass(frozen=True)
class Lowering:
    key: str
    value: int
    lower: int
    experiment: Experiment
    is_usual: bool = False
    """The value is no higher than its default."""
    most_used: int | None = None
    """A higher value costs no more than this one."""

    def between(self, share: float) -> int:
        """A round value, at most that share of the way from the lower value back up."""
        exact = int(self.lower + share * ((self.most_used or self.value) - self.lower))
        if self.key == "replay.capacity":
            return max(self.lower, exact - exact % int(10 ** max(0, len(str(exact)) - 2)))
        return max(self.lower, 1 << max(0, exact.bit_length() - 1))  # as such settings must often divide one another


def lowerings(experiment: Experiment) -> Iterator[Lowering]:
    """Each whole number that is above its default goes back to that. A few that always cost go to a fraction."""
    config = experiment.config
    for key in (*(f"algo.{name}" for name in type(config.algo).model_fields), *_OTHERS):
        section, name = key.split(".")
        settings: Settings = getattr(config, section)
        value, field = getattr(settings, name), type(settings).model_fields[name]
        if type(value) is not int or field.exclude:
            continue
        usual = config.algo.defaults_for(experiment.spec).get(name) if section == "algo" else None
        usual = usual or field.get_default()
        used = min(value, config.steps) if key == "replay.capacity" else value
        is_usual = type(usual) is int and used <= usual
        if is_usual and key not in _ALWAYS_TRIED:
            continue
        lower = usual if type(usual) is int and usual and not is_usual else max(1, used // _FACTOR)
        changed = config.model_copy(update={section: settings.model_copy(update={name: lower})})
        with contextlib.suppress(UserError):
            yield Lowering(key, value, lower, _with(replace(experiment, config=changed)), is_usual, used)
    yield from _of_pixels(experiment)


def _of_pixels(experiment: Experiment) -> Iterator[Lowering]:
    spec = experiment.spec
    with contextlib.suppress(UserError):
        if spec.stack > _USUAL_STACK:
            lowered = _with(experiment, spec.model_copy(update={"stack": _USUAL_STACK}))
            yield Lowering("pixels.stack", spec.stack, _USUAL_STACK, lowered)
        large = {name: leaf for name, leaf in spec.images.items() if max(leaf.shape[1:]) > DEFAULT_SIZE}
        if large:
            shrunk = {
                name: leaf.model_copy(update={"shape": (leaf.shape[0], DEFAULT_SIZE, DEFAULT_SIZE)})
                for name, leaf in large.items()
            }
            lowered = _with(experiment, spec.model_copy(update={"observation": spec.observation | shrunk}))
            side = max(max(leaf.shape[1:]) for leaf in large.values())
            yield Lowering("pixels.size", side, DEFAULT_SIZE, lowered)


def _with(experiment: Experiment, spec: Spec | None = None) -> Experiment:
    spec = spec or experiment.spec
    return replace(experiment, spec=spec, needs=experiment.algorithm.needs(experiment.config.algo, spec))
