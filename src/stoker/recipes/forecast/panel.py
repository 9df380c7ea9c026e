"""Returns by time and asset, and what looks wrong in them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.errors import InputError, listing
from stoker.inputs.dates import read_dates
from stoker.recipes.forecast.features import Flags, Floats, before, smooth

Times = NDArray[Any]
"""Days or seconds as datetime64; row numbers where the file has no dates."""

_STALE_ROWS = 10
_SPLIT_RATIOS = np.array([1.5, 2, 3, 4, 5, 6, 7, 8, 10, 15, 20, 25, 30, 50, 100])
_MOST_WARNINGS = 10


@dataclass(frozen=True)
class Panel:
    name: str
    times: Times
    assets: list[str]
    returns: Floats
    """[row, asset]: percent log returns from the row before; NaN where either price is missing."""
    quoted: Flags
    """[row, asset]: whether the file has a value."""
    fingerprint: str = ""
    """Of the values as the files give them: their logarithms differ in the last bit between processors."""

    @property
    def dated(self) -> bool:
        return self.times.dtype.kind == "M"

    def label(self, row: int) -> str | int:
        """The row's ISO date, or its number."""
        return str(self.times[row]) if self.dated else int(self.times[row])

    def first_row_from(self, when: str, flag: str) -> int:
        """The first row at or after a date, or a row number; the count of rows if there is none."""
        if not self.dated:
            if not when.isdecimal() or len(when) > 18:
                raise InputError(f'{self.name} has no dates, so {flag} takes a row number, not "{when}".')
            return int(np.searchsorted(self.times, int(when)))
        if len(when) == 4 and when.isdecimal():
            when += "-01-01"
        try:
            [moment] = np.subtract(*read_dates([when], lambda _: flag, "ymd")).astype("datetime64[s]")
        except InputError:
            raise InputError(f'{flag} takes a date such as 2021-03-04, not "{when}".') from None
        return int(np.searchsorted(self.times.astype("datetime64[s]"), moment))


def doubts(panel: Panel) -> list[str]:
    """Stale runs and split-like jumps, by asset and date. They stay in the data."""
    found = [*_stale_runs(panel), *_jumps(panel)]
    shown = [f"{panel.name}: {asset} {doubt}" for asset, doubt in found[:_MOST_WARNINGS]]
    if rest := list(dict.fromkeys(asset for asset, _ in found[_MOST_WARNINGS:])):
        shown.append(f"{panel.name}: there are more stale runs or split-like jumps in {listing(rest, 20)}.")
    return shown


def _stale_runs(panel: Panel) -> Iterator[tuple[str, str]]:
    for asset, returns in zip(panel.assets, panel.returns.T, strict=True):
        edges = np.flatnonzero(np.diff(returns == 0, prepend=False, append=False)).reshape(-1, 2)
        if len(runs := edges[edges[:, 1] - edges[:, 0] >= _STALE_ROWS]):
            start, stop = max(runs, key=lambda run: run[1] - run[0])
            others = f", the longest of {len(runs)} such runs" * (len(runs) > 1)
            span = f"{panel.label(start)} to {panel.label(stop - 1)}"
            yield asset, f"does not move for {stop - start} rows, {span}{others}. Is the price stale?"


def _jumps(panel: Panel) -> Iterator[tuple[str, str]]:
    sizes = np.abs(panel.returns)
    usual = np.nan_to_num(before(smooth(sizes, 30)))
    for column, row in np.argwhere(((sizes > 35) & (sizes > 6 * usual)).T):
        misses = np.abs(100 * np.log(_SPLIT_RATIOS) - sizes[row, column])
        if misses.min() < 2 + min(usual[row, column], 3):
            ratio = np.exp(sizes[row, column] / 100)
            how = f"is {'multiplied' if panel.returns[row, column] > 0 else 'divided'} by {ratio:.2f}"
            yield (
                panel.assets[column],
                f"{how} on {panel.label(row)}. If that is a split, use adjusted prices.",
            )
