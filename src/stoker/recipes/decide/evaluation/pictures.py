"""One task's pictures for the report."""

import numpy as np

from stoker.recipes.decide.evaluation.metrics import ECE_BINS, Answers, Floats
from stoker.recipes.decide.model.calibration import Logits
from stoker.recipes.decide.model.policy import Decisions, Policy
from stoker.report.pictures import Chart, Counts, Pictures, Series

_MIN_ROWS_PER_BIN = 10
_MAX_CONFUSED = 14
_POINTS = 100


def pictures(
    prefix: str, policy: Policy, logits: Logits, answers: Answers, baselines: dict[str, Decisions]
) -> Pictures:
    """`prefix` begins each title."""
    decided = policy.decide(logits)
    untempered = policy.untempered().decide(logits)
    stages = {"after calibration": decided, "before": untempered}
    diagonal = Series.of("", [0, 1], [0, 1], "dashed")
    reliability = [_reliability(name, own, answers, logits.multi_label) for name, own in stages.items()]
    risks = [
        _risk(name, own, answers, logits.multi_label) for name, own in {"model": decided, **baselines}.items()
    ]
    risks += [Series.of("", [0, 100], [100 * policy.max_error] * 2, "dashed")] if policy.max_error else []
    charts = [
        Chart(
            f"{prefix}Reliability", "predicted probability", "observed frequency", [diagonal, *reliability]
        ),
        Chart(f"{prefix}Risk against coverage", "% of rows answered, most confident first", "% wrong", risks),
    ]
    known = not logits.multi_label and logits.schema.choices and not logits.unseen.all()
    return Pictures(charts, [_confusions(prefix, logits, decided, answers)] if known else [])


def _reliability(name: str, decided: Decisions, answers: Answers, multi_label: bool) -> Series:
    p, chosen = decided.probabilities, decided.offered if multi_label else decided.picked
    predicted: Floats = p[chosen]
    observed = (answers.soft_labels if multi_label else answers.targets(p))[chosen]
    bins = np.minimum((predicted * ECE_BINS).astype(int), ECE_BINS - 1)
    pools, pool, held = [], 0, 0
    for count in np.bincount(bins):  # a bin with few rows joins the next
        pools.append(pool)
        pool, held = (pool + 1, 0) if held + count >= _MIN_ROWS_PER_BIN else (pool, held + count)
    bins = np.unique(np.array(pools)[bins], return_inverse=True)[1]
    x, y = (np.bincount(bins, values) / np.bincount(bins) for values in (predicted, observed))
    return Series.of(name, x, y, "line with dots")


def _risk(name: str, decided: Decisions, answers: Answers, multi_label: bool) -> Series:
    wrong = np.cumsum(~decided.right(answers, multi_label)[np.argsort(-decided.confidence, kind="stable")])
    answered = np.unique(np.ceil(np.linspace(0.05, 1, _POINTS) * len(wrong)).astype(int))
    return Series.of(name, 100 * answered / len(wrong), 100 * wrong[answered - 1] / answered)


def _confusions(prefix: str, logits: Logits, decided: Decisions, answers: Answers) -> Counts:
    """Where several answers will do, a row that got one of them counts as having that one."""
    names, seen = list(logits.schema.label_ids), ~logits.unseen
    true, given = (
        np.where(answers.accepts(decided.top), decided.top, answers.soft_labels.argmax(axis=1))[seen],
        decided.top[seen],
    )
    pairs, counts = np.unique(np.stack([true, given], axis=1)[true != given], axis=0, return_counts=True)
    confused = pairs[np.argsort(-counts, kind="stable")].ravel().tolist()
    whole = len(names) <= _MAX_CONFUSED
    shown = (
        list(range(len(names))) if whole else list(dict.fromkeys([*confused, *true.tolist()]))[:_MAX_CONFUSED]
    )
    rows = {
        names[row]: np.bincount(given[true == row], minlength=len(names))[shown].tolist() for row in shown
    }
    title = f"{prefix}True answers (rows) and the model's" + ", of the most confused choices" * (not whole)
    return Counts(title, [names[column] for column in shown], rows)
