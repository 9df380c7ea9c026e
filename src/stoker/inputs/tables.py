"""The one table reader. However a table was saved, its cells come out as the same text."""

import contextlib
import functools
import itertools
import json
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from stoker.errors import InputError, suggest
from stoker.inputs import grids, records
from stoker.inputs.grids import column_key
from stoker.inputs.sniffing import Sniffed, sniff
from stoker.inputs.unpacking import unpacked

Records = Callable[[], Iterator[tuple[int, Mapping[str, Any]]]]
"""Gives the rows and their numbers anew on each call."""

# A spreadsheet's errors, also in German, French, Spanish, Italian and Portuguese, and a database's null.
ERROR_CELLS = {
    "#N/A N/A",
    "\\N",
    *"#N/A #DIV/0! #VALUE! #REF! #NAME? #NUM! #NULL! #SPILL! #CALC! #ERROR!".split(),
}
ERROR_CELLS |= {
    *"#NV #WERT! #BEZUG! #ZAHL! #VALEUR! #NOM? #N/D #¡VALOR! #¡REF! #¡DIV/0! #VALORE! #VALOR!".split()
}


@dataclass(frozen=True, slots=True)
class Row:
    line: int
    cells: list[str]
    values: Mapping[str, Any] | None = field(default=None, compare=False)
    """If the row was a record, as in JSON: its filled cells as they were given, by column."""


@dataclass
class Table:
    name: str
    columns: list[str]
    rows: Iterator[Row]
    """A lazy iterator, which can be consumed once."""
    delimiter: str | None = None
    unit: str = "line"
    remarks: list[str] = field(default_factory=list)
    oddities: Counter[str] = field(default_factory=Counter)
    """How many rows so far were dropped or padded, by the reason."""

    def place(self, row: Row) -> str:
        return f"{self.name}, {self.unit} {row.line}"

    @functools.cached_property
    def _indices(self) -> dict[str, int]:
        return {spell(name): at for spell in (column_key, str) for at, name in enumerate(self.columns)}

    def find(self, column: str) -> int | None:
        return self._indices.get(column, self._indices.get(column_key(column)))

    def require(self, column: str, advice: str = "") -> int:
        if (index := self.find(column)) is None:
            known = suggest(column, self.columns)
            raise InputError(f'{self.name} has no column "{column}". {known} {advice}'.strip())
        return index

    def notes(self) -> list[str]:
        """What the user should know about how the file was read."""
        return [*(f"{self.name}: {n:,} rows {why}" for why, n in self.oddities.items() if n), *self.remarks]


def file_and_line(place: str) -> tuple[str, int] | None:
    """Of a place as `Table.place` spells it; None for any other."""
    found = re.fullmatch(r"(.+), (?:line|row) (\d+)", place)
    return (found[1], int(found[2])) if found else None


def cell_text(value: object) -> str:
    """A value as a CSV file would spell it, and "" if missing. Text stays text, so "NA" and "007" survive."""
    if isinstance(value, str):
        text = value.strip().replace("\r\n", "\n").replace("\xa0", " ")
        if not text.isascii():
            text = unicodedata.normalize("NFC", text.encode(errors="replace").decode())
        return "" if text in ERROR_CELLS else text
    if isinstance(value, np.floating | np.datetime64):  # else 0.1 gains digits, and a time becomes a number
        value = float(str(value)) if isinstance(value, np.floating) else value.astype("datetime64[us]")
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, bool | list | tuple | dict):
        return json.dumps(value, ensure_ascii=False, default=lambda x: getattr(x, "tolist", x.__str__)())
    if value is None or (text := str(value).removesuffix(" 00:00:00")) in ("nan", "NaN", "<NA>", "NaT"):
        return ""
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e16:
        return str(int(value))
    return cell_text(value.decode(errors="replace") if isinstance(value, bytes) else text)


@contextlib.contextmanager
def open_table(
    path: Path,
    wanted: Collection[str],
    encoding: str | None = None,
    lines_as: str | None = None,
    *,
    sheet: str | None = None,
    keep_blank: bool = False,
) -> Iterator[Table]:
    """Open a table whose header is known by the `wanted` column names.

    With `lines_as`, a .txt file or a pipe without such a header is one column of that name. With
    `keep_blank`, no row is left out, so that none is shifted: empty ones and headers come as blank rows.
    """
    with unpacked(path) as plain:
        yield read_table(sniff(plain, encoding, sheet), wanted, lines_as, keep_blank=keep_blank)


def read_table(
    found: Sniffed, wanted: Collection[str], lines_as: str | None = None, *, keep_blank: bool = False
) -> Table:
    name, suffix = found.file.name, found.file.suffix
    if found.has_records:
        whole = suffix == ".json" and found.start[:1] == "{" and records.rows_within(found.records(), wanted)
        read = (lambda: enumerate(whole, 1)) if whole else lambda: found.records(keep_blank)
        table = from_records(name, read, "row" if whole else found.unit, wanted, keep_blank=keep_blank)
        table.remarks = found.notes()
        return table
    if lines_as is not None and suffix in (".txt", "") and found.start and not found.is_table_with(wanted):
        lines = enumerate(itertools.chain([lines_as], found.lines()))
        table = Table(name, [], (Row(n, [cell_text(line)]) for n, line in lines), remarks=found.notes())
    else:
        table = read_rows(found, lambda rows: grids.find_header(rows, wanted), words=True)
    return _under_header(table, wanted, keep_blank)


def read_rows(found: Sniffed, find: grids.Finder, *, words: bool = False) -> Table:
    """Unnamed columns, from the header that `find` finds. With `words`, data need hold no number."""
    if found.is_blank():
        raise InputError(f"{found.file.name} is empty.")
    table = Table(name := found.file.name, [], iter(()), None, found.unit, found.notes())
    if found.kind in ("parquet", "npz"):
        grid = found.typed_rows()
    elif found.kind == "workbook":
        grid = grids.workbook(found.file.path, name, find, found.sheet, table.remarks.append, words)
    elif found.kind == "json":
        named = from_records(name, found.records, "line")
        grid = itertools.chain([(0, named.columns)], ((row.line, row.cells) for row in named.rows))
    else:
        table.delimiter, grid = grids.delimited(found.lines, name, find)
    table.rows = (Row(line, [cell_text(value) for value in values]) for line, values in grid)
    return table


def _under_header(table: Table, wanted: Collection[str], keep_blank: bool) -> Table:
    """Names the columns by the first row, and leaves the rows of data."""
    top, delimiter, counts = next(table.rows, Row(0, [])), table.delimiter, table.oddities
    grids.require_names(header := [" ".join(cell.split()) for cell in top.cells], table.place(top))
    head = list(itertools.islice(table.rows, grids.HEADER_WITHIN_LINES))
    shape = grids.Shape(header, [row.cells for row in head], wanted, delimiter is not None)
    if not shape.columns:
        raise InputError(f"{table.name} is empty.")
    counts["stand above the header, and were left out"] = max(0, top.line - 1)
    width, blank = max(shape.columns) + 1, [""] * len(shape.columns)
    gaps = set(range(min(shape.columns), width)) - shape.columns.keys()

    def rows(source: Iterable[Row]) -> Iterator[Row]:
        skipped: list[int] = []
        for row, after in itertools.pairwise(itertools.chain(source, [Row(0, [])])):
            cells, place, after_gap = row.cells, table.place(row), bool(skipped) and not keep_blank
            # In a file of one column, "" is how a missing text is written.
            if not any(cells) and not (delimiter and len(header) == len(cells) == 1):
                skipped.append(row.line)
            elif len(blank) > 1 and shape.is_header(cells, after_gap, place):
                counts["repeat or continue the header, and were left out"] += 1
                skipped += [row.line] * keep_blank
            elif len(blank) > 1 and not keep_blank and shape.is_aside(cells, after.cells):
                counts["hold totals or a footnote, and were left out"] += 1
            elif delimiter and any(cells[width:]):
                way_out = f"Name every column, and put quotes around a text that holds {delimiter!r}."
                raise InputError(f"{place}: {len(cells)} cells, but the header has {width}. {way_out}")
            else:
                yield from (Row(line, [*blank]) for line in skipped if keep_blank)
                counts["are empty, and were left out"] += len(skipped) * (not keep_blank)
                counts["end early; their last cells count as empty"] += bool(delimiter and len(cells) < width)
                cells, skipped = cells + [""] * (width - len(cells)), []
                counts["have a remark that is not read"] += any(cells[width:] + [cells[at] for at in gaps])
                yield Row(row.line, [cells[at] for at in shape.columns])

    table.columns, table.rows = list(shape.columns.values()), rows(itertools.chain(head, table.rows))
    return table


def from_records(
    name: str, read: Records, unit: str, wanted: Collection[str] = (), *, keep_blank: bool = True
) -> Table:
    """A table of mappings, such as `records.records_of` makes of a frame. A row need not have every field."""
    whole, key_of = set(map(column_key, wanted)), functools.cache(column_key)

    def flat(record: Mapping[Any, Any], path: str = "") -> Iterator[tuple[str, Any]]:
        for key, value in record.items():
            is_branch = isinstance(value, dict) and key_of(f"{path}{key}") not in whole
            yield from flat(value, f"{path}{key}.") if is_branch else [(f"{path}{key}", value)]

    # "Age" in one row and "age" in another are one column, unless some row fills both.
    spellings, apart, names = dict[str, str](), set[str](), dict[str, str]()
    for line, record in read():
        spellings |= (keys := {column: key_of(column) for column, _ in flat(record)})
        if len(set(keys.values())) < len(keys):
            filled = Counter(keys[column] for column, value in flat(record) if cell_text(value))
            apart |= {key for key, count in filled.items() if count > 1}
        if len(spellings) > grids.MOST_COLUMNS:
            grids.require_names(spellings.keys(), f"{name}, {unit} {line}")
    columns = {c: names.setdefault(c if key in apart else key, c.strip()) for c, key in spellings.items()}
    if not columns:
        raise InputError(f"{name} is empty.")

    def rows() -> Iterator[Row]:
        for line, record in read():
            filled = [
                (columns[name], value, text) for name, value in flat(record) if (text := cell_text(value))
            ]
            cells = {name: text for name, _, text in filled}
            values = {name: value for name, value, _ in filled}
            table.oddities["are empty, and were left out"] += not (cells or keep_blank)
            if cells or keep_blank:
                yield Row(line, [cells.get(column, "") for column in names.values()], values)

    return (table := Table(name, list(names.values()), rows(), unit=unit))
