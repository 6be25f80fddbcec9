"""An algorithm of your own: soft Q-learning for discrete actions (Haarnoja et al., 2017).

volery train soft_q:SoftQ --env CartPole-v1 --steps 3e4 --algo.temperature 0.05
"""

from collections.abc import Callable, Iterator

import torch
from torch import nn

import volery


class Config(volery.AlgorithmConfig):
    """The algorithm's settings. Each field is a flag under --algo., with its docstring as the help."""

    temperature: float = 0.1
    """The weight of entropy relative to a typical reward (alpha). Raise it to explore more."""
    learning_rate: float = 1e-3
    """Adam's learning rate."""
    tau: float = 0.01
    """The Polyak coefficient: the fraction of the way that the target network moves in each update."""


class SoftPolicy(volery.Policy):
    """The policy. It is the only part that actors, evaluation and exports receive."""

    def __init__(self, config: Config, spec: volery.Spec) -> None:
        super().__init__()
        self.encoder = volery.Encoder(spec, config)  # any observation to [B, encoder.size]
        self.actions = volery.ActionIndex(spec)  # it refuses a continuous action space
        self.head = nn.Sequential(nn.Linear(self.encoder.size, 128), nn.ReLU(), nn.Linear(128, self.actions.count))
        self.temperature = config.temperature

    def forward(self, obs: dict) -> torch.Tensor:
        """Returns each action's value: [B, actions]."""
        return self.head(self.encoder(obs).float())

    def act(self, obs: dict, state: dict, explore: volery.Explore | None) -> tuple[torch.Tensor, dict]:
        values = self.head(self.encoder.perceive(obs, explore))
        if explore:  # with Gumbel noise added, the argmax is a sample from the softmax
            values = values + self.temperature * torch.from_numpy(explore.rng.gumbel(size=values.shape))
        return self.actions.to_env(values.argmax(dim=1)), state


class SoftQ(volery.Algorithm):
    """The algorithm. Its state dict is the checkpoint."""

    Config = Config
    capturable = True  # its steps depend on nothing that changes in Python, so they may be recorded and replayed

    @staticmethod
    def make_policy(config: Config, spec: volery.Spec) -> SoftPolicy:
        return SoftPolicy(config, spec)

    def __init__(self, config: Config, spec: volery.Spec, backend: volery.Backend) -> None:
        super().__init__(config, spec, backend)
        self.config = config
        self.policy = backend.place(self.make_policy(config, spec))
        self.target = backend.target(self.policy)
        self.reward_scale = backend.place(volery.RewardScale())
        self.optimizer = backend.optimizer(self.policy, config.learning_rate)

    def plan(self, updates: int) -> Iterator[Callable]:
        yield self.update

    def update(self, batch: volery.Batch) -> volery.Update:
        self.policy.encoder.observe(batch.obs)  # updates the statistics that standardise observations
        reward, temperature = self.reward_scale(batch.reward), self.config.temperature  # scaled to about 1
        with torch.no_grad():
            next_value = temperature * (self.target(batch.next_obs) / temperature).logsumexp(dim=1)
        action = self.policy.actions.to_index(batch.action)
        error = self.policy(batch.obs).gather(1, action[:, None])[:, 0] - (reward + batch.discount * next_value)
        loss = (batch.weight * error.square()).mean()
        self.optimizer.minimize(loss)
        self.target.follow(self.config.tau)
        return volery.Update({"soft_q_loss": self.reward_scale.unscaled(loss, power=2)}, errors=error.detach().abs())
