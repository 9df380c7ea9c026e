"""Sanity checks of a parsed table: are these prices of assets, at one frequency?"""

import itertools
from collections.abc import Collection, Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from stoker.errors import InputError, listing
from stoker.inputs.dates import DAY_SECONDS
from stoker.recipes.forecast.data.features import LEAST_HISTORY, Floats, Indices
from stoker.recipes.forecast.data.panel import Panel
from stoker.recipes.forecast.data.prices.times import in_words, steps_between, usual_step
from stoker.recipes.forecast.data.prices.titles import CLOSES, OTHERS, key_of

_ROWS = 500
_NEIGHBOURS = 4
_COLUMNS_A_CHANCE = 12  # among more assets, one may look like something else by chance
# Of a stretch that shows another frequency: its rows, and the step below which thin trading could explain it.
_STRETCHES = ((12, 9 * 3600), (200, 0))


def require_assets(name: str, titles: Sequence[str], columns: Sequence[Floats]) -> None:
    """Refuse columns that behave like one asset's OHLC bars, or like volumes, whatever their titles."""
    logs = [np.log(np.where(values > 0, values, np.nan)) for values in columns]
    way_out = "Pass --column NAME for the one of prices, or --column all if each is an asset."
    bars = [
        [titles[at] for at in (first, *others)]
        for first in range(len(logs))
        for others in itertools.combinations(range(first + 1, min(first + _NEIGHBOURS + 1, len(logs))), 2)
        if _are_bars(np.stack([logs[at][-_ROWS:] for at in (first, *others)]))
    ]
    if _COLUMNS_A_CHANCE * len(bars) >= len(titles):
        raise InputError(
            f"{name}: {listing(bars[0])} move like one asset's high, low and close. Its columns are "
            f"{listing(titles, 12)}. {way_out}"
        )
    volumes = [title for title, own in zip(titles, columns, strict=True) if _is_volume(own)]
    if _COLUMNS_A_CHANCE * len(volumes) >= len(titles):
        raise InputError(f"{name}: {volumes[0]} jumps to and fro like a volume, not like a price. {way_out}")


def require_tickers(name: str, column: str, assets: Collection[str]) -> None:
    """Refuse a table of bars that was melted. OPEN and LOW are tickers too, and CLOSE is none."""
    keys = {key_of(asset) for asset in assets}
    if not keys.isdisjoint([*CLOSES, "price"]) and not keys.isdisjoint(OTHERS):
        raise InputError(
            f'{name}: {listing(assets)} in its column "{column}" are no assets. Keep only the rows of '
            f'prices, or pass --asset-column "{column}" if they are.'
        )


def _are_bars(logs: Floats) -> bool:
    """High, low and close: one always lies between the others, close to them, at no steady position."""
    logs = logs[:, ~np.isnan(logs).any(axis=0)]
    if logs.shape[1] < LEAST_HISTORY:
        return False
    low, middle, high = logs[np.argsort(logs.mean(axis=1))]
    if ((low <= middle) & (middle <= high)).mean() < 0.98:
        return False
    if np.median(high - low) >= 6 * np.abs(np.diff(middle)).mean():
        return False
    positions = ((middle - low) / (high - low).clip(1e-12)).clip(0, 1)
    return positions.std() < 0.02 or _autocorrelation(positions) < 0.4


def _is_volume(values: Floats) -> bool:
    """A volume makes large moves that revert, unlike a price's, or is a whole number in the millions."""
    if (values < 0).any():
        return False
    logs = np.log(values := values[values > 0])
    if len(moves := np.diff(logs)) < LEAST_HISTORY or (size := np.median(np.abs(moves))) < 0.04:
        return False
    reverts = np.mean((logs[5:] - logs[:-5]) ** 2) < 0.45 * 5 * np.mean(moves**2)
    is_count = np.median(values) > 1e6 and not (values % 1).any()
    return bool(is_count or (reverts and (size > 0.08 or len(moves) >= 100)))


def _autocorrelation(values: Floats) -> float:
    centred = values - values.mean()
    return float(centred[1:] @ centred[:-1] / max(centred @ centred, 1e-30))


def require_one_frequency(panel: Panel) -> None:
    counts = panel.quoted.sum(axis=0)
    thin = (counts > LEAST_HISTORY) & (10 * (~np.isnan(panel.returns)).sum(0) < counts)
    if len(apart := np.flatnonzero(thin)):
        assets = listing(panel.assets[at] for at in apart)
        raise InputError(
            f"{panel.name}: the prices of {assets} come at other times than the rest, so they give no "
            "returns. Keep the same times for all, or give each kind a file and a run of its own."
        )
    steps = steps_between(panel.times)
    for rows, least in _STRETCHES:
        if steps is not None and len(steps) > rows:
            starts = np.append(np.arange(0, len(steps) - rows, rows // 4), len(steps) - rows)
            usual = usual_step(sliding_window_view(steps, rows)[starts])
            if usual.max() > 2.5 * max(usual.min(), least):
                one, other = (
                    f"{in_words(usual[at])} around {panel.label(starts[at] + rows // 2)}"
                    for at in sorted((usual.argmin(), usual.argmax()))
                )
                raise InputError(
                    f"{panel.name}: rows are apart by {one}, but by {other}. Keep one frequency."
                )


def rows_after_holes(panel: Panel) -> Indices:
    """A return across weeks of missing rows is not that of one step."""
    if (steps := steps_between(panel.times)) is None or panel.step_seconds is None:
        return np.zeros(0, int)
    return 1 + np.flatnonzero(steps > max(10 * panel.step_seconds, 14 * DAY_SECONDS))
