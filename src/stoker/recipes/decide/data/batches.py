"""A task's dataset over its cached arrays, and how rows are collated into batches."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stoker.inputs.cache import Arrays, Ragged
from stoker.nn.packing import Tokens
from stoker.recipes.decide.data.schema import Schema
from stoker.recipes.decide.evaluation.metrics import Answers, Bools, Ints

_MOST_ROWS_A_TEXT = 256


@dataclass(frozen=True)
class Batch:
    """A column indexes a row's logits: the task's choices, "none of these", then the row's new choices."""

    tokens: Tokens | None
    vectors: Tensor | None
    """Text embeddings, instead of the tokens, if a frozen encoder has computed them already."""
    slots: Tensor
    """[row, 1 + new choices]: indices into those texts, of the row's own and of its new choices."""
    numbers: Tensor
    categories: Tensor
    grids: Tensor
    states: tuple[str, ...]
    questions: Tensor
    terms: Tensor
    term_weights: Tensor
    term_starts: Tensor
    offered: Tensor
    """[row, column], as are the next two."""
    soft_labels: Tensor
    acceptable: Tensor
    any_of: Tensor


@dataclass(frozen=True)
class Row:
    """One row of a `Rows`, which stays in its arrays until it is collated."""

    source: "Rows"
    index: int
    others: Sequence[int] = ()
    """Further rows with the same text, which go into the same batch."""

    def length(self) -> int:
        tokens, starts = self.source.tokens, self.source.arrays["texts_starts"]
        assert tokens is not None
        return int(tokens.starts[starts[self.index + 1]] - tokens.starts[starts[self.index]])


@dataclass(frozen=True)
class Rows:
    arrays: Arrays
    schema: Schema
    fingerprint: str = ""
    tokens: Ragged | None = None
    """The token ids of each text."""
    vectors: NDArray[np.float32] | None = None
    vector_rows: Ints | None = None
    """Each text's index in `vectors`, or else in `tokens`. Equal texts have the same one."""

    def __len__(self) -> int:
        return len(self.arrays["any_of"])

    def __getitem__(self, index: int) -> Row:
        return Row(self, index)

    def dataset(self) -> "Rows | ByText":
        return ByText.of(self) if self.schema.asks_apart else self

    def place(self, index: int) -> str:
        return Ragged.named(self.arrays, "places").text(index)

    @functools.cached_property
    def most_new_choices(self) -> int:
        return int(np.diff(self.arrays["texts_starts"]).max()) - 1

    def _dense(self, rows: Ints, name: str, values: Any = True) -> NDArray[Any]:
        """Densify the ragged array `name` to [row, column], with `values` at the indices that it lists."""
        indices = Ragged.named(self.arrays, name).take(rows)
        width = len(self.schema.label_ids) + self.most_new_choices
        dense = np.zeros((len(rows), width), np.asarray(values).dtype)
        dense[np.repeat(np.arange(len(rows)), np.diff(indices.starts)), indices.values] = values
        return dense

    def offered(self, rows: Ints) -> Bools:
        offered, schema = self._dense(rows, "offered"), self.schema
        offered[~offered.any(axis=1), : len(schema.choices)] = True
        offered[:, len(schema.choices) : len(schema.label_ids)] = True
        return offered

    def answers(self, rows: Ints) -> Answers:
        soft_labels = self._dense(rows, "answers", Ragged.named(self.arrays, "shares").take(rows).values)
        likeliest = (soft_labels > 0) & (soft_labels == soft_labels.max(axis=1, keepdims=True))
        acceptable = self._dense(rows, "acceptable") | likeliest
        return Answers(soft_labels.astype(np.float64), acceptable, self.arrays["any_of"][rows])

    def positives(self) -> tuple[Ints, Ints, NDArray[np.float32]]:
        """Each time that one of the outputs is a row's answer: the row, the output, and its share."""
        arrays, rows = self.arrays, np.repeat(np.arange(len(self)), np.diff(self.arrays["answers_starts"]))
        if not self.schema.asks_apart:
            return rows, arrays["answers"], arrays["shares"]
        yes = (arrays["answers"] == self.schema.label_ids["yes"]) & (arrays["shares"] > 0)
        return rows[yes], arrays["questions"][rows[yes]], arrays["shares"][yes]

    def examples_of_each(self, most: int) -> list[Ints]:
        """Some rows of each output: the largest soft labels first, and at random among equals."""
        rows, outputs, shares = self.positives()
        order = np.random.default_rng(0).permutation(len(rows))
        order = order[np.lexsort((-shares[order], outputs[order]))]
        starts = np.searchsorted(outputs[order], np.arange(len(self.schema.outputs) + 1))
        return [rows[order[start:end][:most]] for start, end in itertools.pairwise(starts)]

    def batch(self, indices: Sequence[int]) -> Batch:
        rows, arrays = np.asarray(indices), self.arrays
        terms, weights = (Ragged.named(arrays, name).take(rows) for name in ("terms", "term_weights"))
        starts, answers = arrays["texts_starts"], self.answers(rows)
        texts = np.minimum(
            starts[rows, None] + np.arange(1 + self.most_new_choices), starts[rows + 1, None] - 1
        )
        read, slots = np.unique(
            texts if self.vector_rows is None else self.vector_rows[texts], return_inverse=True
        )
        return Batch(
            tokens=None if self.tokens is None else Tokens.of([self.tokens[text] for text in read]),
            vectors=None if self.vectors is None else torch.from_numpy(self.vectors[read]),
            slots=torch.from_numpy(slots.reshape(texts.shape)),
            numbers=torch.from_numpy(arrays["numbers"][rows]),
            categories=torch.from_numpy(arrays["categories"][rows]),
            grids=torch.from_numpy(arrays["grids"][rows]),
            states=tuple(map(Ragged.named(arrays, "states").text, rows)) if self.schema.state else (),
            questions=torch.from_numpy(arrays["questions"][rows]),
            terms=torch.from_numpy(terms.values).long(),
            term_weights=torch.from_numpy(weights.values),
            term_starts=torch.from_numpy(terms.starts[:-1]),
            offered=torch.from_numpy(self.offered(rows)),
            soft_labels=torch.from_numpy(answers.soft_labels).float(),
            acceptable=torch.from_numpy(answers.acceptable),
            any_of=torch.from_numpy(answers.any_of),
        )


@dataclass(frozen=True)
class ByText:
    """Rows that are drawn a text at a time, so that a step encodes it once for all its questions."""

    rows: Rows
    groups: Ragged
    fingerprint: str

    @classmethod
    def of(cls, rows: Rows) -> "ByText":
        order = np.argsort(keys := rows.arrays["texts"], kind="stable")
        ranks = np.arange(len(order)) - np.searchsorted(keys[order], keys[order])  # among those of its text
        starts = np.append(np.flatnonzero(ranks % _MOST_ROWS_A_TEXT == 0), len(order))
        return cls(rows, Ragged(order, starts), rows.fingerprint)

    def __len__(self) -> int:
        return len(self.groups)

    def __getitem__(self, index: int) -> Row:
        first, *others = self.groups[index].tolist()
        return Row(self.rows, first, others)

    def place(self, index: int) -> str:
        return self.rows.place(self[index].index)


def as_array(tensor: Tensor) -> NDArray[Any]:
    """To NumPy, with floats as float64."""
    return (tensor.cpu().double() if tensor.is_floating_point() else tensor.cpu()).numpy()


def collate(rows: list[Row]) -> Batch:
    return rows[0].source.batch([index for row in rows for index in (row.index, *row.others)])
