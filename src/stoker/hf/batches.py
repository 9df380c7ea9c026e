"""From rows, or from what the user's collator makes of them, to batches that know their padding.

This runs on the host and without the model, so it prepares for whichever model may come.
"""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from stoker.errors import InputError
from stoker.nn.chunked_loss import IGNORED

Row = Mapping[str, Any]
Collator = Callable[[list[Any]], Any]
TOKEN_COLUMNS = ("input_ids", "attention_mask", "token_type_ids")
TARGET_COLUMNS = ("labels", "decoder_input_ids", "decoder_attention_mask")
ANY_PADDING = -1
"""Stands for the model's padding id, which is not known here."""
_FOR_COLLATORS = (*TOKEN_COLUMNS, *TARGET_COLUMNS, "special_tokens_mask")


@dataclass(frozen=True)
class Text:
    """Rows of tokens, padded on the right and only to the longest."""

    columns: dict[str, Tensor]
    lengths: tuple[int, ...]
    shared: int
    """How many tokens all rows begin with, such as those of a system prompt."""
    labels: Tensor | None
    """Lined up with the tokens and ignored at padding, if their shape allows that each belongs to one."""


@dataclass(frozen=True)
class Batch:
    columns: dict[str, Any]
    """As collated. None stands for one that makes no tensor, which matters only if the model takes it."""
    text: Text | None
    label_spans: tuple[tuple[int, int, int], ...] | None
    """For labels that are sequences: where each row's first is, where they end, and how many there are."""


def length_of(row: Row) -> int:
    """Without padding. The choices of a multiple-choice row count together."""
    values = row.get("attention_mask", ids := row["input_ids"])
    parts = values if len(values) and np.ndim(values[0]) else [values]
    return sum(len(part) if values is ids else int(np.count_nonzero(part)) for part in parts)


class Collate:
    def __init__(self, collator: Collator | None) -> None:
        self._collator: Any = collator
        self._only_pads = type(collator).__module__.startswith("transformers.") and hasattr(
            collator, "tokenizer"
        )
        if self._only_pads:
            # Without a generator of its own, it draws masks from those that the engine seeds.
            self._collator = copy.copy(self._collator)
            vars(self._collator).update(seed=None, generator=None)

    def __call__(self, rows: list[Any]) -> Batch:
        columns = self._columns(rows)
        if not isinstance(columns, Mapping):
            raise InputError(f"collate gave a {type(columns).__name__}, and not a dict of the model's inputs")
        columns = _with_labels(columns)
        if columns.get("labels") is None:
            raise InputError(
                'There are no "labels" that make a tensor. Give each row numbers as "labels" or "label", or '
                "pass a collator that makes them, such as DataCollatorForLanguageModeling"
            )
        return Batch(columns, _text(columns), _label_spans(columns["labels"]))

    def _columns(self, rows: list[Any]) -> Any:
        if self._collator is not None and not (self._only_pads and "input_ids" in rows[0]):
            return self._collator(rows)
        rows = [_with_labels(row) for row in rows]
        if self._collator is None:
            if "input_ids" in rows[0] and "attention_mask" not in rows[0]:
                rows = [row | {"attention_mask": np.ones(np.shape(row["input_ids"]), int)} for row in rows]
            return {name: _joined(name, rows) for name in rows[0]}
        # Such a collator fails on the columns that HF Trainer would have removed.
        taken = _FOR_COLLATORS + ("offset_mapping",) * getattr(self._collator, "whole_word_mask", False)
        collated = self._collator([{name: row[name] for name in row if name in taken} for row in rows])
        side = self._collator.tokenizer.padding_side
        return {name: _joined(name, rows, side) for name in rows[0] if name not in taken} | dict(collated)


def _with_labels(columns: Row) -> dict[str, Any]:
    """`label` and `label_ids` stand for `labels`, as in HF Trainer."""
    named = [columns[name] for name in ("labels", "label", "label_ids") if name in columns]
    rest = {name: columns[name] for name in columns if name not in ("label", "label_ids")}
    return rest | {"labels": named[0]} if named else rest


def _joined(name: str, rows: Sequence[Row], side: str = "right") -> Tensor | None:
    """One column as a tensor. Sequences of tokens or labels are padded."""
    try:
        values = [_tensor(row[name]) for row in rows]
    except (TypeError, ValueError):
        return None
    if len({value.shape for value in values}) == 1:
        return torch.stack(values)
    if any(value.ndim == 0 or value.shape[1:] != values[0].shape[1:] for value in values):
        return None
    by_token = all(len(v) == len(row.get("input_ids", ())) for v, row in zip(values, rows, strict=True))
    if by_token or name in TARGET_COLUMNS:
        return pad_sequence(values, True, {"labels": IGNORED, "input_ids": ANY_PADDING}.get(name, 0), side)
    return None


def _tensor(value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return value
    tensor = torch.from_numpy(np.array(value))
    return tensor.float() if tensor.is_floating_point() and tensor.numel() else tensor.long()


def _are_sequences(values: Any) -> bool:
    return isinstance(values, Tensor) and values.ndim == 2 and not values.is_floating_point()


def _text(columns: Row) -> Text | None:
    """None unless each row is one unbroken run of tokens."""
    if not _are_sequences(ids := columns.get("input_ids")):
        return None
    assert isinstance(ids, Tensor)
    given = {"attention_mask": torch.ones_like(ids)} | {n: columns[n] for n in TOKEN_COLUMNS if n in columns}
    if any(getattr(values, "shape", None) != ids.shape for values in given.values()):
        return None
    real = given["attention_mask"] != 0
    lengths, starts = real.sum(dim=1), real.long().argmax(dim=1)
    order = torch.arange(int(lengths.max()))
    mask, index = order < lengths[:, None], (starts[:, None] + order) % ids.shape[1]
    if not lengths.all() or not torch.equal(real.gather(1, index), mask):
        return None
    labels = columns["labels"]
    by_token = _are_sequences(labels) and labels.shape == ids.shape
    moved = {name: values.gather(1, index) for name, values in given.items()}
    alike = torch.stack([values == values[:1] for values in moved.values()]).all(dim=(0, 1)) & mask.all(dim=0)
    return Text(
        moved,
        tuple(lengths.tolist()),
        int(alike.cumprod(dim=0).sum()),
        labels.gather(1, index).masked_fill(~mask, IGNORED) if by_token else None,
    )


def _label_spans(labels: Any) -> tuple[tuple[int, int, int], ...] | None:
    if not _are_sequences(labels):
        return None
    places = (np.flatnonzero(row != IGNORED) for row in labels.numpy())
    return tuple((int(own[0]), int(own[-1]) + 1, len(own)) if len(own) else (0, 0, 0) for own in places)
