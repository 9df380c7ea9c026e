"""The learning rate as a function of the step, in shares of the peak."""

import math

from stoker.engine.settings import Optim


def rate_factor(optim: Optim, step: int, steps: int) -> float:
    """The factor for the step with index `step`. With a floor of 0 the last step still moves."""
    warmup = round(optim.warmup * steps) if optim.warmup < 1 else int(optim.warmup)
    if step < warmup:
        return (step + 1) / warmup
    since, span = step - warmup, max(1, steps - warmup)
    match optim.schedule:
        case "constant":
            height = 1.0
        case "linear":
            height = 1 - since / span
        case "constant-then-decay":
            height = min(1.0, (steps - step) / max(1, round(optim.decay * steps)))
        case "cosine":
            height = _half_cosine(since / span)
        case "restarts":
            period = optim.period
            while optim.period_growth > 1 and since >= period:
                since, period = since - period, period * optim.period_growth
            height = _half_cosine(since % period / period)
    return optim.floor + (1 - optim.floor) * height


def _half_cosine(progress: float) -> float:
    return (1 + math.cos(math.pi * progress)) / 2
