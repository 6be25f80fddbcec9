"""What the report pools, splits and marks, on edited copies of one real run."""

import csv
import html
import itertools
import json
import re
import shutil
import tomllib
from datetime import UTC, datetime

import pytest
import tomli_w
from inline import train_counting
from matplotlib.figure import Figure

import volery
from volery.cli.main import main
from volery.config.keys import flatten, nest
from volery.runs.folder import RunFolder
from volery.tools.report.records import ReportedRun

ENV, STEPS, BEGAN = "toy_envs:Counting-v0", 60, 1_700_000_000
LINEAR, ROUNDS = {"algo.learning_rate_schedule": "linear"}, {"algo.round_steps": 16}
WARNING = "WARNING a bad number cut 2 evaluation episodes short, so the score is not to be trusted"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained") / "run"
    train_counting(folder, STEPS, algo={"learning_rate_schedule": "linear"}, eval={"every": 100, "episodes": 2})
    return folder


@pytest.fixture(autouse=True)
def unrendered_charts(monkeypatch):
    """They are still plotted. Rendering is most of a report's time, and test_report.py covers it."""
    empty = {"svg": "<svg></svg>", "pdf": b"/Creator (Volery report)"}
    monkeypatch.setattr(Figure, "savefig", lambda _, file, **options: file.write(empty[options["format"]]))


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def edit_json(path, change):
    plain = json.loads(path.read_text())
    change(plain)
    path.write_text(json.dumps(plain))


class Runs:
    def __init__(self, trained, folder):
        self.trained, self.folder, self.numbers = trained, folder, itertools.count()

    def add(self, settings=None, *, seed=None, score=1.0, closing=None, starts=({},), state="finished", copy_of=None):
        """With a seed and a first start of its own, unless told otherwise. None removes a setting or a field."""
        number = next(self.numbers)
        run = self.folder / "runs" / str(number)
        shutil.copytree(self.trained, run, ignore=shutil.ignore_patterns("checkpoints", "replay", "policy", "*.log"))
        config = flatten(tomllib.loads((run / "config.toml").read_text()), "")
        config |= {"format": 2, "seed": number if seed is None else seed, "pixels.smallest_image": 32}
        config |= {"algo.learning_rate_schedule": "constant"} | (settings or {})
        (run / "config.toml").write_text(tomli_w.dumps(nest({k: v for k, v in config.items() if v is not None})))
        usual = {"format": 2, "steps": config["steps"], "updates": 0, "code": {}, "changed_code": []}
        usual["command"] = [copy_of.name if copy_of else run.name]
        lines = (usual | {"time": BEGAN + 15 * index} | start for index, start in enumerate(starts))
        write_lines(run / "starts.jsonl", ({k: v for k, v in line.items() if v is not None} for line in lines))
        episodes = {"eval_episodes": config["eval.episodes"], "eval_bad_episodes": 0, "eval_cut_episodes": 0}
        rows = [
            {"time": BEGAN + 10, "env_steps": 30, "eval_env_steps": 30, "eval_return": 1000} | episodes,
            {"time": BEGAN + 12, "env_steps": 60, "eval_env_steps": 60, "eval_return": score} | episodes,
        ]
        if state != "finished":
            rows.pop()
        rows[-1] |= closing or {}
        write_lines(run / "metrics.jsonl", ({k: v for k, v in row.items() if v is not None} for row in rows))
        edit_json(run / "status.json", lambda status: status.update(state=state))
        return run

    def report(self, *roots):
        """By variant. Whatever the page notes must be in the other two files."""
        out = self.folder / "out.html"
        assert main(["report", *map(str, roots or [self.folder / "runs"]), "--out", str(out)]) == 0
        with out.with_suffix(".csv").open(newline="", encoding="utf-8") as file:
            self.cells = list(csv.DictReader(file))
        self.latex = out.with_suffix(".tex").read_text(encoding="utf-8")
        in_csv = " ".join(text for cell in self.cells for text in cell.values())
        in_latex = re.sub(r"\\textbackslash|[\\{}]", "", self.latex)
        for note in re.findall('<div class="(?:missing|note)">(.*)</div>', out.read_text(encoding="utf-8")):
            note = html.unescape(note)
            assert re.sub(r"[\\{}]", "", note) in in_latex
            assert re.sub(r"^\* .* on \S+( lacks|:) |\.$", "", note) in in_csv
        assert self.latex.count("*}") == sum(bool(cell["missing"] or cell["marks"]) for cell in self.cells)
        return {cell["variant"]: cell for cell in self.cells}

    def counts(self):
        return {variant: int(cell["runs"]) for variant, cell in self.report().items()}


@pytest.fixture
def runs(trained, tmp_path):
    return Runs(trained, tmp_path)


def write_log(run, lines, zone_seconds=0):
    times = (datetime.fromtimestamp(BEGAN + seconds + zone_seconds, UTC) for seconds, _ in lines)
    stamps = (time.strftime("%Y-%m-%d %H:%M:%S,%f")[:-3] for time in times)
    text = "".join(f"{stamp} {line}\n" for stamp, (_, line) in zip(stamps, lines, strict=True))
    (run / "logs/supervisor.log").write_text(text)


def logged_start(seconds, steps, updates):
    return [
        (seconds, f"INFO ddpg on {ENV} for {steps:,} steps, seed 0"),
        (seconds + 1, f"INFO learner: on cpu in fp32, from update {updates}"),
    ]


OLD_START = {"format": 1} | dict.fromkeys(["steps", "updates", "code", "changed_code"])
OLD_ROW = dict.fromkeys(["eval_episodes", "eval_bad_episodes", "eval_cut_episodes"])


def test_copies_and_repeats_count_once_and_the_furthest_is_kept(runs):
    stopped = runs.add(seed=0, state="stopped")
    resumed = runs.add({"actors.count": 7}, seed=0, score=2, copy_of=stopped, starts=[{}, {"updates": 5}])
    runs.add(seed=1, score=4)
    repeat = runs.add({"presets": ["mine"]}, seed=1, score=100)
    (cell,) = runs.report().values()
    assert (cell["variant"], cell["runs"], cell["score"], cell["missing"]) == ("ddpg", "2", "3.0", "")
    assert f"{stopped} is left out as a duplicate: it shares its first start with {resumed}." in cell["notes"]
    assert f"{repeat} is left out as a duplicate" in cell["notes"]


@pytest.mark.parametrize("kind", [ROUNDS, {"algo.exploration": "ladder"}])
def test_a_copy_with_other_actors_is_no_variant_even_where_actors_count(runs, kind):
    runs.add(kind | {"actors.count": 7}, seed=0, starts=[{}, {}], copy_of=runs.folder / "1")
    runs.add(kind, seed=0)
    runs.add(kind)
    assert runs.counts() == {"ddpg": 2}


def test_a_copy_that_was_extended_or_scored_again_is_its_own_variant(runs):
    first = runs.add(seed=0)
    runs.add({"actors.count": 5})
    runs.add({"steps": 90}, seed=0, copy_of=first, starts=[{"steps": STEPS}, {"updates": 5}])
    runs.add({"eval.episodes": 9, "actors.count": 7}, seed=0, copy_of=first, starts=[{}, {"updates": 5}])
    assert runs.counts() == {
        "ddpg steps=60 eval.episodes=2": 2,
        "ddpg steps=60 eval.episodes=9": 1,
        "ddpg steps=90 eval.episodes=2": 1,
    }


def test_a_folder_reached_by_several_paths_is_one_run(runs):
    run = runs.add()
    for link in runs.folder / "link", run.with_name("latest"):
        link.symlink_to(run)
    cell = runs.report(run, run.parent, run / ".." / run.name, runs.folder / "link")["ddpg"]
    assert (cell["runs"], cell["notes"]) == ("1", "")


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ({"env_kwargs": '{"a": 1, "b": {"c": [2], "d": 3}}'}, {"env_kwargs": '{"b": {"d": 3, "c": [2.0]}, "a": 1.0}'}),
        ({"wrappers": '[{"name": "m:A", "n": 1}]'}, {"wrappers": '[{"n": 1.0, "name": "m:A"}]'}),
        ({"algo.per_key": {"a": {"x": 1}, "b": {}}}, {"algo.per_key": {"b": {}, "a": {"x": 1.0}}}),
        ({"presets": []}, {"presets": ["mine"]}),
        ({"actors.count": 1}, {"actors.count": 4}),
        (ROUNDS | {"actors.count": 1, "actors.envs": 8}, ROUNDS | {"actors.count": 2, "actors.envs": 4}),
        (
            {"format": 1, "pixels.smallest_image": None, "algo.normalize_rewards": None},
            {"algo.normalize_rewards": False},
        ),
        ({"algo.categorical": False, "algo.value_min": -10.0}, {"algo.categorical": False}),
    ],
)
def test_settings_that_make_no_difference_are_pooled_and_unmarked(runs, one, other):
    runs.add(one)
    runs.add(other)
    assert [(label, cell["runs"], cell["marks"]) for label, cell in runs.report().items()] == [("ddpg", "2", "")]


@pytest.mark.parametrize(
    ("both", "one", "other", "labels"),
    [
        ({}, {"replay.capacity": 100}, {"replay.capacity": 200}, ["replay.capacity=100", "replay.capacity=200"]),
        (ROUNDS | {"actors.envs": 4}, {"actors.count": 1}, {"actors.count": 2}, ["streams=4", "streams=8"]),
        (
            {"algo.exploration": "ladder"},
            {"actors.count": 1},
            {"actors.count": 2},
            ["actors.count=1", "actors.count=2"],
        ),
        ({"algo.categorical": True}, {"algo.value_max": 10.0}, {}, ["algo.value_max=10.0", "algo.value_max=unset"]),
        (
            {},
            {"env_kwargs": '{"a": 1}'},
            {"env_kwargs": '{"a": true}'},
            ['env_kwargs={"a": 1}', 'env_kwargs={"a": true}'],
        ),
        ({}, {"env_kwargs": json.dumps({"a": "Größe"})}, {}, ['env_kwargs={"a": "Größe"}', "env_kwargs={}"]),
        ({}, {"wrappers": "[1, 2]"}, {"wrappers": "[2, 1]"}, ["wrappers=[1, 2]", "wrappers=[2, 1]"]),
        ({}, {"algo.own": 1}, {"algo.own": "1"}, ["algo.own=1", "algo.own=1 (2)"]),
        (
            {},
            {"format": 1, "algo.normalize_rewards": None},
            {"algo.normalize_rewards": True},
            ["algo.normalize_rewards=false", "algo.normalize_rewards=true"],
        ),
        (
            {},
            {"presets": ["a"], "algo.width": 1, "eval.epsilon": 0.5},
            {"presets": ["b"]},
            ['presets=["a"] eval.epsilon=0.5', 'presets=["b"] eval.epsilon=0.0'],
        ),
    ],
)
def test_settings_that_make_a_difference_split(runs, both, one, other, labels):
    runs.add(both | one)
    runs.add(both | other)
    assert runs.counts() == {f"ddpg {label}": 1 for label in labels}


def test_the_smallest_image_splits_only_where_it_decided_what_is_an_image(runs):
    for settings in {"format": 1, "pixels.smallest_image": None}, {"pixels.smallest_image": 16}:
        manifest = runs.add(settings) / "manifest.json"
        edit_json(
            manifest, lambda plain: plain["spec"]["observation"].update(grid={"picture": {"raw_shape": [16, 16]}})
        )
    runs.add()
    assert runs.counts() == {"ddpg pixels.smallest_image=16 or 8": 2, "ddpg pixels.smallest_image=32": 1}


@pytest.mark.parametrize(
    ("settings", "starts", "suffix"),
    [
        (LINEAR, [{"steps": 40}, {"updates": 5}], " extended from 40"),
        ({"algo.prioritized": True}, [{"steps": 40}, {"updates": 5}], " extended from 40"),
        (LINEAR, [{"steps": 30}, {"steps": 40, "updates": 2}, {"updates": 5}], " extended from 30 and 40"),
        (LINEAR, [{"steps": 2048}, {"updates": 5}], " shortened from 2,048 at step 60"),
        (LINEAR, [{"steps": 40}, {"updates": 0}], ""),
        (LINEAR, [{}, {"updates": 5}], ""),
        (LINEAR, [{}, {"steps": 90, "updates": 5}, {"updates": 5}], ""),
        ({}, [{"steps": 40}, {"updates": 5}], ""),
    ],
)
def test_a_target_that_changed_under_a_schedule_makes_another_variant(runs, settings, starts, suffix):
    runs.add(settings)
    runs.add(settings, starts=starts)
    assert runs.counts() == ({"ddpg": 1, f"ddpg{suffix}": 1} if suffix else {"ddpg": 2})


def test_the_log_tells_the_targets_that_the_starts_lack(runs):
    for later in OLD_START, {"updates": 5}:
        write_log(runs.add(LINEAR, starts=[OLD_START, later]), logged_start(0, 40, 0) + logged_start(15, STEPS, 5))
    runs.add(LINEAR, starts=[OLD_START, OLD_START])
    assert runs.counts() == {"ddpg": 1, "ddpg extended from 40": 2}


def test_a_real_copy_counts_once_until_it_is_extended(runs):
    for name in "a", "b", "longer":
        shutil.copytree(runs.trained, runs.folder / "runs" / name)
    volery.resume(runs.folder / "runs/longer", steps=70)
    assert runs.counts() == {"ddpg steps=60": 1, "ddpg steps=70 extended from 60": 1}


def test_other_code_is_another_variant_and_a_change_midway_is_marked(runs):
    runs.add(starts=[{"code": {"toy_envs": "aa"}}])
    runs.add(starts=[{"code": {"toy_envs": "aa"}}, {"code": {"toy_envs": "bb"}, "changed_code": ["toy_envs"]}])
    runs.add(starts=[OLD_START])
    table = runs.report()
    assert list(table) == [f"ddpg code.toy_envs={digest}" for digest in ("aa", "bb", "unknown")]
    assert table["ddpg code.toy_envs=aa"]["marks"].endswith("and here is code.toy_envs=aa")
    assert "seed 1: the code of toy_envs changed during the run" in table["ddpg code.toy_envs=bb"]["marks"]


def test_unrecorded_code_goes_with_the_only_known_one_and_is_marked(runs):
    runs.add(starts=[{"code": {"toy_envs": "aa"}}])
    runs.add(starts=[OLD_START])
    cell = runs.report()["ddpg"]
    assert (cell["runs"], cell["marks"].partition(",")[0]) == ("2", "seed 1: no hash of the code was recorded")


def test_only_the_code_of_the_task_marks_a_row(runs):
    for digest in "aa", "bb":
        runs.add({"algorithm": "mine:Agent"}, starts=[{"code": {"mine": digest, "toy_envs": "cc"}}])
    runs.add(starts=[{"code": {"toy_envs": "cc"}}])
    assert [cell["marks"] for cell in runs.report().values()] == ["", "", ""]
    runs.add({"algorithm": "sac"}, starts=[{"code": {"toy_envs": "dd"}}])
    assert [cell["marks"].rpartition("=")[2] for cell in runs.report().values()] == ["cc", "cc", "cc", "dd"]


def test_another_task_or_budget_is_marked_between_algorithms(runs):
    other = {"steps": 90, "env_kwargs": '{"g": 1}', "wrappers": '[{"name": "m:W"}]', "pixels.size": 64}
    other |= {"atari.max_noops": 0, "action_mask": "none", "eval.epsilon": 0.5, "eval.max_episode_steps": 20}
    other |= {"eval.episodes": 9, "init_from": "before", "demos": "shown.npz"}
    runs.add(seed=0)
    runs.add(other | {"algorithm": "sac", "algo.width": 3}, seed=0)
    table = runs.report()
    assert all(f"{key}={value}" in table["sac"]["marks"] for key, value in other.items())
    assert all(f"{key}=" in table["ddpg"]["marks"] for key in other)
    assert "steps=60" in table["ddpg"]["marks"]
    assert "algo.width" not in table["sac"]["marks"]


def test_other_numbers_of_episodes_are_marked_within_a_cell(runs):
    runs.add()
    runs.add({"eval.episodes": 9})
    assert runs.report()["ddpg"]["marks"].endswith("eval.episodes=2 (seed 0) or 9 (seed 1)")


@pytest.mark.parametrize(
    ("closing", "why"),
    [
        ({"eval_return": None, "eval_bad_episodes": 1}, "a NaN or other invalid value cut 1 episode of its final"),
        ({"eval_return": float("nan")}, "its final evaluation's return is not a finite number"),
    ],
)
def test_a_wrecked_closing_evaluation_is_no_score_until_a_newer_one(runs, closing, why):
    run = runs.add(closing=closing)
    cell = runs.report()["ddpg"]
    assert (cell["runs"], cell["score"]) == ("0", "")
    assert cell["missing"].startswith(f"seed 0 ({why}")
    with (run / "metrics.jsonl").open("a") as file:
        print(json.dumps({"time": BEGAN + 99, "env_steps": 60, "eval_return": 5, "eval_episodes": 2}), file=file)
    assert runs.report()["ddpg"]["score"] == "5.0"


@pytest.mark.parametrize(
    ("closing", "mark"),
    [
        ({"eval_cut_episodes": 2}, "seed 0: 2 evaluation episodes had not ended"),
        ({"bad_steps": 3}, "seed 0: 3 bad steps in training"),
        (OLD_ROW, "seed 0: scored by an earlier release"),
    ],
)
def test_a_doubtful_score_stands_with_a_mark(runs, closing, mark):
    runs.add(closing=closing)
    cell = runs.report()["ddpg"]
    assert cell["score"] == "1.0"
    assert cell["marks"].startswith(mark)


@pytest.mark.parametrize("zone_seconds", [0, -8 * 3600, 5.75 * 3600])
@pytest.mark.parametrize(("warned_at", "score", "curve"), [(11.99, None, [1000]), (9.99, 1, [1]), (-50, 1, [1000, 1])])
def test_the_log_tells_which_old_evaluation_was_wrecked(runs, zone_seconds, warned_at, score, curve):
    folder = runs.add(starts=[OLD_START])
    rows = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    write_lines(folder / "metrics.jsonl", ({k: v for k, v in row.items() if k not in OLD_ROW} for row in rows))
    end = (12.01, "INFO finished at 60 steps and 40 updates")
    write_log(folder, [*logged_start(0, STEPS, 0), (warned_at, WARNING), end], zone_seconds)
    run = ReportedRun.read(RunFolder(folder), "")
    assert (run.final_score, run.curve("env_steps", "eval_return")[1].tolist()) == (score, curve)
    assert run.has_unmatched_warning == (len(curve) == 2)


def test_notes_on_the_whole_report_reach_every_file(runs, monkeypatch):
    runs.add(seed=0)
    runs.add({"env": "Other-v0", "algo.width": 3}, seed=0)
    (runs.add() / "status.json").unlink()
    monkeypatch.chdir(runs.folder)
    (runs.folder / "runs/2").rename("=damaged")
    runs.report("runs", "=damaged")
    uneven = "From one environment to another, ddpg differs in algo.width."
    assert [cell["notes"].partition(" is left out")[0] for cell in runs.cells] == [f"{uneven} =damaged", uneven]
    runs.report("runs/0", "=damaged")
    assert runs.cells[0]["notes"].startswith("'=damaged is left out")


def test_the_csv_keeps_its_columns_and_replaces_only_a_report(runs):
    runs.add(closing=OLD_ROW)
    columns = "env,variant,runs,score,deviation,low,high,missing"
    (runs.folder / "out.csv").write_text(f"{columns}\r\nArm-v0,sac,1,1.0,,,,\r\n")
    assert ",".join(runs.report()["ddpg"]) == f"{columns},marks,notes"
    assert "-{}-eval.episodes" in runs.latex
    (runs.folder / "out.csv").write_text(f"{columns},my remarks\n")
    assert main(["report", str(runs.folder / "runs"), "--out", str(runs.folder / "out.html")]) == 2
