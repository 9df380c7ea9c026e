"""From logits to decisions: calibration, thresholds, abstention and sets, all fitted on validation rows."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from stoker.recipes.decide.evaluation.metrics import Answers, Bools, Floats, Ints
from stoker.recipes.decide.model.abstention import Evidence
from stoker.recipes.decide.model.calibration import Calibration, Logits, calibrate
from stoker.recipes.decide.model.conformal import Misses, reach_needed

LEAST_ROWS = 30
# With this many positive validation rows, a choice's empirical best threshold gets half the weight.
_ROWS_TO_TRUST = 50
_LEAST_THRESHOLD = 0.01


@dataclass(frozen=True)
class Decisions:
    probabilities: Floats
    """[row, column], as are the next two."""
    offered: Bools
    picked: Bools
    """The likeliest choice; with several answers, all that reach their thresholds."""
    top: Ints
    confidence: Floats
    abstain: Bools
    sets: Bools
    """[row, column]: the prediction sets. Without a coverage, they are what was picked."""

    def take(self, rows: Bools) -> "Decisions":
        return Decisions(*(array[rows] for array in vars(self).values()))

    def right(self, answers: Answers, multi_label: bool) -> Bools:
        return (
            (self.picked == (answers.soft_labels >= 0.5)).all(axis=1)
            if multi_label
            else answers.accepts(self.top)
        )


@dataclass(frozen=True)
class Policy:
    """Calibration does not carry over to what training never had, so the `unseen` rows have their own."""

    calibration: Calibration = field(default_factory=Calibration)
    unseen_calibration: Calibration = field(default_factory=Calibration)
    evidence: Evidence = field(default_factory=Evidence)
    unseen_evidence: Evidence = field(default_factory=Evidence)
    thresholds: list[float] = field(default_factory=list)
    """With several answers: one for each of the task's choices, and a last one for new choices."""
    max_error: float | None = None
    misses: Misses = field(default_factory=Misses)
    unseen_misses: Misses = field(default_factory=Misses)
    coverage: float | None = None
    validates_new_questions: bool = True
    """If rows ask their own questions: whether validation had enough that training never asked."""

    def with_bounds(self, max_error: float | None, coverage: float | None) -> "Policy":
        """With these in place of its own, where they are given."""
        return dataclasses.replace(
            self, max_error=max_error or self.max_error, coverage=coverage or self.coverage
        )

    def untempered(self) -> "Policy":
        both = (self.calibration, self.unseen_calibration)
        seen, unseen = (dataclasses.replace(calibration, temperature=1.0) for calibration in both)
        return Policy(seen, unseen)

    def probabilities(self, logits: Logits) -> Floats:
        p = self.calibration.probabilities(logits)
        if (unseen := logits.unseen).any():
            columns = slice(len(logits.schema.label_ids) * logits.multi_label, None)
            own = self.calibration.beside_matched(logits.take(unseen))
            p[unseen, columns] = self.unseen_calibration.probabilities(own)[:, columns]
        return p

    def decide(self, logits: Logits) -> Decisions:
        p, schema = self.probabilities(logits), logits.schema
        top, columns = p.argmax(axis=1), np.arange(p.shape[1])
        picked, confidence = columns == top[:, None], p.max(axis=1)
        if logits.multi_label:
            thresholds = np.array(self.thresholds or [0.5])
            picked = logits.offered & (p >= thresholds[np.minimum(columns, len(thresholds) - 1)])
            confidence = np.where(picked, p, 1 - p).prod(axis=1)
        elif schema.closed and not (known := logits.offered[:, : len(schema.label_ids)]).all():
            # Among few choices a wrong one looks sure. The bound was found among all of them.
            offered = np.hstack([known | ~logits.unseen[:, None], logits.offered[:, known.shape[1] :]])
            among_all = self.probabilities(dataclasses.replace(logits, offered=offered))
            confidence = among_all[np.arange(len(p)), top]
        abstain = (top == len(schema.choices)) & (schema.none is not None)
        if (max_error := self.max_error) is not None:
            least = (self.unseen_evidence.threshold(max_error), self.evidence.threshold(max_error))
            least_here = np.where(logits.unseen, *least)
            abstain |= (confidence <= least_here) | (least_here == 1)
        sets = picked
        if (coverage := self.coverage) is not None:
            least = (self.unseen_misses.threshold(coverage), self.misses.threshold(coverage))
            sets = picked | (logits.offered & (p >= np.where(logits.unseen, *least)[:, None]))
        return Decisions(p, logits.offered, picked, top, confidence, abstain, sets)


def fit_policy(logits: Logits, answers: Answers) -> Policy:
    """Fit the calibration and the thresholds. `with_evidence` adds what abstention and sets need."""
    seen, unseen = ~logits.unseen, logits.unseen
    of_seen = of_unseen = logits
    if logits.multi_label:  # there, a new choice has no bearing on the others
        is_known = np.arange(logits.own.shape[1]) < len(logits.schema.label_ids)
        of_seen, of_unseen = (
            dataclasses.replace(logits, offered=logits.offered & c) for c in (is_known, ~is_known)
        )
        seen = np.asarray(of_seen.offered.any(axis=1))
    calibration = calibrate(of_seen.take(seen), answers.take(seen)) if seen.any() else Calibration()
    other = dataclasses.replace(calibration, temperature=1.0, shift=0.0)
    if unseen.sum() >= LEAST_ROWS:
        other = calibrate(calibration.beside_matched(of_unseen.take(unseen)), answers.take(unseen))
    policy = Policy(calibration, other)
    if logits.multi_label:
        p, true, known = policy.probabilities(logits), answers.soft_labels >= 0.5, len(logits.schema.choices)
        offered = logits.offered
        columns = [*(slice(column, column + 1) for column in range(known)), slice(known, None)]
        thresholds = [f1_threshold(p[:, at][offered[:, at]], true[:, at][offered[:, at]]) for at in columns]
        policy = dataclasses.replace(policy, thresholds=thresholds)
    return policy


def with_evidence(
    policy: Policy, parts: Sequence[tuple[Logits, Answers | None]], max_error: float | None
) -> Policy:
    """Record the validation rows' confidences and errors. A part without `Answers` counts as all wrong."""
    found = []
    for logits, answers in parts:
        decided = policy.decide(logits)
        right, reach = np.zeros(len(decided.top), bool), np.zeros(len(decided.top))
        if answers is not None:
            right = decided.right(answers, logits.multi_label)
            reach = reach_needed(decided.probabilities, decided.picked, answers, logits.multi_label)
        found.append([decided.confidence, right, reach, logits.unseen, ~decided.abstain])
    confidence, right, reach, unseen, answered = map(np.concatenate, zip(*found, strict=True))
    return dataclasses.replace(
        policy,
        evidence=Evidence.of(confidence[answered & ~unseen], right[answered & ~unseen]),
        unseen_evidence=Evidence.of(confidence[answered & unseen], right[answered & unseen]),
        misses=Misses.of(reach[~unseen]),
        unseen_misses=Misses.of(reach[unseen]),
        max_error=max_error,
    )


def f1_threshold(probabilities: Floats, true: Bools) -> float:
    """Between the threshold with the best F1 on these rows, and the best if the probabilities are true.

    The first alone follows the noise of a rare choice.
    """
    if not true.any() and probabilities.sum() < 1:
        return 0.5
    order = np.argsort(-probabilities, kind="stable")
    p, counts = probabilities[order], np.arange(1, len(order) + 1)
    between = (p + np.append(p[1:], 0)) / 2
    expected, observed = (int(np.argmax(np.cumsum(y) / (counts + y.sum()))) for y in (p, true[order]))
    trust = true.sum() / (true.sum() + _ROWS_TO_TRUST)
    return max(_LEAST_THRESHOLD, float(trust * between[observed] + (1 - trust) * between[expected]))
