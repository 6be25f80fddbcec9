"""Self-predictive representations (Schwarzer et al., 2021): Rainbow, whose latents also predict the next ones."""

from collections.abc import Collection, Iterator
from functools import partial
from typing import Annotated, ClassVar, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor, nn

from volery.common.errors import UserError
from volery.common.metrics import Metric
from volery.common.settings import Count, NonNegative, with_defaults
from volery.common.spec import Spec
from volery.learner.algorithm_config import QLearningConfig
from volery.learner.algorithms.base import Q_METRICS, Algorithm, Requirements, q_metrics
from volery.learner.backend.backend import Backend
from volery.learner.backend.optimizer import minimize
from volery.learner.batch import Batch, SequenceBatch, TensorDict, Update, UpdateStep
from volery.learner.losses.auxiliary import feature_std, prediction_loss
from volery.learner.losses.td import select_action
from volery.learner.networks.actions import UnsupportedSpace
from volery.learner.networks.q import QPolicy
from volery.learner.networks.spr.config import SPRVariantConfig
from volery.learner.networks.spr.latent import LatentEncoder, TransitionModel
from volery.learner.networks.spr.projections import PredictionHead
from volery.learner.networks.spr.targets import TARGET_ENCODERS, ProjectedEncoder

_MAX_SQUARE_LAYER_WIDTH = 16_384


@with_defaults(
    updates_per_step=2.0,
    warmup_steps=2_000,
    batch_size=32,
    n_step=10,
    prioritized=True,
    priority_exponent=0.5,
    new_priority=1.0,
    learning_rate=1e-4,
    adam_epsilon=1.5e-4,
    target_interval=1,
    depth=1,
    noisy=True,
    categorical=True,
    epsilon_start=0.0,
    epsilon_end=0.0,
)
class SPRConfig(SPRVariantConfig, QLearningConfig):
    """The settings of SPR."""

    usual_augment: ClassVar[str] = "spr"
    made_for_images: ClassVar[bool] = True
    policy_settings: ClassVar[Collection[str]] = "latent_size", "rescale", "transition", "dropout"
    critic_settings: ClassVar[Collection[str]] = {"jumps", "spr_weight", *SPRVariantConfig.model_fields}

    jumps: Annotated[Count, Field(le=100)] = 5
    """How many steps ahead latents are predicted (K in the paper). With 0 there is no transition model, and the current
    latent is compared with its target."""
    spr_weight: NonNegative = 5.0
    """The weight of SPR's global prediction loss, which is 2 - 2 cos averaged over the jumps."""

    @model_validator(mode="after")
    def _check_prediction_task(self) -> Self:
        model_settings = (
            "transition_blocks",
            "transition_norm",
            "transition_residual",
            "transition",
            "predicted_q_weight",
        )
        if not self.jumps and (name := self.first_changed(*model_settings)):
            raise ValueError(f"algo.{name} needs a transition model, and with algo.jumps 0 there is none")
        if self.jumps and self.latent_size and self.transition == "conv":
            raise ValueError("a flat latent (algo.latent_size) needs algo.transition gru")
        if not (self.spr_weight or self.local_weight):
            raise ValueError("algo.spr_weight and algo.local_weight are both 0, which leaves Rainbow: use dqn")
        if not self.spr_weight and self.first_changed("projection"):
            raise ValueError("algo.projection does nothing while algo.spr_weight is 0")
        if self.network and not self.latent_size:
            raise ValueError("algo.network produces a flat latent, so add --algo.latent-size 256 --algo.transition gru")
        if self.batch_size == 1:
            raise ValueError("spr normalises over the batch, so algo.batch_size must be at least 2")
        if self.augment == () and not (self.jumps or self.time_offset or self.dropout):
            raise ValueError("without jumps, a time offset, augmentation or dropout, a latent would predict itself")
        return self


class SPR(Algorithm):
    """SPR: Rainbow with an auxiliary loss for predicting its own future latents."""

    Config = SPRConfig
    capturable = True
    metrics = (
        *Q_METRICS,
        Metric("spr_loss", "", "2 - 2 cos between predicted latents and their targets", "train/spr_loss"),
        Metric(
            "latent_spread",
            "",
            "The standard deviation of the batch's normalised latents; 0 means collapse",
            "train/latent_spread",
        ),
        Metric(
            "target_spread",
            "",
            "The standard deviation of the normalised projected targets; at most 1",
            "train/target_spread",
        ),
    )
    policy: QPolicy

    @staticmethod
    def needs(config: SPRConfig, spec: Spec) -> Requirements:
        if not config.latent_size and (len(spec.observation), len(spec.images)) != (1, 1):
            fix = "Add --pixels.render, or use a flat latent: --algo.latent-size 256 --algo.transition gru."
            raise UnsupportedSpace("one image as its observation", "another kind", fix)
        if config.projection == "bilinear" or (config.projection == "none" and config.predictor != "none"):
            with torch.device("meta"):
                size = LatentEncoder(spec, config.model_copy(update={"augment": ()}), config).size
            if size > _MAX_SQUARE_LAYER_WIDTH:
                raise UserError(
                    f"with algo.projection {config.projection}, a latent of {size:,} values needs a layer of "
                    f"{size**2:,} weights.\nChoose another projection, or an encoder with fewer features."
                )
        beyond_jumps = max(config.time_offset, config.n_step if config.predicted_q_weight else 0)
        return Requirements(config.window(spec, sequence=max(1, config.jumps + beyond_jumps)), period=2)

    @staticmethod
    def make_policy(config: SPRConfig, spec: Spec) -> QPolicy:
        return QPolicy(spec, config, LatentEncoder(spec, config, config))

    def __init__(self, config: SPRConfig, spec: Spec, backend: Backend) -> None:
        super().__init__(config, spec, backend)
        self.config = config
        self.policy = backend.place(self.make_policy(config, spec))
        network, encoder = self.policy.network, self.policy.encoder
        assert isinstance(encoder, LatentEncoder)
        self.dynamics = backend.place(TransitionModel(encoder, self.policy.actions.count, config.jumps, config))
        losses = [
            (config.spr_weight, encoder.size, config.projection),
            (config.local_weight, encoder.shape[0], config.local_projection),
        ]
        self._prediction_heads = [PredictionHead(*loss, network.head, config) for loss in losses if loss[0]]
        self.comparisons = backend.place(nn.ModuleList(self._prediction_heads))
        new_encoder = partial(LatentEncoder, spec, config, config)
        self.targets = TARGET_ENCODERS[config.target_encoder](
            ProjectedEncoder(network, self._prediction_heads), new_encoder, backend
        )
        # A target that is copied after every update would equal the online network, so none is kept.
        self.target_network = backend.target(network) if config.target_interval > 1 else None
        self.reward_scale = backend.place(config.reward_scale(network, self.target_network or nn.Identity()))
        self.optimizer = config.optimizer(backend, network, config.max_gradient_norm)
        self.dynamics_optimizer = config.optimizer(backend, self.dynamics, config.max_gradient_norm)
        self.comparison_optimizer = config.optimizer(backend, nn.ModuleList([self.comparisons, self.targets.learned]))
        self._jumps = range(min(1, config.jumps), config.jumps + 1)
        self._target_steps = range(self._jumps.start + config.time_offset, self._jumps.stop + config.time_offset)

    def augmented(self, batch: Batch) -> Batch:
        """Augments each future step independently, and also the observation that chooses the next action."""
        augment, sequences = self.policy.encoder.augment, SequenceBatch(batch)
        future = augment.for_target(sequences.observations(self._target_steps))
        views = super().augmented(batch).with_trees(choosing=augment.for_target(batch.next_obs), future=future)
        if not self.config.predicted_q_weight:
            return views
        reward, discount, next_obs = sequences.windows(self._jumps, self.config.n_step, self.config.discount)
        views = views.with_trees(jump_next=augment.for_target(next_obs))
        return Batch(views.columns | {"jump_reward": reward, "jump_discount": discount})

    def plan(self, updates: int) -> Iterator[UpdateStep]:
        if self.target_network and updates % self.config.target_interval == 0:
            yield self.update_target
        yield self.update

    def update_target(self, batch: Batch) -> Update:
        assert self.target_network is not None
        self.target_network.follow(1.0)
        return Update()

    def update(self, batch: Batch) -> Update:
        """Algorithm 1. The importance weight is on the whole loss, and priorities come from the Q-loss alone."""
        config, sequences = self.config, SequenceBatch(batch)
        actions = self.policy.actions.to_index(sequences.actions.transpose(0, 1))  # [L, B]
        self.policy.encoder.observe(batch.obs)
        reward = self.reward_scale(batch.reward)
        latent = self.policy.encoder(batch.obs)
        predicted = self.dynamics(latent, actions[: config.jumps]).flatten(0, 1)  # [jumps × B, size]

        target = self.q_target(batch.next_obs, batch.tree("choosing"), reward, batch.discount)
        q_loss, errors, values = self.q_loss(latent, actions[0], target)
        targets = self.targets(batch.tree("future"))
        spr_losses = self.spr_losses(
            predicted, targets, sequences.obs_mask[:, self._target_steps.start : self._target_steps.stop].T
        )
        loss = q_loss + sum(part.weight * term for part, term in zip(self._prediction_heads, spr_losses, strict=True))
        if config.predicted_q_weight:
            loss = loss + config.predicted_q_weight * self.predicted_q_loss(
                batch, predicted, actions, sequences.step_mask.T
            )
        minimize((batch.weight * loss).mean(), self.optimizer, self.dynamics_optimizer, self.comparison_optimizer)
        self.targets.follow(config.target_tau)

        metrics = q_metrics(q_loss.mean(), values, self.reward_scale) | {"spr_loss": torch.stack(spr_losses).detach()}
        stds = {"latent_spread": feature_std(latent), "target_spread": feature_std(targets[0][: len(latent)])}
        return Update(metrics | stds, errors)

    @torch.no_grad()
    def q_target(self, obs: TensorDict, selector_obs: TensorDict, reward: Tensor, discount: Tensor) -> Tensor:
        network = self.policy.network
        next_q = (self.target_network or network)(obs)
        selector_q = network(selector_obs) if self.config.double else next_q
        return network.head.returns.target(next_q, selector_q, reward, discount, self.policy.actions.allowed(obs))

    def q_loss(self, latents: Tensor, actions: Tensor, target: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Returns each sample's loss, error and predicted value."""
        head = self.policy.network.head
        outputs = select_action(head(latents, torch.randn_like), actions)
        return *head.returns.loss(outputs, target), head.returns.mean(outputs.detach())

    def spr_losses(self, predicted: Tensor, targets: list[Tensor], valid: Tensor) -> list[Tensor]:
        """Equation 4, [B], for the global and the local comparison. valid: [jumps, B]."""
        head = self.policy.network.head
        return [
            prediction_loss(part(predicted, head).unflatten(0, valid.shape), target.unflatten(0, valid.shape), valid)
            for part, target in zip(self._prediction_heads, targets, strict=True)
        ]

    def predicted_q_loss(self, batch: Batch, predicted: Tensor, actions: Tensor, mask: Tensor) -> Tensor:
        """Returns the Q-loss on predicted latents, averaged over the jumps: [B]. actions, mask: [L, B]."""
        next_obs, jumps = batch.tree("jump_next"), slice(1, self.config.jumps + 1)
        reward = self.reward_scale.scaled(batch.columns["jump_reward"])
        target = self.q_target(next_obs, next_obs, reward, batch.columns["jump_discount"])
        losses, _, _ = self.q_loss(predicted, actions[jumps].flatten(), target)
        return (losses.view_as(mask[jumps]) * mask[jumps]).mean(dim=0)
