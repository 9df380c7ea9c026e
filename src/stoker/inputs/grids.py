"""Files of rows and cells, where the table has to be found: delimited text and workbooks."""

import csv
import itertools
import re
import statistics
import unicodedata
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

from stoker.errors import InputError, Say, listing
from stoker.inputs.text import LONGEST_LINE

Line = tuple[int, list[Any]]
"""The number of the line on which a row begins, and its cells."""
Finder = Callable[[list[list[Any]]], tuple[tuple[int, bool], int]]
"""From a file's first rows to how much they look like the table that is wanted, and where it begins."""

HEADER_WITHIN_LINES = 100
MOST_COLUMNS = 20_000
DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"
_FIGURE = re.compile(r"\W{0,4}\d")  # how a number or a date begins
_TOTAL = re.compile(
    r"(?i)(?:grand |(\S+ ){0,2})(?:(?:sub|sous)?-?total[es]?|summe|sum|average|gesamt|合計)\W*"
)
_SURVEY_HEADER = re.compile(r'Open-Ended Response$|\{"ImportId"')
_MERGED = re.compile(rb'<(?:\w+:)?mergeCell ref="(\w+:\w+)"')
_UNCOMPUTED = re.compile(rb'<c r="(\w+)"(?: s="\d+")?><f>[^<]*</f>(?:<v ?/>|<v></v>)?</c>')


def column_key(name: object) -> str:
    """Column names match whatever their case, accents' spelling, spaces and underscores."""
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFKC", str(name)).strip().casefold())


def require_width(columns: int, place: str) -> None:
    if columns > MOST_COLUMNS:
        raise InputError(f"{place}: {columns:,} columns, and the limit is {MOST_COLUMNS:,}. Remove some.")


def require_names(header: list[Any], place: str) -> None:
    require_width(len(header), place)
    if twice := [column for column, count in Counter(header).items() if count > 1 and column != ""]:
        raise InputError(f"{place}: more than one column is called {listing(twice)}. Rename one.")


def find_header(rows: list[list[Any]], wanted: Collection[str]) -> tuple[tuple[int, bool], int]:
    """The row with the most wanted names, unless data stands above it; else the first of the usual width."""
    keys = set(map(column_key, wanted))
    filled = [
        {(at, cell) for at, cell in enumerate(row) if str(cell).strip() and cell is not None} for row in rows
    ]
    named = [{key: at for at, cell in cells if (key := column_key(cell)) in keys} for cells in filled]
    usual = statistics.mode([len(cells) for cells in filled if cells] or [0])
    if any(named):
        # In a file of one column, a text may hold both a comma and the column's name.
        best = max(range(len(rows)), key=lambda at: (len(named[at]), (len(filled[at]) > 1) == (usual > 1)))
        while named[best + 1 : best + 2] == [named[best]] and len(filled[best + 1]) > len(filled[best]) > 1:
            best += 1  # under the names of groups of columns
        below = set().union(*filled[best + 1 :]) - filled[best]
        if not any(len(cells) >= len(filled[best]) > 1 and cells & below for cells in filled[:best]):
            return (len(named[best]), len(filled[best]) > 1), best
    # A data frame's index has no name.
    wide = (
        at for at, cells in enumerate(filled) if len(cells) + (usual > 2 and not any(rows[at][:1])) >= usual
    )
    return (0, usual > 1), next(wide, 0)


class Shape:
    """What the first rows under a header show of a table: its columns, and which rows are no data."""

    def __init__(
        self, header: list[str], head: list[list[str]], wanted: Collection[str], quoted: bool
    ) -> None:
        head = [cells for cells in head if any(cells)]
        if len(head) > 2 and len(header) > 1 and {len(cells) for cells in head} == {len(header) + 1}:
            numbers = {cells[0] for cells in head if cells[0].isdecimal() and cells[-1]}
            header = [""] * (len(numbers) == len(head)) + header  # R writes no name over its row numbers
        body = [cells for cells in head if not _TOTAL.fullmatch(next(filter(None, cells)))]
        filled = Counter(at for cells in body for at, cell in enumerate(cells) if cell)
        named = [at for at, name in enumerate(header) if name] or [len(filled)]
        # Before the first name stands an index, and after the last one remarks or what a stray comma cut off.
        more = [
            at
            for at, n in filled.items()
            if named[0] < at < named[-1] or (at > named[-1] and 2 * n > len(body) and not quoted)
        ]
        self.columns = {
            at: (header[at : at + 1] or [""])[0] or f"Unnamed: {at}"
            for at in sorted({*named, *more})
            if any(header)
        }
        self._header, self._names, self._wanted = header, set(header) - {""}, set(map(column_key, wanted))
        self._always = [at for at, count in filled.items() if count == len(body)]
        self._has_total = False
        rest = [cells for cells in body[2:] if len(cells) > named[-1]]
        figures = [
            at
            for at in self.columns
            if at <= named[-1] and len(rest) > 4 and all(_FIGURE.match(cells[at]) for cells in rest)
        ]
        seen = {pair for cells in rest for pair in enumerate(cells) if pair[1]}
        self._lower_headers = [cells for cells in head[:2] if _is_lower_header(cells, figures, seen)]

    def why_no_data(self, cells: list[str], after_gap: bool, before_gap: bool, place: str) -> str | None:
        first, *rest = [cell for cell in cells if cell] or [""]
        if len(self.columns) == 1:
            return None
        if cells[: len(self._header)] == self._header or cells in self._lower_headers:
            return "repeat or continue the header"
        if "---" in first and not "".join(cells).strip("-+:|"):
            return "are ruled lines"
        if rest and (
            {first, *rest} <= self._names or (after_gap and self._wanted & set(map(column_key, cells)))
        ):
            raise InputError(f"{place}: another table begins here. Save each table on its own.")
        if (total := _TOTAL.fullmatch(first)) and all(map(_FIGURE.match, rest)):
            is_last = bool(rest) and before_gap and not total[1] and not self._has_total
            if is_last or not all(any(cells[at : at + 1]) for at in self._always):
                return "hold totals"
            self._has_total = True
        return None


def _is_lower_header(cells: list[str], figures: list[int], seen: set[tuple[int, str]]) -> bool:
    """Units or a survey's questions: different words over columns of numbers, and no value of a later row."""
    words = {cells[at] for at in figures if at < len(cells)} - {""}
    described = len(words) > 1 and not any(map(_FIGURE.match, words)) and seen.isdisjoint(enumerate(cells))
    return described or any(map(_SURVEY_HEADER.match, cells))


def delimited(lines: Callable[[], Iterator[str]], name: str, find: Finder) -> tuple[str, Iterator[Line]]:
    """The delimiter, and the rows from the header on."""
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_LINE))
    head = list(itertools.islice(lines(), HEADER_WITHIN_LINES))
    require_width(max("".join(head[:1]).count(d) for d in DELIMITERS) + 1, f"{name}, line 1")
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


def workbook(path: Path, name: str, find: Finder, named: str | None, say: Say) -> Iterator[Line]:
    """The rows of one sheet, from its header on. A merged cell holds for each of its rows."""
    import openpyxl

    with path.open("rb") as file, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="openpyxl")  # about styles and extensions that it drops
        try:
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            sheet = _the_sheet(book.worksheets, name, find, named, say)
            rows = enumerate(_filled_down(sheet, name), 1)
            head = list(itertools.islice(rows, HEADER_WITHIN_LINES))
            yield from itertools.chain(head[find([cells for _, cells in head])[1] :], rows)
        except InputError:
            raise
        except Exception as error:  # openpyxl passes on whatever its zip and XML readers raise
            raise InputError(f"{name} cannot be read as a workbook ({error}). Save it as xlsx.") from error


def _the_sheet(sheets: list[Any], name: str, find: Finder, named: str | None, say: Say) -> Any:
    fits = {}
    for sheet in sheets:
        sheet.reset_dimensions()  # some programs record them wrongly
        if len(sheets) == 1 or sheet.title.strip().casefold() == (named or "").strip().casefold():
            return sheet
        head = [list(row) for row in itertools.islice(sheet.values, HEADER_WITHIN_LINES)]
        if any(map(any, head)):
            count, is_wide = find(head)[0]
            # A longer sheet is no likelier to be the right one, so signs count only up to three.
            fits[sheet] = count > 0, sheet.sheet_state == "visible", min(count, 3) or is_wide
    best = [sheet for sheet in fits if fits[sheet] == max(fits.values())] or sheets[:1]
    if named is not None or len(best) > 1:
        doubt = "has several sheets that could be the table" if named is None else f'has no sheet "{named}"'
        raise InputError(f"{name} {doubt}. Pass --sheet with one of: {listing((s.title for s in fits), 20)}.")
    if others := [sheet.title for sheet in fits if sheet not in best]:
        say(f"{name}: read the sheet {best[0].title}, and not {listing(others)} (--sheet overrides)")
    return best[0]


def _filled_down(sheet: Any, name: str) -> Iterator[list[Any]]:
    from openpyxl.utils import escape, range_boundaries

    with sheet._get_source() as source:  # only with every cell in memory does openpyxl tell of these
        if formula := _UNCOMPUTED.search(xml := source.read()):
            raise InputError(
                f"{name}, cell {formula[1].decode()}: this formula was never computed. "
                "Open the workbook in a spreadsheet and save it, or write the table as CSV."
            )
    ends = {
        (top, left - 1): end
        for left, top, _, end in (range_boundaries(r.decode()) for r in _MERGED.findall(xml))
    }
    merged: dict[int, tuple[int, Any]] = {}
    for number, values in enumerate(sheet.values, 1):
        cells = {at: escape.unescape(v) if isinstance(v, str) else v for at, v in enumerate(values)}
        merged = {at: held for at, held in merged.items() if number <= held[0]}
        merged |= {at: (ends[number, at], value) for at, value in cells.items() if (number, at) in ends}
        cells |= {at: value for at, (_, value) in merged.items()}
        yield [cells.get(at) for at in range(max(cells, default=-1) + 1)]
