"""From one table to each asset's values and their times."""

import itertools
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import PurePath

import numpy as np
from numpy.typing import NDArray

from stoker.errors import InputError, Say, listing
from stoker.inputs.dates import Seconds
from stoker.inputs.grids import HEADER_WITHIN_LINES
from stoker.inputs.names import folded
from stoker.inputs.numbers import NumberReader, is_missing, is_number
from stoker.inputs.tables import Row, Table
from stoker.recipes.forecast.config import Format
from stoker.recipes.forecast.data.extras import BAR_FIELDS
from stoker.recipes.forecast.data.features import Floats
from stoker.recipes.forecast.data.prices import checks
from stoker.recipes.forecast.data.prices.header import first_data_row, header_rows
from stoker.recipes.forecast.data.prices.layout import Block, Layout, work_out
from stoker.recipes.forecast.data.prices.times import Times, joined, looks_like_date, read_times

MOST_CELLS = 10_000_000
MOST_ASSETS = 2000
_TOTALS = re.compile(r"(grand )?(total|sum|average|mean|count|min|max)s?:?", re.IGNORECASE)


@dataclass(frozen=True)
class Series:
    """One asset's values in one file, without the gaps."""

    asset: str
    times: Times
    offsets: Seconds
    """How far each time is ahead of UTC."""
    values: Floats
    lines: NDArray[np.int64]
    source: str
    """Such as "prices.csv, line", to which a number of `lines` is added."""
    in_percent: bool = False
    """Whether the cells have a percent sign, and the values are therefore fractions."""
    extras: Floats | None = None
    """[value, field]: those of its bar, then each covariate. None if the file has neither."""

    @property
    def dated(self) -> bool:
        return self.times.dtype.kind == "M"

    def place(self, index: int) -> str:
        return f"{self.source} {self.lines[index]}"


class TableReader:
    """Reads the tables of one history, and counts their values against the limit."""

    def __init__(self, form: Format, asks: bool, covariates: Sequence[str]) -> None:
        """With `asks`, an ambiguous layout is an error. Without it, the first reading is taken."""
        self._form, self._asks, self._covariates, self._cells = form, asks, covariates, 0

    def series(self, table: Table, say: Say) -> list[Series]:
        layout, rows = self._open(table)
        if self._asks and layout.doubts:
            raise InputError(f"{table.name} {layout.doubts[0]}")
        kept = self._keep(table, layout, rows)
        for note in [*(f"{table.name}: {note}" for note in layout.notes), *table.notes()]:
            say(note)
        blocks = zip(layout.blocks, kept, strict=True)
        return [one for block, own in blocks if own for one in self._of_block(table, layout, block, own, say)]

    def _of_block(
        self, table: Table, layout: Layout, block: Block, rows: list[Row], say: Say
    ) -> Iterator[Series]:
        """The rows hold the block's values, then the parts of its time, its further columns and the asset."""
        count, lines = len(block.series), np.array([row.line for row in rows])
        table = replace(
            table, columns=[layout.titles[at] or str(at + 1) for at in _columns_of(layout, block)]
        )
        groups = {"": np.arange(len(rows))} if layout.asset is None else _by_asset(table, rows)
        if self._asks and self._form.asset_column is None:
            checks.require_tickers(table.name, table.columns[-1], groups)
        times, offsets = None, np.zeros(len(rows), np.int64)
        if block.when:
            cells = joined(
                {part: [row.cells[at] for row in rows] for at, part in enumerate(block.when, count)}
            )
            times, offsets = read_times(cells, lambda index: table.place(rows[index]), self._form.date_order)
        else:
            say(f"{table.name} has no dates: rows count as steps, the oldest first")
        numbers = NumberReader(table, range(count), rows, self._form.decimal)
        try:
            columns = [np.array([numbers.read(row, column) for row in rows]) for column in range(count)]
        except InputError as fault:
            advice = " If only one column holds prices, pass --column NAME." * (layout.presumed and count > 1)
            raise InputError(f"{fault}{advice}") from None
        if self._asks and layout.presumed and self._form.returns is None:
            order = slice(None) if times is None else np.argsort(times)
            titles = [name or "column 1" for name in block.series.values()]
            checks.require_assets(table.name, titles, [values[order] for values in columns])
        stem = re.sub(r"(\.[a-z]\w{1,6})?(\.(gz|bz2|xz))?$", "", PurePath(table.name).name, flags=re.I)
        for column, (title, values) in enumerate(zip(block.series.values(), columns, strict=True)):
            extras = self._extras(table, block, [*block.series][column], rows)
            percent = any(row.cells[column].endswith("%") for row in rows[:HEADER_WITHIN_LINES])
            for name, members in groups.items():
                when = np.arange(1, len(members) + 1) if times is None else times[members]
                asset, known = name or title or stem, ~np.isnan(values[members])
                if len(own := members[known]):
                    source, more = f"{table.name}, {table.unit}", None if extras is None else extras[own]
                    yield Series(
                        asset, when[known], offsets[own], values[own], lines[own], source, percent, more
                    )
                else:
                    say(f"{table.name}: {asset} has no value, and was left out")

    def _extras(self, table: Table, block: Block, prices: int, rows: list[Row]) -> Floats | None:
        """A bar's cell that is no number counts as missing, as the prices do not depend on it."""
        if not block.bars[prices] and not block.covariates[prices]:
            return None
        places = {at: place for place, at in enumerate(block.further, len(block.series) + len(block.when))}
        bar, covariates = (
            {n: places[at] for n, at in own[prices].items()} for own in (block.bars, block.covariates)
        )
        numbers = NumberReader(table, [*bar.values(), *covariates.values()], rows, self._form.decimal)

        def if_readable(row: Row, place: int) -> float:
            try:
                return numbers.read(row, place)
            except InputError:
                return np.nan

        fields = [
            [if_readable(row, bar[name]) if name in bar else np.nan for row in rows] for name in BAR_FIELDS
        ]
        return np.column_stack(
            fields + [[numbers.read(row, place) for row in rows] for place in covariates.values()]
        )

    def _open(self, table: Table) -> tuple[Layout, Iterator[Row]]:
        """The layout, and the rows of data at the header's width."""
        head = list(itertools.islice(table.rows, HEADER_WITHIN_LINES))
        cells = [row.cells for row in head]
        if (first := first_data_row(cells)) is None:
            raise InputError(f"{table.name} has no rows of prices in its first {HEADER_WITHIN_LINES} lines.")
        header = [cells[at] for at in header_rows(cells, first)]
        usual = sorted(len(row) for row in cells[first:] if any(row))
        width = max([*map(len, header), usual[len(usual) // 2]])
        if width > 10 * MOST_ASSETS:
            raise InputError(f"{table.name} has {width:,} columns, and the limit is {MOST_ASSETS:,} assets.")
        named_rows = looks_like_date(cells[first][0]) or (cells[first][0] == "1" and cells[first][-1])
        if len(header) == 1 and len(header[0]) == width - 1 and named_rows:
            header = [["", *header[0]]]  # as R writes a table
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

        sample = [widened(row) for row in cells[first:] if any(row) and row not in header]
        layout = work_out(table.name, [*map(widened, header)], sample, self._form, self._covariates)
        names = Counter(folded(name) for block in layout.blocks for name in block.series.values())
        if twice := sorted(name or "the prices" for name, count in names.items() if count > 1):
            raise InputError(
                f"{table.name}: more than one column holds {listing(twice)}. Rename or remove one."
            )
        return layout, rows()

    def _keep(self, table: Table, layout: Layout, rows: Iterable[Row]) -> list[list[Row]]:
        """For each block, only its cells, and no notes or totals."""
        blocks = [(block, _columns_of(layout, block), list[Row]()) for block in layout.blocks]
        for row, (block, columns, kept) in ((row, own) for row in rows for own in blocks):
            cells, count = [row.cells[at] for at in columns], len(block.series)
            for at, word in layout.placeholders.items() if self._asks else ():
                if is_number(row.cells[at]):
                    raise InputError(
                        f'{table.place(row)}: "{layout.titles[at]}" has numbers from here on, and '
                        f'"{word[:40]}" before. Leave those cells empty, or remove the column.'
                    )
            cells[count:] = map(sys.intern, cells[count:])
            if block.when and _is_remark(cells[count], cells[:count]):
                table.oddities["hold a note or a total, and were left out"] += len(blocks) == 1 or any(cells)
                continue
            self._cells += count
            if self._cells > MOST_CELLS:
                raise InputError(
                    f"{table.place(row)}: this is past the limit of {MOST_CELLS:,} values. "
                    "Use fewer assets or a shorter history."
                )
            kept.append(Row(row.line, cells))
        return [kept for _, _, kept in blocks]


def _columns_of(layout: Layout, block: Block) -> list[int]:
    return [
        *block.series,
        *block.when.values(),
        *block.further,
        *([] if layout.asset is None else [layout.asset]),
    ]


def _is_remark(date: str, values: list[str]) -> bool:
    if len(values) == 1 and re.search(r"\d.* (dividend|splits?)$", values[0], re.IGNORECASE):
        return True
    if date[:1].isdigit() or looks_like_date(date):
        return False
    return bool(_TOTALS.fullmatch(date)) or not any(map(is_number, values))


def usual_spellings(counts: Counter[str]) -> dict[str, str]:
    """For each spelling of a ticker, the one to show: in capitals if there is such, and the commonest."""
    ranked = sorted(counts, key=lambda spelling: (spelling.isupper(), counts[spelling], spelling))
    shown = {folded(spelling): spelling for spelling in ranked}
    return {spelling: shown[folded(spelling)] for spelling in counts}


def _by_asset(table: Table, rows: list[Row]) -> dict[str, NDArray[np.int64]]:
    members, spellings = defaultdict(list), Counter(row.cells[-1] for row in rows)
    shown = usual_spellings(spellings)
    for index, row in enumerate(rows):
        if not row.cells[-1] and not is_missing(row.cells[0]):
            raise InputError(f'{table.place(row)}: "{table.columns[-1]}" is empty. Name the asset.')
        members[shown[row.cells[-1]]].append(index)
    return {name: np.array(indices) for name, indices in members.items() if name}
