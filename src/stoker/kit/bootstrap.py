"""Confidence intervals from resampling the scored rows."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from stoker.kit.summary import Interval

Indices = NDArray[np.int64]


def bootstrap(
    statistics: Callable[[Indices], Sequence[float]], rows: int, copies: float = 1
) -> list[Interval]:
    """A 95% percentile interval for each number that `statistics` computes from the indices of a resample.

    Where the rows count as `copies` copies each of independent rows, a resample is that much smaller.
    """
    from scipy import stats  # slow to import, and prediction does not need it

    if (size := round(rows / copies)) < 2:
        return [(-math.inf, math.inf) for _ in statistics(np.arange(rows))]
    lows, highs = stats.bootstrap(
        (np.arange(rows),),
        lambda indices: statistics(indices[:size]),
        n_resamples=1000,
        batch=20,
        vectorized=False,
        method="percentile",
        random_state=np.random.default_rng(0),
    ).confidence_interval
    return list(zip(lows.tolist(), highs.tolist(), strict=True))
