"""Scores and tests for probabilistic forecasts."""

import math

import numpy as np
from scipy import special, stats

from stoker.recipes.forecast.data.features import Flags, Floats, Indices

BASEL_ROWS = 250
ZONES, ZONE_STARTS = ("green", "yellow", "red"), (5, 10)
_RESAMPLES = 1999


def pinball(values: Floats, quantiles: Floats, levels: tuple[float, ...]) -> Floats:
    """The mean over the levels, which are the last axis of `quantiles`."""
    errors = values[..., None] - quantiles
    return (errors * (np.array(levels) - (errors < 0))).mean(axis=-1)


def energy_score(value: Floats, samples: Floats) -> float:
    """The energy score of a vector under [dimension, sample] draws.

    Pairing each draw with the next keeps it unbiased.
    """
    error = np.linalg.norm(samples - value[:, None].astype(samples.dtype), axis=0).mean()
    return float(error - np.linalg.norm(samples[:, 1:] - samples[:, :-1], axis=0).mean() / 2)


def diebold_mariano(gains: Floats, horizon: int) -> tuple[float, float]:
    """The mean of a series of gains and its Newey-West standard error, as near origins' targets overlap."""
    count, centred = len(gains), gains - gains.mean()
    if count < 4 * horizon + 4:
        return float(gains.mean()), math.inf
    lags = max(2 * horizon, round(count ** (1 / 3)))
    covariances = [centred[lag:] @ centred[: count - lag] / count for lag in range(lags + 1)]
    variance = 2 * np.dot(1 - np.arange(lags + 1) / (lags + 1), covariances) - covariances[0]
    return float(gains.mean()), math.sqrt(max(variance, 0) / count)


def _best_log_likelihood(breaches: Flags) -> float:
    rate = breaches.mean() if len(breaches) else 0.0
    return float(special.xlogy(breaches.sum(), rate) + special.xlog1py((~breaches).sum(), -rate))


def kupiec(breaches: Flags, level: float) -> float:
    """The p-value for breaches as frequent as `level`."""
    stated = breaches.sum() * math.log(level) + (~breaches).sum() * math.log1p(-level)
    return float(stats.chi2.sf(2 * (_best_log_likelihood(breaches) - stated), 1))


def christoffersen(breaches: Flags) -> float:
    """The p-value for a breach being as likely on the day after another as on any day."""
    after, later = breaches[:-1], breaches[1:]
    apart = _best_log_likelihood(later[after]) + _best_log_likelihood(later[~after])
    return float(stats.chi2.sf(2 * (apart - _best_log_likelihood(later)), 1))


def shortfall_test(breaches: Floats, tail_means: Floats) -> tuple[float | None, float | None]:
    """McNeil and Frey's test on the returns that breached, with the tail means that were forecast for them.

    It gives the mean ratio of the two, and the one-sided p-value for that being no more than 1. The ratios
    are so skewed that a t-test would miss many wrong models, so the t statistic is bootstrapped.
    """
    ratios = breaches / tail_means
    if len(ratios) < 3 or not ratios.std():
        return float(ratios.mean()) if len(ratios) else None, None
    draws = np.random.default_rng(0).choice(ratios - ratios.mean(), (_RESAMPLES, len(ratios)))
    as_large = draws.mean(axis=1) >= (ratios.mean() - 1) / ratios.std() * draws.std(axis=1)
    return float(ratios.mean()), float((as_large.sum() + 1) / (_RESAMPLES + 1))


def breaches_a_year(breaches: Flags) -> Indices:
    """The count in each window of BASEL_ROWS rows. Empty if there are fewer rows."""
    so_far = np.append(0, breaches.cumsum())
    return so_far[BASEL_ROWS:] - so_far[:-BASEL_ROWS]


def basel_zones(counts: Indices) -> Indices:
    """Indices into ZONES, for counts of 1% breaches in BASEL_ROWS rows."""
    return np.searchsorted(ZONE_STARTS, counts, "right")
