"""`volery report`: finding the runs, and writing the three files."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from statistics import median

from volery.common.errors import UserError, summarize_error
from volery.common.files import printable, refuse_special_files, write_atomically
from volery.common.user_code import import_module
from volery.runs.folder import RunFolder, run_folders
from volery.tools.outputs import output_path
from volery.tools.report.formats import CSV_HEADERS, to_csv, to_latex
from volery.tools.report.records import ReportedRun
from volery.tools.report.scores import ScoreTable
from volery.tools.report.settings import comparable, differing_keys, grouped, value_text
from volery.tools.report.variants import variants, without_duplicates

_COLOURS = "#1f77b4 #e8710a #2ca02c #d62728 #9467bd #8c564b #e377c2 #5f6368 #a0a11b #17becf"
_NUMBERS = {
    *("seconds", "env_steps", "updates", "episode_return"),
    *("eval_env_steps", "eval_updates", "eval_bad_episodes", "eval_cut_episodes"),
}
_MAX_COUNT = 1e18


def report(roots: Sequence[str], out: str) -> tuple[list[Path], list[str]]:
    """Returns the files that it wrote, and the marks and notes in them."""
    for name in "matplotlib", "jinja2":
        import_module(name, "a report")
    runs, unread = _read(roots)
    page = output_path(out, ".html", ".htm")
    counted = without_duplicates(comparable(runs))
    by_label = variants(list(counted))
    scores = ScoreTable(by_label, counted, unread)
    files = {
        page: _page(by_label, scores),
        page.with_suffix(".csv"): to_csv(scores),
        page.with_suffix(".tex"): to_latex(scores),
    }
    for path, text in files.items():
        if path.is_file() and not _is_report_file(path, text):
            raise UserError(f"the report would overwrite {path}, which is something else. Choose another --out.")
    for path, text in files.items():
        write_atomically(path, text.encode(errors="replace"))
    return list(files), scores.footnotes + scores.notes


def _is_report_file(path: Path, text: str) -> bool:
    """Whether an earlier report wrote the file. A paper's own report.tex may well lie where the table would go."""
    openings = CSV_HEADERS if path.suffix == ".csv" else text.splitlines()[:1]
    with path.open("rb") as file:
        line = file.readline(max(map(len, openings)) + len("\r\n"))
    return not line or line.decode(errors="replace").rstrip("\r\n") in openings


def _read(roots: Sequence[str]) -> tuple[list[ReportedRun], list[str]]:
    folders: dict[Path, str] = {}
    for root in roots:
        base = RunFolder.at(root).path
        if not (found := list(run_folders(base))):
            raise UserError(f"{root} {'holds no run folder' if base.exists() else 'does not exist'}.")
        folders |= {folder.path: printable(root / folder.path.relative_to(base)) for folder in found}
    runs, unread = [], []
    for path, name in folders.items():
        try:
            runs.append(_checked_run(path, name))
        except (UserError, OSError) as error:
            unread.append(printable(f"{name} is left out: {error}"))
        except Exception as error:  # noqa: BLE001 (a file may hold anything)
            unread.append(printable(f"{name} is left out: its files are damaged. {summarize_error(error)}"))
    if not runs:
        raise UserError("\n".join(unread))
    return runs, unread


def _checked_run(path: Path, name: str) -> ReportedRun:
    """Reads and checks one run, so that damage is found before the run is drawn together with the others."""
    refuse_special_files(path, path / "leases", path / "logs")
    run = ReportedRun.read(RunFolder(path), name)
    for row in run.rows:
        for key in row.keys() & _NUMBERS:
            if not _is_usable(key, row[key]):
                raise UserError(f"its metrics.jsonl is damaged: {key} is {row[key]!r:.40}.")
    return run


def _is_usable(key: str, value: object) -> bool:
    if key == "episode_return":  # which may be missing, or not finite
        return value is None or isinstance(value, float) or (isinstance(value, int) and abs(value) < _MAX_COUNT)
    return isinstance(value, int | float) and 0 <= value < _MAX_COUNT


def _page(by_label: dict[str, list[ReportedRun]], scores: ScoreTable) -> str:
    import jinja2

    from volery.tools.report.charts import curves

    colours = dict(zip(by_label, itertools.cycle(_COLOURS.split())))
    envs: dict[str, dict[str, list[ReportedRun]]] = {}
    for label, runs in by_label.items():
        for env, same in grouped(runs, lambda run: run.env).items():
            envs.setdefault(env, {})[label] = same
    sections = [
        {
            "env": env,
            "chart": curves([(colours[label], runs) for label, runs in groups.items()]),
            "groups": groups,
            "speeds": {label: _speeds(runs) for label, runs in groups.items()},
            "settings": _settings(groups),
        }
        for env, groups in sorted(envs.items())
    ]
    template = jinja2.Environment(autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined).from_string(
        Path(__file__).with_name("page.html").read_text(encoding="utf-8")
    )
    return template.render(scores=scores, sections=sections, colours=colours)


def _speeds(runs: Sequence[ReportedRun]) -> list[str]:
    """Steps, wall time, steps/s and updates/s, as medians over the seeds. Start-up time is included."""
    seconds = round(median(run.last("seconds") for run in runs))
    rates = (median(run.last(key) / max(run.last("seconds"), 1e-9) for run in runs) for key in ("env_steps", "updates"))
    steps = median(run.last("env_steps") for run in runs)
    return [
        f"{steps:,.0f}",
        f"{seconds // 3600}:{seconds // 60 % 60:02}:{seconds % 60:02}",
        *(f"{rate:,.0f}" if rate >= 10 else f"{rate:.2g}" for rate in rates),
    ]


def _settings(groups: dict[str, list[ReportedRun]]) -> dict[str, list[str]]:
    keys = [key for key in differing_keys([run for runs in groups.values() for run in runs]) if key != "seed"]
    return {key: [_distinct(runs, key) for runs in groups.values()] for key in keys}


def _distinct(runs: Sequence[ReportedRun], key: str) -> str:
    return ", ".join(value_text(same[0], key) for same in grouped(runs, lambda run: run.value(key)).values())
