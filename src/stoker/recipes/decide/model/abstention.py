"""Selective prediction: the confidence threshold that meets an error rate, by an exact binomial bound."""

import functools
import math
from dataclasses import dataclass, field

import numpy as np

from stoker.recipes.decide.evaluation.metrics import Bools, Floats

RISK = 0.1
"""The chance, over the draw of the validation rows, that the error is higher than was asked."""
_MOST_KEPT = 20_000
_CANDIDATES = 100
_STARTS = 5


@dataclass(frozen=True)
class Evidence:
    """How the validation rows were answered, from the most confident down."""

    confidences: list[float] = field(default_factory=list)
    wrong: list[int] = field(default_factory=list)
    """The indices of the wrong answers."""

    @classmethod
    def of(cls, confidences: Floats, right: Bools) -> "Evidence":
        kept = np.random.default_rng(0).permutation(len(right))[:_MOST_KEPT]
        order = kept[np.argsort(-confidences[kept], kind="stable")]
        return cls(confidences[order].tolist(), np.flatnonzero(~right[order]).tolist())

    @functools.cached_property
    def _thresholds(self) -> dict[float, float]:
        return {}

    def threshold(self, max_error: float) -> float:
        """Answers with a higher confidence than this meet `max_error`. It is 1 if none can be shown to."""
        if max_error not in self._thresholds:
            self._thresholds[max_error] = _threshold(np.array(self.confidences), self.wrong, max_error)
        return self._thresholds[max_error]


def rows_needed(max_error: float, risk: float = RISK) -> int:
    """The fewest right answers that can show the error rate."""
    return math.ceil(math.log(risk) / math.log1p(-max_error))


def _threshold(confidences: Floats, wrong: list[int], max_error: float) -> float:
    """Binomial tests of ever more rows, by the fallback procedure of Wiens (2003).

    The risk is split among a few starting points, which the confidences choose and the answers do not.
    A test that passes hands its risk to the next, and one that fails loses it. So a stray error among the
    surest rows does not end the search, yet the chance that any test passes wrongly stays within the risk.
    """
    from scipy.stats import binom

    rows = len(confidences)
    if rows < rows_needed(max_error):
        return 1.0
    # A threshold cannot part rows of equal confidence.
    ends = np.flatnonzero(np.append(confidences[:-1] > confidences[1:], True)) + 1
    counts = np.unique(ends[np.searchsorted(ends, np.linspace(rows_needed(max_error), rows, _CANDIDATES))])
    # Start where the error count that the confidences predict would give the strongest evidence.
    expected = np.cumsum(1 - confidences)[counts - 1]
    best = int(np.argmax((max_error * counts - expected) / np.sqrt(counts)))
    # Also start at fixed fractions of the rows, as with soft labels confidence predicts errors poorly.
    points = np.array([rows / 4, rows / 2, *(counts[best] * np.array([0.6, 0.8, 1]))])
    enough = np.maximum(points, rows_needed(max_error, RISK / _STARTS))
    starts = np.minimum(np.searchsorted(counts, enough), len(counts) - 1)
    risks = np.bincount(starts, minlength=len(counts)) * RISK / _STARTS
    threshold, risk = 1.0, 0.0
    for count, own_risk, p_value in zip(
        counts, risks, binom.cdf(np.searchsorted(wrong, counts), counts, max_error), strict=True
    ):
        risk += own_risk
        if 0 < risk >= p_value:
            threshold = float(confidences[count]) if count < rows else 0.0
        else:
            risk = 0.0
    return threshold
