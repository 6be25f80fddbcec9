"""Promise 3 against power cuts, frozen supervisors and closed terminals."""

import contextlib
import json
import os
import pty
import select
import shutil
import socket
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from audit import all_samples, assert_each_step_once, stored_shards
from inline import train_counting
from power_cut import Disk
from processes import SOAK, TINY, command_environment, counting, wait_until
from streams import SPEC, Streams

import volery
from volery.common.replay import SampleRequest, SampleWindow
from volery.replay_server.config import ShardLayout
from volery.runs import lease
from volery.runs.folder import RunFolder
from volery.runtime.base import ShardJob
from volery.runtime.shard_server import ShardHandle, ShardServer


def contents(root):
    return {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}


@pytest.mark.slow
def test_a_power_cut_after_any_acknowledgement_loses_no_step_and_the_run_resumes(tmp_path, monkeypatch):
    disk, folder, insert, cuts = Disk(tmp_path / "disk"), tmp_path / "run", ShardHandle.insert, []

    def insert_and_cut(handle, *chunk):
        reply = insert(handle, *chunk)
        assert reply.result(0) is None
        shutil.copytree(folder, tmp_path / f"whole-{len(cuts)}")
        disk.copy_durable(folder, tmp_path / f"cut-{len(cuts)}")
        cuts.append(len(cuts))
        return reply

    steps, capacity = (300, 160) if SOAK else (140, 72)
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", disk.fsync)
        patch.setattr(ShardHandle, "insert", insert_and_cut)
        settings = {"replay": {"shards": 2, "capacity": capacity}, "checkpoint": {"every_seconds": 0.2, "keep": 1}}
        train_counting(folder, steps, algo={"prioritized": True}, actors={"count": 2, "max_lag": 64}, **settings)
    assert len(cuts) > 15
    for cut in cuts:
        kept, whole = (stored_shards(tmp_path / f"{name}-{cut}", tmp_path) for name in ("cut", "whole"))
        assert [shard.ingest.to_dict() for shard in kept] == [shard.ingest.to_dict() for shard in whole]
    for cut in cuts[0], len(cuts) // 2, cuts[-1]:
        status = volery.resume(tmp_path / f"cut-{cut}")
        assert (status.state, status.env_steps, status.updates) == ("finished", steps, steps - 20)
        assert json.loads((tmp_path / f"cut-{cut}/manifest.json").read_text())["lost_steps"] == 0
        assert_each_step_once(all_samples(stored_shards(tmp_path / f"cut-{cut}", tmp_path)), from_start=False)


def server(folder, incarnation=1):
    run, layout = RunFolder(folder), ShardLayout(SPEC, SampleWindow(), 1000)
    return ShardServer(
        ShardJob("shard", 0, incarnation, run, layout, 0, run.shard_log(1, 0), None, 0), own_process=True
    )


def chunk_of(slot):
    (actor := Streams(slot=slot)).step()
    return actor.chunks()[0][1]


def test_a_shard_serves_during_a_sync_and_acknowledges_a_group_after_it(tmp_path, monkeypatch):
    shard, syncing, done, syncs = server(tmp_path), threading.Event(), threading.Event(), []
    monkeypatch.setattr(os, "fsync", lambda descriptor: (syncs.append(descriptor), syncing.set(), done.wait(60)))
    replies = [shard.call("insert", chunk_of(0))]
    assert syncing.wait(60)
    replies += [shard.call("insert", chunk_of(slot)) for slot in (0, 1, 2, 3)]  # the first is a retry
    replies += [shard.call("retire", 1, 1)]
    (_, earlier), (stats, later) = (shard.call("health").result(0) for _ in range(2))
    assert (stats.inserted, stats.held, later.beat) == (0, 4, earlier.beat), "so a stuck log counts as a hang"
    assert stats.backlog_bytes > 4 * len(chunk_of(0))
    assert shard.call("sample", SampleRequest(2, 0.0)).result(0).columns
    assert not any(reply.done() for reply in replies)
    done.set()
    assert [reply.result(60) for reply in replies] == [None] * 5 + [1]
    stats, heartbeat = shard.call("health").result(0)
    assert (stats.inserted, stats.backlog_bytes, heartbeat.beat) == (4, 0, later.beat + 1)
    assert len(syncs) == 2


def test_a_failed_sync_acknowledges_nothing_and_ends_the_run(tmp_path, monkeypatch):
    shard = server(tmp_path)

    def fail(_):
        raise OSError(5, "Input/output error")

    monkeypatch.setattr(os, "fsync", fail)
    assert shard.call("insert", chunk_of(0)).exception(60)
    assert wait_until(lambda: shard.exit_status, "it has ended").kind == "fatal"
    assert shard.call("insert", chunk_of(0)).exception(60), "nor does a retry count as stored"


def test_a_successor_syncs_what_a_killed_shard_had_only_written(tmp_path, monkeypatch):
    disk, folder = Disk(tmp_path / "disk"), tmp_path / "run"
    monkeypatch.setattr(os, "fsync", disk.fsync)
    first = server(folder)
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", lambda _: None)
        first.call("insert", chunk_of(0)).result(60)
    assert server(folder, 2).call("insert", chunk_of(0)).result(60) is None
    disk.cut(folder)
    assert server(folder, 3).shard.ring.held == 1


@pytest.mark.parametrize("file", ["manifest.json", "status.json", "latest.safetensors", "learner.safetensors"])
def test_a_supervisor_that_wakes_in_a_write_after_another_host_has_resumed_changes_nothing(file, tmp_path, monkeypatch):
    replace, left, folder = Path.replace, {}, tmp_path / "run"

    def sleep_first(source, target):
        if target.name == file and (folder / "policy/latest.safetensors").exists():
            monkeypatch.setattr(Path, "replace", replace)
            monkeypatch.setattr(socket, "gethostname", lambda: "another")
            monkeypatch.setattr(lease, "EXPIRY_SECONDS", 0)
            with (folder / "metrics.jsonl").open("ab", buffering=0) as was_open:
                saved = json.loads((folder / "manifest.json").read_text())["checkpoints"][-1]  # newer than the status
                assert volery.resume(folder, steps=saved["env_steps"] + 200)
                left.update(contents(folder))
                was_open.write(b"late")
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", sleep_first)
    monkeypatch.setattr(lease, "_renew", lambda *_: None)
    with pytest.raises(volery.RunFailed, match="taken over by another supervisor"):
        train_counting(folder, 10**6, checkpoint={"every_seconds": 0.001}, actors={"max_lag": 16})
    assert left
    assert contents(folder) == left


@pytest.mark.slow
@pytest.mark.parametrize("runtime", ["inline", "ray"])
def test_closing_the_terminal_stops_the_run_with_a_checkpoint(runtime, tmp_path, request):
    if runtime == "ray":  # the inline run is a fresh Python that the terminal itself hangs up on
        request.getfixturevalue("forked_python")
    terminal, inside = pty.openpty()
    settings = (
        *counting(),
        "--runtime",
        runtime,
        "--steps",
        10**6,
        "--algo.warmup-steps",
        50,
        "--eval.every",
        0,
        *TINY,
    )
    settings += ("--wrappers", "chatty:Chatty", "--run-dir", "run")
    (tmp_path / "chatty.py").write_text(
        "import gymnasium\nclass Chatty(gymnasium.ActionWrapper):\n"
        "    def action(self, action): return print(end='.', flush=True) or action\n"
    )
    command = ["env", "--default-signal=HUP", "setsid", "--ctty"]  # the tests themselves may run under nohup
    command += [sys.executable, "-m", "volery", "train", "ddpg", *map(str, settings)]
    env = command_environment() | {"TERM": "xterm"}
    with subprocess.Popen(command, stdin=inside, stdout=inside, stderr=inside, cwd=tmp_path, env=env) as process:

        def has_learned():
            assert process.poll() is None
            while select.select([terminal], [], [], 0)[0]:
                os.read(terminal, 65536)
            with contextlib.suppress(FileNotFoundError):
                return json.loads((tmp_path / "run/status.json").read_text())["updates"]

        try:
            wait_until(has_learned, "it learns")
        finally:
            os.close(inside)
            os.close(terminal)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(240)
            process.kill()
    status, manifest = (json.loads((tmp_path / "run" / name).read_text()) for name in ("status.json", "manifest.json"))
    assert (process.returncode, status["state"], status["error"]) == (0, "stopped", None)
    assert manifest["checkpoints"][-1]["updates"] == status["updates"] > 0
