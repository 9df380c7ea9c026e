"""Scores of predicted probabilities, and the verdict against a baseline."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.kit.bootstrap import bootstrap
from stoker.kit.summary import Interval, Verdict

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Bools = NDArray[np.bool_]

ECE_BINS = 15
_Z_95 = 1.959963984540054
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
        """The soft labels. Where any acceptable answer will do, the model's probabilities among those."""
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


def _ece(confidence: Floats, observed: Floats) -> float:
    # Bins are closed on the right, so that a confidence of exactly 1 falls in the last.
    bins = np.searchsorted(np.linspace(0, 1, ECE_BINS + 1)[1:-1], confidence)
    return float(np.abs(np.bincount(bins, confidence - observed)).sum() / len(confidence))


def binary_log_losses(probabilities: Floats, targets: Floats) -> Floats:
    p = probabilities.clip(_TINY, 1 - _TINY)
    return -(targets * np.log(p) + (1 - targets) * np.log1p(-p))


def score_several(probabilities: Floats, picked: Bools, offered: Bools, answers: Answers) -> dict[str, float]:
    """Accuracy is that of whole sets. NLL, Brier and ECE are over all offered choices of all rows."""
    true, p, targets = answers.soft_labels >= 0.5, probabilities[offered], answers.soft_labels[offered]
    return {
        **score_sets(picked, true),
        "nll": float(binary_log_losses(p, targets).mean()),
        "brier": float(((p - targets) ** 2).mean()),
        "ece": _ece(p, targets),
    }


def score_sets(picked: Bools, true: Bools) -> dict[str, float]:
    return {
        "macro_f1": _macro_f1((picked & true).sum(axis=0), picked.sum(axis=0) + true.sum(axis=0)),
        "micro_f1": float(2 * (picked & true).sum() / max(1, picked.sum() + true.sum())),
        "accuracy": float((picked == true).all(axis=1).mean()),
    }


def _macro_f1(true_positives: Ints, picked_plus_true: Ints) -> float:
    """From each choice's counts. A choice that is neither true nor picked anywhere does not count."""
    f1 = 2 * true_positives / np.maximum(picked_plus_true, 1)
    return float(f1.sum() / max(np.count_nonzero(picked_plus_true), 1))


def copies_per_row(records: Ints) -> float:
    """Kish's design effect: the rows that count as one independent row, as equal keys are copies."""
    return float((np.unique(records, return_counts=True)[1] ** 2).sum() / len(records))


def accuracy_interval(right: Bools, copies: float = 1) -> Interval:
    """Wilson's 95% interval. `copies` is that of `copies_per_row`, here and below."""
    rows, accuracy = len(right) / copies, float(right.mean())
    centre = accuracy + _Z_95**2 / (2 * rows)
    spread = _Z_95 * math.sqrt(accuracy * (1 - accuracy) / rows + (_Z_95 / (2 * rows)) ** 2)
    return (centre - spread) / (1 + _Z_95**2 / rows), (centre + spread) / (1 + _Z_95**2 / rows)


def compare(right: Bools, baseline_right: Bools, baseline: str, copies: float = 1) -> Verdict:
    """With the 95% interval of Agresti and Min (2005), which stays valid where few rows disagree."""
    rows = len(right) / copies + 2
    wins, losses = (won.sum() / copies + 0.5 for won in (right & ~baseline_right, ~right & baseline_right))
    centre, spread = (
        (wins - losses) / rows,
        _Z_95 * math.sqrt(wins + losses - (wins - losses) ** 2 / rows) / rows,
    )
    gain = right.mean() - baseline_right.mean()
    return Verdict.of_gain(gain, (centre - spread, centre + spread), baseline, "points of accuracy", 100)


def compare_losses(losses: Floats, baseline_losses: Floats, baseline: str, copies: float = 1) -> Verdict:
    gains = baseline_losses - losses
    spread = (
        _Z_95 * gains.std(ddof=1) / math.sqrt(len(gains) / copies) if len(gains) > 1 else abs(gains[0]) + 1
    )
    return Verdict.of_gain(
        gains.mean(), (gains.mean() - spread, gains.mean() + spread), baseline, "nats a row"
    )


def compare_sets(
    picked: Bools, baseline_picked: Bools, true: Bools, baseline: str, copies: float = 1
) -> Verdict:
    """In macro F1, by a paired bootstrap of the rows."""
    from scipy.sparse import csr_array

    # Sparse, as a row has few of the choices, and every resample sums all its rows.
    counts = [
        (csr_array(own & true, dtype=int), csr_array(own, dtype=int) + csr_array(true, dtype=int))
        for own in (picked, baseline_picked)
    ]

    def gain(rows: Ints) -> float:
        draws = np.bincount(rows, minlength=len(true))
        ours, theirs = (_macro_f1(draws @ hits, draws @ totals) for hits, totals in counts)
        return ours - theirs

    [interval] = bootstrap(lambda rows: [gain(rows)], len(true), copies)
    return Verdict.of_gain(gain(np.arange(len(true))), interval, baseline, "macro F1")
