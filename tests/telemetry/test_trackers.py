"""W&B offline, and a real MLflow server on loopback."""

import json
import os
import socket
import subprocess
import sys
import urllib.request

import pytest
from inline import train_counting
from processes import wait_until
from steered_envs import Dial

import volery

pytestmark = pytest.mark.slow

SECRET = "s3cr3t-of-the-env"


def with_key(api_key, render_mode=None):
    return Dial(2)


def train(folder, tracker):
    kwargs = {"env_kwargs": {"api_key": SECRET}, "eval": {"episodes": 1}, "learner": {"capture": False}}
    return train_counting(folder, 30, env=with_key, track=tracker, **kwargs)


def rows_of(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def test_wandb_gets_each_row_once_in_one_run(tmp_path, monkeypatch):
    from wandb.proto.wandb_internal_pb2 import Record

    for name in "CONFIG_DIR", "CACHE_DIR", "DATA_DIR":
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path / name))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_API_KEY", key := "k" * 40)
    train(run := tmp_path / "run", "wandb")
    volery.resume(run, steps=60)
    files = sorted((run / "wandb").glob("offline-run-*/*.wandb"))
    assert (len(files), len({file.name for file in files})) == (2, 1)
    records = [Record.FromString(data) for file in files for data in records_in(file.read_bytes())]
    history = [
        {x.key or x.nested_key[0]: x.value_json for x in each.history.item} for each in records if each.history.item
    ]
    assert [json.loads(row["time"]) for row in history if "time" in row] == [row["time"] for row in rows_of(run)]
    assert "algo.batch_size" in {item.key for each in records for item in each.config.update}
    assert len(list((run / "wandb").rglob("*.mp4"))) >= 1
    stored = b"".join(file.read_bytes() for file in (run / "wandb").rglob("*") if file.is_file())
    assert (SECRET.encode() in stored, key.encode() in stored) == (False, False)


def records_in(data):
    """W&B's file is a LevelDB log: blocks of 32 kB, in which a record may have several parts."""
    at, record = 7, b""
    while at < len(data):
        if (left := -at % 32768) and left < 7:
            at += left
        size, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        record, at = record + data[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):
            yield record
            record = b""


def test_mlflow_gets_what_it_missed_while_it_was_down(tmp_path, monkeypatch, capsys):
    with socket.create_server(("127.0.0.1", 0)) as free:
        url = f"http://127.0.0.1:{(port := free.getsockname()[1])}"
    monkeypatch.setenv("MLFLOW_TRACKING_URI", url.replace("//", "//me:pa55word@"))
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    run = tmp_path / "run"
    assert train(run, "mlflow").state == "finished"
    printed = capsys.readouterr().err
    assert (
        "mlflow cannot be reached" in printed,
        "pa55word" in printed + (run / "logs/supervisor.log").read_text(),
    ) == (True, False)

    # The application that `mlflow server` runs, without that command's extra processes.
    places = {
        "FILE_STORE": f"sqlite:///{tmp_path}/db",
        "ARTIFACT_ROOT": "mlflow-artifacts:/",
        "SERVE_ARTIFACTS": "true",
    }
    env = os.environ | {
        f"_MLFLOW_SERVER_{name}": x for name, x in (places | {"ARTIFACT_DESTINATION": str(tmp_path / "files")}).items()
    }
    code = f"from mlflow.server import app; app.run('127.0.0.1', {port})"
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(path, body=None):
        request = urllib.request.Request(
            f"{url}/api/2.0/mlflow/{path}", body and json.dumps(body).encode(), {"Content-Type": "application/json"}
        )
        try:
            with opener.open(request, timeout=60) as reply:
                return json.load(reply)
        except OSError:
            return None

    with subprocess.Popen(
        [sys.executable, "-c", code], env=env | {"MLFLOW_DISABLE_TELEMETRY": "true"}, cwd=tmp_path
    ) as server:
        try:
            wait_until(lambda: ask("experiments/get?experiment_id=0"), "the server answers", pause=0.2)
            volery.resume(run)
            volery.resume(run, steps=60)
            (tracked,) = ask("runs/search", {"experiment_ids": ["1"]})["runs"]
            about = f"run_id={tracked['info']['run_id']}"
            history = ask(f"metrics/get-history?{about}&metric_key=eval_return&max_results=99")["metrics"]
            videos = ask(f"artifacts/list?{about}&path=videos")["files"]
        finally:
            server.kill()
    assert [each["step"] for each in history] == [row["env_steps"] for row in rows_of(run) if "eval_return" in row]
    assert [each["path"] for each in videos] == ["videos/30.mp4", "videos/60.mp4"]
    params, tags = ({each["key"]: each["value"] for each in tracked["data"][kind]} for kind in ("params", "tags"))
    assert (tracked["info"]["status"], params["steps"], tags["steps"]) == ("FINISHED", "30", "60")
    assert params["env_kwargs"] == "{'api_key': '***'}"
