"""What the network sees at an origin. Row t of everything here depends on rows 0 to t alone.

All of it is a ratio of volatilities or a standardised return, so that assets of any size look alike.
An ONNX export holds a copy of this file, so it imports nothing of Stoker's.
"""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.signal import lfilter

Floats = NDArray[np.floating]
Flags = NDArray[np.bool_]
Indices = NDArray[np.int64]

LEAST_HISTORY = 20
"""The price changes that an asset needs before it gets a forecast."""
LEAST_MARKET = 5
"""The fewest assets on which a model learns to use market features."""
OWN_FEATURES, MARKET_FEATURES = 18, 21
SEASONS, SEASONS_AHEAD = 4, 40
WINDOW = 64

_HALF_LIVES = (2, 5, 12, 30, 80, 250, 1000)
_LARGEST_Z_SCORE = 8.0


@dataclass(frozen=True)
class Features:
    unit: Floats
    """[row, asset]: the typical size of a return, which normalises the network's inputs and outputs."""
    has_history: Flags
    """[row, asset]: whether there is enough history for a forecast."""
    z_scores: Floats
    """[row, asset]: each return divided by the volatility before it; NaN where there is none."""
    seasons: Floats
    """[row + SEASONS_AHEAD, asset, 2, season]: unusually large moves whole quarters earlier, in the returns
    and in their residuals from the market. Here row t depends only on rows up to t - SEASONS_AHEAD."""
    state: Floats
    """[row, asset, feature]: the asset's own features, then those that need a market. The last is the weight,
    from 0 to 1, that the market has in them."""
    past: Floats
    """[WINDOW + row, asset]: the returns, left-padded with NaN."""


def smooth(values: Floats, half_life: float) -> Floats:
    """The exponentially weighted mean of each column so far. It skips NaNs, and starts as NaN."""
    known = ~np.isnan(values)
    decay = [1.0, -(0.5 ** (1 / half_life))]
    total, weight = (lfilter([1.0], decay, part, axis=0) for part in (np.where(known, values, 0.0), known))
    return np.divide(total, weight, out=np.full(values.shape, np.nan), where=weight > 1e-200)


def before(values: Floats) -> Floats:
    """Lag by one row, with NaN in the first."""
    return np.concatenate([np.full_like(values[:1], np.nan), values[:-1]])


def describe(returns: Floats, gradual: bool) -> Features:
    """From [row, asset] percent log returns, with NaN for those that are missing.

    If `gradual`, the market of n assets has a weight of 1 - 1/n. Otherwise it begins at LEAST_MARKET assets.
    """
    sizes = np.abs(returns)
    has_history = np.cumsum(sizes > 0, axis=0) >= LEAST_HISTORY
    # The second term keeps the unit above 0 however long a price stands still.
    unit = np.fmax((smooth(sizes, 12) + smooth(sizes, 250)) / 2, smooth(sizes, np.inf) / 10)
    unit = np.where(unit > 0, unit, np.nan)
    z_scores = np.clip(returns / before(unit), -_LARGEST_Z_SCORE, _LARGEST_Z_SCORE)
    least = 2 if gradual else LEAST_MARKET
    market, count = _mean_over_assets(z_scores, least), (~np.isnan(z_scores)).sum(axis=1, keepdims=True)
    slope = smooth(z_scores * market, 80) / (smooth(market**2, 80) + 1e-3)
    residuals = z_scores - before(slope) * market
    seasons = np.stack([_seasons(z_scores), _seasons(residuals)], axis=2)
    state = np.empty((*returns.shape, OWN_FEATURES + MARKET_FEATURES), np.float32)
    of_market = _market_features(z_scores, market, residuals, returns, unit, least)
    for index, feature in enumerate(itertools.chain(_own_features(returns, unit), of_market)):
        state[..., index] = np.clip(np.nan_to_num(feature), -5, 5)
    if gradual:
        state[..., OWN_FEATURES:] *= (1 - 1 / np.maximum(count, 1))[..., None]
    past = np.pad(returns, ((WINDOW, 0), (0, 0)), constant_values=np.nan)
    return Features(np.nan_to_num(unit, nan=1.0), has_history, z_scores, seasons, state, past)


def _mean_over_assets(values: Floats, least: int) -> Floats:
    count = (~np.isnan(values)).sum(axis=1, keepdims=True)
    return np.nansum(values, axis=1, keepdims=True) / np.where(count >= least, count, np.nan)


def log_ratio(size: Floats, usual: Floats) -> Floats:
    return 3 * np.log(size / (usual + 1e-12) + 0.05)


def _seasons(z_scores: Floats) -> Floats:
    """Firms report every 63 trading days, and a stock that jumped at the last reports may jump again."""
    size = np.abs(z_scores) / (before(smooth(np.abs(z_scores), 12)) + 0.1)
    large = np.clip(size - 1.5, 0, 4)
    surprises = np.pad(np.nan_to_num(large - smooth(large, 250)), ((0, SEASONS_AHEAD), (0, 0)))
    lags = np.arange(520)

    def near(centres: Iterable[float], width: float) -> Floats:
        bumps = sum(np.exp(-(((lags - centre) / width) ** 2) / 2) for centre in centres)
        return lfilter(bumps * (lags >= SEASONS_AHEAD), [1.0], surprises, axis=0).astype(np.float32)

    quarters = 63 * np.arange(1, 9)
    found = [
        near([251.5], 1),
        near([63], 1.5),
        near(np.delete(quarters, [0, 3]), 2) / 2,
        near(quarters, 6) / 5,
    ]
    return np.stack(found, axis=-1)


def _own_features(returns: Floats, unit: Floats) -> Iterator[Floats]:
    for half_life in _HALF_LIVES:
        yield log_ratio(smooth(np.abs(returns), half_life), unit)
    for half_life in (5, 30, 250):
        yield log_ratio(np.sqrt(smooth(returns**2, half_life)), 1.35 * unit)
    for half_life in (2, 5, 12, 30, 80):  # falling prices raise volatility more than rising ones
        yield smooth(returns, half_life) / unit * half_life**0.5
    for half_life in (5, 80):
        yield 3 * smooth(np.where(np.isnan(returns), np.nan, returns == 0), half_life)
    yield smooth(np.isnan(returns).astype(float), 12)


def _market_features(
    z_scores: Floats, market: Floats, residuals: Floats, returns: Floats, unit: Floats, least: int
) -> Iterator[Floats]:
    for half_life in (2, 5, 12, 30):
        yield log_ratio(smooth(np.abs(market), half_life), smooth(np.abs(market), 250))
        yield 2 * smooth(market, half_life) * half_life**0.5
    dispersion = _mean_over_assets(np.abs(z_scores - market), least)
    for half_life in (2, 12):
        yield 2 * log_ratio(smooth(dispersion, half_life), smooth(dispersion, 250))
    for half_life in (5, 30, 1000):
        yield _mean_over_assets(log_ratio(smooth(np.abs(returns), half_life), unit), least)
    for half_life in (5, 30):
        yield log_ratio(smooth(np.abs(residuals), half_life), smooth(np.abs(z_scores), half_life)) + 0.5
    for half_life in (12, 80):
        spread = np.sqrt(smooth(z_scores**2, half_life) * smooth(market**2, half_life))
        together = 4 * smooth(z_scores * market, half_life) / (spread + 1e-6) - 2
        yield together
        yield _mean_over_assets(together, least)
    yield smooth(market, 80) * 15
    yield np.where(np.isnan(market), 0.0, 1.0)
