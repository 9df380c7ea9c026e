"""Calibration: a temperature, an n-gram blend and a bias, fitted on the validation rows' logits."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from stoker.recipes.decide.data.schema import Schema
from stoker.recipes.decide.evaluation.metrics import Answers, Bools, Floats, binary_log_losses, softmax

# This much of every row's probability is spread evenly, so that none is 0 or 1, even in float32.
FLOOR = 1e-6
_FOLDS = 4
_MOST_FITTED_LOGITS = 1_000_000
_LEAST_ERRORS = 3
_LEAST_NONE_ROWS = 10
_ROWS_TO_A_WITHHELD_ONE = 20


@dataclass(frozen=True)
class Logits:
    """Uncalibrated logits of some rows of one task, from the network and the n-gram model: [row, column]."""

    schema: Schema
    own: Floats
    lexical: Floats | None
    offered: Bools

    def take(self, rows: Any) -> "Logits":
        lexical = None if self.lexical is None else self.lexical[rows]
        return Logits(self.schema, self.own[rows], lexical, self.offered[rows])

    @property
    def multi_label(self) -> bool:
        return self.schema.kind == "several"

    @property
    def unseen(self) -> Bools:
        """[row]: whether it offers a choice that has no embedding from training."""
        return np.asarray(self.offered[:, len(self.schema.label_ids) :].any(axis=1))

    def softmax_mask(self) -> Bools:
        """The softmax's mask: the offers, and withheld choices whose probability goes to "none of these".

        A task that always chose among all its choices knows how likely the withheld ones are. That does not
        hold beside a new choice, which may be one of them in other words.
        """
        mask = self.offered.copy()
        if self.schema.none is not None and self.schema.closed:
            mask[~self.unseen, : len(self.schema.choices)] = True
        return mask

    def lexical_offsets(self, mask: Bools) -> Floats:
        """The n-gram model's logits less the network's. It only reranks the known choices."""
        offsets, known = np.zeros_like(self.own), slice(len(self.schema.label_ids))
        if self.lexical is not None:
            offsets[:, known] = (self.lexical - self.own)[:, known]
            if not self.multi_label and self.unseen.any():
                own, lexical = (np.where(mask, s, -1e30)[:, known] for s in (self.own, self.lexical))
                offset = np.logaddexp.reduce(own, axis=1) - np.logaddexp.reduce(lexical, axis=1)
                offsets[:, known] += offset[:, None]
        return offsets

    def shifted(self) -> Floats:
        """[column]: where a calibration's shift applies."""
        none = np.arange(self.own.shape[1]) == len(self.schema.choices)
        return (self.multi_label | (none & (self.schema.none is not None))).astype(float)


@dataclass(frozen=True)
class Calibration:
    temperature: float = 1.0
    lexical_share: float = 0.0
    """The n-gram model's weight in the blend of logits."""
    shift: float = 0.0
    """Added to the logit of "none of these", or to all logits of a question with several answers."""

    def probabilities(self, logits: Logits) -> Floats:
        from scipy.special import expit

        mask, offered = logits.softmax_mask(), logits.offered
        scaled = (logits.own + self.lexical_share * logits.lexical_offsets(mask)) / self.temperature
        scaled += self.shift * logits.shifted()
        if logits.multi_label:
            return offered * (FLOOR / 2 + (1 - FLOOR) * expit(scaled))
        p = softmax(np.where(mask, scaled, -np.inf))
        if logits.schema.none is not None:
            p[:, len(logits.schema.choices)] += (p * ~offered).sum(axis=1)
        return offered * (FLOOR / offered.sum(axis=1, keepdims=True) + (1 - FLOOR) * p)

    def log_loss(self, logits: Logits, answers: Answers) -> float:
        """The mean over the rows; for several answers, over the pairs of a row and a choice."""
        p = self.probabilities(logits)
        losses = (
            binary_log_losses(p, answers.soft_labels)[logits.offered]
            if logits.multi_label
            else answers.log_losses(p)
        )
        return float(losses.mean())


def _rows_to_fit(shape: tuple[int, ...]) -> slice:
    """Subsample the rows if there are thousands of choices: three parameters need few of them."""
    return slice(None, None, max(1, math.ceil(math.prod(shape) / _MOST_FITTED_LOGITS)))


def calibrate(logits: Logits, answers: Answers) -> Calibration:
    """As `fit_calibration`, but the temperature stays 1 unless it helps under cross-validation."""
    logits, answers = logits.take(some := _rows_to_fit(logits.own.shape)), answers.take(some)
    folds, gain = np.arange(len(logits.own)) % _FOLDS, 0.0
    for fold in range(_FOLDS if len(folds) >= 2 * _FOLDS else 0):
        held = folds == fold
        for tempered, sign in ((False, 1), (True, -1)):
            fitted = fit_calibration(logits.take(~held), answers.take(~held), tempered)
            gain += sign * fitted.log_loss(logits.take(held), answers.take(held))
    fitted = fit_calibration(logits, answers, tempered=gain > 0)
    if fitted.temperature < 1 and not logits.multi_label and (answers.soft_labels.max(axis=1) == 1).all():
        # Without errors, any sharpening looks like a gain, in every fold.
        wrong = ~answers.accepts(fitted.probabilities(logits).argmax(axis=1))
        return fitted if wrong.sum() >= _LEAST_ERRORS else fit_calibration(logits, answers, tempered=False)
    return fitted


def fit_calibration(logits: Logits, answers: Answers, tempered: bool = True) -> Calibration:
    """Minimise the NLL. A prior worth about one row keeps a small, error-free set from overconfidence."""
    from scipy.optimize import minimize
    from scipy.special import expit

    logits, answers = logits.take(some := _rows_to_fit(logits.own.shape)), answers.take(some)
    rows, mask, answers = _with_none_rows(logits, answers)
    base, shifted = np.where(mask, logits.own[rows], 0.0), logits.shifted()
    offsets = np.where(mask, logits.lexical_offsets(logits.offered)[rows], 0.0)
    if not (np.isfinite(base).all() and np.isfinite(offsets).all()):
        return Calibration()
    centre, precision = np.array([0, 0.5, 0]), np.array([1, 4, 0.1])

    def objective(point: Floats) -> tuple[float, Floats]:
        log_temperature, lexical_weight, shift = point
        scaled = (base + lexical_weight * offsets) * math.exp(-log_temperature)
        if logits.multi_label:
            moved = scaled + shift
            nll = (np.logaddexp(0, moved) - answers.soft_labels * moved)[mask].sum()
            errors = (expit(moved) - answers.soft_labels) * mask
        else:
            p = softmax(np.where(mask, scaled + shift * shifted, -np.inf))
            nll, errors = answers.log_losses(p).sum(), p - answers.targets(p)
        gradient = [
            -np.vdot(errors, scaled),
            np.vdot(errors, offsets) * math.exp(-log_temperature),
            errors.sum(0) @ shifted,
        ]
        away = point - centre
        return (nll + precision @ away**2 / 2) / len(base), (gradient + precision * away) / len(base)

    bounds = [(-4, 6) if tempered else (0, 0), (0, 1), (-20, 20)]
    found = minimize(objective, centre, jac=True, bounds=bounds, method="L-BFGS-B", tol=1e-10).x
    return Calibration(
        math.exp(found[0]), 0.0 if logits.lexical is None else float(found[1]), float(found[2])
    )


def withheld(logits: Logits, answers: Answers) -> tuple[Logits, Answers]:
    """The rows that have wrong choices to offer, with only those: the answer is then "none of these"."""
    none = np.arange(logits.own.shape[1]) == len(logits.schema.choices)
    wrong = logits.offered & ~answers.acceptable & ~none
    rows = wrong.any(axis=1) & ~answers.acceptable[:, none].any(axis=1)
    is_none = np.tile(none, (rows.sum(), 1))
    offered = wrong[rows] | is_none
    labels = Answers(is_none * 1.0, is_none, np.zeros(len(is_none), bool))
    return dataclasses.replace(logits.take(rows), offered=offered), labels


def _with_none_rows(logits: Logits, answers: Answers) -> tuple[Any, Bools, Answers]:
    """The rows to fit on, with their offers and answers.

    Where validation has too few rows that are "none of these", some rows come again without their answer.
    """
    every, none = np.arange(len(logits.own)), len(logits.schema.choices)
    if logits.schema.none is None or answers.soft_labels[:, none].sum() >= _LEAST_NONE_ROWS:
        return every, logits.offered, answers
    again = every[::_ROWS_TO_A_WITHHELD_ONE]
    is_none = np.tile(np.arange(logits.own.shape[1]) == none, (len(again), 1))
    offered = np.concatenate([logits.offered, (logits.offered & ~answers.acceptable)[again] | is_none])
    more = Answers(
        np.concatenate([answers.soft_labels, is_none]),
        np.concatenate([answers.acceptable, is_none]),
        np.concatenate([answers.any_of, np.zeros(len(again), bool)]),
    )
    return np.concatenate([every, again]), offered, more


def isotonic(val_probabilities: Floats, val_answers: Answers, probabilities: Floats) -> Floats:
    """Isotonic calibration: one monotonic map for all choices, then renormalisation."""
    from sklearn.isotonic import IsotonicRegression

    some = _rows_to_fit(val_probabilities.shape)
    val_probabilities, val_answers = val_probabilities[some], val_answers.take(some)
    offered = val_probabilities > 0
    curve = IsotonicRegression(y_min=FLOOR, y_max=1, out_of_bounds="clip")
    curve.fit(val_probabilities[offered], val_answers.targets(val_probabilities)[offered])
    mapped: Floats = curve.predict(probabilities.ravel()).reshape(probabilities.shape) * (probabilities > 0)
    return mapped / mapped.sum(axis=1, keepdims=True)
