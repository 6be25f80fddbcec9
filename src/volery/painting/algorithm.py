"""Learning to paint: model-based DDPG with a neural renderer (Huang et al., 2019)."""

from collections.abc import Callable, Collection, Iterator
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

import torch
from pydantic import Field
from torch import Tensor, nn

from volery import (
    Algorithm,
    AlgorithmConfig,
    Backend,
    Batch,
    Count,
    Encoder,
    Explore,
    Metric,
    Policy,
    Requirements,
    Spec,
    UnsupportedSpace,
    Update,
    with_defaults,
    without_settings,
)
from volery.painting.networks import NeuralRenderer, ResNet
from volery.painting.rewards import L2Reward, WganReward
from volery.painting.strokes import SHAPE_NUMBERS, STROKE_NUMBERS, stroke_masks

_RENDERER_BATCH = 64
_EPISODES_STEPS = 96 * 40  # the paper's unit: one episode in each of its environments

Tensors = dict[str, Tensor]


@with_defaults(batch_size=96, discount=0.95**5, warmup_steps=_EPISODES_STEPS, updates_per_step=10 / _EPISODES_STEPS)
@without_settings("encoder", "network", "per_key", "normalize_observations", "n_step", "clip_rewards")
@without_settings("augment", "augment_targets", "augment_acting")
class PaintConfig(AlgorithmConfig):
    """The painter's settings. The defaults are the paper's."""

    usual_augment: ClassVar[str] = "none"
    policy_settings: ClassVar[Collection[str]] = ("channels", "blocks")
    critic_settings: ClassVar[Collection[str]] = ("reward", "renderer_width")

    reward: Literal["wgan", "l2"] = "wgan"
    """What the painter learns to raise: the score of a WGAN-GP discriminator, which gives sharper pictures, or the fall
    in squared error (l2), which learns sooner. Reports always show the environment's reward, which is l2."""
    channels: Annotated[Count, Field(ge=1, le=512)] = 64
    """Channels in the first stage of the policy's and the critic's ResNets. Each later stage doubles them."""
    blocks: Annotated[Count, Field(ge=1, le=16)] = 2
    """Residual blocks in each stage of those ResNets. 2 gives ResNet-18."""
    policy_learning_rate: Annotated[float, Field(gt=0)] = 1e-3
    """Adam's learning rate for the policy. It is cut to a third after 100,000 updates, and again after 200,000."""
    critic_learning_rate: Annotated[float, Field(gt=0)] = 3e-4
    """Adam's learning rate for the critic, which is cut like the policy's."""
    tau: Annotated[float, Field(gt=0, le=1)] = 0.001
    """The Polyak coefficient: the fraction of the way that target networks move towards the online ones at each
    update. Lower is more stable, but slower."""
    renderer_updates: Count = 500_000
    """Updates of the neural renderer, on random strokes, before the painter starts to learn. The default is 0 if
    --init-from brings another painter's checkpoint, and with it that renderer."""
    renderer_width: Annotated[Count, Field(ge=1, le=4096)] = 512
    """Units in the neural renderer's first layer. The next two have twice and four times as many."""
    renderer_learning_rate: Annotated[float, Field(gt=0)] = 1e-4
    """Adam's learning rate for the neural renderer. It is divided by 10 after 40% of its updates, and again after
    80%."""

    @classmethod
    def defaults_when_pretrained(cls, with_critics: bool) -> dict[str, Any]:
        return {"renderer_updates": 0} if with_critics else {}

    def with_cuts(self, learning_rate: float) -> Callable[[Any], float]:
        rate = self.scheduled(learning_rate)
        return lambda progress: rate(progress) / 3 ** min(progress.updates // 100_000, 2)


class State(NamedTuple):
    """An observation as the networks take it. Images are [B, 3, size, size], from 0 to 1."""

    canvas: Tensor
    target: Tensor
    progress: Tensor

    @property
    def inputs(self) -> tuple[Tensor, Tensor]:
        return torch.cat([self.canvas, self.target], dim=1), self.progress


class Painter(Policy):
    """The policy. It adds no noise, as the variety of the pictures is exploration enough."""

    capturable = True

    def __init__(self, spec: Spec, config: PaintConfig) -> None:
        super().__init__()
        _require_painting(spec)
        self.encoder = Encoder.empty()
        self.size, self.steps = spec.observation["obs/canvas"].shape[-1], spec.observation["obs/step"].high[0]
        self.network = ResNet(6, spec.action.size, self.size, config.channels, config.blocks, is_critic=False)

    def read(self, obs: Tensors) -> State:
        """Takes the newest observation of a frame stack, if there is one."""
        canvas, target = (obs[key].flatten(1, -3)[:, -3:] / 255 for key in ("obs/canvas", "obs/target"))
        return State(canvas, target, obs["obs/step"].reshape(canvas.shape[0], -1)[:, -1] / self.steps)

    def act(self, obs: Tensors, state: Tensors, explore: Explore | None) -> tuple[Tensor, Tensors]:
        return _bundle(self.network, self.read(obs)), state


class Paint(Algorithm):
    """The renderer models the environment, so Q(s, a) = r(s, s') + V(s, s') with s' = render(s, a).

    V is the discounted value of what follows. The policy's gradient flows through the renderer, the reward and V.
    """

    Config = PaintConfig
    capturable = True
    metrics = (
        Metric("critic_loss", "", "The critics' loss on the latest batch", "train/critic_loss"),
        Metric("policy_loss", "", "The policy's loss on the latest batch", "train/actor_loss"),
        Metric("q_value", "reward", "The mean predicted value in the latest batch", "train/q_value"),
        Metric("learned_reward", "", "The mean learned reward in the latest batch", "train/learned_reward"),
        Metric("renderer_loss", "", "The neural renderer's squared error on new strokes", "train/renderer_loss"),
        Metric("wasserstein_distance", "", "Targets' mean score less that of canvases", "train/wasserstein_distance"),
        Metric("gradient_penalty", "", "The discriminator's gradient penalty, unweighted", "train/gradient_penalty"),
    )
    policy: Painter

    @staticmethod
    def make_policy(config: PaintConfig, spec: Spec) -> Painter:
        return Painter(spec, config)

    @staticmethod
    def needs(config: PaintConfig, spec: Spec) -> Requirements:
        return Requirements(
            config.window(spec),
            prefers_fp32=True,
            preparation_updates=config.renderer_updates,
            preparation_name="training the renderer",
        )

    def __init__(self, config: PaintConfig, spec: Spec, backend: Backend) -> None:
        super().__init__(config, spec, backend)
        self.config, self.autocast = config, backend.autocast
        self.policy = backend.place(self.make_policy(config, spec))
        self.critic = backend.place(ResNet(9, 1, self.policy.size, config.channels, config.blocks, is_critic=True))
        self.renderer = backend.place(NeuralRenderer(self.policy.size, config.renderer_width))
        self.reward = WganReward(backend) if config.reward == "wgan" else L2Reward()
        self.target_policy, self.target_critic = backend.target(self.policy.network), backend.target(self.critic)
        self.policy_optimizer = backend.optimizer(self.policy, config.with_cuts(config.policy_learning_rate))
        self.critic_optimizer = backend.optimizer(self.critic, config.with_cuts(config.critic_learning_rate))
        self.renderer_rate = torch.zeros((), device=backend.device)
        self.renderer_optimizer = backend.optimizer(self.renderer, self.renderer_rate)

    def prepare(self, updates: int) -> Update:
        cuts = sum(updates >= share * self.config.renderer_updates for share in (0.4, 0.8))
        self.renderer_rate.fill_(self.config.renderer_learning_rate / 10**cuts)
        shapes, device = torch.rand(_RENDERER_BATCH, SHAPE_NUMBERS), self.renderer_rate.device
        exact = torch.from_numpy(stroke_masks(shapes.numpy(), self.policy.size)).to(device)
        with self.autocast():
            logits = self.renderer(shapes.to(device))
        # The paper minimises the squared error. Its gradient vanishes once the output is blank, and there it stays.
        self.renderer_optimizer.minimize(nn.functional.binary_cross_entropy_with_logits(logits, exact))
        return Update({"renderer_loss": (logits.detach().sigmoid() - exact).square().mean()})

    def plan(self, updates: int) -> Iterator[Callable[[Batch], Update]]:
        if isinstance(self.reward, WganReward):
            yield self.update_discriminator
        yield self.update_critic
        yield self.update_policy

    def update_discriminator(self, batch: Batch) -> Update:
        assert isinstance(self.reward, WganReward)
        state = self.policy.read(batch.next_obs)
        return Update(self.reward.update(state.target, state.canvas, self.config.tau))

    def update_critic(self, batch: Batch) -> Update:
        state, next_state = self.policy.read(batch.obs), self.policy.read(batch.next_obs)
        with torch.no_grad():
            next_reward, next_value = self.judge(
                next_state, _bundle(self.target_policy, next_state), self.target_critic
            )
        reward, value = self.judge(state, batch.action, self.critic)
        error = value - batch.discount * (next_reward + next_value)
        loss = (batch.weight * error.square()).mean()
        self.critic_optimizer.minimize(loss)
        return Update({"critic_loss": loss.detach(), "q_value": (reward + value).detach().mean()}, error.detach().abs())

    def update_policy(self, batch: Batch) -> Update:
        state = self.policy.read(batch.obs)
        reward, value = self.judge(state, _bundle(self.policy.network, state), self.critic)
        loss = -(reward + value).mean()
        self.policy_optimizer.minimize(loss)
        self.target_policy.follow(self.config.tau)
        self.target_critic.follow(self.config.tau)
        learned = {"learned_reward": reward.detach().mean()} if isinstance(self.reward, WganReward) else {}
        return Update({"policy_loss": loss.detach()} | learned)

    def judge(self, state: State, bundle: Tensor, critic: nn.Module) -> tuple[Tensor, Tensor]:
        """Returns the two parts of Q, each [B]."""
        with self.autocast():
            after = self.renderer.paint(state.canvas, bundle)
            reward = self.reward(state.target, state.canvas, after)
            images = torch.cat([state.canvas, after, state.target], dim=1)
            return reward.float(), critic(images, state.progress + 1 / self.policy.steps)[:, 0]


def _bundle(network: nn.Module, state: State) -> Tensor:
    """Returns the policy's strokes, [B, strokes, 13]."""
    logits: Tensor = network(*state.inputs)
    return logits.sigmoid().view(logits.shape[0], -1, STROKE_NUMBERS)


def _require_painting(spec: Spec) -> None:
    fix = "Use --env volery:Paint-v0, and leave its images as they are."
    if spec.action.discrete or spec.action.shape[1:] != (STROKE_NUMBERS,):
        raise UnsupportedSpace("actions that are strokes", spec.action_space, fix)
    shapes = {name: leaf.shape for name, leaf in spec.observation.items()}
    size = (shapes.get("obs/canvas") or (0,))[-1]
    if size % 8 or shapes != {"obs/canvas": (3, size, size), "obs/target": (3, size, size), "obs/step": ()}:
        found = ", ".join(f"{name} {list(shape)}" for name, shape in shapes.items())
        raise UnsupportedSpace("a canvas and a target in colour, and a step", found, fix)
