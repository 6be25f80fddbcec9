"""The settings that algorithms share."""

from collections.abc import Collection, Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field
from torch import nn

from volery.common.replay import GoalStrategy, Hindsight, SampleWindow
from volery.common.settings import Count, Positive, PositiveCount, PositiveFraction, UnitInterval
from volery.common.spec import Spec
from volery.learner.backend.backend import Backend, Schedule
from volery.learner.backend.optimizer import Optimizer
from volery.learner.losses.td import CriticDistributions, CriticValues, LossKind
from volery.learner.networks.encoders import EncoderConfig
from volery.learner.networks.privileged import PrivilegedConfig
from volery.learner.networks.q import QConfig
from volery.learner.networks.scaling import RewardScale

_DECAY_FRACTIONS = {"linear": 1, "cooldown": 1 / 3}
"""For each learning-rate schedule, the final fraction of the run over which the rate falls to zero."""


class AlgorithmConfig(EncoderConfig):
    """The base class of every algorithm's settings. Each field is a flag under `--algo.`."""

    default_discriminator_steps: ClassVar[int] = 1
    """The discriminator's gradient steps for each update, when adversarial imitation uses this as its learner."""
    fixed_settings: ClassVar[Mapping[str, Any]] = {}
    """The settings that must have these values, whatever a preset says."""
    policy_settings: ClassVar[Collection[str]] = EncoderConfig.model_fields.keys() - {
        "augment_targets",
        "augment_acting",
    }
    """The settings added by this class that shape the policy. `init_from` carries them over."""
    critic_settings: ClassVar[Collection[str]] = ()
    """The settings added by this class that shape the other networks. `init_from` carries them over with those."""

    updates_per_step: Annotated[float, Field(ge=1e-9, le=1e6)] = 1.0
    """Gradient updates per env step after the warm-up (the update-to-data ratio), however many actors there are. Raise
    it to learn more from each step, or lower it to run faster."""
    warmup_steps: Count = 1_000
    """Env steps collected before the first update (also called learning starts). Their actions are random, unless the
    run has --init-from."""
    batch_size: Annotated[PositiveCount, Field(le=1 << 20)] = 256
    """Samples in each gradient step (the minibatch size). With images, the default is 256 for ppo and appo, and 64
    for sac, ddpg and td3."""
    discount: UnitInterval = 0.99
    """The discount factor gamma. Rewards count for about 1 / (1 - gamma) steps, so raise it if they come long after the
    actions that earn them."""
    n_step: Annotated[PositiveCount, Field(le=1_000)] = 1
    """The length of n-step returns: how many rewards are summed before bootstrapping from a value. Raise it to spread
    delayed rewards faster, at the cost of some off-policy bias."""
    clip_rewards: bool = False
    """Learn from rewards clipped to ±1. Replay and all reports keep the raw rewards."""
    prioritized: bool = False
    """Use prioritised replay: steps with a larger TD error are sampled more often."""
    priority_exponent: UnitInterval = 0.6
    """Prioritised replay's alpha: how strongly a step's error raises its chance of being sampled. 0 is uniform."""
    importance_exponent: UnitInterval = 0.4
    """Prioritised replay's initial beta: how much of the sampling bias is corrected. It rises to 1 by the last
    update."""
    new_priority: Positive | None = None
    """In prioritised replay, the priority of a step until it is first sampled. By default, the highest so far."""
    demo_share: PositiveFraction | None = None
    """The fraction of every batch that is drawn from --demos and interventions. By default it is half if the run has
    pretraining or may have interventions. Otherwise demonstrations are sampled like steps in replay."""
    pretrain_updates: Count = 0
    """Updates on --demos alone, before the first env step (offline-to-online). The run then goes on online for --steps
    steps, and its warm-up uses the pretrained policy."""
    her: bool = False
    """Use hindsight experience replay: give most sampled steps a goal that their episode did reach. It needs a goal
    env, with achieved_goal, desired_goal and compute_reward."""
    her_strategy: GoalStrategy = "future"
    """Which achieved goal of the episode becomes a step's new goal: one at or after the step, the last, or any."""
    her_goals: Annotated[PositiveCount, Field(le=1_000)] = 4
    """HER's k (n_sampled_goal): the number of relabelled samples for each one that keeps its goal."""
    learning_rate_schedule: Literal["constant", "linear", "cooldown"] = "constant"
    """How learning rates change over the run. linear lowers them to zero over the whole run, and cooldown over its last
    third. For sqil, the default is linear."""

    @classmethod
    def defaults_for(cls, spec: Spec) -> dict[str, Any]:
        """Returns the defaults that depend on the environment's spaces."""
        return {}

    @classmethod
    def defaults_when_pretrained(cls, with_critics: bool) -> dict[str, Any]:
        """Returns the defaults for a run that starts from another run's policy."""
        return {}

    @classmethod
    def network_settings(cls, with_critics: bool) -> set[str]:
        """Returns the settings that shape the networks, from all base classes. Those of a user's network all count."""
        groups = ["policy_settings", "critic_settings"] if with_critics else ["policy_settings"]
        return {name for base in cls.__mro__ for group in groups for name in vars(base).get(group, ())}

    @property
    def depends_on_actor_count(self) -> bool:
        """Whether changing the number of actors changes what is learned."""
        return False

    @property
    def samples_per_update(self) -> int:
        """The number of steps in the batch that one update receives."""
        return self.batch_size

    def scheduled(self, learning_rate: float) -> Schedule:
        """Returns the schedule that applies `learning_rate_schedule` to this initial rate."""
        if (span := _DECAY_FRACTIONS.get(self.learning_rate_schedule)) is None:
            return lambda _: learning_rate
        return lambda progress: learning_rate * min(1, (1 - progress.share) / span)

    def warnings(self) -> list[str]:
        return []

    def window(self, spec: Spec, sequence: int = 0) -> SampleWindow:
        hindsight = Hindsight(self.her_strategy, self.her_goals / (self.her_goals + 1)) if self.her else None
        return SampleWindow(self.n_step, self.discount, spec.stack, sequence, self.clip_rewards, hindsight=hindsight)

    def env_steps(self, updates: int) -> float:
        """Returns the number of env steps that correspond to this many updates."""
        return self.warmup_steps + max(0, updates - self.pretrain_updates) / self.updates_per_step


REPLAY_SETTINGS = (
    *("updates_per_step", "warmup_steps", "n_step", "demo_share", "pretrain_updates"),
    *("her", "her_strategy", "her_goals"),
    *("prioritized", "priority_exponent", "importance_exponent", "new_priority"),
)
"""The settings that apply only to off-policy algorithms, which sample their own earlier steps."""


class OfflineConfig(AlgorithmConfig):
    """The base class of the settings of offline algorithms. Without `pretrain_updates`, they collect no steps."""


class ValueLearningConfig(AlgorithmConfig):
    """The settings shared by algorithms that learn action values."""

    critic_settings: ClassVar[Collection[str]] = ("normalize_rewards",)

    normalize_rewards: bool = True
    """Learn from rewards divided by their running root mean square. Replay and all reports keep the raw rewards."""


class ActorCriticConfig(PrivilegedConfig, ValueLearningConfig):
    """The settings shared by the off-policy actor-critic algorithms: SAC, DDPG, TD3 and DrQ-v2."""

    policy_learning_rate: Positive = 1e-3
    """Adam's learning rate for the policy (the actor network). Lower it if returns rise and then collapse."""
    critic_learning_rate: Positive = 1e-3
    """Adam's learning rate for the critics and the encoder. Lower it if critic_loss or q_value diverges."""
    critic_loss: LossKind = "squared"
    """The critics' loss function. huber is less sensitive to outliers, as it grows only linearly for errors beyond
    1."""
    tau: Annotated[float, Field(gt=0, le=1)] = 0.005
    """The Polyak coefficient: the fraction of the way that target networks move towards the online ones at each target
    update. Lower is more stable, but slower."""
    critic_warmup_updates: Count = 0
    """The number of initial updates in which the critics learn and the policy is frozen. The default is 1,000 if
    --init-from brings a policy without its critics."""

    @classmethod
    def defaults_for(cls, spec: Spec) -> dict[str, Any]:
        return {"batch_size": 64} if spec.images else {}

    @classmethod
    def defaults_when_pretrained(cls, with_critics: bool) -> dict[str, Any]:
        return {} if with_critics else {"critic_warmup_updates": 1_000}

    def policy_schedule(self) -> Schedule:
        """Returns the schedule of the policy's learning rate, which is zero during the critics' warm-up."""
        rate = self.scheduled(self.policy_learning_rate)
        return lambda progress: rate(progress) * (progress.updates >= self.critic_warmup_updates)


class TwinCriticConfig(ActorCriticConfig):
    """The settings shared by SAC and TD3, whose two critics may be distributional."""

    critic_settings: ClassVar[Collection[str]] = ("critic_atoms",)

    critic_atoms: Annotated[PositiveCount, Field(le=1001)] = 1
    """Above 1, the critics are distributional (C51): each predicts the probabilities of this many evenly spaced
    returns, whose range adapts. It steadies learning from large batches of many environments."""

    def critic_values(self) -> CriticValues:
        return CriticDistributions(self.critic_atoms) if self.critic_atoms > 1 else CriticValues(self.critic_loss)

    def reward_scale(self, *critics: nn.Module) -> RewardScale:
        """A distributional critic's outputs are logits, which a change of scale must leave alone."""
        return RewardScale(*(critics if self.critic_atoms == 1 else ()), enabled=self.normalize_rewards)


class QLearningConfig(QConfig, ValueLearningConfig):
    """The settings shared by the Q-learning algorithms: DQN and SPR."""

    learning_rate: Positive = 5e-4
    """Adam's learning rate. Lower it if learning is unstable, or raise it if learning is steady but slow."""
    adam_epsilon: Positive = 1e-8
    """Adam's epsilon, which is added to the square root of its second moment."""
    max_gradient_norm: Positive = 10.0
    """The threshold for gradient clipping: a gradient with a larger norm is scaled down to it."""
    double: bool = True
    """Use double Q-learning: the online network chooses the next action, and the target network values it."""
    target_interval: PositiveCount = 100
    """Updates between copies of the online network to the target network. Raise it if q_value diverges."""

    @classmethod
    def defaults_when_pretrained(cls, with_critics: bool) -> dict[str, Any]:
        return {"epsilon_start": cls.model_fields["epsilon_end"].default}

    @property
    def depends_on_actor_count(self) -> bool:
        return self.exploration == "ladder"

    def warnings(self) -> list[str]:
        if self.categorical and not self.clip_rewards and self.value_range == (-10, 10):
            return [
                "returns beyond ±10 are clipped to that range. If yours can be larger, set algo.value_min and "
                "algo.value_max."
            ]
        return []

    def reward_scale(self, *networks: nn.Module) -> RewardScale:
        """Returns the reward scaler. It is off for a categorical network, whose support follows the returns."""
        return RewardScale(*networks, enabled=self.normalize_rewards and not self.categorical)

    def optimizer(self, backend: Backend, module: nn.Module, max_norm: float | None = None) -> Optimizer:
        return backend.optimizer(module, self.scheduled(self.learning_rate), self.adam_epsilon, max_norm)
