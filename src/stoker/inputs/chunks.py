"""Rows a few at a time, so that memory stays bounded however many there are."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")

# A tokenizer takes a hundred times a text's size in memory.
_MOST_CHARACTERS = 200_000


def in_chunks(
    items: Iterable[T], most: int = 2048, *, characters: Callable[[T], int] | None = None
) -> Iterator[list[T]]:
    """With a way to count an item's `characters`, long items make short chunks."""
    rest = iter(items)
    while True:
        chunk, size = [], 0
        for item in itertools.islice(rest, most):
            chunk.append(item)
            if characters and (size := size + characters(item)) >= _MOST_CHARACTERS:
                break
        if not chunk:
            return
        yield chunk
