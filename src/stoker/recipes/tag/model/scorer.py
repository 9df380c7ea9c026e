"""Fitting the second stage. It learns on validation, as the encoder is too sure of its training texts."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import optimize, special

from stoker.recipes.tag.data.documents import Document
from stoker.recipes.tag.data.portable.cutting import overlapping
from stoker.recipes.tag.data.portable.decoding import Floats, decode, in_characters
from stoker.recipes.tag.data.portable.features import Phrases, Tagged, candidates, features, spelt
from stoker.recipes.tag.data.portable.scoring import Scorer, apart, find
from stoker.recipes.tag.data.portable.units import Ints, pairs
from stoker.recipes.tag.data.windows import Encoded

_FOLDS = 5
_PULL_TO_ENCODER = 2.0
_LONGEST_PHRASE = 32
_MOST_WORDS = 5_000_000
# A model that only calibrates has to be right about the spans of any threshold.
_DECODED_AT = (0.1, 0.3, 0.5, 0.8)


def _words_by_text(data: Encoded) -> Iterator[slice]:
    edges = np.append(np.searchsorted(data.words[:, 0], data.starts), len(data.words))
    return itertools.starmap(slice, itertools.pairwise(edges.tolist()))


def tagged_texts(
    documents: Iterable[Document], texts: Iterable[str], data: Encoded, log_probs: Floats, hide_links: bool
) -> Iterator[Tagged]:
    """With `hide_links`, as if the texts had none yet."""
    for document, text, start, own in zip(documents, texts, data.starts, _words_by_text(data), strict=True):
        code = document.page.code if document.page else ()
        links = [] if hide_links else [span[:2] for span in document.spans]
        yield Tagged(text, data.words[own] - start, data.firsts[own], log_probs[own], code, links)


def find_all(
    texts: Iterable[Tagged], data: Encoded, scorer: Scorer | None, threshold: float
) -> tuple[Ints, Any]:
    """The spans of all texts, in the offsets of `data`, and their scores."""
    spans, scores = zip(*(find(tagged, scorer, threshold) for tagged in texts), strict=True)
    return in_characters(_joined(spans, data), data.words), np.concatenate(scores)


def _joined(spans: Sequence[Ints], data: Encoded) -> Ints:
    shifts = ([own.start, own.start, 0] for own in _words_by_text(data))
    return np.concatenate([own + shift for own, shift in zip(spans, shifts, strict=True)])


def are_right(found: Ints, data: Encoded) -> Any:
    return (np.append(data.spans, [[-1, -1, -1]], axis=0)[overlapping(found, data.spans)] == found).all(
        axis=1
    )


def count_phrases(texts: Iterable[str], data: Encoded) -> Phrases:
    """For each phrase that was a span, in how many texts it was one, and how many have it at all."""
    linked, read = Counter[str](), []
    for text, start, own in zip(texts, data.starts, _words_by_text(data), strict=True):
        if own.start > _MOST_WORDS:
            break
        words, tags = spelt(text, data.words[own] - start), data.tags[own]
        firsts, stops = (
            np.flatnonzero(tags % 2 == 1),
            np.flatnonzero(np.append((tags == 0) | (tags % 2 == 1), True)),
        )
        spans = zip(firsts, stops[np.searchsorted(stops, firsts, "right")], strict=True)
        linked.update(
            {" ".join(words[first:after]) for first, after in spans if after - first <= _LONGEST_PHRASE}
        )
        read.append((words, data.firsts[own]))
    known = Phrases(dict.fromkeys(linked, (0, 0)))
    seen = Counter(phrase for own in read for phrase in {phrase for *_, phrase in known.matches(*own)})
    return Phrases({phrase: (linked[phrase], seen[phrase]) for phrase in sorted(linked)})


@dataclass(frozen=True)
class Examples:
    """Spans of the validation texts, with their features."""

    spans: Ints
    columns: Mapping[str, Any]
    data: Encoded

    @classmethod
    def of(cls, texts: Iterable[Tagged], data: Encoded, phrases: Phrases | None) -> "Examples":
        spans, columns = [], []
        for tagged in texts:
            if phrases is None:
                decoded = [decode(tagged.log_probs, tagged.firsts, threshold) for threshold in _DECODED_AT]
                spans.append(pairs(np.unique(np.concatenate(decoded), axis=0), 3))
            else:
                spans.append(candidates(tagged, phrases))
            columns.append(features(tagged, spans[-1], phrases))
        joined = {name: np.concatenate([own[name] for own in columns]) for name in columns[0]}
        return cls(_joined(spans, data), joined, data)

    def fit(self, rows: Any = slice(None)) -> dict[str, float]:
        """With few spans, the weights stay near those that give the encoder's own probability."""
        table = np.stack([*self.columns.values()], axis=1)[rows]
        right = are_right(in_characters(self.spans, self.data.words), self.data)[rows]
        start = np.array([name == "chain" for name in self.columns], float)

        def loss(weights: Any) -> tuple[float, Any]:
            logits, moved = table @ weights, weights - start
            total = np.logaddexp(0, logits).sum() - logits[right].sum() + _PULL_TO_ENCODER * moved @ moved / 2
            return total, table.T @ (special.expit(logits) - right) + _PULL_TO_ENCODER * moved

        def curvature(weights: Any) -> Any:
            scores = special.expit(table @ weights)
            return table.T * (scores * (1 - scores)) @ table + _PULL_TO_ENCODER * np.eye(len(start))

        fitted = optimize.minimize(loss, start, jac=True, hess=curvature, method="trust-exact").x
        return dict(zip(self.columns, fitted.tolist(), strict=True))

    def cross_validated(self) -> Callable[[float], Ints]:
        """From a threshold to the spans. Each article is scored by weights that were fitted on the others."""
        found = in_characters(self.spans, self.data.words)
        articles = np.unique(self.data.articles, return_inverse=True)[1]
        folds, scores = (
            articles[np.searchsorted(self.data.starts, found[:, 0], "right") - 1] % _FOLDS,
            np.zeros(len(found)),
        )
        for rows in (folds == fold for fold in np.unique(folds)):
            scores[rows] = Scorer(self.fit(~rows), 0).scores(self.columns)[rows]
        return lambda threshold: found[apart(self.spans, scores, threshold)]
