from types import SimpleNamespace

import pytest

from volery.runtime import base


@pytest.mark.parametrize(("takes_turns", "polls"), [(False, 4), (True, 16)])
def test_roles_that_take_turns_poll_more_often_during_a_usual_wait(takes_turns, polls, monkeypatch):
    now = 0.0
    monkeypatch.setattr(base, "time", SimpleNamespace(monotonic=lambda: now))
    backoff = base.Backoff(0.15, takes_turns)
    for _ in range(20):
        backoff.next_delay()
        now += 0.32
        backoff.reset()
    assert backoff.next_delay() == pytest.approx(0.32 / polls, rel=1e-3)
    now += 60
    assert backoff.next_delay() == 0.15
