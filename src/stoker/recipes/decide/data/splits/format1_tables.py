"""A table's rows as format 1 read them, for the runs that began with it.

It kept totals, second headers and a spreadsheet's errors, gave 32-bit numbers all their digits, and read
neither merged cells, unnamed columns nor JSON below its second level.
"""

import datetime
import functools
import itertools
import warnings
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
import pyarrow.parquet

from stoker.errors import InputError
from stoker.inputs import grids
from stoker.inputs.grids import Finder, Line, column_key
from stoker.inputs.sniffing import Sniffed
from stoker.inputs.tables import Row, Table, cell_text


def read_table(found: Sniffed, wanted: Collection[str], lines_as: str | None) -> Table:
    plain, find = found.file, functools.partial(grids.find_header, wanted=wanted)
    if found.is_blank():
        raise InputError(f"{plain.name} is empty.")
    table = Table(plain.name, [], iter(()), None, found.unit, found.notes())
    if found.has_records:
        lines = _records(found, set(map(column_key, wanted)))
    elif found.kind == "workbook":
        lines = _best_sheet(found, find)
    elif lines_as is not None and plain.suffix in (".txt", "") and not found.is_table_with(wanted):
        lines = enumerate([text] for text in itertools.chain([lines_as], found.lines()))
    else:
        table.delimiter, lines = grids.delimited(found.lines, plain.name, find)
    header = [_cell(name) for name in next(lines, (0, []))[1]]
    header = header if found.has_records else [" ".join(name.split()) for name in header]
    table.columns, table.rows = list(filter(None, header)), _rows(lines, header, found.has_records)
    return table


def _cell(value: object) -> str:
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    return cell_text(value) or (value.strip() if isinstance(value, str) else "")


def _rows(lines: Iterator[Line], header: list[str], are_records: bool) -> Iterator[Row]:
    for line, values in lines:
        cells = list(map(_cell, values))
        if are_records or (any(cells) and (cells != header or len(header) == 1)):
            yield Row(line, [c for name, c in itertools.zip_longest(header, cells, fillvalue="") if name])


def _records(found: Sniffed, whole: Collection[str]) -> Iterator[Line]:
    """The names of the columns, and then the rows."""
    fields = pyarrow.parquet.read_schema(found.file.path) if found.kind == "parquet" else ()
    singles, key_of = {field.name for field in fields if field.type == "float32"}, functools.cache(column_key)

    def flat(record: dict[str, Any]) -> Iterator[tuple[str, Any]]:
        for name, value in record.items():
            if isinstance(value, dict) and key_of(name) not in whole:
                yield from ((f"{name}.{inner}", item) for inner, item in value.items())
            else:
                yield name, float(np.float32(value)) if name in singles and value is not None else value

    names = dict[str, str]()
    for name, _ in (cell for _, record in found.records() for cell in flat(record)):
        names.setdefault(key_of(name), name)
    yield 0, list(names.values())
    for line, record in found.records():
        yield line, list(map({key_of(name): value for name, value in flat(record)}.get, names))


def _best_sheet(found: Sniffed, find: Finder) -> Iterator[Line]:
    import openpyxl

    with found.file.path.open("rb") as file, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="openpyxl")
        try:
            fits = {}
            for sheet in openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets:
                sheet.reset_dimensions()
                fits[sheet] = find(list(map(list, itertools.islice(sheet.values, grids.HEADER_WITHIN_LINES))))
            best = max(fits, key=lambda sheet: (fits[sheet][0], sheet.sheet_state == "visible"))
            yield from itertools.islice(enumerate(map(list, best.values), 1), fits[best][1], None)
        except Exception as error:  # openpyxl passes on whatever its zip and XML readers raise
            raise InputError(
                f"{found.file.name} cannot be read ({error}). Restore the run's file."
            ) from error
