"""From prices to the inputs of an exported `forecast` graph. It needs NumPy and SciPy, and not Stoker."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from .features import LEAST_HISTORY, Floats, describe


def build(prices: Any, folder: Path = Path(__file__).parents[1]) -> dict[str, Floats]:
    """One input row for each asset, at the last of [row, asset] prices: the oldest first, NaN for a gap."""
    setup, levels = json.loads((folder / "model.json").read_text()), 100 * np.log(np.asarray(prices, float))
    levels = levels.reshape(len(levels), -1)
    levels = levels[~np.isnan(levels).all(axis=1)]
    features = describe(np.diff(levels, axis=0, prepend=np.nan))
    if len(lacking := np.flatnonzero(~features.seasoned[-1] | np.isnan(levels[-1]))):
        raise ValueError(
            f"The columns {lacking.tolist()} need a last price, and {LEAST_HISTORY} moves up to it."
        )
    assets = np.arange(levels.shape[1])
    parts = features.inputs(
        np.full_like(assets, len(levels) - 1), assets, setup["horizon"], not setup["market"]
    )
    unit = features.unit[-1].astype(np.float32)
    return dict(zip(("window", "state", "seasons", "unit"), [*parts, unit], strict=True))
