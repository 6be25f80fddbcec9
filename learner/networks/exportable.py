"""A policy as one pure function of the environment's own observations, which is what an export holds."""

import numpy as np
import torch
from torch import Tensor, nn

from volery.common.image import LUMA_THOUSANDTHS, ImageSpec
from volery.common.spec import Array, ArraySpec, Spec
from volery.learner.backend.hardware import with_torch_defaults
from volery.learner.batch import TensorDict
from volery.learner.networks.policy import Policy

_FIXED_POINT_ONE = 2**22  # 1.0 in Pillow's fixed-point weights


def _resize_weights(before: int, after: int, in_bytes: bool) -> Array:
    """Returns Pillow's bilinear filter for one axis, [before, after]. When shrinking, it widens to cover every
    pixel."""
    scale = before / after
    distance = np.abs((np.arange(before) + 0.5)[:, None] - (np.arange(after) + 0.5) * scale)
    weights: Array = np.maximum(0, 1 - distance / max(scale, 1))
    weights /= weights.sum(axis=0)
    return np.floor(weights * _FIXED_POINT_ONE + 0.5) / _FIXED_POINT_ONE if in_bytes else weights


class ImagePreprocessor(nn.Module):
    """Does what `ImageSpec.convert` does, in torch, with exactly the same bytes as the result."""

    across: Tensor
    down: Tensor
    luma: Tensor

    def __init__(self, field: ArraySpec, picture: ImageSpec) -> None:
        super().__init__()
        self._field, self._picture, self._in_bytes = field, picture, field.dtype == "uint8"
        self._raw_size = picture.raw_size
        for name, before, after in zip(("down", "across"), self._raw_size, field.shape[1:], strict=True):
            self.register_buffer(name, torch.from_numpy(_resize_weights(before, after, self._in_bytes)))
        self.register_buffer("luma", torch.from_numpy(LUMA_THOUSANDTHS).view(3, 1, 1))

    def forward(self, raw: Tensor) -> Tensor:
        picture, max_value = self._picture, 255 if self._in_bytes else 1
        image = ((raw.float() - picture.black) * (max_value / (picture.white - picture.black))).clamp(0, max_value)
        image = image.round() if self._in_bytes else image
        image = (image.movedim(-1, -3) if picture.channels_last else image).reshape(raw.shape[0], -1, *self._raw_size)
        if self._raw_size != self._field.shape[1:]:
            image = self._rounded(self._rounded(image.double() @ self.across).mT @ self.down).mT.float()
        if picture.raw_colour and not picture.colour:
            image = (((image.unflatten(1, (-1, 3)) * self.luma).sum(dim=2) + 500.5) / 1000).floor()
        return image.to(getattr(torch, self._field.dtype))

    def _rounded(self, image: Tensor) -> Tensor:
        return (image + 0.5).floor() if self._in_bytes else image


class ExportablePolicy(nn.Module):
    """A policy with its image preprocessing and frame stacking, as a function without internal state.

    It takes each leaf of the observation and then each part of the state. It returns the action and then the next
    state. Every part of the state is zero at the start of an episode.
    """

    @with_torch_defaults
    def __init__(self, policy: Policy, spec: Spec) -> None:
        super().__init__()
        self.policy, self._spec = policy, spec
        self.frames = nn.ModuleList(
            ImagePreprocessor(leaf, leaf.picture) for leaf in spec.observation.values() if leaf.picture
        )
        stacks = {name: torch.from_numpy(leaf.zeros(spec.stack))[None] for name, leaf in spec.observation.items()}
        initial = policy.initial_state(1)
        with torch.no_grad():
            next_state = policy.act(stacks, dict(initial), None)[1]
        # Only the state that deterministic acting changes, which leaves out exploration noise.
        self._carried = [name for name in initial if next_state[name] is not initial[name]]
        self.state = {name: stack[:, 1:] for name, stack in stacks.items() if spec.stack > 1}
        """The initial state, for one environment."""
        self.state |= {name: torch.zeros_like(initial[name]) for name in self._carried}

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        leaves, frames = self._spec.observation, iter(self.frames)
        state: TensorDict = dict(zip(self.state, inputs[len(leaves) :], strict=True))
        stacks = {}
        for (name, leaf), raw in zip(leaves.items(), inputs, strict=False):
            stacks[name] = (next(frames)(raw) if leaf.picture else raw.to(getattr(torch, leaf.dtype)))[:, None]
            if name in state:
                stacks[name] = torch.cat([state[name], stacks[name]], dim=1)
                state[name] = stacks[name][:, 1:]
        initial = self.policy.initial_state(inputs[0].shape[0])
        policy_state = initial | {name: initial[name] + state[name] for name in self._carried}
        action, next_state, *_ = self.policy.act(stacks, policy_state, None)
        return action, *(state | {name: next_state[name] - initial[name] for name in self._carried}).values()
