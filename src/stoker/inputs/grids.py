"""Files of rows and cells, where the header has to be found: delimited text and workbooks."""

import csv
import itertools
import re
import unicodedata
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

from stoker.errors import InputError, listing, suggest
from stoker.inputs.records import open_parquet
from stoker.inputs.text import LONGEST_LINE

Line = tuple[int, list[Any]]
"""The number of the line on which a row begins, and its cells."""
Finder = Callable[[list[list[Any]]], tuple[tuple[int, bool], int]]
"""From a file's first rows to how much they look like the table that is wanted, and where it begins."""

HEADER_WITHIN_LINES = 100
DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"


def column_key(name: object) -> str:
    """Column names match whatever their case, accents' spelling, spaces and underscores."""
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFKC", str(name)).strip().casefold())


def find_header(rows: list[list[Any]], wanted: Collection[str]) -> tuple[tuple[int, bool], int]:
    """How well the best row serves as a header, and its place.

    That is the row with the most wanted names. Without any, it is the first row of the usual width.
    """
    keys = {column_key(name) for name in wanted}
    filled = [[cell for cell in row if str(cell or "").strip()] for row in rows]
    fits = [(len(keys & {column_key(cell) for cell in cells}), len(cells) > 1) for cells in filled]
    widths = Counter(len(cells) for cells in filled if cells)
    usual = widths.most_common(1)[0][0] if widths else 0
    if fits and max(fits)[0]:
        # In a file of one column, a text may hold both a comma and the column's name.
        best = (max(fits)[0], False) if usual == 1 and (max(fits)[0], False) in fits else max(fits)
        return best, fits.index(best)
    return (0, usual > 1), next((place for place, cells in enumerate(filled) if len(cells) >= usual), 0)


def delimited(lines: Callable[[], Iterator[str]], name: str, find: Finder) -> tuple[str, Iterator[Line]]:
    """The delimiter, and the rows from the header on."""
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_LINE))
    head = list(itertools.islice(lines(), HEADER_WITHIN_LINES))
    # From each line anew, as a title may hold a lone quote and a header a line break.
    split = {
        d: [
            next(csv.reader(head[at : at + 5], delimiter=d, skipinitialspace=True), [])
            for at in range(len(head))
        ]
        for d in DELIMITERS
    }
    found = {d: find(rows) for d, rows in split.items()}
    delimiter = max(found, key=lambda d: (found[d][0], len(split[d][found[d][1]]) if head else 0))
    skipped = found[delimiter][1]
    if head and len(split[delimiter][skipped]) == 1:
        delimiter = _NO_DELIMITER  # one column, whose texts may hold bare commas

    def body() -> Iterator[str]:
        return itertools.islice(lines(), skipped, None)

    if delimiter in ("\t", _NO_DELIMITER) and not _uses_quotes(body, delimiter):
        return delimiter, (
            (n, line.rstrip("\n").split(delimiter) if line != "\n" else [])
            for n, line in enumerate(body(), skipped + 1)
        )
    return delimiter, _quoted_rows(body(), delimiter, name, skipped + 1)


def _uses_quotes(body: Callable[[], Iterator[str]], delimiter: str) -> bool:
    """Many tab-separated files have no quoting, and a text in them may begin with a quote."""
    try:
        rows = sum(1 for row in csv.reader(body(), delimiter=delimiter, strict=True) if row)
    except csv.Error:
        return False
    widths = Counter(line.count(delimiter) for line in body() if line != "\n")
    whole_lines = len(widths) == 1 and delimiter == "\t"
    return not whole_lines or rows == widths.total()


def _quoted_rows(lines: Iterable[str], delimiter: str, name: str, number: int) -> Iterator[Line]:
    taken: list[str] = []

    def remembered() -> Iterator[str]:
        for line in lines:
            taken.append(line)
            yield line

    try:
        for cells in csv.reader(remembered(), delimiter=delimiter, skipinitialspace=True):
            if len(taken) > 1:  # a line break in quotes, or a stray quote that swallows other rows
                tight = [re.sub(f'" +(?={re.escape(delimiter)}|$)', '"', line) for line in taken]
                list(csv.reader(tight, delimiter=delimiter, skipinitialspace=True, strict=True))
            elif cells and cells[-1].endswith("\n"):
                raise csv.Error
            yield number, cells
            number += len(taken)
            taken.clear()
    except csv.Error:
        raise InputError(
            f'{name}, line {number}: a quote opens here and is not closed. Inside quotes, write " as "".'
        ) from None


def workbook(path: Path, name: str, find: Finder, named: str | None) -> Iterator[Line]:
    """The rows, from the header on, of the `named` sheet or else the one that fits best."""
    import openpyxl

    with path.open("rb") as file, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="openpyxl")  # about styles and extensions that it drops
        try:
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            found = {}
            sheets = [s for s in book.worksheets if named is None or column_key(s.title) == column_key(named)]
            if not sheets and len(book.worksheets) > 1:
                raise InputError(f'{name} has no sheet "{named}". {suggest(str(named), book.sheetnames)}')
            for sheet in sheets or book.worksheets:
                sheet.reset_dimensions()  # some programs record them wrongly
                head = [list(row) for row in itertools.islice(sheet.values, HEADER_WITHIN_LINES)]
                fit, place = find(head)
                found[sheet.title] = (*fit, sheet.sheet_state == "visible"), place
            best = max(fit for fit, _ in found.values())
            titles = [title for title, (fit, _) in found.items() if fit == best]
            if len(titles) > 1 and best[0]:
                raise InputError(f"{name}: the sheets {listing(titles)} all fit. Pass --sheet NAME.")
            rows = enumerate(map(list, book[titles[0]].values), 1)
            yield from itertools.islice(rows, found[titles[0]][1], None)
        except InputError:
            raise
        except Exception as error:  # openpyxl passes on whatever its zip and XML readers raise
            raise InputError(
                f"{name} cannot be read as a workbook ({error}). Save it again as xlsx."
            ) from error


def parquet(path: Path, name: str) -> Iterator[Line]:
    """The column names and then the rows, with a data frame's unnamed index under an empty name."""
    with open_parquet(path, name) as file:
        yield 0, [column * (not column.startswith("__index_level")) for column in file.schema_arrow.names]
        batches = ([column.to_pylist() for column in batch] for batch in file.iter_batches(1024))
        yield from enumerate((list(row) for batch in batches for row in zip(*batch, strict=True)), 1)
