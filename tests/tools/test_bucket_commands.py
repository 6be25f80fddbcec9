"""Every command that takes a run, or writes a result, with an s3:// address."""

import io
import json
import sys

import numpy as np
import pytest
from inline import TINY
from processes import SUPPORT

import volery
from volery.cli.main import main
from volery.runs.trials import SearchRecord

pytestmark = pytest.mark.slow

SETTINGS = {"runtime": "inline", "eval": {"episodes": 1}, "learner": {"capture": False, "device": "cpu"}}
SWEEP = """
algorithm = "ddpg"
env = "steered_envs:Dial"
runtime = "inline"
steps = 30
eval = {episodes = 1, every = 30}
learner.capture = false
algo = {width = 8, batch_size = 4, warmup_steps = 20}
"""


def command(capsys, *arguments, status=0):
    code, printed = main(list(map(str, arguments))), capsys.readouterr()
    assert code == status, printed
    return printed.err if status else printed.out


def test_a_trained_run_is_read_and_results_are_written(bucket, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("VOLERY_RUNS", f"{bucket.path}/all")
    run = volery.train("ddpg", "Pendulum-v1", steps=40, algo=TINY, **SETTINGS).run_dir
    assert (run.parent, capsys.readouterr().out.splitlines()[-1]) == (bucket.path / "all", f"next: volery eval {run}")
    status = json.loads(command(capsys, "status", run, "--json"))
    assert (status["run_dir"], status["state"]) == (str(run), "finished")
    assert "finished at 40 steps" in command(capsys, "stop", run)

    command(capsys, "export", run, "--out", export := bucket.path / "out/policy.safetensors")
    scores = [json.loads(command(capsys, "eval", each, "--episodes", 1, "--json")) for each in (run, export)]
    assert scores[0]["returns"] == scores[1]["returns"]
    assert volery.load_policy(run).act(np.ones(3)) == volery.load_policy(str(export)).act(np.ones(3))
    assert "among the files of the run" in command(capsys, "export", run, "--out", run / "policy/a.onnx", status=2)
    assert "is a folder" in command(capsys, "record", run, "--out", export.parent, status=2)
    assert "does not exist" in command(capsys, "status", bucket.path / "al", status=2)
    assert "already holds a run" in command(capsys, "train", "ddpg", "--env", "Pendulum-v1", "--run-dir", run, status=2)

    command(capsys, "record", run, "--episodes", 1, "--out", demos := bucket.path / "out/demos.safetensors")
    for source in run, export:
        later = volery.train("ddpg", "Pendulum-v1", steps=21, algo=TINY, init_from=source, demos=demos, **SETTINGS)
        contents = bucket.contents()
        assert contents[(later.run_dir / "demos.safetensors").key] == contents[demos.key]
        assert (later.run_dir / "initial.safetensors").key in contents
    command(capsys, "report", bucket.path, "--out", bucket.path / "out/report.html")
    assert bucket.contents()["out/report-seeds.csv"].decode().count(f",{bucket.path}/all/ddpg-") == 3
    assert list(tmp_path.iterdir()) == []


def test_a_folder_of_arrays_as_demonstrations(bucket, tmp_path):
    for name, array in {"obs": np.ones((9, 2)), "actions": np.arange(9) % 2, "dones": np.arange(9) == 8}.items():
        np.save(file := io.BytesIO(), array)
        bucket.put(f"data/{name}.npy", file.getvalue())
    settings = {"runtime": "inline", "steps": 2, "run_dir": tmp_path / "run", "learner": {"capture": False}}
    with pytest.raises(volery.UserError, match=f"--demos {bucket.path}/dat: it does not exist"):
        volery.train("bc", demos=f"{bucket.path}/dat", **settings)
    assert volery.train("bc", demos=f"{bucket.path}/data/", **settings).updates == 2


@pytest.mark.usefixtures("forked_python")
def test_a_search_keeps_its_trials_and_its_best_there(bucket, capsys, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(SUPPORT))
    ranges = "[search]\ntrials = 1\ncheck_seeds = 1\n[ranges]\nenv_kwargs.level = {low = 1, high = 9}"
    (file := tmp_path / "tune.toml").write_text(SWEEP + ranges)
    printed = command(capsys, "sweep", file, "--dir", root := bucket.path / "tune", "--parallel", 2)
    assert f"next: volery train --config {root}/best.toml" in printed
    assert [trial.state for trial in SearchRecord.read(root).trials] == ["finished"]
    assert b"finished at 30 steps" in bucket.contents()["tune/trials/trial-0/output.log"]
    assert "2 finished, 0 to do" in command(capsys, "sweep", file, "--dir", root)
    assert "level" in command(capsys, "config", "--config", root / "best.toml")


def test_a_missing_client_library_is_named(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "botocore", None)
    assert 'pip install ".[s3]"' in command(capsys, "status", "s3://never-asked/run", status=2)
