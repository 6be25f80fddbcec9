"""What the release with format 1 wrote. The fixtures are never regenerated: a new format gets its own."""

import json
import shutil
import tomllib
from pathlib import Path

import numpy as np
import pytest
from inline import train_briefly
from stored_envs import Gauge

import volery
from volery.cli.main import main
from volery.config.keys import flatten
from volery.config.resolve import resolve
from volery.config.stored import refuse_contradictions, stored_config
from volery.runs.experiments import job_name

FIXTURES = Path(__file__).parent / "fixtures" / "format-1-more"
EXPECTED = json.loads((FIXTURES / "expected.json").read_text())


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES, tmp_path / "copy"))


def returns(policy, **kwargs):
    env, totals = Gauge(**kwargs), []
    for seed in range(4):
        obs, truncated = env.reset(seed=seed)[0], False
        policy.reset()
        totals.append(0.0)
        while not truncated:
            obs, reward, _, truncated, _ = env.step(policy.act(obs))
            totals[-1] += reward
    return totals


@pytest.mark.slow
@pytest.mark.parametrize("name", EXPECTED["runs"])
def test_a_run_evaluates_the_same_and_goes_on_with_its_stored_settings(name, capsys):
    settings, job, expected = EXPECTED["runs"][name].values()
    assert main(["eval", name, "--episodes", "4", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["returns"] == pytest.approx(expected, rel=1e-4)
    assert job_name(settings) == job

    before = flatten(tomllib.loads(Path(name, "config.toml").read_text()), "")
    for more in 32, 64:  # the second time, this release has written the config
        status = volery.train(**settings | {"steps": settings["steps"] + more}, run_dir=name, resume_if_present=True)
        assert (status.state, status.env_steps) == ("finished", settings["steps"] + more)
    assert sum(role.restarts for role in status.roles) == 0
    assert status.replay_steps == status.env_steps
    after = flatten(tomllib.loads(Path(name, "config.toml").read_text()), "")
    assert {key for key in before if before[key] != after[key]} == {"steps"}
    assert not after.get("algo.normalize_rewards")
    algo = {key: value for key, value in settings["algo"].items() if key != "width"}
    with pytest.raises(volery.UserError, match=r"has algo.width = \d, which cannot become"):
        volery.train(**settings | {"algo": algo}, run_dir=name, resume_if_present=True)


def test_a_run_of_a_preset_that_now_brings_another_is_found_and_kept():
    settings, job = EXPECTED["der"].values()
    stored = stored_config(Path("der.toml"))
    wanted = resolve(settings, stored=stored).config
    refuse_contradictions(stored, wanted)
    assert (wanted.steps, wanted.atari.sticky_actions, job_name(settings)) == (10**7, 0.25, job)


@pytest.mark.parametrize("file", ["recurrent.safetensors", "recurrent.onnx"])
def test_an_export_acts_the_same(file):
    policy = volery.load_policy(file)
    assert policy.action_repeat == 1
    assert returns(policy) == pytest.approx(EXPECTED["runs"]["recurrent"]["returns"])


def test_a_run_s_policy_knows_its_action_repeat():
    assert volery.load_policy("pixels").action_repeat == 2


@pytest.mark.parametrize(
    ("source", "algorithm"), [("rainbow", "dqn"), ("recurrent", "ppo"), ("recurrent.safetensors", "ppo")]
)
def test_a_new_run_starts_from_it(source, algorithm):
    train_briefly("next", algorithm, "stored_envs:Gauge", 2, {"width": 8}, init_from=source, eval={"every": 0})
    np.testing.assert_allclose(returns(volery.load_policy("next")), EXPECTED["runs"][source.split(".")[0]]["returns"])


def test_its_demonstrations_load():
    status = volery.train("bc", "Pendulum-v1", steps=2, demos="demos.safetensors", runtime="inline", eval={"every": 0})
    assert status.updates == 2
