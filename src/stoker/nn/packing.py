"""Sequence packing: rows are concatenated, and padded only for attention, in groups of similar length."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stoker.nn.attention import attend, attend_by_row, attend_varlen, for_each_head, has_varlen_kernel, within
from stoker.nn.transfers import to_device

TOKENS_A_PASS = 2048
# Sizes are rounded up, as the CPU's matrix library compiles and keeps a kernel for each new shape.
_TOKEN_MULTIPLE = 32
_LENGTH_MULTIPLE = 8
# The overhead of one more group, in query-key pairs.
_GROUP_COST = {"cpu": 8_000}
_GROUP_COST_ELSEWHERE = 2_000_000
# The mean length from which a call of the CPU's fused kernel for each row is faster than groups.
_LENGTH_FOR_OWN_CALL = 32


def in_passes(lengths: Sequence[int] | NDArray[np.int64]) -> list[NDArray[np.int64]]:
    """Split the rows' indices into consecutive batches of about TOKENS_A_PASS tokens, for inference."""
    passes = (np.cumsum(lengths) - lengths) // TOKENS_A_PASS
    return np.split(np.arange(len(lengths)), np.flatnonzero(np.diff(passes, prepend=-1)))[1:]


def mask_of(lengths: Sequence[int], device: torch.device | None = None) -> Tensor:
    """The attention mask, [row, position]: false at padding."""
    return torch.as_tensor(np.arange(max(lengths)) < np.array(lengths)[:, None], device=device)


@dataclass(frozen=True)
class Tokens:
    """A batch of texts, with no padding."""

    ids: Tensor
    lengths: tuple[int, ...]
    """Python ints, so that reading them never synchronises with a GPU."""
    mask: Tensor | None = field(default=None, compare=False, repr=False)
    """[row, position]: the attention mask, for compiled code, which would treat `lengths` as constants."""

    @classmethod
    def of(cls, rows: Sequence[Sequence[int] | NDArray[Any]], device: torch.device | None = None) -> "Tokens":
        ids = torch.as_tensor(np.concatenate(rows), dtype=torch.int64, device=device)
        return cls(ids, lengths := tuple(map(len, rows)), mask_of(lengths, device))

    @property
    def traced(self) -> "TracedPacking | None":
        """The packing while torch.compile is tracing, and otherwise None."""
        if torch.compiler.is_compiling() and self.mask is not None:
            return TracedPacking(self.mask, len(self.ids))
        return None

    def counts(self) -> Tensor:
        """The lengths, on the device."""
        if self.mask is not None:
            return self.mask.sum(dim=1)
        return to_device(torch.tensor(self.lengths), self.ids.device)

    def means(self, states: Tensor) -> Tensor:
        """Mean pooling, from [token, width] to [row, width]."""
        if (traced := self.traced) is not None:
            row_of_token = traced.row_of_token
        else:
            row_of_token = to_device(torch.repeat_interleave(torch.tensor(self.lengths)), states.device)
        lengths = self.counts()
        sums = states.new_zeros(len(lengths), states.shape[1], dtype=torch.float32)
        return sums.index_add(0, row_of_token, states.float()) / lengths[:, None]


class TracedPacking:
    """As `Packing`, in tensor operations alone and with one group, so that one graph serves every batch."""

    filler = 0

    def __init__(self, mask: Tensor, tokens: int, causal: bool = False) -> None:
        lengths, order = mask.sum(dim=1), torch.arange(mask.shape[1], device=mask.device)
        self._allowed = (
            mask[:, None, None, :] & (order <= order[:, None]) if causal else mask[:, None, None, :]
        )
        ends, indices = lengths.cumsum(dim=0), torch.arange(tokens, device=mask.device)
        firsts = ends - lengths
        self.row_of_token = torch.searchsorted(ends, indices, right=True)
        self.positions = indices - firsts[self.row_of_token]
        self._indices = (firsts[:, None] + order).clamp(max=tokens - 1)

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, p: float, scale: float | None, window: int | None = None
    ) -> Tensor:
        queries, keys, values = (x[self._indices].transpose(1, 2) for x in (q, k, v))
        attended = attend(queries, keys, values, within(self._allowed, window), p, scale)
        return attended[self.row_of_token, :, self.positions]


@dataclass(frozen=True)
class Group:
    """Rows that are padded to one length."""

    indices: NDArray[np.int64]
    """[row, position]: where each token is among the packed ones."""
    mask: NDArray[np.bool_]


def group_rows(
    lengths: NDArray[np.int64], device: torch.device, multiple: int = 1, pair_cost: int = 1
) -> list[Group]:
    """Bucket the rows by length at the least cost of attention. Padding indexes the last token."""
    rounded = -(-lengths // multiple) * multiple
    sizes, counts = np.unique(rounded, return_counts=True)
    below = np.concatenate([[0], np.cumsum(counts)])
    cost, starts = np.zeros(len(sizes) + 1), []
    for end, size in enumerate(sizes, 1):
        # Moving a position costs about as much as computing 40 pairs.
        options = cost[:end] + (below[end] - below[:end]) * size * (size + 40) * pair_cost
        starts.append(int(options.argmin()))
        cost[end] = options.min() + _GROUP_COST.get(device.type, _GROUP_COST_ELSEWHERE)
    order, firsts = np.argsort(rounded, kind="stable"), np.cumsum(lengths) - lengths
    groups, end = [], len(sizes)
    while end:
        rows, positions = order[below[starts[end - 1]] : below[end]], np.arange(sizes[end - 1])
        mask = positions < lengths[rows, None]
        groups.append(Group(np.where(mask, firsts[rows, None] + positions, lengths.sum() - 1), mask))
        end = starts[end - 1]
    return groups


class Packing:
    """One batch's layout, for every layer.

    A last row of filler rounds up the token count. No result depends on it, so its gradient is zero,
    and padding can index its last token in both the forward and the backward pass.
    """

    def __init__(self, lengths: Sequence[int], device: torch.device, causal: bool = False) -> None:
        self.filler = _TOKEN_MULTIPLE - sum(lengths) % _TOKEN_MULTIPLE
        every = np.array([*lengths, self.filler])
        self._device, self._groups = device, group_rows(every, device, _LENGTH_MULTIPLE)
        self.positions = self._tensor(np.arange(every.sum()) - np.repeat(np.cumsum(every) - every, every))
        allowed = [group.mask[:, None, None, :] for group in self._groups]
        self._allowed = [self._tensor(a & np.tri(a.shape[-1], dtype=bool) if causal else a) for a in allowed]
        self._causal, self._lengths, self.longest = causal, every, max(a.shape[-1] for a in allowed)
        self._orders: dict[int, tuple[Tensor, Tensor]] = {}

    @functools.cached_property
    def _bounds(self) -> Tensor:
        return self._tensor(np.cumsum([0, *self._lengths], dtype=np.int32))

    def _tensor(self, array: NDArray[Any]) -> Tensor:
        return to_device(torch.from_numpy(array), self._device)

    def _order(self, heads: int) -> tuple[Tensor, Tensor]:
        """From [token, head] to each group's [row, head, position], and back."""
        head = np.arange(heads)[:, None]
        there = np.concatenate([(group.indices[:, None] * heads + head).ravel() for group in self._groups])
        mask = np.concatenate([group.mask.repeat(heads, axis=0).ravel() for group in self._groups])
        back = np.empty(len(self.positions) * heads, np.int64)
        back[there[mask]] = np.flatnonzero(mask)
        return self._tensor(there), self._tensor(back)

    def _by_row(self, value: Tensor) -> bool:
        return value.is_cpu and value.dtype == torch.float32 and self._lengths.mean() >= _LENGTH_FOR_OWN_CALL

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        p: float,
        scale: float | None,
        window: int | None = None,
        bias: Callable[[Tensor, Tensor], Tensor] | None = None,
    ) -> Tensor:
        """Attention within each row. All are [token, head, width]. Several heads may share a key and value.

        `bias` adds to the logits. It gets each group's queries and keys, as [row, head, position, width].
        """
        if not p and bias is None and has_varlen_kernel(value):
            return attend_varlen(query, key, value, self._bounds, self.longest, scale, self._causal, window)
        if not p and bias is None and self._by_row(value):
            return attend_by_row(query, key, value, self._lengths.tolist(), scale, self._causal, window)
        _, heads, width = query.shape
        key, value = (for_each_head(x, heads) for x in (key, value))
        if heads not in self._orders:
            self._orders[heads] = self._order(heads)
        there, back = self._orders[heads]
        sizes = [group.mask.size * heads for group in self._groups]
        parts = [_Reorder.apply(x.reshape(-1, width), there, back).split(sizes) for x in (query, key, value)]
        attended = []
        for allowed, *inputs in zip(self._allowed, *parts, strict=True):
            queries, keys, values = (x.view(len(allowed), heads, -1, width) for x in inputs)
            added = bias(queries, keys) if bias else None
            attended.append(attend(queries, keys, values, within(allowed, window), p, scale, added))
        joined = torch.cat([x.reshape(-1, width) for x in attended])
        return _Reorder.apply(joined, back, there).view(query.shape)


class _Reorder(torch.autograd.Function):
    """`values[order]`, whose gradient is one more gather and not a slow scatter."""

    @staticmethod
    def forward(context: Any, values: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
        context.inverse = inverse
        return values.index_select(0, order)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient.index_select(0, context.inverse), None, None
