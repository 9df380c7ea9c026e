"""A portfolio's assets, and its next return at many origins at once: rougher than `Sampler`, but far faster.

The part of the latent values that moves the portfolio lies on a grid that reaches far into both tails. The
rest is drawn at random, seeded by the origin's time, so that the errors of the origins cancel.
"""

from typing import NamedTuple

import numpy as np
import torch
from scipy import special
from torch import Tensor

from stoker.errors import InputError, suggest
from stoker.inputs.names import folded
from stoker.recipes.forecast.config import Positions, Setup
from stoker.recipes.forecast.data.conformal import LEVELS
from stoker.recipes.forecast.data.features import Floats, Indices
from stoker.recipes.forecast.data.panel import Panel
from stoker.recipes.forecast.data.prepare import History, Rows
from stoker.recipes.forecast.model.forecasts import Forecasts
from stoker.recipes.forecast.model.risk import Risk
from stoker.recipes.forecast.model.sampling import ToReturns
from stoker.recipes.forecast.model.student_t import from_normal
from stoker.recipes.forecast.model.units import MONEY, RETURNS, simple_returns

_PATHS, _TABLE_POINTS, _VALUES_A_PASS = 512, 48, 1 << 18
_SPREAD = 1.8
"""The grid has the normal scores of a normal that is so much wider."""
_SCORES = _SPREAD * special.ndtri((np.arange(_PATHS) + 0.5) / _PATHS)
_PROBABILITIES = special.softmax(_SCORES**2 * (_SPREAD**-2 - 1) / 2)


class Portfolio(NamedTuple):
    history: History
    """What it is forecast from: its own assets, so that a file's other columns do not change its risk."""
    columns: Indices
    """Those assets in the file."""
    weights: Floats | None
    """One for each of them. None for equal weights over those that have a forecast."""
    money: bool = False
    """Whether the weights are hundredths of amounts of money, and so apply to simple returns in percent."""

    @classmethod
    def of(cls, history: History, setup: Setup, positions: Positions) -> "Portfolio":
        """A portfolio of one asset keeps the whole file, and so that asset's own figures."""
        weights, every = _weights(history.panel, positions), np.arange(len(history.panel.assets))
        if weights is None or not setup.skewed or np.count_nonzero(weights) == 1:
            return cls(history, every, weights, positions.money)
        # By name, so that the same draws serve it in any file.
        held = np.array(sorted(np.flatnonzero(weights), key=lambda at: folded(history.panel.assets[at])))
        own = history if np.array_equal(held, every) else History(history.panel.of_assets(held), setup)
        return cls(own, held, weights[held], positions.money)

    @property
    def unit(self) -> str:
        return MONEY if self.money else RETURNS

    def outcomes(self, origins: Rows) -> tuple[Floats, Floats]:
        """As `History.portfolio`, in its unit."""
        return self.history.portfolio(origins, self.weights, self.money)


def _weights(panel: Panel, positions: Positions) -> Floats | None:
    if positions.are_available:
        return None
    given, flag = positions.sizes(), positions.flag
    weights = np.full(len(panel.assets), 0 if given else 1 / len(panel.assets), float)
    columns, taken = {folded(asset): column for column, asset in enumerate(panel.assets)}, set[int]()
    for asset, size in given.items():
        if (column := columns.get(folded(asset))) is None:
            raise InputError(f'{flag}: {panel.name} has no asset "{asset}". {suggest(asset, panel.assets)}')
        if column in taken:
            raise InputError(f"{flag}: {panel.assets[column]} is given twice.")
        weights[column] = size / 100 if positions.money else size
        taken.add(column)
    return weights


def next_returns(forecasts: Forecasts, weights: Floats, money: bool = False) -> Risk:
    """[origin], at the usual levels, for [origin, asset] weights. NaN where those are all 0."""
    found, held = Risk.unknown(len(weights)), np.count_nonzero(weights, axis=1)
    is_exact = (held == 1) & (not money)
    alone, assets = np.nonzero(weights * is_exact[:, None])
    found[alone] = Risk.exact(forecasts.marginals[alone, assets, 0].times(weights[alone, assets]), LEVELS)
    several = np.flatnonzero((held > 0) & ~is_exact)
    size = max(1, _VALUES_A_PASS // (_PATHS * weights.shape[1]))
    for start in range(0, len(several), size):
        origins = several[start : start + size]
        found[origins] = Risk.of_sample(_returns(forecasts[origins], weights[origins], money), _PROBABILITIES)
    return found


def _returns(forecasts: Forecasts, weights: Floats, money: bool) -> Floats:
    """[origin, path]"""
    copula, marginals = forecasts.copula.part(slice(None), steps=1), forecasts.marginals[:, :, 0]
    size, held = np.abs(weights).max(axis=1, keepdims=True), torch.from_numpy(weights != 0)[..., None]
    loadings, tails = copula.loadings, copula.tails()[..., 0]
    nu, own = tails[:, :1], 1 - loadings.square().sum(-1, keepdim=True)
    exposures = weights * marginals.scale
    linear = torch.from_numpy(exposures / np.abs(exposures).max(axis=1, keepdims=True)).float()[..., None]
    across = loadings @ (loadings.mT @ linear) + own * linear
    spread = (linear.mT @ across).sqrt()
    common, noise, chi_square = _draws(forecasts, weights, nu[:, 0].tolist())
    rest = torch.baddbmm(noise.mul_(own.sqrt()), loadings, common)
    rest -= across / spread.square() * (linear.mT @ rest)
    grid = from_normal(torch.from_numpy(_SCORES).float(), nu)  # [origin, 1, path]
    latent = rest.mul_(((nu[..., None] + grid.square()) / chi_square).sqrt()).addcmul_(across / spread, grid)
    if bend := copula.bending(held):
        latent = bend(latent[:, :, None])[:, :, 0]
    to_returns = ToReturns(marginals, tails, _TABLE_POINTS)
    returns = to_returns(latent).add_(torch.from_numpy(to_returns.medians).float()[..., None])
    sums = torch.from_numpy(weights / size).float()[:, None] @ (simple_returns(returns) if money else returns)
    return size * sums[:, 0].numpy()


def _draws(forecasts: Forecasts, weights: Floats, nu: list[float]) -> tuple[Tensor, Tensor, Tensor]:
    """[origin, ..., path]: the factors, each asset's noise, and the chi-square given the grid's value."""
    factors = forecasts.copula.loadings.shape[-1]
    common, noise, chi_square = (
        np.zeros((len(weights), count, _PATHS), np.float32) for count in (factors, weights.shape[1], 1)
    )
    for at, (time, held) in enumerate(zip(forecasts.times.tolist(), weights != 0, strict=True)):
        rng = np.random.default_rng(time % (1 << 63))
        common[at] = rng.standard_normal((factors, _PATHS), np.float32)
        noise[at, held] = rng.standard_normal((held.sum(), _PATHS), np.float32)
        chi_square[at] = rng.chisquare(nu[at] + 1, _PATHS)
    return torch.from_numpy(common), torch.from_numpy(noise), torch.from_numpy(chi_square)
