"""Scaled dot-product attention, by the fastest kernel for the device."""

import contextlib
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from stoker.nn.dropout import dropout


@contextlib.contextmanager
def without_cudnn_attention() -> Iterator[None]:
    """cuDNN plans anew for each shape, which takes longer than attention does, and batches vary in shape."""
    enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(enabled)


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    p: float = 0.0,
    scale: float | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """Q, K and V are [row, head, position, width], and `p` is dropout.

    The mask, and the bias on the logits, are [row, head, query, key].
    """
    if not query.is_cpu:
        if bias is not None:
            mask = bias if mask is None else bias.masked_fill(~mask, -torch.inf)
        with contextlib.nullcontext() if torch.compiler.is_compiling() else without_cudnn_attention():
            return F.scaled_dot_product_attention(query, key, value, mask, p, scale=scale)
    # The CPU's fused kernel has no dropout, and in bf16 a backward pass up to ten times as slow.
    logits = (query * (scale or query.shape[-1] ** -0.5)) @ key.mT
    if bias is not None:
        logits += bias
    if mask is not None:
        logits += torch.zeros(mask.shape, dtype=logits.dtype).masked_fill_(~mask, -torch.inf)
    return dropout(logits.softmax(dim=-1), p) @ value


def within(allowed: Tensor, window: int | None) -> Tensor:
    """Only keys fewer than `window` positions away. Padding sees itself, as no key at all would give NaN."""
    if window is None:
        return allowed
    order = torch.arange(allowed.shape[-1], device=allowed.device)
    distance = (order - order[:, None]).abs()
    return allowed & (distance < window) | (distance == 0)


def for_each_head(shared: Tensor, heads: int) -> Tensor:
    """Repeat the keys or values, [token, head, width], of grouped-query attention."""
    return shared[:, :, None].expand(-1, -1, heads // shared.shape[1], -1).flatten(1, 2)


def attend_by_row(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    lengths: list[int],
    scale: float | None,
    causal: bool,
    window: int | None,
) -> Tensor:
    """On [token, head, width], with no padding and no dropout. The fused kernel keeps no probabilities."""
    rows = []
    for length, *inputs in zip(lengths, *(x.split(lengths) for x in (query, key, value)), strict=True):
        mask = None
        if window is not None and length > window:
            every = torch.ones(length, length, dtype=torch.bool)
            mask = within(every.tril() if causal else every, window)
        queries, keys, values = (x.transpose(0, 1)[None] for x in inputs)
        attended = F.scaled_dot_product_attention(
            queries, keys, values, mask, is_causal=causal and mask is None, scale=scale, enable_gqa=True
        )
        rows.append(attended.squeeze(0).transpose(0, 1))
    return torch.cat(rows)


def has_varlen_kernel(value: Tensor) -> bool:
    """Whether FlashAttention takes these values, [token, head, width]."""
    half, width = value.dtype in (torch.float16, torch.bfloat16), value.shape[-1]
    if not (value.is_cuda and half and width % 8 == 0 and width <= 128) or torch.version.hip:
        return False
    built = torch.backends.cuda.is_flash_attention_available() and torch.backends.cuda.flash_sdp_enabled()
    return built and torch.cuda.get_device_capability(value.device)[0] >= 8


def attend_varlen(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bounds: Tensor,
    longest: int,
    scale: float | None,
    causal: bool,
    window: int | None,
) -> Tensor:
    """On [token, head, width], with no padding and no dropout. Row i is bounds[i] to bounds[i + 1]."""
    from torch.nn.attention import varlen

    reach = -1 if window is None else window - 1
    # Rotary embeddings give fp32 under autocast.
    q, k, v = (for_each_head(x.to(value.dtype), query.shape[1]).contiguous() for x in (query, key, value))
    attended = varlen.varlen_attn(
        q, k, v, bounds, bounds, longest, longest, scale=scale, window_size=(reach, 0 if causal else reach)
    )
    assert isinstance(attended, Tensor)
    return attended
