"""Turning scores into probabilities that mean what they say, by fitting on validation rows."""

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
_MOST_FITTED_SCORES = 1_000_000
_LEAST_ERRORS = 3
_LEAST_NONE_ROWS = 10
_ROWS_TO_A_WITHHELD_ONE = 20


@dataclass(frozen=True)
class Scores:
    """Of some rows of one task, before calibration. All arrays are [row, column]."""

    schema: Schema
    own: Floats
    lexical: Floats | None
    offered: Bools

    def take(self, rows: Any) -> "Scores":
        lexical = None if self.lexical is None else self.lexical[rows]
        return Scores(self.schema, self.own[rows], lexical, self.offered[rows])

    @property
    def apart(self) -> bool:
        """Whether each choice is a question of its own."""
        return self.schema.kind == "several"

    @property
    def unseen(self) -> Bools:
        """[row]: whether it offers a choice that has no vector from training."""
        return np.asarray(self.offered[:, len(self.schema.places) :].any(axis=1))

    def in_play(self) -> Bools:
        """The offers, and the withheld choices whose probability goes to "none of these".

        A task that always chose among all its choices knows how likely the withheld ones are. That does not
        hold beside a new choice, which may be one of them in other words.
        """
        playing = self.offered.copy()
        if self.schema.none is not None and self.schema.closed:
            playing[~self.unseen, : len(self.schema.choices)] = True
        return playing

    def towards_lexical(self, playing: Bools) -> Floats:
        """From the model's scores to the n-gram model's, which reorders the known choices and no others."""
        gaps, known = np.zeros_like(self.own), slice(len(self.schema.places))
        if self.lexical is not None:
            gaps[:, known] = (self.lexical - self.own)[:, known]
            if not self.apart and self.unseen.any():
                own, lexical = (np.where(playing, s, -1e30)[:, known] for s in (self.own, self.lexical))
                gaps[:, known] += (np.logaddexp.reduce(own, axis=1) - np.logaddexp.reduce(lexical, axis=1))[
                    :, None
                ]
        return gaps

    def shifted(self) -> Floats:
        """[column]: where a calibration's shift applies."""
        none = np.arange(self.own.shape[1]) == len(self.schema.choices)
        return (self.apart | (none & (self.schema.none is not None))).astype(float)


@dataclass(frozen=True)
class Calibration:
    temperature: float = 1.0
    lexical_share: float = 0.0
    """The n-gram model's part in the blend of scores."""
    shift: float = 0.0
    """Added to the logit of "none of these", or to all logits of a question with several answers."""

    def probabilities(self, scores: Scores) -> Floats:
        from scipy.special import expit

        playing, offered = scores.in_play(), scores.offered
        logits = (scores.own + self.lexical_share * scores.towards_lexical(playing)) / self.temperature
        logits += self.shift * scores.shifted()
        if scores.apart:
            return offered * (FLOOR / 2 + (1 - FLOOR) * expit(logits))
        p = softmax(np.where(playing, logits, -np.inf))
        if scores.schema.none is not None:
            p[:, len(scores.schema.choices)] += (p * ~offered).sum(axis=1)
        return offered * (FLOOR / offered.sum(axis=1, keepdims=True) + (1 - FLOOR) * p)

    def log_loss(self, scores: Scores, answers: Answers) -> float:
        """The mean over the rows; for several answers, over the pairs of a row and a choice."""
        p = self.probabilities(scores)
        losses = (
            binary_log_losses(p, answers.shares)[scores.offered] if scores.apart else answers.log_losses(p)
        )
        return float(losses.mean())


def _rows_to_fit(shape: tuple[int, ...]) -> slice:
    """Among thousands of choices every row is dear, and a few parameters need only some of them."""
    return slice(None, None, max(1, math.ceil(math.prod(shape) / _MOST_FITTED_SCORES)))


def calibrate(scores: Scores, answers: Answers) -> Calibration:
    """As `fit_calibration`, but the temperature stays 1 unless it helps on rows that did not set it."""
    scores, answers = scores.take(some := _rows_to_fit(scores.own.shape)), answers.take(some)
    folds, gain = np.arange(len(scores.own)) % _FOLDS, 0.0
    for fold in range(_FOLDS if len(folds) >= 2 * _FOLDS else 0):
        held = folds == fold
        for tempered, sign in ((False, 1), (True, -1)):
            fitted = fit_calibration(scores.take(~held), answers.take(~held), tempered)
            gain += sign * fitted.log_loss(scores.take(held), answers.take(held))
    fitted = fit_calibration(scores, answers, tempered=gain > 0)
    if fitted.temperature < 1 and not scores.apart and (answers.shares.max(axis=1) == 1).all():
        # Without errors, any sharpening looks like a gain, in every fold.
        wrong = ~answers.accepts(fitted.probabilities(scores).argmax(axis=1))
        return fitted if wrong.sum() >= _LEAST_ERRORS else fit_calibration(scores, answers, tempered=False)
    return fitted


def fit_calibration(scores: Scores, answers: Answers, tempered: bool = True) -> Calibration:
    """Minimise the NLL. A prior worth about one row keeps a small set without errors from certainty."""
    from scipy.optimize import minimize
    from scipy.special import expit

    scores, answers = scores.take(some := _rows_to_fit(scores.own.shape)), answers.take(some)
    rows, playing, answers = _with_none_rows(scores, answers)
    base, shifted = np.where(playing, scores.own[rows], 0.0), scores.shifted()
    gaps = np.where(playing, scores.towards_lexical(scores.offered)[rows], 0.0)
    if not (np.isfinite(base).all() and np.isfinite(gaps).all()):
        return Calibration()
    centre, firmness = np.array([0, 0.5, 0]), np.array([1, 4, 0.1])

    def objective(point: Floats) -> tuple[float, Floats]:
        log_temperature, share, shift = point
        logits = (base + share * gaps) * math.exp(-log_temperature)
        if scores.apart:
            moved = logits + shift
            nll = (np.logaddexp(0, moved) - answers.shares * moved)[playing].sum()
            errors = (expit(moved) - answers.shares) * playing
        else:
            p = softmax(np.where(playing, logits + shift * shifted, -np.inf))
            nll, errors = answers.log_losses(p).sum(), p - answers.targets(p)
        slopes = [
            -np.vdot(errors, logits),
            np.vdot(errors, gaps) * math.exp(-log_temperature),
            errors.sum(0) @ shifted,
        ]
        away = point - centre
        return (nll + firmness @ away**2 / 2) / len(base), (slopes + firmness * away) / len(base)

    bounds = [(-4, 6) if tempered else (0, 0), (0, 1), (-20, 20)]
    found = minimize(objective, centre, jac=True, bounds=bounds, method="L-BFGS-B", tol=1e-10).x
    return Calibration(
        math.exp(found[0]), 0.0 if scores.lexical is None else float(found[1]), float(found[2])
    )


def withheld(scores: Scores, answers: Answers) -> tuple[Scores, Answers]:
    """The rows that have wrong choices to offer, with only those: the answer is then "none of these"."""
    none = np.arange(scores.own.shape[1]) == len(scores.schema.choices)
    wrong = scores.offered & ~answers.acceptable & ~none
    rows = wrong.any(axis=1) & ~answers.acceptable[:, none].any(axis=1)
    is_none = np.tile(none, (rows.sum(), 1))
    offered = wrong[rows] | is_none
    return dataclasses.replace(scores.take(rows), offered=offered), Answers(
        is_none * 1.0, is_none, np.zeros(len(is_none), bool)
    )


def _with_none_rows(scores: Scores, answers: Answers) -> tuple[Any, Bools, Answers]:
    """The rows to fit on, with their offers and answers.

    Where validation has too few rows that are "none of these", some rows come again without their answer.
    """
    every, none = np.arange(len(scores.own)), len(scores.schema.choices)
    if scores.schema.none is None or answers.shares[:, none].sum() >= _LEAST_NONE_ROWS:
        return every, scores.offered, answers
    again = every[::_ROWS_TO_A_WITHHELD_ONE]
    is_none = np.tile(np.arange(scores.own.shape[1]) == none, (len(again), 1))
    offered = np.concatenate([scores.offered, (scores.offered & ~answers.acceptable)[again] | is_none])
    more = Answers(
        np.concatenate([answers.shares, is_none]),
        np.concatenate([answers.acceptable, is_none]),
        np.concatenate([answers.any_of, np.zeros(len(again), bool)]),
    )
    return np.concatenate([every, again]), offered, more


def isotonic(val_probabilities: Floats, val_answers: Answers, probabilities: Floats) -> Floats:
    """One rising map from stated to observed probability, shared by all choices, then renormalised."""
    from sklearn.isotonic import IsotonicRegression

    some = _rows_to_fit(val_probabilities.shape)
    val_probabilities, val_answers = val_probabilities[some], val_answers.take(some)
    offered = val_probabilities > 0
    curve = IsotonicRegression(y_min=FLOOR, y_max=1, out_of_bounds="clip")
    curve.fit(val_probabilities[offered], val_answers.targets(val_probabilities)[offered])
    mapped: Floats = curve.predict(probabilities.ravel()).reshape(probabilities.shape) * (probabilities > 0)
    return mapped / mapped.sum(axis=1, keepdims=True)
