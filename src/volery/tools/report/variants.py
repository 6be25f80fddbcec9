"""Which runs are seeds of the same experiment, and which are copies or repeats that count once."""

from collections.abc import Collection, Hashable, Iterator, Sequence

from volery.tools.report.records import ReportedRun
from volery.tools.report.settings import (
    CODE,
    SMALLEST_IMAGE,
    STREAMS,
    defining_settings,
    differing_keys,
    grouped,
    target_change,
    task_differences,
    value_text,
)
from volery.tools.report.values import UNSET, SettingValue

VariantKey = dict[str, SettingValue | None]
"""A run's values for the keys that tell variants apart. None where a key does not apply to it."""


def variants(runs: Sequence[ReportedRun]) -> dict[str, list[ReportedRun]]:
    """Groups the runs by a label: the algorithm, and those of its settings that differ on some environment.

    A variant spans environments. Settings that only say how a run is carried out, such as its device, separate variants
    only if a seed would otherwise appear twice.
    """
    found: dict[str, list[ReportedRun]] = {}
    for same in grouped(runs, lambda run: run.algorithm).values():
        for text, seeds in _algorithm_variants(same):
            label, count = text, 1
            while label in found:  # different values can read alike, as 1 and "1" do
                count += 1
                label = f"{text} ({count})"
            found[label] = seeds
    return dict(sorted(found.items()))


def between_environments(runs: Sequence[ReportedRun]) -> list[str]:
    """The settings in which one variant differs between environments, as presets depend on the environment."""
    keys = {key for run in runs for key in defining_settings(run)} - {"env"}
    return [key for key in differing_keys(runs) if key in keys]


def _algorithm_variants(runs: Sequence[ReportedRun]) -> Iterator[tuple[str, list[ReportedRun]]]:
    by_env = grouped(runs, lambda run: run.env).values()
    variant_keys = _variant_keys(runs, by_env)
    groups = list(grouped(runs, lambda run: (*variant_keys[run].values(), target_change(run))).values())
    rows = [variant_keys[same[0]] for same in groups]
    presets = [{run.value("presets") for run in same} for same in groups]
    # A preset's name tells no variants apart, but it can stand in a label for the many settings that it holds.
    if (
        all(len(each) == 1 for each in presets)
        and any("presets" in differing_keys(same) for same in by_env)
        and rows[0]
    ):
        rows = [{"presets": each.pop(), **row} for each, row in zip(presets, rows, strict=True)]
    keys = _distinguishing_keys(rows, always={key for same in by_env for key in task_differences(same)})
    for same, row in zip(groups, rows, strict=True):
        settings = (f"{key}={value_text(same[0], key)}" for key in keys if row[key] is not None)
        yield " ".join(filter(None, [same[0].algorithm, *settings, target_change(same[0])])), same


def _variant_keys(runs: Sequence[ReportedRun], by_env: Collection[list[ReportedRun]]) -> dict[ReportedRun, VariantKey]:
    own = {run: defining_settings(run) for run in runs}

    def value(run: ReportedRun, key: str) -> SettingValue | None:
        applies = not (key in run.settings or key in (STREAMS, SMALLEST_IMAGE) or key.startswith(CODE))
        return own[run].get(key, UNSET if applies else None)

    keys = [
        key
        for same in by_env
        for key in dict.fromkeys(key for run in same for key in own[run])
        if len({value(run, key) for run in same}) > 1
    ]
    keys.sort(key=lambda key: key == "replay.capacity")  # its default follows other settings, which make a better label
    variant_keys = {run: {key: value(run, key) for key in keys} for run in runs}

    def repeated_seeds() -> list[list[ReportedRun]]:
        seeds = grouped(runs, lambda run: (run.env, run.seed, *variant_keys[run].values(), target_change(run)))
        return [same for same in seeds.values() if len(same) > 1]

    candidates = dict.fromkeys(key for same in repeated_seeds() for key in differing_keys(same) if key != "presets")
    for key in sorted(candidates, key=lambda key: key != "eval.episodes"):
        if any(key in differing_keys(same) for same in repeated_seeds()):
            for run in runs:
                variant_keys[run][key] = run.value(key)
    return variant_keys


def _distinguishing_keys(rows: Sequence[VariantKey], always: Collection[str]) -> list[str]:
    """Drops each key that separates no more rows than the keys before it, such as the many that one preset sets."""
    kept: list[str] = []
    for key in rows[0]:
        before, after = ({tuple(row[k] for k in each) for row in rows} for each in (kept, [*kept, key]))
        if key in always or len(after) > len(before):
            kept.append(key)
    return kept


def without_duplicates(runs: Sequence[ReportedRun]) -> dict[ReportedRun, list[str]]:
    """Returns the runs that count, each with a note for every duplicate of it that was left out."""
    left_out: dict[ReportedRun, list[tuple[ReportedRun, str]]] = {run: [] for run in runs}
    for identity, relation in (
        (_copy_key, "shares its first start with"),
        (_repeat_key, "has the settings and seed of"),
    ):
        for same in grouped(list(left_out), identity).values():
            kept = max(same, key=_progress)
            for run in same:
                if run is not kept:
                    left_out[kept] += [(run, f"{relation} {kept.name}"), *left_out.pop(run)]
    return {
        kept: [f"{run.name} is left out as a duplicate: it {why}." for run, why in others]
        for kept, others in left_out.items()
    }


def _copy_key(run: ReportedRun) -> Hashable:
    """Equal for copies of one run, even if resumed with other actors, but not if extended or scored differently."""
    if run.history.origin is None:
        return run
    settings = frozenset(item for item in defining_settings(run).items() if item[0] not in ("actors.count", STREAMS))
    return run.history.origin, run.seed, settings, run.value("eval.episodes"), target_change(run)


def _repeat_key(run: ReportedRun) -> Hashable:
    return frozenset(item for item in run.values.items() if item[0] != "presets"), target_change(run)


def _progress(run: ReportedRun) -> tuple[float, ...]:
    """Ranks duplicates. Of two that got equally far, a score on the common episodes wins, and then fewer resumes."""
    is_scored = run.final_score is not None
    return (
        run.last("env_steps") or run.last("updates"),
        run.state == "finished",
        0 if run.state == "finished" else run.last("updates"),
        "eval_episodes" in run.final_evaluation,
        is_scored,
        -run.history.starts,
    )
