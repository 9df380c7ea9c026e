"""The one table reader. However a table was saved, its cells come out as the same text."""

import contextlib
import datetime
import functools
import itertools
import json
import math
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from stoker.errors import InputError, listing, suggest
from stoker.inputs import grids
from stoker.inputs.grids import Line, column_key
from stoker.inputs.sniffing import Sniffed, sniff
from stoker.inputs.text import guess_note
from stoker.inputs.unpacking import unpacked


@dataclass(frozen=True, slots=True)
class Row:
    line: int
    cells: list[str]


@dataclass
class Table:
    name: str
    columns: list[str]
    rows: Iterator[Row]
    """Read as they are asked for, once."""
    delimiter: str | None = None
    unit: str = "line"
    guessed_encoding: str | None = None
    oddities: Counter[str] = field(default_factory=Counter)
    """How many rows so far were dropped or padded, by the reason."""

    def place(self, row: Row) -> str:
        return f"{self.name}, {self.unit} {row.line}"

    def find(self, column: str) -> int | None:
        keys = [column_key(name) for name in self.columns]
        if column in self.columns:
            return self.columns.index(column)
        return keys.index(column_key(column)) if column_key(column) in keys else None

    def require(self, column: str, advice: str = "") -> int:
        if (place := self.find(column)) is None:
            raise InputError(
                f'{self.name} has no column "{column}". {suggest(column, self.columns)} {advice}'.strip()
            )
        return place

    def notes(self) -> list[str]:
        """What the user should know about how the file was read."""
        notes = [f"{self.name}: {count:,} rows {reason}" for reason, count in self.oddities.items()]
        if self.guessed_encoding:
            notes.append(guess_note(self.name, self.guessed_encoding))
        return notes


def cell_text(value: object) -> str:
    """A value as a CSV file would spell it. Text stays as it is, so "NA" and "007" survive."""
    if isinstance(value, str):
        text = value.strip().replace("\r\n", "\n").replace("\xa0", " ")
        return (
            text if text.isascii() else unicodedata.normalize("NFC", text.encode(errors="replace").decode())
        )
    if hasattr(value, "tolist"):
        value = value.tolist()
    if value is None or (isinstance(value, float) and math.isnan(value)) or str(value) in ("<NA>", "NaT"):
        return ""
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e16:
        return str(int(value))
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    if isinstance(value, bool | list | tuple | dict):
        return json.dumps(
            value, ensure_ascii=False, default=lambda item: getattr(item, "tolist", item.__str__)()
        )
    return cell_text(value.decode(errors="replace") if isinstance(value, bytes) else str(value))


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
    `keep_blank`, whatever stands between two rows and is no row comes as a row of gaps, so none is shifted.
    """
    with unpacked(path) as plain:
        yield read_table(sniff(plain, encoding, sheet), wanted, lines_as, keep_blank=keep_blank)


def read_table(
    found: Sniffed, wanted: Collection[str], lines_as: str | None = None, *, keep_blank: bool = False
) -> Table:
    name, find = _require_content(found), functools.partial(grids.find_header, wanted=wanted)
    if found.has_records:
        read = functools.partial(found.records, keep_blank)
        table = from_records(name, read, found.unit, wanted, keep_blank=keep_blank)
    elif found.kind == "workbook":
        table = _from_grid(
            name, grids.workbook(found.file.path, name, find, found.sheet), None, "row", keep_blank
        )
    elif lines_as is not None and found.file.suffix in (".txt", "") and not found.is_table_with(wanted):
        lines = ((number, [line]) for number, line in enumerate(found.lines(), 1))
        table = _from_grid(name, itertools.chain([(0, [lines_as])], lines), None, "line", keep_blank)
    else:
        delimiter, grid = grids.delimited(found.lines, name, find)
        table = _from_grid(name, grid, delimiter, "line", keep_blank)
    table.guessed_encoding = found.encoding if found.guessed else None
    return table


def read_rows(found: Sniffed, find: grids.Finder) -> Table:
    """For a table whose header may be missing, or have several rows or unnamed columns.

    The rows begin where `find` says and include the header. No column has a name yet.
    """
    name, path = _require_content(found), found.file.path
    table = Table(name, [], iter(()), None, found.unit, found.encoding if found.guessed else None)
    if found.kind == "parquet":
        grid = grids.parquet(path, name)
    elif found.kind == "workbook":
        grid = grids.workbook(path, name, find, found.sheet)
    elif found.kind == "json":
        named = from_records(name, found.records, "line")
        grid = itertools.chain([(0, named.columns)], ((row.line, row.cells) for row in named.rows))
    else:
        table.delimiter, grid = grids.delimited(found.lines, name, find)
    table.rows = (Row(line, [cell_text(value) for value in values]) for line, values in grid)
    return table


def _require_content(found: Sniffed) -> str:
    """The file's name."""
    if found.is_blank():
        raise InputError(f"{found.file.name} is empty.")
    return found.file.name


def _from_grid(name: str, grid: Iterator[Line], delimiter: str | None, unit: str, keep_blank: bool) -> Table:
    number, cells = next(grid, (0, []))
    header = [" ".join(cell_text(cell).split()) for cell in cells]
    # A column with no name is a data frame's index, or a spreadsheet's margin.
    kept = [place for place, column in enumerate(header) if column]
    if not kept:
        raise InputError(f"{name} is empty.")
    if twice := [column for column, count in Counter(filter(None, header)).items() if count > 1]:
        raise InputError(
            f"{name}, {unit} {number}: more than one column is called {listing(twice)}. Rename one."
        )
    oddities = +Counter({"stand above the header, and were left out": number - 1})

    def rows() -> Iterator[Row]:
        empty: list[int] = []
        for line, values in grid:
            cells = [cell_text(value) for value in values]
            # In a file of one column, "" is how a missing text is written.
            if not any(cells) and not (delimiter is not None and len(header) == 1 and values == [""]):
                empty.append(line)
                continue
            if keep_blank:
                yield from (Row(blank, [""] * len(kept)) for blank in empty)
            elif empty:
                oddities["are empty, and were left out"] += len(empty)
            empty.clear()
            if delimiter is not None and any(cells[kept[-1] + 1 :]):
                raise InputError(
                    f"{name}, line {line}: {len(cells)} cells, but the header has {kept[-1] + 1}. "
                    f"Put quotes around a text that holds {delimiter!r}."
                )
            if cells == header and len(kept) > 1:
                oddities["repeat the header, and were left out"] += 1
                empty += [line] * keep_blank
                continue
            if len(cells) <= kept[-1]:
                if delimiter is not None:
                    oddities["end early; their last cells count as empty"] += 1
                cells += [""] * (len(header) - len(cells))
            yield Row(line, [cells[place] for place in kept])

    return Table(name, [header[place] for place in kept], rows(), delimiter, unit, oddities=oddities)


def from_records(
    name: str,
    read: Callable[[], Iterator[tuple[int, Mapping[str, Any]]]],
    unit: str,
    wanted: Collection[str] = (),
    *,
    keep_blank: bool = True,
) -> Table:
    """A table of mappings, which `read` gives anew on each call. A row need not have every field."""
    whole = {column_key(column) for column in wanted}
    columns: dict[str, str] = {}
    key_of = functools.lru_cache(maxsize=4096)(column_key)
    for _, record in read():
        for column in _flat(record, whole):
            columns.setdefault(key_of(column), column.strip())
    if not columns:
        raise InputError(f"{name} is empty.")

    def rows() -> Iterator[Row]:
        for line, record in read():
            cells = {key_of(column): value for column, value in _flat(record, whole).items()}
            row = Row(line, [cell_text(cells.get(key)) for key in columns])
            if keep_blank or any(row.cells):
                yield row
            else:
                oddities["are empty, and were left out"] += 1

    oddities = Counter[str]()
    return Table(name, list(columns.values()), rows(), unit=unit, oddities=oddities)


def _flat(record: Mapping[str, Any], whole: Collection[str]) -> dict[str, Any]:
    """The fields of an inner object become columns such as "customer.age", unless it is wanted `whole`."""
    flat = {}
    for key, value in record.items():
        if isinstance(value, dict) and column_key(key) not in whole:
            flat.update({f"{key}.{inner}": item for inner, item in value.items()})
        else:
            flat[str(key)] = value
    return flat
