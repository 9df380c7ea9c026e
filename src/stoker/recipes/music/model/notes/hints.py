"""What the prior is shown for one choice, besides its own state.

A small model takes long to learn to look things up by attention. So what matters is looked up for it, and
given as **inputs**, which are embedded, and as **pointers**: classes whose logits it may raise or lower.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stoker.recipes.music.data.song import Ints

NOWHERE = -1000
"""A pointer at no class, even if an offset is added."""


@dataclass(frozen=True)
class Layout:
    """The sizes of a choice, which are the same for all its rows."""

    inputs: int
    classes: int
    pointers: tuple[int, ...]
    """How many each group has."""


@dataclass(frozen=True)
class Hints:
    inputs: Tensor
    """[row, input]: indices into one embedding table."""
    pointers: Tensor
    """[row, pointer]: a class; then no class; then the 12 pitch classes."""
    allowed: Tensor
    """[row, class]."""
    layout: Layout

    @classmethod
    def of(
        cls,
        inputs: Sequence[tuple[NDArray[Any], int]],
        allowed: NDArray[np.bool_],
        pointers: Sequence[NDArray[Any]] = (),
        pitch_classes: Sequence[NDArray[Any]] = (),
    ) -> "Hints":
        """An input has values, which are clipped, and their count. All arrays are [row] or [row, some]."""
        classes, columns, offset = allowed.shape[1], [], 0
        for values, count in inputs:
            own = np.clip(_columns(values), 0, count - 1)
            columns.append(own + (offset + count * np.arange(own.shape[1])))
            offset += count * own.shape[1]
        groups = [np.where((own >= 0) & (own < classes), own, classes) for own in map(_columns, pointers)]
        groups += [
            np.where(own > NOWHERE // 2, own % 12 + 1, 0) + classes for own in map(_columns, pitch_classes)
        ]
        return cls(
            torch.from_numpy(np.hstack(columns, dtype=np.int32)),
            torch.from_numpy(np.hstack([np.empty((len(allowed), 0), int), *groups], dtype=np.int16)),
            torch.from_numpy(allowed),
            Layout(offset, classes, tuple(group.shape[1] for group in groups)),
        )

    @classmethod
    def joined(cls, parts: Sequence["Hints"]) -> "Hints":
        tensors = zip(*((own.inputs, own.pointers, own.allowed) for own in parts), strict=True)
        inputs, pointers, allowed = map(torch.cat, tensors)
        return cls(inputs, pointers, allowed, parts[0].layout)


def _columns(values: NDArray[Any]) -> Ints:
    return (values[:, None] if values.ndim == 1 else values).astype(np.int64, copy=False)


def only(where: NDArray[Any], classes: Any) -> Ints:
    return np.where(where, classes, NOWHERE)


def around(classes: Ints, below: int, above: int) -> Ints:
    """Pointers by which a choice is made relative to another, as a pitch is by an interval."""
    return classes[:, None] + np.arange(-below, above + 1)


def anything(rows: int, classes: int) -> NDArray[np.bool_]:
    return np.ones((rows, classes), bool)
