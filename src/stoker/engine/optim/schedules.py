"""The learning rate as a function of the step, as a fraction of the peak."""

import math

from stoker.engine.settings import Optim
from stoker.errors import InputError


def lr_factor(optim: Optim, step: int, steps: int) -> float:
    """The factor for the step with index `step`. With a floor of 0 the last step still moves."""
    if callable(optim.schedule):
        if not 0 <= (factor := float(optim.schedule(step, steps))) < math.inf:
            raise InputError(f"The schedule gave {factor} at index {step}. It has to be 0 or more.")
        return factor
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
            height = _half_cosine(_within_cycle(optim, since, span))
    return optim.floor + (1 - optim.floor) * height


def _within_cycle(optim: Optim, since: int, span: int) -> float:
    """The last cycle is the last of which half fits, and it ends with the stage, which so anneals fully."""
    start, period, growth = 0, optim.period, optim.period_growth
    if growth == 1:
        start = period * max(0, min(since // period, span // period - 1))
    while 2 * (span - start - period) >= period * growth:
        if since < start + period:
            return (since - start) / period
        start, period = start + period, period * growth
    return (since - start) / (span - start)


def _half_cosine(progress: float) -> float:
    return (1 + math.cos(math.pi * progress)) / 2
