"""Scores of predicted probabilities, and the verdict against a baseline."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]

ECE_BINS = 15
_Z_95 = 1.959963984540054


def softmax(logits: Floats) -> Floats:
    """Along the last axis. A logit of -inf, a choice not on offer, gets 0."""
    shifted: Floats = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return shifted / shifted.sum(axis=-1, keepdims=True)


def score(probabilities: Floats, labels: Ints) -> dict[str, float]:
    """Accuracy; NLL in nats; Brier summed over the choices; top-label ECE over equal-width bins."""
    of_label = probabilities[np.arange(len(labels)), labels]
    confidence, right = probabilities.max(axis=1), probabilities.argmax(axis=1) == labels
    # Bins are closed on the right, so that a confidence of exactly 1 falls in the last.
    bins = np.searchsorted(np.linspace(0, 1, ECE_BINS + 1)[1:-1], confidence)
    return {
        "accuracy": float(right.mean()),
        "nll": float(-np.log(np.maximum(of_label, np.finfo(float).eps)).mean()),
        "brier": float(((probabilities**2).sum(axis=1) - 2 * of_label + 1).mean()),
        "ece": float(np.abs(np.bincount(bins, confidence - right)).sum() / len(labels)),
    }


def accuracy_interval(right: NDArray[np.bool_]) -> list[float]:
    """Wilson's 95% interval."""
    rows, share = len(right), float(right.mean())
    centre = share + _Z_95**2 / (2 * rows)
    spread = _Z_95 * math.sqrt(share * (1 - share) / rows + (_Z_95 / (2 * rows)) ** 2)
    return [(centre + side * spread) / (1 + _Z_95**2 / rows) for side in (-1, 1)]


@dataclass(frozen=True)
class Comparison:
    """The model's accuracy less the baseline's, on the same rows."""

    difference: float
    interval: list[float]
    verdict: str


def compare(right: NDArray[np.bool_], baseline_right: NDArray[np.bool_], baseline: str) -> Comparison:
    """With the 95% interval of Agresti and Min (2005), which stays sound where few rows disagree."""
    rows = len(right) + 2
    wins, losses = (right & ~baseline_right).sum() + 0.5, (~right & baseline_right).sum() + 0.5
    spread = _Z_95 * math.sqrt(wins + losses - (wins - losses) ** 2 / rows) / rows
    low, high = float((wins - losses) / rows - spread), float((wins - losses) / rows + spread)
    difference = float(right.mean() - baseline_right.mean())
    relation = "beats" if low > 0 else "loses to" if high < 0 else "cannot be told apart from"
    verdict = (
        f"The model {relation} {baseline}: {100 * difference:+.1f} points of accuracy "
        f"(95% interval {100 * low:+.1f} to {100 * high:+.1f})."
    )
    return Comparison(difference, [low, high], verdict)
