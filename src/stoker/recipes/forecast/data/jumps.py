"""Detecting moves that are not real returns: splits, prices in another unit, and stale prices.

An ONNX export holds a copy of this file, so it imports nothing of Stoker's.
"""

from typing import NamedTuple

import numpy as np

from .features import LEAST_HISTORY, Flags, Floats, before, smooth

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
    alone: float | None = None
    """For a spike's first half: the return as it would stand in a history that ends there."""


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
    """By row. Only a spike is found with the help of a later row: the next."""
    sizes, found = np.abs(returns), dict[tuple[int, int], Jump]()
    if not (sizes > _LEAST_JUMP).any():
        return []
    # The first rows have no moves before them, so they go by those that precede the asset's first forecast.
    counts = np.cumsum(sizes >= 0, axis=0)
    typical = np.ma.median(np.ma.masked_invalid(np.where(counts <= LEAST_HISTORY, sizes, np.nan)), axis=0)
    recent = before(smooth(np.minimum(sizes, _LEAST_JUMP), 30))  # a jump must not inflate its own baseline
    usual = np.nan_to_num(np.where(counts <= 10, 1.3 * np.ma.filled(typical, 0), recent))
    following = np.concatenate([returns[1:], np.full_like(returns[:1], np.nan)])
    for row, asset in np.argwhere(sizes > np.maximum(_LEAST_JUMP, 6 * usual)).tolist():
        move, back = float(returns[row, asset]), float(following[row, asset])
        slack, others = float(np.clip(5 * usual[row, asset], 1, 15)), np.delete(returns[row], asset)
        others, is_absurd = others[~np.isnan(others)], abs(move) > _BEYOND_BELIEF
        with_market = len(others) > 1 and np.median(others / move) > 0.5
        if (row, asset) in found or (with_market and not is_absurd):
            continue
        rest = _less_ratio(move, _RATIOS, slack)
        # Falls by a third are common enough to be held to a closer fit.
        if abs(move - _THREE_FOR_TWO) < min(0.6 * slack, 4) and abs(move) > 12 * usual[row, asset]:
            rest = move - _THREE_FOR_TWO
        # A split shows as its ratio, times an ordinary move. A crash seldom comes so close to a ratio.
        is_suspect = is_absurd or not (np.isnan(rest) or (move < 0 and cheap[row, asset]))
        if abs(move + back) < slack and abs(move) > 25 * usual[row, asset]:
            mended = _less_ratio(move, _UNITS, slack)
            found[row, asset] = Jump(row, asset, move, mended, True, rest if is_suspect else move)
            found[row + 1, asset] = Jump(row + 1, asset, back, back + move - mended, True)
        elif is_suspect:
            found[row, asset] = Jump(row, asset, move, rest, False)
    return [found[place] for place in sorted(found)]


def _less_ratio(move: float, ratios: Floats, slack: float) -> float:
    """NaN if no ratio fits."""
    rests = move - np.sign(move) * ratios
    rest = float(rests[np.abs(rests).argmin()])
    return rest if abs(rest) <= slack else np.nan
