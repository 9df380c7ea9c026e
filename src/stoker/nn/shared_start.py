"""Packed rows of a causal model that all begin with the same tokens, which are then computed only once."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stoker.nn.packing import Packing
from stoker.nn.transfers import to_device


class SharedStart:
    """As a causal `Packing`, but outside attention only the first row has its first `shared` tokens."""

    filler = 0

    def __init__(self, lengths: Sequence[int], shared: int, device: torch.device) -> None:
        self._whole = Packing(lengths, device, causal=True)
        positions = np.concatenate([np.arange(length) for length in lengths])
        own = (positions >= shared) | (np.arange(len(positions)) < shared)
        self.computed = np.flatnonzero(own)
        """Which of the rows' tokens."""
        self.state_of = np.where(own, np.cumsum(own) - 1, positions)
        """For each of the rows' tokens, the computed one that stands for it."""
        arrays = positions[own], self.computed, np.pad(self.state_of, (0, self._whole.filler))
        self.positions, self._back, self._there = (to_device(torch.from_numpy(x), device) for x in arrays)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, *settings: Any) -> Tensor:
        queries, keys, values = (x.index_select(0, self._there) for x in (query, key, value))
        return self._whole.attend(queries, keys, values, *settings).index_select(0, self._back)
