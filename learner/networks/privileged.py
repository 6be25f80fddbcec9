"""Privileged observations: parts of the observation that the critics see and the policy does not."""

from collections.abc import Collection
from typing import ClassVar

import torch
from torch import Tensor, nn

from volery.common.errors import UserError, did_you_mean
from volery.common.settings import Names
from volery.common.spec import MASK_COLUMN, Spec
from volery.learner.batch import TensorDict
from volery.learner.networks.encoders import Encoder, EncoderConfig, Trunk


class PrivilegedConfig(EncoderConfig):
    """The setting of algorithms whose critics are needed only in training."""

    policy_settings: ClassVar[Collection[str]] = ("privileged",)

    privileged: Names = ()
    """Keys of a Dict observation that only the critics see, separated by commas (an asymmetric actor-critic). Use it
    for simulator state that the deployed policy will not have. Exports do not ask for these keys."""

    def privileged_columns(self, spec: Spec) -> list[str]:
        return [name for name in spec.observation if any(_is_under(key, name) for key in self.privileged)]

    def check_observation(self, spec: Spec) -> None:
        super().check_observation(spec)
        keys = [name.removeprefix("obs/") for name in spec.observation if name != "obs"]
        for key in self.privileged:
            if not any(_is_under(key, name) for name in spec.observation):
                found = (
                    f"the keys {', '.join(keys)}.{did_you_mean(key, keys)}" if keys else "no keys, as it is no Dict."
                )
                raise UserError(f"algo.privileged names {key}, but the observation has {found}")
        if MASK_COLUMN in self.privileged_columns(spec):
            raise UserError("algo.privileged names the action mask, which the policy needs. Leave it out.")
        if not self.policy_spec(spec).observation:
            raise UserError("algo.privileged names the whole observation. Leave out the keys that the policy sees.")


def _is_under(key: str, column: str) -> bool:
    return f"{column}/".startswith(f"obs/{key}/")


class PrivilegedFeatures(nn.Module):
    """Appends the features of the privileged observations to a critic's inputs. Without any, it does nothing."""

    def __init__(self, spec: Spec, config: EncoderConfig, image_features: int) -> None:
        super().__init__()
        self.encoder = self.trunk = None
        if config.privileged_columns(spec):
            plain = EncoderConfig(normalize_observations=config.normalize_observations, augment=())
            self.encoder = Encoder(spec.without(config.policy_spec(spec).observation), plain)
            self.trunk = Trunk(self.encoder, image_features)
        self.size = self.trunk.size if self.trunk else 0

    def forward(self, inputs: Tensor, obs: TensorDict) -> Tensor:
        if self.encoder is None or self.trunk is None:
            return inputs
        return torch.cat([inputs, self.trunk.forward(self.encoder(obs))], dim=1)
