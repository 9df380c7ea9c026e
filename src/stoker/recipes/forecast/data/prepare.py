"""Splitting a history by time into training, validation and test, and cutting windows and targets."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stoker.errors import InputError
from stoker.nn.transfers import to_device
from stoker.recipes.forecast.config import Config, Setup
from stoker.recipes.forecast.data.extras import BAR_FEATURES, describe_extras
from stoker.recipes.forecast.data.features import (
    LEAST_HISTORY,
    OWN_FEATURES,
    SEASONS_AHEAD,
    WINDOW,
    Features,
    Floats,
    describe,
)
from stoker.recipes.forecast.data.panel import Panel
from stoker.recipes.forecast.data.seen import Seen
from stoker.recipes.forecast.model.copula import COMPONENTS, COMPONENTS_IF_SKEWED, running_components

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

    def __init__(self, panel: Panel, setup: Setup, group: int | None = None) -> None:
        """With `group`, every so many consecutive assets are a market of their own."""
        self.panel, self.horizon, self.group = panel, setup.horizon, group or len(panel.assets)
        parts = [vars(describe(own, setup.skewed)).values() for own in self._by_group(panel.returns)]
        self._features = features = Features(*map(_side_by_side, zip(*parts, strict=True)))
        if not setup.market:
            features.state[..., OWN_FEATURES:] = 0
        self._extras = np.zeros((1, 1, BAR_FEATURES * setup.skewed), np.float32)  # for all rows and assets
        if setup.skewed and panel.extras is not None:
            self._extras = describe_extras(panel.extras, panel.returns, features.unit)
        self._components = COMPONENTS_IF_SKEWED if setup.skewed else COMPONENTS
        self.unit = features.unit
        self.ready = features.has_history & panel.quoted  # [row, asset]: whether it gets a forecast
        self._returns = np.pad(panel.returns, ((0, self.horizon), (0, 0)), constant_values=np.nan)
        self._tables: dict[torch.device, list[Tensor]] = {}

    def _by_group(self, values: Floats) -> list[Floats]:
        return np.split(values, values.shape[1] // self.group, axis=1)

    @functools.cached_property
    def components(self) -> Floats:
        return _side_by_side(
            [running_components(own, self._components) for own in self._by_group(self._features.z_scores)]
        )

    def windows(
        self, rows: Tensor, assets: Tensor, alone: Tensor | None = None, barless: Tensor | None = None
    ) -> Windows:
        """Gathered on the arguments' device, without a sync. The flags mask a row's market and its bars."""
        if (device := rows.device) not in self._tables:
            own = self._features
            tables = map(
                torch.from_numpy, (own.past, own.state, self._extras, own.seasons, own.unit, self._returns)
            )
            # MPS has no float64.
            self._tables[device] = [t if rows.is_cpu else to_device(t.float(), device) for t in tables]
        past, states, extras, seasons, units, returns = self._tables[device]
        state, unit = states[rows, assets], units[rows, assets][:, None]
        extra = extras.expand(*units.shape, -1)[rows, assets]
        if alone is not None and barless is not None:
            state[:, OWN_FEATURES:].masked_fill_(alone[:, None], 0)
            extra[:, :BAR_FEATURES].masked_fill_(barless[:, None], 0)
        rows, assets, steps = rows[:, None], assets[:, None], torch.arange(self.horizon, device=device) + 1
        window = past[rows + torch.arange(1, WINDOW + 1, device=device), assets] / unit
        of_returns, of_residuals = seasons[rows + steps.clamp(max=SEASONS_AHEAD), assets].unbind(2)
        ahead = of_returns.lerp(of_residuals, state[:, -1:, None])
        ahead[:, SEASONS_AHEAD:].zero_()
        inputs = (window.float(), torch.cat([state, extra], 1), ahead)
        return Windows(inputs, unit.float(), returns[rows + steps, assets].float())

    def all_targets(self, origins: Rows, steps: int | None = None) -> Floats:
        """[origin, asset, step], NaN where the return is missing or the asset gets no forecast."""
        rows = origins[:, None, None] + np.arange(1, (steps or self.horizon) + 1)
        found = self._returns[rows, np.arange(len(self.panel.assets))[:, None]]
        return np.where(self.ready[origins, :, None], found, np.nan)

    def portfolio(self, origins: Rows, weights: Floats | None, simple: bool = False) -> tuple[Floats, Floats]:
        """Its [origin, asset] weights and its [origin] next return; 0 and NaN where an asset lacks a target.

        Without `weights`, it holds equal parts of the assets that have one. With `simple`, the
        weights apply to simple returns in percent, and not to log returns.
        """
        targets = self.all_targets(origins, steps=1)[..., 0]
        known, targets = ~np.isnan(targets), 100 * np.expm1(targets / 100) if simple else targets
        if weights is None:
            held = known / np.maximum(known.sum(axis=1, keepdims=True), 1)
        else:
            held = weights * (known | (weights == 0)).all(axis=1, keepdims=True)
        return held, np.where(held.any(axis=1), np.nansum(held * targets, axis=1), np.nan)

    def scorable(self, origins: Rows) -> NDArray[np.bool_]:
        """[origin, asset]: whether there is a forecast, and a target for it."""
        known = np.cumsum(~np.isnan(self._returns), axis=0, dtype=np.int32)
        return self.ready[origins] & (known[origins + self.horizon] > known[origins])

    def origins(self, start: int, stop: int) -> Rows:
        """The origins whose targets all lie in rows `start` to `stop` (exclusive). The rest are purged."""
        rows = np.arange(max(start - 1, 0), max(stop - self.horizon, 0))
        return rows[self.scorable(rows).any(axis=1) & ~self.panel.in_hindsight(rows)]


def _side_by_side(tables: Sequence[NDArray[Any]]) -> NDArray[Any]:
    return tables[0] if len(tables) == 1 else np.concatenate(tables, axis=1)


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
