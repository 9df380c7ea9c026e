"""Cutting a batch into micro-batches. Any cut gives the same update, so take the fastest."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

_LARGE_BASE = 100_000_000


@dataclass(frozen=True)
class Limits:
    """How large a micro-batch may be."""

    rows: int
    tokens: int
    """Counted with any padding. A longer row goes alone."""

    @property
    def overhead_tokens(self) -> int:
        """What one more forward pass costs. A device that wants large batches has a large overhead."""
        return self.tokens // 32


def default_tokens(model: nn.Module, device: torch.device) -> int:
    """The most tokens in a forward pass.

    A CPU that runs out of memory gets no second try. So under an adapter, where one more pass has few
    gradients to add up and costs little, the passes of a large model are small.
    """
    if device.type != "cpu":
        return 32768
    trained, frozen = (
        sum(p.numel() for p in model.parameters() if p.requires_grad == trains) for trains in (True, False)
    )
    return 512 if frozen >= max(_LARGE_BASE, 10 * trained) else 2048


def split_evenly(rows: int, most: int) -> list[list[int]]:
    if rows <= most:
        return [list(range(rows))]
    return [part.tolist() for part in np.array_split(np.arange(rows), -(-rows // most))]


def split_coupled(rows: int, lengths: Sequence[int] | None, limits: Limits) -> list[list[int]]:
    """In as few even parts as the limits allow, none of one row unless they ask for that."""
    most = min(limits.rows, max(2, limits.tokens // max(1, *lengths))) if lengths else limits.rows
    parts = rows if most == 1 else max(1, min(-(-rows // most), rows // 2))
    return [part.tolist() for part in np.array_split(np.arange(rows), parts)]


def split_packed(lengths: Sequence[int], limits: Limits) -> list[list[int]]:
    """Indices in `lengths`, in few groups of about the same number of tokens, the longest rows first."""
    even = sum(lengths) / max(1, -(-sum(lengths) // limits.tokens))
    groups: list[list[int]] = []
    tokens = 0
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        full = tokens > even or tokens + lengths[index] > limits.tokens
        if not groups or full or len(groups[-1]) == limits.rows:
            groups.append([])
            tokens = 0
        groups[-1].append(index)
        tokens += lengths[index]
    return groups


def split_by_length(lengths: Sequence[int], limits: Limits) -> list[list[int]]:
    """Indices in `lengths`, grouped so that padding and the number of passes together cost least.

    The longest rows come first, so that a lack of memory shows at once.
    """
    order = np.argsort(-np.asarray(lengths), kind="stable")
    rows = len(order)
    cost = np.zeros(rows + 1)  # of the best cut of order[start:]
    ends = [0] * rows
    counts = np.arange(1, rows + 1)
    for start in reversed(range(rows)):
        longest = max(1, lengths[order[start]])
        most = min(rows - start, limits.rows, max(1, limits.tokens // longest))
        options = counts[:most] * longest + cost[start + 1 : start + most + 1]
        taken = most - int(options[::-1].argmin())
        cost[start], ends[start] = options[taken - 1] + limits.overhead_tokens, start + taken
    groups, start = [], 0
    while start < rows:
        groups.append(order[start : ends[start]].tolist())
        start = ends[start]
    return groups
