"""The hold-out of every recipe that splits at random.

A row's split follows from its key, a hash of its content or of its group. So neither the order of the rows,
nor added rows, nor the run's seed moves it, and rows with one key stay together.
"""

from collections import Counter

import numpy as np
from numpy.typing import NDArray

from stoker.errors import InputError

Keys = NDArray[np.int64]
"""As `key_of` gives them: evenly spread over 0 to 2**63."""
Mask = NDArray[np.bool_]

MAX_ROWS = 5000
_KEY_RANGE = 2.0**63


def quantile_of(keys: Keys) -> NDArray[np.float64]:
    """Each key's position in the range of keys, from 0 to 1."""
    return keys / _KEY_RANGE


def hold_out(
    keys: Keys,
    *,
    fraction: float = 0.1,
    max_rows: int = MAX_ROWS,
    unseen: Mask | None = None,
    classes: NDArray[np.int64] | None = None,
) -> Mask:
    """The rows for validation: those whose key is in the lowest `fraction` of the range.

    A small dataset takes more or fewer keys, to come within half and twice that fraction. A key is skipped
    if it has more than half of the rows, or the last training row of one of the `classes`. So the result
    may be empty, which the caller has to refuse.

    Args:
        max_rows: about the largest number of rows to hold out.
        unseen: the rows that the model of --init cannot have trained on, from `Lineage.unseen`.
    """
    expected = fraction * len(keys)
    least, most = (min(max(1, round(count)), max_rows) for count in (expected / 2, 2 * expected))
    order = np.argsort(keys, kind="stable")
    distinct, starts, sizes = np.unique(keys[order], return_index=True, return_counts=True)
    allowed = sizes <= len(keys) / 2
    if unseen is not None and not unseen.all():
        allowed &= np.logical_and.reduceat(unseen[order], starts)
        if sizes[allowed].sum() < least:
            raise InputError(
                f"The model of --init may have trained on {int((~unseen).sum()):,} of these {len(keys):,} "
                "rows, which leaves too few to validate on. Pass --val with rows that it never saw. If "
                "--init names a model folder without its run, name the run; or, if all these rows are new "
                "to the model, pass --new-data."
            )
    left = Counter(classes.tolist() if classes is not None else ())
    held, count = np.zeros(len(keys), bool), 0
    for group in np.flatnonzero(allowed):
        if count >= most or (count >= least and quantile_of(distinct[group]) >= fraction):
            break
        rows = order[starts[group] : starts[group] + sizes[group]]
        taken = Counter(classes[rows].tolist() if classes is not None else ())
        if count + len(rows) <= len(keys) / 2 and all(left[name] > n for name, n in taken.items()):
            held[rows], count = True, count + len(rows)
            left.subtract(taken)
    return held
