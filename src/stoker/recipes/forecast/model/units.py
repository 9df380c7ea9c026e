"""The units of forecasts, and the step from log returns to money."""

import math

from torch import Tensor

RETURNS, MONEY = "percent log return", "money"
_LARGEST_FACTOR = 10


def simple_returns(log_returns: Tensor) -> Tensor:
    """Both in percent. Beyond a tenfold rise it goes on as a straight line.

    The exponential of a Student-t has no mean, so a short position would otherwise have no shortfall.
    """
    logs = log_returns / 100
    within = logs.clamp(max=math.log(_LARGEST_FACTOR))
    return logs.sub_(within).mul_(_LARGEST_FACTOR).add_(within.expm1_()).mul_(100)
