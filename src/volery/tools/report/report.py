"""`volery report`: finding the runs, and writing the files."""

import itertools
import re
from collections.abc import Sequence
from pathlib import Path
from statistics import median

from volery.common.errors import UserError, summarize_error
from volery.common.files import printable
from volery.common.locations import Location, locate, relative_name, storage_at, write_atomically
from volery.common.storage import StorageUnavailable
from volery.common.user_code import import_module
from volery.runs.folder import RunFolder, run_folders
from volery.runs.outputs import output_path
from volery.runs.trials import TRIALS_FOLDER, SearchRecord
from volery.tools.report.formats import CSV_HEADERS, curves_csv, differences_csv, seeds_csv, to_csv, to_latex
from volery.tools.report.records import ReportedRun
from volery.tools.report.scores import BaselineScore, ScoreTable
from volery.tools.report.settings import comparable, differing_keys, grouped, value_text
from volery.tools.report.variants import variants, without_duplicates

_COLOURS = "#1f77b4 #e8710a #2ca02c #d62728 #9467bd #8c564b #e377c2 #5f6368 #a0a11b #17becf"
_NUMBERS = {
    *("seconds", "env_steps", "updates", "episode_return"),
    *("eval_env_steps", "eval_updates", "eval_bad_episodes", "eval_cut_episodes"),
}
_MAX_COUNT = 1e18


def report(
    roots: Sequence[str], out: str, episodes: int | None = None, baselines: Sequence[str] = (), trust_code: bool = False
) -> tuple[list[Location], list[str]]:
    """Returns the files that it wrote, and the marks and notes in them."""
    for name in "matplotlib", "jinja2", "scipy":
        import_module(name, "a report")
    runs, unread, searches = _read(roots)
    page, fixed = output_path(out, ".html", ".htm"), list[BaselineScore]()
    if episodes or baselines:
        from volery.tools.report import playing

        controllers = playing.find_baselines(baselines)
        runs = [playing.scored_again(run, episodes, trust_code) for run in runs] if episodes else runs
        fixed = list(playing.baseline_scores(controllers, comparable(runs), trust_code))
    counted = without_duplicates(comparable(runs))
    scores = ScoreTable(variants(list(counted)), counted, unread, fixed)
    html, figures = _page(scores, searches)
    texts = {page.name: html, f"{page.stem}.csv": to_csv(scores), f"{page.stem}.tex": to_latex(scores)}
    tables = {"seeds": seeds_csv, "curves": curves_csv, "differences": differences_csv}
    texts |= {f"{page.stem}-{name}.csv": table(scores) for name, table in tables.items()}
    files = {page.with_name(name): text.encode(errors="replace") for name, text in texts.items()}
    for env, pdf in figures.items():
        stem = f"{page.stem}-{re.sub(r'[^A-Za-z0-9_-]+', '-', env).strip('-')[:80]}"
        names = (page.with_name(f"{stem}{f'-{count}' * (count > 1)}.pdf") for count in itertools.count(1))
        files[next(name for name in names if name not in files)] = pdf
    for path, data in files.items():
        if storage_at(path).is_file() and not _is_report_file(path, data):
            raise UserError(f"the report would overwrite {path}, which is something else. Choose another --out.")
    for path, data in files.items():
        write_atomically(path, data)
    return list(files), scores.footnotes + scores.notes


def _is_report_file(path: Location, data: bytes) -> bool:
    """Whether an earlier report wrote the file. A paper's own report.tex may well lie where the table would go."""
    from volery.tools.report.charts import PDF_CREATOR

    if path.suffix == ".pdf":
        return f"/Creator ({PDF_CREATOR})".encode() in storage_at(path).read_bytes()
    openings = [data.splitlines()[0].decode(), *(CSV_HEADERS if path.suffix == ".csv" else ())]
    with storage_at(path).open("rb") as file:
        line = file.readline(max(map(len, openings)) + len("\r\n"))
    return not line or line.decode(errors="replace").rstrip("\r\n") in openings


def _read(roots: Sequence[str]) -> tuple[list[ReportedRun], list[str], dict[str, SearchRecord]]:
    """A search's trials get a table of their own, and count as runs only if there are no others."""
    folders: dict[Location, str] = {}
    trials, searches, unread = set[Location](), dict[str, SearchRecord](), list[str]()
    for root in roots:
        base = RunFolder.at(root).path
        if not (found := list(run_folders(base))):
            raise UserError(f"{root} {'holds no run folder' if storage_at(base).exists() else 'does not exist'}.")
        folders |= {folder.path: _name(root, relative_name(folder.path, base)) for folder in found}
        for parent in dict.fromkeys(each.path.parent for each in found if each.path.parent.name == TRIALS_FOLDER):
            try:
                if base in parent.parents and (record := SearchRecord.read(parent.parent)):
                    searches[_name(root, relative_name(parent.parent, base))] = record
                    trials |= {each.path for each in found if each.path.parent == parent}
            except UserError as error:
                unread.append(printable(str(error).partition("\n")[0]))
    runs = []
    for path, name in ({path: x for path, x in folders.items() if path not in trials} or folders).items():
        try:
            runs.append(_checked_run(path, name))
        except StorageUnavailable:
            raise
        except (UserError, OSError) as error:
            unread.append(printable(f"{name} is left out: {error}"))
        except Exception as error:  # noqa: BLE001 (a file may hold anything)
            unread.append(printable(f"{name} is left out: its files are damaged. {summarize_error(error)}"))
    if not runs:
        raise UserError("\n".join(unread))
    return runs, unread, searches


def _name(root: str, inside: str) -> str:
    """A folder's name in the report, which starts as the user typed it."""
    return printable(str((Path(root) if isinstance(location := locate(root), Path) else location) / inside))


def _checked_run(path: Location, name: str) -> ReportedRun:
    """Reads and checks one run, so that damage is found before the run is drawn together with the others."""
    (folder := RunFolder(path)).refuse_special_files("logs")
    run = ReportedRun.read(folder, name)
    for row in run.rows:
        for key in row.keys() & _NUMBERS:
            if not _is_usable(key, row[key]):
                raise UserError(f"its metrics.jsonl is damaged: {key} is {row[key]!r:.40}.")
    return run


def _is_usable(key: str, value: object) -> bool:
    if key == "episode_return":  # which may be missing, or not finite
        return value is None or isinstance(value, float) or (isinstance(value, int) and abs(value) < _MAX_COUNT)
    return isinstance(value, int | float) and 0 <= value < _MAX_COUNT


def _page(scores: ScoreTable, searches: dict[str, SearchRecord]) -> tuple[str, dict[str, bytes]]:
    """Returns the page, and each environment's figure as a PDF."""
    import jinja2

    from volery.tools.report.charts import Line, as_pdf, as_svg, curves

    colours = dict(zip(scores.variants, itertools.cycle(_COLOURS.split())))
    envs: dict[str, dict[str, list[ReportedRun]]] = {}
    for label, runs in scores.runs.items():
        for env, same in grouped(runs, lambda run: run.env).items():
            envs.setdefault(env, {})[label] = same
    sections, figures, differences = [], {}, scores.differences
    for env, groups in sorted(envs.items()):
        lines = [Line(label, colours[label], runs) for label, runs in groups.items()]
        lines += [Line(x.name, colours[x.name], level=x.value) for x in scores.baselines if x.env == env]
        sections.append(
            {
                "env": env,
                "chart": as_svg(figure := curves(lines)),
                "groups": groups,
                "differences": [each for each in differences if each.env == env],
                "speeds": {label: _speeds(runs) for label, runs in groups.items()},
                "settings": _settings(groups),
            }
        )
        figures[env] = as_pdf(figure, env, lines)
    template = jinja2.Environment(autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined).from_string(
        Path(__file__).with_name("page.html").read_text(encoding="utf-8")
    )
    return template.render(scores=scores, sections=sections, colours=colours, searches=searches), figures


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
