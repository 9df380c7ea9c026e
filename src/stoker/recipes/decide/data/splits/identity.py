"""What makes two rows the same row: the keys of the hold-out, and of the record of what was trained on.

Every cell gets a key, whatever its column is used for. So a run can tell which rows an earlier one trained
on, though that read other columns. Runs store these keys, so they may never change.
"""

import itertools
import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import xxhash

from stoker.errors import InputError
from stoker.inputs.cache import key_of
from stoker.inputs.grids import column_key
from stoker.inputs.literals import structured
from stoker.inputs.numbers import Decimal, NumberReader, is_missing, is_number
from stoker.inputs.tables import Row, Table, cell_text
from stoker.kit.holdout import Keys
from stoker.kit.lineage import Lineage
from stoker.recipes.decide.data.schema import CHOICES_COLUMN, QUESTION_COLUMN, Example, Schema
from stoker.recipes.decide.data.values import LONGEST_TEXT, category_value

GAP = 0
"""The key of a blank cell."""
_OPTIONAL = (QUESTION_COLUMN, CHOICES_COLUMN)
_MAX_CACHED = 100_000
_FEW_GAPS = 10


def kind_of(role: Literal["rows", "groups"], columns: Iterable[str]) -> str:
    """The name of a kind of key, which says what it is made from."""
    return f"{role} {json.dumps(sorted(set(map(column_key, columns))))}"


def columns_of(kind: str) -> list[str]:
    return list(json.loads(kind.partition(" ")[2]))


def row_kinds(lineage: Lineage) -> list[str]:
    """The kinds that identify single rows. Those of groups also match rows that were not trained on."""
    return [kind for kind in lineage.kinds if kind.startswith("rows ")]


def keys_of(parts: Keys) -> Keys:
    """One key for each row of [row, part]."""
    rows = np.ascontiguousarray(parts, "<i8")
    return np.fromiter((xxhash.xxh3_64_intdigest(row.tobytes()) >> 1 for row in rows), np.int64, len(rows))


@dataclass(frozen=True)
class Cells:
    columns: list[str]
    """By `column_key`."""
    keys: Keys
    """[row, column]."""

    def has(self, kind: str) -> bool:
        # Another recipe names its kinds otherwise.
        return kind.endswith("]") and set(columns_of(kind)) <= {*self.columns, *_OPTIONAL}

    def select(self, kind: str) -> Keys:
        """[row, column] of the kind's columns."""
        indices = {name: index for index, name in enumerate(self.columns)}
        names = columns_of(kind)
        selected = self.keys[:, [indices.get(name, 0) for name in names]]
        selected[:, [name not in indices for name in names]] = GAP
        return selected

    def of(self, kind: str) -> Keys:
        return keys_of(self.select(kind))

    def row_keys(self, kinds: Iterable[str]) -> dict[str, Keys]:
        """By kind, for those whose columns the table has."""
        return {kind: self.of(kind) for kind in kinds if self.has(kind)}

    def never_blank(self, names: Iterable[str]) -> list[str]:
        """The columns that are blank in no row, or in too few for a model to learn what a gap means."""
        gaps = dict(zip(self.columns, (self.keys == GAP).sum(axis=0), strict=True))
        return [name for name in names if gaps[column_key(name)] < min(_FEW_GAPS, len(self.keys) / 100)]


class CellKeyReader:
    def __init__(
        self,
        table: Table,
        first: Sequence[Row],
        schema: Schema,
        decimal: Decimal | None,
        columns: Sequence[str],
    ) -> None:
        """Gives keys for `columns`, of which the table may lack some."""
        self._indices = [table.find(name) for name in columns]
        # On a board, K is not k, and a dot is no gap.
        symbols = schema.grid.columns if schema.grid and schema.grid.symbols else []
        self._exact = {table.find(name) for name in [*symbols, *filter(None, [schema.state])]}
        self._offers = table.find(CHOICES_COLUMN)
        self._numeric = {c for c in self._indices if c is not None and _starts_with_numbers(first, c)}
        self._numbers = NumberReader(table, sorted(self._numeric), first, decimal, schema.decimal)
        self._known = dict[tuple[int, str], int]()

    def read(self, row: Row, example: Example) -> list[int]:
        return [GAP if column is None else self._key(row, column, example) for column in self._indices]

    def _key(self, row: Row, column: int, example: Example) -> int:
        if column == self._offers and example.offered is not None:
            return key_of(ascii(example.offered).casefold())  # sorted, as their order does not matter
        cell = row.cells[column]
        if (key := self._known.get((column, cell))) is None:
            key = key_of(value) if (value := self._value(row, column)) else GAP
            if len(cell) < 64 and len(self._known) < _MAX_CACHED:
                self._known[column, cell] = key
        return key

    def _value(self, row: Row, column: int) -> str:
        cell = row.cells[column][:LONGEST_TEXT]
        if (nested := structured(cell)) is not None:
            return ascii(_as_texts(nested))
        if column in self._exact:
            return cell
        if is_missing(cell):
            return ""
        value = category_value(cell)
        # Digits alone stay as they are: 007 is not 7, and a long identifier does not fit a float.
        if column not in self._numeric or re.fullmatch(r"-?\d+", value) or not is_number(cell):
            return value
        try:
            number = self._numbers.read(row, column)
        except InputError:  # if the model reads this column, its own reader says so
            return value
        return str(int(number)) if number.is_integer() else f"{number:.12g}"


def _starts_with_numbers(rows: Iterable[Row], column: int) -> bool:
    filled = (row.cells[column] for row in rows if row.cells[column])
    return any(map(is_number, itertools.islice(filled, 50)))


def _as_texts(value: Any) -> Any:
    if isinstance(value, dict):
        return sorted((name, ascii(_as_texts(item))) for name, item in value.items())
    return list(map(_as_texts, value)) if isinstance(value, list) else cell_text(value)
