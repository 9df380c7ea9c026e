"""Normalising a value, however a person, a spreadsheet or pandas spelt it.

An ONNX export holds a copy of this file and of `names`, so it imports nothing else of Stoker's.
"""

import contextlib
import datetime
import functools
import hashlib
import re
from collections.abc import Iterator, Sequence

from stoker.inputs.names import folded

LONGEST_TEXT = 100_000
"""Characters. No encoder reads as many, and a longer text would cost memory for nothing."""

# What pandas.read_csv takes for a missing value, so that a file and its data frame cannot differ.
_GAP_WORDS = ("NA", "N/A", "n/a", "NaN", "nan", "NULL", "null", "<NA>", "#NA", "-nan", "-NaN", "None")
_GAP_CATEGORIES = {word.lower() for word in _GAP_WORDS} - {"none"}
_TYPED = re.compile(r"true|false|[-+]?\d+\.0+|\d{4}-\d\d-\d\d[t ]\d\d:\d\d[\d:.+z -]{0,20}", re.IGNORECASE)
_DECIMAL = re.compile(r"(-?\d+)(?:\.(\d*?)0*)?")
_TRUTH_VALUES = {"1": "true", "0": "false", "true": "1", "false": "0"}
_MOST_DIGITS = 20


def text_value(cell: str) -> str:
    if cell in _GAP_WORDS:
        return ""
    return category_value(cell) if _TYPED.fullmatch(cell) else cell[:LONGEST_TEXT]


def category_value(cell: str) -> str:
    """Folded, with "" for a missing value, and a time in UTC if it has a zone."""
    value = folded(" ".join(cell[:LONGEST_TEXT].split()))
    if ":" in value and _TYPED.fullmatch(value):
        with contextlib.suppress(ValueError, OverflowError):
            moment = datetime.datetime.fromisoformat(value.upper())
            return str(moment.astimezone(datetime.UTC) if moment.tzinfo else moment).removesuffix(" 00:00:00")
    return "" if value in _GAP_CATEGORIES else value


def is_word(cell: str) -> bool:
    """Such as "unknown" among numbers. What holds a digit may be a mistyped number."""
    return not any(map(str.isdigit, cell))


@functools.lru_cache(maxsize=1 << 14)
def hash_of(value: str, salt: str) -> str:
    """Stored models hold these, so it may never change. Not xxhash, which can be undone for short values."""
    return hashlib.blake2b(f"{salt}\0{value}".encode(errors="replace"), digest_size=6).hexdigest()


class Vocabulary:
    """Maps values, by their hashes, to embedding indices from 1. An unknown value is 0."""

    def __init__(self, hashes: Sequence[str], salt: str) -> None:
        self._indices, self._salt = {name: index for index, name in enumerate(hashes, 1)}, salt

    def index(self, value: str) -> int:
        return self._indices.get(hash_of(value, self._salt), 0)

    def category_index(self, value: str) -> int:
        return next(filter(None, map(self.index, _spellings(value))), 0)

    def with_lost_zeros(self, number: str) -> str:
        """The code, such as 007, that a data frame has made a number of."""
        padded = (number.zfill(width) for width in range(len(number), _MOST_DIGITS))
        known = [code for code in padded if self.index(code)] if number.isdecimal() else []
        if len(known) > 1:
            raise ValueError(f"the number {number} could be the code {known[0]} or {known[1]}")
        return known[0] if known else number


def _spellings(value: str) -> Iterator[str]:
    """The value, and then what training may have read where a typed file or a data frame has it."""
    yield value
    yield (value := category_value(value))
    if value in _TRUTH_VALUES:  # pandas.read_excel makes numbers of them, if the column has a gap
        yield _TRUTH_VALUES[value]
    if not value:
        yield from ["none", *sorted(_GAP_CATEGORIES)]
    elif number := _DECIMAL.fullmatch(value):
        whole, fraction = number[1], number[2] or ""
        yield from (f"{whole}.{fraction}{'0' * zeros}" for zeros in range(5))
    elif re.match(r"\d{4}-\d\d-\d\d", value):
        moment = value if " " in value else f"{value} 00:00:00"
        for spelt in (moment, moment.replace(" ", "t")):
            yield from (spelt, spelt.replace("+00:00", "z"))
