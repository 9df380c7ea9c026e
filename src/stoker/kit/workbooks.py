"""A table as an Excel workbook, in which no text becomes a formula, a number or a date."""

import itertools
import re
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from stoker.errors import InputError

_MOST_ROWS, _MOST_COLUMNS, _MOST_CHARACTERS, _MOST_DIGITS = 1_048_576, 16_384, 32_767, 15
# What XML cannot hold is written as _x000B_, so a text that looks like that needs its underscore escaped.
_UNWRITABLE = re.compile(r"[\x00-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")
_WAY_OUT = "End the name of --out in .csv or .parquet."


def workbook(columns: Sequence[str], rows: Iterable[Sequence[str | float | None]]) -> Iterator[bytes]:
    import openpyxl
    from openpyxl.cell import WriteOnlyCell

    if len(columns) > _MOST_COLUMNS:
        raise InputError(
            f"A sheet holds {_MOST_COLUMNS:,} columns, and these are {len(columns):,}. {_WAY_OUT}"
        )
    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet("Stoker")
    sheet.freeze_panes = "A2"

    def cell(value: str | float | None, number: int, column: str) -> Any:
        if not isinstance(value, str) and not (type(value) is int and abs(value) >= 10**_MOST_DIGITS):
            return value
        text = _UNWRITABLE.sub(lambda found: f"_x{ord(found[0]):04X}_", str(value))
        if len(text) > _MOST_CHARACTERS:
            raise InputError(
                f'Row {number:,} has {len(text):,} characters in "{column}", and a cell holds '
                f"{_MOST_CHARACTERS:,}. {_WAY_OUT}"
            )
        made = WriteOnlyCell(sheet, text)
        made.data_type = "s"
        return made

    with tempfile.TemporaryFile() as file:
        try:
            for number, values in enumerate(itertools.chain([columns], rows)):
                if number == _MOST_ROWS:
                    raise InputError(f"A sheet holds {_MOST_ROWS - 1:,} rows under its header. {_WAY_OUT}")
                sheet.append([cell(v, number, name) for v, name in zip(values, columns, strict=True)])
        finally:
            book.save(file)  # which also deletes the sheet's own temporary file
        file.seek(0)
        yield from iter(lambda: file.read(1 << 20), b"")
