"""Telling what each column of a table holds."""

import itertools
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Literal

from stoker.errors import InputError
from stoker.inputs.grids import column_key
from stoker.inputs.numbers import is_gap, is_number
from stoker.inputs.tables import Row, Table
from stoker.recipes.decide.config import TaskConfig
from stoker.recipes.decide.grids import looks_like_grids

Kind = Literal["text", "numeric", "categorical", "grid", "ignore"]
_KINDS: tuple[Kind, ...] = ("text", "numeric", "categorical", "ignore")

_ID_NAME = re.compile(r"(?i:^(id|uuid|guid|index|unnamed: ?\d+)$|[\s_.-]id$)|[a-z]I[dD]$")

_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}\.?"
_DATE = re.compile(
    rf"(?:\d{{4}}([-/.])\d\d?\1\d\d?|\d\d?([-/.])\d\d?\2\d{{4}}|\d\d?/\d\d?/\d\d"
    rf"|(?:{_MONTH} \d\d?,?|\d\d?[ -]{_MONTH})[ -]\d{{2,4}})(?:[ T]\d\d?:\d\d.{{0,20}})?",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Verdict:
    kind: Kind
    reason: str = ""


def named_columns(table: Table, taken: Collection[int], config: TaskConfig) -> dict[int, Verdict]:
    """Those whose kind the settings give."""
    given = dict[int, Verdict]()
    for kind in _KINDS:
        for name in getattr(config, kind):
            column = table.require(name, f"Mend --{kind}.")
            if column in given or column in taken:
                raise InputError(f'--{kind}: column "{name}" already has another use. Give it one.')
            given[column] = Verdict(kind, "as asked")
    return given


def is_identifier(table: Table, column: int) -> bool:
    return bool(_ID_NAME.search(table.columns[column]))


def column_kinds(
    table: Table,
    sample: Sequence[Row],
    answers: Sequence[str],
    taken: Collection[int],
    config: TaskConfig,
    alone: bool,
) -> dict[int, Verdict]:
    """The kind of each column that is not `taken`: as the settings say, else as its cells suggest.

    With `alone`, these are all that the model will read.
    """
    given = named_columns(table, taken, config)
    columns = [column for column in range(len(table.columns)) if column not in taken]
    kinds = {column: given.get(column) or _infer(table, sample, column) for column in columns}
    for column in kinds.keys() - given.keys():
        key = column_key(table.columns[column])
        if (column_key(config.label) in key or "label" in key) and mirrors(sample, column, answers):
            kinds[column] = Verdict("ignore", "the answer again")
    if not alone or any(verdict.kind == "grid" for verdict in kinds.values()):
        return kinds
    # Names, or texts in a script without spaces, look like identifiers or categories. Alone, they are text.
    left = [
        column
        for column in columns
        if kinds[column].reason not in ("an identifier", "constant", "dates", "empty", "the answer again")
    ]
    left = [column for column in left if given.get(column) != Verdict("ignore", "as asked")]
    if len(left) == 1 and left[0] not in given and kinds[left[0]].kind != "numeric":
        kinds[left[0]] = Verdict("text")
    if all(verdict.kind == "ignore" for verdict in kinds.values()):
        seen = "".join(
            f'; "{table.columns[c]}" is left out ({verdict.reason})' for c, verdict in kinds.items()
        )
        raise InputError(
            f"{table.name} has no column to decide from{seen}. Name one with --text or --numeric."
        )
    return kinds


def mirrors(rows: Sequence[Row], column: int, answers: Sequence[str]) -> bool:
    """Whether the column's values and the answers go together one to one, and not by chance."""
    pairs = {(row.cells[column], answer) for row, answer in zip(rows, answers, strict=True)}
    return len(rows) >= 10 + 2 * len(pairs) > 12 and all(
        len({pair[side] for pair in pairs}) == len(pairs) for side in (0, 1)
    )


def _infer(table: Table, rows: Sequence[Row], column: int) -> Verdict:
    cells = [row.cells[column] for row in rows]
    present = [cell for cell in cells if not is_gap(cell)]
    distinct = set(present)
    if not present:
        return Verdict("ignore", "empty")
    if len(set(cells)) == 1:
        return Verdict("ignore", "constant")
    unique = len(distinct) > 0.95 * len(present)
    if unique and is_identifier(table, column):
        return Verdict("ignore", "an identifier")
    if all(_DATE.fullmatch(cell) for cell in distinct):
        return Verdict("ignore", "dates")
    if looks_like_grids(distinct):
        return Verdict("grid")
    odd = {cell for cell in distinct if not is_number(cell)}
    if not odd:
        if any(re.fullmatch(r"0\d+", cell) for cell in distinct):
            return (
                Verdict("ignore", "an identifier")
                if unique
                else Verdict("categorical", "codes with leading zeros")
            )
        return Verdict("ignore", "an identifier") if _counts_rows(cells) else Verdict("numeric")
    if len(distinct) > 20 and sum(cell in odd for cell in present) <= 0.02 * len(present):
        row, name = next(row for row in rows if row.cells[column] in odd), table.columns[column]
        raise InputError(
            f'{table.place(row)}: "{row.cells[column][:40]}" is not a number, though the rest of '
            f'column "{name}" is. Mend it or leave it empty, or pass --categorical "{name}".'
        )
    words = sum(len(cell.split()) for cell in distinct) / len(distinct)
    unspaced = sum(not cell.isascii() and len(cell) >= 8 for cell in distinct) > len(distinct) / 2
    # Sentences are text even where each recurs, as a passage does with each of its questions.
    if (words >= 3 or unspaced) and len(distinct) > min(20 if words >= 8 else 200, len(present) / 4):
        return Verdict("text")
    if len(distinct) > max(20, len(present) / 2):
        return Verdict("ignore", "nearly every value differs")
    return Verdict("categorical")


def _counts_rows(cells: Sequence[str]) -> bool:
    """A row number, which would give the answer away in a table sorted by it."""
    if len(cells) < 20 or not all(cell.isdecimal() for cell in cells):
        return False
    gaps = {int(after) - int(before) for before, after in itertools.pairwise(cells)}
    return min(gaps) > 0 and len(gaps) <= (3 if int(cells[0]) <= 1 else 1)
