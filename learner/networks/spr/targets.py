"""The target encoders, which compute the targets of SPR's loss."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from volery.learner.backend.backend import Backend
from volery.learner.batch import TensorDict
from volery.learner.networks.q import QNetwork
from volery.learner.networks.spr.projections import PredictionHead


class ProjectedEncoder(nn.Module):
    """Maps observations to the target of each prediction loss. It only groups networks that other modules own."""

    def __init__(self, network: QNetwork, comparisons: Sequence[PredictionHead]) -> None:
        super().__init__()
        self.network = network
        self.comparisons = nn.ModuleList(comparisons)

    def forward(self, obs: TensorDict) -> list[Tensor]:
        return self.project(self.network.encoder(obs))

    def project(self, latents: Tensor) -> list[Tensor]:
        return [
            part.forward_target(latents, self.network.head)
            for part in self.comparisons
            if isinstance(part, PredictionHead)
        ]


class SharedTargetEncoder(nn.Module):
    """Computes targets with the online networks, without a gradient. This equals the paper's copy at every update."""

    def __init__(self, online: ProjectedEncoder, new_encoder: Callable[[], nn.Module], backend: Backend) -> None:
        super().__init__()
        self._embed: Callable[[TensorDict], list[Tensor]] = online.forward
        self._project = online.project
        self.learned: nn.Module = nn.Identity()
        """The part of this encoder that SPR's loss trains."""

    def forward(self, obs: TensorDict) -> list[Tensor]:
        with torch.no_grad():
            return self._embed(obs)

    def follow(self, tau: float) -> None:
        """Called after each update."""


class MomentumTargetEncoder(SharedTargetEncoder):
    """Computes targets with an exponential moving average of the online networks."""

    def __init__(self, online: ProjectedEncoder, new_encoder: Callable[[], nn.Module], backend: Backend) -> None:
        super().__init__(online, new_encoder, backend)
        self.copy = backend.target(online)
        self._embed = self.copy.forward

    def follow(self, tau: float) -> None:
        self.copy.follow(tau)


class SeparateTargetEncoder(SharedTargetEncoder):
    """Computes targets with a second encoder, which the loss trains through the online projection."""

    def __init__(self, online: ProjectedEncoder, new_encoder: Callable[[], nn.Module], backend: Backend) -> None:
        super().__init__(online, new_encoder, backend)
        self.learned = backend.place(new_encoder())

    def forward(self, obs: TensorDict) -> list[Tensor]:
        return self._project(self.learned(obs))


TARGET_ENCODERS = {"shared": SharedTargetEncoder, "momentum": MomentumTargetEncoder, "separate": SeparateTargetEncoder}
