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
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, p: float = 0.0, scale: float | None = None
) -> Tensor:
    """Q, K and V are [row, head, position, width], the mask [row, head, query, key], and `p` is dropout."""
    if not query.is_cpu:
        with contextlib.nullcontext() if torch.compiler.is_compiling() else without_cudnn_attention():
            return F.scaled_dot_product_attention(query, key, value, mask, p, scale=scale)
    # The CPU's fused kernel has a backward pass up to ten times as slow as these products.
    logits = (query * (scale or query.shape[-1] ** -0.5)) @ key.mT
    if mask is not None:
        logits += torch.zeros(mask.shape, dtype=logits.dtype).masked_fill_(~mask, -torch.inf)
    return dropout(logits.softmax(dim=-1), p) @ value
