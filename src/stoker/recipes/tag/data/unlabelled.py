"""Texts for a teacher to label, without whatever they repeat of the validation and test texts."""

import dataclasses
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from stoker.errors import InputError
from stoker.inputs.cache import key_of
from stoker.recipes.tag.data.documents import Document
from stoker.recipes.tag.data.portable.cutting import PARAGRAPH_BREAK
from stoker.recipes.tag.data.portable.units import normalize
from stoker.recipes.tag.data.reading import Reader

_RUN = 32
"""So many letters and digits in a row make a repeat."""
_HASH_BASE = np.uint64(0x9E3779B97F4A7C15)


class HeldOut:
    """Compares by runs of letters, as a dump of raw text may hold a text cut, joined or wrapped otherwise."""

    def __init__(self, documents: Iterable[Document]) -> None:
        hashes = [np.zeros(1, np.uint64)]
        for document in documents:
            text = _text_of(document)
            hashes += map(_hashes, [text, *text.splitlines()])
        self._hashes = np.unique(np.concatenate(hashes))

    def repeats(self, line: str) -> bool:
        hashes = _hashes(line)
        return bool((self._hashes.take(self._hashes.searchsorted(hashes), mode="clip") == hashes).any())


def _hashes(text: str) -> NDArray[np.uint64]:
    """Of each run, whatever the case, spaces and punctuation. A shorter text is one run, unless blank."""
    folded = normalize("NFKC", text).casefold()
    plain = "".join(filter(str.isalnum, folded)) or "".join(folded.split())
    if len(plain) < _RUN:
        return np.array([key_of(plain)] * bool(plain), np.uint64)
    codes = np.frombuffer(plain.encode("utf-32-le", "replace"), np.uint32).astype(np.uint64)
    return np.convolve(codes, _HASH_BASE ** np.arange(_RUN, dtype=np.uint64), "valid")


def _text_of(document: Document) -> str:
    if document.ids is not None:
        raise InputError(
            f"{document.place}: a row of token ids cannot be compared with other texts, so --unlabelled "
            "might repeat a validation or test text. Give texts, or leave out --unlabelled."
        )
    return document.text


def read_unlabelled(reader: Reader, path: Path, held_out: HeldOut) -> Iterator[Document]:
    """Links that are there count for nothing. A text file without blank lines has a text on each line."""
    for document, _ in reader.read(path):
        text = _text_of(document)
        lines = text.splitlines(keepends=True)
        kept = [line for line in lines if not held_out.repeats(line)]
        left_out = len(lines) - len(kept)
        reader.oddities["lines or paragraphs repeat validation or test text, and were left out"] += left_out
        is_list = (
            document.row is None and not document.is_article and not PARAGRAPH_BREAK.search(text.strip())
        )
        if not left_out and not is_list:
            yield from [dataclasses.replace(document, spans=[], page=None)] * bool(text.strip())
            continue
        for own in filter(None, map(str.strip, kept if is_list else ["".join(kept)])):
            yield Document(document.id, document.place, own, [], is_article=document.is_article)
