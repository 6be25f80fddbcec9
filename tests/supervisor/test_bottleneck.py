from fractions import Fraction

from volery.common.pacing import Pacing
from volery.supervisor.bottleneck import ACTORS, LEARNER, TURNS, for_pacing


def test_advice_names_only_settings_that_the_run_has():
    ratio, rounds, offline = Pacing(100, 10, Fraction(1), 8), Pacing.rounds(100, 10), Pacing.offline(100, 8)
    assert [for_pacing(verdict, ratio) for verdict in (LEARNER, TURNS)] == [LEARNER, TURNS]
    assert for_pacing(ACTORS, rounds) == ACTORS
    for pacing in rounds, offline:
        for verdict in LEARNER, TURNS:
            part, advice = for_pacing(verdict, pacing)
            assert (part, "updates-per-step" in advice, "max-lag" in advice) == ("learner", False, False)
