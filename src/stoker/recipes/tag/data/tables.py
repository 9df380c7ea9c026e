"""Tables with a row for each text, as the records that a JSON file would hold."""

import csv
import functools
import itertools
from collections.abc import Iterator
from typing import Any

from stoker.inputs import grids
from stoker.inputs.literals import structured
from stoker.inputs.sniffing import Sniffed
from stoker.inputs.tables import Row, Table, cell_text

COLUMNS = ("text", "tokens", "input_ids")
"""A table needs one of them."""


def records(found: Sniffed, table: Table) -> Iterator[tuple[Row, dict[str, Any]]]:
    """A table's reader tidies its cells, and offsets have to count in a text as the file has it."""
    if all(table.find(name) is None for name in COLUMNS):
        table.require("text", "A table needs a header, with that name over its texts.")
    column, id_ = table.find("text"), table.find("id")
    for row, values in _in_workbook(found, table) if found.kind == "workbook" else _in_lines(found, table):
        record = {name: _value(cell) for name, cell in zip(table.columns, row.cells, strict=True)}
        if id_ is not None:
            record["id"] = row.cells[id_] or None
        if column is not None:
            text = row.cells[column]
            record["text"] = text and next((value for value in values if cell_text(value) == text), text)
        yield row, record if any(row.cells) or column is not None else {}


def _value(cell: str) -> Any:
    return (cell or None) if (value := structured(cell)) is None else value


def _in_workbook(found: Sniffed, table: Table) -> Iterator[tuple[Row, list[str]]]:
    find = functools.partial(grids.find_header, wanted=COLUMNS)
    grid = grids.workbook(found.file.path, table.name, find, found.sheet, lambda note: None, words=True)
    for row in table.rows:
        values = next((values for line, values in grid if line == row.line), []) if any(row.cells) else []
        yield row, [value for value in values if isinstance(value, str)]


def _in_lines(found: Sniffed, table: Table) -> Iterator[tuple[Row, list[str]]]:
    """Each row's cells with their spaces and line ends, both as if they were quoted and as if not."""
    delimiter, at = table.delimiter or ",", 1
    is_padded = f"{delimiter} " in found.start.partition("\n")[0]
    with found.file.path.open(encoding=found.encoding, newline="") as file:
        for row, after in itertools.pairwise(itertools.chain(table.rows, [None])):
            assert row is not None
            lines = list(itertools.islice(file, row.line - at, after.line - at if after else None))
            at = row.line + len(lines)
            quoted = next(csv.reader(lines, delimiter=delimiter, skipinitialspace=is_padded), [])
            yield row, quoted + "".join(lines[:1]).rstrip("\r\n").split(delimiter)
