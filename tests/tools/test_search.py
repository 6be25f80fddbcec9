"""A sweep that searches ranges."""

import json
import signal
import tomllib

import optuna
import pytest
from processes import SUPPORT, wait_until

from volery import UserError
from volery.cli.main import main
from volery.config.search import read_search
from volery.runs.trials import SearchRecord
from volery.tools.sweep.search import _Study
from volery.tools.sweep.sweep import sweep

FILE = """
algorithm = "ddpg"
env = "steered_envs:Dial"
runtime = "inline"
steps = 30
eval.episodes = 1
learner.capture = false
algo = {width = 8, batch_size = 4, warmup_steps = 20}
[search]
trials = TRIALS
check_seeds = 1
[ranges]
env_kwargs.level = {low = 1, high = 1000, log = true}
algo.noise = ["gaussian", "ou"]
"""


def write(tmp_path, trials=3, text=FILE):
    (file := tmp_path / "tune.toml").write_text(text.replace("TRIALS", str(trials)))
    return file


@pytest.mark.slow
@pytest.mark.usefixtures("forked_python")
def test_a_killed_search_goes_on_and_checks_its_best_on_a_fresh_seed(tmp_path, start, capsys, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(SUPPORT))
    command = "sweep", str(write(tmp_path)), "--dir", str(root := tmp_path / "search"), "--parallel", "2"
    killed = start(root, *command)
    wait_until(lambda: (root / "trials" / "trial-1" / "sweep.toml").exists(), "two trials are drawn")
    killed.process.send_signal(signal.SIGKILL)
    killed.process.wait()
    drawn = [trial.drawn for trial in SearchRecord.read(root).trials]
    assert main(command) == 0
    trials = SearchRecord.read(root).trials
    assert ([trial.drawn for trial in trials[: len(drawn)]], len(trials)) == (drawn, 3)
    assert all(trial.score == trial.values["env_kwargs.level"] for trial in trials)
    best = max(trial.score for trial in trials)
    assert tomllib.loads((root / "best.toml").read_text())["env_kwargs"] == {"level": best}
    printed = capsys.readouterr().out
    assert f"on fresh seeds: mean return {best:g} (" in printed
    assert "defaults on fresh seeds: mean return 0 (" in printed
    assert main(["config", "--config", str(root / "best.toml")]) == 0
    assert main(["report", str(root), "--out", str(tmp_path / "a.html")]) == 0
    assert (page := (tmp_path / "a.html").read_text()).count("<strong>best</strong>") == 1
    assert page.count("<td>finished</td>") == 3 + 2
    write(tmp_path, text=FILE.replace("1000", "99"))
    assert main(command) == 2


def test_a_trial_below_the_median_is_pruned_also_after_a_restart(tmp_path):
    class Busy:
        is_busy, steps = True, 30

    def study():
        return _Study(optuna, read_search(write(tmp_path, 9)), tmp_path, every=3, steps=30, seed=0)

    def has_ended(study, score):
        Busy.folder = study._run(number := study._draw()).folder
        Busy.folder.metrics.write(
            json.dumps({"time": 0, "eval_env_steps": 12, "updates": 1, "eval_return": score}).encode()
        )
        study._has_ended(number, Busy)
        return number, (Busy.folder.commands / "stop").exists()

    first = study()
    for score in range(5):
        first._end(has_ended(first, score)[0], "finished", score)
    assert [has_ended(second := study(), score)[1] for score in (2.5, 1.5)] == [False, True]
    assert [(each.state, each.score) for each in second.record.trials[5:]] == [("running", None), ("pruned", 1.5)]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("trials = TRIALS", "trails = 3", r"search.trials in .*"),
        ("low = 1,", "low = 0,", "env_kwargs.level in .* with log above 0"),
        ('"ou"', '"pink"', "tries value 2 of every list or range: algo.noise is 'pink'"),
        ('algo.noise = ["gaussian", "ou"]', "algo.width = [1, 2]", "cannot have a range, as it is set outside"),
        ('["gaussian", "ou"]', '"ou"', "must be a list of choices"),
        ("[search]", "[grid]", "needs a .search. table"),
    ],
)
def test_a_wrong_file_is_refused_before_anything_starts(old, new, message, tmp_path):
    with pytest.raises(UserError, match=message):
        sweep(write(tmp_path, text=FILE.replace(old, new)), str(tmp_path / "search"), 1)
    assert not (tmp_path / "search").exists()
