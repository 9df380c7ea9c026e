"""Texts as rows of hashed term counts, and the TF-IDF likeness of such rows."""

import itertools
import zlib
from collections import Counter
from collections.abc import Iterable
from typing import Any
from urllib.parse import unquote

import numpy as np
import regex
from scipy import sparse

from stoker.inputs.cache import Ragged
from stoker.recipes.tag.data.portable.decoding import Floats
from stoker.recipes.tag.data.portable.units import UNSPACED, normalize

Matrix = Any
WIDTH = 1 << 18
_WORD = regex.compile(rf"(?V1)\d+(?:\.\d+)*|[{UNSPACED}]|[[\p{{L}}\p{{M}}]--[{UNSPACED}]]+")
_CONTEXT_CHARACTERS = 150
_TOPIC_WORDS = 300


def words_of(text: str) -> list[str]:
    return _WORD.findall(normalize("NFKC", text).casefold())


def spelling(text: str) -> list[str]:
    """Words, and runs of four letters, which also match other forms of a word and words run together."""
    letters = "".join(words := words_of(text))
    return [*words, *(f" {letters[at : at + 4]}" for at in range(len(letters) - 3))]


def address_text(address: str) -> str:
    return regex.sub(r"^\w+://(www\.)?|\.(html?|md)\b", " ", unquote(address))


def numbers(text: str) -> list[str]:
    return [word.removesuffix(".0") for word in words_of(text) if word[0].isdigit()]


def context(text: str, start: int, end: int) -> str:
    """A span with the text around it, within its paragraph."""
    before = text[max(0, start - _CONTEXT_CHARACTERS) : start].rpartition("\n\n")[2]
    return before + text[start:end] + text[end : end + _CONTEXT_CHARACTERS].partition("\n\n")[0]


def words_and_pairs(text: str) -> list[str]:
    return [*(words := words_of(text)), *map(" ".join, itertools.pairwise(words))]


def topic(title: str, text: str) -> list[str]:
    return [*words_of(title), *(word for word, _ in Counter(words_of(text)).most_common(_TOPIC_WORDS))]


def matrix_of(rows: Iterable[Iterable[str]]) -> Matrix:
    """[row, term]: 1 for each term that a row has. Stored models hold these, so the hash may never change."""
    hashed = (sorted({zlib.crc32(term.encode(errors="replace")) % WIDTH for term in row}) for row in rows)
    ragged = Ragged.of(hashed, np.int32)
    values = np.ones(len(ragged.values), np.float32)
    return sparse.csr_array((values, ragged.values, ragged.starts), (len(ragged), WIDTH))


class Likeness:
    """The cosine of queries with fixed rows. A term counts by how few of those have it."""

    def __init__(self, counts: Matrix) -> None:
        rows = np.bincount(counts.indices, minlength=WIDTH)
        self._rarities = np.log((counts.shape[0] + 2) / (rows + 1)).astype(np.float32)
        self._columns = self._unit(counts).T.tocsr()

    def __call__(self, queries: Matrix) -> Floats:
        """[query, row]"""
        return (self._unit(queries) @ self._columns).toarray()

    def _unit(self, counts: Matrix) -> Matrix:
        rows = counts.copy()
        rows.data = np.sqrt(rows.data) * self._rarities[rows.indices]
        rows.data /= np.repeat(np.sqrt(rows.power(2).sum(axis=1)), np.diff(rows.indptr))
        return rows
