import re
from fractions import Fraction
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from inline import train_counting

import volery
from volery.config.layers import given_layers, validate
from volery.config.regimes import REGIMES, regime_for
from volery.config.regimes.off_policy import FixedRatio, FreeRunning
from volery.config.regimes.offline import Offline
from volery.config.regimes.on_policy import Asynchronous, OnPolicy

ratios = st.fractions(Fraction(1, 50), 20, max_denominator=50)
regimes = st.builds(FixedRatio, st.just(10**9), st.integers(0, 100), ratios, st.integers(0, 300))


def test_worked_by_hand():
    regime = FixedRatio(total_steps=1000, warmup_steps=100, updates_per_step=Fraction("0.1"), max_lag=4)
    assert [regime.updates_due(steps) for steps in (0, 100, 109, 110, 1000)] == [0, 0, 0, 1, 90]
    assert [regime.steps_allowed(updates) for updates in (0, 1, 89)] == [150, 160, 1000]


@given(regimes, st.integers(0, 5000))
def test_the_last_allowed_step_is_within_the_lag_and_the_next_is_not(regime, published):
    allowed = regime.steps_allowed(published)
    assert regime.updates_due(allowed - 1) <= published + regime.max_lag < regime.updates_due(allowed)


@given(regimes, st.integers(0, 5000))
def test_a_learner_that_has_caught_up_always_allows_another_step(regime, steps):
    assert regime.steps_allowed(regime.updates_due(steps)) > steps


@given(regimes, st.integers(100, 5000), st.integers(0, 300), st.integers(1, 100))
def test_no_update_is_due_until_replay_is_refilled(regime, steps, backlog, missing):
    updates = max(0, regime.updates_due(steps) - backlog)
    refilling = regime.after_replay_loss(steps, updates, missing)
    assert refilling.updates_due(steps + missing) <= updates
    assert refilling.updates_due(steps + missing + 2 + int(1 / regime.updates_per_step)) > updates
    assert refilling.steps_allowed(updates) > steps + missing


def regime_of(algorithm, **settings):
    return regime_for(validate(given_layers({"algorithm": algorithm, "env": "Pendulum-v1", "steps": 640} | settings)))


FIXED, FREE = regime_of("sac", algo={"warmup_steps": 40}), regime_of("sac", actors={"free_running": True})
ON_POLICY, OFFLINE = regime_of("ppo", algo={"round_steps": 64}), regime_of("bc")
ASYNCHRONOUS = regime_of("appo", algo={"round_steps": 64}, actors={"max_lag": 3})


def test_a_late_step_holds_the_asynchronous_regime_to_the_updates_that_may_still_take_it():
    assert [ASYNCHRONOUS.steps_allowed_before_storing(updates) for updates in (0, 2, 9)] == [256, 384, 640]
    assert [each.steps_allowed_before_storing(0) for each in (FIXED, FREE, ON_POLICY)] == [640] * 3


def test_the_config_chooses_the_regime():
    assert type(ASYNCHRONOUS) is Asynchronous
    assert [type(each) for each in (FIXED, FREE, ON_POLICY, OFFLINE)] == [FixedRatio, FreeRunning, OnPolicy, Offline]
    assert type(regime_of("gail", algo={"learner": "ppo"})) is OnPolicy
    assert type(regime_of("gail", algo={"learner": "sac"})) is FixedRatio


@pytest.mark.parametrize(("regime", "steps", "updates"), [(FIXED, 640, 600), (ON_POLICY, 640, 10), (OFFLINE, 0, 640)])
def test_a_run_is_complete_with_every_step_and_update(regime, steps, updates):
    assert regime.is_complete(steps, updates)
    assert not regime.is_complete(steps, updates - 1)
    assert not regime.is_complete(steps - 1, updates)
    assert regime.position(steps, updates) == 640


def test_free_running_waits_for_no_update():
    assert FREE.steps_allowed(None) == 640
    assert (FREE.is_complete(639, 600), FREE.is_complete(640, 0)) == (False, True)


@pytest.mark.parametrize(
    ("regime", "published", "allowed"),
    [
        (FIXED, (5, 2), [(5, 2), (5, 3), (6, 1), (6, 2)]),
        (FIXED, None, []),
        (FREE, None, [(5, 1), (5, 2), (5, 3), (6, 1), (6, 2)]),
        (ON_POLICY, (5, 2), [(5, 2), (6, 2)]),
        (ON_POLICY, (6, 1), [(6, 2)]),
        (ON_POLICY, None, []),
        (ASYNCHRONOUS, (5, 2), [(5, 2), (5, 3), (6, 2)]),
        (ASYNCHRONOUS, (6, 1), [(6, 2)]),
    ],
)
def test_the_weights_that_may_act_at_step_130(regime, published, allowed):
    versions = (0, 0), (5, 1), (5, 2), (5, 3), (6, 1), (6, 2)  # the learner's incarnation, and its updates
    assert [each for each in versions if each in regime.required_weights(130, published, 2)] == allowed


def test_lost_replay_delays_only_updates_that_sample_it():
    assert [each.after_replay_loss(130, 2, 40) == each for each in (FIXED, ON_POLICY, OFFLINE)] == [False, True, True]


def test_advice_names_only_settings_that_the_run_has():
    assert "updates-per-step" in FIXED.bottlenecks["learner"].advice
    assert "max-lag" in FIXED.bottlenecks["max_lag"].advice
    assert ON_POLICY.bottlenecks["actors"] == FIXED.bottlenecks["actors"]
    for regime in ON_POLICY, OFFLINE:
        for slow_part in "learner", "max_lag":
            part, advice = regime.bottlenecks[slow_part]
            assert (part, "updates-per-step" in advice, "max-lag" in advice) == ("learner", False, False)


def test_other_code_never_asks_which_regime_a_run_has():
    names = "|".join(kind.__name__ for kind in REGIMES)
    asks = re.compile(
        rf"\b({names})\b|\.free_running\b|\.offline\b|isinstance\(.*(OnPolicy|Offline)Config|(get|getattr|hasattr)\(.*round_steps"
    )
    package = Path(volery.__file__).parent
    files = [file for folder in package.iterdir() for file in folder.rglob("*.py")]
    assert package / "learner/learner.py" in files
    knowing = {file.relative_to(package).as_posix() for file in files if asks.search(file.read_text())}
    # The last two read what a run has stored, without its config's classes.
    assert {file for file in knowing if not file.startswith("config/regimes/")} == {
        "runs/status.py",
        "tools/report/settings.py",
    }


@pytest.mark.slow
def test_a_new_regime_takes_a_class_and_a_line(tmp_path, monkeypatch):
    class UpdatesInBursts(FixedRatio):
        def updates_due(self, env_steps):
            return super().updates_due(env_steps) // 25 * 25

    monkeypatch.setattr("volery.config.regimes.REGIMES", [UpdatesInBursts, *REGIMES])
    status = train_counting(tmp_path, 80)  # after a warm-up of 20
    assert (status.state, status.env_steps, status.updates) == ("finished", 80, 50)
