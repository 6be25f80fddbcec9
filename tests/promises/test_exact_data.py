"""Promise 1: a sample is exactly what one environment did in one episode."""

import numpy as np
import pytest
from audit import all_samples, assert_each_step_once, assert_exact, stored_shards
from inline import TINY, train_counting
from processes import SOAK, SUPPORT, wait_until

from volery.common.replay import BatchGroup
from volery.config.resolve import resolve
from volery.learner.trainer import Trainer
from volery.replay_server.samplers import ReplaySampler
from volery.runs.folder import RunFolder
from volery.runs.manifest import Manifest, ManifestFile
from volery.runtime.ray.launcher import ray_session
from volery.supervisor.supervisor import Supervisor


@pytest.mark.slow
@pytest.mark.parametrize(("prioritized", "n_step"), [(False, 1)] * SOAK + [(True, 3)])
@pytest.mark.usefixtures("forked_python")
def test_what_ray_shards_serve_while_their_rings_wrap(prioritized, n_step, tmp_path, monkeypatch):
    monkeypatch.chdir(SUPPORT)
    capacity = 400 if SOAK else 120
    algo = TINY | {"prioritized": prioritized, "n_step": n_step, "updates_per_step": 0.1}
    layout = {
        "actors": {"count": 2, "envs": 3, "max_lag": 10},
        "replay": {"shards": 2, "capacity": capacity},
        "eval": {"every": 0},
    }
    experiment = resolve({"algorithm": "ddpg", "env": "toy_envs:Counting-v0", "steps": 10**6, "algo": algo} | layout)
    folder = RunFolder.at(tmp_path)
    manifest = ManifestFile(folder, Manifest(spec=experiment.spec, shards=2, warmup_steps=20))
    manifest.commit()
    blocks = []
    with ray_session(None) as is_private:
        from volery.runtime.ray.runtime import RayRuntime

        runtime = RayRuntime(experiment, "test", is_private)
        supervisor = Supervisor(experiment, manifest, runtime, epoch=1)
        client = ReplaySampler(runtime.connect, 2, 50, np.random.default_rng(0))

        def sample_as_it_runs():
            supervisor.tick()
            if isinstance(block := client.poll(4, supervisor.shards.directory), BatchGroup):
                blocks.append(block.columns)
            return supervisor.quotas.env_steps > 10 * capacity

        wait_until(sample_as_it_runs, "the rings have wrapped ten times", pause=0.02)
        assert not supervisor.pool.restarts
        assert [stats.held for stats in supervisor.shards.stats] == [capacity // 2] * 2
    samples = {name: np.concatenate([row for block in blocks for row in block[name]]) for name in blocks[0]}
    assert_exact(samples, n_step, may_be_cut=False)
    assert len(set(samples["obs"][:, 0])) == 6, "every env has a seed of its own"
    assert set(samples["next_obs"][:, 2]) == set(range(1, 14))
    assert (len(set(samples["priority"])) > 1) == prioritized


@pytest.mark.slow
@pytest.mark.parametrize("n_step", [1, 4])
@pytest.mark.parametrize("mode", [None, "NEXT_STEP", "SAME_STEP", "DISABLED"])
def test_what_is_stored_and_what_the_algorithm_is_given(mode, n_step, tmp_path, monkeypatch):
    batches, update = [], Trainer.update
    monkeypatch.setattr(
        Trainer, "update", lambda self, batch, *rest: batches.append(batch) or update(self, batch, *rest)
    )
    env = {"env": "toy_envs:counting_vector", "env_kwargs": {"mode": mode}} if mode else {}
    layout = {"actors": {"count": 2, "envs": 3}, "replay": {"shards": 3, "capacity": 1800}}
    train_counting(tmp_path / "run", 1001, algo={"n_step": n_step, "updates_per_step": 0.1}, **env, **layout)

    shards = stored_shards(tmp_path / "run", tmp_path)
    assert all(shard.ring.held > 200 for shard in shards)
    stored = all_samples(shards)
    assert sum(assert_each_step_once(stored).values()) == 1001
    assert_exact(stored, n_step)
    by_obs = {obs.tobytes(): row for row, obs in enumerate(stored["obs"])}
    assert len(batches) == 98
    for batch in batches:
        rows = [by_obs[obs.tobytes()] for obs in batch.obs["obs"].numpy()]
        for name in "action", "reward", "discount", "next_obs":
            np.testing.assert_array_equal(batch.columns[name], stored[name][rows])


@pytest.mark.slow
def test_an_endless_episode_moves_between_shards(tmp_path):
    settings = {"env_kwargs": {"endless": True}, "actors": {"count": 1}, "replay": {"shards": 3, "capacity": 3000}}
    train_counting(tmp_path / "run", 1500, algo={"n_step": 5, "updates_per_step": 0.01}, **settings)
    shards = stored_shards(tmp_path / "run", tmp_path)
    assert all(430 < shard.ring.held < 570 for shard in shards)
    assert_exact(all_samples(shards), n_step=5, endless=True)
