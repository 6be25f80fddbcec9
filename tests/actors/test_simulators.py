"""Environments that behave like real simulators train, or end the run with status 1 and the cause."""

import contextlib
import filecmp
import json
from pathlib import Path

import pytest
import torch
from inline import BATCHED, train_briefly
from processes import TINY
from processes import volery as command
from simulators import Keyed

import volery
from volery.cli.main import main

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def with_torch_as_it_was():
    yield
    torch.set_default_dtype(torch.float32)
    torch.set_grad_enabled(True)


def train(folder, habit, algorithm="ppo", **settings):
    kwargs = {"habit": habit} | settings.pop("env_kwargs", {})
    return train_briefly(folder, algorithm, "simulators:Quirky", env_kwargs=kwargs, **settings)


def arguments(folder, habit, *more):
    kwargs = json.dumps({"habit": habit, "folder": str(folder)})
    small = *TINY, "--algo.warmup-steps", 50, "--steps", 100, "--eval.episodes", 2
    return (
        "train",
        "dqn",
        "--env",
        "simulators:Quirky",
        "--env-kwargs",
        kwargs,
        *small,
        "--run-dir",
        folder / "run",
        *more,
    )


@pytest.mark.parametrize("habit", ["doubles", "no_gradients", "gradients", "lists_of_bf16", "forks"])
def test_it_trains_and_its_policy_loads_beside_it(habit, tmp_path):
    status = train(tmp_path, habit)
    assert (status.eval_return, status.bad_steps, sum(role.restarts for role in status.roles)) == (1, 0, 0)
    assert volery.load_policy(tmp_path).act([2.0]) == 2


@pytest.mark.parametrize("algorithm", ["dqn", "ppo"])
def test_autocast_and_inference_mode_change_no_weight(algorithm, tmp_path):
    contexts = {"plain": contextlib.nullcontext(), "cast": torch.autocast("cpu"), "inference": torch.inference_mode()}
    for name, context in contexts.items():
        with context:
            train(tmp_path / name, "none", algorithm, steps=128, eval={"every": 0})
    assert len({(tmp_path / name / "policy" / "latest.safetensors").read_bytes() for name in contexts}) == 1


def test_each_environment_keeps_the_directory_that_it_moved_to(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("VOLERY_RUNS", raising=False)
    status = train(None, "moves")
    assert (status.eval_return, status.run_dir.parent, Path.cwd()) == (1, tmp_path / "runs", tmp_path)
    assert main(["eval", str(status.run_dir.relative_to(tmp_path))]) == 0


def test_so_does_a_module_that_moves_when_it_is_imported(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "assets").mkdir()
    (tmp_path / "assets" / "prize").write_text("3")
    (tmp_path / "moving_module.py").write_text(
        "import os, pathlib, simulators\nos.chdir('assets')\n"
        "def make(): return simulators.Match(prize=float(pathlib.Path('prize').read_text()))\n"
    )
    status = train_briefly("run", "ppo", "moving_module:make")
    assert (status.eval_return, status.run_dir, Path.cwd()) == (3, tmp_path / "run", tmp_path)


def test_one_that_seeds_torch_does_not_reseed_the_learner(tmp_path):
    folders = [train(tmp_path / habit, habit, steps=192).run_dir for habit in ("seeds_torch", "none")]
    assert filecmp.cmp(*(folder / "policy" / "latest.safetensors" for folder in folders), shallow=False)


def test_every_environment_gets_arguments_of_its_own(tmp_path):
    status = train(tmp_path, "none", env_kwargs={"settings": {"prize": 5}})
    assert status.eval_return == 5
    assert "prize" in (tmp_path / "config.toml").read_text()


@pytest.mark.parametrize("habit", ["exits", "exits_when_made"])
def test_sys_exit_is_a_failure_with_its_place(habit, tmp_path, capsys):
    assert main(list(map(str, arguments(tmp_path, habit, "--runtime", "inline", "--recovery.max-repeats", 2)))) == 1
    assert "simulators:Quirky called sys.exit() (simulators.py, line" in capsys.readouterr().err


@pytest.mark.parametrize("kwargs", [{"keys": "enum"}, {"keys": "numpy"}, {"empty": [0]}, {"empty": [0, 2]}])
def test_odd_parts_of_an_observation_work_in_every_command(kwargs, tmp_path):
    assert train_briefly(tmp_path, "dqn", "simulators:Keyed", env_kwargs=kwargs, actors=BATCHED).eval_return == 1
    assert volery.resume(tmp_path, steps=400).eval_return == 1
    assert main(["eval", str(tmp_path)]) == 0
    obs, _ = (env := Keyed(**kwargs)).reset(seed=0)
    assert volery.load_policy(tmp_path).act(obs) == env.answer


def test_a_key_that_cannot_be_stored_is_refused(tmp_path):
    with pytest.raises(volery.UserError, match=r"the key \(0, 1\), which cannot be stored"):
        train_briefly(tmp_path, "dqn", "simulators:Keyed", env_kwargs={"keys": "tuple"})


def test_keys_in_another_order_do_not_swap_a_policy_s_inputs(tmp_path, monkeypatch, capsys):
    assert train_briefly(first := tmp_path / "first", "ppo", "simulators:Keyed").eval_return == 1
    monkeypatch.setenv("REVERSED", "1")
    assert main(["eval", str(first)]) == 0
    assert "mean return 1.00" in capsys.readouterr().out
    assert volery.resume(first, steps=390).eval_return == 1
    assert train_briefly(tmp_path / "next", "ppo", "simulators:Keyed", 10, init_from=first).eval_return == 1


def test_a_child_that_is_left_behind_does_not_keep_the_command_from_ending(tmp_path):
    assert command(*arguments(tmp_path, "leaves_a_child", "--runtime", "inline")).returncode == 0


@pytest.mark.parametrize(("habit", "status"), [("parks", 0), ("parks_beside_a_failure", 1)])
def test_a_slow_close_is_waited_for_however_the_run_ends(habit, status, tmp_path):
    more = ("--actors.count", 2, "--steps", 1e6, "--algo.warmup-steps", 1e5) if status else ()
    result = command(*arguments(tmp_path, habit, "--recovery.hang-seconds", 30, *more))
    assert result.returncode == status, result.stderr
    moved, parked = ({path.name[-1] for path in tmp_path.glob(f"{kind}-*")} for kind in ("moved", "parked"))
    assert parked >= moved >= ({"2"} if status else {"0", "1", "2"}), "the timing trial, the evaluator, and an actor"
