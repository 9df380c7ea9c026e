"""Finding the header of a table of prices, and what each of its columns is for."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from stoker.errors import InputError, listing, suggest
from stoker.inputs.dates import is_date
from stoker.inputs.grids import column_key
from stoker.inputs.numbers import is_gap, is_number
from stoker.inputs.tables import cell_text

Cells = list[str]

_DATES = "date datetime timestamp time ds day month period datum fecha data dato".split()
_ASSETS = "ticker symbol asset unique_id item_id permno isin series stock instrument code id name".split()
# The best first.
_PRICES = "adj_close adjclose adjusted_close close_adj adjusted close close/last closing_price".split()
_PRICES += "close_price px_last last price prc nav value".split()
_RETURNS = "return returns ret log_return log_returns value".split()
_OTHERS = "open high low volume vol. dividends stock_splits capital_gains".split()
_LEVELS = {"price", "ticker", "attributes", "symbols"}
_COUNTERS = {"", "unnamed:_0", "index", "#", "no", "no.", "row"}


@dataclass
class Layout:
    date: int | None = None
    asset: int | None = None
    """The column that names the asset of each row, in a long table."""
    series: dict[int, str] = field(default_factory=dict)
    """The columns to read, each with its asset; "" where the row or the file names that."""
    titles: Cells = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def find_table(head: list[list[Any]]) -> tuple[tuple[int, bool], int]:
    """How many of the rows hold data, and where the header begins."""
    rows = [[cell_text(value) for value in row] for row in head]
    first = first_data_row(rows)
    if first is None:
        return (0, False), next((place for place, cells in enumerate(rows) if any(cells)), 0)
    header = header_rows(rows, first)
    # Cut at its decimal commas, a row has numbers too, but also cells such as "25;99".
    whole = [cells for cells in rows[first:] if not any(re.search(r"\d[;\t|]", cell) for cell in cells)]
    return (sum(map(_holds_number, whole)), len(rows[first]) > 1), header[0] if header else first


def _holds_number(cells: Cells) -> bool:
    return any(map(is_number, cells))


def _date_column(rows: Sequence[Cells]) -> int | None:
    filled = [cells for cells in rows if len(cells) > 1 and any(cells)][-9:]
    counts = Counter(place for cells in filled for place, cell in enumerate(cells) if is_date(cell))
    return min((place for place, count in counts.items() if 2 * count >= len(filled)), default=None)


def first_data_row(rows: list[Cells]) -> int | None:
    """A title may hold a date or a number too, so it takes a run of three rows."""
    column = _date_column(rows)

    def is_data(cells: Cells) -> bool:
        if column is not None:
            return column < len(cells) and is_date(cells[column])
        counting = [cell for cell in cells if cell] == [str(n) for n in range(sum(map(bool, cells)))]
        return not (counting and len(cells) > 1) and (_holds_number(cells) or all(map(is_gap, cells)))

    filled = [place for place, cells in enumerate(rows) if any(cells)]
    data = [is_data(rows[place]) for place in filled]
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
    return date_column < len(cells) and column_key(cells[date_column]) in _DATES


def header_rows(rows: list[Cells], first: int) -> list[int]:
    """None, one, or those of a data frame with two levels of columns, as yfinance writes them."""
    above = [place for place in range(first) if any(rows[place])][-3:]
    levels = above[:-1] if above and not any(rows[above[-1]][1:]) else above
    if len(levels) > 1 and all(any(rows[place][1:]) for place in levels[-2:]):
        named = {column_key(rows[place][0]) for place in levels[-2:]} <= _LEVELS
        if named or levels != above:
            return above[len(levels) - 2 :]
    column = _date_column(rows)
    if column is not None and [_is_header(rows[place], column) for place in above[-2:]] == [True, False]:
        return above[-2:-1]  # over a row of units
    # A title over a table with no header.
    return [] if above and sum(map(bool, rows[above[-1]])) == 1 < len(rows[first]) - 1 else above[-1:]


def work_out(
    name: str, header: list[Cells], sample: list[Cells], column: str | None, returns: bool
) -> Layout:
    """`sample` is the first rows of data, as wide as the header. `column` is that of --column."""
    fields = [column_key(column)] if column else [*(_RETURNS if returns else ()), *_PRICES]
    pairs = _fields_and_assets(header, len(sample[0]), {*fields, *_PRICES, *_OTHERS})
    layout = Layout(titles=[" ".join(filter(None, pair)) for pair in pairs])
    keys = [column_key(title) for title in layout.titles]
    filled = [[cells[place] for cells in sample if not is_gap(cells[place])] for place in range(len(keys))]
    layout.date = _date_column(sample)
    if layout.date is None or is_number(filled[layout.date][0]):
        layout.date = next((keys.index(key) for key in _DATES if key in keys), layout.date)
    rest = [place for place in range(len(keys)) if place != layout.date and (keys[place] or filled[place])]
    rest = [place for place in rest if not (keys[place] in _COUNTERS and _counts(filled[place]))]
    texts = [place for place in rest if 2 * sum(map(is_number, filled[place])) < len(filled[place])]
    dates = [] if layout.date is None else filled[layout.date]
    unnamed = texts[0] if texts and len(set(dates)) < len(dates) / 2 + 1 < len(dates) else None
    named = (keys.index(key) for key in _ASSETS if key in keys)
    # In a wide table, a column of prices may be called ID or CODE.
    layout.asset = next((at for at in named if at in texts or _counts_or_repeats(filled[at])), unnamed)
    numeric = {place: pairs[place] for place in rest if place not in (*texts, layout.asset)}
    chosen = next(
        (key for key in fields if any(column_key(pair[0]) == key for pair in numeric.values())), None
    )
    if chosen is not None:
        layout.series = {place: pair[1] for place, pair in numeric.items() if column_key(pair[0]) == chosen}
        if len(layout.series) < len(numeric):
            layout.notes.append(f'read the column "{pairs[next(iter(layout.series))][0]}"')
        return layout
    titles = [layout.titles[place] for place in numeric]
    if column:
        raise InputError(f'{name} has no column of numbers called "{column}". {suggest(column, titles)}')
    found = {column_key(pair[0]) for pair in numeric.values()}
    if not numeric:
        raise InputError(f"{name} has no column of numbers. Give it a column of prices for each asset.")
    if {"high", "low"} <= found or (len(numeric) > 1 and layout.asset is not None):
        raise InputError(f"{name}: which of {listing(titles, 10)} holds the prices? Pass --column NAME.")
    wide = [place for place in numeric if keys[place] != "volume"] or list(numeric)
    for number, place in enumerate(wide, 1):
        lone = len(wide) == 1 and (layout.asset is not None or not keys[place])
        layout.series[place] = "" if lone else layout.titles[place] or f"column {number}"
    if left_out := [layout.titles[place] for place in rest if place not in (*wide, layout.asset)]:
        layout.notes.append(f"left out the columns {listing(left_out)}, which hold no prices")
    return layout


def _counts(cells: Cells) -> bool:
    """Whether these are row numbers, upwards or downwards."""
    return all(map(str.isdecimal, cells)) and abs(int(cells[-1]) - int(cells[0])) >= len(set(cells)) - 1 > 0


def _counts_or_repeats(cells: Cells) -> bool:
    return bool(cells) and all(map(str.isdecimal, cells)) and len(set(map(len, cells))) < 4


def _fields_and_assets(header: list[Cells], width: int, fields: set[str]) -> list[tuple[str, str]]:
    """For each column, such as ("Close", "AAPL"); or its title and "" where it has only one part."""
    if len(header) < 2:
        titles = [" ".join(title.split()) for title in header[0]] if header else [""] * width
        return [_split(title, fields) for title in titles]
    upper, lower = list(header[0]), header[1]
    for place in range(2, width):  # a workbook merges the cells of the upper level
        upper[place] = upper[place] or upper[place - 1] * bool(lower[place])
    pairs = [
        _field_first(one, other, fields, (header[0], lower)) for one, other in zip(upper, lower, strict=True)
    ]
    return [("Date", ""), *pairs[1:]]


def _field_first(one: str, other: str, fields: set[str], levels: tuple[Cells, Cells]) -> tuple[str, str]:
    upper, lower = (len({column_key(cell) for cell in level} & fields) for level in levels)
    return (one, other) if upper >= lower else (other, one)


def _split(title: str, fields: set[str]) -> tuple[str, str]:
    title = re.sub(r"^\d\. |\*+$|^<|>$", "", title)  # as in "4. close", "Close*" and "<CLOSE>"
    if column_key(title) in fields:
        return title, ""
    if pair := re.fullmatch(r"\('(.*)', '(.*)'\)", title):  # two levels, as Parquet names them
        one, other = pair.groups()
        swap = column_key(other) in fields and (column_key(one) not in fields or one.isupper())
        return (other, one) if swap else (one, other)
    cuts = [(title[: cut.start()], title[cut.end() :]) for cut in re.finditer(r"[._ ]", title)]
    parts = [(one, other) for pair in cuts for one, other in (pair, pair[::-1]) if column_key(one) in fields]
    # "Small Value" is an asset, and "Close (USD)" names none.
    parts = [(one, other) for one, other in parts if column_key(one) not in ("value", "last", "nav")]
    one, other = max(parts, key=lambda pair: len(pair[0]), default=(title, ""))
    return one, other * (not other.startswith(("(", "[")))
