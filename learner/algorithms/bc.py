"""Behaviour cloning: maximises the likelihood of the demonstrated actions, and uses the environment only to
evaluate."""

from collections.abc import Iterator

from volery.common.settings import Positive, with_defaults, without_settings
from volery.common.spec import Spec
from volery.learner.algorithm_config import REPLAY_SETTINGS, OfflineConfig
from volery.learner.algorithms.base import POLICY_LOSS, Algorithm, Requirements
from volery.learner.backend.backend import Backend
from volery.learner.batch import Batch, Update, UpdateStep
from volery.learner.networks.stochastic import StochasticConfig, StochasticPolicy


@without_settings(*REPLAY_SETTINGS, "discount", "clip_rewards")
@with_defaults(warmup_steps=0, learning_rate_schedule="linear")
class BCConfig(StochasticConfig, OfflineConfig):
    """The settings of behaviour cloning."""

    learning_rate: Positive = 1e-3
    """Adam's learning rate. Lower it if learning is unstable, or raise it if learning is steady but slow."""


class BC(Algorithm):
    """Behaviour cloning: supervised learning of the demonstrated actions."""

    Config = BCConfig
    capturable = True
    metrics = (POLICY_LOSS,)
    policy: StochasticPolicy

    @staticmethod
    def needs(config: BCConfig, spec: Spec) -> Requirements:
        return Requirements(config.window(spec), demonstrations="only")

    @staticmethod
    def make_policy(config: BCConfig, spec: Spec) -> StochasticPolicy:
        return StochasticPolicy(spec, config)

    def __init__(self, config: BCConfig, spec: Spec, backend: Backend) -> None:
        super().__init__(config, spec, backend)
        self.policy = backend.place(self.make_policy(config, spec))
        self.optimizer = backend.optimizer(self.policy, config.scheduled(config.learning_rate))

    def plan(self, updates: int) -> Iterator[UpdateStep]:
        yield self.update

    def update(self, batch: Batch) -> Update:
        self.policy.encoder.observe(batch.obs)
        loss = -self.policy.log_density(batch.obs, batch.action).mean()
        self.optimizer.minimize(loss)
        return Update({"policy_loss": loss.detach()})
