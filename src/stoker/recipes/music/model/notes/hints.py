"""What the prior is shown for one choice, besides its own state.

A small model takes long to learn to look things up by attention. So what matters is looked up for it, and
given as **inputs**, which are embedded, and as **pointers**: classes whose logits it may raise or lower.
**Counts** are pointers too, each with the strength of its logarithm.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stoker.recipes.music.data.song import Ints

NOWHERE = -1000
"""A pointer at no class, even if an offset is added."""


class Counts(NamedTuple):
    """A sparse [row, class]."""

    rows: Ints
    classes: Ints
    counts: Ints


@dataclass(frozen=True)
class Layout:
    """The sizes of a choice, which are the same for all its rows."""

    inputs: int
    classes: int
    pointers: tuple[int, ...]
    """How many each group has."""
    counts: int


@dataclass(frozen=True)
class Hints:
    inputs: Tensor
    """[row, input]: indices into one embedding table."""
    pointers: Tensor
    """[row, pointer]: a class; then no class; then the 12 pitch classes."""
    allowed: Tensor
    """[row, class]."""
    counted: Tensor
    """[3, entry]: its row, its class, and which of the counts it is of."""
    strengths: Tensor
    """[entry]."""
    layout: Layout

    @classmethod
    def of(
        cls,
        inputs: Sequence[tuple[NDArray[Any], int]],
        allowed: NDArray[np.bool_],
        pointers: Sequence[NDArray[Any]] = (),
        pitch_classes: Sequence[NDArray[Any]] = (),
        counts: Sequence[Counts] = (),
    ) -> "Hints":
        """An input has values, which are clipped, and their count. All arrays are [row] or [row, some]."""
        classes, columns, offset = allowed.shape[1], [], 0
        for values, count in (*inputs, *(_evidence(own, len(allowed)) for own in counts)):
            own = np.clip(_columns(values), 0, count - 1)
            columns.append(own + (offset + count * np.arange(own.shape[1])))
            offset += count * own.shape[1]
        groups = [np.where((own >= 0) & (own < classes), own, classes) for own in map(_columns, pointers)]
        groups += [
            np.where(own > NOWHERE // 2, own % 12 + 1, 0) + classes for own in map(_columns, pitch_classes)
        ]
        rows, counted, times = np.hstack([np.empty((3, 0), np.int64), *counts])
        kinds = np.arange(len(counts)).repeat([len(own.rows) for own in counts])
        return cls(
            torch.from_numpy(np.hstack(columns, dtype=np.int32)),
            torch.from_numpy(np.hstack([np.empty((len(allowed), 0), int), *groups], dtype=np.int16)),
            torch.from_numpy(allowed),
            torch.from_numpy(np.stack([rows, counted, kinds])),
            torch.from_numpy(np.log1p(times, dtype=np.float32)),
            Layout(offset, classes, tuple(group.shape[1] for group in groups), len(counts)),
        )

    @classmethod
    def joined(cls, parts: Sequence["Hints"]) -> "Hints":
        tensors = zip(*((own.inputs, own.pointers, own.allowed, own.strengths) for own in parts), strict=True)
        inputs, pointers, allowed, strengths = map(torch.cat, tensors)
        firsts = np.cumsum([0, *(len(own.inputs) for own in parts)]).tolist()
        counted = [
            own.counted + torch.tensor([[first], [0], [0]]) for own, first in zip(parts, firsts, strict=False)
        ]
        return cls(inputs, pointers, allowed, torch.cat(counted, dim=1), strengths, parts[0].layout)


def _evidence(own: Counts, rows: int) -> tuple[Ints, int]:
    """An input that says how far to trust the counts: of how many classes they are, and how large."""
    classes, total = (np.bincount(own.rows, weights, rows) for weights in (None, own.counts))
    return np.minimum(classes, 4) * 6 + np.minimum(np.log2(total + 1), 5).astype(np.int64), 30


def _columns(values: NDArray[Any]) -> Ints:
    return (values[:, None] if values.ndim == 1 else values).astype(np.int64, copy=False)


def only(where: NDArray[Any], classes: Any) -> Ints:
    return np.where(where, classes, NOWHERE)


def around(classes: Ints, below: int, above: int) -> Ints:
    """Pointers by which a choice is made relative to another, as a pitch is by an interval."""
    return classes[:, None] + np.arange(-below, above + 1)


def anything(rows: int, classes: int) -> NDArray[np.bool_]:
    return np.ones((rows, classes), bool)
