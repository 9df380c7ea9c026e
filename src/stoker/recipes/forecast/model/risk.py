"""Quantiles and expected shortfall: exact for one return, and sampled for sums, which have no closed form.

The copula's latent values are symmetric, so each path is also used with the opposite sign. Each sum's linear
approximation, whose quantiles are known exactly, serves as a control variate.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from scipy import special
from torch import Tensor

from stoker.errors import InputError
from stoker.recipes.forecast.data import conformal
from stoker.recipes.forecast.data.conformal import LEVELS
from stoker.recipes.forecast.data.features import Floats
from stoker.recipes.forecast.model.asymmetry import Feedback
from stoker.recipes.forecast.model.copula import Copula
from stoker.recipes.forecast.model.histograms import Histogram
from stoker.recipes.forecast.model.sampling import BLOCK, Joint, Paths, Spherical, ToReturns
from stoker.recipes.forecast.model.student_t import NORMAL_NU, SkewedT
from stoker.recipes.forecast.model.units import simple_returns

_FIRST_PATHS, _MOST_PATHS = 1 << 12, 1 << 22
# The target relative standard error of a sum's worst figure. Batches of Sobol points overestimate it.
_ERROR_OF_ASSETS, _ERROR_OF_PORTFOLIOS = 0.003, 0.0025
_STEEPEST = 20  # the sampled quantiles of two very close levels may differ by noise alone
_VALUES_A_PASS, _SUMS_AT_ONCE = 1 << 16, 128

Draw = Callable[[Tensor, Paths], Paths]
"""From the numbers of some groups, and spherical points, to [group + 1, sum, path] values.

The last group is the control variate, in the copula's standard t or normal.
"""


@dataclass(frozen=True)
class Risk:
    levels: tuple[float, ...]
    """They rise, and include 0.5."""
    quantiles: Floats
    """[..., level]"""
    tail_means: Floats
    """[..., level below 0.5]: the mean of what lies below each quantile."""

    @classmethod
    def exact(cls, marginals: SkewedT, levels: tuple[float, ...] = LEVELS) -> "Risk":
        return cls(levels, marginals.quantiles(levels), marginals.tail_means(levels[: levels.index(0.5)]))

    @classmethod
    def unknown(cls, *shape: int) -> "Risk":
        return cls(LEVELS, *(np.full((*shape, count), np.nan) for count in (len(LEVELS), LEVELS.index(0.5))))

    @classmethod
    def of_sample(cls, values: Floats, probabilities: Floats) -> "Risk":
        """[row], from [row, draw] values with their [draw] probabilities."""
        order, tails = values.argsort(axis=-1), np.array(LEVELS[: LEVELS.index(0.5)])
        middles = probabilities[order].cumsum(axis=-1) - probabilities[order] / 2
        rows = zip(middles, np.take_along_axis(values, order, -1), strict=True)
        quantiles = np.array([np.interp(LEVELS, *row) for row in rows])
        beyond = [(limit[:, None] - values).clip(0) @ probabilities for limit in quantiles.T[: len(tails)]]
        return cls(LEVELS, quantiles, quantiles[:, : len(tails)] - np.stack(beyond, -1) / tails)

    @classmethod
    def joined(cls, parts: Sequence["Risk"]) -> "Risk":
        arrays = zip(*((part.quantiles, part.tail_means) for part in parts), strict=True)
        return cls(parts[0].levels, *map(np.concatenate, arrays))

    def __getitem__(self, index: Any) -> "Risk":
        return Risk(self.levels, self.quantiles[index], self.tail_means[index])

    def __setitem__(self, index: Any, other: "Risk") -> None:
        self.quantiles[index], self.tail_means[index] = other.quantiles, other.tail_means

    def at_least(self, floor: float) -> "Risk":
        return Risk(self.levels, self.quantiles.clip(floor), self.tail_means.clip(floor))

    def stretched(self, stretch: Floats | None) -> "Risk":
        """Calibrated by [..., level] factors. The tail means are those of the moved quantiles.

        What lies between two quantiles keeps its relative place. What lies below the first takes its factor.
        """
        if stretch is None:
            return self
        found, count = conformal.stretched(self.quantiles, stretch, self.levels), self.levels.index(0.5)
        tails, old, new = np.array(self.levels[:count]), self.quantiles[..., :count], found[..., :count]
        first = conformal.factors_at(stretch, special.ndtri(tails[:1])) + 0 * old[..., :1]
        slopes = np.concatenate([first, (np.diff(new) / np.diff(old).clip(1e-100)).clip(0, _STEEPEST)], -1)
        # Each slab of probability, from one level to the next, with its mean.
        widths = np.diff(tails, prepend=0)
        means = new + slopes * (np.diff(tails * self.tail_means, prepend=0) / widths - old)
        return Risk(self.levels, found, (widths * means).cumsum(-1) / tails)


@dataclass(frozen=True)
class Sampler:
    """Of one origin."""

    marginals: SkewedT
    """[asset, step]"""
    copula: Copula
    levels: tuple[float, ...] = LEVELS
    samples: int | None = None
    """A fixed number of paths, instead of as many as the target error needs."""
    seed: int = 0

    def cumulative(self) -> Risk:
        """[asset, step]: each asset's return up to each step. The bend does little to one asset's path."""
        to_returns, (assets, horizon) = (
            ToReturns(self.marginals, self.copula.tails()[0]),
            self.marginals.mu.shape,
        )
        roots, feedback = torch.linalg.cholesky(self.copula.over_steps()[0]), self.copula.feedback()

        def draw(steps: range, group: Tensor, points: Paths) -> Paths:
            paths, sums = points.mirrored(), _sums(steps)
            root = roots[group, : steps.stop, : steps.stop]
            if feedback:
                values = Feedback(feedback.leverage[0, group], feedback.nu[0])(
                    root @ points.values, mirrored=True
                )
            else:
                values = root @ paths.values
            control = F.normalize(sums) @ paths.values
            return paths._replace(
                values=torch.cat([sums @ to_returns(values, group, steps.stop), control[None]])
            )

        found, centres = Risk.exact(self.marginals, self.levels), to_returns.medians.cumsum(1)
        for steps in _halves(horizon):
            figures = self._figures(
                functools.partial(draw, steps), assets, steps.stop, steps.stop, _ERROR_OF_ASSETS
            )
            found[:, steps] = self._risk(centres[:, steps, None] + figures)
        return found

    def portfolio(self, weights: Floats, money: bool = False) -> tuple[Risk, Risk]:
        """[step]: the weighted sum of the returns at each step, and up to it; for `money`, of simple ones."""
        own, weights = self._holding(weights), weights[weights != 0]
        if len(weights) == 1 and not money:
            [size], [sign], leverage = np.abs(weights), np.sign(weights), own.copula.leverage
            copula = replace(own.copula, leverage=None if leverage is None else float(sign) * leverage)
            own = replace(own, marginals=own.marginals.times(sign), copula=copula)
            single, upto = (
                Risk(self.levels, size * risk.quantiles[0], size * risk.tail_means[0])
                for risk in (Risk.exact(own.marginals, self.levels), own.cumulative())
            )
            return single, upto
        # The assets depend on each other alike at every step, so the latent values of one serve them all.
        horizon = own.marginals.mu.shape[1]
        single = own._weighted(weights, 1, torch.eye(horizon), money)
        upto = single[np.arange(horizon)]
        for steps in _halves(horizon):
            upto[steps] = own._weighted(weights, steps.stop, _sums(steps), money)
        return single, upto

    def total(self, weights: Floats) -> Risk:
        """Of the weighted sum of the returns over all steps."""
        steps = self.marginals.mu.shape[1]
        return self._holding(weights)._weighted(weights[weights != 0], steps, torch.ones(1, steps))[0]

    def _holding(self, weights: Floats) -> "Sampler":
        held = np.flatnonzero(weights)
        return replace(
            self, marginals=self.marginals[held], copula=self.copula.part([0], torch.from_numpy(held))
        )

    def _weighted(self, weights: Floats, steps: int, sums: Tensor, money: bool = False) -> Risk:
        """[sum]. `sums` is [sum, step], and the paths have so many latent `steps`."""
        size, marginals = np.abs(weights).max(), self.marginals[:, : sums.shape[1]]
        copula = self.copula.part(slice(None), steps=steps)
        scaled, to_returns = torch.from_numpy(weights / size).float(), ToReturns(marginals, copula.tails()[0])
        slopes = np.diff(marginals.quantiles((0.05, 0.95)))[:, :steps, 0]
        joint = Joint(copula, scaled[:, None] * torch.from_numpy(slopes / slopes.max()).float(), self.seed)
        added = sums if steps > 1 else torch.ones(len(sums), 1)
        standard = added / (added @ joint.root).norm(dim=1, keepdim=True)
        medians = sums.double() @ torch.from_numpy(to_returns.medians)[..., None]  # [asset, sum, 1]
        centres = simple_returns(medians) if money else medians

        def draw(_: Tensor, points: Paths) -> Paths:
            paths = joint(points).mirrored()
            returns = to_returns(copula.shaped(paths.values))
            if money:
                own = simple_returns((sums @ returns).add_(medians.float())).sub_(centres.float())
                summed = torch.tensordot(scaled, own, 1)
            else:
                summed = sums @ torch.tensordot(scaled, returns, 1)
            return paths._replace(values=torch.stack([summed, standard @ joint.sums(paths.values)]))

        figures = size * self._figures(draw, 1, steps, marginals.mu.size, _ERROR_OF_PORTFOLIOS)[0]
        return self._risk(np.tensordot(weights, centres.numpy(), 1) + figures)

    def _risk(self, figures: Floats) -> Risk:
        return Risk(self.levels, *np.split(figures, [len(self.levels)], axis=-1))

    def _figures(self, draw: Draw, groups: int, steps: int, values_a_path: int, error: float) -> Floats:
        """[group, sum, figure]: the quantiles, then the tail means. Paths double until these are precise."""
        points = Spherical(self.copula.part(slice(None), steps=steps), self.seed)
        nu = np.array(NORMAL_NU if self.copula.nu is None else float(self.copula.nu))
        standard = Risk.exact(SkewedT.symmetric(np.zeros(()), np.ones(()), nu), self.levels)
        known = np.concatenate([standard.quantiles, standard.tail_means])

        def sampled(group: Tensor, histogram: Histogram, count: int) -> Floats:
            fitting = _VALUES_A_PASS // (values_a_path * len(group))
            size = min(count - histogram.count, BLOCK, 1 << max(fitting, 16).bit_length())
            histogram.add(
                (draw(group, points(at, size)) for at in range(histogram.count, count, size)), count
            )
            figures, errors = histogram.figures(self.levels, known)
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
        return np.concatenate([sampled(part, Histogram(draw(part, points(0, 256))), count) for part in parts])


def _halves(horizon: int) -> Iterator[range]:
    """The steps after the first. Early sums get paths of their own, as few dimensions take few paths."""
    while horizon > 1:
        yield range(horizon // 2, horizon)
        horizon //= 2


def _sums(steps: range) -> Tensor:
    """[sum, step]: adds up the returns to each of these steps."""
    return torch.ones(steps.stop, steps.stop).tril()[steps.start :]
