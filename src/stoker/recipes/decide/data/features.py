"""Featurising examples into arrays. Training and prediction both use this code."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.inputs.cache import Ragged, key_of
from stoker.recipes.decide.data.columns.grids import fit_grid, grid_array
from stoker.recipes.decide.data.examples import question_key
from stoker.recipes.decide.data.lexicon import Lexicon
from stoker.recipes.decide.data.schema import Example, Schema
from stoker.recipes.decide.model.privacy import round_knots

_MOST_BINS = 128
_ROWS_A_BIN = 100
_MOST_CATEGORIES = 10_000

Features = dict[str, NDArray[Any]]


def fit_schema(
    schema: Schema, sample: Callable[[], Iterable[Example]], examples: Iterable[Example]
) -> Schema:
    """Add the training rows' statistics: quantile knots, category vocabularies, a grid's scale."""
    if schema.grid is not None:
        schema = dataclasses.replace(schema, grid=fit_grid(schema.grid, (e.grid for e in sample())))
    if not schema.has_record:
        return schema
    values = np.array([np.array(example.numbers, np.float64) for example in sample()])  # [row, column]
    columns = [column[~np.isnan(column)] for column in values.T]
    knots = [_knots(column) for column in columns]
    if schema.folds:  # a run of format 1 goes on with the quantiles themselves
        knots = list(map(round_knots, knots, columns))
    counts = [Counter[str]() for _ in schema.categorical]
    for example in examples if counts else ():
        for count, value in zip(counts, example.categories, strict=True):
            count[value] += 1
    # Values seen once map to the unknown index, which trains its embedding for unseen values.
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
        indices = np.searchsorted(np.cumsum(counts), np.linspace(0, counts.sum(), bins + 1))
        knots = distinct[np.unique(np.minimum(indices, len(distinct) - 1))]
    return [float(knot) for knot in knots]


def featurize(schema: Schema, lexicon: Lexicon, examples: Sequence[Example]) -> Features:
    """The model's inputs, other than tokens, and the labels."""
    weigh = functools.cache(lexicon.weigh)  # many questions may be about one text
    terms = [weigh(example.state_text(schema)) for example in examples]
    question_index = functools.cache(lambda question: schema.known_questions.index(question_key(question)))
    texts = ([key_of(text) for text in example.texts(schema)] for example in examples)
    return {
        **_records(schema, examples),
        "grids": grid_array(schema.grid, [example.grid for example in examples]),
        "questions": np.array([question_index(e.question) for e in examples], np.int64),
        **Ragged.of_texts(example.state for example in examples).as_arrays("states"),
        **Ragged.of(texts, np.int64).as_arrays("texts"),
        **Ragged.of((indices for indices, _ in terms), np.int32).as_arrays("terms"),
        **Ragged.of((weights for _, weights in terms), np.float32).as_arrays("term_weights"),
        **_choices(schema, examples),
    }


def _records(schema: Schema, examples: Sequence[Example]) -> Features:
    numbers = np.array([e.numbers for e in examples], np.float64).reshape(len(examples), len(schema.numeric))
    for column, knots in enumerate(schema.knots):
        gaps = np.isnan(numbers[:, column])
        numbers[:, column] = np.where(
            gaps, np.nan, np.interp(numbers[:, column], knots, np.arange(len(knots)))
        )
    categories = np.zeros((len(examples), len(schema.categorical)), np.int64)
    # A run of format 1 goes on with the rows as it began them. Its model looks for other spellings too.
    first, exact = 0, schema.roles is not None and not (schema.folds or schema.hashed)
    for column, values in enumerate(schema.categories):
        known = schema.known_categories[column]
        index = functools.cache(known.index if exact else known.category_index)
        categories[:, column] = [first + index(example.categories[column]) for example in examples]
        first += 1 + len(values)
    # A number becomes its fractional position among the knots, or NaN.
    return {"numbers": numbers.astype(np.float32), "categories": categories}


def _choices(schema: Schema, examples: Sequence[Example]) -> Features:
    """Choices and labels as logit indices. A row that offers nothing offers all the task's choices."""
    offered, answers, soft_labels, acceptable = [], [], [], []
    for example in examples:
        new = {name: index for index, name in enumerate(example.new_choices(schema), len(schema.label_ids))}
        index = (schema.label_ids | new if new else schema.label_ids).__getitem__
        spread = {name: 1 / len(example.acceptable or ()) for name in example.acceptable or ()}
        answer = spread if example.answer is None else example.answer
        offered.append(list(map(index, example.offered or ())))
        answers.append(list(map(index, answer)))
        soft_labels.append(list(answer.values()))
        acceptable.append(list(map(index, example.acceptable or ())))
    return {
        **Ragged.of(offered, np.int32).as_arrays("offered"),
        **Ragged.of(answers, np.int32).as_arrays("answers"),
        **Ragged.of(soft_labels, np.float32).as_arrays("shares"),
        **Ragged.of(acceptable, np.int32).as_arrays("acceptable"),
        "any_of": np.array([example.answer is None for example in examples], bool),
    }
