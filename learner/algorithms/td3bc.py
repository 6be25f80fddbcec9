"""TD3+BC (Fujimoto and Gu, 2021)."""

from torch import Tensor

from volery.common.settings import NonNegative, with_defaults
from volery.learner.algorithm_config import OfflineConfig
from volery.learner.algorithms.td3 import TD3, TD3Config
from volery.learner.batch import Batch
from volery.learner.losses.offline_rl import cloning_regularized_loss


@with_defaults(policy_learning_rate=3e-4, critic_learning_rate=3e-4, noise_std=0.1, learning_rate_schedule="constant")
class TD3BCConfig(TD3Config, OfflineConfig):
    """The settings of TD3+BC."""

    value_weight: NonNegative = 2.5
    """The paper's alpha: the weight of the critic's value against behaviour cloning. Lower it to stay nearer to the
    data's actions."""


class TD3BC(TD3):
    """TD3, with a behaviour-cloning term in the policy's loss."""

    Config = TD3BCConfig
    capturable = True
    config: TD3BCConfig

    def policy_loss(self, batch: Batch, action: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        data_action = self.policy.actions.to_unit(batch.action)
        loss = cloning_regularized_loss(value, action, data_action, self.config.value_weight)
        return loss, loss.detach()
