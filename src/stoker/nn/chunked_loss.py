"""A language model's cross-entropy, a few tokens at a time, so that its logits never exist whole."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

IGNORED = -100
_LOGITS_A_CHUNK = {"cpu": 1 << 23}
_LOGITS_A_CHUNK_ELSEWHERE = 1 << 27


def chunked_cross_entropy(
    states: Tensor, weight: Tensor, bias: Tensor | None, finish: Callable[[Tensor], Tensor], targets: Tensor
) -> tuple[Tensor, Tensor]:
    """The summed loss of `finish(linear(states))`, for states [token, width], and the count of right guesses.

    `finish` may scale or cap logits, but must have no parameters. Guesses are counted only without gradients.
    """
    return _Chunked.apply(states, weight, bias, finish, targets, torch.is_grad_enabled())


class _Chunked(torch.autograd.Function):
    """Takes each chunk's gradient at once, which saves computing its logits again in the backward pass."""

    @staticmethod
    def forward(
        context: Any,
        states: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        finish: Callable[[Tensor], Tensor],
        targets: Tensor,
        learning: bool,
    ) -> tuple[Tensor, Tensor]:
        wide = torch.promote_types(states.dtype, torch.float32)
        total, right = states.new_zeros((), dtype=wide), targets.new_zeros(())
        gradients = [
            torch.zeros_like(x, dtype=wide) if learning and needed and x is not None else None
            for x, needed in zip((states, weight, bias), context.needs_input_grad, strict=False)
        ]
        of_states, of_weight, of_bias = gradients
        if torch.is_autocast_enabled(kind := states.device.type):  # once, and not for each chunk
            states, weight = (x.to(torch.get_autocast_dtype(kind)) for x in (states, weight))
        most = max(64, _LOGITS_A_CHUNK.get(kind, _LOGITS_A_CHUNK_ELSEWHERE) // len(weight))
        size = math.ceil(len(states) / math.ceil(len(states) / most))  # even, as each reads the whole weight
        for start in range(0, len(states), size):
            chunk = slice(start, start + size)
            counts, target = targets[chunk, None] != IGNORED, targets[chunk, None]
            target = target.masked_fill(~counts, 0)
            products = F.linear(states[chunk], weight, bias).requires_grad_(learning)
            with torch.set_grad_enabled(learning):
                logits = finish(products)
            log_probabilities = logits.log_softmax(dim=1, dtype=wide)
            total -= log_probabilities.gather(1, target).masked_fill(~counts, 0).sum()
            if not learning:
                right += (counts & (logits.argmax(dim=1, keepdim=True) == target)).sum()
                continue
            slopes = log_probabilities.exp_().mul_(counts).scatter_add_(1, target, -counts.to(wide))
            [slopes] = torch.autograd.grad(logits, products, slopes.to(logits.dtype))
            if of_states is not None:
                of_states[chunk] = slopes @ weight
            if of_weight is not None and slopes.dtype == wide:
                of_weight.addmm_(slopes.T, states[chunk])
            elif of_weight is not None:
                of_weight += slopes.T @ states[chunk]
            if of_bias is not None:
                of_bias += slopes.sum(dim=0, dtype=wide)
        context.save_for_backward(*gradients)
        context.mark_non_differentiable(right)
        return total, right

    @staticmethod
    def backward(context: Any, scale: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        return *(None if x is None else x * scale for x in context.saved_tensors), None, None, None
