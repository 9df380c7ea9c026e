"""From examples to arrays, and from arrays to batches. Training and prediction share every line."""

import dataclasses
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stoker.inputs.cache import Arrays, Ragged
from stoker.nn.packing import Tokens
from stoker.recipes.decide.lexicon import Lexicon
from stoker.recipes.decide.schema import Example, Schema

_MOST_BINS = 128
_ROWS_A_BIN = 100
_MOST_CATEGORIES = 10_000


def fit_schema(schema: Schema, sample: Iterable[Example], examples: Iterable[Example]) -> Schema:
    """Add what the training rows say about each column's values."""
    values = np.array([np.array(example.numbers, np.float64) for example in sample])  # [row, column]
    knots = [_knots(column[~np.isnan(column)]) for column in values.T]
    counts = [Counter[str]() for _ in schema.categorical]
    for example in examples if counts else ():
        for count, value in zip(counts, example.categories, strict=True):
            count[value] += 1
    # Values seen once share a vector, which is thus trained for the values never seen.
    categories = [
        sorted(v for v, seen in count.most_common(_MOST_CATEGORIES) if seen > 1) for count in counts
    ]
    return dataclasses.replace(schema, knots=knots, categories=categories)


def _knots(values: NDArray[np.float64]) -> list[float]:
    if not len(values):
        return [0.0]
    bins = int(np.clip(len(values) // _ROWS_A_BIN, 4, _MOST_BINS))
    knots = distinct = np.unique(values)
    if len(distinct) > bins + 1:
        # Quantiles, with no one value counting for more than a bin: a mass of zeros would take them all.
        counts = np.unique(values, return_counts=True)[1].astype(float)
        for _ in range(20):
            counts = np.minimum(counts, counts.sum() / bins)
        places = np.searchsorted(np.cumsum(counts), np.linspace(0, counts.sum(), bins + 1))
        knots = distinct[np.unique(np.minimum(places, len(distinct) - 1))]
    return [float(knot) for knot in knots]


def featurize(schema: Schema, lexicon: Lexicon, examples: Sequence[Example]) -> dict[str, NDArray[Any]]:
    """All that the model reads but the tokens. A choice that the schema lacks is left out."""
    numbers = np.array([e.numbers for e in examples], np.float64).reshape(len(examples), len(schema.numeric))
    for column, knots in enumerate(schema.knots):
        gaps = np.isnan(numbers[:, column])
        numbers[:, column] = np.where(
            gaps, np.nan, np.interp(numbers[:, column], knots, np.arange(len(knots)))
        )
    categories = np.zeros((len(examples), len(schema.categorical)), np.int64)
    first = 0
    for column, values in enumerate(schema.categories):
        places = {value: first + 1 + place for place, value in enumerate(values)}
        categories[:, column] = [places.get(example.categories[column], first) for example in examples]
        first += 1 + len(values)
    choice = {name: place for place, name in enumerate(schema.choices)}
    terms = [lexicon.weigh(example.text) for example in examples]
    offered = ([choice[name] for name in example.offered or () if name in choice] for example in examples)
    return {
        "numbers": numbers.astype(np.float32),  # [row, column]: a place among the knots, or NaN
        "categories": categories,
        "labels": np.array([choice.get(example.label or "", -1) for example in examples], np.int64),
        **Ragged.of(offered, np.int32).as_arrays("offered"),
        **Ragged.of((places for places, _ in terms), np.int32).as_arrays("terms"),
        **Ragged.of((weights for _, weights in terms), np.float32).as_arrays("term_weights"),
    }


@dataclass(frozen=True)
class Batch:
    tokens: Tokens | None
    vectors: Tensor | None
    """In place of the tokens, where a frozen encoder has read the texts already."""
    numbers: Tensor
    categories: Tensor
    terms: Tensor
    term_weights: Tensor
    term_starts: Tensor
    offered: Tensor
    """[row, choice]."""
    labels: Tensor


@dataclass(frozen=True)
class Row:
    """One row of a `Rows`, which stays in its arrays until it is collated."""

    source: "Rows"
    index: int

    def length(self) -> int:
        return 1 if self.source.tokens is None else len(self.source.tokens[self.index])


@dataclass(frozen=True)
class Rows:
    arrays: Arrays
    choices: int
    fingerprint: str = ""
    tokens: Ragged | None = None
    vectors: NDArray[np.float32] | None = None
    vector_rows: NDArray[np.int64] | None = None
    """Each row's place in `vectors`, if rows share them."""

    def __len__(self) -> int:
        return len(self.arrays["labels"])

    def __getitem__(self, index: int) -> Row:
        return Row(self, index)

    def batch(self, indices: Sequence[int]) -> Batch:
        rows, arrays = np.asarray(indices), self.arrays
        terms, weights = (Ragged.named(arrays, name).take(rows) for name in ("terms", "term_weights"))
        offers = Ragged.named(arrays, "offered")
        offered = np.ones((len(rows), self.choices), bool)
        for place in np.flatnonzero(offers.starts[rows + 1] > offers.starts[rows]):
            offered[place] = np.isin(np.arange(self.choices), offers[rows[place]])
        owners = rows if self.vector_rows is None else self.vector_rows[rows]
        return Batch(
            tokens=None if self.tokens is None else Tokens.of([self.tokens[row] for row in rows]),
            vectors=None if self.vectors is None else torch.from_numpy(self.vectors[owners]),
            numbers=torch.from_numpy(arrays["numbers"][rows]),
            categories=torch.from_numpy(arrays["categories"][rows]),
            terms=torch.from_numpy(terms.values).long(),
            term_weights=torch.from_numpy(weights.values),
            term_starts=torch.from_numpy(terms.starts[:-1]),
            offered=torch.from_numpy(offered),
            labels=torch.from_numpy(arrays["labels"][rows]),
        )


def collate(rows: list[Row]) -> Batch:
    return rows[0].source.batch([row.index for row in rows])
