"""What the supervisor does differently for the two layouts: actors in their own processes, or one in the learner's."""

from typing import Protocol

from volery.common.messages import LearnerReport
from volery.common.roles import RoleName
from volery.config.regimes import Regime
from volery.config.schema import Config
from volery.supervisor.quotas import StepRate, quota_size


class Layout(Protocol):
    in_learner: tuple[RoleName, ...]
    """The other roles that the learner's process runs."""
    steps_wait_for_ticks: bool
    """Whether a late tick of the supervisor slows the run."""

    def actor_workers(self, actors: int) -> int:
        """How many processes to start for this many actors."""

    def refusal_to_scale(self) -> str | None: ...

    def steps_allowed(self, regime: Regime, learner: LearnerReport | None, oldest_weights: int, actors: int) -> int:
        """How many steps may be allocated in all. Steps of weights with `oldest_weights` updates may still arrive."""

    def quota_size(self, regime: Regime, env_steps: int, actors: int) -> int:
        """The most unused steps that one actor may hold."""


class Distributed:
    """The supervisor keeps the pace, through the actors' quotas."""

    in_learner: tuple[RoleName, ...] = ()
    steps_wait_for_ticks = True

    def __init__(self, config: Config) -> None:
        self._config = config
        self._recent_steps = StepRate(not config.is_deterministic)

    def actor_workers(self, actors: int) -> int:
        return actors

    def refusal_to_scale(self) -> str | None:
        return None if self._config.has_env else "a run without an environment has no actors"

    def steps_allowed(self, regime: Regime, learner: LearnerReport | None, oldest_weights: int, actors: int) -> int:
        allowed = regime.steps_allowed(learner.published if learner else None)
        allowed = min(allowed, regime.steps_allowed_before_storing(oldest_weights))
        if learner and learner.starved_at is not None:  # no window is complete yet, and only more steps can change that
            allowed = max(allowed, learner.starved_at + actors * self._config.actors.envs)
        return min(allowed, regime.total_steps)

    def quota_size(self, regime: Regime, env_steps: int, actors: int) -> int:
        wanted = regime.rollout_steps or self._recent_steps.per_second(env_steps)
        return quota_size(regime.slack_steps, regime.total_steps - env_steps, actors, self._config.actors.envs, wanted)


class Colocated:
    """The learner's process keeps the pace itself, so its quota is all the steps that are left."""

    in_learner: tuple[RoleName, ...] = ("actor", "evaluator")
    steps_wait_for_ticks = False

    def actor_workers(self, actors: int) -> int:
        return 0

    def refusal_to_scale(self) -> str | None:
        return "a colocated run has one actor"

    def steps_allowed(self, regime: Regime, learner: LearnerReport | None, oldest_weights: int, actors: int) -> int:
        return regime.total_steps

    def quota_size(self, regime: Regime, env_steps: int, actors: int) -> int:
        return regime.total_steps - env_steps


def layout_for(config: Config) -> Layout:
    return Colocated() if config.actors.colocate else Distributed(config)
