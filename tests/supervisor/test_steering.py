"""Callbacks, curricula, the rules that end a run, kept policies, and envs that are made in Python."""

import json
import signal
import sys
import threading
from functools import partial

import numpy as np
import pytest
from audit import all_samples, stored_shards
from inline import TINY, train_counting
from steered_envs import Dial

import volery
from volery.cli.main import main
from volery.common.python_objects import describe_object
from volery.config.stop import StopConfig
from volery.runs.folder import RunFolder
from volery.runs.history import Score, read_rows, scores_in
from volery.runs.policies import read_policy
from volery.runs.status import read_status
from volery.supervisor.evaluations import rules_met

DIAL = "steered_envs:Dial"
train_dial = partial(train_counting, env=DIAL, actors={"count": 1, "max_lag": 4}, learner={"capture": False})


def rewards_in(run, scratch):
    return all_samples(stored_shards(run, scratch))["reward"]


@pytest.mark.parametrize(
    ("rules", "means", "met"),
    [
        ({"return": 5}, [9, 4], []),
        ({"return": 5}, [0, 4, 5], ["stop.return"]),
        ({"success_rate": 0.5}, [0, 5], ["stop.success_rate"]),
        ({"patience": 2}, [9, 1, 3, 2], []),
        ({"patience": 2}, [9, 1, 3, 2, 3], ["stop.patience"]),
    ],
)
def test_the_rules_ignore_the_first_policy(rules, means, met):
    scores = [Score(updates, updates, mean, 0, 1, mean / 10) for updates, mean in enumerate(means)]
    assert list(rules_met(StopConfig(**rules), scores)) == met


def test_the_same_weights_count_once_towards_patience():
    scores = [Score(steps, updates, 1, 0, 1, None) for steps, updates in enumerate([1, 1, 1, 2])]
    assert [list(rules_met(StopConfig(patience=count), scores)) for count in (1, 2)] == [["stop.patience"], []]


def test_a_lambda_may_use_a_variable_that_is_assigned_later():
    before = describe_object(make := lambda: Dial(level))
    level = 3
    assert describe_object(make) != before


def test_lambdas_are_told_apart_by_their_code_and_their_values():
    def made(level):
        return lambda: Dial(level)

    found = [repr(describe_object(each)) for each in (made(1), made(1), made(2), partial(Dial, 1), partial(Dial, 2))]
    assert (found[0] == found[1], len(set(found))) == (True, 4)


@pytest.mark.slow
def test_a_script_s_env_can_be_replaced_and_a_fatal_value_forgotten(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys.modules["__main__"], "make", lambda: Dial(1), raising=False)
    with pytest.raises(volery.RunFailed):
        train_dial(
            tmp_path,
            200,
            env="__main__:make",
            callback=lambda run: run.set_env(**{"delay": -1} if run.status.env_values else {"level": 3}),
            recovery={"max_repeats": 2},
        )
    assert "resume with --forget-env-values" in capsys.readouterr().err
    monkeypatch.undo()
    status = volery.resume(tmp_path, env=lambda: Dial(2), callback=None, forget_env_values=True)
    assert (status.state, status.episode_return, status.env_values) == ("finished", 2, {})
    (config := tmp_path / "config.toml").write_text(config.read_text().replace("track = []", 'track = ["wandb"]'))
    with pytest.raises(volery.UserError, match="tracked in wandb, but not by you"):
        volery.resume(tmp_path, env=Dial)


@pytest.mark.slow
@pytest.mark.parametrize("colocate", [False, True])
def test_a_rule_finishes_a_run_which_goes_on_only_if_the_rule_changes(colocate, tmp_path, capsys):
    settings = {"eval": {"every": 50, "episodes": 1}, "actors": {"count": 1, "colocate": colocate, "max_lag": 4}}
    status = train_dial(tmp_path, 10_000, stop={"patience": 2}, checkpoint={"policy_every": 60}, **settings)
    assert (status.state, status.stop_reason, 150 <= status.env_steps < 300) == ("finished", "stop.patience", True)
    scores = scores_in(read_rows(RunFolder(tmp_path).metrics))
    assert (len(scores), scores[0][:2], scores[-1].updates) == (5, (0, 0), status.updates)
    assert [read_policy(tmp_path / "policy" / f"{steps}.safetensors")[0].updates for steps in (0, 60, 120)] == [
        0,
        40,
        100,
    ]
    assert volery.evaluate(tmp_path, policy=120).updates == 100

    assert volery.resume(tmp_path).env_steps == status.env_steps
    assert "change --stop.patience" in capsys.readouterr().out
    assert volery.resume(tmp_path, eval={"episodes": 2}).updates == status.updates
    assert main(["resume", str(tmp_path), "--stop.patience", "none", "--stop.seconds", "1e-3"]) == 0
    assert read_status(RunFolder(tmp_path)).stop_reason == "stop.seconds"
    status = volery.resume(tmp_path, steps=400, stop={"seconds": None})
    assert (status.state, status.stop_reason, status.env_steps) == ("finished", None, 400)
    assert {file.stem for file in (tmp_path / "policy").iterdir()} == {"latest", "best", *map(str, range(0, 400, 60))}


@pytest.mark.slow
@pytest.mark.parametrize("colocate", [False, True])
def test_a_callback_changes_the_envs_saves_the_policy_and_stops(colocate, tmp_path):
    run, seen = tmp_path / "run", []

    def steer(run):
        seen.append((run.status.state, run.status.env_steps, run.metrics["env_steps"]))
        if run.status.env_steps >= 40:
            run.set_env(level=np.float32(7))
        if run.status.episode_return == 7 and run.status.is_live:
            run.save_policy(tmp_path / "saved.safetensors")
            run.stop()

    actors = {"count": 1, "envs": 2, "colocate": colocate, "max_lag": 4}
    status = train_dial(run, 2000, callback=steer, actors=actors, eval={"every": 50, "episodes": 1})
    assert (status.state, status.stop_reason, status.env_values) == ("stopped", "callback", {"level": 7})
    assert status.eval_return == 0, "evaluation keeps the task as it is"
    assert (seen[-1][0], all(steps == recorded for _, steps, recorded in seen)) == ("stopped", True)
    assert 100 <= read_policy(tmp_path / "saved.safetensors")[0].updates <= status.updates
    assert "the envs have level = 7.0 from about step" in (run / "logs" / "supervisor.log").read_text()
    unchanged = np.count_nonzero(rewards_in(run, tmp_path) == 0)
    assert 40 <= unchanged < 100

    with pytest.raises(volery.UserError, match=r"volery.resume\(run, callback=...\)"):
        volery.resume(run)
    volery.resume(run, callback="none", steps=status.env_steps + 20)
    assert np.count_nonzero(rewards_in(run, tmp_path) == 0) == unchanged


@pytest.mark.slow
@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda run: 1 / 0, r"the callback raised ZeroDivisionError(.|\n)*1 / 0"),
        (lambda run: run.set_env(levl=1), "has no attribute levl. Did you mean level?"),
        (lambda run: run.set_env(level=object()), "set_env takes finite numbers"),
    ],
)
def test_a_callback_s_error_ends_the_run_with_a_checkpoint(act, message, tmp_path):
    with pytest.raises(volery.RunFailed, match=message):
        train_dial(tmp_path, 1000, callback=lambda run: run.status.updates and act(run))
    status = read_status(RunFolder(tmp_path))
    assert (status.state, read_policy(tmp_path / "policy" / "latest.safetensors")[0].updates) == (
        "failed",
        status.updates,
    )
    assert volery.resume(tmp_path, steps=100, callback=None).state == "finished"


@pytest.mark.slow
def test_training_goes_on_while_a_callback_waits(tmp_path):
    calls, pause = [], threading.Event()

    def wait_for_the_end(run):
        calls.append(run.status.state)
        while (
            read_status(RunFolder(tmp_path)).env_steps < 200
            and not (tmp_path / "policy" / "latest.safetensors").exists()
        ):
            pause.wait(0.05)

    assert train_dial(tmp_path, 200, callback=wait_for_the_end).state == "finished"
    assert (len(calls) <= 4, calls[-1]) == (True, "finished")


@pytest.mark.slow
def test_on_ray_new_actors_and_a_resume_keep_the_curriculum(tmp_path, start):
    algo = [f"--algo.{key}={value}" for key, value in (TINY | {"updates_per_step": 0.1}).items()]
    flags = "--env", DIAL, "--env-kwargs", '{"delay": 0.005}', "--actors.count", 1, "--eval.every", 0, *algo
    folder = tmp_path / "run"
    run = start(folder, "train", "ddpg", *flags, "--callback", "steered_envs:raise_level", "--run-dir", folder)
    run.wait_for(lambda status: status.env_values and status.episode_return == 7, "the change")
    before = run.status().env_steps
    actor = run.signal_role(signal.SIGKILL, "actor")
    assert main(["scale", str(folder), "2"]) == 0
    run.wait_for_replacement(actor, "actor")
    steps = run.wait_for_progress().env_steps
    run.close()
    status = volery.resume(folder, runtime="inline", steps=steps + 600, callback=None)
    samples = all_samples(stored_shards(folder, tmp_path))
    assert status.env_values == {"level": 7}
    assert 30 <= np.count_nonzero(samples["reward"] == 0) <= before - 100
    assert np.count_nonzero(samples["obs"][:, 0] != samples["reward"]) <= 1, "new envs have it before their first reset"


@pytest.mark.slow
@pytest.mark.usefixtures("forked_python")
def test_on_ray_a_closure_is_an_env_and_must_be_given_again(tmp_path):
    class Doubled(Dial):
        def step(self, action):
            obs, reward, *rest = super().step(action)
            return obs, 2 * reward, *rest

    level, other = 4, {"env": lambda: Doubled(10), "every": 40, "episodes": 1}
    status = train_dial(tmp_path, 10**6, env=lambda: Doubled(level), runtime="ray", eval=other, stop={"return": 20})
    assert (status.state, status.stop_reason, status.episode_return, status.eval_return) == (
        "finished",
        "stop.return",
        8,
        20,
    )
    assert not [file for file in tmp_path.rglob("*") if file.is_file() and b"cloudpickle" in file.read_bytes()]
    with pytest.raises(volery.UserError, match=r"not stored with a run.\nGive it again.*resume\(run, env=...\)"):
        volery.resume(tmp_path)
    again = {"runtime": "inline", "steps": status.env_steps + 100, "stop.return": None, "eval": other}
    assert volery.resume(tmp_path, env=partial(Doubled, 1), **again).episode_return == 2
    assert volery.evaluate(tmp_path, lambda: Dial(3), episodes=2).returns == [3, 3]
    lock = threading.Lock()
    with pytest.raises(volery.UserError, match="cannot be sent to Ray's processes"):
        volery.train("ddpg", lambda: lock and Dial(), run_dir=tmp_path / "no", actors={"count": 1})


@pytest.mark.slow
def test_evaluation_elsewhere_and_of_exports(tmp_path, capsys):
    run, settings = tmp_path / "run", {"every": 30, "episodes": 2, "env_kwargs": {"level": 5}, "video": "all"}
    status = train_dial(run, 40, env_kwargs={"level": 1}, eval=settings, seed=3)
    assert (status.episode_return, status.eval_return, volery.evaluate(run).mean_return) == (1, 5, 5)
    assert {"0.mp4", "40.mp4"} <= {file.name for file in (run / "videos").iterdir()}
    export = tmp_path / "policy.safetensors"
    assert main(["export", str(run), "--out", str(export)]) == 0
    source = {
        "run": "run",
        "seed": 3,
        "env_steps": 40,
        "score": 5,
        "episodes": 2,
        "evaluation": {"env_kwargs": {"level": "***"}},
    }
    assert json.loads((tmp_path / "policy.json").read_text())["source"] == source
    assert main(["eval", str(export)]) == 2
    assert "whose values an export does not hold" in capsys.readouterr().err
    assert volery.evaluate(export, env_kwargs={"level": 9}).mean_return == 9
    for path in run, export:
        with pytest.raises(volery.UserError, match="Pendulum-v1 does not have the spaces"):
            volery.evaluate(path, "Pendulum-v1")
    with pytest.raises(volery.UserError, match="evaluation's environment, Pendulum-v1, does not have the spaces"):
        train_dial(tmp_path / "no", 40, eval={"env": "Pendulum-v1"})


@pytest.mark.slow
def test_an_onnx_export_scores_as_its_run_and_sampled_actions_differ(tmp_path):
    run, export = tmp_path / "run", tmp_path / "policy.onnx"
    train_counting(run, 30, env="toy_envs:Target", pixels={"stack": 2})
    assert main(["export", str(run), "--out", str(export)]) == 0
    plain, sampled = (volery.evaluate(run, episodes=3, stochastic=flag).returns for flag in (False, True))
    assert volery.evaluate(export, episodes=3).returns == pytest.approx(plain, abs=1e-4)
    assert plain != sampled == volery.evaluate(run, episodes=3, stochastic=True).returns
    assert main(["eval", str(export), "--stochastic"]) == 2
