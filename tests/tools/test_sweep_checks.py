"""Checking a sweep: no folder holds up the others, and nothing is made twice."""

import os
import shutil

import gymnasium as gym
import pytest

from volery.actors.env_factory import EnvFactory, caching_probes
from volery.common import machine
from volery.common.errors import RunFailed, UserError
from volery.config.memory.estimate import MemoryEstimator
from volery.runs.experiments import new_experiment
from volery.tools.sweep import sweep as sweeping
from volery.tools.sweep.runs import SweepRun


@pytest.fixture
def sweep(tmp_path, monkeypatch):
    """Gives the names of the runs that it would start."""
    started = []

    def start(run):
        started.append(run.name)
        run.folder_error = "not really started"

    def sweep(grid, parallel=1):
        (file := tmp_path / "s.toml").write_text(f"algorithm = 'sac'\nenv = 'Pendulum-v1'\n[grid]\n{grid}")
        with pytest.raises(RunFailed):
            sweeping.sweep(file, str(tmp_path / "runs"), parallel)
        return started

    monkeypatch.setattr(SweepRun, "start", start)
    return sweep


def test_a_damaged_folder_fails_only_its_own_run_of_a_sweep(sweep, tmp_path, capsys):
    (damaged := tmp_path / "runs" / "seed=0").mkdir(parents=True)
    (damaged / "manifest.json").touch()
    os.mkfifo(shutil.copytree(damaged, damaged.with_name("seed=1")) / "output.log")
    assert sweep("seed = [0, 1, 2]") == ["seed=2"]
    errors = capsys.readouterr().err
    assert "runs/seed=0/manifest.json is damaged" in errors
    assert "output.log is not a regular file" in errors


def test_a_sweep_makes_each_distinct_environment_once(sweep, monkeypatch):
    made, make = [], gym.make
    monkeypatch.setattr(gym, "make", lambda name, **kwargs: made.append(kwargs["g"]) or make(name, **kwargs))
    assert len(sweep("env_kwargs.g = [1, 2]\nalgo.batch_size = [8, 16]\npixels.stack = [1, 2]")) == 8
    assert sorted(made) == [1, 2]


def test_an_environment_that_is_not_made_again_is_still_read_by_its_own_settings():
    with caching_probes():
        settings = {"algorithm": "sac", "env": "Pendulum-v1", "runtime": "inline"}
        assert [new_experiment(settings | {"pixels.stack": n}).env_factory.probe().spec.stack for n in (1, 2)] == [1, 2]
        with pytest.raises(UserError, match="nowhere"):
            EnvFactory("nowhere:make").probe()


def test_runs_that_fit_only_one_at_a_time_are_not_started_together(sweep, monkeypatch):
    monkeypatch.setattr(MemoryEstimator, "estimate", MemoryEstimator.upper_bound)
    monkeypatch.setattr(machine, "resident_bytes", lambda: 0)
    one = MemoryEstimator().upper_bound(new_experiment({"algorithm": "sac", "env": "Pendulum-v1", "actors.count": 1}))
    monkeypatch.setattr(machine, "memory_bytes", lambda: int(2.5 * one.bytes))
    with pytest.raises(UserError, match=r"3 of these runs at a time .*\nLower --parallel to 2"):
        sweep("seed = [0, 1, 2]", parallel=8)
    assert len(sweep("seed = [0, 1, 2]", parallel=2)) == 3
