"""How format 1 told the kinds of columns and split the rows, for the runs that began with it."""

import itertools
import re
from collections import Counter
from collections.abc import Sequence

import numpy as np

from stoker.inputs.cache import Arrays, key_of
from stoker.inputs.dates import is_date
from stoker.inputs.grids import column_key
from stoker.inputs.numbers import is_missing, is_number
from stoker.recipes.decide.data.columns.grids import looks_like_grids
from stoker.recipes.decide.data.columns.kinds import ALL_DIFFERENT, InferredKind, Sample
from stoker.recipes.decide.data.columns.leaks import ANSWER_AGAIN, IDENTIFIER, has_id_name
from stoker.recipes.decide.data.schema import Example, stored_examples
from stoker.recipes.decide.evaluation.metrics import Bools, Ints


def inferred_kinds(sample: Sample, columns: Sequence[int], label: str) -> dict[int, InferredKind]:
    kinds = {column: _infer(sample.table.columns[column], sample.cells(column)) for column in columns}
    for column in columns:
        key = column_key(sample.table.columns[column])
        pairs = set(zip(sample.cells(column), sample.answers, strict=True))
        one_to_one = all(len({pair[side] for pair in pairs}) == len(pairs) for side in (0, 1))
        named = column_key(label) in key or "label" in key
        if named and one_to_one and len(sample.rows) >= 10 + 2 * len(pairs) > 12:
            kinds[column] = InferredKind("ignore", ANSWER_AGAIN)
    return kinds


def _infer(name: str, cells: list[str]) -> InferredKind:
    present = [cell for cell in cells if not is_missing(cell)]
    distinct = set(present)
    if not present or len(set(cells)) == 1:
        return InferredKind("ignore", "constant" if present else "empty")
    unique = len(distinct) > 0.95 * len(present)
    if unique and has_id_name(name):
        return InferredKind("ignore", IDENTIFIER)
    # It knew only dates of three parts, and no short year after dots or dashes.
    if all(re.match(r"(?=.*(\d{4}|/|[a-zA-Z]))\w+\W+\w+\W+\w", cell) and is_date(cell) for cell in distinct):
        return InferredKind("ignore", "dates")
    if looks_like_grids(distinct):
        return InferredKind("grid")
    if all(map(is_number, distinct)):
        if any(re.fullmatch(r"0\d+", cell) for cell in distinct):
            return InferredKind("ignore", IDENTIFIER) if unique else InferredKind("categorical")
        return InferredKind("ignore", IDENTIFIER) if _counts_rows(cells) else InferredKind("numeric")
    words = sum(len(cell.split()) for cell in distinct) / len(distinct)
    unspaced = sum(not cell.isascii() and len(cell) >= 8 for cell in distinct) > len(distinct) / 2
    if (words >= 3 or unspaced) and len(distinct) > min(20 if words >= 8 else 200, len(present) / 4):
        return InferredKind("text")
    different = len(distinct) > max(20, len(present) / 2)
    return InferredKind("ignore", ALL_DIFFERENT) if different else InferredKind("categorical")


def _counts_rows(cells: Sequence[str]) -> bool:
    if len(cells) < 20 or not all(cell.isdecimal() for cell in cells):
        return False
    gaps = {int(after) - int(before) for before, after in itertools.pairwise(cells)}
    return min(gaps) > 0 and len(gaps) <= (3 if int(cells[0]) <= 1 else 1)


def own_splits(arrays: Arrays, has_text: bool, grouped: bool) -> dict[str, Ints]:
    states, answered = np.array(list(map(_state_key, stored_examples(arrays)))), arrays["answered"]
    every, held = np.arange(len(states)), np.zeros(len(states), bool)
    pool = every[answered] if answered.sum() >= 20 else every
    keys = np.where(arrays["groups"] == 0, states, arrays["groups"])
    held[pool] = _hold_out(keys[pool], arrays["answers"][pool], has_text, grouped)
    copies = ~answered & np.isin(keys, keys[held & answered])
    return {"train": every[~held & ~copies], "val": every[held]}


def _state_key(example: Example) -> int:
    text = " ".join(example.text.removeprefix(f"{example.question}\n").casefold().split())
    return key_of(ascii([text, example.numbers, example.categories, example.grid, example.state]))


def _hold_out(states: Ints, answers: Ints, has_text: bool, whole: bool) -> Bools:
    order = np.argsort(states, kind="stable")
    ordered, left = states[order], Counter(answers.tolist())
    wanted = min(max(1, len(states) // 10), 5000)
    held, tried = np.zeros(len(states), bool), np.zeros(len(states), bool)
    most_copies = len(states) if whole else max(5, wanted // 4 if has_text else 0)
    for row in np.random.default_rng(0).permutation(len(states)):
        if tried[row]:
            continue
        group = order[ordered.searchsorted(states[row]) : ordered.searchsorted(states[row], "right")]
        group = group if len(group) <= most_copies else np.array([row])
        tried[group], taken = True, Counter(answers[group].tolist())
        if len(group) <= len(states) / 2 and all(left[answer] > count for answer, count in taken.items()):
            held[group] = True
            left.subtract(taken)
            if (wanted := wanted - len(group)) <= 0:
                break
    return held
