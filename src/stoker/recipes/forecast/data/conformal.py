"""Adaptive conformal calibration: each quantile moves out after a breach, and slowly back in otherwise.

This is quantile tracking (Gibbs and Candès 2021; Angelopoulos, Candès and Tibshirani 2023) on the logarithm
of a quantile's distance from the median. Each origin runs it afresh over the MEMORY rows before it, so its
forecast does not depend on which other origins are asked for.
An ONNX export holds a copy of this file, so it imports nothing of Stoker's.
"""

import numpy as np
from scipy import special

from .features import Floats, Indices

LEVELS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 0.75, 0.9, 0.95, 0.975, 0.99)
"""Those that are tracked, scored, and given by default."""
MEMORY = 1000
_MEDIAN = len(LEVELS) // 2
_TAILS = np.minimum(LEVELS, 1 - np.array(LEVELS)).astype(np.float32)
# A 1% quantile moves out by 8% at a breach. Commoner ones learn from more breaches, so less from each. The
# inner ones barely move: they are no value at risk, and their noise would cost the most pinball loss.
_RATES = np.array([0.08, 0.04, 0.036, 0.007, 0.002, 0, 0.002, 0.007, 0.036, 0.04, 0.08], np.float32)


def stretches(quantiles: Floats, followed: Floats, origins: Indices) -> Floats:
    """[origin, series, level]: the factors on each quantile's distance from the median.

    Args:
        quantiles: [row, series, level], of the next return as forecast at consecutive rows.
        followed: [row, series], that return. Where either is NaN, the row does not count.
        origins: indices of those rows. An origin reads only the rows before it.
    """
    median = quantiles[..., _MEDIAN, None]
    with np.errstate(divide="ignore", invalid="ignore"):
        reached = np.log(((followed[..., None] - median) / (quantiles - median)).clip(0))
    reached[..., _MEDIAN] = np.nan
    reached = np.pad(reached.astype(np.float32), ((MEMORY, 0), (0, 0), (0, 0)), constant_values=np.nan)
    relief = _RATES * _TAILS * ~np.isnan(reached)
    logs = np.zeros((len(origins), *reached.shape[1:]), np.float32)
    for rows in origins + np.arange(max(MEMORY - origins.max(), 0), MEMORY)[:, None]:
        logs += _RATES * (reached[rows] > logs) - relief[rows]
    return np.exp(logs, dtype=float)


def factors_at(stretch: Floats, scores: Floats) -> Floats:
    """[..., value]: [..., level] factors at the levels that have these [..., value] normal scores."""
    knots, stretch = np.delete(special.ndtri(LEVELS), _MEDIAN), np.delete(stretch, _MEDIAN, axis=-1)
    places = np.interp(scores, knots, np.arange(len(knots)))
    places = places.reshape((1,) * (stretch.ndim - places.ndim) + places.shape)
    below = np.minimum(places.astype(int), len(knots) - 2)
    low, high = (np.take_along_axis(stretch, at, axis=-1) for at in (below, below + 1))
    return low + (places - below) * (high - low)


def stretched(quantiles: Floats, stretch: Floats, levels: tuple[float, ...] = LEVELS) -> Floats:
    """[..., level] quantiles at rising `levels`, which include 0.5. An outer one moves out, not to cross."""
    middle = levels.index(0.5)
    median = quantiles[..., middle, None]
    apart = (quantiles - median) * factors_at(stretch, special.ndtri(levels))
    lower = np.minimum.accumulate(apart[..., middle::-1], axis=-1)[..., :0:-1]
    return median + np.concatenate([lower, np.maximum.accumulate(apart[..., middle:], axis=-1)], axis=-1)
