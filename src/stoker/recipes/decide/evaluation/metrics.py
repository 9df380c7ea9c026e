"""Scores of predicted probabilities, and the verdict against a baseline."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.kit.verdicts import relation

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Bools = NDArray[np.bool_]

ECE_BINS = 15
_Z_95 = 1.959963984540054
_RESAMPLES = 400
_TINY = np.finfo(float).eps


@dataclass(frozen=True)
class Answers:
    soft_labels: Floats
    """[row, column]. For a row with only acceptable answers, equal among those."""
    acceptable: Bools
    """The likeliest answers, and those that were listed as acceptable."""
    any_of: Bools
    """[row]: whether the row has only acceptable answers."""

    def take(self, rows: Any) -> "Answers":
        return Answers(self.soft_labels[rows], self.acceptable[rows], self.any_of[rows])

    def targets(self, probabilities: Floats) -> Floats:
        """The shares. Where any acceptable answer will do, the model's own among them."""
        if not self.any_of.any():
            return self.soft_labels
        own = np.maximum(probabilities, 1e-300) * self.acceptable
        return np.where(
            self.any_of[:, None], own / np.maximum(own.sum(axis=1, keepdims=True), 1e-300), self.soft_labels
        )

    def log_losses(self, probabilities: Floats) -> Floats:
        rows, columns = np.nonzero(self.soft_labels > 0)  # among thousands of choices, nearly all are 0
        terms = self.soft_labels[rows, columns] * np.log(np.maximum(probabilities[rows, columns], _TINY))
        losses, sets = -np.bincount(rows, terms, len(self.soft_labels)).astype(float), self.any_of
        losses[sets] = -np.log(np.maximum((probabilities[sets] * self.acceptable[sets]).sum(axis=1), _TINY))
        return losses

    def right(self, top: Ints) -> Bools:
        """Whether each row's choice is its answer, or has as many votes as any."""
        return self.soft_labels[np.arange(len(top)), top] == self.soft_labels.max(axis=1)

    def accepts(self, top: Ints) -> Bools:
        return self.acceptable[np.arange(len(top)), top]


def softmax(logits: Floats) -> Floats:
    """Along the last axis. A logit of -inf, a choice not on offer, gets 0."""
    shifted: Floats = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return shifted / shifted.sum(axis=-1, keepdims=True)


def score(probabilities: Floats, answers: Answers) -> dict[str, float]:
    """Accuracy; NLL in nats; Brier summed over the choices; top-label ECE over equal-width bins."""
    top, rows, targets = (
        probabilities.argmax(axis=1),
        np.arange(len(probabilities)),
        answers.targets(probabilities),
    )
    return {
        "accuracy": float(answers.right(top).mean()),
        "nll": float(answers.log_losses(probabilities).mean()),
        "brier": float(((probabilities - targets) ** 2).sum(axis=1).mean()),
        "ece": _ece(probabilities[rows, top], targets[rows, top]),
    }


def _ece(stated: Floats, observed: Floats) -> float:
    # Bins are closed on the right, so that a confidence of exactly 1 falls in the last.
    bins = np.searchsorted(np.linspace(0, 1, ECE_BINS + 1)[1:-1], stated)
    return float(np.abs(np.bincount(bins, stated - observed)).sum() / len(stated))


def binary_log_losses(probabilities: Floats, shares: Floats) -> Floats:
    p = probabilities.clip(_TINY, 1 - _TINY)
    return -(shares * np.log(p) + (1 - shares) * np.log1p(-p))


def score_several(probabilities: Floats, picked: Bools, offered: Bools, answers: Answers) -> dict[str, float]:
    """Accuracy is that of whole sets. NLL, Brier and ECE are over all pairs of a row and an offer."""
    true, p, shares = answers.soft_labels >= 0.5, probabilities[offered], answers.soft_labels[offered]
    return {
        **score_sets(picked, true),
        "nll": float(binary_log_losses(p, shares).mean()),
        "brier": float(((p - shares) ** 2).mean()),
        "ece": _ece(p, shares),
    }


def score_sets(picked: Bools, true: Bools) -> dict[str, float]:
    return {
        "macro_f1": float(macro_f1(np.ones((1, len(true))), picked, true)[0]),
        "micro_f1": float(2 * (picked & true).sum() / max(1, picked.sum() + true.sum())),
        "accuracy": float((picked == true).all(axis=1).mean()),
    }


def macro_f1(weights: Floats, picked: Bools, true: Bools) -> Floats:
    """For each weighting of the rows. A choice that is neither true nor picked anywhere does not count."""
    hits, both = weights @ (picked & true), weights @ (picked.astype(float) + true)
    return (2 * hits / np.maximum(both, 1)).sum(axis=1) / np.maximum((both > 0).sum(axis=1), 1)


def copies_a_row(records: Ints) -> float:
    """How many rows tell as much as one independent row, where those with one key are copies (Kish)."""
    return float((np.unique(records, return_counts=True)[1] ** 2).sum() / len(records))


def accuracy_interval(right: Bools, copies: float = 1) -> list[float]:
    """Wilson's 95% interval. `copies` is that of `copies_a_row`, as it is below."""
    rows, share = len(right) / copies, float(right.mean())
    centre = share + _Z_95**2 / (2 * rows)
    spread = _Z_95 * math.sqrt(share * (1 - share) / rows + (_Z_95 / (2 * rows)) ** 2)
    return [(centre + side * spread) / (1 + _Z_95**2 / rows) for side in (-1, 1)]


@dataclass(frozen=True)
class Comparison:
    """The model's gain over the baseline, on the same rows."""

    difference: float
    interval: list[float]
    verdict: str


def _comparison(gain: float, low: float, high: float, baseline: str, unit: str, scale: int = 1) -> Comparison:
    by, least, most = (f"{scale * value:+.{3 if scale == 1 else 1}f}" for value in (gain, low, high))
    word = relation(float(least), float(most))  # as rounded, so that a gain too small to show is none
    verdict = f"The model {word} {baseline}: {by} {unit} (95% interval {least} to {most})."
    return Comparison(float(gain), [float(low), float(high)], verdict)


def compare(right: Bools, baseline_right: Bools, baseline: str, copies: float = 1) -> Comparison:
    """With the 95% interval of Agresti and Min (2005), which stays sound where few rows disagree."""
    rows = len(right) / copies + 2
    wins, losses = (won.sum() / copies + 0.5 for won in (right & ~baseline_right, ~right & baseline_right))
    centre, spread = (
        (wins - losses) / rows,
        _Z_95 * math.sqrt(wins + losses - (wins - losses) ** 2 / rows) / rows,
    )
    gain = right.mean() - baseline_right.mean()
    return _comparison(gain, centre - spread, centre + spread, baseline, "points of accuracy", 100)


def compare_losses(losses: Floats, baseline_losses: Floats, baseline: str, copies: float = 1) -> Comparison:
    gains = baseline_losses - losses
    spread = (
        _Z_95 * gains.std(ddof=1) / math.sqrt(len(gains) / copies) if len(gains) > 1 else abs(gains[0]) + 1
    )
    return _comparison(gains.mean(), gains.mean() - spread, gains.mean() + spread, baseline, "nats a row")


def compare_sets(
    picked: Bools, baseline_picked: Bools, true: Bools, baseline: str, copies: float = 1
) -> Comparison:
    """By a paired Poisson bootstrap of the rows."""

    def gains(weights: Floats) -> Floats:
        return macro_f1(weights, picked, true) - macro_f1(weights, baseline_picked, true)

    chance = np.random.default_rng(0)
    resampled = [
        gains(chance.poisson(1 / copies, (20, len(true))).astype(float)) for _ in range(_RESAMPLES // 20)
    ]
    low, high = np.quantile(resampled, [0.025, 0.975])
    return _comparison(gains(np.ones((1, len(true))))[0], low, high, baseline, "macro F1")
