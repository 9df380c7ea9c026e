"""Features from what a file has beside its prices: bars, volumes and a user's covariates.

Row t depends on rows 0 to t alone, and a feature is 0 where the file lacks what it needs.
An ONNX export holds a copy of this file, so it imports nothing of Stoker's.
"""

from collections.abc import Iterator

import numpy as np

from .features import Floats, before, log_ratio, smooth

BAR_FIELDS = ("open", "high", "low", "close", "volume")
BAR_MEASURES = 2
BAR_FEATURES, FEATURES_A_COVARIATE = 8, 3


def measures_of(fields: Floats) -> Floats:
    """From [..., BAR_FIELDS + covariate] to a bar's volatility in percent, its log volume and the covariates.

    The volatility is Garman and Klass's, or Parkinson's without an open and a close; NaN if the high is not
    above the low. Both are ratios within one bar, so it does not matter whether bars are adjusted.
    """
    bars, covariates = np.split(np.moveaxis(fields, -1, 0), [len(BAR_FIELDS)])
    opening, high, low, close, volume = np.log(np.where(bars > 0, bars, np.nan))
    width, body = np.where(high > low, high - low, np.nan), np.abs(close - opening)
    variance = np.where(body <= width, width**2 / 2 - (np.log(4) - 1) * body**2, width**2 / np.log(16))
    return np.stack([100 * np.sqrt(variance), volume, *covariates], axis=-1)


def describe_extras(extras: Floats, returns: Floats, unit: Floats) -> Floats:
    """[row, asset, feature], from [row, asset, measure]: those of the bars, then each covariate."""
    ranges, volumes, *covariates = np.moveaxis(extras, -1, 0)
    found = [*_of_ranges(ranges, returns, unit), *_of_volumes(volumes)]
    found += [feature for values in covariates for feature in _of_covariate(values)]
    return np.clip(np.nan_to_num(np.stack(found, axis=-1)), -5, 5).astype(np.float32)


def _of_ranges(ranges: Floats, returns: Floats, unit: Floats) -> Iterator[Floats]:
    """By how much the recent ranges show more volatility than the recent returns do."""
    known = ~np.isnan(ranges + returns)
    ranges, sizes = np.where(known, ranges, np.nan), np.where(known, np.abs(returns), np.nan)
    ranges = ranges * smooth(sizes, 250) / smooth(ranges, 250)  # a range misses the night's move
    for half_life in (0.5, 2, 5, 12, 30):
        usual = smooth(np.abs(returns), max(half_life, 2))
        yield 2 * known * (log_ratio(smooth(ranges, half_life), unit) - log_ratio(usual, unit))


def _of_volumes(volumes: Floats) -> Iterator[Floats]:
    for recent, usual in ((0.5, 12), (2, 30), (12, 80)):
        yield 4 * ~np.isnan(volumes) * (smooth(volumes, recent) - smooth(volumes, usual))


def _of_covariate(values: Floats) -> Iterator[Floats]:
    """Its level against the last year's and the last month's, and its change. A gap keeps the last value."""
    latest = np.maximum.accumulate(np.arange(len(values))[:, None] * ~np.isnan(values), axis=0)
    values = np.take_along_axis(values, latest, axis=0)
    for apart in (values - smooth(values, 250), values - smooth(values, 12), values - before(values)):
        # The second term keeps the rounding error of a constant from being scaled up.
        yield apart / (np.sqrt(smooth(apart**2, 250)) + 1e-9 * np.abs(values) + 1e-300)
