import json
import os

import pytest

from volery.cli.main import main
from volery.tools.check import findings


@pytest.fixture(autouse=True)
def briefly(monkeypatch):
    monkeypatch.setattr(findings, "_MAX_STEPS", 100)


def check(capsys, env, *flags, runtime="inline", **kwargs):
    status = main(["check", env, "--env-kwargs", json.dumps(kwargs), "--runtime", runtime, *flags])
    return status, "".join(capsys.readouterr())


@pytest.mark.parametrize(
    ("flaw", "status", "cause", "fix"),
    [
        (None, 0, "no problems, no warnings", "algorithms    sac, ddpg, td3, drqv2, ppo, appo, reinforce\n"),
        ("outside", 2, "obs is outside its space: 7 at [1], where the bounds are -1 to 1", "Widen the bounds"),
        ("nan", 2, "at step 3, obs holds a NaN", "Find where"),
        ("reward", 2, "reward is inf", "Find where"),
        ("dtype", 0, "obs is float64, but its space says float32", ".astype(np.float32)"),
        ("unbounded", 2, "needs bounded actions", "finite limits"),
        ("unseeded", 0, "the seed is ignored", "super().reset(seed=seed)"),
        ("endless", 0, "no episode ended in 100 steps", "gymnasium.wrappers:TimeLimit"),
        ("old_reset", 2, "the old Gym API", "returns (observation, info)"),
        ("old_step", 2, "the old Gym API", "terminated, truncated"),
        ("raise", 2, "after 2 steps it raised KeyError: 'joint' (users_envs.py, line", "Fix that line"),
        ("reseeded", 2, "given a seed again it raised RuntimeError: already seeded", "Every evaluation"),
        ("constructor", 2, "cannot be made: OSError: the licence server said no", "users_envs.py, line"),
    ],
)
def test_each_mistake_is_named_once_with_its_fix(flaw, status, cause, fix, capsys):
    ended, printed = check(capsys, "users_envs:Flawed", flaw=flaw)
    assert (ended, cause in printed, fix in printed) == (status, True, True), printed
    assert sum(line.startswith(("problem:", "warning:", "error:")) for line in printed.splitlines()) == bool(flaw)


def test_an_environment_that_can_be_made_only_once(capsys, tmp_path):
    status, printed = check(capsys, "users_envs:Flawed", flaw="once", home=str(tmp_path / "lock"))
    assert (status, "cannot be made again after one was closed: FileExistsError" in printed) == (2, True)


def test_presets_and_settings_are_taken_as_train_takes_them(capsys):
    gail = ("--algorithm", "gail", "--demos", "unread", "--algo.epochs", "4")  # of ppo, as the actions are discrete
    assert check(capsys, "CartPole-v1", *gail)[0] == 0
    status, printed = check(capsys, "CartPole-v1", "--algorithm", "dqn", "--preset", "fast")
    assert (status, "the preset fast is for sac" in printed) == (2, True)
    status, printed = check(capsys, "CartPole-v1", "--algorithm", "dqn", "--algo.epochs", "4")
    assert (status, "dqn has no setting algo.epochs" in printed) == (2, True)


def test_the_fix_for_an_endless_episode_works(capsys):
    wrappers = check(capsys, "users_envs:Flawed", flaw="endless")[1].split("'")[-2]
    printed = check(capsys, "users_envs:Flawed", "--wrappers", wrappers, flaw="endless")[1]
    assert "the time limit is 1,000" in printed
    assert "no problems, no warnings" in printed


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "kwargs", "lines"),
    [
        (
            "CartPole-v1",
            {},
            ["algorithms    dqn, ppo, appo, reinforce\n", "replay        66 bytes a step", "steps/s", "--actors.count"],
        ),
        ("Hopper-v5", {}, ["the time limit is 1,000"]),
        (
            "ALE/Pong-v5",
            {},
            ["obs: 1x84x84 grey image, in stacks of 4", "algorithms    dqn, spr, ppo, appo, reinforce\n"],
        ),
        ("users_envs:flawed_vector", {"mode": "SAME_STEP"}, ["25 ended, after a median of 4 steps"]),
    ],
)
def test_sound_environments_are_described(env, kwargs, lines, capsys):
    status, printed = check(capsys, env, **kwargs)
    assert (status, [line for line in [*lines, "no problems, no warnings"] if line not in printed]) == (0, []), printed


@pytest.mark.slow
def test_what_works_only_in_this_process_is_found_on_a_worker(forked_python, capsys, monkeypatch):
    monkeypatch.chdir(__file__.removesuffix("tools/test_check.py") + "support")
    status, printed = check(capsys, "users_envs:Flawed", runtime="ray", flaw="here", home=os.getpid())
    assert (status, "not in a Ray worker" in printed, "the licence server said no" in printed) == (2, True, True)


def test_its_actions_are_independent_of_the_environment_s_own_draws(capsys):
    assert "rewards       0 to 1" in check(capsys, "simulators:Guess")[1]


def test_info_keys_are_listed_and_held_against_the_settings(capsys):
    status, printed = check(capsys, "users_envs:Flawed", "--info-keys", "steps")
    assert (status, "info          steps, word (no number), is_success" in printed) == (0, True), printed
    status, printed = check(capsys, "users_envs:Flawed", "--info-keys", "stesp,word")
    assert (status, "Did you mean steps?" in printed, "info['word'] is never" in printed) == (2, True, True)
    streams = "--algorithm", "ppo", "--algo.reward-streams", '{"bonus": {}}'
    status, printed = check(capsys, "users_envs:Flawed", *streams)
    assert (status, "name bonus, but no info had it" in printed) == (2, True)


@pytest.mark.parametrize(
    ("declared", "real", "paid", "words"),
    [
        *((mode, mode, 1, "no problems") for mode in ("NextStep", "SameStep", "Disabled")),
        ("NextStep", "SameStep", 1, "its info has a final observation"),
        ("NextStep", "Silent", 1, "has a reward or ends an episode"),
        ("NextStep", "Silent", 0, "gives the next one's first observation"),
        ("NextStep", "Disabled", 0, "only to reset it, ends an episode"),
        ("Disabled", "Silent", 1, "the one that every episode starts with"),
        ("SameStep", "NextStep", 1, 'ended without info["final_obs"]'),
    ],
)
def test_the_declared_autoreset_mode_is_tested(declared, real, paid, words, capsys):
    status, printed = check(capsys, "simulators:Clocks", declared=declared, real=real, paid=paid)
    assert (status, words in printed) == (0 if declared == real else 2, True), printed
