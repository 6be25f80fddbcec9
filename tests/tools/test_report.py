import csv
import json
import os
import tracemalloc
from html.parser import HTMLParser

import numpy as np
import pytest
import tomli_w
from inline import train_counting

from volery.cli.main import main
from volery.runs.folder import RunFolder
from volery.runs.status import Status
from volery.tools.report.charts import Line, curves
from volery.tools.report.records import ReportedRun
from volery.tools.report.statistics import interquartile_mean, interval


def made_up(folder, score, env="Arm-v0", seed=0, state="finished", rows=None, starts=(0,), **sections):
    """Its best evaluation is not its last."""
    folder.mkdir(parents=True)
    (folder / "manifest.json").touch()
    config = {"algorithm": "sac", "env": env, "seed": seed, "eval": {"every": 10}} | sections
    (folder / "config.toml").write_text(tomli_w.dumps(config))
    rows = rows or [(10, 100, score + 1000), (20, 200, score)]
    lines = [
        json.dumps({"time": t, "env_steps": steps, "updates": steps / 2, "eval_return": r, "eval_episodes": 1})
        for t, steps, r in rows
    ]
    (folder / "metrics.jsonl").write_text("\n".join([*lines, '{"time": 99, "env_st']))
    (folder / "starts.jsonl").write_text("\n".join(json.dumps({"time": time}) for time in starts))
    Status(run_dir=folder, algorithm="sac", env=env, state=state, steps=200, replay_capacity=1).write(RunFolder(folder))
    return RunFolder(folder)


def report(folder):
    assert main(["report", str(folder / "runs"), "--out", str(folder / "out.html")]) == 0
    with (folder / "out.csv").open(newline="") as file:
        return {(row["env"], row["variant"]): row for row in csv.DictReader(file)}


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = [], [], []
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name.endswith(("href", "src"))]

    def handle_data(self, data):
        self.text.append(data)


def test_the_interquartile_mean_and_its_interval():
    assert interquartile_mean(np.array([1000, 2, 3, -50, 4, 5, 1, 6])) == 3.5
    assert interquartile_mean(np.array([1, 2, 9])) == 4
    assert interval([np.zeros(3), np.ones(3)]).tolist() == [0.5, 0.5], "strata are never mixed"
    covered = [np.prod(interval([runs])) < 0 for runs in np.random.default_rng(0).normal(size=(200, 20))]
    assert 0.88 < np.mean(covered) < 0.99


def test_the_interval_of_many_curves_takes_little_memory():
    values = np.random.default_rng(0).normal(size=(150, 100))
    tracemalloc.start()
    try:
        band = interval([values])
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < 60e6, "all resamples at once are 240 MB"
    assert band[:, 0] == pytest.approx(interval([values[:, 0]])), "which is drawn in larger blocks"


def test_notes_grow_in_proportion_to_the_runs(tmp_path, capsys):
    printed = []
    for count in 10, 40:
        for seed in range(count):
            made_up(tmp_path / f"{count}/runs/{seed}", 1, seed=seed, algo={"width": seed})
        table = report(tmp_path / str(count))
        printed.append(len(capsys.readouterr().err))
    assert printed[1] < 4.2 * printed[0]
    assert table["Arm-v0", "sac algo.width=0"]["missing"].endswith("seed 5 (no run) and 34 more (no run)")


def test_the_table_has_final_scores_and_names_missing_seeds(tmp_path):
    for seed, score in enumerate([1, 2, 6]):
        made_up(tmp_path / f"runs/a{seed}", score, seed=seed, algo={"width": 64}, actors={"count": 1 + seed})
    made_up(tmp_path / "runs/deeper/b0", 5, algo={"width": 32})
    made_up(tmp_path / "runs/deeper/b1", 500, seed=1, state="stopped", algo={"width": 32})
    table = report(tmp_path)
    wide, narrow = table.pop(("Arm-v0", "sac algo.width=64")), table.pop(("Arm-v0", "sac algo.width=32"))
    assert (table, wide["runs"], float(wide["score"]), wide["missing"]) == ({}, "3", 3, "")
    assert float(wide["deviation"]) == pytest.approx(7**0.5)
    assert (float(narrow["score"]), narrow["deviation"], narrow["missing"]) == (
        5,
        "",
        "seed 1 (stopped), seed 2 (no run)",
    )
    assert r"{Arm-v0} & {5.00*} & {3.00 $\pm$ 2.65} \\" in (tmp_path / "out.tex").read_text()
    page = Page(tmp_path / "out.html")
    assert {"actors.count", "1, 2, 3", "0:00:20", "10", "5"} <= set(page.text), "the settings, the time and the rates"
    assert page.tags.count("svg") == 1
    assert all(link.startswith("#") for link in page.links)


def test_the_same_seed_with_more_actors_is_another_variant(tmp_path):
    for count in 1, 4:
        made_up(tmp_path / f"runs/{count}", count, actors={"count": count})
    assert [variant for _, variant in report(tmp_path)] == ["sac actors.count=1", "sac actors.count=4"]


def test_atari_is_normalised_by_human_scores(tmp_path):
    games = {"Boxing": (0.1, 12.0, [0, 1]), "Freeway": (0, 29.6, [0.2, 0.4]), "Pong": (-20.7, 35.3, [3, 5])}
    for game, (random, span, shares) in games.items():
        for seed, share in enumerate(shares):
            made_up(tmp_path / f"runs/{game}{seed}", random + share * span, f"ALE/{game}-v5", seed)
    table = report(tmp_path)
    found = [table[f"Human-normalised {name} (3 games)", "sac"] for name in ("mean", "median", "interquartile mean")]
    assert [float(row["score"]) for row in found] == pytest.approx([1.6, 0.5, 1.15])
    assert float(found[2]["low"]) < 1.15 < float(found[2]["high"])


def test_a_mark_on_a_game_reaches_the_normalised_scores(tmp_path):
    made_up(tmp_path / "runs/a", 1, "ALE/Pong-v5", atari={"sticky_actions": 0.25})
    made_up(tmp_path / "runs/b", 1, "ALE/Pong-v5", atari={"sticky_actions": 0.0}, algorithm="dqn")
    assert report(tmp_path)["Human-normalised mean (1 game)", "dqn"]["marks"] == "see the marks of ALE/Pong-v5"
    assert "{Human-normalised mean (1 game)} & {0.615*} & {0.615*}" in (tmp_path / "out.tex").read_text()


def test_a_pause_is_not_wall_time_and_lost_steps_are_not_drawn_twice(tmp_path):
    rows = [(110, 100, 1), (120, 300, 2), (5005, 200, 3), (5015, 400, 4)]
    run = ReportedRun.read(made_up(tmp_path / "run", 0, rows=rows, starts=(100, 5000)), "run")
    assert np.array(run.curve("seconds", "eval_return")).tolist() == [[10, 25, 35], [1, 3, 4]]


def test_users_text_stays_text(tmp_path):
    env = '=1+1<script>alert("$_$")</script> \\input{x} 100% & é\n'
    for value in "<b>", "{{ 7*7 }}":
        made_up(tmp_path / "runs" / f"<img src=x>{len(value)}", 1, env, env_kwargs=value)
    assert list(report(tmp_path)) == [(f"'{env}", f"sac env_kwargs={value}") for value in ("<b>", "{{ 7*7 }}")]
    page = Page(tmp_path / "out.html")
    assert not {"script", "img", "b"} & set(page.tags)
    assert {env, "{{ 7*7 }}"} <= set(page.text)
    assert (
        r'alert("\$\_\$")\textless{}/script\textgreater{} \textbackslash{}input\{x\} 100\% \& é }'
        in (tmp_path / "out.tex").read_text()
    )


@pytest.mark.slow
def test_a_real_run_is_reported_again_but_over_nobody_s_paper(tmp_path, capsys):
    status = train_counting(tmp_path / "runs", 60, eval={"every": 20, "episodes": 2})
    for _ in range(2):
        assert float(report(tmp_path)["toy_envs:Counting-v0", "ddpg"]["score"]) == status.eval_return
    run = ReportedRun.read(RunFolder(tmp_path / "runs"), "")
    assert run.curve("env_steps", "eval_return")[0].tolist() == [
        row["eval_env_steps"] for row in run.rows if "eval_return" in row
    ]
    (tmp_path / "paper.tex").write_text(r"\begin{tabular}{lr}")
    assert main(["report", str(tmp_path / "runs"), "--out", str(tmp_path / "paper.html")]) == 2
    assert "paper.tex, which is something else" in capsys.readouterr().err
    assert not (tmp_path / "paper.html").exists()


def test_runs_that_take_no_steps_are_drawn_against_their_updates():
    def label(env_steps):
        rows = [{"env_steps": env_steps * n, "updates": n, "seconds": n, "eval_return": n} for n in (1, 2)]
        return curves([Line("bc", "red", [ReportedRun("bc", {}, "finished", rows)])]).axes[0].get_xlabel()

    assert (label(0), label(5)) == ("updates", "env steps")


def test_a_report_leaves_out_what_it_cannot_read(tmp_path, capsys):
    latin_1 = os.fsdecode(b"caf\xe9")
    made_up(tmp_path / "runs" / latin_1, 1)
    made_up(tmp_path / "runs" / f"{latin_1}-stopped", 1, seed=1, state="stopped")
    rows = {"text": {"env_steps": "many"}, "list": {"updates": []}, "return": {"episode_return": {}}}
    for seed, (name, row) in enumerate(rows.items(), 2):
        folder = made_up(tmp_path / "runs" / name, 50, seed=seed).path
        (folder / "metrics.jsonl").write_text(json.dumps({"time": 1} | row))
    (made_up(tmp_path / "runs" / "nested", 50, seed=8).path / "status.json").write_text("[" * 100_000)
    (pipe := made_up(tmp_path / "runs" / "pipe", 50, seed=9).path / "metrics.jsonl").unlink()
    os.mkfifo(pipe)

    assert len(report(tmp_path)) == 1
    printed = "".join(capsys.readouterr())
    assert [name for name in (*rows, "nested", "pipe") if f"{name} is left out" not in printed] == []
    assert printed.count("is left out") == 5
