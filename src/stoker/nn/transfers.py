"""Asynchronous copies from the host to a device."""

from typing import Any

import torch
from torch import Tensor


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    if device.type == "cuda":
        tensor = pinned(tensor)
    # MPS may read the host's memory after that has been freed.
    return tensor.to(device, non_blocking=device.type not in ("cpu", "mps"))


def pinned(value: Any) -> Any:
    """A dense CPU tensor in pinned memory. Anything else is returned as it is."""
    dense = isinstance(value, Tensor) and value.is_cpu and value.layout == torch.strided
    return value.contiguous().pin_memory() if dense else value
