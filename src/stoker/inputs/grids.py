"""Finding the table in delimited text or a workbook: its delimiter or sheet, header and data rows."""

import csv
import functools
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
"""From a file's first rows to a rank (how well they match the wanted table) and the header's index."""

HEADER_WITHIN_LINES, MOST_COLUMNS = 100, 20_000
DELIMITERS, _NO_DELIMITER = ",;\t|", "\x1f"
_reader = functools.partial(csv.reader, skipinitialspace=True)
_FIGURE = re.compile(r"(?:[A-Z]{3} )?\W{0,4}\d")  # how a number, an amount or a date begins
_TOTALS = "(?:sub|sous-)?total[es]?|sum|summe|average|gesamt|итого|合計|合计|합계"
_TOTAL = re.compile(rf"(?i)(?:grand )?({_TOTALS})\W*|(?:\S+ ){{1,2}}total|total(?: \S+){{1,3}}")
# In a row joined by tabs: a ruled line, and the second header of SurveyMonkey and of Qualtrics.
_UNDER_HEADER = re.compile(r'^(?=.*---)[-+:|\t]+$|(^|\t)(Open-Ended Response(\t|$)|\{"ImportId")')
_MERGED = re.compile(rb'<(?:\w+:)?mergeCell ref="(\w+:\w+)"')
_UNCOMPUTED = re.compile(rb'<c r="(\w+)"(?: s="\d+")?><f>[^<]*</f>(?:<v ?/>|<v></v>)?</c>')


def column_key(name: object) -> str:
    """Column names match whatever their case, accents' spelling, spaces and underscores."""
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFKC", str(name)).strip().casefold())


def require_names(header: Collection[Any], place: str) -> None:
    if len(header) > MOST_COLUMNS:
        raise InputError(f"{place}: {len(header):,} columns, and the limit is {MOST_COLUMNS:,}. Remove some.")
    if twice := [column for column, count in Counter(header).items() if count > 1 and column != ""]:
        raise InputError(f"{place}: more than one column is called {listing(twice)}. Rename one.")


def find_header(rows: list[list[Any]], wanted: Collection[str]) -> tuple[tuple[int, bool], int]:
    """The row with the most wanted names, unless data stands above it; else the first of the usual width."""
    keys = set(map(column_key, wanted))
    filled = [{(at, x) for at, x in enumerate(row) if x is not None and str(x).strip()} for row in rows]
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
    least = usual - (usual > 3)  # an index has no name
    return (0, usual > 1), next((at for at, cells in enumerate(filled) if len(cells) >= least), 0)


class Shape:
    """Infers a table's columns from its first rows, and recognises later rows that are not data."""

    def __init__(self, header: list[str], rows: list[list[str]], wanted: Collection[str], is_text: bool):
        head = [row[:MOST_COLUMNS] for row in next((g for has, g in itertools.groupby(rows, any) if has), ())]
        numbers = {row[0] for row in head if len(row) == len(header) + 1 and row[0].isdecimal() and row[-1]}
        if len(numbers) == len(head) > 2 and len(header) > 1:  # R writes no name over its row numbers
            header = ["", *header]
        body = [cells for cells in head if not _TOTAL.fullmatch(next(filter(None, cells), ""))]
        self.columns, self._always_filled, self._values = dict[int, str](), [], []
        for at, (name, *cells) in enumerate(itertools.zip_longest(header, *body, fillvalue="")):
            # Before the first name stands an index; after the last, remarks or what a stray comma cut off.
            mostly = 2 * cells.count("") < len(cells) and not is_text
            if name or (self.columns and any(cells) and (mostly or any(header[at:]))):
                self.columns[at] = name or f"Unnamed: {at}"
            self._always_filled += [at] * all(cells)
            values = Counter(cells[2:] if len(cells) > 5 else [""])
            self._values.append((values, all(map(_FIGURE.match, values)), 5 * len(values) < len(cells)))
        self._names = [name.lower() for name in header if name]
        self._wanted, self._data_begins = set(map(column_key, wanted)), set[str]()
        self._lower_headers = [cells for cells in head[:2] if self._describes(cells)]

    def _describes(self, cells: list[str]) -> bool:
        """Whether it is a second header, such as units: words above numbers, and no value of a data row."""
        pairs = [(cell, *column) for cell, column in zip(cells, self._values, strict=False) if cell]
        words = {cell for cell, _, is_numeric, _ in pairs if is_numeric}
        odd = words | {cell for cell, values, _, are_few in pairs if are_few and all(values)}
        is_new = not any(map(_FIGURE.match, words)) and not any(cell in values for cell, values, *_ in pairs)
        return bool((words and len(odd) > 1 and is_new) or _UNDER_HEADER.search("\t".join(cells)))

    def is_header(self, cells: list[str], after_gap: bool, place: str) -> bool:
        """Whether a row repeats or continues the header. That of another table is an error."""
        filled = [cell.lower() for cell in cells if cell]
        is_own = filled == self._names or cells in self._lower_headers
        other = after_gap and (self._wanted & set(map(column_key, filled)) or self._describes(cells))
        if not is_own and len(filled) > 1 and (other or all(cell in self._names for cell in filled)):
            raise InputError(f"{place}: another table begins here. Save each table on its own.")
        return is_own

    def is_aside(self, cells: list[str], after: list[str]) -> bool:
        """Whether the row is a footnote (a lone cell among categories) or a total (with blanks, or last)."""
        (first, *rest), following = filter(None, cells), next(filter(None, after), "")
        if not (total := _TOTAL.fullmatch(first)) or not all(map(_FIGURE.match, rest)):
            values, _, are_few = self._values[0]
            return len(cells) == 1 and are_few and values[first] < 2
        ends = not following or (following != first and _TOTAL.fullmatch(following))
        lacks = not all(any(cells[at : at + 1]) for at in self._always_filled)
        self._data_begins |= set() if lacks or (rest and total[1] and ends) else {first}  # a grade "Average"
        return first not in self._data_begins and (lacks or not self._data_begins)


def delimited(lines: Callable[[], Iterator[str]], name: str, find: Finder) -> tuple[str, Iterator[Line]]:
    """The delimiter, and the rows from the header on."""
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_LINE))
    head = list(itertools.islice(lines(), HEADER_WITHIN_LINES))
    require_names(range(max(map("".join(head[:1]).count, DELIMITERS)) + 1), f"{name}, line 1")
    # From each line anew, as a title may hold a lone quote and a header a line break.
    starts = [head[at : at + 5] for at in range(len(head))]
    split = {d: [next(_reader(start, delimiter=d), []) for start in starts] for d in DELIMITERS}
    found = {d: find(rows) for d, rows in split.items()}
    delimiter = max(found, key=lambda d: (found[d][0], len(split[d][found[d][1]])))
    skipped = found[delimiter][1]
    if len(split[delimiter][skipped]) == 1:
        delimiter = _NO_DELIMITER  # one column, whose texts may hold bare commas
    bodies = (itertools.islice(lines(), skipped, None) for _ in itertools.count())
    if delimiter not in ("\t", _NO_DELIMITER) or _uses_quotes(next(bodies), next(bodies), delimiter):
        return delimiter, _quoted_rows(next(bodies), delimiter, name, skipped + 1)
    rows = (line.rstrip("\n").split(delimiter) if line != "\n" else [] for line in next(bodies))
    return delimiter, enumerate(rows, skipped + 1)


def _uses_quotes(lines: Iterator[str], again: Iterator[str], delimiter: str) -> bool:
    """Many tab-separated files have no quoting, and a text in them may begin with a quote."""
    try:
        rows = sum(1 for row in csv.reader(lines, delimiter=delimiter, strict=True) if row)
    except csv.Error:
        return False
    widths = Counter(line.count(delimiter) for line in again if line != "\n")
    return len(widths) > 1 or delimiter != "\t" or rows == widths.total()


def _quoted_rows(lines: Iterable[str], delimiter: str, name: str, number: int) -> Iterator[Line]:
    lines, again = itertools.tee(lines)
    reader, first = _reader(lines, delimiter=delimiter), number
    try:
        for cells in reader:
            taken = list(itertools.islice(again, first + reader.line_num - number))
            # A line break in quotes, or a stray quote that swallows other rows?
            if len(taken) > 1 or (cells and cells[-1].endswith("\n")):
                tight = [re.sub(f'" +(?={re.escape(delimiter)}|$)', '"', line) for line in taken]
                list(_reader(tight, delimiter=delimiter, strict=True))
            yield number, cells
            number += len(taken)
    except csv.Error:
        cause = 'a quote opens here and is not closed. Inside quotes, write " as "".'
        raise InputError(f"{name}, line {number}: {cause}") from None


def workbook(path: Path, name: str, find: Finder, tab: str | None, say: Say, words: bool) -> Iterator[Line]:
    """The rows of one sheet, from its header on. `tab` is the sheet that the user named."""
    import openpyxl

    with path.open("rb") as file, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="openpyxl")  # about styles and extensions that it drops
        try:
            sheets = openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets
            rows = enumerate(_filled_down(_the_sheet(sheets, name, find, tab, say), name, words), 1)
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
    if others := listing(sheet.title for sheet in fits if sheet not in best):
        say(f"{name}: read the sheet {best[0].title}, and not {others} (--sheet overrides)")
    return best[0]


def _filled_down(sheet: Any, name: str, words: bool) -> Iterator[list[Any]]:
    """A merged cell holds for each of its rows. Unless data may be all `words`, such a row is a header."""
    from openpyxl.utils import escape, range_boundaries

    with sheet._get_source() as source:  # openpyxl tells of these only with every cell in memory
        if formula := _UNCOMPUTED.search(xml := source.read()):
            cause = "this formula was never computed. Save the workbook from a spreadsheet, or write a CSV."
            raise InputError(f"{name}, cell {formula[1].decode()}: {cause}")
    ranges = (range_boundaries(cells.decode()) for cells in _MERGED.findall(xml))
    ends, merged = {(top, left - 1): end for left, top, _, end in ranges}, dict[int, tuple[int, Any]]()
    for number, values in enumerate(sheet.values, 1):
        cells = {at: escape.unescape(v) if isinstance(v, str) else v for at, v in enumerate(values)}
        if words or not all(isinstance(value, str | None) for value in values):
            merged |= {at: (ends[number, at], value) for at, value in cells.items() if (number, at) in ends}
        cells |= {at: value for at, (end, value) in merged.items() if number <= end}
        yield [cells.get(at) for at in range(max(cells, default=-1) + 1)]
