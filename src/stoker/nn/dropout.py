"""Dropout with cheap masks. On a CPU, torch's own draws take a third of a small encoder's step."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

_LEVELS = 1 << 16


def dropout(values: Tensor, p: float, training: bool = True) -> Tensor:
    """As `F.dropout`, with `p` rounded to 16 bits. Torch's generator still decides the mask."""
    dropped_levels = round(p * _LEVELS)
    if not training or p == 0:
        return values
    if not values.is_cpu or torch.compiler.is_compiling() or not 0 < dropped_levels < _LEVELS:
        return F.dropout(values, p)
    bits = np.random.SFC64(int(torch.randint(1 << 62, ()))).random_raw(-(-values.numel() // 4))
    kept = bits.view(np.uint16)[: values.numel()] >= dropped_levels
    # Through uint8, as torch converts from bool ten times as slowly.
    mask = torch.from_numpy(kept.view(np.uint8)).view(values.shape)
    return _Masked.apply(values, mask, _LEVELS / (_LEVELS - dropped_levels))


class _Masked(torch.autograd.Function):
    """Keeps one byte a value for the backward pass, and never rounds the scale to bf16."""

    @staticmethod
    def forward(context: Any, values: Tensor, mask: Tensor, scale: float) -> Tensor:
        context.mask, context.scale = mask, scale
        return mask.to(values.dtype).mul_(values).mul_(scale)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return context.mask.to(gradient.dtype).mul_(gradient).mul_(context.scale), None, None


class Dropout(nn.Dropout):
    def forward(self, input: Tensor) -> Tensor:
        return dropout(input, self.p, self.training)


def use_fast_dropout(model: nn.Module) -> None:
    """Turn each `nn.Dropout` in `model` into one of these."""
    for module in model.modules():
        if type(module) is nn.Dropout:
            module.__class__ = Dropout
