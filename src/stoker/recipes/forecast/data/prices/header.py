"""Finding where the data of a table of prices begins, and the rows of its header."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

from stoker.inputs.grids import column_key
from stoker.inputs.numbers import is_missing, is_number
from stoker.inputs.tables import cell_text
from stoker.recipes.forecast.data.prices.times import looks_like_date
from stoker.recipes.forecast.data.prices.titles import CLOSES, VAGUE, Cells, key_of

DATE_TITLES = "date datetime timestamp time ds day month period datum fecha data dato".split()
_LEVELS = {"price", "ticker", "attributes", "symbols"}


def find_table(head: list[list[Any]]) -> tuple[tuple[int, bool], int]:
    """How many of the rows hold data, and where the header begins."""
    rows = [[cell_text(value) for value in row] for row in head]
    first = first_data_row(rows)
    if first is None:
        return (0, False), next((index for index, cells in enumerate(rows) if any(cells)), 0)
    header = header_rows(rows, first)
    # Cut at its decimal commas, a row has numbers too, but also cells such as "25;99".
    whole = [cells for cells in rows[first:] if not any(re.search(r"\d[;\t|]", cell) for cell in cells)]
    return (sum(map(_holds_number, whole)), len(rows[first]) > 1), header[0] if header else first


def _filled(cells: Cells) -> int:
    return sum(map(bool, cells))


def _holds_number(cells: Cells) -> bool:
    return any(map(is_number, cells))


def _date_column(rows: Sequence[Cells]) -> int | None:
    filled = [cells for cells in rows if len(cells) > 1 and any(cells)][-9:]
    counts = Counter(index for cells in filled for index, cell in enumerate(cells) if looks_like_date(cell))
    return min((index for index, count in counts.items() if 2 * count >= len(filled)), default=None)


def first_data_row(rows: list[Cells]) -> int | None:
    """A title may hold a date or a number too, so it takes a run of three rows."""
    column = _date_column(rows)

    def is_data(cells: Cells) -> bool:
        if column is not None:
            return column < len(cells) and looks_like_date(cells[column])
        counting = [cell for cell in cells if cell] == [str(n) for n in range(_filled(cells))]
        return not (counting and len(cells) > 1) and (_holds_number(cells) or all(map(is_missing, cells)))

    filled = [index for index, cells in enumerate(rows) if any(cells)]
    data = [is_data(rows[index]) for index in filled]
    first = next((at for at in range(len(filled)) if all(data[at : at + 3])), None)
    if first is None:
        return None
    # A bad cell in the first rows must not turn them into titles.
    for at in range(first - 1, max(first - 4, 0), -1):
        if data[at] and len(rows[filled[at]]) == len(rows[filled[first]]) and _holds_number(rows[filled[at]]):
            first = at
    if first and column is not None and _is_header(rows[filled[first - 2]], column) and first > 1:
        first -= _holds_number(rows[filled[first - 1]])
    return filled[first]


def _is_header(cells: Cells, date_column: int) -> bool:
    return date_column < len(cells) and column_key(cells[date_column]) in DATE_TITLES


def header_rows(rows: list[Cells], first: int) -> list[int]:
    """None, one, or those of a data frame with two levels of columns, as yfinance writes them."""
    above = [index for index in range(first) if any(rows[index])][-3:]
    levels = above[:-1] if above and not any(rows[above[-1]][1:]) else above
    if len(levels) > 1 and all(any(rows[index][1:]) for index in levels[-2:]):
        named = {column_key(rows[index][0]) for index in levels[-2:]} <= _LEVELS
        if named or levels != above:
            return above[len(levels) - 2 :]
    prices = Counter((index, key_of(cell)) for index in above[-2:] for cell in rows[index])
    titled = [index for index in above if any(prices[index, key] > 1 for key in (*CLOSES, *VAGUE))]
    if len(above) > 1 and titled:
        # The assets' names, over or under one title for each. Bloomberg gives that title in two spellings.
        return [above[0], above[-1]] if len(titled) == 2 else above[-2:]
    column = _date_column(rows)
    if column is not None and [_is_header(rows[index], column) for index in above[-2:]] == [True, False]:
        return above[-2:-1]  # over a row of units
    # A title over a table with no header.
    return [] if above and _filled(rows[above[-1]]) == 1 < len(rows[first]) - 1 else above[-1:]
