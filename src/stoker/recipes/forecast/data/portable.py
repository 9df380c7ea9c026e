"""From prices to the inputs of an exported `forecast` graph, and from its outputs to calibrated quantiles.

It needs NumPy and SciPy, and not Stoker.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from scipy import special

from .conformal import LEVELS, MEMORY, stretched, stretches
from .extras import BAR_FIELDS, describe_extras, measures_of
from .features import LEAST_HISTORY, OWN_FEATURES, SEASONS_AHEAD, WINDOW, Floats, describe
from .jumps import settle, stale, too_cheap_to_split

_FOLDER = Path(__file__).parents[1]
_WINDOWS_A_PASS = 2048


def build(
    prices: Any, folder: Path = _FOLDER, jumps: str | None = None, columns: Mapping[str, Any] | None = None
) -> dict[str, Floats]:
    """One input row for each asset, at the last of [row, asset] prices: the oldest first, NaN for a gap.

    `jumps` is "real" or "splits", for moves that could be either. `columns` has the model's covariates, and
    perhaps "open", "high", "low", "close" and "volume": each like `prices`, or [row] if the assets share it.
    """
    history = _History(prices, folder, jumps, columns or {})
    return history.inputs(len(history.returns) - 1)


def quantiles(
    session: Any,
    prices: Any,
    folder: Path = _FOLDER,
    jumps: str | None = None,
    columns: Mapping[str, Any] | None = None,
) -> Floats:
    """[asset, step, level], as `stoker predict` gives them. `session` runs model.onnx."""
    history = _History(prices, folder, jumps, columns or {})
    last, asked = len(history.returns) - 1, history.setup["levels"]
    levels = tuple(sorted({*asked, *LEVELS}))
    found = _skewed_quantiles(session.run(None, history.inputs(last)), levels)
    if history.setup["skewed"]:
        rows = np.arange(max(last - MEMORY, 0), last)
        past, assets = [], len(found)
        for some in np.array_split(rows, min(-(-len(rows) * assets // _WINDOWS_A_PASS), len(rows))):
            inputs = [history.inputs(row) for row in some.tolist()]
            outputs = session.run(
                None, {name: np.concatenate([own[name] for own in inputs]) for name in inputs[0]}
            )
            past.append(_skewed_quantiles(outputs, LEVELS, steps=1).reshape(len(some), assets, -1))
        followed = np.where(history.ready[rows], history.returns[rows + 1], np.nan)
        found = stretched(
            found, stretches(np.concatenate(past), followed, np.array([len(rows)]))[0, :, None], levels
        )
    return found[..., [levels.index(level) for level in asked]]


def _skewed_quantiles(outputs: list[Floats], levels: tuple[float, ...], steps: int | None = None) -> Floats:
    """[asset, step, level] of Hansen's skewed t, from the graph's outputs, which may lack a skew."""
    parameters = (*outputs[:3], *(outputs[4:] or [0 * outputs[0]]))
    mu, scale, nu, skew = (own[:, :steps, None].astype(float) for own in parameters)
    mean = 4 * skew * np.sqrt(nu) / ((nu - 1) * special.beta(0.5, nu / 2))
    width = scale / np.sqrt(1 + 3 * skew**2 - mean**2 * (nu - 2) / nu)
    side = np.where(np.array(levels) < (1 - skew) / 2, 1 - skew, 1 + skew)
    return mu + width * (side * special.stdtrit(nu, 0.5 + (np.array(levels) - (1 - skew) / 2) / side) - mean)


class _History:
    def __init__(self, prices: Any, folder: Path, jumps: str | None, columns: Mapping[str, Any]) -> None:
        self.setup, values = json.loads((folder / "model.json").read_text()), _array(prices)
        if jumps not in (None, "real", "splits"):
            raise ValueError(f'jumps must be "real" or "splits", not {jumps!r}.')
        if values.ndim != 2 or (values <= 0).any() or np.isinf(values).any() or np.isnan(values).all():
            raise ValueError("Prices must be [row, asset] numbers above 0, with NaN for a gap.")
        steps = ~np.isnan(values).all(axis=1)
        levels = 100 * np.log(values[steps])
        returns = np.diff(levels, axis=0, prepend=np.nan)
        returns[stale(returns)] = np.nan
        settled = settle(returns, too_cheap_to_split(levels), jumps, len(levels) - 1)
        if jumping := sorted({jump.asset for jump in settled.doubts}):
            raise ValueError(
                f'The columns {jumping} jump as at a split. Pass jumps="splits" or jumps="real".'
            )
        self.returns, self._features = settled.returns, describe(settled.returns, self.setup["skewed"])
        self.ready = self._features.has_history & ~np.isnan(levels)
        if len(lacking := np.flatnonzero(~self.ready[-1])):
            raise ValueError(
                f"The columns {lacking.tolist()} need a last price, and {LEAST_HISTORY} moves up to it."
            )
        self._features.state[..., OWN_FEATURES:] *= self.setup["market"]
        extras = describe_extras(self._measures(columns, values)[steps], self.returns, self._features.unit)
        self._extras = extras if self.setup["skewed"] else extras[..., :0]

    def _measures(self, columns: Mapping[str, Any], prices: Floats) -> Floats:
        covariates = self.setup["covariates"]
        if not {*covariates} <= columns.keys() <= {*BAR_FIELDS, *covariates}:
            raise ValueError(f"columns must have the covariates {covariates}, and may have {BAR_FIELDS}.")
        given = (_array(columns[name]) if name in columns else np.nan for name in (*BAR_FIELDS, *covariates))
        return measures_of(np.stack([np.where(np.isnan(prices), np.nan, own) for own in given], axis=-1))

    def inputs(self, row: int) -> dict[str, Floats]:
        own, horizon = self._features, self.setup["horizon"]
        state, unit, ahead = (
            own.state[row],
            own.unit[row],
            own.seasons[row + 1 :][: min(horizon, SEASONS_AHEAD)],
        )
        ahead = ahead[:, :, 0] + state[:, -1:] * (ahead[:, :, 1] - ahead[:, :, 0])  # [step, asset, season]
        parts = {
            "window": (own.past[row + 1 :][:WINDOW] / unit).T,
            "state": np.concatenate([state, self._extras[row]], axis=1),
            "seasons": np.pad(ahead, ((0, horizon - len(ahead)), (0, 0), (0, 0))).swapaxes(0, 1),
            "unit": unit,
        }
        return {name: np.ascontiguousarray(part, np.float32) for name, part in parts.items()}


def _array(table: Any) -> Floats:
    if hasattr(table, "index") and hasattr(table, "to_numpy"):
        raise ValueError("Pass an array, the oldest row first: the dates of a data frame are not read here.")
    values = np.asarray(table, float)
    return values[:, None] if values.ndim == 1 else values
