"""Cutting a text into the encoder's windows, and finding each unit's token in them."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from .units import Ints

PARAGRAPH_BREAK = re.compile(r"\n[ \t\r]*\n")
_REACH = 8
HEADS = {"words": 1, "characters": 1 + 2 * _REACH}
"""Several characters may be one token, so each adds heads for its offset from the token's start and end."""


@dataclass(frozen=True)
class Cut:
    windows: list[Ints]
    """Token ids, with the encoder's special tokens."""
    positions: list[Ints]
    """For each window, the first token of each unit that it predicts. Exactly one window predicts a unit."""
    units: Ints
    """[unit, (start, end)], less those that have no token."""
    breaks: Ints
    """The units that begin a paragraph, other than the first."""
    tokens: Ints
    """[token, (start, end)], less those that are blank."""


class Cutter:
    def __init__(self, tokenizer: Any, max_tokens: int) -> None:
        self.tokenizer = type(tokenizer).from_str(tokenizer.to_str())
        self.tokenizer.no_truncation()
        self.tokenizer.no_padding()
        self.tokenizer.encode_special_tokens = True  # "[SEP]" in a user's text is text
        sample = self.tokenizer.encode("a")
        real = np.flatnonzero(np.array(sample.special_tokens_mask) == 0)
        self.before, self.after = sample.ids[: real[0]], sample.ids[real[-1] + 1 :]
        self._room = max_tokens - len(self.before) - len(self.after)

    def cut(self, text: str, ids: Ints, offsets: Ints, units: Ints) -> Cut:
        """`ids` and `offsets` are those of the text's tokens, without special ones."""
        # Offsets may overlap or take in a leading space, and a character may have no token at all.
        marked = np.flatnonzero([bool(text[begin:end].strip()) for begin, end in offsets.tolist()])
        reach = np.stack([offsets[marked, 0], np.maximum.accumulate(offsets[marked, 1])], axis=1)
        owners = overlapping(units, reach)
        units, owners = units[owners >= 0], marked[owners[owners >= 0]]

        breaks = np.unique(
            np.searchsorted(units[:, 0], [gap.end() for gap in PARAGRAPH_BREAK.finditer(text)])
        )
        breaks = breaks[(breaks > 0) & (breaks < len(units))]
        # Many tokenizers drop line breaks, so a separator marks each paragraph's end.
        lasts = units[breaks - 1] if self.after else units[:0]
        ends = np.unique(marked[np.searchsorted(reach[:, 0], lasts[:, 1]) - 1] + 1)
        ids = np.insert(ids, ends, self.after[-1:] or 0)
        owners = owners + np.searchsorted(ends, owners, "right")

        windows, positions = [], []
        for begin, end, own_begin, own_end in window_ranges(
            len(ids), ends + np.arange(len(ends)), self._room
        ):
            own = owners[np.searchsorted(owners, own_begin) : np.searchsorted(owners, own_end)]
            if len(own):
                windows.append(np.concatenate([self.before, ids[begin:end], self.after]).astype(np.int64))
                positions.append(own - begin + len(self.before))
        return Cut(windows, positions, units, breaks, offsets[marked])


def window_ranges(count: int, separators: Ints, room: int) -> Iterator[tuple[int, int, int, int]]:
    """Windows over `count` tokens: each one's range, and the range within it that it predicts.

    A window ends with a paragraph if one ends in its second half. Otherwise the next overlaps it by a
    quarter, so that every word has context on both sides.
    """
    begin = own_begin = 0
    while begin + room < count:
        end = begin + room
        last = int(np.searchsorted(separators, end, side="right")) - 1
        if last >= 0 and separators[last] >= begin + room // 2:
            end = int(separators[last])
            yield begin, end, own_begin, end
            begin = own_begin = end + 1
        else:
            yield begin, end, own_begin, end - room // 8
            begin, own_begin = end - room // 4, end - room // 8
    yield begin, count, own_begin, count


def heads_of(positions: Ints) -> Ints:
    """[character, 3]: the heads whose logits add up to a character's, from sorted token positions."""
    numbers = np.arange(len(positions))
    before = np.minimum(numbers - np.searchsorted(positions, positions), _REACH - 1)
    after = np.minimum(np.searchsorted(positions, positions, "right") - 1 - numbers, _REACH - 1)
    return np.stack([np.zeros_like(before), 1 + before, 1 + _REACH + after], axis=1)


def overlapping(ranges: Ints, spans: Ints) -> Ints:
    """For each range, the first of the sorted `spans` that it overlaps, or -1."""
    if not len(spans):
        return np.full(len(ranges), -1)
    after = np.minimum(np.searchsorted(spans[:, 1], ranges[:, 0], side="right"), len(spans) - 1)
    return np.where((spans[after, 0] < ranges[:, 1]) & (ranges[:, 0] < spans[after, 1]), after, -1)
