"""Counting a run once, however often it was copied or repeated."""

from collections.abc import Hashable, Sequence

from volery.tools.report.records import Run
from volery.tools.report.settings import STREAMS, defining, extension, grouped


def without_duplicates(runs: Sequence[Run]) -> dict[Run, list[str]]:
    """The runs that count, each with a note for every one that it stands for."""
    left_out: dict[Run, list[tuple[Run, str]]] = {run: [] for run in runs}
    for identity, relation in (
        (_of_a_copy, "shares its first start with"),
        (_of_a_repeat, "has the settings and seed of"),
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


def _of_a_copy(run: Run) -> Hashable:
    """A copy stays one if it is resumed with other actors, but not if it is extended or scored in another way."""
    if run.history.origin is None:
        return run
    settings = frozenset(item for item in defining(run).items() if item[0] not in ("actors.count", STREAMS))
    return run.history.origin, run.seed, settings, run.value("eval.episodes"), extension(run)


def _of_a_repeat(run: Run) -> Hashable:
    return frozenset(item for item in run.values.items() if item[0] != "presets"), extension(run)


def _progress(run: Run) -> tuple[float, ...]:
    """Of two that got equally far, a score on the common episodes wins, and then the one that was resumed less."""
    is_scored = run.final_score is not None
    return (
        run.last("env_steps") or run.last("updates"),
        run.state == "finished",
        0 if run.state == "finished" else run.last("updates"),
        "eval_episodes" in run.closing,
        is_scored,
        -run.history.starts,
    )
