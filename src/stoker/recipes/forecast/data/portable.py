"""From prices to the inputs of an exported `forecast` graph. It needs NumPy and SciPy, and not Stoker."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from .features import LEAST_HISTORY, OWN_FEATURES, WINDOW, Floats, describe
from .jumps import settle, stale, too_cheap_to_split


def build(
    prices: Any, folder: Path = Path(__file__).parents[1], jumps: str | None = None
) -> dict[str, Floats]:
    """One input row for each asset, at the last of [row, asset] prices: the oldest first, NaN for a gap.

    `jumps` is "real" or "splits", for moves that could be either.
    """
    setup, values = json.loads((folder / "model.json").read_text()), np.asarray(prices, float)
    if hasattr(prices, "index") and hasattr(prices, "to_numpy"):
        raise ValueError("Pass an array, the oldest row first: the dates of a data frame are not read here.")
    if jumps not in (None, "real", "splits"):
        raise ValueError(f'jumps must be "real" or "splits", not {jumps!r}.')
    if values.ndim not in (1, 2) or (values <= 0).any() or np.isinf(values).any() or np.isnan(values).all():
        raise ValueError("Prices must be [row, asset] numbers above 0, with NaN for a gap.")
    levels = 100 * np.log(values.reshape(len(values), -1))
    levels = levels[~np.isnan(levels).all(axis=1)]
    returns = np.diff(levels, axis=0, prepend=np.nan)
    returns[stale(returns)] = np.nan
    settled = settle(returns, too_cheap_to_split(levels), jumps, len(levels) - 1)
    if columns := sorted({jump.asset for jump in settled.doubts}):
        raise ValueError(f'The columns {columns} jump as at a split. Pass jumps="splits" or jumps="real".')
    features = describe(settled.returns)
    if len(lacking := np.flatnonzero(~features.has_history[-1] | np.isnan(levels[-1]))):
        raise ValueError(
            f"The columns {lacking.tolist()} need a last price, and {LEAST_HISTORY} moves up to it."
        )
    state, unit, last = features.state[-1], features.unit[-1], len(levels) - 1
    in_market = (state[:, -1] > 0) & setup["market"]
    state[~in_market, OWN_FEATURES:] = 0
    ahead = features.seasons[
        last + 1 :, np.arange(len(state)), in_market.astype(int)
    ]  # [step, asset, season]
    seasons = np.pad(ahead, ((0, setup["horizon"]), (0, 0), (0, 0)))[: setup["horizon"]].swapaxes(0, 1)
    parts = {"window": (features.past[-WINDOW:] / unit).T, "state": state, "seasons": seasons, "unit": unit}
    return {name: np.ascontiguousarray(part, np.float32) for name, part in parts.items()}
