"""Detecting moves that are not real returns: splits, prices in another unit, and stale prices.

An ONNX export holds a copy of this file, so it imports nothing of Stoker's.
"""

from typing import NamedTuple

import numpy as np

from .features import Flags, Floats, before, smooth

STALE_ROWS = 10
_LEAST_JUMP = 33.0
_RATIOS = 100 * np.log([*range(2, 11), 12, 15, 20, 25, 30, 40, 50, 100, 1000])
_THREE_FOR_TWO, _BEYOND_BELIEF = -100 * np.log(1.5), 100 * np.log(12)
_UNITS = 100 * np.log([10, 100, 1000])
_HALF_LIFE, _FELT_FRACTION = 250, 0.1


class Jump(NamedTuple):
    row: int
    asset: int
    move: float
    rest: float
    """The move less its split ratio; NaN if none fits."""
    undone: bool
    """Whether it is half of a spike: one price that is far from both of its neighbours."""


class Settled(NamedTuple):
    returns: Floats
    fixed: list[Jump]
    masked: list[Jump]
    doubts: list[Jump]
    """The ambiguous ones, which the user must decide on."""


def stale(returns: Floats) -> Flags:
    """[row, asset]: unchanged prices from the tenth in a row on, which would look like low volatility."""
    still = np.cumsum(returns == 0, axis=0)
    at_last_move = np.maximum.accumulate(still * (np.abs(returns) > 0), axis=0)
    return (returns == 0) & (still - at_last_move >= STALE_ROWS)


def too_cheap_to_split(levels: Floats) -> Flags:
    """From [row, asset] log prices. Nobody splits a share that costs under 1, as adjusted ones often do."""
    first = np.take_along_axis(levels, np.isnan(levels).argmin(axis=0)[None], axis=0)
    return (before(levels) < 0) & (first != 0)  # a history that was rebased to 1 tells no price


def settle(returns: Floats, cheap: Flags, jumps: str | None, first: int, felt: bool = True) -> Settled:
    """[row, asset] returns without splits and spikes. `jumps` is "real", "splits", or None if not known.

    An ambiguous jump goes into `doubts` if it is in row `first` or later or, with `felt`, if it still
    affects the volatility there. An older one is masked, which is safe either way.
    """
    found = Settled(returns.copy(), [], [], [])
    for jump in [] if jumps == "real" else _find(returns, cheap):
        if jumps == "splits" or jump.undone:
            found.returns[jump.row, jump.asset] = jump.rest
            found.fixed.append(jump)
        elif jump.row >= first or (felt and _is_felt(jump, returns[:, jump.asset], first)):
            found.doubts.append(jump)
        else:
            found.returns[jump.row, jump.asset] = np.nan
            found.masked.append(jump)
    return found


def _is_felt(jump: Jump, returns: Floats, first: int) -> bool:
    weights, past = 0.5 ** (np.arange(first, -1, -1) / _HALF_LIFE), returns[: first + 1]
    ordinary = weights @ np.where(np.abs(past) < _LEAST_JUMP, past**2, 0)
    return (
        weights[jump.row] * jump.move**2 > _FELT_FRACTION * ordinary
        and not np.isnan(returns[first - 1 :]).all()
    )


def _find(returns: Floats, cheap: Flags) -> list[Jump]:
    """A split shows as its ratio, times an ordinary move. A crash seldom comes so close to a ratio."""
    sizes, found = np.abs(returns), []
    if not (sizes > _LEAST_JUMP).any():
        return []
    ordinary = np.minimum(sizes, _LEAST_JUMP)
    # A jump must not inflate its own baseline, and the first rows have no moves before them.
    early, typical = np.cumsum(sizes >= 0, axis=0) <= 10, np.ma.median(np.ma.masked_invalid(sizes), axis=0)
    usual = np.nan_to_num(np.where(early, 1.3 * np.ma.filled(typical, 0), before(smooth(ordinary, 30))))
    padded = np.pad(returns, ((1, 1), (0, 0)), constant_values=np.nan)
    for row, asset in np.argwhere(sizes > np.maximum(_LEAST_JUMP, 6 * usual)).tolist():
        move, slack = returns[row, asset], float(np.clip(5 * usual[row, asset], 1, 15))
        back = np.abs(padded[[row, row + 2], asset] + move) < slack
        undone = bool(back.any() and abs(move) > 25 * usual[row, asset])
        rests = move - np.sign(move) * (_UNITS if undone else _RATIOS)
        rest = rests[np.abs(rests).argmin()]
        if abs(rest) > slack:
            # Falls by a third are common enough to be held to a closer fit.
            fits = abs(move - _THREE_FOR_TWO) < min(0.6 * slack, 4) and abs(move) > 12 * usual[row, asset]
            rest = move - _THREE_FOR_TWO if fits and not undone else np.nan
        may_be_split = not np.isnan(rest) and not (move < 0 and cheap[row, asset])
        others = np.delete(returns[row], asset)
        others = others[~np.isnan(others)]
        with_market = len(others) > 1 and np.median(others / move) > 0.5
        if abs(move) > _BEYOND_BELIEF or (not with_market and (undone or may_be_split)):
            found.append(Jump(row, asset, float(move), float(rest), undone))
    return found
