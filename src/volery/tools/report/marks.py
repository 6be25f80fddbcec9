"""Marks: the caveats that a reader must know before comparing one score in the table with another."""

import itertools
from collections.abc import Iterator, Sequence

from volery.tools.report.records import ReportedRun
from volery.tools.report.settings import CODE, grouped, value_text

EVERY_SEED = "every seed"
_MAX_NAMED = 5


def first_few(items: Sequence[str]) -> str:
    """Lists only the first items, or the notes would grow with the square of the number of runs."""
    named, others = ", ".join(items[:_MAX_NAMED]), len(items) - _MAX_NAMED
    return f"{named} and {others:,} more" if others > 0 else named


def missing(runs: Sequence[ReportedRun], seeds: Sequence[int]) -> str:
    """Says which of the report's `seeds` have no score among a cell's runs, and why."""
    if not runs:
        return EVERY_SEED
    present = {run.seed for run in runs}
    absent = list(itertools.islice((seed for seed in seeds if seed not in present), _MAX_NAMED))
    why = dict.fromkeys(absent, "no run") | {run.seed: _why_unscored(run) for run in runs if run.final_score is None}
    text = ", ".join(f"seed {seed} ({reason})" for seed, reason in sorted(why.items()))
    unnamed = len(seeds) - len(present) - len(absent)
    return f"{text} and {unnamed:,} more (no run)" if unnamed else text


def marks(runs: Sequence[ReportedRun], task_keys: Sequence[str]) -> list[str]:
    """The caveats about a cell's runs. `task_keys` are the task's settings that differ within its row."""
    found = []
    if settings := [f"{key}={_values(runs, key)}" for key in task_keys if runs and _applies(runs, key)]:
        found.append(f"the task or budget differs within the row, and here is {', '.join(settings)}")
    seeds: dict[str, list[int]] = {}
    for run in runs:
        for mark in _run_marks(run):
            seeds.setdefault(mark, []).append(run.seed)
    return found + [f"{_seeds(each)}: {mark}" for mark, each in seeds.items()]


def _why_unscored(run: ReportedRun) -> str:
    if run.state != "finished":
        return run.state
    if episodes := int(run.final_evaluation.get("eval_bad_episodes") or 0):
        return f"a NaN or other invalid value cut {_count(episodes, 'episode')} of its final evaluation short"
    return "its final evaluation's return is not a finite number" if run.final_evaluation else "no final evaluation"


def _run_marks(run: ReportedRun) -> Iterator[str]:
    if run.final_score is not None:
        if episodes := int(run.final_evaluation.get("eval_cut_episodes") or 0):
            yield f"{_count(episodes, 'evaluation episode')} had not ended when cut off at the default step limit"
        if "eval_episodes" not in run.final_evaluation:
            yield (
                "scored by an earlier release on episodes that depend on the seed, not the common ones "
                "(to score again: volery resume DIR --eval.episodes N, with another N)"
            )
            if run.has_unmatched_warning:
                yield "the log says that an invalid value cut episodes short in an evaluation, maybe the final one"
    if run.bad_steps:
        yield f"{_count(run.bad_steps, 'bad step')} in training (a NaN, an infinity or a wrong shape)"
    if run.history.changed_code:
        yield f"the code of {', '.join(run.history.changed_code)} changed during the run"
    if run.history.code is None and any(key.startswith(CODE) for key in run.settings):
        yield "no hash of the code was recorded, so it may differ from the other runs'"


def _applies(runs: Sequence[ReportedRun], key: str) -> bool:
    return not key.startswith(CODE) or any(key in run.settings for run in runs)


def _values(runs: Sequence[ReportedRun], key: str) -> str:
    alike = list(grouped(runs, lambda run: run.value(key)).values())
    if len(alike) == 1:
        return value_text(runs[0], key)
    return " or ".join(f"{value_text(same[0], key)} ({_seeds([run.seed for run in same])})" for same in alike)


def _seeds(seeds: Sequence[int]) -> str:
    return f"seed{'s' * (len(seeds) > 1)} {', '.join(map(str, sorted(seeds)))}"


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
