"""Which runs are seeds of the same experiment."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

from volery.config.schema import is_changeable
from volery.tools.report.records import Run

K = TypeVar("K", bound=Hashable)

_SHAPING_THE_SCORE = "steps", "eval.epsilon", "eval.max_episode_steps"


def grouped(runs: Iterable[Run], key: Callable[[Run], K]) -> dict[K, list[Run]]:
    groups: defaultdict[K, list[Run]] = defaultdict(list)
    for run in runs:
        groups[key(run)].append(run)
    return dict(groups)


def shown(run: Run, key: str) -> str:
    value = run.settings.get(key, "unset")
    return str(value).lower() if isinstance(value, bool) else str(value)


def differing(runs: Sequence[Run]) -> list[str]:
    keys = dict.fromkeys(key for run in runs for key in run.settings)
    return [key for key in keys if len({shown(run, key) for run in runs}) > 1]


def variants(runs: Sequence[Run]) -> dict[str, list[Run]]:
    """By a label: the algorithm, and its settings that differ on one environment. A variant spans environments.

    Settings that only say how a run is carried out, such as its actors, tell variants apart only if a seed would
    otherwise come twice.
    """
    by_algorithm = grouped(runs, lambda run: shown(run, "algorithm")).values()
    return dict(sorted(variant for same in by_algorithm for variant in _of_one_algorithm(same).items()))


def between_environments(runs: Sequence[Run]) -> list[str]:
    """The settings that one variant does not have everywhere, as presets follow the environment."""
    return [key for key in differing(runs) if key not in ("env", "seed") and not _is_incidental(key)]


def _of_one_algorithm(runs: Sequence[Run]) -> dict[str, list[Run]]:
    by_env = grouped(runs, lambda run: run.env).values()
    keys = [key for same in by_env for key in differing(same) if key != "seed" and not _is_incidental(key)]
    twins = grouped(runs, lambda run: (run.env, run.seed, *(shown(run, key) for key in keys)))
    keys = _brief([*keys, *(key for same in twins.values() for key in differing(same))], runs)
    return grouped(runs, lambda run: " ".join([shown(run, "algorithm"), *(f"{key}={shown(run, key)}" for key in keys)]))


def _is_incidental(key: str) -> bool:
    return key == "replay.capacity" or (
        key not in _SHAPING_THE_SCORE and is_changeable(key)
    )  # the first follows free memory


def _brief(keys: list[str], runs: Sequence[Run]) -> list[str]:
    """Without those that tell nothing more than the ones before, as the many that one preset sets."""
    kept: list[str] = []
    for key in dict.fromkeys(keys):
        before, after = ({tuple(shown(run, k) for k in each) for run in runs} for each in (kept, [*kept, key]))
        if len(after) > len(before):
            kept.append(key)
    return kept
