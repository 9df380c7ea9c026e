"""From files of prices or returns, as people download them, to a panel."""

import itertools
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePath

import numpy as np
import xxhash
from numpy.typing import NDArray

from stoker.errors import InputError, Say, listing
from stoker.inputs.dates import is_date, read_dates
from stoker.inputs.grids import HEADER_WITHIN_LINES
from stoker.inputs.numbers import NumberReader, is_gap, is_number
from stoker.inputs.sniffing import sniff
from stoker.inputs.tables import Row, Table, read_rows
from stoker.inputs.unpacking import TABLE_SUFFIXES, files_in
from stoker.recipes.forecast import layout as layouts
from stoker.recipes.forecast.config import Format
from stoker.recipes.forecast.features import Floats, before
from stoker.recipes.forecast.panel import Panel, Times

MOST_CELLS = 10_000_000
MOST_ASSETS = 2000
_TOTALS = re.compile(r"(grand )?(total|sum|average|mean|count|min|max)s?:?", re.IGNORECASE)


@dataclass(frozen=True)
class Series:
    """One asset's values in one file, without the gaps."""

    asset: str
    times: Times
    values: Floats
    lines: NDArray[np.int64]
    source: str
    """Such as "prices.csv, line", to which a number of `lines` is added."""
    in_percent: bool = False
    """Whether the cells have a percent sign, and the values are therefore fractions."""

    def place(self, index: int) -> str:
        return f"{self.source} {self.lines[index]}"


class Reader:
    """Gathers series from tables, and says how it read them."""

    def __init__(self, form: Format, say: Say, encoding: str | None = None) -> None:
        self._form, self._say, self._encoding = form, say, encoding
        self._cells = 0

    def read(self, paths: Sequence[Path]) -> tuple[Panel, list[int]]:
        """The files as one history, each going on from the one before; and the row at which each begins."""
        parts: list[list[Series]] = []
        for path in paths:
            parts.append(self._read_path(path))
        return self._panel(str(paths[0]), _in_sequence(paths, parts))

    def read_table(self, table: Table) -> Panel:
        return self._panel(table.name, [list(self._series(table, self._say))])[0]

    def _read_path(self, path: Path) -> list[Series]:
        found: list[Series] = []
        notes: dict[str, list[str]] = defaultdict(list)
        for file in files_in(path, TABLE_SUFFIXES, self._say):
            table, own = read_rows(sniff(file, self._encoding), layouts.find_table), list[str]()
            found += self._series(table, own.append)
            for note in own:
                notes[note.removeprefix(table.name)].append(table.name)
        for note, names in notes.items():
            self._say(listing(names, 2) + note)
        if not found:
            raise InputError(f"{path} holds no table with a price in it.")
        if len({series.source for series in found}) > 1:
            for series in found:
                if series.times.dtype.kind != "M":
                    raise InputError(
                        f"{series.place(0)} has no date, so it cannot be lined up with the other files. "
                        "Add a column of dates, or move the file away."
                    )
        return found

    def _series(self, table: Table, say: Say) -> Iterator[Series]:
        layout, rows = self._open(table)
        places = [place for place in (*layout.series, layout.date, layout.asset) if place is not None]
        table.columns = [layout.titles[place] or str(place + 1) for place in places]
        kept = self._keep(table, layout, rows, places)
        for note in [*(f"{table.name}: {note}" for note in layout.notes), *table.notes()]:
            say(note)
        if not kept:
            return
        count, lines = len(layout.series), np.array([row.line for row in kept])
        groups = {"": np.arange(len(kept))} if layout.asset is None else _by_asset(table, kept)
        times = None if layout.date is None else self._times(table, kept, count)
        if times is None:
            say(f"{table.name} has no dates: rows count as steps, the oldest first")
        numbers = NumberReader(table, range(count), kept, self._form.decimal)
        stem = re.sub(r"(\.[a-z]\w{1,6})?(\.(gz|bz2|xz))?$", "", PurePath(table.name).name, flags=re.I)
        for column, title in enumerate(layout.series.values()):
            values = np.array([numbers.read(row, column) for row in kept])
            percent = any(row.cells[column].endswith("%") for row in kept[:HEADER_WITHIN_LINES])
            for name, members in groups.items():
                when = np.arange(1, len(members) + 1) if times is None else times[members]
                asset, source = name or title or stem, f"{table.name}, {table.unit}"
                whole = Series(asset, when, values[members], lines[members], source, percent)
                _refuse_repeats([whole])
                if (known := ~np.isnan(whole.values)).any():
                    yield Series(asset, when[known], whole.values[known], whole.lines[known], source, percent)
                else:
                    say(f"{table.name}: {asset} has no value, and was left out")

    def _open(self, table: Table) -> tuple[layouts.Layout, Iterator[Row]]:
        """The layout, and the rows of data at the header's width."""
        head = list(itertools.islice(table.rows, HEADER_WITHIN_LINES))
        cells = [row.cells for row in head]
        if (first := layouts.first_data_row(cells)) is None:
            raise InputError(f"{table.name} has no rows of prices in its first {HEADER_WITHIN_LINES} lines.")
        header = [cells[place] for place in layouts.header_rows(cells, first)]
        usual = sorted(len(row) for row in cells[first:] if any(row))
        width = max([*map(len, header), usual[len(usual) // 2]])
        if width > 10 * MOST_ASSETS:
            raise InputError(f"{table.name} has {width:,} columns, and the limit is {MOST_ASSETS:,} assets.")
        if len(header) == 1 and len(header[0]) == width - 1 and is_date(cells[first][0]):
            header = [["", *header[0]]]  # as R writes a table with named rows
        elif header and table.delimiter:
            width = max(map(len, header))

        def widened(cells: list[str]) -> list[str]:
            return cells if len(cells) == width else [*cells, *[""] * width][:width]

        def rows() -> Iterator[Row]:
            for row in itertools.chain(head[first:], table.rows):
                if table.delimiter and any(row.cells[width:]):
                    raise InputError(
                        f"{table.place(row)}: {len(row.cells)} cells, but the table has {width} columns. "
                        f"Put quotes around a number that holds {table.delimiter!r}."
                    )
                if row.cells in header:
                    table.oddities["repeat the header, and were left out"] += 1
                elif any(row.cells):
                    table.oddities["end early; their last cells count as empty"] += (
                        table.delimiter is not None and len(row.cells) < width
                    )
                    yield Row(row.line, widened(row.cells))
            table.oddities = +table.oddities

        sample = [widened(row) for row in cells[first:] if any(row) and row not in header]
        returns = self._form.returns is not None
        layout = layouts.work_out(table.name, [*map(widened, header)], sample, self._form.column, returns)
        names = list(layout.series.values())
        if twice := sorted({name for name in names if names.count(name) > 1}):
            raise InputError(
                f"{table.name}: more than one column holds {listing(twice)}. Rename or remove one."
            )
        return layout, rows()

    def _keep(
        self, table: Table, layout: layouts.Layout, rows: Iterable[Row], places: list[int]
    ) -> list[Row]:
        """Only the cells at `places`, and no notes or totals."""
        kept, count = [], len(layout.series)
        for row in rows:
            cells = [row.cells[place] for place in places]
            cells[count:] = map(sys.intern, cells[count:])
            if layout.date is not None and _is_remark(cells[count], cells[:count]):
                table.oddities["hold a note or a total, and were left out"] += 1
                continue
            self._cells += count
            if self._cells > MOST_CELLS:
                raise InputError(
                    f"{table.place(row)}: this is past the limit of {MOST_CELLS:,} values. "
                    "Use fewer assets or a shorter history."
                )
            kept.append(Row(row.line, cells))
        return kept

    def _times(self, table: Table, rows: list[Row], column: int) -> Times:
        cells = [row.cells[column] for row in rows]
        short = min(len(cells[0]), len(cells[-1])) < 5
        if short and all(re.fullmatch(r"\d{1,9}", cell) for cell in cells):  # years, or a count of steps
            return np.array(cells, np.int64)
        local, offsets = read_dates(cells, lambda index: table.place(rows[index]), self._form.date_order)
        if len(np.unique(local // 86_400)) == len(np.unique(local)):
            return (local // 86_400).astype("datetime64[D]")
        return (local - offsets).astype("datetime64[s]")

    def _panel(self, name: str, parts: list[list[Series]]) -> tuple[Panel, list[int]]:
        everything = [series for part in parts for series in part]
        if not everything:
            raise InputError(f"{name} holds no price.")
        assets = {asset: at for at, asset in enumerate(dict.fromkeys(series.asset for series in everything))}
        times = np.unique(np.concatenate([series.times for series in everything]))
        if len(assets) > MOST_ASSETS or len(times) * len(assets) > MOST_CELLS:
            raise InputError(
                f"{name} has {len(assets):,} assets at {len(times):,} times. The limits are {MOST_ASSETS:,} "
                f"assets and {MOST_CELLS:,} values, gaps included. Use fewer assets or a shorter history."
            )
        returns, levels = np.full((2, len(times), len(assets)), np.nan)
        quoted, starts = np.zeros(returns.shape, bool), [0]
        for part in parts:
            # Where files overlap, the later one gives its own return, as it may be adjusted otherwise.
            by_asset: dict[str, list[Series]] = defaultdict(list)
            for series in part:
                by_asset[series.asset].append(series)
                levels[np.searchsorted(times, series.times), assets[series.asset]] = self._logs(series)
            for own in by_asset.values():
                _refuse_repeats(own)
            new = slice(starts[-1], np.searchsorted(times, max(s.times.max() for s in part), side="right"))
            returns[new] = (levels if self._form.returns else levels - before(levels))[new]
            quoted[new] = ~np.isnan(levels[new])
            starts.append(int(new.stop))
        panel = Panel(name, times, list(assets), returns, quoted, _fingerprint(parts))
        self._check(panel)
        return panel, starts[:-1]

    def _logs(self, series: Series) -> Floats:
        """Percent log prices, or percent log returns."""
        kind, values = self._form.returns, series.values
        if kind is not None and kind.endswith("percent") and not series.in_percent:
            values = values / 100
        if kind is not None and kind.startswith("log"):
            wrong, cause = np.abs(values) > 50, "is too large for a log return. Mend it, or check --returns."
        elif kind is not None:
            wrong, cause = values <= -1, "is a loss of 100% or more. Mend it, or check --returns."
        else:
            wrong = values <= 0
            cause = (
                "is no price, as it is not above 0. Mend it or leave it empty. For returns, pass --returns."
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
        if self._form.returns and len(known) and not 0.001 < (usual := np.abs(known).mean()) < 30:
            self._say(
                f"{panel.name}: a typical return is {usual:.2g}%. Is --returns {self._form.returns} right?"
            )
        begun, unfinished = panel.quoted.cumsum(0) > 0, panel.quoted[::-1].cumsum(0)[::-1] > 0
        if (gaps := (begun & unfinished & ~panel.quoted).sum(axis=0)).any():
            assets = listing(panel.assets[column] for column in np.flatnonzero(gaps))
            self._say(
                f"{panel.name}: {gaps.sum():,} values of {assets} are missing, and their returns masked"
            )


def _fingerprint(parts: list[list[Series]]) -> str:
    digest = xxhash.xxh3_64()
    for number, part in enumerate(parts):
        for series in part:
            order = np.argsort(series.times)
            digest.update(repr((number, series.asset, series.in_percent, len(order))).encode())
            digest.update(series.times[order].astype(np.int64).tobytes() + series.values[order].tobytes())
    return digest.hexdigest()


def _is_remark(date: str, values: list[str]) -> bool:
    if date[:1].isdigit() or is_date(date):
        return False
    return bool(_TOTALS.fullmatch(date)) or not any(map(is_number, values))


def _by_asset(table: Table, rows: list[Row]) -> dict[str, NDArray[np.int64]]:
    members = defaultdict(list)
    for index, row in enumerate(rows):
        if not row.cells[-1] and not is_gap(row.cells[0]):
            raise InputError(f'{table.place(row)}: "{table.columns[-1]}" is empty. Name the asset.')
        members[row.cells[-1]].append(index)
    return {name: np.array(indices) for name, indices in members.items() if name}


def _refuse_repeats(parts: list[Series]) -> None:
    times = np.concatenate([series.times for series in parts])
    order = np.argsort(times, kind="stable")
    if len(repeats := np.flatnonzero(times[order][1:] == times[order][:-1])):
        places = [series.place(index) for series in parts for index in range(len(series.times))]
        first, second = order[repeats[0] : repeats[0] + 2]
        advice = ", or pass --column NAME if each file is an asset of its own" * (len(parts) > 1)
        raise InputError(
            f"{places[second]}: the date {times[second]} of {parts[0].asset} is a duplicate of "
            f"{places[first]}. Remove one{advice}."
        )


def _in_sequence(paths: Sequence[Path], parts: list[list[Series]]) -> list[list[Series]]:
    """Check that each file goes on from the one before, and name and number its rows to match."""
    for number in range(1, len(parts)):
        earlier, later, path = parts[number - 1], parts[number], paths[number]
        end, dated = max(series.times.max() for series in earlier), earlier[0].times.dtype.kind == "M"
        if dated != (later[0].times.dtype.kind == "M"):
            raise InputError(f"Only one of {paths[number - 1]} and {path} has dates. Give both or neither.")
        shift = end if not dated and min(series.times.min() for series in later) <= 1 else 0
        alone = len({s.asset for s in earlier}) == len(later) == 1  # it may be named after its file
        parts[number] = [
            replace(s, asset=earlier[0].asset if alone else s.asset, times=s.times + shift) for s in later
        ]
        if max(series.times.max() for series in parts[number]) <= end:
            raise InputError(
                f"{path} has no row after {end}, where {paths[number - 1]} ends. Held-out data must come "
                "later. To score other assets of the same period, use stoker evaluate."
            )
    return parts
