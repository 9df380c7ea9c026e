"""Turning scores into probabilities that mean what they say, by fitting on validation rows."""

import math
from dataclasses import dataclass

import numpy as np

from stoker.recipes.decide.metrics import Floats, Ints, softmax


@dataclass(frozen=True)
class Calibration:
    temperature: float = 1.0
    lexical_share: float = 0.0
    """The n-gram model's part in the blend of scores."""

    def blend(self, scores: Floats, lexical: Floats | None) -> Floats:
        return scores if lexical is None else (1 - self.lexical_share) * scores + self.lexical_share * lexical


def fit_calibration(scores: Floats, lexical: Floats | None, labels: Ints) -> Calibration:
    """Minimise the NLL. `scores` is -inf where a choice is not on offer.

    A prior worth about one row keeps a small set without errors from driving the temperature to 0.
    """
    from scipy.optimize import minimize

    offered, rows = ~np.isneginf(scores), np.arange(len(labels))
    base = np.where(offered, scores, 0.0)
    towards_lexical = np.zeros_like(base) if lexical is None else np.where(offered, lexical - base, 0.0)
    if not (np.isfinite(base).all() and np.isfinite(towards_lexical).all()):
        return Calibration()

    def objective(point: Floats) -> tuple[float, Floats]:
        log_temperature, share = point
        logits = (base + share * towards_lexical) * math.exp(-log_temperature)
        errors = softmax(np.where(offered, logits, -np.inf))
        nll = -np.log(np.maximum(errors[rows, labels], 1e-300)).sum()
        errors[rows, labels] -= 1
        gradient = [
            log_temperature - (errors * logits).sum(),
            4 * (share - 0.5) + (errors * towards_lexical).sum() * math.exp(-log_temperature),
        ]
        return (nll + log_temperature**2 / 2 + 2 * (share - 0.5) ** 2) / len(rows), np.array(gradient) / len(
            rows
        )

    found = minimize(
        objective, [0.0, 0.5], jac=True, bounds=[(-4, 6), (0, 1)], method="L-BFGS-B", tol=1e-10
    ).x
    return Calibration(math.exp(found[0]), 0.0 if lexical is None else float(found[1]))


def isotonic(val_probabilities: Floats, val_labels: Ints, probabilities: Floats) -> Floats:
    """One rising map from stated to observed probability, shared by all choices, then renormalised."""
    from sklearn.isotonic import IsotonicRegression

    happened = np.arange(val_probabilities.shape[1]) == val_labels[:, None]
    offered = val_probabilities > 0
    curve = IsotonicRegression(y_min=1e-6, y_max=1, out_of_bounds="clip")
    curve.fit(val_probabilities[offered], happened[offered])
    mapped: Floats = curve.predict(probabilities.ravel()).reshape(probabilities.shape) * (probabilities > 0)
    return mapped / mapped.sum(axis=1, keepdims=True)
