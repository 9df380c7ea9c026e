"""From files of prices or returns, as people download them, to a panel."""

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas
import xxhash

from stoker.errors import InputError, Say, listing
from stoker.inputs.grids import HEADER_WITHIN_LINES
from stoker.inputs.numbers import is_number
from stoker.inputs.records import rows_within
from stoker.inputs.sniffing import Sniffed, sniff
from stoker.inputs.tables import Row, Table, cell_text, read_rows
from stoker.inputs.unpacking import TABLE_SUFFIXES, files_in
from stoker.recipes.forecast.config import Format
from stoker.recipes.forecast.data.extras import BAR_MEASURES, measures_of
from stoker.recipes.forecast.data.features import Floats, before
from stoker.recipes.forecast.data.jumps import too_cheap_to_split
from stoker.recipes.forecast.data.panel import Panel
from stoker.recipes.forecast.data.prices import checks
from stoker.recipes.forecast.data.prices.header import find_table
from stoker.recipes.forecast.data.prices.series import (
    MOST_ASSETS,
    MOST_CELLS,
    Series,
    TableReader,
    usual_spellings,
)
from stoker.recipes.forecast.data.prices.times import looks_like_date, trading_days

Parts = list[list[Series]]
"""By the file or folder that they came from."""


class Reader:
    """Gathers series from tables, and says how it read them."""

    def __init__(
        self,
        form: Format,
        say: Say,
        encoding: str | None = None,
        sheet: str | None = None,
        asks: bool = True,
        covariates: Sequence[str] = (),
    ) -> None:
        """Without `asks`, the sanity checks are skipped, and returns across missing rows are not masked."""
        self._form, self._say, self._encoding, self._sheet, self._asks = form, say, encoding, sheet, asks
        self._tables, self._measures = TableReader(form, asks, covariates), BAR_MEASURES + len(covariates)

    def read(self, paths: Sequence[Path]) -> tuple[Panel, list[int]]:
        """The files as one history, each going on from the one before; and the row at which each begins."""
        parts = [self._read_path(path) for path in paths]
        for path, part in zip(paths, parts, strict=True):
            if part[0].dated != parts[0][0].dated:
                raise InputError(f"Only one of {paths[0]} and {path} has dates. Give both or neither.")
        return self._panel(str(paths[0]), _in_sequence(paths, _on_one_clock(_spelt_alike(parts))))

    def read_frame(self, prices: Any) -> Panel:
        """Of a data frame, or what pandas makes one of."""
        if not (found := self._tables.series(table := _as_table("prices", prices), self._say)):
            raise InputError(f"{table.name} holds no price.")
        return self._panel(table.name, _on_one_clock([found]))[0]

    def _read_path(self, path: Path) -> list[Series]:
        found: list[Series] = []
        notes: dict[str, list[str]] = defaultdict(list)
        for file in files_in(path, TABLE_SUFFIXES, self._say):
            table, own = _open(sniff(file, self._encoding, self._sheet)), list[str]()
            found += self._tables.series(table, own.append)
            for note in own:
                notes[note.removeprefix(table.name)].append(table.name)
        for note, names in notes.items():
            self._say(listing(names, 2) + note)
        if not found:
            raise InputError(f"{path} holds no table with a price in it.")
        if len({series.source for series in found}) > 1:
            for series in found:
                if not series.dated:
                    raise InputError(
                        f"{series.place(0)} has no date, so it cannot be lined up with the other files. "
                        "Add a column of dates, or move the file away."
                    )
        return found

    def _panel(self, name: str, parts: Parts) -> tuple[Panel, list[int]]:
        everything = [series for part in parts for series in part]
        assets = {asset: at for at, asset in enumerate(dict.fromkeys(series.asset for series in everything))}
        times = np.unique(np.concatenate([series.times for series in everything]))
        if len(assets) > MOST_ASSETS or len(times) * len(assets) > MOST_CELLS:
            raise InputError(
                f"{name} has {len(assets):,} assets at {len(times):,} times. The limits are {MOST_ASSETS:,} "
                f"assets and {MOST_CELLS:,} values, gaps included. Use fewer assets or a shorter history."
            )
        returns, levels = np.full((2, len(times), len(assets)), np.nan)
        quoted, starts = np.zeros(returns.shape, bool), [0]
        has_extras = any(series.extras is not None for series in everything)
        extras = np.full((*returns.shape, self._measures), np.nan) if has_extras else None
        for part in parts:
            # Where files overlap, the later one gives its own return, as it may be adjusted otherwise.
            by_asset: dict[str, list[Series]] = defaultdict(list)
            for series in part:
                by_asset[series.asset].append(series)
                rows = np.searchsorted(times, series.times)
                levels[rows, assets[series.asset]] = self._logs(series)
                if extras is not None and series.extras is not None:
                    later = rows >= starts[-1]
                    extras[rows[later], assets[series.asset]] = measures_of(series.extras[later])
            for own in by_asset.values():
                _refuse_repeats(own, len(assets) == 1)
            new = slice(starts[-1], np.searchsorted(times, max(s.times.max() for s in part), side="right"))
            returns[new] = (levels if self._form.returns else levels - before(levels))[new]
            quoted[new] = ~np.isnan(levels[new])
            starts.append(int(new.stop))
        cheap = too_cheap_to_split(levels) & (self._form.returns is None)
        panel = Panel(
            name,
            times,
            list(assets),
            returns,
            quoted,
            cheap,
            _fingerprint(parts),
            extras,
            _fingerprint(parts, "extras"),
        )
        self._check(panel)
        if self._asks:
            checks.require_one_frequency(panel)
            if not self._form.returns and len(holes := checks.rows_after_holes(panel)):
                returns[holes] = np.nan
                dates = listing(map(panel.label, holes))
                self._say(f"{name}: rows are missing before {dates}, and the returns across them masked")
        return panel, starts[:-1]

    def _logs(self, series: Series) -> Floats:
        """Percent log prices, or percent log returns."""
        kind, values = self._form.returns, series.values
        if kind is not None and kind.endswith("percent") and not series.in_percent:
            values = values / 100
        if kind is not None and kind.startswith("log"):
            wrong, cause = np.abs(values) > 50, "is too large for a log return. Fix it, or check --returns."
        elif kind is not None:
            wrong, cause = values <= -1, "is a loss of 100% or more. Fix it, or check --returns."
        else:
            wrong = values <= 0
            cause = (
                "is no price, as it is not above 0. Fix it or leave it empty. For returns, pass --returns; "
                "to read another column, --column NAME."
            )
        if wrong.any():
            at = int(wrong.argmax())
            raise InputError(f"{series.place(at)}: {series.values[at]:g} for {series.asset} {cause}")
        return 100 * (
            np.log(values) if kind is None else values if kind.startswith("log") else np.log1p(values)
        )

    def _check(self, panel: Panel) -> None:
        known = panel.returns[~np.isnan(panel.returns)]
        if self._form.returns and len(known) > 50 and known.min() > 0:
            raise InputError(f"{panel.name} has no value below 0, so it holds prices. Leave out --returns.")
        if self._asks and self._form.returns and known.any() and (usual := np.abs(known).mean()) > 30:
            raise InputError(
                f"{panel.name}: with --returns {self._form.returns}, a typical return is {usual:.3g}%. "
                "If they are in percent, pass --returns simple-percent or log-percent."
            )
        begun, unfinished = panel.quoted.cumsum(0) > 0, panel.quoted[::-1].cumsum(0)[::-1] > 0
        if (gaps := (begun & unfinished & ~panel.quoted).sum(axis=0)).any():
            assets = listing(panel.assets[column] for column in np.flatnonzero(gaps))
            self._say(
                f"{panel.name}: {gaps.sum():,} values of {assets} are missing, and their returns masked"
            )


def _fingerprint(parts: Parts, of: Literal["values", "extras"] = "values") -> str:
    digest = xxhash.xxh3_64()
    for number, part in enumerate(parts):
        for series in (series for series in part if getattr(series, of) is not None):
            order = np.argsort(series.times)
            digest.update(repr((number, series.asset, series.in_percent, len(order))).encode())
            digest.update(
                series.times[order].astype(np.int64).tobytes() + getattr(series, of)[order].tobytes()
            )
    return digest.hexdigest()


def _open(found: Sniffed) -> Table:
    if found.kind == "json" and len(records := list(itertools.islice(found.records(), 2))) == 1:
        return _of_one_object(found.file.name, records[0][1])
    if found.kind == "text" and _is_spaced(found.start.splitlines()[:-1][:HEADER_WITHIN_LINES]):
        rows = (Row(number, _at_spaces(line)) for number, line in enumerate(found.lines(), 1))
        return Table(found.file.name, [], rows, " ", remarks=found.notes())
    return read_rows(found, find_table)


def _is_spaced(lines: list[str]) -> bool:
    """As R's write.zoo and NumPy's savetxt write a table."""
    last = [line for line in lines if line.strip()][-3:]
    whole = any(re.search(r"[,;\t|]", line) or is_number(line) or looks_like_date(line) for line in last)
    return bool(last) and not whole and all(len(c) > 1 and is_number(c[-1]) for c in map(_at_spaces, last))


def _at_spaces(line: str) -> list[str]:
    return [cell_text(cell.strip('"')) for cell in re.findall(r'"[^"]*"|\S+', line)]


def _of_one_object(name: str, whole: dict[str, Any]) -> Table:
    """A JSON file that is one object holds a list of rows, or each column's or each date's values."""
    if {"columns", "data"} <= whole.keys():  # as pandas writes it with orient="split"
        return _as_table(name, whole["data"], whole.get("index"), whole["columns"])
    if not all(isinstance(value, dict) for value in whole.values()):
        return _as_table(name, rows_within(iter([(1, whole)]), ()) or [whole])
    frame = pandas.DataFrame(whole)
    return _as_table(
        name,
        frame.T if all(looks_like_date(key) or re.fullmatch(r"\d{9,}", key) for key in whole) else frame,
    )


def _as_table(name: str, *data: Any) -> Table:
    try:
        frame = data[0].to_pandas() if hasattr(data[0], "to_pandas") else pandas.DataFrame(*data)
    except (ValueError, TypeError) as error:
        raise InputError(f"{name} is no path, and no table with a column for each asset ({error}).") from None
    titles = [
        f"column {title + 1}" if isinstance(title, int) and title < frame.shape[1] else str(title)
        for title in frame
    ]
    # As NumPy's own numbers, so that a 32-bit price reads as it prints.
    columns = [own.to_numpy(na_value=np.nan) if own.dtype.kind == "f" else own for _, own in frame.items()]
    if not isinstance(frame.index, pandas.RangeIndex):
        titles[:0] = map(cell_text, frame.index.names)
        columns[:0] = map(frame.index.get_level_values, range(frame.index.nlevels))
    grid = itertools.chain([titles], ([*map(cell_text, row)] for row in zip(*columns, strict=True)))
    return Table(name, [], itertools.starmap(Row, enumerate(grid)), unit="row")


def _spelt_alike(parts: Parts) -> Parts:
    """Over several files too, a ticker has one spelling."""
    counts = Counter[str]()
    for series in itertools.chain(*parts):
        counts[series.asset] += len(series.times)
    shown = usual_spellings(counts)
    return [[replace(series, asset=shown[series.asset]) for series in part] for part in parts]


def _on_one_clock(parts: Parts) -> Parts:
    """Use dates for daily data, whatever the time zone, and UTC if an asset has intraday prices."""
    if not parts[0][0].dated:
        return parts
    if any(
        len(np.unique(s.times)) > len(np.unique(s.times.astype("datetime64[D]")))
        for s in itertools.chain(*parts)
    ):
        return [[replace(series, times=series.times - series.offsets) for series in part] for part in parts]
    return [[replace(s, times=trading_days(s.times, s.offsets)) for s in part] for part in parts]


def _refuse_repeats(parts: list[Series], alone: bool) -> None:
    times = np.concatenate([series.times for series in parts])
    order = np.argsort(times, kind="stable")
    if len(repeats := np.flatnonzero(times[order][1:] == times[order][:-1])):
        places = [series.place(index) for series in parts for index in range(len(series.times))]
        first, second = order[repeats[0] : repeats[0] + 2]
        advice = ", or pass --asset-column NAME if a column tells assets apart" * alone
        if len(parts) > 1:
            advice = ", or pass --column NAME if each file is an asset of its own"
        raise InputError(
            f"{places[second]}: the date {times[second]} of {parts[0].asset} is a duplicate of "
            f"{places[first]}. Remove one{advice}."
        )


def _in_sequence(paths: Sequence[Path], parts: Parts) -> Parts:
    """Check that each file goes on from the one before, and name and number its rows to match."""
    for number in range(1, len(parts)):
        earlier, later, path = parts[number - 1], parts[number], paths[number]
        end, dated = max(series.times.max() for series in earlier), earlier[0].dated
        shift = end if not dated and min(series.times.min() for series in later) <= 1 else 0
        alone = len({s.asset for s in earlier}) == len(later) == 1  # it may be named after its file
        parts[number] = [
            replace(s, asset=earlier[0].asset if alone else s.asset, times=s.times + shift) for s in later
        ]
        if max(series.times.max() for series in parts[number]) <= end:
            raise InputError(
                f"{path} has no row after {end}, where {paths[number - 1]} ends. Held-out data must come "
                "later. To score the same period, use stoker evaluate --all-rows."
            )
    return parts
