"""Resuming, inline: what comes back, and what happens when part of the folder does not."""

import json
import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from audit import all_samples, assert_each_step_once, assert_exact, step_ids, stored_shards
from inline import BATCHED, train_counting
from processes import SUPPORT

import volery
from volery.cli.main import main
from volery.runs.folder import RunFolder
from volery.runs.manifest import Manifest
from volery.runtime.inline import InlineRuntime
from volery.runtime.shard_server import ShardServer

FIXTURES = Path(__file__).parent / "fixtures"


def checkpoints(folder):
    return [folder / "checkpoints" / checkpoint.name for checkpoint in Manifest.read(RunFolder.at(folder)).checkpoints]


def held_steps(folder):
    return set(step_ids(all_samples(stored_shards(folder, folder.parent))))


def test_a_moved_folder_goes_on_without_a_second_warm_up(tmp_path):
    train_counting(tmp_path / "run", 200)
    before = held_steps(tmp_path / "run")
    moved = (tmp_path / "run").rename(tmp_path / "moved é")
    shutil.rmtree(moved / "leases")
    status = volery.resume(moved, steps="3e2", actors={"count": 3})
    assert (status.state, status.env_steps, status.updates) == ("finished", 300, 280)
    samples = all_samples(stored_shards(moved, tmp_path))
    assert len(assert_each_step_once(samples)) == 5, "the new actors have new seeds"
    is_new = np.array([step not in before for step in step_ids(samples)])
    assert (is_new.sum(), samples["version"][is_new].min()) == (100, 180)
    assert volery.resume(moved).updates == 280, "a finished run stays as it is"


@pytest.mark.slow
@pytest.mark.parametrize("shards", [1, 2, 3])
def test_a_ring_that_has_wrapped_resumes_with_its_accounts(shards, tmp_path):
    folder, algo = tmp_path / "run", {"n_step": 3, "prioritized": True, "updates_per_step": 0.1}
    train_counting(folder, 1000, algo=algo, replay={"shards": 2, "capacity": 300})
    before = held_steps(folder)
    status = volery.resume(folder, steps=1010, replay={"shards": shards})
    assert (status.env_steps, status.updates, status.replay_steps, status.warmup_steps) == (1010, 99, 300, 20)
    loaded = stored_shards(folder, tmp_path)
    assert sum(shard.ingest.inserted for shard in loaded) == 1010
    assert len(before & set(step_ids(all_samples(loaded)))) == 290
    assert_each_step_once(all_samples(loaded), from_start=False)
    assert_exact(all_samples(loaded), n_step=3)
    assert len(list((folder / "replay").iterdir())) == 1


@pytest.mark.slow
@pytest.mark.parametrize("shards", [1, 2])
def test_priorities_come_back(shards, tmp_path, monkeypatch):
    train_counting(tmp_path, 300, algo={"prioritized": True})
    saved = safetensors.numpy.load_file(checkpoints(tmp_path)[-1] / "priorities-0.safetensors")["priorities"]
    loaded, launch = [], InlineRuntime.launch

    def spy(self, job):
        process = launch(self, job)
        if process.server:
            loaded.extend(process.server.shard.ring.tree.leaves[process.server.shard.ring.tree.leaves > 0])
        return process

    monkeypatch.setattr(InlineRuntime, "launch", spy)
    volery.resume(tmp_path, steps=301, replay={"shards": shards})
    assert len(set(saved)) > 100
    np.testing.assert_allclose(np.sort(loaded), np.sort(saved))


@pytest.mark.slow
@pytest.mark.parametrize("harm", ["flip", "truncate", "delete"])
def test_a_damaged_newest_checkpoint_falls_back_with_a_warning(harm, tmp_path, capsys):
    train_counting(tmp_path, 100)
    volery.resume(tmp_path, steps=200)
    path = checkpoints(tmp_path)[-1] / "learner.safetensors"
    data = path.read_bytes()
    path.unlink()
    if harm != "delete":
        path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]) if harm == "flip" else data[:100])
    capsys.readouterr()
    assert volery.resume(tmp_path, steps=250).updates == 230
    printed = capsys.readouterr()
    assert "falling back to the one before" in printed.err
    assert "from update 80" in printed.out


def test_with_every_checkpoint_damaged_nothing_is_overwritten(tmp_path):
    train_counting(tmp_path, 100)
    (checkpoints(tmp_path)[-1] / "learner.safetensors").write_bytes(b"")
    policy = (tmp_path / "policy" / "latest.safetensors").read_bytes()
    with pytest.raises(volery.RunFailed, match="every checkpoint"):
        volery.resume(tmp_path, steps=200)
    assert (tmp_path / "policy" / "latest.safetensors").read_bytes() == policy


@pytest.mark.slow
def test_only_the_last_checkpoints_are_kept(tmp_path):
    train_counting(
        tmp_path, 800, algo={"updates_per_step": 0.25}, actors=BATCHED, checkpoint={"every_seconds": 0.001, "keep": 2}
    )
    assert sorted((tmp_path / "checkpoints").iterdir()) == sorted(checkpoints(tmp_path))
    assert len(checkpoints(tmp_path)) == 2


@pytest.mark.slow
@pytest.mark.parametrize("log", [True, False])
def test_without_its_replay_a_run_says_so_and_refills_with_no_burst(log, tmp_path, capsys):
    train_counting(tmp_path, 400, algo={"warmup_steps": 100, "prioritized": True}, replay={"log": log})
    assert (tmp_path / "replay").exists() == log
    shutil.rmtree(tmp_path / "replay", ignore_errors=True)
    status = volery.resume(tmp_path, steps=480)
    assert "lacks 400 steps that the run had stored: refilling with 100 steps" in capsys.readouterr().err
    assert (status.env_steps, status.replay_steps, status.updates) == (480, 80, 300)
    status = volery.resume(tmp_path, steps=700)
    assert (status.env_steps, status.replay_steps, status.updates) == ((700, 300, 500) if log else (700, 220, 420))


@pytest.mark.slow
@pytest.mark.parametrize(("shards", "updates"), [(1, 800), (2, 900)])
def test_a_shard_without_a_log_is_announced_and_refills(shards, updates, tmp_path, monkeypatch, capsys):
    call, crashed = ShardServer.call, []

    def crash_once(self, method, *arguments):
        if not crashed and method == "insert" and self.shard.ingest.inserted > 300:
            crashed.append(self.shard.ingest.inserted)
            method = "no_such_method"
        return call(self, method, *arguments)

    monkeypatch.setattr(ShardServer, "call", crash_once)
    settings = {"replay": {"log": False, "shards": shards}, "actors": {"max_lag": 16}}
    status = train_counting(tmp_path, 1000, algo={"warmup_steps": 100}, **settings)
    assert "came back without" in capsys.readouterr().err
    assert (status.state, status.env_steps) == ("finished", 1000)
    assert 0 <= 1000 - crashed[0] - status.replay_steps <= 2, (
        "an env's next step goes too, if its observation was there"
    )
    assert status.updates == 1000 - status.warmup_steps == pytest.approx(updates, abs=17)


KILLED_AT_THE_NTH_RENAME = """
import os, pathlib, signal
replace, count = pathlib.Path.replace, 0
def fatal(self, target):
    global count
    count += pathlib.Path(target).name not in ("status.json", "metrics.prom", "stop", "scale", "2")  # 2 is the lease
    if count == int(os.environ["FATAL_RENAME"]):
        os.kill(os.getpid(), signal.SIGKILL)
    return replace(self, target)
pathlib.Path.replace = fatal
"""


@pytest.mark.slow
def test_a_kill_at_any_write_of_a_resharding_or_a_save_loses_nothing(start, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(KILLED_AT_THE_NTH_RENAME)
    train_counting(tmp_path / "run", 100, algo={"prioritized": True})
    before = held_steps(tmp_path / "run")
    for count in range(2, 20):
        copy = shutil.copytree(tmp_path / "run", tmp_path / str(count))
        env = {"PYTHONPATH": f"{tmp_path}{os.pathsep}{SUPPORT}", "FATAL_RENAME": str(count)}
        run = start(copy, "resume", copy, "--steps", 130, "--replay.shards", 2, env=env)
        if (code := run.process.wait()) == 0:
            break
        assert code == -signal.SIGKILL, run.output
        status = volery.resume(copy, steps=140)
        assert (status.env_steps, status.updates) == (140, 120)
        samples = all_samples(stored_shards(copy, tmp_path))
        assert sum(assert_each_step_once(samples).values()) == 140
        assert before < set(step_ids(samples))
    assert count == 11, "two priority files and a manifest; then four files, a manifest and the latest policy"


def test_resume_if_present_starts_continues_and_refuses_a_contradiction(tmp_path):
    assert train_counting(tmp_path, 50, resume_if_present=True).env_steps == 50
    assert train_counting(tmp_path, 80, resume_if_present=True, actors={"count": 1}).updates == 60
    config = (tmp_path / "config.toml").read_text()
    with pytest.raises(volery.UserError, match=r"algo.width = 16, which cannot become 32"):
        train_counting(tmp_path, 90, resume_if_present=True, algo={"width": 32})
    with pytest.raises(volery.UserError, match="seed = 0"):
        volery.resume(tmp_path, seed=1)
    with pytest.raises(volery.UserError, match="has 80 steps already"):
        volery.resume(tmp_path, steps=70)
    assert (tmp_path / "config.toml").read_text() == config
    assert len((tmp_path / "starts.jsonl").read_text().splitlines()) == 2


def test_a_newer_format_is_refused_by_name(tmp_path):
    train_counting(tmp_path, 30)
    (tmp_path / "manifest.json").write_text('{"format": 3}')
    with pytest.raises(volery.UserError, match="format 3, which needs a newer Volery"):
        volery.resume(tmp_path)


def test_the_stored_folder_of_format_1_evaluates_and_resumes(tmp_path, capsys):
    """The fixture is what a release wrote. It is never regenerated: a new format gets a fixture of its own."""
    folder = shutil.copytree(FIXTURES / "format-1", tmp_path / "run")
    expected = json.loads((FIXTURES / "format-1.json").read_text())
    assert main(["eval", str(folder), "--episodes", "3", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["returns"] == pytest.approx(expected["returns"], rel=1e-3)
    np.testing.assert_allclose(volery.load_policy(folder, "best").act([1, 0, 0.5]), expected["best_action"], rtol=1e-4)

    held = all_samples(stored_shards(folder, tmp_path))
    assert len(held["reward"]) == 300
    assert held["reward"].sum() == pytest.approx(expected["reward_sum"])
    status = volery.resume(folder, steps=520)
    assert (status.state, status.env_steps, status.updates, status.replay_steps) == ("finished", 520, 420, 300)
    printed = capsys.readouterr()
    assert "from update 400" in printed.out
    assert "warning" not in printed.err


def test_damage_that_leaves_less_than_the_warm_up_is_refilled(tmp_path, capsys):
    train_counting(tmp_path, 320, algo={"warmup_steps": 300})
    volery.resume(tmp_path, steps=330)
    first = min(tmp_path.glob("replay/1/shard-0/*.log"))
    first.write_bytes(first.read_bytes()[:200])
    status = volery.resume(tmp_path, steps=400)
    assert "lacks some steps that the run had stored: refilling with 290 steps" in capsys.readouterr().err
    assert (status.env_steps, status.updates, status.replay_steps) == (400, 30, 80)


def test_fewer_steps_than_the_logs_hold_are_refused_whatever_the_status_says(tmp_path):
    train_counting(tmp_path, 100)
    (tmp_path / "status.json").unlink()
    with pytest.raises(volery.UserError, match="has 100 steps already"):
        volery.resume(tmp_path, steps=90)
    assert volery.resume(tmp_path, steps=110).updates == 90


@pytest.mark.slow
def test_without_a_folder_a_job_is_found_by_what_defines_it(tmp_path, monkeypatch):
    monkeypatch.setenv("VOLERY_RUNS", str(tmp_path / "all"))
    first = train_counting(None, 50, resume_if_present=True)
    assert first.run_dir.parent == tmp_path / "all"
    assert train_counting(None, "5e1", resume_if_present=True, actors={"count": 1}).run_dir == first.run_dir
    volery.resume(first.run_dir, steps=55)
    assert train_counting(None, 50, resume_if_present=True).env_steps == 55
    changed = [
        train_counting(None, 60, resume_if_present=True),
        train_counting(None, 50, resume_if_present=True, seed=1),
    ]
    assert len({status.run_dir for status in (first, *changed)}) == 3


def test_a_run_is_not_left_in_a_job_s_temporary_directory(tmp_path, monkeypatch):
    (copy := tmp_path / "copy").mkdir()
    monkeypatch.chdir(copy)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("RAY_JOB_CONFIG_JSON_ENV_VAR", '{"runtime_env": {"working_dir": "gcs://package.zip"}}')
    with pytest.raises(volery.UserError, match="runs/a is inside the job's copy"):
        train_counting("runs/a", 30)
    assert train_counting(None, 30).run_dir.parent == tmp_path / "volery-runs"
