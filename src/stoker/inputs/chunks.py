"""Rows a few at a time, so that memory stays bounded however many there are."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")
_MOST_CHARACTERS = 200_000  # a tokenizer takes a hundred times a text's size in memory


def in_chunks(
    items: Iterable[T], most: int = 2048, *, characters: Callable[[T], int] | None = None
) -> Iterator[list[T]]:
    """With a way to count an item's `characters`, long items make short chunks."""
    chunk, size = list[T](), 0
    for item in items:
        chunk.append(item)
        if len(chunk) == most or (characters and (size := size + characters(item)) >= _MOST_CHARACTERS):
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk
