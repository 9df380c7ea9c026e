"""The second stage: a logistic regression that gives each span its probability of being exactly right."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from .decoding import decode
from .features import Phrases, Tagged, candidates, features
from .units import Ints

FILE = "scorer.json"


@dataclass(frozen=True)
class Scorer:
    weights: Mapping[str, float]
    threshold: float
    phrases: Phrases | None = None
    """Only a model of links has them. It chooses spans by their scores, and others by Viterbi decoding."""

    def save(self, folder: Path) -> None:
        stored = {**vars(self), "phrases": self.phrases and self.phrases.stored()}
        (folder / FILE).write_text(json.dumps(stored), encoding="utf-8")

    @classmethod
    def load(cls, folder: Path) -> "Scorer | None":
        """None for a model from before there were any."""
        if not (folder / FILE).exists():
            return None
        stored = json.loads((folder / FILE).read_text(encoding="utf-8"))
        phrases = None if stored["phrases"] is None else Phrases(**stored["phrases"])
        return cls(stored["weights"], stored["threshold"], phrases)

    def scores(self, columns: Mapping[str, Any]) -> Any:
        logits = sum(weight * columns[name] for name, weight in self.weights.items())
        return np.exp(-np.logaddexp(0, -logits))


def find(tagged: Tagged, scorer: Scorer | None, threshold: float) -> tuple[Ints, Any]:
    """[span, (first word, word after the last, label)] in order, and their scores."""
    if scorer is not None and scorer.phrases is not None:
        spans = candidates(tagged, scorer.phrases)
        scores = scorer.scores(features(tagged, spans, scorer.phrases))
        chosen = apart(spans, scores, threshold)
        return spans[chosen], scores[chosen]
    log_probs = tagged.log_probs.copy()
    for first, after in tagged.links.tolist():
        log_probs[first:after], log_probs[first:after, 0] = -np.inf, 0
    spans = decode(log_probs, tagged.firsts, threshold)
    if scorer is not None and len(spans):
        return spans, scorer.scores(features(tagged, spans, None))
    means = (
        np.exp(log_probs[first:after, 1 + 2 * n : 3 + 2 * n]).sum(axis=1).mean() for first, after, n in spans
    )
    return spans, np.fromiter(means, float).clip(max=1)


def apart(spans: Ints, scores: Any, threshold: float) -> Ints:
    """Those above the threshold that overlap no better one, by their numbers."""
    taken, chosen = np.zeros(spans[:, 1].max(initial=0), bool), []
    for number in np.argsort(-scores, kind="stable")[: (scores > threshold).sum()].tolist():
        if not (words := taken[spans[number, 0] : spans[number, 1]]).any():
            words[:] = True
            chosen.append(number)
    return np.array(sorted(chosen), np.int64)


def described(tagged: Tagged, spans: Ints, scores: Any, labels: Sequence[str]) -> list[dict[str, Any]]:
    """As `predict` gives them."""
    found = []
    for (first, after, label), score in zip(spans.tolist(), scores.tolist(), strict=True):
        start, end = int(tagged.words[first, 0]), int(tagged.words[after - 1, 1])
        found.append(
            {
                "start": start,
                "end": end,
                "label": labels[label],
                "score": score,
                "text": tagged.text[start:end],
            }
        )
    return found
