"""A dictionary of the training spans, matched leftmost and longest on whole words."""

from collections import Counter, defaultdict
from collections.abc import Iterator

import numpy as np

from stoker.recipes.tag.data.portable.decoding import in_characters
from stoker.recipes.tag.data.portable.units import Ints
from stoker.recipes.tag.data.windows import Encoded

THRESHOLDS = (0.02, 0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.7)
MOST_WORDS = 2_000_000
_LONGEST_PHRASE = 32

Phrase = tuple[int, ...]


class Dictionary:
    def __init__(self, train: Encoded) -> None:
        keys, tags = train.keys[:MOST_WORDS].tolist(), train.tags[:MOST_WORDS]
        stops = np.append(np.flatnonzero((tags == 0) | (tags % 2 == 1)), len(tags))
        self._labels: dict[Phrase, Counter[int]] = defaultdict(Counter)
        for first in np.flatnonzero(tags % 2 == 1).tolist():
            after = stops[np.searchsorted(stops, first, side="right")]
            if after - first <= _LONGEST_PHRASE:
                self._labels[tuple(keys[first:after])][int(tags[first]) // 2] += 1
        self._prefixes = {phrase[:n] for phrase in self._labels for n in range(1, len(phrase) + 1)}
        self._seen = Counter(phrase for _, phrase in self._matches(train, MOST_WORDS))

    def _matches(self, data: Encoded, most: int | None = None) -> Iterator[tuple[int, Phrase]]:
        """Every occurrence of a known phrase, ordered by start and then by length."""
        keys, firsts = data.keys[:most].tolist(), data.firsts[:most].tolist()
        for first, key in enumerate(keys):
            phrase: Phrase = (key,)
            while phrase in self._prefixes:
                if phrase in self._labels:
                    yield first, phrase
                after = first + len(phrase)
                if after == len(keys) or firsts[after]:
                    break
                phrase += (keys[after],)

    def find(self, data: Encoded, threshold: float) -> Ints:
        """The phrases that were a span at least `threshold` of the times that they were seen."""
        longest = {
            first: phrase
            for first, phrase in self._matches(data)
            if self._labels[phrase].total() >= threshold * self._seen[phrase]
        }
        spans = [(0, 0, 0)]
        for first, phrase in longest.items():
            if first >= spans[-1][1]:
                spans.append((first, first + len(phrase), self._labels[phrase].most_common(1)[0][0]))
        return in_characters(np.array(spans)[1:], data.words)
