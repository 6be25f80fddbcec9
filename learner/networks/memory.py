"""An LSTM, whose state is one tensor."""

import torch
from torch import Tensor, nn

from volery.learner.networks.layers import Hidden


class Memory(nn.Module):
    def __init__(self, inputs: int, units: int) -> None:
        super().__init__()
        self.units = units
        self.from_input, self.from_state = Hidden(inputs, 4 * units), Hidden(units, 4 * units)

    def forward(self, x: Tensor, state: Tensor) -> Tensor:
        """One step. A state is the output and then the cell: [B, 2 × units]."""
        return self._advance(self.from_input(x), state)

    def unroll(self, x: Tensor, stored: Tensor, follows: Tensor) -> Tensor:
        """The states after each step of sequences, [L, N, ...]. Where a step does not follow the one before, as at the
        start of an episode, the state before it is the one that the actor had."""
        states: list[Tensor] = []
        for gates, state, is_joined in zip(self.from_input(x), stored, follows[..., None], strict=True):
            states.append(self._advance(gates, states[-1].where(is_joined, state) if states else state))
        return torch.stack(states)

    def _advance(self, gates: Tensor, state: Tensor) -> Tensor:
        output, cell = state.chunk(2, dim=1)
        write, forget, read, content = (gates + self.from_state(output)).float().chunk(4, dim=1)
        cell = (forget + 1).sigmoid() * cell + write.sigmoid() * content.tanh()  # the 1 makes it keep things at first
        return torch.cat([read.sigmoid() * cell.tanh(), cell], dim=1)
