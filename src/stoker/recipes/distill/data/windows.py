"""From texts of any length to windows of tokens."""

import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.inputs.chunks import in_chunks

Ids = NDArray[np.int32]

PASSAGE = re.compile(r"(?s).{1,10000}\Z|.{5000,9999}(?=\s)|.{10000}")


def passages(text: str) -> Iterator[str]:
    """The text; or if it is very long, its parts, cut between words where it has spaces."""
    return (found[0] for found in PASSAGE.finditer(text))


class Windower:
    def __init__(self, tokenizer: Any, max_tokens: int) -> None:
        """Turns off truncation and padding in `tokenizer` itself."""
        tokenizer.no_truncation()
        tokenizer.no_padding()
        self.tokenizer, self.max_tokens = tokenizer, max_tokens
        example = tokenizer.encode("a")
        own = [index for index, sequence in enumerate(example.sequence_ids) if sequence is not None]
        # The special tokens that frame every window.
        self.before: list[int] = example.ids[: own[0]] if own else example.ids[:1]
        self.after: list[int] = example.ids[own[-1] + 1 :] if own else example.ids[1:]
        self.room = max_tokens - len(self.before) - len(self.after)

    def ids(self, texts: Sequence[str]) -> list[list[int]]:
        """Without the special tokens."""
        return [found.ids for found in self.tokenizer.encode_batch_fast(texts, add_special_tokens=False)]

    def cut(self, ids: list[int]) -> list[Ids]:
        """Split `ids` into the fewest windows that fit, of near-equal lengths."""
        count = -(-len(ids) // self.room)
        return [self.framed(ids[len(ids) * n // count : len(ids) * (n + 1) // count]) for n in range(count)]

    def framed(self, ids: list[int]) -> Ids:
        return np.array([*self.before, *ids, *self.after], np.int32)

    def windows(self, texts: Sequence[str]) -> list[list[Ids]]:
        """Those of each text. A text without a token has one, of the special tokens alone."""
        parts = [list(passages(text)) for text in texts]
        chunks = in_chunks(itertools.chain.from_iterable(parts), characters=len)
        tokenized = (ids for chunk in chunks for ids in self.ids(chunk))
        cut = ([window for _ in own for window in self.cut(next(tokenized))] for own in parts)
        return [windows or [self.framed([] if self.room < self.max_tokens else [0])] for windows in cut]
