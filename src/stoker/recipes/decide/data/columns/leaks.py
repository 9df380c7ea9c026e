"""Label leakage: columns that copy the label, or that number the rows of a file sorted by label."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from stoker.errors import InputError
from stoker.inputs.grids import column_key
from stoker.inputs.numbers import parse_number
from stoker.inputs.tables import Table
from stoker.recipes.decide.data.values import category_value

IDENTIFIER = "an identifier"
ANSWER_AGAIN = "the answer again"

_ID_NAME = re.compile(r"(?i:^(id|uuid|guid|index|unnamed: ?\d+)$|[\s_.-]id$)|[a-z]I[dD]$")
_ORDER_NAME = re.compile(
    r"(?:^|_)(?:id|idx|key|no\.?|nr|num|number|seq|serial|row|rowid|line|ref|ticket|order|record|case|counter"
    r"|ts|timestamp|epoch|date|datetime|created|updated|at)$|^(?:[#int]|time)$"
)
_LEAST_ROWS = 20
_UNIX_SECONDS = (9e8, 2.2e9)  # 1998 to 2039
_UNITS = (1, 1e3, 1e6, 1e9)


def has_id_name(name: str) -> bool:
    return bool(_ID_NAME.search(name))


def is_named_after(name: str, words: Iterable[str]) -> bool:
    key = f"_{column_key(name)}_"
    return "label" in key or "_target_" in key or any(f"_{column_key(word)}_" in key for word in words)


def repeats_the_answer(
    name: str, cells: Sequence[str], answers: Sequence[str], label: str, voted: bool
) -> bool:
    """Whether the column's values, or just its missing values, match the labels one to one.

    A feature that has several values for an answer, or that is ever wrong, is merely strong. Of a column
    that is named after the answers, such as label_text or is_fraud, it is enough that they mostly predict it.
    Where the answers are `voted`, only such a column counts, as the majority vote is only part of the label.
    """
    values = list(map(category_value, cells))
    pairs = Counter(zip(values, answers, strict=True))
    gaps = Counter(zip(map(bool, values), answers, strict=True))
    filled = Counter({pair: count for pair, count in pairs.items() if pair[0]})
    has_all = 2 * filled.total() >= len(values) and len(filled) == len(set(answers))
    if not voted and (_is_one_to_one(pairs) or _is_one_to_one(gaps) or (has_all and _is_one_to_one(filled))):
        return True
    if not is_named_after(name, [label, *(answer for answer in set(answers) if len(answer) > 2)]):
        return False
    usual = {answer: value for (value, answer), _ in reversed(filled.most_common())}
    settled = sum(filled[value, answer] for answer, value in usual.items())
    # Compare with the majority value, as any label predicts a column that hardly varies.
    commonest = max(Counter(filter(None, values)).values(), default=0)
    mostly = filled.total() - settled < (filled.total() - commonest) / 10
    return mostly and settled >= 10 + 2 * len(usual)


def refuse_near_copy(table: Table, column: int, cells: Sequence[str], answers: Sequence[str]) -> None:
    """One to one but for a few rows: the answer before some were corrected, or a very strong feature."""
    pairs = Counter(pair for pair in zip(map(category_value, cells), answers, strict=True) if pair[0])
    usual = Counter(dict(pairs.most_common(len(set(answers)))))
    others, informative = pairs.total() - usual.total(), usual.total() - max(usual.values(), default=0)
    if 0 < others <= informative / 100 and 2 * usual.total() >= len(cells) and _is_one_to_one(usual):
        raise copy_or_feature(table, column, f"in all but {others:,} of {len(cells):,} rows")


def copy_or_feature(table: Table, column: int, closely: str) -> InputError:
    name = table.columns[column]
    return InputError(
        f'{table.name}: column "{name}" matches the answers {closely}. If it is a copy of them, '
        f'pass --ignore "{name}". If new rows will have it, pass --categorical "{name}".'
    )


def one_hot(columns: Mapping[int, Sequence[str]], answers: Sequence[str]) -> list[int]:
    """The columns that each mark one answer, if every answer, or all but one, has such a column."""
    marks, count = dict[int, str](), len(set(answers))
    for column, cells in columns.items():
        if len(pairs := set(zip(cells, answers, strict=True))) == count and len(set(cells)) == 2:
            shared = Counter(cell for cell, _ in pairs)
            marks.update((column, answer) for cell, answer in pairs if shared[cell] == 1)
    is_complete = count > 2 and len(set(marks.values())) >= count - 1 and len(answers) >= 10 + 2 * count
    return list(marks) if is_complete else []


def _is_one_to_one(pairs: Counter[tuple[Any, str]]) -> bool:
    """With enough rows, and enough outside the majority class, to rule out chance."""
    distinct = all(len({pair[side] for pair in pairs}) == len(pairs) > 1 for side in (0, 1))
    return distinct and pairs.total() >= 10 + 2 * len(pairs) and pairs.total() - max(pairs.values()) >= 3


def numbers_the_rows(
    table: Table, column: int, cells: Sequence[str], answers: Sequence[str], stride: int, alone: bool
) -> bool:
    """Whether a numeric column is a running number, an identifier or a clock.

    `cells` are those of every `stride`th row, in the file's order and without copies. If the column is
    `alone`, the table has no other to decide from.
    """
    rows = [(value, a) for value, a in zip(map(_value, cells), answers, strict=True) if value is not None]
    values, name = [value for value, _ in rows], table.columns[column]
    if len(distinct := sorted(set(values))) < _LEAST_ROWS:
        return False
    whole, unique = all(value.is_integer() for value in distinct), len(distinct) >= 0.98 * len(values)
    step = math.gcd(*(int(b) - int(a) for a, b in itertools.pairwise(distinct))) if whole else 0
    span = (distinct[-1] - distinct[0]) / step + 1 if whole else math.inf
    # A measurement has ties by chance, and must have them if its range is smaller than the table.
    ties, by_chance = len(values) - len(distinct), min(len(values), len(values) ** 2 / (2 * span))
    shuns_ties = by_chance >= 10 * (1 + ties) and span >= 0.95 * len(distinct) * stride
    is_dense = shuns_ties and len(distinct) * stride >= span / 2
    runs = unique and _only_rises_or_falls(values)
    leaks = _is_sorted([answer for _, answer in sorted(rows, key=lambda row: row[0])])
    is_time = any(
        _UNIX_SECONDS[0] * unit < distinct[0] < distinct[-1] < _UNIX_SECONDS[1] * unit for unit in _UNITS
    )
    if is_time or _ORDER_NAME.search(column_key(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name))):
        return is_dense or runs or (leaks and (is_time or (whole and unique)))
    if shuns_ties and runs:
        return True
    in_order = values in (sorted(values), sorted(values, reverse=True))  # as the number of a batch or a day
    if whole and leaks and (runs or ((shuns_ties or in_order) and not alone)):
        raise InputError(
            f'{table.name}: column "{name}" may count the rows, and its order gives every answer away. '
            f'If it is an identifier or a time, pass --ignore "{name}". If it is a measurement '
            f'that new rows will have, pass --numeric "{name}".'
        )
    return is_dense and not alone


def _value(cell: str) -> float | None:
    number = parse_number(cell, "point")
    return parse_number(cell, "comma") if number is None else number


def _only_rises_or_falls(values: Sequence[float]) -> bool:
    rises = sum(after >= before for before, after in itertools.pairwise(values))
    return not 0.05 < rises / (len(values) - 1) < 0.95


def _is_sorted(answers: Sequence[str]) -> bool:
    """Whether the answer changes a tenth as often as it would in a random order, or no more than it must."""
    counts = Counter(answers).values()
    by_chance = len(answers) - sum(count**2 for count in counts) / len(answers)
    changes = sum(before != after for before, after in itertools.pairwise(answers))
    return len(counts) > 1 and changes <= max(by_chance / 10, min(len(counts) - 1, by_chance / 2))


def first_of_copies(rows: Sequence[Sequence[str]]) -> list[int]:
    """The indices of the deduplicated rows. Oversampling repeats identifiers, which would hide them.

    `rows` have the cells of the columns that do repeat.
    """
    firsts = {cells: index for index, cells in reversed(list(enumerate(map(tuple, rows))))}
    # A lone column of small numbers recurs too. Records have a second column that tells them apart.
    telling = sum(len(set(column)) > len(firsts) / 3 for column in zip(*firsts, strict=True))
    return sorted(firsts.values()) if telling >= 2 else list(range(len(rows)))
