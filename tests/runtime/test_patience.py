from types import SimpleNamespace

import pytest

from volery.runtime import patience


@pytest.mark.parametrize(("in_rounds", "looks"), [(False, 4), (True, 16)])
def test_a_usual_wait_is_looked_at_more_often_in_rounds(in_rounds, looks, monkeypatch):
    now = 0.0
    monkeypatch.setattr(patience, "time", SimpleNamespace(monotonic=lambda: now))
    waiter = patience.Patience(0.15, in_rounds)
    for _ in range(20):
        waiter.pause()
        now += 0.32
        waiter.rewarded()
    assert waiter.pause() == pytest.approx(0.32 / looks, rel=1e-3)
    now += 60
    assert waiter.pause() == 0.15
