"""The learning rate as a function of the step, as a fraction of the peak."""

import math
from collections.abc import Sequence

from stoker.engine.settings import Optim
from stoker.errors import InputError


def lr_factor(optim: Optim, step: int, steps: int, lengthened: Sequence[Sequence[int]] = ()) -> float:
    """The factor for the step with index `step`.

    A stage that was `lengthened`, after so many steps and from such a length, warms up again from where its
    learning rate had fallen to. That takes at most half of the steps that are left.
    """
    if not lengthened or callable(optim.schedule):
        return _planned(optim, step, steps)
    *earlier, (done, before) = lengthened
    if step < done:  # after a rollback
        return lr_factor(optim, step, before, earlier)
    factor, warmup = _planned(optim, step, steps), min(_warmup_steps(optim, steps), (steps - done) // 2)
    if step + 1 >= done + warmup:
        return factor
    reached = lr_factor(optim, done - 1, before, earlier)
    if reached >= _planned(optim, done - 1, steps):
        return factor
    return min(factor, reached + (factor - reached) * (step + 1 - done) / warmup)


def _warmup_steps(optim: Optim, steps: int) -> int:
    return round(optim.warmup * steps) if optim.warmup < 1 else int(optim.warmup)


def _planned(optim: Optim, step: int, steps: int) -> float:
    """With a floor of 0 the last step still moves."""
    if callable(optim.schedule):
        if not 0 <= (factor := float(optim.schedule(step, steps))) < math.inf:
            raise InputError(f"The schedule gave {factor} at index {step}. It has to be 0 or more.")
        return factor
    if step < (warmup := _warmup_steps(optim, steps)):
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
