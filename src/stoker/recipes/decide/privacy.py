"""A schema that may be published: it holds no cell of the training data but the answers."""

import dataclasses
import itertools
import math
from collections.abc import Collection, Sequence

from stoker.recipes.decide.schema import Schema

_FINEST_DIGITS = 9
# A trained model's knots may move by this share of a bin before its probabilities show it.
_TRAINED_REACH = 1e-4


def sealed(schema: Schema) -> Schema:
    """With hashes in place of categories and questions. It gives the same answers."""
    if schema.hashed:
        return schema
    exact = not schema.folds  # format 1 put its knots on the cells
    return dataclasses.replace(
        schema,
        hashed=True,
        categories=schema.category_hashes,
        questions=schema.question_hashes,
        knots=[rounded(own, set(own), _TRAINED_REACH) if exact else own for own in schema.knots],
    )


def rounded(knots: Sequence[float], cells: Collection[float], reach: float) -> list[float]:
    """Each as the roundest number that is none of `cells`, within `reach` of the way to the next knot."""
    if len(knots) == 1:
        return [0.0]
    steps = [reach * after - reach * before for before, after in itertools.pairwise(knots)]
    return [
        _roundest(knot - below, knot + above, cells)
        for knot, below, above in zip(knots, [steps[0], *steps], [*steps, steps[-1]], strict=True)
    ]


def _roundest(low: float, high: float, cells: Collection[float]) -> float:
    coarsest = math.ceil(math.log10(high - low)) if 1e-290 < high - low < 1e290 else None
    for exponent in () if coarsest is None else range(coarsest, coarsest - _FINEST_DIGITS, -1):
        for multiple in range(math.ceil(low / 10.0**exponent), math.floor(high / 10.0**exponent) + 1):
            if (number := float(f"{multiple}e{exponent}")) not in cells:
                return number
    return low  # the values are as close as floats can be
