"""A table's numeric columns as an array, for recipes whose data fits in memory."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from stoker.errors import InputError, Say
from stoker.inputs.numbers import Decimal, NumberReader, is_number
from stoker.inputs.tables import open_table
from stoker.kit.config import Reading


@dataclass(frozen=True)
class NumberReading(Reading):
    decimal: Decimal | None = None
    """The decimal mark, where a number such as 1,500 leaves doubt."""


def numeric_columns(path: Path, options: NumberReading, without: Sequence[str]) -> list[str]:
    """The sorted names of the columns that hold any number, so that a stray word in one is an error later."""
    with open_table(path, without, options.encoding, sheet=options.sheet) as table:
        others, found = set(range(len(table.columns))) - {*map(table.require, without)}, set[int]()
        for row in table.rows:
            found |= {index for index in others - found if is_number(row.cells[index])}
    if not found:
        raise InputError(f"{table.name} has no column of numbers beside {', '.join(without)}.")
    return sorted(table.columns[index] for index in found)


def read_numbers(
    path: Path, columns: Sequence[str], options: NumberReading, say: Say, label: str | None = None
) -> NDArray[np.float32]:
    """[row, column] for every row of the file, with NaN for a blank cell.

    A `label` becomes the last column, and rows without one are left out.
    """
    names = [*columns, label] if label else columns
    with open_table(path, names, options.encoding, sheet=options.sheet, keep_blank=not label) as table:
        indices, rows = [*map(table.require, names)], list(table.rows)
    reader = NumberReader(table, indices, rows, options.decimal)
    cells = (reader.read(row, index) for row in rows for index in indices)
    values = np.fromiter(cells, np.float32).reshape(-1, len(names))
    if label:
        values = values[~np.isnan(values[:, -1])]
        table.oddities[f"have no {label}, and were left out"] = len(rows) - len(values)
        if not len(values):
            raise InputError(f'{table.name} has no row with a number in the column "{label}".')
    for note in table.notes():
        say(note)
    return values
