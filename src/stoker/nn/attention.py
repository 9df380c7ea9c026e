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
    # The CPU's fused kernel has a backward pass up to ten times as slow as these products.
    logits = (query * (scale or query.shape[-1] ** -0.5)) @ key.mT
    if bias is not None:
        logits += bias
    if mask is not None:
        logits += torch.zeros(mask.shape, dtype=logits.dtype).masked_fill_(~mask, -torch.inf)
    return dropout(logits.softmax(dim=-1), p) @ value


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
    inputs = [x.to(value.dtype).contiguous() for x in (query, key, value)]  # rotary embeddings give fp32
    attended = varlen.varlen_attn(
        *inputs, bounds, bounds, longest, longest, scale=scale, window_size=(reach, 0 if causal else reach)
    )
    assert isinstance(attended, Tensor)
    return attended
