"""Anonymising a schema, so that a published model holds no cell of the training data but the labels."""

import dataclasses
import itertools
import math
from collections import Counter
from collections.abc import Collection, Sequence

import numpy as np
from numpy.typing import NDArray

from stoker.recipes.decide.data.schema import Schema

_FINEST_DIGITS = 9
_MANY_ROWS = 10
_REACH, _COMMON_REACH = 0.25, 0.02
# A trained model's knots may move by this fraction of a bin before its probabilities show it.
_TRAINED_REACH = 1e-4


def anonymised(schema: Schema) -> Schema:
    """With hashes in place of categories and questions. It gives the same answers."""
    if schema.hashed:
        return schema
    exact = not schema.folds  # format 1 put its knots on the cells
    return dataclasses.replace(
        schema,
        hashed=True,
        categories=schema.category_hashes,
        questions=schema.question_hashes,
        knots=[
            _rounded(own, set(own), [_TRAINED_REACH] * len(own)) if exact else own for own in schema.knots
        ],
    )


def round_knots(knots: Sequence[float], values: NDArray[np.float64]) -> list[float]:
    """Move the knots to nearby round numbers. They move less from a common value, which identifies nobody."""
    counts = Counter(values.tolist())
    return _rounded(knots, counts, [_COMMON_REACH if counts[k] >= _MANY_ROWS else _REACH for k in knots])


def _rounded(knots: Sequence[float], cells: Collection[float], reaches: Sequence[float]) -> list[float]:
    """Each as the roundest number that is none of `cells`, within its reach of the way to the next knot."""
    if len(knots) == 1:
        return [0.0]
    steps = [after / 2 - before / 2 for before, after in itertools.pairwise(knots)]  # halves cannot overflow
    return [
        _roundest(knot - 2 * reach * below, knot + 2 * reach * above, cells)
        for knot, reach, below, above in zip(
            knots, reaches, [steps[0], *steps], [*steps, steps[-1]], strict=True
        )
    ]


def _roundest(low: float, high: float, cells: Collection[float]) -> float:
    coarsest = math.ceil(math.log10(high - low)) if 1e-290 < high - low < 1e290 else None
    for exponent in () if coarsest is None else range(coarsest, coarsest - _FINEST_DIGITS, -1):
        for multiple in range(math.ceil(low / 10.0**exponent), math.floor(high / 10.0**exponent) + 1):
            if (number := float(f"{multiple}e{exponent}")) not in cells:
                return number
    return low  # the values are as close as floats can be
