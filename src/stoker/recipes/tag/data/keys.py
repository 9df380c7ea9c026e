"""Hashes that identify texts, to keep duplicates of the training texts out of evaluation."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from stoker.inputs.cache import Arrays, Ragged, key_of
from stoker.kit.holdout import Keys, Mask
from stoker.kit.lineage import Generation, Lineage, Trained
from stoker.recipes.tag.data.documents import Document
from stoker.recipes.tag.data.portable.cutting import PARAGRAPH_BREAK
from stoker.recipes.tag.data.portable.units import normalize

# A paragraph that occurs in more texts than this is boilerplate, and no sign of a duplicate.
_MOST_DRAFTS = 5


def paragraphs_of(document: Document) -> dict[int, int]:
    """Each paragraph's length, by a hash that ignores case, spaces, normal form and spans."""
    parts = PARAGRAPH_BREAK.split(document.text) if document.ids is None else [str(document.ids)]
    plain = ("".join(normalize("NFKC", part).casefold().split()) for part in parts)
    return {key_of(part): len(part) for part in plain if part} or {key_of(""): 1}


@dataclass(frozen=True)
class TextKeys:
    """The hashes of a file's texts. A duplicate equals another text, or is mostly others' paragraphs."""

    articles: Keys
    """For each text, a hash of its whole article."""
    _texts: Keys
    _paragraphs: Keys
    _owners: NDArray[np.int64]
    """For each paragraph, the index of its text."""
    _lengths: NDArray[np.int32]

    @classmethod
    def of(cls, arrays: Arrays) -> "TextKeys":
        ragged = Ragged.named(arrays, "paragraphs")
        paragraphs, owners = ragged.values, np.repeat(np.arange(len(ragged)), np.diff(ragged.starts))
        groups = np.unique(arrays["articles"], return_inverse=True)[1]
        articles, texts = _keys_of_groups(groups[owners], paragraphs), _keys_of_groups(owners, paragraphs)
        is_first = np.isin(owners, np.unique(texts, return_index=True)[1])
        distinct, counts = np.unique(paragraphs[is_first], return_counts=True)
        kept = ~np.isin(paragraphs, distinct[counts > _MOST_DRAFTS])
        kept |= ~np.isin(owners, owners[kept])  # a text that has nothing else
        return cls(articles[groups], texts, paragraphs[kept], owners[kept], arrays["lengths"][kept])

    def generation(self, texts: Mask) -> Generation:
        return {kind: Trained(keys[texts[self._owners]]) for kind, keys in self._by_kind().items()}

    def trained_on(self, lineage: Lineage) -> Mask:
        return self._mostly(lineage.trained_on(self._by_kind()))

    def unseen(self, lineage: Lineage) -> Mask:
        return self._mostly(lineage.unseen(self._by_kind()))

    def repeating(self, other: "TextKeys", theirs: Mask, among: Mask) -> Mask:
        """Duplicates of `other`'s texts `theirs`, and the parts of any that `among` would add up to."""
        copies = self._copied_from(other, theirs)
        covered = theirs & other._copied_from(self, among & ~copies)
        holds_part = np.isin(self._paragraphs, other._paragraphs[covered[other._owners]])
        return copies | (np.bincount(self._owners, holds_part) > 0)

    def _copied_from(self, other: "TextKeys", theirs: Mask) -> Mask:
        kinds = {kind: own for kind, own in other.generation(theirs).items() if kind != "articles"}
        return self.trained_on(Lineage((kinds,)))

    def _by_kind(self) -> Mapping[str, Keys]:
        """Each has a key for every paragraph."""
        whole = {"articles": self.articles, "texts": self._texts}
        return {"paragraphs": self._paragraphs, **{kind: keys[self._owners] for kind, keys in whole.items()}}

    def _mostly(self, paragraphs: Mask) -> Mask:
        some, whole = (np.bincount(self._owners, n) for n in (self._lengths * paragraphs, self._lengths))
        return 2 * some > whole


def _keys_of_groups(groups: NDArray[np.int64], keys: Keys) -> Keys:
    """A group of one key has that key. Order and repeats do not count."""
    order = np.lexsort((keys, groups))
    is_first, is_new = (np.diff(values[order], prepend=-1) != 0 for values in (groups, keys))
    return np.bitwise_xor.reduceat(keys[order] * (is_first | is_new), np.flatnonzero(is_first))
