"""Soft Q imitation learning (Reddy et al., 2020): SAC or DQN, paid 1 for demonstrated steps and 0 for its own."""

from typing import Any, Literal

from pydantic import Field

from volery.common.settings import PositiveFraction, Settings
from volery.common.spec import Spec
from volery.learner.imitation.base import ImitationAlgorithm


class SQILConfig(Settings):
    learner: Literal["sac", "dqn"] = "sac"
    """What trains the policy; its settings apply too. By default dqn if actions are discrete."""
    demo_share: PositiveFraction = 0.5
    """The share of every batch that is demonstrated steps."""
    normalize_rewards: bool = Field(default=False, exclude=True)  # they are 0 and 1

    @classmethod
    def defaults_for(cls, spec: Spec) -> dict[str, Any]:
        of_learner: dict[str, Any] = super().defaults_for(spec)  # type: ignore[misc]
        # Its own unpaid steps pile up where it imitates best, and at a constant rate they drive it off again.
        return of_learner | {"learner": "dqn" if spec.action.discrete else "sac", "learning_rate_schedule": "linear"}


class SQIL(ImitationAlgorithm):
    """Replay does it all: it gives the two kinds of step their rewards, and mixes them."""

    ImitationConfig = SQILConfig
    capturable = True
    demonstrations = "mixed"
