"""Soft Q imitation learning (Reddy et al., 2020): SAC or DQN, with reward 1 for demonstrated steps and 0 for its
own."""

from typing import Any, Literal

from pydantic import Field

from volery.common.settings import PositiveFraction, Settings
from volery.common.spec import Spec
from volery.learner.imitation.base import ImitationAlgorithm


class SQILConfig(Settings):
    """The settings that SQIL adds to those of its learner."""

    learner: Literal["sac", "dqn"] = "sac"
    """The RL algorithm that trains the policy; its settings apply too. The default is dqn if actions are discrete."""
    demo_share: PositiveFraction = 0.5
    """The fraction of every batch that is drawn from --demos."""
    normalize_rewards: bool = Field(default=False, exclude=True)  # the rewards are already 0 and 1

    @classmethod
    def defaults_for(cls, spec: Spec) -> dict[str, Any]:
        learner_defaults: dict[str, Any] = super().defaults_for(spec)  # type: ignore[misc]
        # The policy's own steps have reward 0 and pile up where it imitates best. At a constant learning rate they
        # would push it away from there again.
        return learner_defaults | {
            "learner": "dqn" if spec.action.discrete else "sac",
            "learning_rate_schedule": "linear",
        }


class SQIL(ImitationAlgorithm):
    """SQIL. It has no logic of its own, because the batch source sets the rewards and mixes the two kinds of step."""

    ImitationConfig = SQILConfig
    capturable = True
    demonstrations = "mixed"
