"""One task's metrics on held-out rows."""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from stoker.errors import listing
from stoker.kit.summary import ScoredOn, Summary
from stoker.recipes.decide.data.schema import MOST_CHOICES, Example, Schema
from stoker.recipes.decide.evaluation import metrics
from stoker.recipes.decide.evaluation.metrics import Answers, Bools, Ints
from stoker.recipes.decide.model.abstention import RISK, rows_needed
from stoker.recipes.decide.model.calibration import Logits, withheld
from stoker.recipes.decide.model.conformal import covers, rows_needed_to_cover
from stoker.recipes.decide.model.policy import Decisions, Policy
from stoker.recipes.decide.model.task_model import TaskModel
from stoker.report.pictures import Pictures
from stoker.runs.scored import ScoredRow

_CONFIDENT = 0.9
_MOST_ASKED_AGAIN = 2500


def answerable(examples: Iterable[Example], schema: Schema, unknown: list[Example]) -> Iterator[Example]:
    """The rows whose answers are on offer. The others go to `unknown`."""
    for example in examples:
        if example.offered is not None and not schema.takes_new_choices:
            offered = {name: text for name, text in example.offered.items() if name in schema.label_ids}
            example = dataclasses.replace(example, offered=offered)
        offers = example.offered is not None or schema.choices
        if offers and all(
            name in schema.label_ids or name in (example.offered or ()) for name in example.answers
        ):
            yield example
        else:
            unknown.append(example)


def as_questions(unknown: Iterable[Example], schema: Schema) -> list[Example]:
    """Rows whose answer the model cannot give, as `predict` would get them."""
    bare = (dataclasses.replace(example, answer=None, acceptable=None) for example in unknown)
    return list(answerable(bare, schema, []))


def _unknown_answers(unknown: Iterable[Example], schema: Schema) -> list[str]:
    return sorted({name for example in unknown for name in example.answers} - schema.label_ids.keys())


def describe_unknown(unknown: Sequence[Example], schema: Schema) -> str:
    named = listing(_unknown_answers(unknown, schema))
    return f"{len(unknown):,} rows have an answer never seen in training ({named}), and count as wrong"


def with_missed(right: Bools, unknown: Sequence[Example]) -> Bools:
    return np.append(right, np.zeros(len(unknown), bool))


def sets_with_missed(
    picked: Bools, answers: Answers, unknown: Sequence[Example], schema: Schema
) -> tuple[Bools, Bools]:
    """What was picked and what is true, with a row for each of `unknown`, for which nothing was picked."""
    new = _unknown_answers(unknown, schema)
    label_ids = schema.label_ids | {name: index for index, name in enumerate(new, picked.shape[1])}
    padding = (0, len(unknown)), (0, len(new))
    true = np.pad(answers.soft_labels >= 0.5, padding)
    for row, example in enumerate(unknown, len(picked)):
        true[row, [label_ids[name] for name in example.answers]] = True
    return np.pad(picked, padding), true


def counting_missed(found: dict[str, float], answers: Answers, missed: int) -> dict[str, float]:
    """With `missed` more rows, all wrong, in each accuracy. They cannot count in the other metrics."""
    rows = {"accuracy": len(answers.any_of), "acceptable_accuracy": len(answers.any_of)}
    return found | {
        name: found[name] * n / (n + missed) for name, n in rows.items() if name in found and missed
    }


def measure(
    decided: Decisions, answers: Answers, schema: Schema, unknown: Sequence[Example] = ()
) -> dict[str, float]:
    """The metrics that the task's kind and its labels call for. The `unknown` rows count as wrong."""
    p, top = decided.probabilities, decided.top
    if schema.kind == "several":
        sets = metrics.score_sets(*sets_with_missed(decided.picked, answers, unknown, schema))
        return metrics.score_several(p, decided.picked, decided.offered, answers) | sets
    found = metrics.score(p, answers)
    if answers.any_of.any() or (answers.acceptable & (answers.soft_labels == 0)).any():
        found["acceptable_accuracy"] = float(answers.accepts(top).mean())
    if schema.kind == "score":
        found["mae"] = float(np.abs((p - answers.targets(p)) @ schema.levels).mean())
    if schema.kind == "yes-no" and len(set(yes := answers.soft_labels[:, 1] >= 0.5)) == 2:
        from sklearn.metrics import roc_auc_score

        found["auroc"] = float(roc_auc_score(yes, p[:, 1]))
    if schema.none is not None and 0 < (outside := answers.acceptable[:, len(schema.choices)]).mean() < 1:
        found["in_scope_accuracy"] = float(with_missed(answers.accepts(top)[~outside], unknown).mean())
        found["none_recall"] = float(answers.accepts(top)[outside].mean())
    return counting_missed(found, answers, len(unknown))


def assess(
    task_model: TaskModel,
    examples: Sequence[Example],
    outputs: tuple[Logits, Answers],
    unknown: Sequence[Example],
    split: str,
    copies: float = 1,
) -> Summary:
    (logits, answers), schema = outputs, task_model.schema
    decided = task_model.decide_from_logits(examples, logits)
    right = with_missed(decided.right(answers, logits.multi_label), unknown)
    found = measure(decided, answers, schema, unknown)
    title = f"rows by their {'questions' if schema.asks_apart else 'choices'}"
    tables = {title: _by_novelty(task_model, examples, decided, logits, answers, unknown)}
    if schema.none is not None:
        tables["with only wrong choices on offer"] = _without_answers(task_model.policy, logits, answers)
    headline = "acceptable_accuracy" if "acceptable_accuracy" in found else "accuracy"
    counts = {"unknown_answers": len(unknown)} | ({"unknown_count_as_wrong": True} if unknown else {})
    policy, remarks, details = task_model.policy, list[str](), dict[str, Any]()
    if policy.max_error or policy.coverage:
        unanswerable = as_questions(unknown, schema)
        parts = [decided, *([task_model.decide(unanswerable)] if unanswerable else [])]
        if policy.max_error:
            answered = ~np.concatenate([part.abstain for part in parts])
            details["abstention"], remark = _abstention(
                policy, answered, right[: len(answered)], policy.max_error
            )
            remarks.append(remark)
        if policy.coverage:
            covered = with_missed(covers(decided.sets, answers, logits.multi_label), unknown)
            sizes = np.concatenate([part.sets.sum(axis=1) for part in parts])
            details["prediction_sets"], remark = _sets(policy, covered, sizes, policy.coverage)
            remarks.append(remark)
    return Summary(
        found,
        ScoredOn(split, len(right), details=counts),
        intervals={} if logits.multi_label else {headline: metrics.accuracy_interval(right, copies)},
        tables={title: table for title, table in tables.items() if table},
        remarks=remarks,
        details=details,
    )


def _by_novelty(
    task_model: TaskModel,
    examples: Sequence[Example],
    decided: Decisions,
    logits: Logits,
    answers: Answers,
    unknown: Sequence[Example],
) -> dict[str, dict[str, float]]:
    schema, unseen = task_model.schema, logits.unseen
    names = ("seen in training", "unseen") if schema.asks_apart else ("all seen in training", "some unseen")
    parts = dict(zip(names, (~unseen, unseen), strict=True))
    lines = {name: (decided.take(rows), answers.take(rows)) for name, rows in parts.items() if rows.any()}
    new = _unknown_answers(unknown, schema)
    if schema.takes_new_choices and 0 < len(new) <= MOST_CHOICES:
        for name, source, offers in (
            (
                "seen answer, among all",
                examples[:: math.ceil(len(examples) / _MOST_ASKED_AGAIN)],
                [*schema.choices, *new],
            ),
            ("unseen answer, among all", unknown, [*schema.choices, *new]),
            ("unseen answer, among the unseen", unknown, new),
        ):
            offered = dict.fromkeys(sorted(offers), "")
            rows = [dataclasses.replace(e, offered=offered) for e in source if set(e.answers) <= set(offers)]
            if len(offers) > 1 and rows:
                their_logits, their_answers = task_model.logits(rows)
                lines[name] = task_model.policy.decide(their_logits), their_answers
    table = {name: {"rows": len(part[0].top), **measure(*part, schema)} for name, part in lines.items()}
    return table if len(table) > 1 else {}


def _without_answers(policy: Policy, logits: Logits, answers: Answers) -> dict[str, dict[str, float]]:
    """With the right answers withheld: the model, and a softmax without "none of these"."""
    logits, _ = withheld(logits, answers)
    if not len(logits.own):
        return {}
    p, none = policy.probabilities(logits), len(logits.schema.choices)
    plain = dataclasses.replace(logits.schema, closed=False)
    offered = logits.offered & (np.arange(p.shape[1]) != none)
    without = policy.probabilities(dataclasses.replace(logits, schema=plain, offered=offered))
    return {
        name: {
            "none_recall": float((probabilities.argmax(axis=1) == none).mean()),
            "confident_error_rate": float(
                (np.delete(probabilities, none, axis=1).max(axis=1) > _CONFIDENT).mean()
            ),
        }
        for name, probabilities in (("model", p), (f'  without "{logits.schema.none}"', without))
    }


def _abstention(
    policy: Policy, answered: Bools, right: Bools, max_error: float
) -> tuple[dict[str, Any], str]:
    evidence = max(policy.evidence, policy.unseen_evidence, key=lambda found: len(found.confidences))
    error, threshold = (
        float(1 - right[answered].mean()) if answered.any() else None,
        evidence.threshold(max_error),
    )
    where = f"above a confidence of {threshold:.4f}" if threshold else "at any confidence"
    remark = unreachable(policy, max_error) or (
        f"For an error of at most {100 * max_error:g}% with {1 - RISK:.0%} confidence, it answers {where}: "
        f"{answered.mean():.1%} of these rows, with {error or 0:.2%} wrong."
    )
    found = {
        "max_error": max_error,
        "threshold": threshold,
        "coverage": float(answered.mean()),
        "error_rate": error,
    }
    return found, remark


def unreachable(policy: Policy, max_error: float) -> str | None:
    """Why the model abstains on every row, if it does."""
    both = (policy.evidence, policy.unseen_evidence)
    if any(evidence.threshold(max_error) < 1 for evidence in both):
        return None
    return (
        f"It abstains on every row: its {sum(len(e.confidences) for e in both):,} true validation answers "
        f"do not show an error of at most {100 * max_error:g}%, which takes {rows_needed(max_error):,} right "
        "ones at the least. Allow a larger --max-error, or train with more validation rows."
    )


def _sets(policy: Policy, covered: Bools, sizes: Ints, coverage: float) -> tuple[dict[str, Any], str]:
    found = {"target": coverage, "coverage": float(covered.mean()), "mean_size": float(sizes.mean())}
    return found, uncoverable(policy, coverage) or (
        f"Its sets for a coverage of {100 * coverage:g}% hold the answer in {covered.mean():.1%} of these "
        f"rows, and have {sizes.mean():.2f} choices on average."
    )


def uncoverable(policy: Policy, coverage: float) -> str | None:
    """Why every prediction set has all the choices, if it does."""
    misses = max(policy.misses, policy.unseen_misses, key=lambda own: own.rows)
    if misses.threshold(coverage) > 0:
        return None
    if misses.rows >= rows_needed_to_cover(coverage):
        return (
            f"No set can hold the answer in {100 * coverage:g}% of the rows, so each has all the choices: "
            "too many validation rows have an answer that is not among them. Lower --coverage."
        )
    return (
        f"Every prediction set has all the choices: a coverage of {100 * coverage:g}% takes "
        f"{rows_needed_to_cover(coverage):,} true validation answers, and the model has recorded "
        f"{misses.rows:,}. Lower --coverage, or train it again with enough validation rows."
    )


def combined(tasks: Mapping[str, Summary], weights: Mapping[str, float]) -> Summary:
    """One task's summary as it is. Several, with the weighted mean of the metrics that they share."""
    first, *others = tasks.values()
    if not others:
        return first
    shared = [name for name in first.metrics if all(name in task.metrics for task in others)]
    values = np.array([[task.metrics[name] for task in tasks.values()] for name in shared], float)
    means = np.average(values, axis=1, weights=[weights[name] for name in tasks])
    pictures = sum((task.pictures for task in tasks.values()), Pictures())

    def rows() -> Iterator[ScoredRow]:
        return (row for task in tasks.values() if task.rows for row in task.rows())

    return Summary(dict(zip(shared, means.tolist(), strict=True)), pictures=pictures, tasks=tasks, rows=rows)
