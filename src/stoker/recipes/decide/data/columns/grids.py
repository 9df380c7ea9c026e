"""Grids in a table: boards of symbols, or small pictures of numbers."""

import dataclasses
import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.errors import InputError
from stoker.inputs.literals import structured
from stoker.inputs.numbers import NumberReader, is_missing, is_number, parse_number
from stoker.inputs.tables import Row, Table, cell_text
from stoker.recipes.decide.data.schema import Grid

MOST_CELLS = 16_384
MOST_SYMBOLS = 256
_FORMS = (
    'Write a grid as a list of equal rows, such as [[0, 1], [1, 0]], or as "xo/.x" with a dot for a blank.'
)


def parse_grid(cell: str) -> list[list[str]] | None:
    """Its rows, if the cell holds a rectangle."""
    lines = structured(cell) if cell.startswith("[") else re.split(r"[/\n]", cell)
    if not lines or not all(
        isinstance(line, str | list) and len(line) == len(lines[0]) > 0 for line in lines
    ):
        return None
    if any(isinstance(item, list | dict) for line in lines for item in line):
        return None
    return [[cell_text(item) for item in line] for line in lines]


def looks_like_grids(cells: Iterable[str]) -> bool:
    shapes = set()
    for cell in cells:
        if not re.match(r"\[\s*\[", cell) or (rows := parse_grid(cell)) is None:
            return False
        shapes.add((len(rows), len(rows[0])))
    return len(shapes) == 1


def size_of(setting: str | None) -> tuple[int, int] | None:
    found = re.fullmatch(r"([1-9]\d{0,5})\s*[x×]\s*([1-9]\d{0,5})", setting or "")
    return None if found is None else (int(found[1]), int(found[2]))


def infer_grid(table: Table, sample: Sequence[Row], columns: list[int], size: tuple[int, int] | None) -> Grid:
    """Its size, and whether it holds symbols. Which ones is left to `fit_grid`."""
    if size is None:
        filled = [row for row in sample if row.cells[columns[0]]]
        if not filled:
            raise InputError(f'{table.name}: column "{table.columns[columns[0]]}" holds no grid. {_FORMS}')
        grids = [_parsed(table, row, columns[0]) for row in filled]
        size, cells = (len(grids[0]), len(grids[0][0])), {cell for g in grids for line in g for cell in line}
    else:
        cells = {row.cells[column] for row in sample for column in columns}
        if len(columns) != size[0] * size[1]:
            raise InputError(
                f"--grid {size[0]}x{size[1]} needs {size[0] * size[1]:,} columns, and {table.name} has "
                f"{len(columns):,} without another use. Name the others with --ignore, --text or --numeric."
            )
    if size[0] * size[1] > MOST_CELLS:
        raise InputError(
            f"{table.name}: a grid has at most {MOST_CELLS:,} cells, not {size[0]} by {size[1]}."
        )
    numeric = all(is_number(cell) or (is_missing(cell) and cell not in (".", "-", "?")) for cell in cells)
    if not numeric and len(cells) > MOST_SYMBOLS:
        odd = min(cell for cell in cells if not is_number(cell))
        raise InputError(
            f"{table.name}: a grid holds numbers, or at most {MOST_SYMBOLS} symbols. "
            f'"{odd[:40]}" is no number.'
        )
    return Grid([table.columns[column] for column in columns], *size, [] if numeric else sorted(cells))


def _parsed(table: Table, row: Row, column: int) -> list[list[str]]:
    if (rows := parse_grid(row.cells[column])) is None:
        raise InputError(f'{table.place(row)}: column "{table.columns[column]}" holds no grid. {_FORMS}')
    return rows


def read_grid(
    table: Table, row: Row, columns: Sequence[int], grid: Grid, numbers: NumberReader
) -> list[float | str | None]:
    """The cells, row by row. None for a missing number, and no cell at all for an empty grid."""
    if not any(row.cells[column] for column in columns):
        return []
    if len(columns) == 1:
        rows = _parsed(table, row, columns[0])
        if (len(rows), len(rows[0])) != (grid.height, grid.width):
            raise InputError(
                f"{table.place(row)}: this grid is {len(rows)} by {len(rows[0])}, and the task's are "
                f"{grid.height} by {grid.width}. Give all one size."
            )
        cells = [cell for line in rows for cell in line]
    elif grid.symbols:
        cells = [row.cells[column] for column in columns]
    else:
        return [None if (value := numbers.read(row, column)) != value else value for column in columns]
    if grid.symbols:
        if not set(cells) <= set(grid.symbols):
            table.oddities["have a symbol in their grid that the model does not know"] += 1
        return list(cells)
    values = [parse_number(cell, "point") for cell in cells]
    for cell in (
        cell for cell, value in zip(cells, values, strict=True) if value is None and not is_missing(cell)
    ):
        raise InputError(f'{table.place(row)}: "{cell[:40]}" in a grid of numbers is not a number. Fix it.')
    return list(values)


def fit_grid(grid: Grid, grids: Iterable[Sequence[Any]]) -> Grid:
    """With the mean and the standard deviation of the training rows' numbers."""
    if grid.symbols:
        return grid
    sums = np.zeros(3)
    for cells in grids:
        values = np.array([cell for cell in cells if cell is not None], np.float64)
        sums += np.array([len(values), values.sum(), values @ values])
    mean, square = sums[1:] / max(1, sums[0])
    return dataclasses.replace(grid, mean=float(mean), deviation=float(max(square - mean**2, 0) ** 0.5 or 1))


def grid_array(grid: Grid | None, grids: Sequence[Sequence[Any]]) -> NDArray[np.float32]:
    """[row, cell]: a z-score, or a symbol's index from 1. A missing or unknown cell is 0."""
    array = np.zeros((len(grids), grid.height * grid.width if grid else 0), np.float32)
    numbers = {symbol: number for number, symbol in enumerate(grid.symbols if grid else (), 1)}
    for row, cells in enumerate(grids):
        if cells and numbers:
            array[row] = [numbers.get(cell, 0) for cell in cells]
        elif cells and grid:
            array[row] = np.nan_to_num((np.array(cells, np.float64) - grid.mean) / grid.deviation).clip(
                -1e4, 1e4
            )
    return array
