"""The panel of returns by time and asset, and cleaning it of splits and stale prices."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from stoker.errors import InputError, Say, listing
from stoker.inputs.dates import read_dates
from stoker.recipes.forecast.data.features import Flags, Floats, Indices
from stoker.recipes.forecast.data.jumps import STALE_ROWS, Jump, settle, stale
from stoker.recipes.forecast.data.prices.times import Times, in_words, steps_between, usual_step


@dataclass(frozen=True)
class Panel:
    name: str
    times: Times
    assets: list[str]
    returns: Floats
    """[row, asset]: percent log returns from the row before; NaN where either price is missing."""
    quoted: Flags
    """[row, asset]: whether the file has a value."""
    cheap: Flags
    """[row, asset]: whether the price before is too low for a split."""
    fingerprint: str = ""
    """Of the values as the files give them: their logarithms differ in the last bit between processors."""
    extras: Floats | None = None
    """[row, asset, measure]: those of the bars, then each covariate. None if the file has neither."""
    extras_fingerprint: str = ""
    spikes: tuple[tuple[int, str, float], ...] = ()
    """The returns that were mended in view of the next row: each one's row, asset and value until then."""

    @property
    def dated(self) -> bool:
        return self.times.dtype.kind == "M"

    @property
    def step_seconds(self) -> int | None:
        """The usual time from row to row, if the file tells it."""
        steps = steps_between(self.times)
        return None if steps is None or not len(steps) else int(usual_step(steps))

    def require_step(self, trained: int | None) -> None:
        """Refuse a model whose rows were so many seconds apart, if these are of another frequency."""
        if (own := self.step_seconds) and trained and max(own, trained) > 1.4 * min(own, trained):
            raise InputError(
                f"{self.name} has a row every {in_words(own)}, and the model was trained on one every "
                f"{in_words(trained)}. Give it such prices, or train a model on these."
            )

    def label(self, row: int) -> str | int:
        """The row's ISO date, or its number."""
        return str(self.times[row]) if self.dated else int(self.times[row])

    def until(self, when: str) -> "Panel":
        """Without the rows after a time, or after all of a day."""
        moment = self._moment(when, "--until")
        times = self.times.astype("datetime64[D]") if self.dated and ":" not in when else self.times
        if not (rows := int((times <= moment).sum())):
            raise InputError(f"{self.name} begins at {self.label(0)}, after --until {when}.")
        return self.as_of(rows - 1)

    def as_of(self, row: int) -> "Panel":
        """As it was known at that row, where a spike still looked like any other jump."""
        cut = self._cut(slice(row + 1))
        returns = cut.returns.copy()
        for _, asset, before in (spike for spike in self.spikes if spike[0] == row):
            returns[row, self.assets.index(asset)] = before
        spikes = tuple(spike for spike in self.spikes if spike[0] < row)
        return replace(cut, times=self.times[: row + 1], returns=returns, spikes=spikes)

    def in_hindsight(self, rows: Indices) -> Flags:
        """Whether each row was mended in view of the next. A forecast from such a row needs `as_of`."""
        return np.isin(rows, [row for row, _, _ in self.spikes])

    def of_assets(self, columns: Indices) -> "Panel":
        assets = [self.assets[at] for at in columns]
        spikes = tuple(spike for spike in self.spikes if spike[1] in assets)
        return replace(self._cut((slice(None), columns)), assets=assets, spikes=spikes)

    def _cut(self, index: Any) -> "Panel":
        tables = {name: getattr(self, name) for name in ("returns", "quoted", "cheap", "extras")}
        return replace(self, **{name: own[index] for name, own in tables.items() if own is not None})

    def first_row_from(self, when: str, flag: str) -> int:
        """The first row at or after a date, or a row number; the count of rows if there is none."""
        return int((self.times < self._moment(when, flag)).sum())

    def _moment(self, when: str, flag: str) -> int | np.datetime64:
        if not self.dated:
            if not when.isdecimal() or len(when) > 18:
                raise InputError(f'{self.name} has no dates, so {flag} takes a row number, not "{when}".')
            return int(when)
        if len(when) == 4 and when.isdecimal():
            when += "-01-01"
        try:
            [moment] = np.subtract(*read_dates([when], lambda _: flag, "ymd")).astype("datetime64[s]")
        except InputError:
            raise InputError(f'{flag} takes a date such as 2021-03-04, not "{when}".') from None
        return moment


def without_jumps(panel: Panel, jumps: str | None, first: int, say: Say, felt: bool = True) -> Panel:
    """With splits and spikes fixed or masked. The arguments are those of `jumps.settle`."""

    def named(some: list[Jump]) -> str:
        return listing(
            f"{panel.assets[jump.asset]} {'times' if jump.move > 0 else 'divided by'} "
            f"{np.exp(min(abs(jump.move), 5000) / 100):.3g} at {panel.label(jump.row)}"
            for jump in some
        )

    found = settle(panel.returns, panel.cheap, jumps, first, felt)
    if found.doubts:
        raise InputError(
            f"{panel.name}: a split or a change of unit, or a real move? {named(found.doubts)}. "
            "Pass --jumps splits to take them out, or --jumps real to keep them."
        )
    told = {"took out splits or spikes": found.fixed, "masked old moves that may be splits": found.masked}
    for what in filter(told.get, told):
        say(f"{panel.name}: {what} (--jumps real keeps them): {named(told[what])}")
    spikes = tuple(
        (own.row, panel.assets[own.asset], own.alone) for own in found.fixed if own.alone is not None
    )
    return replace(panel, returns=found.returns, spikes=spikes)


def without_stale(panel: Panel, say: Say) -> Panel:
    masked = stale(panel.returns)
    last = {panel.assets[column]: row for row, column in np.argwhere(masked)}
    if named := listing(f"{asset} (last at {panel.label(row)})" for asset, row in last.items()):
        say(f"{panel.name}: masked {masked.sum():,} prices unchanged for {STALE_ROWS} rows or more: {named}")
    return replace(panel, returns=np.where(masked, np.nan, panel.returns))
