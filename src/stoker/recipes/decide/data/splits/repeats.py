"""Whether equal rows are copies of one record, or separate cases of a state that really recurs.

Copies must stay on one side of a split. A recurring state will come again in use, so both sides need it.
Copying adds no distinct row and treats the records of one answer alike, which is what the rules rest on.
Neither looks at the order of the rows.
"""

import numpy as np

from stoker.kit.holdout import Keys
from stoker.recipes.decide.data.splits.identity import keys_of
from stoker.recipes.decide.evaluation.metrics import Bools, Ints

_FEW = 20
_MAX_PHRASES = 100
_MIN_COVERAGE = 0.5
_TIMES_THE_MEDIAN = 10
_MIN_COUNTS = 10


def recurring(cells: Keys, states: Keys, answers: Keys, simple: Bools) -> Bools:
    """The rows whose state really recurs.

    Args:
        cells: [row, column], of which `states` has one key a row.
        simple: the rows that could come twice by chance: whole numbers, symbols and a word or two.
    """
    _, firsts, owners, counts = np.unique(states, return_index=True, return_inverse=True, return_counts=True)
    if len(states) >= 1.2 * len(firsts) and _is_exhausted(cells[firsts], counts, answers[firsts], simple):
        return np.ones(len(states), bool)
    pairs = _Pairs(states, answers)
    median = np.zeros(len(pairs.counts))
    for own in pairs.by_answer:
        median[own] = np.quantile(pairs.counts[own], 0.5, method="lower")
    # Such as "yes" in a chat, or the commonest kind of customer.
    common = simple & (pairs.counts >= _TIMES_THE_MEDIAN * median)[pairs.owners]
    return np.isin(owners, owners[common])


def _is_exhausted(distinct: Keys, counts: Ints, answers: Keys, simple: Bools) -> bool:
    """Whether the table holds most combinations of its values, so that a new row is likely an old state."""
    columns = [np.unique(column, return_inverse=True)[1] for column in distinct.T]
    probabilities, kept = np.ones(len(counts)), list[Ints]()
    for values in sorted(columns, key=lambda values: -values.max()):
        if not any(_determines(other, values) for other in kept):
            kept.append(values)
            probabilities *= (np.bincount(values, counts) / counts.sum())[values]
            # The sum is the probability that values drawn column by column make one of these states.
            if probabilities.sum() < _MIN_COVERAGE - 1e-9:
                return False
    if len(counts) >= 2 * (kept[0].max() + 1):
        return True
    # One column tells the states apart, and any column covers its own values. So they have to be few,
    # or else to come in uneven numbers with hardly any just once, which copying does not give.
    if len(counts) <= _FEW:
        return bool(counts.sum() >= 2 * len(counts))
    once = counts <= _copy_factors(counts, _groups(answers))
    return bool(once.mean() <= 0.25 and (len(counts) <= _MAX_PHRASES or simple.all()))


def _determines(one: Ints, other: Ints) -> bool:
    """As a city determines its country. A column that is nearly unique would, and does not count."""
    values = one.max() + 1
    telling = values <= len(one) / 2 or 2 * (other.max() + 1) <= values <= _MAX_PHRASES
    return bool(telling and len(np.unique(one * len(one) + other)) == values)


def occurrence_keys(states: Keys, answers: Keys) -> tuple[Keys, Keys, Bools]:
    """Keys that tell the cases of one state apart, and that added rows do not change.

    Returns each row's own; the same for each set of copies, if such a table was oversampled too; and the
    first case of each state and answer.
    """
    pairs = _Pairs(states, answers)
    order = np.argsort(pairs.owners, kind="stable")
    numbers = np.empty(len(states), np.int64)
    numbers[order] = np.arange(len(states)) - np.repeat(np.cumsum(pairs.counts) - pairs.counts, pairs.counts)
    # Where the state determines the answer, a copy tells the model nothing that a new row would not.
    noisy = len(pairs.counts) > len(np.unique(states))
    factors = _copy_factors(pairs.counts, pairs.by_answer)[pairs.owners] if noisy else 1
    own, shared = (
        keys_of(np.column_stack([states, answers, n])) for n in (numbers, numbers - numbers % factors)
    )
    return own, shared, numbers == 0


class _Pairs:
    """The distinct pairs of a state and an answer."""

    def __init__(self, states: Keys, answers: Keys) -> None:
        _, firsts, self.owners, self.counts = np.unique(
            states ^ answers, return_index=True, return_inverse=True, return_counts=True
        )
        self.by_answer = _groups(answers[firsts])


def _groups(keys: Keys) -> list[Ints]:
    order = np.argsort(keys, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(keys[order])) + 1)


def _copy_factors(counts: Ints, by_answer: list[Ints]) -> Ints:
    """For each count, how many times over its answer's rows, or else the whole table, were copied."""
    factors = np.full(len(counts), _common_factor(counts))
    for own in by_answer:
        factors[own] = max(factors[own[0]], _common_factor(counts[own]))
    return factors


def _common_factor(counts: Ints) -> int:
    """The largest number that divides nine counts in ten, as a few rows may have been added since."""
    if len(counts) < _MIN_COUNTS:
        return 1
    values, times = np.unique(counts, return_counts=True)
    candidates = range(int(np.median(counts)), 1, -1)
    return next((k for k in candidates if times[values % k == 0].sum() >= 0.9 * len(counts)), 1)
