"""TF-IDF over word 1-2-grams and character 2-4-grams. A term is known by its hash.

An ONNX export holds a copy of this file, so it imports nothing of Stoker's.
"""

import functools
import itertools
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import xxhash
from numpy.typing import NDArray

_WORD = re.compile(r"\b\w\w+\b")
_MOST_COUNTED = 1_000_000
_PERSONAL = re.compile(r"(?<![\w.+-])[\w.+-]+@|\d{7,}")


def _key(term: str) -> int:
    """Stored models hold these, so it may never change."""
    return xxhash.xxh3_64_intdigest(term.encode(errors="replace")) >> 1


def term_keys(text: str) -> list[int]:
    """Even for word n-grams and odd for character n-grams, as each kind is normalised on its own."""
    lowered = text.lower()
    words = _WORD.findall(lowered)
    keys = [_key(gram) & ~1 for gram in (*words, *map(" ".join, itertools.pairwise(words)))]
    for word in lowered.split():
        keys += _character_keys(word[:100])
    return keys


def impersonal(text: str) -> str:
    """Remove the user names of e-mail addresses and phone-length numbers, to keep them out of the model."""
    return _PERSONAL.sub(" ", text)


@functools.lru_cache(maxsize=1 << 14)
def _character_keys(word: str) -> tuple[int, ...]:
    padded = f" {word} "
    return tuple(_key(padded[at : at + n]) | 1 for n in (2, 3, 4) for at in range(len(padded) - n + 1))


@dataclass(frozen=True)
class Lexicon:
    keys: NDArray[np.int64]
    """Sorted."""
    idf: NDArray[np.float32]

    @classmethod
    def fit(cls, texts: Iterable[str], most_terms: int) -> "Lexicon":
        """The most frequent terms that occur in two texts or more."""
        frequency: Counter[int] = Counter()
        count = 0
        for text in texts:
            count += 1
            frequency.update(set(term_keys(text)))
            if len(frequency) > _MOST_COUNTED:
                frequency = Counter(dict(frequency.most_common(_MOST_COUNTED // 4)))
        ranked = sorted((-seen, key) for key, seen in frequency.items() if seen >= 2)
        keys = sorted(key for _, key in ranked[:most_terms])
        idf = np.log((1 + count) / (1 + np.array([frequency[key] for key in keys]))) + 1
        return cls(np.array(keys, np.int64), idf.astype(np.float32))

    def weigh(self, text: str) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
        """The vocabulary indices of the text's terms, and their TF-IDF weights."""
        keys, counts = np.unique(
            np.array(term_keys(text) if len(self.keys) else [], np.int64), return_counts=True
        )
        indices = np.minimum(np.searchsorted(self.keys, keys), len(self.keys) - 1)
        known = self.keys[indices] == keys
        indices, kinds = indices[known], keys[known] & 1
        weights = (1 + np.log(counts[known])) * self.idf[indices]
        norms = np.sqrt(np.bincount(kinds, weights**2, minlength=2))
        return indices, (weights / norms[kinds]).astype(np.float32)
