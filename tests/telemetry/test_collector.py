import os
import shutil

import pytest
from inline import train_counting
from prometheus_client import generate_latest
from prometheus_client.parser import text_string_to_metric_families

import volery
from volery.runs.folder import RunFolder
from volery.runs.status import Status, read_status
from volery.telemetry import collector as collecting
from volery.telemetry import prometheus
from volery.telemetry.collector import FolderCollector


def scrape(root):
    families = list(text_string_to_metric_families(generate_latest(FolderCollector(root)).decode()))
    assert len({family.name for family in families}) == len(families)
    return {
        (sample.labels.pop("run"), sample.name.removeprefix("volery_"), *sample.labels.values()): sample.value
        for family in families
        for sample in family.samples
    }


def test_runs_are_told_apart_by_path_and_shown_as_they_really_are(tmp_path):
    train_counting(tmp_path / "a" / "run", 100)
    killed, damaged, old = (shutil.copytree(tmp_path / "a" / "run", tmp_path / name) for name in ('b/ru"n', "c", "d"))
    (killed / "status.json").write_text((killed / "status.json").read_text().replace("finished", "running"))
    (damaged / "metrics.prom").write_bytes(b"\xff{")
    os.utime(old / "status.json", (0, 0))

    found = scrape(tmp_path)
    states = {key[0]: key[2] for key, value in found.items() if key[1] == "state" and value}
    assert states == {"a/run": "finished", 'b/ru"n': "failed", "c": "finished"}
    assert (found["a/run", "env_steps_total"], found['b/ru"n', "updates_total"]) == (100, 80)
    assert not {"steps_per_second", "bottleneck"} & {key[1] for key in found}, "they have no pace any more"


@pytest.mark.slow
def test_no_counter_falls_over_a_resume(tmp_path):
    settings = {"env_kwargs": {"fault": "raise", "at": 150}, "actors": {"count": 1}}
    train_counting(tmp_path, 400, **settings)
    before = {key: value for key, value in scrape(tmp_path).items() if key[1].endswith("_total")}
    assert before[tmp_path.name, "restarts_total", "error", "actor"] == 2
    volery.resume(tmp_path, steps=401)
    after = scrape(tmp_path)
    assert [key for key, value in before.items() if after[key] < value] == []
    assert (after[tmp_path.name, "env_steps_total"], after[tmp_path.name, "restarts_total", "error", "actor"]) == (
        401,
        2,
    )


@pytest.mark.slow
def test_the_age_of_samples(tmp_path):
    train_counting(tmp_path, 500, actors={"max_lag": 8}, replay={"capacity": 200})
    # The last 200 steps were taken from 0 to 200 updates ago, by weights that were up to 8 older still.
    assert 80 < scrape(tmp_path)[tmp_path.name, "sample_age_updates"] < 130


def test_odd_folders_hide_no_other_run(tmp_path):
    train_counting(good := tmp_path / "z", 100)
    alone = scrape(tmp_path)
    names = os.fsdecode(b"caf\xe9"), "pipe", "nested", "clash", "lease"
    _, pipe, nested, clash, lease = (shutil.copytree(good, tmp_path / name) for name in names)
    (pipe / "status.json").unlink()
    os.mkfifo(pipe / "status.json")
    (nested / "status.json").write_text("[" * 100_000)
    (clash / "metrics.prom").write_text("# TYPE volery_env_steps_total gauge\nvolery_env_steps_total 1\nup 1\n")
    (lease / "leases" / "99").mkdir()

    found = scrape(tmp_path)
    assert {key: value for key, value in found.items() if key[0] == "z"} == alone
    assert found["caf\\xe9", "env_steps_total"] == 100
    assert {key[1] for key in found if key[0] == "clash"} == {"state"}


def test_runs_with_the_same_metrics_are_parsed_once_and_keep_their_own_values(tmp_path, monkeypatch):
    parsed = []
    monkeypatch.setattr(
        prometheus,
        "text_string_to_metric_families",
        lambda text: parsed.append(text) or text_string_to_metric_families(text),
    )
    for value, name in enumerate(["a", r"b\" 7", "c"]):
        (file := tmp_path / "metrics.prom").write_text(
            f'# TYPE volery_odd gauge\nvolery_odd{{key="x y",run="{name}"}} {value}\nvolery_odd{{run="{name}"}} -Inf\n'
        )
        (family,) = prometheus.read_families(file, "r")
        samples = [(sample.labels, sample.value) for sample in family.samples]
        assert samples == [({"key": "x y", "run": "r"}, value), ({"run": "r"}, float("-inf"))]
    assert len(parsed) == 1


def test_an_ended_run_is_read_again_only_when_it_changes(tmp_path, monkeypatch):
    status = Status(run_dir=tmp_path, algorithm="sac", env="Arm-v0", state="stopped", steps=1, replay_capacity=1)
    status.write(RunFolder(tmp_path))
    (tmp_path / "manifest.json").touch()
    reads, collector = [], FolderCollector(tmp_path)
    monkeypatch.setattr(collecting, "read_status", lambda folder: reads.append(folder) or read_status(folder))
    first = generate_latest(collector)
    assert (generate_latest(collector), len(reads)) == (first, 1)
    status.model_copy(update={"state": "finished"}).write(RunFolder(tmp_path))
    assert b'state="stopped"} 1' in first
    assert b'state="finished"} 1' in generate_latest(collector)
