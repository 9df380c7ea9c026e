"""The skewed Student-t: its density, quantiles and CRPS, and fast maps of a t to and from normal scores."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from scipy import special
from torch import Tensor

from stoker.nn.transfers import to_device
from stoker.recipes.forecast.data.features import Floats

LEAST_NU = 2.05
LARGEST_NORMAL_SCORE = 7.0
NORMAL_NU = 1e6
"""A t with so many degrees of freedom stands for the normal."""
_TAILS, _POINTS, _REACH = 129, 513, 9.0


def _log_peak(nu: Tensor) -> Tensor:
    return torch.lgamma((nu + 1) / 2) - torch.lgamma(nu / 2) - (nu * math.pi).log() / 2


def _mode_and_width(mu: Tensor, scale: Tensor, nu: Tensor, skew: Tensor) -> tuple[Tensor, Tensor]:
    """Below its mode a skewed t is a t of the scale width * (1 - skew), and above it width * (1 + skew)."""
    mean = 4 * skew * _log_peak(nu).exp() * nu / (nu - 1)
    width = scale / (1 + 3 * skew.square() - mean.square() * (nu - 2) / nu).sqrt()
    return mu - width * mean, width


def standard_log_density(values: Tensor, nu: Tensor) -> Tensor:
    return _log_peak(nu) - (nu + 1) / 2 * (values.square() / nu).log1p()


def log_density(values: Tensor, mu: Tensor, scale: Tensor, nu: Tensor, skew: Tensor) -> Tensor:
    mode, width = _mode_and_width(mu, scale, nu, skew)
    standard = (values - mode) / (width * (1 + skew * (values - mode).sign()))
    return standard_log_density(standard, nu) - width.log()


def _mean_beyond(sizes: Floats | float, nu: Floats) -> Floats:
    """The integral of x times the standard t's density, from each size on."""
    peak = np.exp(-special.betaln(0.5, nu / 2)) / np.sqrt(nu)
    return peak * nu / (nu - 1) * (1 + sizes**2 / nu) ** ((1 - nu) / 2)


@dataclass(frozen=True)
class SkewedT:
    """Hansen's skewed t, with the mean and the variance of the Student-t (mu, scale, nu).

    Its arrays have one shape, in float64. With a skew of 0 it is that Student-t.
    """

    mu: Floats
    scale: Floats
    nu: Floats
    skew: Floats
    """From -1 to 1. Below 0, falls are larger than rises."""

    @classmethod
    def symmetric(cls, mu: Floats, scale: Floats, nu: Floats) -> "SkewedT":
        return cls(mu, scale, nu, np.zeros_like(scale))

    def __getitem__(self, index: Any) -> "SkewedT":
        return SkewedT(self.mu[index], self.scale[index], self.nu[index], self.skew[index])

    def times(self, weight: Floats | float) -> "SkewedT":
        return SkewedT(weight * self.mu, np.abs(weight) * self.scale, self.nu, np.sign(weight) * self.skew)

    def _tensors(self) -> list[Tensor]:
        return [torch.as_tensor(part) for part in (self.mu, self.scale, self.nu, self.skew)]

    def _pieces(self, values: Floats) -> tuple[Floats, Floats, Floats]:
        """Each value in its side's standard t, twice the probability of that side, and the width."""
        mode, width = (part.numpy() for part in _mode_and_width(*self._tensors()))
        side = 1 + np.where(values < mode, -self.skew, self.skew)
        return (values - mode) / (width * side), side, width

    def nll(self, values: Floats) -> Floats:
        return -log_density(torch.as_tensor(values), *self._tensors()).numpy()

    def cdf(self, values: Floats) -> Floats:
        return special.ndtr(self.normal_scores(values))

    def normal_scores(self, values: Floats) -> Floats:
        """The probability integral transform, mapped to the normal scale to keep both tails precise."""
        standard, side, _ = self._pieces(values)
        size = -special.ndtri(side * special.stdtr(self.nu, -np.abs(standard)))
        return np.where(standard < 0, -1, 1) * np.minimum(size, LARGEST_NORMAL_SCORE)

    def at_scores(self, scores: Tensor) -> Tensor:
        """The quantiles at [..., value] normal scores, in their precision."""
        mu, scale, nu, skew = (part[..., None] for part in self._tensors())
        mode, width, skew = (part.to(scores.dtype) for part in (*_mode_and_width(mu, scale, nu, skew), skew))
        sign = torch.where(scores < torch.special.ndtri((1 - skew) / 2), -1.0, 1.0)
        side = 1 + sign * skew
        beyond = (torch.erfc(sign * scores / 2**0.5) / (2 * side)).clamp(min=1e-30)
        return mode - width * side * sign * from_normal(
            torch.special.ndtri(beyond), nu[..., 0].to(scores.dtype)
        )

    def quantiles(self, levels: tuple[float, ...]) -> Floats:
        """[..., level]"""
        return self.at_scores(torch.from_numpy(special.ndtri(levels))).numpy()

    def _shortfall(self, values: Floats) -> Floats:
        """The mean of max(value - X, 0)."""
        standard, side, width = self._pieces(values)
        size = np.abs(standard)
        beyond = width * side**2 * (_mean_beyond(size, self.nu) - size * special.stdtr(self.nu, -size))
        return np.where(standard < 0, beyond, beyond + values - self.mu)

    def tail_means(self, levels: tuple[float, ...]) -> Floats:
        """[..., level]: the mean of what lies below each quantile."""
        below = self.quantiles(levels)
        return below - self[..., None]._shortfall(below) / np.array(levels)

    def crps(self, values: Floats) -> Floats:
        """E|X - value| - E|X - X'| / 2, with the t's own E|X - X'| from Jordan, Krüger and Lerch (2019)."""
        nu, skew, width = self.nu, self.skew, self._pieces(values)[2]
        betas = np.exp(special.betaln(0.5, nu - 0.5) - 2 * special.betaln(0.5, nu / 2))
        spread, size = 2 * np.sqrt(nu) * betas / (nu - 1), 2 * _mean_beyond(0.0, nu)
        half_apart = width * ((1 + 3 * skew**2) * spread - 2 * skew**2 * size)
        return 2 * self._shortfall(values) - (values - self.mu) - half_apart


# torch has no quantile function of the t, and scipy's takes a microsecond a value and has no gradient.
# sqrt(nu * log(1 + t^2 / nu)) is almost linear both in the normal score and in 1 / nu, so a table serves.
_tables: dict[tuple[bool, torch.dtype, torch.device], Tensor] = {}  # --compile ignores functools.cache


def _table(inverse: bool) -> Tensor:
    """[1 / nu from 0 to 1/2, point]: from a normal score to the straightened t, or back."""
    nu = 1 / np.linspace(1e-9, 0.5, _TAILS)[:, None]
    points = np.linspace(0, _REACH, _POINTS)
    if inverse:
        found = -special.ndtri(special.stdtr(nu, -np.sqrt(nu * np.expm1(points**2 / nu))))
    else:
        found = np.sqrt(nu * np.log1p(special.stdtrit(nu, special.ndtr(-points)) ** 2 / nu))
    return torch.from_numpy(found)


def _look_up(sizes: Tensor, nu: Tensor, inverse: bool) -> Tensor:
    if (kind := (inverse, sizes.dtype, sizes.device)) not in _tables:
        _tables[kind] = to_device(_table(inverse).to(sizes.dtype), sizes.device)
    table = _tables[kind]
    along_nu = 2 * (_TAILS - 1) / nu[..., None]
    row = along_nu.detach().long().clamp(0, _TAILS - 2)
    along_size = sizes * ((_POINTS - 1) / _REACH)
    point = along_size.detach().long().clamp(0, _POINTS - 2)
    if sizes.shape[-1] > _POINTS // 2:  # so many values share a nu that its own curve is worth making
        point = point.expand(*nu.shape, -1)
        curve = table[row[..., 0]].lerp(table[row[..., 0] + 1], along_nu - row)
        low, high = curve.gather(-1, point), curve[..., 1:].gather(-1, point)
    else:
        low, high = (table[row, at].lerp(table[row + 1, at], along_nu - row) for at in (point, point + 1))
    return low.lerp(high, along_size - point)


def from_normal(scores: Tensor, nu: Tensor) -> Tensor:
    """The standard t's quantiles at [..., value] normal scores, with a gradient for `nu`, which is [...]."""
    straight, wide = _look_up(scores.abs(), nu, inverse=False), nu[..., None]
    # The root has no gradient at 0, and in float32 the far tail of a small nu would overflow.
    return scores.sign() * (wide * (straight.square() / wide).clamp(1e-30, 60).expm1()).sqrt()


def to_normal(values: Tensor, nu: Tensor) -> Tensor:
    """The inverse of `from_normal`."""
    wide = nu[..., None]
    return values.sign() * _look_up((wide * (values.square() / wide).log1p()).sqrt(), nu, inverse=True)
