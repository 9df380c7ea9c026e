"""Quantiles and expected shortfall of sums of returns, which have no closed form.

Weighted paths fill a histogram, and their number doubles until the standard error is small. Sums are
symmetric under both copulas, so only their distance from the centre is counted. Each sum's linear
approximation, whose quantiles are known exactly, serves as a control variate.
"""

import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from scipy import special
from torch import Tensor

from stoker.errors import InputError
from stoker.recipes.forecast.data.features import Floats
from stoker.recipes.forecast.model.copula import Copula
from stoker.recipes.forecast.model.network import LEVELS, RISK_LEVELS
from stoker.recipes.forecast.model.sampling import BLOCK, Joint, Paths, Spherical, ToReturns
from stoker.recipes.forecast.model.student_t import StudentT

_BATCHES, _FIRST_PATHS, _MOST_PATHS = 16, 1 << 12, 1 << 22
# The target relative standard error of a sum's worst figure. Batches of Sobol points overestimate it.
_ERROR_OF_ASSETS, _ERROR_OF_PORTFOLIOS = 0.003, 0.0025
_TAILS = 2 * np.array([level for level in LEVELS if level < 0.5])
_FIGURES = len(_TAILS) + len(RISK_LEVELS)
_BINS, _EDGES, _BIN, _BANDWIDTH = 360, 180, 1 / 30, 0.08
_VALUES_A_PASS, _SUMS_AT_ONCE = 1 << 17, 128

Draw = Callable[[Tensor, Paths], Paths]
"""From the numbers of some groups, and spherical points, to [group + 1, sum, path] values.

The last group is the control variate, in the copula's standard t or normal.
"""


@dataclass(frozen=True)
class Risk:
    quantiles: Floats
    """[..., level]"""
    tail_means: Floats
    """[..., risk level]: the mean of what lies below each quantile."""

    @classmethod
    def exact(cls, marginals: StudentT) -> "Risk":
        return cls(marginals.quantiles(LEVELS), marginals.tail_means(RISK_LEVELS))


@dataclass(frozen=True)
class Sampler:
    """Of one origin."""

    marginals: StudentT
    """[asset, step]"""
    copula: Copula
    samples: int | None = None
    """A fixed number of paths, instead of as many as the target error needs."""
    seed: int = 0

    def cumulative(self) -> Risk:
        """[asset, step]: each asset's return up to each step."""
        to_returns, (assets, horizon) = ToReturns(self.marginals, self.copula), self.marginals.mu.shape
        roots = torch.linalg.cholesky(self.copula.over_steps()[0])

        def draw(steps: range, group: Tensor, points: Paths) -> Paths:
            latent = roots[group, : steps.stop, : steps.stop] @ points.values
            sums = _sums(steps)
            control = F.normalize(sums) @ points.values
            return points._replace(
                values=torch.cat([sums @ to_returns(latent, group, steps.stop), control[None]])
            )

        found = np.empty((assets, horizon, _FIGURES))
        found[:, 0] = _spreads_of(self.marginals[:, 0])
        for steps in _halves(horizon):
            own = functools.partial(draw, steps)
            found[:, steps] = self._spreads(own, assets, steps.stop, steps.stop, _ERROR_OF_ASSETS)
        return _about(self.marginals.mu.cumsum(1), found)

    def portfolio(self, weights: Floats) -> tuple[Risk, Risk]:
        """[step]: the weighted sum of the returns at each step, and up to it."""
        own, weights = self._holding(weights), weights[weights != 0]
        mu, horizon = weights @ own.marginals.mu, own.marginals.mu.shape[1]
        if len(weights) == 1:
            single = abs(weights[0]) * _spreads_of(own.marginals[0])
            upto = abs(weights[0]) * _spreads_in(own.cumulative(), own.marginals.mu.cumsum(1))[0]
        else:
            # The assets depend on each other alike at every step, so the latent values of one serve them all.
            single = own._weighted(weights, 1, torch.eye(horizon))
            upto = single.copy()
            for steps in _halves(horizon):
                upto[steps] = own._weighted(weights, steps.stop, _sums(steps))
        return _about(mu, single), _about(mu.cumsum(), upto)

    def total(self, weights: Floats, steps: int) -> Risk:
        """Of the weighted sum of the returns over the first steps."""
        own, weights = self._holding(weights), weights[weights != 0]
        spreads = own._weighted(weights, steps, torch.ones(1, steps))[0]
        return _about(np.sum(weights @ own.marginals.mu[:, :steps]), spreads)

    def _holding(self, weights: Floats) -> "Sampler":
        held = np.flatnonzero(weights)
        return replace(
            self, marginals=self.marginals[held], copula=self.copula.part([0], torch.from_numpy(held))
        )

    def _weighted(self, weights: Floats, steps: int, sums: Tensor) -> Floats:
        """[sum, figure]. `sums` is [sum, step], and the paths have so many latent `steps`."""
        size, marginals = np.abs(weights).max(), self.marginals[:, : sums.shape[1]]
        scaled, to_returns = torch.from_numpy(weights / size).float(), ToReturns(marginals, self.copula)
        slopes = (marginals.quantiles((0.95,))[..., 0] - marginals.mu)[:, :steps]
        linear = scaled[:, None] * torch.from_numpy(slopes / slopes.max()).float()
        joint = Joint(self.copula.part(slice(None), steps=steps), linear, self.seed)
        added = sums if steps > 1 else torch.ones(len(sums), 1)
        standard = added / (added @ joint.root).norm(dim=1, keepdim=True)

        def draw(_: Tensor, points: Paths) -> Paths:
            paths = joint(points)
            returns = torch.tensordot(scaled, to_returns(paths.values, slice(None), sums.shape[1]), 1)
            return paths._replace(values=torch.stack([sums @ returns, standard @ joint.sums(paths.values)]))

        return size * self._spreads(draw, 1, steps, marginals.mu.size, _ERROR_OF_PORTFOLIOS)[0]

    def _spreads(self, draw: Draw, groups: int, steps: int, values_a_path: int, error: float) -> Floats:
        """[group, sum, figure]: the sizes that are exceeded with each of _TAILS, and the means beyond."""
        points = Spherical(self.copula.part(slice(None), steps=steps), self.seed)
        nu = 1e6 if self.copula.nu is None else float(self.copula.nu)
        known = _spreads_of(StudentT(np.zeros(()), np.ones(()), np.array(nu)))

        def sampled(group: Tensor, histogram: _Histogram, count: int) -> Floats:
            fitting = _VALUES_A_PASS // (values_a_path * len(group))
            size = min(count - histogram.count, BLOCK, 1 << max(fitting, 16).bit_length())
            histogram.add(
                (draw(group, points(at, size)) for at in range(histogram.count, count, size)), count
            )
            figures, errors = histogram.figures(known)
            unsure = errors.max(axis=(1, 2)) > error
            if self.samples is None and unsure.any():
                if count >= _MOST_PATHS:
                    raise InputError(
                        f"The tails are so heavy that {count:,} paths do not give these figures within 1%. "
                        "Pass --samples N to take them as they come."
                    )
                histogram.make_room(torch.from_numpy(np.append(unsure, True)))
                figures[unsure] = sampled(group[unsure], histogram, 2 * count)
            return figures

        count = _FIRST_PATHS if self.samples is None else 1 << (self.samples - 1).bit_length()
        parts = torch.arange(groups).split(max(1, _SUMS_AT_ONCE // steps))
        return np.concatenate(
            [sampled(part, _Histogram(draw(part, points(0, 256))), count) for part in parts]
        )


def _halves(horizon: int) -> Iterator[range]:
    """The steps after the first. Early sums get paths of their own, as few dimensions take few paths."""
    while horizon > 1:
        yield range(horizon // 2, horizon)
        horizon //= 2


def _sums(steps: range) -> Tensor:
    """[sum, step]: adds up the returns to each of these steps."""
    return torch.ones(steps.stop, steps.stop).tril()[steps.start :]


def _spreads_of(marginals: StudentT) -> Floats:
    return _spreads_in(Risk.exact(marginals), marginals.mu)


def _spreads_in(risk: Risk, centre: Floats) -> Floats:
    return centre[..., None] - np.concatenate([risk.quantiles[..., : len(_TAILS)], risk.tail_means], -1)


def _about(centre: Floats, spreads: Floats) -> Risk:
    sizes, beyond = np.split(spreads, [len(_TAILS)], axis=-1)
    around = np.concatenate([-sizes, np.zeros_like(sizes[..., :1]), sizes[..., ::-1]], axis=-1)
    return Risk(centre[..., None] + around, centre[..., None] - beyond)


class _Histogram:
    """Of log(1 + size / typical size), for each sum of each group, in batches of consecutive paths."""

    def __init__(self, trial: Paths) -> None:
        logs = trial.values.abs().clamp(min=1e-30).log()
        self._typical = 2 * (logs @ trial.weights / trial.weights.sum()).exp()[..., None]
        self._weights = torch.zeros(*logs.shape[:2], _BATCHES, _BINS)
        self.count = 0

    def add(self, passes: Iterable[Paths], count: int) -> None:
        """With these, there are `count` paths."""
        for paths in passes:
            bins = paths.values.abs_().div_(self._typical).add_(1).log_().mul_(1 / _BIN).clamp_(max=_BINS - 1)
            indices = bins.long().add_(paths.numbers // (count // _BATCHES) * _BINS)
            self._weights.flatten(2).scatter_add_(-1, indices, paths.weights.expand_as(bins))
        self.count = count

    def make_room(self, groups: Tensor) -> None:
        """Keep only these, and join their batches in pairs."""
        joined = self._weights[groups].unflatten(2, (-1, 2)).sum(3)
        self._typical, self._weights = self._typical[groups], F.pad(joined, (0, 0, 0, _BATCHES // 2))

    def figures(self, known: Floats) -> tuple[Floats, Floats]:
        """[group, sum, figure] estimates and their relative standard errors. The last group's are `known`."""
        figures, misses = _estimates(self._weights.numpy() * np.float32(_BATCHES / self.count))
        figures, own, control = figures * self._typical.numpy(), misses[:-1], misses[-1]
        slopes = ((own * control).sum(-2) / (control**2).sum(-2).clip(1e-30)).clip(0, 1.5)
        errors = (own - slopes[..., None, :] * control).std(-2, ddof=2) / _BATCHES**0.5
        return figures[:-1] * (known / figures[-1]) ** slopes, errors


def _estimates(probabilities: Floats) -> tuple[Floats, Floats]:
    """From [..., batch, bin] to the [..., figure] estimates, and each batch's relative miss of them."""
    sizes = np.expm1((np.arange(_BINS) + 0.5) * _BIN)
    beyond = np.log((probabilities.mean(-2) @ _kernel()).clip(1e-12))  # [..., edge]
    edge = (beyond[..., None, :] < np.log(_TAILS)[:, None]).argmax(-1).clip(1)
    inner, outer = (np.take_along_axis(beyond, at, -1) for at in (edge - 1, edge))
    quantiles = np.expm1((edge - (np.log(_TAILS) - outer) / (inner - outer)) * _BIN)
    rare, tails = quantiles[..., : len(RISK_LEVELS)], _TAILS[: len(RISK_LEVELS), None]
    # To the first order, what each bin adds to each figure.
    slopes = (1 + quantiles) * _BIN / (_TAILS * (inner - outer))
    effects = [_kernel().T[edge] * slopes[..., None], np.maximum(sizes - rare[..., None], 0) / tails]
    by_batch = probabilities @ np.concatenate(effects, -2, dtype=np.float32).swapaxes(-1, -2)
    mean = by_batch.mean(-2)
    figures = np.concatenate([quantiles, rare + mean[..., len(_TAILS) :]], -1)
    return figures, (by_batch - mean[..., None, :]) / figures[..., None, :]


@functools.cache
def _kernel() -> Floats:
    """[bin, edge]: how much of a bin counts as beyond an edge.

    It smooths out the noise of single paths, and being of the fourth order it adds next to no bias.
    """
    apart = (np.arange(_BINS)[:, None] + 0.5 - np.arange(_EDGES)) * _BIN / _BANDWIDTH
    kernel = special.ndtr(apart) + apart * np.exp(-(apart**2) / 2) / (2 * np.sqrt(2 * np.pi))
    return kernel.round(12).astype(np.float32)  # denormal numbers are slow
