"""Inferring each column's kind: text, numeric, categorical, a grid, or one to ignore."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Literal

from stoker.errors import InputError
from stoker.inputs.dates import is_date
from stoker.inputs.grids import column_key
from stoker.inputs.numbers import is_missing, is_number
from stoker.inputs.tables import Row, Table
from stoker.recipes.decide.config import TaskConfig
from stoker.recipes.decide.data.columns import leaks
from stoker.recipes.decide.data.columns.grids import looks_like_grids
from stoker.recipes.decide.data.columns.leaks import ANSWER_AGAIN, IDENTIFIER
from stoker.recipes.decide.data.schema import COLUMN_KINDS, QUESTION_COLUMN, ColumnKind, Roles
from stoker.recipes.decide.data.values import category_value, is_word

ASKED = "as asked"
ALL_DIFFERENT = "nearly every value differs"
_AS_BEFORE = "as for --init"
_CODES = "codes with leading zeros"
_VERSION = re.compile(r"\d[.-]\d\d?[.-]\d\d?")  # 1.2.10, or the formation 4-4-2
_JUDGED_CHARACTERS = 1000
_MOST_WORDS_AMONG_NUMBERS = 5


@dataclass(frozen=True)
class InferredKind:
    kind: ColumnKind | Literal["grid"]
    reason: str = ""


@dataclass(frozen=True)
class Sample:
    """Every `stride`th row of a table, with each one's majority label."""

    table: Table
    rows: Sequence[Row]
    answers: Sequence[str]
    stride: int
    voted: bool

    def cells(self, column: int) -> list[str]:
        return [row.cells[column] for row in self.rows]


def named_columns(table: Table, taken: Collection[int], config: TaskConfig) -> dict[int, InferredKind]:
    """The columns whose kind is set by a flag."""
    given = dict[int, InferredKind]()
    for kind in COLUMN_KINDS:
        for name in getattr(config, kind):
            column = table.require(name, f"Fix --{kind}.")
            if column in given or column in taken:
                raise InputError(f'--{kind}: column "{name}" already has another use. Give it one.')
            given[column] = InferredKind(kind, ASKED)
    return given


def inferred_kinds(
    sample: Sample, columns: Sequence[int], inputs: Sequence[int], label: str, before: Roles | None
) -> dict[int, InferredKind]:
    """Infer the kinds of `columns`. `inputs` also has the columns whose kind is set by a flag."""
    table, kinds, again = sample.table, dict[int, InferredKind](), dict[int, InferredKind]()
    repeating = {c for c in inputs if len(set(sample.cells(c))) <= 0.98 * len(sample.rows)}
    records = leaks.first_of_copies([[row.cells[c] for c in repeating] for row in sample.rows])
    marks = [] if sample.voted else leaks.one_hot({c: sample.cells(c) for c in columns}, sample.answers)
    marks = marks if len(marks) < len(inputs) else []  # if they are the only inputs, keep them
    for column in columns:
        cells, name = sample.cells(column), table.columns[column]
        indices = records if column in repeating else range(len(cells))
        own, answers = [cells[index] for index in indices], [sample.answers[index] for index in indices]
        inferred = usable = _inherited(table, name, before) or _infer(sample, column, own)
        if inferred.kind != "ignore" and (
            column in marks or leaks.repeats_the_answer(name, cells, sample.answers, label, sample.voted)
        ):
            inferred = InferredKind("ignore", ANSWER_AGAIN)
        if inferred.kind == "numeric" and leaks.numbers_the_rows(
            table, column, own, answers, sample.stride, len(inputs) == 1
        ):
            inferred = InferredKind("ignore", IDENTIFIER)
        kinds[column] = inferred
        again |= {column: usable} if inferred.reason == ANSWER_AGAIN else {}
    # If the only input matches the labels one to one, it is a lookup table and no leak.
    others = [c for c in inputs if c not in again and (c not in kinds or kinds[c].kind != "ignore")]
    for column in others if len(others) > 1 and not sample.voted else ():
        if column in kinds and kinds[column].kind != "grid":
            leaks.refuse_near_copy(table, column, sample.cells(column), sample.answers)
    unnamed = {c: v for c, v in again.items() if not leaks.is_named_after(table.columns[c], [label])}
    if len(unnamed) == 1 and not others:
        return kinds | unnamed
    # With so few distinct rows, it could be a leak or the one real predictor, so ask.
    if len(unnamed) == 1 and 10 * len({tuple(row.cells[c] for c in others) for row in sample.rows}) <= len(
        sample.rows
    ):
        raise leaks.copy_or_feature(table, min(unnamed), "one to one")
    return kinds


def _inherited(table: Table, name: str, before: Roles | None) -> InferredKind | None:
    if before is None:
        return None
    if kind := before.kinds.get(column_key(name)):
        return InferredKind(kind, _AS_BEFORE)
    # A bare model of format 1 tells what it read, and not what it was told to ignore.
    is_same_table = before.inferred and all(table.find(column) is not None for column in before.inferred)
    return InferredKind("ignore", _AS_BEFORE) if before.read_all and is_same_table else None


def with_lone_text(table: Table, kinds: dict[int, InferredKind]) -> dict[int, InferredKind]:
    """If just one column is left to read, treat it as text.

    Names, or texts in a script without spaces, would otherwise pass for codes or categories.
    """
    left = [
        c for c, inferred in kinds.items() if inferred.kind != "ignore" or inferred.reason == ALL_DIFFERENT
    ]
    if (
        len(left) == 1
        and kinds[left[0]].kind != "numeric"
        and kinds[left[0]].reason not in (ASKED, _AS_BEFORE, _CODES)
    ):
        return kinds | {left[0]: InferredKind("text")}
    if all(inferred.kind == "ignore" for inferred in kinds.values()):
        seen = "".join(f'; "{table.columns[c]}" is left out ({own.reason})' for c, own in kinds.items())
        raise InputError(
            f"{table.name} has no column to decide from{seen}. "
            "Name one with --text, --numeric or --categorical."
        )
    return kinds


def _infer(sample: Sample, column: int, records: Sequence[str]) -> InferredKind:
    """`records` are the column's cells without those of copied rows."""
    cells, name = sample.cells(column), sample.table.columns[column]
    present = [cell[:_JUDGED_CHARACTERS] for cell in cells if not is_missing(cell)]
    if len(set(map(category_value, set(cells)))) == 1:
        return InferredKind("ignore", "constant" if present else "empty")
    distinct = set(present)
    unique = len(distinct) > 0.95 * sum(not is_missing(cell) for cell in records)
    if unique and leaks.has_id_name(name):
        return InferredKind("ignore", IDENTIFIER)
    if not present:
        return InferredKind("categorical")
    if _are_dates(distinct):
        return InferredKind("ignore", "dates")
    if looks_like_grids({cell for cell in cells if not is_missing(cell)}):
        return InferredKind("grid")
    if _are_numbers(sample, column, present):
        if not any(re.fullmatch(r"0\d+", cell) for cell in distinct):
            return InferredKind("numeric")
        return InferredKind("ignore", IDENTIFIER) if unique else InferredKind("categorical", _CODES)
    asked_about = sample.table.find(QUESTION_COLUMN) not in (None, column)
    return _text_or_categories(present, len(records) * len(present) / len(cells), asked_about)


def _are_dates(distinct: Collection[str]) -> bool:
    """A few may be words, such as "never". The parser is slow, so it gets an even hundred."""
    tried = sorted(distinct)[:: 1 + len(distinct) // 100]
    others = [cell for cell in tried if not is_date(cell) or _VERSION.fullmatch(cell)]
    return len(others) <= len(tried) / 5 and not any(map(is_number, others))


def _are_numbers(sample: Sample, column: int, present: Sequence[str]) -> bool:
    """Perhaps with a few words, such as "unknown", which count as missing values."""
    counts = Counter(present)
    odd = {cell for cell in counts if not is_number(cell)}
    numbers, words = len(counts) - len(odd), {category_value(cell) for cell in odd if is_word(cell)}
    if not odd:
        return True
    if numbers <= max(5, min(20, len(present) / 4)):
        return False
    mistyped = {cell for cell in odd if not is_word(cell)}
    if sum(counts[cell] for cell in mistyped) > 0.1 * len(present):
        return False
    if len(words) > max(_MOST_WORDS_AMONG_NUMBERS, numbers / 10):
        return False
    for row in (row for row in sample.rows if row.cells[column] in mistyped):
        name = sample.table.columns[column]
        raise InputError(
            f'{sample.table.place(row)}: "{row.cells[column][:40]}" is not a number, though the rest of '
            f'column "{name}" is. Fix it or leave it empty, or pass --categorical "{name}".'
        )
    return True


def _text_or_categories(present: Sequence[str], records: float, asked_about: bool) -> InferredKind:
    counts = Counter(map(category_value, present))
    words = sum(len(cell.split()) for cell in counts) / len(counts)
    unspaced = sum(not cell.isascii() and len(cell) >= 8 for cell in counts) > len(counts) / 2
    # Sentences are text even where each recurs, as a passage does with each of its questions.
    most_categories = min(20 if words >= 8 or asked_about else 200, len(present) / 4)
    if (words >= 3 or unspaced) and len(counts) > most_categories:
        return InferredKind("text")
    # As a category, a value that comes once teaches nothing.
    rare = len(counts) > 20 and sum(count == 1 for count in counts.values()) > len(present) / 5
    different = len(counts) > max(20, len(present) / 2)
    if _are_codes(counts):
        numbering = len(counts) > max(20, 0.95 * records)
        return (
            InferredKind("ignore", ALL_DIFFERENT) if different or numbering else InferredKind("categorical")
        )
    return InferredKind("text" if different or (rare and words >= 1.5) else "categorical")


def _are_codes(distinct: Collection[str]) -> bool:
    """Such as T-0042, "Order 17", an address or a hash: nothing in them is a word that could tell."""
    lone = [cell for cell in distinct if " " not in cell]
    if sum(bool(re.search(r"[\d@]", cell)) for cell in lone) > len(distinct) / 2:
        return True
    if len(lone) == len(distinct) and len({len(cell.encode()) for cell in lone}) == 1 and lone[0].isascii():
        return True
    return len({re.sub(r"\d+", "", cell) for cell in distinct}) <= 2
