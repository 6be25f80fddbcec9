"""The settings by which runs are compared, and which of them make another experiment or another task."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from typing import TypeVar

from volery.config.keys import FlatSettings
from volery.config.schema import is_changeable
from volery.config.stop import StopConfig
from volery.tools.report.records import ReportedRun
from volery.tools.report.values import SettingValue

K = TypeVar("K", bound=Hashable)

STREAMS, CODE = "streams", "code."
"""Settings that the report adds: actors.count × actors.envs for an on-policy run, and each module's hash."""
UNKNOWN_CODE = "unknown"

_SCORE_KEYS: tuple[str, ...] = "steps", "eval.epsilon", "eval.max_episode_steps", "eval.env", "eval.env_kwargs"
_SCORE_KEYS += tuple(f"stop.{name}" for name in StopConfig.model_fields)
_TASK_KEYS = *_SCORE_KEYS, "eval.episodes", "env_kwargs", "wrappers", "action_mask", "init_from", "demos"
SMALLEST_IMAGE = "pixels.smallest_image"
_NORMALIZE_REWARDS = "algo.normalize_rewards"
_HASH_CHARACTERS = 12


def grouped(runs: Iterable[ReportedRun], key: Callable[[ReportedRun], K]) -> dict[K, list[ReportedRun]]:
    groups: defaultdict[K, list[ReportedRun]] = defaultdict(list)
    for run in runs:
        groups[key(run)].append(run)
    return dict(groups)


def comparable(runs: Sequence[ReportedRun]) -> list[ReportedRun]:
    """Adds the settings that the runs' configs only imply, and removes those that had no effect."""
    normalizing = {run.algorithm for run in runs if _NORMALIZE_REWARDS in run.settings}
    runs = [replace(run, settings=_effective_settings(run, run.algorithm in normalizing)) for run in runs]
    smallest, code = _smallest_images(runs), _code_settings(runs)
    return [
        replace(
            run, settings={k: v for k, v in run.settings.items() if k != SMALLEST_IMAGE} | smallest[run] | code[run]
        )
        for run in runs
    ]


def defining_settings(run: ReportedRun) -> dict[str, SettingValue]:
    """The settings that define the experiment, as opposed to those that only say how it is carried out."""
    return {key: value for key, value in run.values.items() if _is_defining(run, key)}


def value_text(run: ReportedRun, key: str) -> str:
    text = run.value(key).text
    return text[:_HASH_CHARACTERS] if key.startswith(CODE) else text


def differing_keys(runs: Sequence[ReportedRun]) -> list[str]:
    """The keys whose values differ. A module's hash is compared only between the runs that recorded one."""

    def values(key: str) -> set[SettingValue]:
        is_code = key.startswith(CODE)
        return {run.value(key) for run in runs if not is_code or run.settings.get(key, UNKNOWN_CODE) != UNKNOWN_CODE}

    return [key for key in dict.fromkeys(key for run in runs for key in run.settings) if len(values(key)) > 1]


def task_differences(runs: Sequence[ReportedRun]) -> list[str]:
    """The keys in which runs on one environment differ in their task or budget."""
    return [key for key in differing_keys(runs) if any(_is_task_key(run, key) for run in runs)]


def target_change(run: ReportedRun) -> str:
    """Says how the run's `steps` changed, if it has a schedule that depends on that. Otherwise it is empty."""
    decays = run.settings.get("algo.learning_rate_schedule", "constant") != "constant"
    is_scheduled = decays or run.settings.get("algo.prioritized")
    if not (is_scheduled and (targets := run.history.earlier_targets)):
        return ""
    is_longer = targets[0].steps <= run.settings.get("steps", targets[0].steps)
    changes = (f"{steps:,}" + (f" at step {reached:,}" if reached else "") for steps, reached in targets)
    return f"{'extended' if is_longer else 'shortened'} from {' and '.join(changes)}"


def _is_defining(run: ReportedRun, key: str) -> bool:
    if key == "actors.count":  # each actor has a rate of exploration of its own
        return run.settings.get("algo.exploration") == "ladder"
    if key == "actors.envs":
        return STREAMS not in run.settings
    return key in (*_SCORE_KEYS, "callback") or not (key in ("seed", "presets") or is_changeable(key))


def _is_task_key(run: ReportedRun, key: str) -> bool:
    if not key.startswith(CODE):
        return key in _TASK_KEYS or key.startswith(("pixels.", "atari."))
    module = key.removeprefix(CODE)
    is_agent_code = any(run.value(name).text.startswith(f"{module}:") for name in ("algorithm", "algo.network"))
    is_env_code = run.env.startswith(f"{module}:") or f'"{module}:' in run.value("wrappers").text
    return key in run.settings and (is_env_code or not is_agent_code)


def _effective_settings(run: ReportedRun, can_normalize_rewards: bool) -> FlatSettings:
    settings = dict(run.settings)
    if settings.pop("format", 1) == 1:  # it has no keys for these, which could not be chosen
        settings.setdefault(SMALLEST_IMAGE, 8)
        if can_normalize_rewards:
            settings.setdefault(_NORMALIZE_REWARDS, False)
    for key in "eval.env_kwargs", "track", "checkpoint.policy_every":  # which earlier releases did not write
        if not settings.get(key):
            settings.pop(key, None)
    settings.pop("eval.video", None)
    if not settings.get("algo.categorical"):
        settings.pop("algo.value_min", None)
        settings.pop("algo.value_max", None)
    if settings.get("algo.round_steps"):
        settings[STREAMS] = settings.get("actors.count", 1) * settings.get("actors.envs", 1)
    return settings


def _smallest_images(runs: Sequence[ReportedRun]) -> dict[ReportedRun, FlatSettings]:
    """pixels.smallest_image counts only where it changed which parts are images. Equivalent values are merged."""
    found: dict[ReportedRun, FlatSettings] = {run: {} for run in runs}
    for peers in grouped(runs, lambda run: (run.env, run.value("pixels.render"), run.value("pixels.per_key"))).values():
        alike = grouped(peers, lambda run: run.image_keys).values()
        texts = [" or ".join(sorted({value_text(run, SMALLEST_IMAGE) for run in same})) for same in alike]
        if len(set(texts)) > 1:
            found |= {run: {SMALLEST_IMAGE: text} for same, text in zip(alike, texts, strict=True) for run in same}
    return found


def _code_settings(runs: Sequence[ReportedRun]) -> dict[ReportedRun, FlatSettings]:
    """Each run's module hashes. A run that recorded none gets those of its peers, if they all agree."""
    found: dict[ReportedRun, FlatSettings] = {}
    naming_modules = "env", "algorithm", "wrappers", "algo.network"
    for peers in grouped(runs, lambda run: tuple(map(run.value, naming_modules))).values():
        known = [run.history.code for run in peers if run.history.code is not None]
        agree = all(code == known[0] for code in known)
        assumed = {name: digest if agree else UNKNOWN_CODE for code in known for name, digest in code.items()}
        for run in peers:
            code = assumed if run.history.code is None else run.history.code
            found[run] = {CODE + name: digest for name, digest in code.items()}
    return found
