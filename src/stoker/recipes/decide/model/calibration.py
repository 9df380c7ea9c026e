"""Calibration: a temperature, a bias, and a blend with n-grams and trees, fitted on validation logits."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from stoker.recipes.decide.data.schema import Schema
from stoker.recipes.decide.evaluation.metrics import Answers, Bools, Floats, Ints, binary_log_losses, softmax

# This much of every row's probability is spread evenly, so that none is 0 or 1, even in float32.
FLOOR = 1e-6
_FOLDS = 4
_MOST_FITTED_LOGITS = 1_000_000
_LEAST_ERRORS = 3
_LEAST_NONE_ROWS = 10
ROWS_TO_A_WITHHELD_ONE = 20


@dataclass(frozen=True)
class Logits:
    """Uncalibrated logits of some rows of one task, from the network, n-grams and trees: [row, column]."""

    schema: Schema
    own: Floats
    lexical: Floats | None
    offered: Bools
    trees: Floats | None = None
    matched: Floats | None = None
    """With one answer: a matcher's probabilities of the new choices, and 0 for the others."""
    new_question: Bools | None = None
    """[row], if each question is an output of its own: whether the row's has none."""

    def with_matched(self, rows: Ints, found: Floats) -> "Logits":
        """With what a matcher has `found` for some rows' new choices, or for yes to their new questions."""
        columns = slice(-found.shape[1], None)
        if self.schema.kind == "one":
            matched = np.zeros_like(self.own)
            matched[rows, columns] = found
            return dataclasses.replace(self, matched=matched)
        models = {
            name: own.copy() for name in ("own", "lexical", "trees") if (own := vars(self)[name]) is not None
        }
        for logits in models.values():
            logits[rows, columns] = found + (logits[rows, :1] if self.schema.asks_apart else 0)
        return dataclasses.replace(self, **models)

    def take(self, rows: Any) -> "Logits":
        arrays = (array for name, array in vars(self).items() if name != "schema")
        return Logits(self.schema, *(None if array is None else array[rows] for array in arrays))  # type: ignore[arg-type]

    @property
    def multi_label(self) -> bool:
        return self.schema.kind == "several"

    @property
    def unseen(self) -> Bools:
        """[row]: whether it offers a choice, or asks for an output, that has no embedding from training."""
        if self.new_question is not None:
            return self.new_question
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

    def offsets(self, mask: Bools) -> dict[str, Floats]:
        """Each other model's logits less the network's, by the name of its share in a calibration."""
        found = {} if self.lexical is None else {"lexical_share": self._lexical_offsets(self.lexical, mask)}
        return found if self.trees is None else found | {"trees_share": self.trees - self.own}

    def _lexical_offsets(self, lexical: Floats, mask: Bools) -> Floats:
        """The n-gram model only reranks the known choices."""
        offsets, known = np.zeros_like(self.own), slice(len(self.schema.label_ids))
        offsets[:, known] = (lexical - self.own)[:, known]
        if not self.multi_label and self.unseen.any():
            own, lexical = (np.where(mask, s, -1e30)[:, known] for s in (self.own, lexical))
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
    trees_share: float = 0.0
    """The boosted trees' weight in the blend of logits."""

    def probabilities(self, logits: Logits) -> Floats:
        from scipy.special import expit

        mask, offered = logits.softmax_mask(), logits.offered
        blend = sum(getattr(self, share) * offsets for share, offsets in logits.offsets(mask).items())
        scaled = (logits.own + blend) / self.temperature
        scaled += self.shift * logits.shifted()
        if logits.multi_label:
            return offered * (FLOOR / 2 + (1 - FLOOR) * expit(scaled))
        p = softmax(np.where(mask, scaled, -np.inf))
        if logits.schema.none is not None:
            p[:, len(logits.schema.choices)] += (p * ~offered).sum(axis=1)
        return offered * (FLOOR / offered.sum(axis=1, keepdims=True) + (1 - FLOOR) * p)

    def beside_matched(self, logits: Logits) -> Logits:
        """For rows with new choices: the known choices share the probability that the matcher leaves."""
        if logits.matched is None:
            return logits
        is_known = np.arange(logits.own.shape[1]) < len(logits.schema.label_ids)
        known = is_known & (logits.offered | ~(logits.offered & is_known).any(axis=1, keepdims=True))
        p = self.probabilities(dataclasses.replace(logits, offered=known))
        p = p * (1 - logits.matched.sum(axis=1, keepdims=True)) + logits.matched
        return Logits(logits.schema, np.log(np.maximum(p, 1e-30)), None, logits.offered)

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
    """Subsample the rows if there are thousands of choices: a few parameters need few of them."""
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
    offsets = {share: np.where(mask, own[rows], 0.0) for share, own in logits.offsets(logits.offered).items()}
    if not all(np.isfinite(array).all() for array in (base, *offsets.values())):
        return Calibration()
    others = len(offsets)
    centre, precision = np.array([0, 0] + [1 / (1 + others)] * others), np.array([1, 0.1] + [4] * others)

    def objective(point: Floats) -> tuple[float, Floats]:
        log_temperature, shift, *shares = point
        blend = sum(share * own for share, own in zip(shares, offsets.values(), strict=True))
        scaled = (base + blend) * math.exp(-log_temperature)
        if logits.multi_label:
            moved = scaled + shift
            nll = (np.logaddexp(0, moved) - answers.soft_labels * moved)[mask].sum()
            errors = (expit(moved) - answers.soft_labels) * mask
        else:
            p = softmax(np.where(mask, scaled + shift * shifted, -np.inf))
            nll, errors = answers.log_losses(p).sum(), p - answers.targets(p)
        gradient = [
            -np.vdot(errors, scaled),
            errors.sum(0) @ shifted,
            *(np.vdot(errors, own) * math.exp(-log_temperature) for own in offsets.values()),
        ]
        away = point - centre
        return (nll + precision @ away**2 / 2) / len(base), (gradient + precision * away) / len(base)

    bounds = [(-4, 6) if tempered else (0, 0), (-20, 20), *[(0, 1)] * others]
    found = minimize(objective, centre, jac=True, bounds=bounds, method="L-BFGS-B", tol=1e-10).x
    shares = dict(zip(offsets, found[2:].tolist(), strict=True))
    return Calibration(math.exp(found[0]), shift=float(found[1]), **shares)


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
    again = every[::ROWS_TO_A_WITHHELD_ONE]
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
