"""Telling what each column of a table holds."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Literal

from stoker.errors import InputError
from stoker.inputs.dates import is_date
from stoker.inputs.grids import column_key
from stoker.inputs.numbers import is_gap, is_number
from stoker.inputs.tables import Row, Table
from stoker.recipes.decide.config import TaskConfig
from stoker.recipes.decide.data.columns import giveaways
from stoker.recipes.decide.data.columns.giveaways import ANSWER_AGAIN, IDENTIFIER
from stoker.recipes.decide.data.columns.grids import looks_like_grids
from stoker.recipes.decide.data.schema import COLUMN_KINDS, ColumnKind, Roles
from stoker.recipes.decide.data.values import category_value, is_word

ASKED = "as asked"
ALL_DIFFERENT = "nearly every value differs"
_AS_BEFORE = "as for --init"
_CODES = "codes with leading zeros"
_VERSION = re.compile(r"\d[.-]\d\d?[.-]\d\d?")  # 1.2.10, or the formation 4-4-2
_JUDGED_CHARACTERS = 1000
_MOST_WORDS_AMONG_NUMBERS = 5


@dataclass(frozen=True)
class Verdict:
    kind: ColumnKind | Literal["grid"]
    reason: str = ""


@dataclass(frozen=True)
class Sample:
    """Every `stride`th row of a table, with each one's likeliest answer."""

    table: Table
    rows: Sequence[Row]
    answers: Sequence[str]
    stride: int
    voted: bool

    def cells(self, column: int) -> list[str]:
        return [row.cells[column] for row in self.rows]


def named_columns(table: Table, taken: Collection[int], config: TaskConfig) -> dict[int, Verdict]:
    """Those whose kind the settings give."""
    given = dict[int, Verdict]()
    for kind in COLUMN_KINDS:
        for name in getattr(config, kind):
            column = table.require(name, f"Mend --{kind}.")
            if column in given or column in taken:
                raise InputError(f'--{kind}: column "{name}" already has another use. Give it one.')
            given[column] = Verdict(kind, ASKED)
    return given


def inferred_kinds(
    sample: Sample, columns: Sequence[int], inputs: Sequence[int], label: str, before: Roles | None
) -> dict[int, Verdict]:
    """For `columns`. `inputs` are those and the ones that the settings name."""
    table, kinds, again = sample.table, dict[int, Verdict](), dict[int, Verdict]()
    repeating = {c for c in inputs if len(set(sample.cells(c))) <= 0.98 * len(sample.rows)}
    records = giveaways.first_of_copies([[row.cells[c] for c in repeating] for row in sample.rows])
    marks = [] if sample.voted else giveaways.one_hot({c: sample.cells(c) for c in columns}, sample.answers)
    marks = marks if len(marks) < len(inputs) else []  # with nothing else, they are what the table is about
    for column in columns:
        cells, name = sample.cells(column), table.columns[column]
        places = records if column in repeating else range(len(cells))
        own, answers = [cells[place] for place in places], [sample.answers[place] for place in places]
        verdict = usable = _inherited(table, name, before) or _infer(sample, column, own)
        if verdict.kind != "ignore" and (
            column in marks or giveaways.repeats_the_answer(name, cells, sample.answers, label, sample.voted)
        ):
            verdict = Verdict("ignore", ANSWER_AGAIN)
        if verdict.kind == "numeric" and giveaways.numbers_the_rows(
            table, column, own, answers, sample.stride, len(inputs) == 1
        ):
            verdict = Verdict("ignore", IDENTIFIER)
        kinds[column] = verdict
        again |= {column: usable} if verdict.reason == ANSWER_AGAIN else {}
    # A table of nothing but a few phrases and their answers means what it says.
    others = [c for c in inputs if c not in again and (c not in kinds or kinds[c].kind != "ignore")]
    for column in others if len(others) > 1 and not sample.voted else ():
        if column in kinds and kinds[column].kind != "grid":
            giveaways.refuse_near_copy(table, column, sample.cells(column), sample.answers)
    unnamed = {c: v for c, v in again.items() if not giveaways.is_named_after(table.columns[c], [label])}
    if len(unnamed) == 1 and not others:
        return kinds | unnamed
    # Among so few states, it may as well be the one column that decides.
    if len(unnamed) == 1 and 10 * len({tuple(row.cells[c] for c in others) for row in sample.rows}) <= len(
        sample.rows
    ):
        raise giveaways.copy_or_feature(table, min(unnamed), "one to one")
    return kinds


def _inherited(table: Table, name: str, before: Roles | None) -> Verdict | None:
    if before is None:
        return None
    if kind := before.kinds.get(column_key(name)):
        return Verdict(kind, _AS_BEFORE)
    # A bare model of format 1 tells what it read, and not what it was told to ignore.
    is_same_table = before.inferred and all(table.find(column) is not None for column in before.inferred)
    return Verdict("ignore", _AS_BEFORE) if before.read_all and is_same_table else None


def with_lone_text(table: Table, kinds: dict[int, Verdict]) -> dict[int, Verdict]:
    """For columns that are all that the model will read.

    Names, or texts in a script without spaces, look like codes or categories. Alone, they are text.
    """
    left = [c for c, verdict in kinds.items() if verdict.kind != "ignore" or verdict.reason == ALL_DIFFERENT]
    if (
        len(left) == 1
        and kinds[left[0]].kind != "numeric"
        and kinds[left[0]].reason not in (ASKED, _AS_BEFORE, _CODES)
    ):
        return kinds | {left[0]: Verdict("text")}
    if all(verdict.kind == "ignore" for verdict in kinds.values()):
        seen = "".join(f'; "{table.columns[c]}" is left out ({own.reason})' for c, own in kinds.items())
        raise InputError(
            f"{table.name} has no column to decide from{seen}. "
            "Name one with --text, --numeric or --categorical."
        )
    return kinds


def _infer(sample: Sample, column: int, records: Sequence[str]) -> Verdict:
    """`records` are the column's cells without those of copied rows."""
    cells, name = sample.cells(column), sample.table.columns[column]
    present = [cell[:_JUDGED_CHARACTERS] for cell in cells if not is_gap(cell)]
    if len(set(map(category_value, set(cells)))) == 1:
        return Verdict("ignore", "constant" if present else "empty")
    distinct = set(present)
    unique = len(distinct) > 0.95 * sum(not is_gap(cell) for cell in records)
    if unique and giveaways.has_id_name(name):
        return Verdict("ignore", IDENTIFIER)
    if not present:
        return Verdict("categorical")
    if _are_dates(distinct):
        return Verdict("ignore", "dates")
    if looks_like_grids({cell for cell in cells if not is_gap(cell)}):
        return Verdict("grid")
    if _are_numbers(sample, column, present):
        if not any(re.fullmatch(r"0\d+", cell) for cell in distinct):
            return Verdict("numeric")
        return Verdict("ignore", IDENTIFIER) if unique else Verdict("categorical", _CODES)
    return _text_or_categories(present, len(records) * len(present) / len(cells))


def _are_dates(distinct: Collection[str]) -> bool:
    """A few may be words, such as "never". The parser is slow, so it gets an even hundred."""
    tried = sorted(distinct)[:: 1 + len(distinct) // 100]
    others = [cell for cell in tried if not is_date(cell) or _VERSION.fullmatch(cell)]
    return len(others) <= len(tried) / 5 and not any(map(is_number, others))


def _are_numbers(sample: Sample, column: int, present: Sequence[str]) -> bool:
    """Perhaps with a few words, such as "unknown", which are then gaps."""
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
            f'column "{name}" is. Mend it or leave it empty, or pass --categorical "{name}".'
        )
    return True


def _text_or_categories(present: Sequence[str], records: float) -> Verdict:
    counts = Counter(map(category_value, present))
    words = sum(len(cell.split()) for cell in counts) / len(counts)
    unspaced = sum(not cell.isascii() and len(cell) >= 8 for cell in counts) > len(counts) / 2
    # Sentences are text even where each recurs, as a passage does with each of its questions.
    if (words >= 3 or unspaced) and len(counts) > min(20 if words >= 8 else 200, len(present) / 4):
        return Verdict("text")
    # As a category, a value that comes once teaches nothing.
    rare = len(counts) > 20 and sum(count == 1 for count in counts.values()) > len(present) / 5
    different = len(counts) > max(20, len(present) / 2)
    if _are_codes(counts):
        numbering = len(counts) > max(20, 0.95 * records)
        return Verdict("ignore", ALL_DIFFERENT) if different or numbering else Verdict("categorical")
    return Verdict("text" if different or (rare and words >= 1.5) else "categorical")


def _are_codes(distinct: Collection[str]) -> bool:
    """Such as T-0042, "Order 17", an address or a hash: nothing in them is a word that could tell."""
    lone = [cell for cell in distinct if " " not in cell]
    if sum(bool(re.search(r"[\d@]", cell)) for cell in lone) > len(distinct) / 2:
        return True
    if len(lone) == len(distinct) and len({len(cell.encode()) for cell in lone}) == 1 and lone[0].isascii():
        return True
    return len({re.sub(r"\d+", "", cell) for cell in distinct}) <= 2
