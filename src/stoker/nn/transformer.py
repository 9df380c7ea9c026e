"""A pre-norm transformer block."""

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stoker.nn.attention import attend
from stoker.nn.dropout import Dropout
from stoker.nn.sigma_reparam import SigmaLinear


class Block(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float = 0.0, sigma_reparam: bool = False) -> None:
        super().__init__()
        if width % heads:
            raise ValueError(f"A width of {width} does not divide into {heads} heads.")
        linear = SigmaLinear if sigma_reparam else nn.Linear
        self.heads = heads
        self.attention_norm = nn.LayerNorm(width)
        self.query_key_value = linear(width, 3 * width)
        self.attention_out = linear(width, width)
        self.feed_norm = nn.LayerNorm(width)
        self.feed_in = linear(width, 4 * width)
        self.feed_out = linear(4 * width, width)
        self.dropout = Dropout(dropout)

    def forward(
        self,
        states: Tensor,
        mask: Tensor | None = None,
        causal: bool = False,
        attention: Callable[[Tensor, Tensor, Tensor], Tensor] | None = None,
    ) -> Tensor:
        """`states` is [batch, position, width]; `mask`, [batch, position], is false at padding.

        A custom `attention` gets queries, keys and values as [..., head, head width], and masks by itself.
        """
        attention = attention or functools.partial(_padded_attention, mask=mask, causal=causal)
        projected = self.query_key_value(self.attention_norm(states)).unflatten(-1, (3, self.heads, -1))
        states = states + self.dropout(self.attention_out(attention(*projected.unbind(-3)).flatten(-2)))
        fed: Tensor = self.dropout(self.feed_out(F.gelu(self.feed_in(self.feed_norm(states)))))
        return states + fed


def _padded_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool) -> Tensor:
    allowed = None if mask is None else mask[:, None, None, :]
    if causal:
        positions = torch.arange(query.shape[1], device=query.device)
        earlier = positions[None, :] <= positions[:, None]
        allowed = earlier if allowed is None else allowed & earlier
    return attend(query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2), allowed).transpose(1, 2)
