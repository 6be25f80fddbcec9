import os
import shutil

from inline import train_counting
from prometheus_client import generate_latest
from prometheus_client.parser import text_string_to_metric_families

import volery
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


def test_the_age_of_samples(tmp_path):
    train_counting(tmp_path, 1000, actors={"max_lag": 8}, replay={"capacity": 200})
    # The last 200 steps were taken from 0 to 200 updates ago, by weights that were up to 8 older still.
    assert 80 < scrape(tmp_path)[tmp_path.name, "sample_age_updates"] < 130
