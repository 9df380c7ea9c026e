"""Student's t distribution: its density, quantiles and CRPS, and fast maps to and from normal scores."""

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
_TAILS, _POINTS, _REACH = 129, 513, 9.0


def log_density(values: Tensor, mu: Tensor, scale: Tensor, nu: Tensor) -> Tensor:
    constant = torch.lgamma((nu + 1) / 2) - torch.lgamma(nu / 2) - (nu * math.pi).log() / 2
    return constant - scale.log() - (nu + 1) / 2 * (((values - mu) / scale).square() / nu).log1p()


@dataclass(frozen=True)
class StudentT:
    """Arrays of one shape, in float64."""

    mu: Floats
    scale: Floats
    nu: Floats

    def __getitem__(self, index: Any) -> "StudentT":
        return StudentT(self.mu[index], self.scale[index], self.nu[index])

    def nll(self, values: Floats) -> Floats:
        return -log_density(*map(torch.as_tensor, (values, self.mu, self.scale, self.nu))).numpy()

    def cdf(self, values: Floats) -> Floats:
        return special.stdtr(self.nu, (values - self.mu) / self.scale)

    def normal_scores(self, values: Floats) -> Floats:
        """The probability integral transform, mapped to the normal scale to keep both tails precise."""
        standard = (values - self.mu) / self.scale
        size = -special.ndtri(special.stdtr(self.nu, -np.abs(standard)))
        return np.sign(standard) * np.minimum(size, LARGEST_NORMAL_SCORE)

    def quantiles(self, levels: tuple[float, ...]) -> Floats:
        """[..., level]"""
        scores = torch.from_numpy(special.ndtri(levels)).expand(*self.nu.shape, -1)
        standard = from_normal(scores, torch.as_tensor(self.nu)).numpy()
        return self.mu[..., None] + self.scale[..., None] * standard

    def tail_means(self, levels: tuple[float, ...]) -> Floats:
        """[..., level]: the mean of what lies below each quantile."""
        wide, below = self[..., None], self.quantiles(levels)
        standard = (below - wide.mu) / wide.scale
        density = np.exp(-wide.nll(below)) * wide.scale
        return wide.mu - wide.scale * density * (wide.nu + standard**2) / ((wide.nu - 1) * np.array(levels))

    def crps(self, values: Floats) -> Floats:
        """In closed form (Jordan, Krüger and Lerch 2019)."""
        nu, standard = self.nu, (values - self.mu) / self.scale
        density = np.exp(-self.nll(values)) * self.scale
        spread = 2 * np.sqrt(nu) * np.exp(special.betaln(0.5, nu - 0.5) - 2 * special.betaln(0.5, nu / 2))
        own = standard * (2 * self.cdf(values) - 1) + (2 * density * (nu + standard**2) - spread) / (nu - 1)
        return self.scale * own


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
