"""A score is that of whole episodes, the same ones for every run, and can be had again."""

import json

import numpy as np
import pytest
from inline import train_briefly

import volery
from volery.actors.env_factory import EnvFactory
from volery.cli.main import main
from volery.config import experiment
from volery.config.resolve import resolve
from volery.runs.policies import read_policy

pytestmark = pytest.mark.slow


def evaluated(capsys, folder, *flags):
    capsys.readouterr()
    status = main(["eval", str(folder), "--json", *flags])
    printed = capsys.readouterr()
    return status, json.loads(printed.out), printed.err


def rows(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def luck(seeds):
    generators = [np.random.default_rng(seed) for seed in seeds]
    return np.mean([(generator.integers(3), generator.normal())[1] for generator in generators])


def test_every_run_closes_on_the_same_episodes_which_did_not_choose_its_best_policy(tmp_path, capsys):
    for algorithm, seed in ("ppo", 0), ("dqn", 1):
        folder, evaluation = tmp_path / algorithm, {"every": 64, "episodes": 5}
        status = train_briefly(folder, algorithm, "simulators:Luck", 512, seed=seed, eval=evaluation)
        assert status.eval_return == pytest.approx(luck(range(5)))
        assert evaluated(capsys, folder)[1]["mean_return"] == pytest.approx(status.eval_return)
        chosen_by = read_policy(folder / "policy" / "best.safetensors")[0].mean_return
        assert chosen_by == pytest.approx(luck(range(10**9, 10**9 + 5)))


def test_eval_repeats_the_score_exactly_when_episodes_run_side_by_side(tmp_path, capsys):
    status = train_briefly(tmp_path, "ppo", "Pendulum-v1", 128, eval={"episodes": 10})
    assert evaluated(capsys, tmp_path)[1]["mean_return"] == status.eval_return


@pytest.mark.parametrize(("env", "count"), [("Counter", 5), ("counters", 1), ("Quirky", 1)])
def test_they_do_so_only_where_that_changes_no_episode(env, count):
    kwargs = {"habit": "none"} if env == "Quirky" else {}
    assert resolve({"algorithm": "ppo", "env": f"simulators:{env}", "env_kwargs": kwargs}).evaluation_envs(5) == count


def test_a_resume_of_a_finished_run_drops_no_setting(tmp_path):
    train_briefly(tmp_path, "ppo", "simulators:Luck", 64, eval={"episodes": 2})
    assert volery.resume(tmp_path, eval={"episodes": 9}).eval_return == pytest.approx(luck(range(9)))
    assert [row["eval_episodes"] for row in rows(tmp_path) if "eval_return" in row] == [2, 2, 9]
    volery.resume(tmp_path, checkpoint={"keep": 7})
    assert {"episodes = 9", "keep = 7"} <= set((tmp_path / "config.toml").read_text().splitlines())
    volery.resume(tmp_path, eval={"max_episode_steps": 5})
    train_briefly(tmp_path, "ppo", "simulators:Luck", 64, eval={}, resume_if_present=True)
    assert {"episodes = 9", "max_episode_steps = 5"} <= set((tmp_path / "config.toml").read_text().splitlines())
    with pytest.raises(volery.UserError, match="cannot apply presets"):
        volery.resume(tmp_path, presets=["mujoco"])


@pytest.mark.parametrize(("env", "nan_at"), [("Counter", 1), ("Counter", 4), ("counters", 4)])
def test_an_episode_that_a_nan_cut_short_is_no_score_anywhere(env, nan_at, tmp_path, capsys):
    kwargs = {"length": 12, "nan_share": 0.3, "nan_at": nan_at}
    settings = {"env_kwargs": kwargs, "eval": {"episodes": 20}, "actors": {"envs": 2}}
    status = train_briefly(run := tmp_path / "run", "ppo", f"simulators:{env}", **settings)
    assert (status.episode_return, status.eval_return) == (-12, None)
    assert status.bad_steps > 0 < status.eval_bad_episodes == rows(run)[-2]["eval_bad_episodes"]
    assert not any("eval_return" in row for row in rows(run))
    assert not (run / "policy" / "best.safetensors").exists()

    ended, result, error = evaluated(capsys, run)
    assert (ended, result["mean_return"], set(result["returns"])) == (1, None, {-12, None})
    assert "there is no score" in error
    assert main(["record", str(run), "--episodes", "20", "--out", str(tmp_path / "demos")]) == 1
    assert main(["status", str(run)]) == main(["report", str(run), "--out", str(tmp_path / "report.html")]) == 0
    assert f"bad steps   {status.bad_steps} " in capsys.readouterr().out
    assert (tmp_path / "report.csv").read_text().splitlines()[1].split(",")[2:4] == ["0", ""]
    assert volery.resume(run, steps=385).bad_steps >= status.bad_steps


def test_an_episode_that_the_default_limit_cuts_off_is_never_passed_off_as_whole(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(experiment, "DEFAULT_MAX_EPISODE_STEPS", 50)
    kwargs = {"length": 60, "terminal": True}
    status = train_briefly(tmp_path, "ppo", "simulators:Counter", 64, env_kwargs=kwargs, eval={"episodes": 2})
    assert (status.eval_return, status.eval_cut_episodes) == (-50, 2)
    assert "2 episodes cut off" in capsys.readouterr().out
    ended, result, error = evaluated(capsys, tmp_path)
    assert (ended, result["cut_episodes"], "--max-episode-steps" in error) == (1, 2, True)
    ended, result, _ = evaluated(capsys, tmp_path, "--max-episode-steps", "100")
    assert (ended, result["mean_return"]) == (0, -60)


@pytest.mark.parametrize(
    ("source", "limit"),
    [
        (EnvFactory("envpool:CliffWalking-v0"), None),
        (EnvFactory("CartPole-v1", {"max_episode_steps": 2**31 - 1}), None),
        (EnvFactory("gymnasium:make_vec", {"id": "Pendulum-v1", "max_episode_steps": 20_000}), 20_000),
    ],
)
def test_the_time_limit_is_read_as_it_is_meant(source, limit):
    assert source.probe().time_limit == limit
