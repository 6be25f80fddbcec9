"""Promise 4: a run makes progress, says who is waiting for whom, or exits non-zero with the cause."""

import contextlib
import signal
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest
from audit import all_samples, assert_each_step_once, stored_shards
from inline import train_counting
from processes import SOAK, TINY, command_environment, counting, require_namespaces, wait_until
from processes import volery as command

import volery
from volery.runs.folder import RunFolder
from volery.runs.manifest import Manifest
from volery.runs.policies import read_policy
from volery.runs.status import read_status


@pytest.mark.slow
def test_a_fault_that_repeats_ends_the_run_with_the_user_s_traceback(start, tmp_path):
    folder = tmp_path / "run"
    arguments = (*counting(fault="raise", at=1), "--run-dir", folder, "--recovery.max-repeats", 2, "--actors.count", 1)
    run = start(folder, "train", "sac", *arguments)
    status = run.finish(exit_status=1)
    assert status.state == "failed"
    for text in run.output, status.error:
        assert "actor 0 failed 2 times with no progress in between" in text
        assert "toy_envs.py" in text
        assert "ZeroDivisionError: the simulator broke" in text


@pytest.mark.slow
def test_faults_with_progress_in_between_do_not_end_the_run(tmp_path):
    status = train_counting(tmp_path, 1000, env_kwargs={"fault": "raise", "at": 150}, actors={"count": 1})
    assert (status.state, status.env_steps, status.updates) == ("finished", 1000, 980)
    assert sum(role.restarts for role in status.roles) > 4


@pytest.mark.slow
def test_a_paused_learner_or_shard_holds_the_actors_back_and_is_named(start, tmp_path):
    folder, ledger = tmp_path / "run", tmp_path / "ledger"
    ledger.mkdir()
    layout = ("--steps", 10**6, "--algo.warmup-steps", 100, "--eval.every", 0, "--actors.max-lag", 100, *TINY)
    run = start(folder, "train", "ddpg", *counting(ledger=ledger), "--run-dir", folder, *layout)
    for role, awaited in ("learner", "learner"), ("shard", "replay"):
        run.wait_for_progress()
        paused = run.signal_role(signal.SIGSTOP, role)
        run.wait_for(lambda now: now.steps_per_second == 0, "ten seconds have passed without a step")
        status = run.status()
        taken = sum(len(path.read_text().split()) for path in ledger.iterdir())
        assert taken <= 100 + status.updates + 101, "nothing is collected that would have to queue"
        assert status.bottleneck == awaited
        assert awaited in {other.waiting_on for other in status.roles if other.role != role}
        paused.resume()
    assert not any(role.restarts for role in run.wait_for_progress().roles)


@pytest.mark.slow
def test_a_slow_learner_environment_and_shard_are_each_named_as_the_bottleneck(start, tmp_path):
    folder, delay = tmp_path / "run", tmp_path / "delay"
    settings = ("--steps", "1e6", "--algo.warmup-steps", 50, "--actors.count", 1, "--eval.every", 0)
    run = start(folder, "train", "sac", *counting(delay_file=delay), "--run-dir", folder, *settings)

    def assert_verdict(part, setting, meanwhile=lambda: None):
        status = run.wait_for(lambda now: meanwhile() or (now.bottleneck == part and setting in now.advice), part)
        assert status.steps_per_second > 0 or status.updates_per_second > 0, "slow, and not stopped"
        return status

    def stutter(shard):
        shard.suspend()
        time.sleep(3)
        shard.resume()

    run.wait_for_progress()
    status = assert_verdict("learner", "--learner.threads")  # networks of the usual size, and an env that costs nothing
    assert f"learner ({status.advice})" in command("status", folder).stdout
    assert run.scrape()["volery_bottleneck", status.advice, "learner"] == 1
    run.wait_for(lambda _: 0 < run.scrape()["volery_weight_lag_updates",] <= 256, "weights are seen to trail")
    shard = psutil.Process(run.role("shard").pid)
    assert_verdict("replay", "--replay.shards", lambda: stutter(shard))
    delay.write_text("0.5")
    assert_verdict("actors", "--actors.count")


@pytest.mark.slow
def test_a_slow_environment_and_waiting_for_it_are_not_hangs(start, tmp_path):
    folder = tmp_path / "run"
    # The learner waits twelve seconds for the warm-up. A busy machine can hold up any process for a few.
    settings = ("--steps", 28, "--algo.warmup-steps", 24, "--recovery.hang-seconds", 10, "--eval.every", 0, *TINY)
    status = start(folder, "train", "sac", *counting(delay=1), "--run-dir", folder, *settings).finish()
    assert (status.updates, [role.last_fault for role in status.roles if role.restarts]) == (4, [])


@pytest.mark.slow
def test_an_inline_run_says_which_role_does_not_return(start, tmp_path):
    folder = tmp_path / "run"
    settings = ("--runtime", "inline", "--recovery.hang-seconds", 1, "--run-dir", folder, *TINY)
    run = start(folder, "train", "sac", *counting(fault="hang", at=5), *settings)
    wait_until(lambda: "actor-0 has not returned" in run.output, "the hang is reported")
    assert "toy_envs.py" in run.output, "with the place where it hangs"


@pytest.mark.parametrize("fault", ["nan", "inf_reward", "shape"])
def test_bad_numbers_are_counted_named_and_never_stored(fault, tmp_path, capsys):
    env_kwargs = {"fault": fault, "at": 0, "every": 50, "endless": True}
    status = train_counting(tmp_path / "run", 490, env_kwargs=env_kwargs, actors={"count": 1}, algo={"n_step": 3})
    assert (status.state, status.env_steps, status.bad_steps) == ("finished", 490, 9)
    assert "actor 0: toy_envs:Counting-v0, env 0, step 50 of its episode" in capsys.readouterr().err
    samples = all_samples(stored_shards(tmp_path / "run", tmp_path))
    assert sum(assert_each_step_once(samples, from_start=False).values()) == 490
    assert samples["next_obs"][:, 2].max() == 49
    assert (samples["next_obs"][:, 1] == samples["obs"][:, 1]).all()
    assert (samples["discount"] > 0).all(), "a cut episode is truncated, and bootstraps"


def test_constant_bad_numbers_fail_the_run(tmp_path):
    with pytest.raises(volery.RunFailed, match="obs holds a NaN"):
        train_counting(tmp_path, 500, env_kwargs={"fault": "nan", "every": 1})
    assert read_status(RunFolder.at(tmp_path)).state == "failed"


@pytest.mark.slow
def test_a_loss_that_stays_non_finite_fails_the_run_and_spoils_no_file(tmp_path):
    settings = {"checkpoint": {"every_seconds": 0.01}, "recovery": {"max_repeats": 2}, "actors": {"count": 1}}
    settings["algo"] = {"normalize_rewards": False}
    with pytest.raises(volery.RunFailed, match=r"the learner failed .* is not finite"):
        train_counting(
            tmp_path, 10**5, env_kwargs={"fault": "huge_reward", "every": 3, "at": 0, "after": 600}, **settings
        )
    info, tensors = read_policy(tmp_path / "policy" / "latest.safetensors")
    assert info.updates > 0
    assert all(np.isfinite(tensor).all() for tensor in tensors.values())


@pytest.mark.slow
def test_a_full_disk_ends_the_run_with_that_cause_and_it_resumes_elsewhere(tmp_path):
    require_namespaces("--mount")
    (tmp_path / "small").mkdir()
    settings = ("--runtime", "inline", "--steps", "1e6", "--checkpoint.every-seconds", 0.2, "--algo.warmup-steps", 20)
    train = (
        sys.executable,
        "-m",
        "volery",
        "train",
        "ddpg",
        *counting(),
        *TINY,
        *settings,
        "--algo.updates-per-step",
        0.05,
        "--actors.envs",
        8,
    )
    script = 'mount -t tmpfs -o size=320k x small && { "$@" --run-dir small/run; c=$?; cp -r small/run .; exit $c; }'
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, "sh", *map(str, train)]
    result = subprocess.run(command, cwd=tmp_path, env=command_environment(), capture_output=True, text=True)
    assert (result.returncode, "Traceback" in result.stderr) == (1, False), result.stderr
    assert "No space left on device" in result.stderr
    folder = RunFolder.at(tmp_path / "run")
    last = Manifest.read(folder).checkpoints[-1]
    assert last.damage(folder) is None
    steps = sum(shard.ingest.inserted for shard in stored_shards(folder.path, tmp_path)) + 500
    assert volery.resume(folder.path, steps=steps, eval={"every": 0}).updates == (steps - 20) // 20
    assert sum(assert_each_step_once(all_samples(stored_shards(folder.path, tmp_path))).values()) == steps


@pytest.mark.slow
def test_memory_and_open_files_stay_flat_as_replay_wraps_and_weights_are_published(start, tmp_path):
    folder = tmp_path / "run"
    layout = ("--replay.capacity", 200, "--replay.shards", 2, "--actors.max-lag", 3, "--eval.episodes", 1)
    algo = ("--algo.warmup-steps", 100, "--algo.updates-per-step", 0.25, "--algo.batch-size", 8, "--algo.prioritized")
    run = start(
        folder,
        "train",
        "td3",
        *counting(),
        "--steps",
        "1e6",
        "--run-dir",
        folder,
        *layout,
        *algo,
        "--eval.every",
        200,
        "--checkpoint.every-seconds",
        2,
    )

    def usage(updates):
        """Every update is published, with 270 kB of weights: a process that kept 120 would grow by 32 MB."""
        status = run.wait_for(lambda now: now.updates >= updates and now.eval_return is not None, "it is that far")
        processes = [psutil.Process(role.pid) for role in status.roles]
        processes.append(run.process_with("MemoryStore"))
        return status.updates, [(process.memory_full_info().uss, process.num_fds()) for process in processes]

    updates, early = usage(150 if SOAK else 80)
    versions = 1000 if SOAK else 120  # replay wraps once for every 50
    for (memory, files), (later_memory, later_files) in zip(early, usage(updates + versions)[1], strict=True):
        assert later_memory < memory + 12e6
        assert later_files <= files + 4
    assert sum(path.stat().st_size for path in list(folder.glob("replay/*/*/*")) if path.exists()) < 70_000


@pytest.mark.slow
@pytest.mark.parametrize("victim", ["gcs_server", "everything"])
def test_the_death_of_the_local_ray_ends_the_run(victim, start, tmp_path):
    """Job systems send SIGTERM to every process at once."""
    folder = tmp_path / "run"
    settings = ("--steps", "1e6", "--algo.warmup-steps", 50, "--actors.count", 1, "--eval.every", 0, *TINY)
    run = start(folder, "train", "ddpg", *counting(), "--run-dir", folder, *settings)
    before = run.wait_for_progress()
    head = run.process_with("gcs_server")
    if victim == "everything":
        (supervisor := psutil.Process(before.roles[0].pid)).suspend()  # so that the order of the signals cannot matter
        for process in run.processes():
            with contextlib.suppress(psutil.NoSuchProcess):  # one may end because another has
                process.terminate()
        supervisor.resume()
    else:  # at the worst moment: while the supervisor waits for its answer
        head.suspend()
        run.signal_role(signal.SIGKILL, "actor")
        with contextlib.suppress(AssertionError):
            wait_until(lambda: time.time() - (folder / "status.json").stat().st_mtime > 1, "the supervisor waits", 5)
        head.kill()
    wait_until(lambda: run.process.poll() is not None, "the run ends", 45)
    status = run.finish(exit_status=int(victim != "everything"))
    assert status.state == ("stopped" if victim == "everything" else "failed")
    assert "Ray itself has died" in run.output
    assert len(all_samples(stored_shards(folder, tmp_path))["reward"]) >= before.env_steps
