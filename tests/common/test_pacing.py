from fractions import Fraction

from hypothesis import given
from hypothesis import strategies as st

from volery.common.pacing import Pacing

ratios = st.fractions(Fraction(1, 50), 20, max_denominator=50)
pacings = st.builds(Pacing, st.just(10**9), st.integers(0, 100), ratios, st.integers(0, 300))


def test_worked_by_hand():
    pacing = Pacing(total_steps=1000, warmup_steps=100, updates_per_step=Fraction("0.1"), max_lag=4)
    assert [pacing.updates_due(steps) for steps in (0, 100, 109, 110, 1000)] == [0, 0, 0, 1, 90]
    assert [pacing.steps_allowed(updates) for updates in (0, 1, 89)] == [150, 160, 1000]


@given(pacings, st.integers(0, 5000))
def test_the_last_allowed_step_is_within_the_lag_and_the_next_is_not(pacing, published):
    allowed = pacing.steps_allowed(published)
    assert pacing.updates_due(allowed - 1) <= published + pacing.max_lag < pacing.updates_due(allowed)


@given(pacings, st.integers(0, 5000))
def test_a_learner_that_has_caught_up_always_allows_another_step(pacing, steps):
    assert pacing.steps_allowed(pacing.updates_due(steps)) > steps


@given(pacings, st.integers(100, 5000), st.integers(0, 300), st.integers(1, 100))
def test_no_update_is_due_until_replay_is_refilled(pacing, steps, backlog, missing):
    updates = max(0, pacing.updates_due(steps) - backlog)
    refilling = pacing.refilling(steps, updates, missing)
    assert refilling.updates_due(steps + missing) <= updates
    assert refilling.updates_due(steps + missing + 2 + int(1 / pacing.updates_per_step)) > updates
    assert refilling.steps_allowed(updates) > steps + missing
