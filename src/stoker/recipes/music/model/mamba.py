"""A Mamba layer, over whole sequences or one step at a time."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stoker.recipes.music.model.scan import scan_step, selective_scan

STATE = 16
CONVOLUTION = 4
EXPANSION = 2


@dataclass(frozen=True)
class Memory:
    """A layer's recurrent state, of a fixed size."""

    recent: Tensor
    """[CONVOLUTION - 1, row, channel]."""
    state: Tensor
    """[row, STATE, channel]."""


class Mamba(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        channels, self._rank = EXPANSION * width, math.ceil(width / 16)
        self.norm = nn.RMSNorm(width)
        self.widen = nn.Linear(width, 2 * channels, bias=False)
        self.kernel = nn.Parameter(torch.empty(CONVOLUTION, channels).uniform_(-0.5, 0.5))
        self.kernel_bias = nn.Parameter(torch.zeros(channels))
        self.select = nn.Linear(channels, self._rank + 2 * STATE, bias=False)
        self.step_size = nn.Linear(self._rank, channels)
        # Steps from 0.001 to 0.1, through the inverse of softplus.
        self.step_size.bias.data = (
            torch.empty(channels).uniform_(math.log(1e-3), math.log(0.1)).exp().expm1().log()
        )
        # Flat, so that no optimiser takes it for a weight matrix to decay or to orthogonalise.
        self.log_rates = nn.Parameter(torch.arange(1.0, STATE + 1).log().repeat_interleave(channels))
        self.skip = nn.Parameter(torch.ones(channels))
        self.narrow = nn.Linear(channels, width, bias=False)

    def _selected(self, window: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
        """The scan's x, Δ, A, B and C, from [CONVOLUTION - 1 + time, row, channel]."""
        length = len(window) - CONVOLUTION + 1
        mixed: Tensor = self.kernel_bias
        for tap, weight in enumerate(self.kernel.unbind()):
            mixed = torch.addcmul(mixed, window[tap : tap + length], weight)
        inputs = F.silu(mixed)
        low, into, out_of = self.select(inputs).split([self._rank, STATE, STATE], dim=-1)
        steps = F.softplus(self.step_size(low).to(inputs.dtype))
        return inputs, steps, -self.log_rates.exp().view(STATE, -1), into, out_of

    def forward(self, states: Tensor) -> Tensor:
        """`states` is [time, row, width]."""
        inner, gate = self.widen(self.norm(states)).chunk(2, dim=-1)
        selected = self._selected(F.pad(inner.to(self.skip.dtype), (0, 0, 0, 0, CONVOLUTION - 1, 0)))
        return states + self.narrow((selective_scan(*selected) + self.skip * selected[0]) * F.silu(gate))

    def blank_memory(self, rows: int) -> Memory:
        channels, zeros = len(self.skip), self.skip.new_zeros
        return Memory(zeros(CONVOLUTION - 1, rows, channels), zeros(rows, STATE, channels))

    def step(self, states: Tensor, memory: Memory) -> tuple[Tensor, Memory]:
        """`states` is [row, width]."""
        inner, gate = self.widen(self.norm(states)).chunk(2, dim=-1)
        window = torch.cat([memory.recent, inner[None]])
        inputs, steps, rates, into, out_of = self._selected(window)
        output, state = scan_step(memory.state, inputs[0], steps[0], rates, into[0], out_of[0])
        states = states + self.narrow((output + self.skip * inputs[0]) * F.silu(gate))
        return states, Memory(window[1:], state)
