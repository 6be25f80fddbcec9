"""The five promises, for a run in a bucket."""

import json
import shutil
import signal
from pathlib import Path

import pytest
from audit import all_samples, assert_each_step_once, assert_exact, stored_shards
from buckets import KEY, SECRET
from inline import train_counting
from processes import TINY, counting, volery, wait_until

import volery as api
from volery.common.bucket import client
from volery.common.errors import RunFailed, UserError
from volery.runs import lease
from volery.runs.folder import RunFolder
from volery.runs.manifest import Manifest
from volery.runtime.shard_server import ShardHandle
from volery.tools.report.records import ReportedRun

pytestmark = pytest.mark.slow

WARMUP, MAX_LAG = 100, 32
FORMAT_1 = Path(__file__).parents[1] / "runs" / "fixtures" / "format-1"


def test_kills_and_an_outage_lose_nothing_and_keep_the_ratio(bucket, start, tmp_path):
    address = bucket.path / "run"
    algo = (
        "--algo.warmup-steps",
        WARMUP,
        "--algo.n-step",
        3,
        "--algo.updates-per-step",
        0.5,
        "--algo.prioritized",
        *TINY,
    )
    layout = ("--actors.count", 1, "--actors.max-lag", MAX_LAG, "--checkpoint.every-seconds", 2, "--eval.every", 0)
    command = "train", "td3", *counting(delay=0.015), "--steps", 10**6, "--run-dir", address, *layout, *algo
    run = start(tmp_path / "run", *command, at=address)
    run.wait_for_progress()
    second = volery("resume", address)
    assert (second.returncode, "in use by a running supervisor" in second.stderr) == (2, True)
    run.wait_for_replacement(run.signal_role(signal.SIGKILL, "shard"), "shard")
    url = run.wait_for_progress().metrics_url

    bucket.relay.is_cut = True
    wait_until(
        lambda: run.scrape(url)["volery_storage_backlog_bytes", "0"] or "waiting for" in run.output, "steps wait"
    )
    bucket.relay.close_links()  # or it would take the client's timeout to notice
    wait_until(lambda: f"waiting for s3://{bucket.name} at" in run.output, "the bucket is named")
    counted = run.scrape(url)["volery_env_steps_total",]
    for process in run.processes():  # the machine is lost, and what was not in the bucket with it
        process.kill()
    run.finish(-signal.SIGKILL, read=False)
    bucket.relay.restore()
    stored = sum(shard.ingest.inserted for shard in stored_shards(address, tmp_path))
    assert stored >= counted

    status = api.resume(address, steps=(steps := stored + 50), runtime="inline", replay={"shards": 2})
    assert (status.state, status.env_steps, status.updates) == ("finished", steps, (steps - WARMUP) // 2)
    samples = all_samples(stored_shards(address, tmp_path))
    assert sum(assert_each_step_once(samples).values()) == steps
    assert_exact(samples, 3)
    contents = bucket.contents()
    assert not any(key.startswith("run/replay/1/") for key in contents)
    assert b"learner: on cpu" in contents["run/logs/learner-0.log"]
    assert not any(
        word.encode() in data for word in (KEY, SECRET) for data in (*contents.values(), run.output.encode())
    )


def test_a_slow_checkpoint_holds_rollouts_back_so_that_a_restart_can_repeat_them(bucket, start, tmp_path):
    address, hold = bucket.path / "run", tmp_path / "hold"
    env = "--env", "stalled_uploads:Counting", "--env-kwargs", json.dumps({"hold": str(hold)})
    rollouts = "--algo.round-steps", 16, "--replay.capacity", 192, "--actors.count", 1, "--actors.envs", 2
    hold.touch()
    command = "train", "appo", *env, *rollouts, *TINY, "--steps", 320, "--eval.every", 0, "--run-dir", address
    run = start(tmp_path / "run", *command, "--recovery.hang-seconds", 5, at=address)
    wait_until(lambda: "no progress at step 128." in run.output or run.process.poll() is not None, "it waits")
    assert run.wait_for(lambda status: status.updates == 8, "it has trained behind the upload").env_steps == 128
    run.wait_for_replacement(run.signal_role(signal.SIGKILL, "learner"), "learner")
    hold.unlink()
    status = run.finish()
    assert (status.state, status.env_steps, status.updates) == ("finished", 320, 20)
    contents = bucket.contents()
    assert b"skipped" not in contents["run/logs/supervisor.log"]
    last = Manifest.read(RunFolder.at(address)).checkpoints[-1]
    assert contents["run/policy/latest.safetensors"] == contents[f"run/checkpoints/{last.name}/policy.safetensors"]


def test_the_result_is_that_of_a_run_on_disk_and_old_files_are_removed(bucket, tmp_path):
    settings = {"replay": {"capacity": 64}, "actors": {"max_lag": 32}, "checkpoint": {"every_seconds": 0.1, "keep": 1}}
    for place in tmp_path / "run", bucket.path / "run":
        assert train_counting(place, 240, **settings).run_dir == place
    contents = bucket.contents()
    assert contents["run/policy/latest.safetensors"] == (tmp_path / "run/policy/latest.safetensors").read_bytes()
    assert sum(key.startswith("run/checkpoints/") for key in contents) == 2
    segments = {key.rpartition("/")[2] for key in contents if key.startswith("run/replay/") and key.endswith(".log")}
    assert segments == {path.name for path in (tmp_path / "run/replay").rglob("*.log")}
    assert not min(segments).endswith("-000000.log")


def test_a_bucket_that_stays_away_ends_the_run_with_the_cause(bucket, tmp_path, monkeypatch):
    monkeypatch.setattr(client, "_GIVEN_UP_SECONDS", 0.5)
    insert, sent = ShardHandle.insert, []

    def insert_until_cut(handle, *chunk):
        sent.append(chunk)
        if len(sent) == 3:
            bucket.relay.is_cut = True
            bucket.relay.close_links()
        return insert(handle, *chunk)

    with monkeypatch.context() as patch:
        patch.setattr(ShardHandle, "insert", insert_until_cut)
        with pytest.raises(RunFailed, match=f"cannot use s3://{bucket.name} at http://127.0.0.1"):
            train_counting(bucket.path / "run", 200, actors={"max_lag": 32}, recovery={"start_seconds": 2})
    bucket.relay.restore()
    wait_until(lambda: bucket.contents()["run/leases/1"] == b"", "the lease is released")
    assert api.resume(bucket.path / "run").env_steps == 200
    assert sum(assert_each_step_once(all_samples(stored_shards(bucket.path / "run", tmp_path))).values()) == 200


def test_a_second_ctrl_c_does_not_wait_for_the_bucket(bucket, start, tmp_path):
    command = "train", "ddpg", *counting(delay=0.01), *TINY, "--runtime", "inline", "--eval.every", 0, "--steps", 10**6
    run = start(tmp_path / "run", *command, "--run-dir", bucket.path / "run", at=bucket.path / "run")
    run.wait_for(lambda status: status.state == "running", "it runs")
    bucket.relay.close_links()
    wait_until(lambda: "waiting for s3://" in run.output, "the bucket is named")

    def interrupt():
        if "Once it is back: volery resume" not in run.output:
            run.process.send_signal(signal.SIGINT)
        return run.process.poll() is not None

    wait_until(interrupt, "it has ended", pause=3)
    assert ("Once it is back" in run.output, "Traceback" in run.output) == (True, False)


def test_another_hosts_lease_holds_for_as_long_as_it_is_renewed(bucket, monkeypatch):
    folder = RunFolder.at(bucket.path / "run")
    with lease.hold(folder) as first:
        monkeypatch.setattr(lease.socket, "gethostname", lambda: "another-host")
        assert lease.live_holder(folder)
        with pytest.raises(lease.InUse, match="in use"), lease.hold(folder):
            pass
        monkeypatch.setattr(lease, "EXPIRY_SECONDS", 0.0)
        with lease.hold(folder) as second:
            assert (first.held, second.held) == (False, True)


def test_a_run_can_be_copied_between_a_disk_and_a_bucket(bucket, tmp_path):
    bucket.upload(FORMAT_1, "run")
    steps = api.resume(shutil.copytree(FORMAT_1, tmp_path / "old"), runtime="inline").env_steps + 30
    assert api.resume(bucket.path / "run", steps=steps, runtime="inline").env_steps == steps
    log = RunFolder.at(bucket.path / "run").shard_log(1, 0)
    last = [file for file in log.iterdir() if file.name.endswith(".log")][-1]
    whole = last.read_bytes()
    last.write(whole[:10])
    for start, end in (10, 40), (20, 30), (40, None):  # as a run that is killed leaves them
        bucket.put(f"{last.path.key}.part-{start:015d}", whole[start:end])

    rows, metrics = ReportedRun.read(RunFolder.at(bucket.path / "run"), "").rows, bucket.contents()["run/metrics.jsonl"]
    bucket.put("run/metrics.jsonl", metrics[:40])
    bucket.put(f"run/metrics.jsonl.part-{40:015d}", metrics[40:])

    bucket.download("run", copy := tmp_path / "copy")
    assert ReportedRun.read(RunFolder.at(copy), "").rows == rows != []
    (part := next(copy.rglob("*.log.part-000000000000010"))).rename(tmp_path / "aside")
    with pytest.raises(UserError, match="from byte 10 is missing"):
        api.resume(copy, steps=steps + 10, runtime="inline")
    (tmp_path / "aside").rename(part)
    assert api.resume(copy, steps=steps + 10, runtime="inline").env_steps == steps + 10
    assert Manifest.read(RunFolder.at(copy)).lost_steps == 0
    assert not list(copy.rglob("*.part-*"))
