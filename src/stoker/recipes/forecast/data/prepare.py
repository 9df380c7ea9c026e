"""Splitting a history by time into training, validation and test, and cutting windows and targets."""

import functools
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stoker.errors import InputError
from stoker.nn.transfers import to_device
from stoker.recipes.forecast.config import Config
from stoker.recipes.forecast.data.features import (
    LEAST_HISTORY,
    OWN_FEATURES,
    SEASONS_AHEAD,
    WINDOW,
    Floats,
    describe,
)
from stoker.recipes.forecast.data.panel import Panel
from stoker.recipes.forecast.data.seen import Seen
from stoker.recipes.forecast.model.copula import running_components

Rows = NDArray[np.int64]
Splits = dict[str, Rows]
"""The origins of "train", "val" and perhaps "test"."""

_VAL_FRACTION = 0.15
_LEAST_ORIGINS = {"train": 30, "val": 5, "test": 1}
_WORDS = {"train": "training", "val": "validation", "test": "test"}


class Windows(NamedTuple):
    inputs: tuple[Tensor, Tensor, Tensor]
    """The network's window, state and seasons."""
    unit: Tensor
    """[row, 1]: the typical size of a return."""
    followed: Tensor
    """[row, step]: the returns, NaN for those that are missing."""


class History:
    """A panel with its features. An origin is a row; its targets are the returns of the rows after it."""

    def __init__(self, panel: Panel, horizon: int, market: bool = True) -> None:
        """Without `market`, the market features are zero, as for a model that was trained on few assets."""
        self.panel, self.horizon = panel, horizon
        self._features = features = describe(panel.returns)
        if not market:
            features.state[..., OWN_FEATURES:] = 0
        self.unit = features.unit
        self.ready = features.has_history & panel.quoted  # [row, asset]: whether it gets a forecast
        self._returns = np.pad(panel.returns, ((0, horizon), (0, 0)), constant_values=np.nan)
        self._tables: dict[torch.device, list[Tensor]] = {}

    @functools.cached_property
    def components(self) -> Floats:
        return running_components(self._features.z_scores)

    def has_market(self, origins: Rows) -> bool:
        return bool(self._features.state[origins, 0, -1].mean() > 0.1)

    def windows(self, rows: Tensor, assets: Tensor, alone: Tensor | None = None) -> Windows:
        """Gathered on the arguments' device, without a sync. `alone` masks the market features of a row."""
        if (device := rows.device) not in self._tables:
            own = self._features
            tables = map(torch.from_numpy, (own.past, own.state, own.seasons, own.unit, self._returns))
            # MPS has no float64.
            self._tables[device] = [t if rows.is_cpu else to_device(t.float(), device) for t in tables]
        past, states, seasons, units, returns = self._tables[device]
        state, unit = states[rows, assets], units[rows, assets][:, None]
        in_market = state[:, -1:] > 0 if alone is None else (state[:, -1:] > 0) & ~alone[:, None]
        state[:, OWN_FEATURES:].masked_fill_(~in_market, 0)
        rows, assets, steps = rows[:, None], assets[:, None], torch.arange(self.horizon, device=device) + 1
        window = past[rows + torch.arange(1, WINDOW + 1, device=device), assets] / unit
        ahead = seasons[rows + steps.clamp(max=SEASONS_AHEAD), assets, in_market.long()]
        ahead[:, SEASONS_AHEAD:].zero_()
        return Windows((window.float(), state, ahead), unit.float(), returns[rows + steps, assets].float())

    def all_targets(self, origins: Rows) -> Floats:
        """[origin, asset, step], NaN where the return is missing or the asset gets no forecast."""
        rows = origins[:, None, None] + np.arange(1, self.horizon + 1)
        found = self._returns[rows, np.arange(len(self.panel.assets))[:, None]]
        return np.where(self.ready[origins, :, None], found, np.nan)

    def scorable(self, origins: Rows) -> NDArray[np.bool_]:
        """[origin, asset]: whether there is a forecast, and a target for it."""
        known = np.cumsum(~np.isnan(self._returns), axis=0, dtype=np.int32)
        return self.ready[origins] & (known[origins + self.horizon] > known[origins])

    def origins(self, start: int, stop: int) -> Rows:
        """The origins whose targets all lie in rows `start` to `stop` (exclusive). The rest are purged."""
        rows = np.arange(max(start - 1, 0), max(stop - self.horizon, 0))
        return rows[self.scorable(rows).any(axis=1)]


def split_rows(
    panel: Panel, config: Config, file_starts: dict[str, int], inherited: Seen
) -> dict[str, range]:
    """The rows whose returns belong to "train", "val" and perhaps "test".

    `file_starts` has the first row of each split that came as a file.
    """
    starts = dict(file_starts)
    for name, when in (("val", config.val_from), ("test", config.test_from)):
        if when is not None:
            starts[name] = panel.first_row_from(when, f"--{name}-from")
    end, trained = starts.get("test", len(panel.times)), inherited.trained.rows_in(panel)
    usual = end - max(round(_VAL_FRACTION * end), config.horizon + _LEAST_ORIGINS["val"])
    if (val := starts.get("val", max(usual, min(trained, end - 1), 0))) >= end and end < len(panel.times):
        raise InputError("Validation has to begin before the test. Give an earlier --val-from.")
    rows = {"train": range(val), "val": range(val, end)}
    rows |= {"test": range(end, len(panel.times))} if "test" in starts else {}
    for name, seen in (("val", trained), ("test", inherited.chosen.rows_in(panel))):
        if name in rows and seen >= max(rows[name].start, 1):
            rows[name] = range(seen, rows[name].stop)
            if len(rows[name]) < config.horizon - 1 + _LEAST_ORIGINS[name]:
                raise InputError(
                    f"The model of --init has seen {panel.name} up to {panel.label(seen - 1)}, which leaves "
                    f"too few rows for the {_WORDS[name]}. Add later rows, or train without --init. If these "
                    "are other assets than it saw, pass --new-data."
                )
    return rows


def split_origins(history: History, rows: dict[str, range]) -> Splits:
    panel, origins = history.panel, {name: history.origins(own.start, own.stop) for name, own in rows.items()}
    for name in reversed(origins):
        if len(origins[name]) < _LEAST_ORIGINS[name]:
            raise InputError(
                f"{panel.name} has {len(panel.times):,} rows, {panel.label(0)} to {panel.label(-1)}, "
                f"which leaves {len(origins[name])} {_WORDS[name]} origins; it takes {_LEAST_ORIGINS[name]}. "
                f"An origin needs {LEAST_HISTORY} price moves before it and {history.horizon} rows of its "
                "split after it. "
                "Give a longer history, other dates for the splits, or a shorter --horizon."
            )
    return origins


def thinned(origins: Rows, most: int) -> Rows:
    """An evenly spaced subsample of at most `most` origins."""
    return origins[:: -(-len(origins) // max(most, 1))]
