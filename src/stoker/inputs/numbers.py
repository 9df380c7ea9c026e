"""Parsing numbers with either decimal mark, grouped digits or currencies, and missing values."""

import math
import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Literal, get_args

from stoker.errors import InputError
from stoker.inputs.tables import Row, Table

Decimal = Literal["point", "comma"]

_MISSING = {"", *"na n/a n.a. nan null none nil missing ? . - -- – — \\n inf -inf infinity -infinity".split()}
_MISSING |= set("#n/a #div/0! #value! #ref! #name? #num! #null!".split())  # a spreadsheet's errors
_CODES = "USD EUR GB[PpX] CHF JPY CNY CAD AUD NZD HKD SGD INR KRW BRL MXN ZAR SEK NOK DKK PLN CZK HUF RUB TRY"
_SIGNS = r"[A-Z]{0,3}[$¢-¥₠-₿฿] [円元원] (?:kr|Rs|Fr|руб)\.? zł Kč Ft TL (?<=\.\d\d)p THB TWD IDR MYR ILS AED"
_CURRENCY = "|".join([*_CODES.split(), *_SIGNS.split()])
_TRIMMINGS = re.compile(rf"^'|(?<![^\W\d])(?:{_CURRENCY})(?![^\W\d])")
_GROUPING = re.compile(r"(?<=\d)[\s'’](?=\d{3}(?!\d))")
_FORMS = {
    "point": re.compile(r"[-+]?(?:(?:\d+|[1-9]\d{0,2}(?:,\d{2,3})*,\d{3})(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?"),
    "comma": re.compile(r"[-+]?(?:(?:\d+|[1-9]\d{0,2}(?:\.\d{3})+)(?:,\d*)?|,\d+)(?:[eE][-+]?\d+)?"),
}


def is_missing(cell: str) -> bool:
    return cell.lower() in _MISSING


def parse_number(cell: str, decimal: Decimal) -> float | None:
    """The cell's value; None if it is not a finite number."""
    text, scale = cell, 1
    if not _FORMS[decimal].fullmatch(text):
        text = unicodedata.normalize("NFKC", text)
        text = _GROUPING.sub("", _TRIMMINGS.sub("", text).replace("−", "-")).strip()
        if text.startswith("(") and text.endswith(")"):
            text = "-" + text[1:-1].strip()
        if text.endswith("%"):
            text, scale = text[:-1].strip(), 100
        text = re.sub(r"^(.*\d)-$", r"-\1", re.sub(r"^([-+])\s+", r"\1", text))
        if not _FORMS[decimal].fullmatch(text):
            return None
    value = float(text.replace(",", "") if decimal == "point" else text.replace(".", "").replace(",", "."))
    return value / scale if math.isfinite(value) else None


def is_number(cell: str) -> bool:
    return len(cell) < 64 and any(parse_number(cell, mark) is not None for mark in get_args(Decimal))


class NumberReader:
    """Reads a table's numeric columns, with the decimal mark inferred from their cells."""

    def __init__(
        self,
        table: Table,
        columns: Sequence[int],
        rows: Sequence[Row],
        decimal: Decimal | None,
        expected: Decimal | None = None,
    ) -> None:
        """`expected` is the training file's mark. An ambiguous cell that would contradict it is an error."""
        self._table, self._expected = table, expected
        forced = decimal if table.delimiter else None  # elsewhere, a stored number always comes with a point
        self._marks = {c: forced or _evident_mark(row.cells[c] for row in rows) or decimal for c in columns}
        evident = {mark for mark in self._marks.values() if mark}
        self.usual = evident.pop() if len(evident) == 1 else None

    def read(self, row: Row, column: int) -> float:
        """NaN for a missing value."""
        cell, table = row.cells[column], self._table
        if is_missing(cell):
            return math.nan
        mark = self._marks[column]
        value = parse_number(cell, mark) if mark else self._either(row, column)
        if value is None:
            raise InputError(
                f'{table.place(row)}: "{cell[:40]}" in column "{table.columns[column]}" is not a number'
                f"{f' with a decimal {mark}' if mark and is_number(cell) else ''}. Fix it or leave it empty."
            )
        return value

    def _either(self, row: Row, column: int) -> float | None:
        cell, table = row.cells[column], self._table
        point, comma = parse_number(cell, "point"), parse_number(cell, "comma")
        if point is None or comma is None or point == comma:
            return comma if point is None else point
        if self.usual is not None:
            return point if self.usual == "point" else comma
        # Semicolons go with decimal commas, and other files with points. Anything else could be either.
        doubted = table.delimiter and self._expected == ("point" if "," in cell else "comma")
        if ("," in cell) == (table.delimiter == ";") and not doubted:
            return comma if "," in cell else point
        raise InputError(
            f'{table.place(row)}: "{cell}" in column "{table.columns[column]}" could be {point:g} or '
            f"{comma:g}. Pass --decimal point or comma."
        )


def _evident_mark(cells: Iterable[str]) -> Decimal | None:
    for cell in (cell for cell in cells if "." in cell or "," in cell):
        if len(marks := [mark for mark in get_args(Decimal) if parse_number(cell, mark) is not None]) == 1:
            return marks[0]
    return None
