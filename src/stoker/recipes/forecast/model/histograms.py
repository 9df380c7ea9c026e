"""From weighted paths to quantiles and tail means, with their standard errors, in fixed memory."""

import functools
from collections.abc import Iterable

import numpy as np
import torch
import torch.nn.functional as F
from scipy import special
from torch import Tensor

from stoker.recipes.forecast.data.features import Floats
from stoker.recipes.forecast.model.sampling import Paths

_BATCHES = 16
# On each side of 0. A tail's estimate also reads some of the other side, where a skewed sum's median may lie.
_BINS, _EDGES, _BINS_ACROSS, _EDGES_ACROSS = 360, 180, 50, 35
_BIN, _BANDWIDTH = 1 / 30, 0.08


def _value(bins: Floats) -> Floats:
    return np.sign(bins) * np.expm1(np.abs(bins) * _BIN)


class Histogram:
    """Of log(1 + size / typical size) with its sign, for each sum of each group, in batches of paths."""

    def __init__(self, trial: Paths) -> None:
        logs = trial.values.abs().clamp(min=1e-30).log()
        self._typical = 2 * (logs @ trial.weights / trial.weights.sum()).exp()[..., None]
        self._weights = torch.zeros(*logs.shape[:2], _BATCHES, 2 * _BINS)
        self.count = 0

    def add(self, passes: Iterable[Paths], count: int) -> None:
        """With these, there are `count` paths."""
        for paths in passes:
            bins = (
                paths.values.abs().div_(self._typical).add_(1).log_().mul_(1 / _BIN).clamp_(max=_BINS - 0.5)
            )
            indices = bins.copysign_(paths.values).add_(_BINS).long()
            indices += paths.numbers // (count // _BATCHES) * (2 * _BINS)
            self._weights.flatten(2).scatter_add_(-1, indices, paths.weights.expand_as(bins))
        self.count = count

    def make_room(self, groups: Tensor) -> None:
        """Keep only these, and join their batches in pairs."""
        joined = self._weights[groups].unflatten(2, (-1, 2)).sum(3)
        self._typical, self._weights = self._typical[groups], F.pad(joined, (0, 0, 0, _BATCHES // 2))

    def figures(self, levels: tuple[float, ...], known: Floats) -> tuple[Floats, Floats]:
        """[group, sum, figure] estimates and their relative standard errors. The last group's are `known`.

        The figures are the quantiles, then the tail means of the levels below 0.5.
        """
        middle, factor = levels.index(0.5), np.float32(_BATCHES / self.count)
        weights, typical = self._weights.numpy(), self._typical.numpy()
        lower = -_tail(weights[..., _BINS + _BINS_ACROSS - 1 :: -1] * factor, levels[: middle + 1], middle)
        upper = _tail(weights[..., _BINS - _BINS_ACROSS :] * factor, 1 - np.array(levels[middle:]), 0)
        median = (lower[..., middle, None] + upper[..., :1]) / 2
        by_batch = np.concatenate([lower[..., :middle], median, upper[..., 1:], lower[..., middle + 1 :]], -1)
        figures = by_batch.mean(-2)
        sizes = np.maximum(np.abs(figures), 0.5)  # a figure near 0 is held to the precision of a quartile
        misses = (by_batch - figures[..., None, :]) / sizes[..., None, :]
        own, control = misses[:-1], misses[-1]
        slopes = ((own * control).sum(-2) / (control**2).sum(-2).clip(1e-12)).clip(0, 1.5)
        errors = (own - slopes[..., None, :] * control).std(-2, ddof=2) / _BATCHES**0.5
        missed = (figures[-1] - known / typical[-1]) / sizes[-1]
        return (figures[:-1] - slopes * missed * sizes[:-1]) * typical[:-1], errors


def _tail(probabilities: Floats, tails: Iterable[float], means: int) -> Floats:
    """From [..., batch, bin] to [..., batch, figure], in units of the typical size.

    The figures are the values that are exceeded with the probabilities `tails`, and the means beyond the
    first `means` of those. A batch's is the figure of all batches, plus its own miss to the first order.
    """
    wanted, values = np.array(tails), _value(np.arange(-_BINS_ACROSS, _BINS) + 0.5)
    beyond = np.log((probabilities.mean(-2) @ _kernel()).clip(1e-12))  # [..., edge]
    edge = (beyond[..., None, :] < np.log(wanted)[:, None]).argmax(-1).clip(1)
    inner, outer = (np.take_along_axis(beyond, at, -1) for at in (edge - 1, edge))
    quantiles = _value(edge - _EDGES_ACROSS - (np.log(wanted) - outer) / (inner - outer))
    # What each bin adds to each figure.
    slopes, rare = (1 + np.abs(quantiles)) * _BIN / (wanted * (inner - outer)), quantiles[..., :means]
    excess = np.maximum(values.astype(np.float32) - rare[..., None].astype(np.float32), 0)
    moves, excesses = (
        probabilities @ _kernel().T[edge].swapaxes(-1, -2),
        probabilities @ excess.swapaxes(-1, -2),
    )
    moves = (moves - moves.mean(-2, keepdims=True)) * slopes[..., None, :]
    return np.concatenate(
        [quantiles[..., None, :] + moves, rare[..., None, :] + excesses / wanted[:means]], -1
    )


@functools.cache
def _kernel() -> Floats:
    """[bin, edge]: how much of a bin counts as beyond an edge.

    It smooths out the noise of single paths, and being of the fourth order it adds next to no bias.
    """
    apart = np.arange(-_BINS_ACROSS, _BINS)[:, None] + 0.5 - np.arange(-_EDGES_ACROSS, _EDGES)
    apart *= _BIN / _BANDWIDTH
    kernel = special.ndtr(apart) + apart * np.exp(-(apart**2) / 2) / (2 * np.sqrt(2 * np.pi))
    return kernel.round(12).astype(np.float32)  # denormal numbers are slow
