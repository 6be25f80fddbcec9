"""Promise 2: the updates follow from the steps alone."""

import math
import shutil
from fractions import Fraction

import numpy as np
import pytest
from audit import all_samples, assert_each_step_once, stored_shards
from hypothesis import given, settings
from hypothesis import strategies as st
from inline import train_counting
from processes import SOAK, TINY, at_work, counting, wait_until

from volery.common.chunk import Chunk
from volery.common.files import LocalStorage
from volery.replay_server.log import WriteAheadLog


def assert_lag_bound(samples, ratio, warmup, lag, envs):
    """The k-th step's weights trail a one-process run's by at most the lag, and one vector step for each actor."""
    versions = np.sort(samples["version"])
    due = np.floor(ratio * (np.arange(len(versions)) - warmup - envs))
    assert (versions >= due - lag).all()


@pytest.mark.slow
@settings(max_examples=30 if SOAK else 12)
@given(
    steps=st.integers(1, 150),
    warmup=st.integers(0, 40),
    ratio=st.sampled_from(["0.1", "0.29", "1", "2.5"]),
    actors=st.integers(1, 4),
    envs=st.integers(1, 7),
    shards=st.integers(1, 3),
    lag=st.sampled_from([0, 1, 7, 256]),
    n_step=st.sampled_from([1, 12]),
)
def test_no_setting_deadlocks_or_miscounts(tmp_path_factory, steps, warmup, ratio, actors, envs, shards, lag, n_step):
    folder = tmp_path_factory.mktemp("ratio")
    algo = {"warmup_steps": warmup, "updates_per_step": ratio, "n_step": n_step}
    layout = {"actors": {"count": actors, "envs": envs, "max_lag": lag}, "replay": {"shards": shards, "capacity": 999}}
    status = train_counting(folder / "run", steps, algo=algo, **layout)
    assert (status.state, status.env_steps, status.replay_steps) == ("finished", steps, steps)
    assert status.updates == max(0, math.floor(Fraction(ratio) * (steps - warmup)))
    samples = all_samples(stored_shards(folder / "run", folder))
    assert sum(assert_each_step_once(samples).values()) == steps
    if n_step == 1:  # otherwise steps may be taken to complete the first window
        assert_lag_bound(samples, float(ratio), warmup, lag, actors * envs)


@pytest.mark.slow
@pytest.mark.parametrize(("actors", "shards", "prioritized"), [(1, 1, False)] * SOAK + [(6, 2, True)])
def test_one_and_six_actors_on_ray_give_the_same_updates(actors, shards, prioritized, start, tmp_path):
    folder = tmp_path / "run"
    layout = ("--actors.count", actors, "--actors.envs", 3, "--replay.shards", shards, "--actors.max-lag", 40)
    algo = ("--algo.updates-per-step", 0.7, "--algo.warmup-steps", 100, "--algo.prioritized", prioritized)
    quiet = ("--eval.every", 0)
    steps, updates = (2003, 1332) if SOAK else (803, 492)
    (delay := tmp_path / "delay").write_text("0.3")  # or the first actors could take every step
    task = ("train", "td3", *counting(delay_file=delay), "--steps", steps, "--run-dir", folder)
    run = start(folder, *task, *TINY, *layout, *algo, *quiet)
    run.wait_for(at_work, "every role is at work")
    delay.write_text("0.002")  # so that the status is written several times on the way
    live = []
    wait_until(lambda: live.append(run.status()) or run.process.poll() is not None, "the run ends", 240)
    status = run.finish()
    assert (status.state, status.env_steps, status.replay_steps, status.updates) == ("finished", steps, steps, updates)

    backlogs = [max(0, 7 * (s.env_steps - 100) // 10) - s.updates for s in live if s and 0 < s.updates < updates]
    assert backlogs
    assert 0 <= min(backlogs) <= max(backlogs) <= 41
    samples = all_samples(stored_shards(folder, tmp_path))
    assert len(assert_each_step_once(samples)) == 3 * actors
    assert_lag_bound(samples, 0.7, 100, 40, 3 * actors)


@pytest.mark.slow
def test_published_weights_change_every_actor_s_actions(start, tmp_path):
    """Without noise an action depends on the weights alone, so each actor's must move onto the learned target."""
    folder = tmp_path / "run"
    algo = ("--algo.warmup-steps", 300, "--algo.tau", 0.05, "--algo.width", 64, "--algo.batch-size", 64)
    layout = ("--actors.count", 3, "--actors.envs", 2, "--algo.noise-std", 0, "--eval.every", 0)
    start(
        folder, "train", "td3", "--env", "toy_envs:Target", "--steps", 2000, "--run-dir", folder, *algo, *layout
    ).finish()
    misses = {slot: {"first": [], "last": []} for slot in range(3)}
    for record in WriteAheadLog(
        LocalStorage(shutil.copytree(folder / "replay/1/shard-0", tmp_path / "log")), 10**9
    ).read():
        if isinstance(record, bytes) and record.startswith(b"C"):
            chunk = Chunk.decode(record[1:])
            chose = chunk.rows["obs"][:, 1] == 1
            misses[chunk.slot]["first"] += list(chunk.rows["obs"][chose & (chunk.rows["version"] == 0), 2])
            misses[chunk.slot]["last"] += list(chunk.rows["obs"][chose & (chunk.rows["version"] > 900), 2])
    for found in misses.values():
        assert np.mean(found["last"]) < 0.06 < 0.12 < np.mean(found["first"])


def test_free_running_actors_do_not_wait_and_the_learner_stays_below_the_ratio(tmp_path):
    status = train_counting(tmp_path, 3000, algo={"updates_per_step": 50}, actors={"free_running": True})
    assert (status.state, status.env_steps) == ("finished", 3000)
    assert 0 < status.updates < 3000
