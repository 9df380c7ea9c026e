"""Where a model is wrong: each scored row, the scores of each choice, and the commonest confusions."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from stoker.recipes.decide.data.schema import Example, Schema
from stoker.recipes.decide.evaluation.metrics import Answers, binary_log_losses
from stoker.recipes.decide.model.policy import Decisions
from stoker.recipes.decide.model.task_model import TaskModel
from stoker.report.pictures import Listing, Pictures
from stoker.runs.files import digest_of
from stoker.runs.scored import ScoredRow

_MOST_CONFUSIONS, _MOST_CHOICES_LISTED = 15, 200


@dataclass(frozen=True)
class Outcome:
    example: Example
    true: list[str]
    """Where several answers will do and the model gave one of them, that one."""
    given: list[str]
    confidence: float | None
    right: bool
    loss: float | None
    """In nats. None for a row whose answer the model cannot give."""


def outcomes(
    task_model: TaskModel, examples: Sequence[Example], decided: Decisions, answers: Answers
) -> list[Outcome]:
    several, p = task_model.schema.kind == "several", decided.probabilities
    if several:
        each = binary_log_losses(p, answers.soft_labels) * decided.offered
        losses, true = each.sum(axis=1) / decided.offered.sum(axis=1), answers.soft_labels >= 0.5
    else:
        losses = answers.log_losses(p)
        tops = np.where(answers.accepts(decided.top), decided.top, answers.soft_labels.argmax(axis=1))
        true = np.arange(p.shape[1]) == tops[:, None]
    right, found = decided.right(answers, several).tolist(), []
    for row, example in enumerate(examples):
        names = task_model.names(example)
        wanted, given = ([names[at] for at in np.flatnonzero(own[row])] for own in (true, decided.picked))
        found.append(
            Outcome(example, wanted, given, float(decided.confidence[row]), right[row], float(losses[row]))
        )
    return found


def missed(example: Example, schema: Schema) -> Outcome:
    """For a row whose answer the model cannot give."""
    return Outcome(example, example.answers[: None if schema.kind == "several" else 1], [], None, False, None)


def described(example: Example, schema: Schema) -> str:
    """The input as the model reads it."""
    cells = zip([*schema.numeric, *schema.categorical], [*example.numbers, *example.categories], strict=True)
    named = (
        f"{name}: {value:.10g}" if isinstance(value, float) else f"{name}: {value or ''}"
        for name, value in cells
    )
    text = example.text or example.question
    return "; ".join(filter(None, [text, *named, example.state, " ".join(map(str, example.grid))]))


def scored_row(outcome: Outcome, schema: Schema, task: str, place: str, identity: object) -> ScoredRow:
    """`identity` stands for the row's cells, if they are known."""
    several, sums = schema.kind == "several", {"accuracy": (float(outcome.right), 1.0)}
    if several:
        both = len({*outcome.true} & {*outcome.given})
        sums = {"micro_f1": (2.0 * both, float(len(outcome.true) + len(outcome.given))), **sums}
    if outcome.loss is not None:
        sums["nll"] = outcome.loss, 1.0
    shown: list[Any] = [own if several else next(iter(own), None) for own in (outcome.true, outcome.given)]
    line = dict(zip(("answer", "prediction"), shown, strict=True))
    line |= {"confidence": outcome.confidence, "right": outcome.right, "loss": outcome.loss}
    text = described(outcome.example, schema)
    key = digest_of([task, identity or text, sorted(outcome.example.answers)])
    return ScoredRow(key, place, text, ", ".join(outcome.true), ", ".join(outcome.given), sums, line)


def by_choice(found: Sequence[Outcome]) -> dict[str, dict[str, float | None]]:
    """Of each choice that is some row's answer or prediction, the lowest F1 first."""
    true, given = (
        Counter(name for own in found for name in getattr(own, part)) for part in ("true", "given")
    )
    both = Counter(name for own in found for name in {*own.true} & {*own.given})
    f1 = {name: 2 * both[name] / (true[name] + given[name]) for name in sorted({*true, *given})}
    return {
        name: {
            "rows": true[name],
            "precision": both[name] / given[name] if given[name] else None,
            "recall": both[name] / true[name] if true[name] else None,
            "f1": f1[name],
        }
        for name in sorted(f1, key=f1.__getitem__)
    }


def confusions(found: Sequence[Outcome]) -> list[dict[str, Any]]:
    """With several answers, a choice that was missed beside one that was wrongly given."""

    def pairs(own: Outcome) -> Iterator[tuple[str, str]]:
        return ((a, b) for a in own.true if a not in own.given for b in own.given if b not in own.true)

    counts = Counter(pair for own in found for pair in pairs(own))
    commonest = sorted(counts, key=lambda pair: (-counts[pair], pair))[:_MOST_CONFUSIONS]
    return [{"answer": a, "prediction": b, "rows": counts[a, b]} for a, b in commonest]


def where_wrong(prefix: str, found: Sequence[Outcome], schema: Schema) -> tuple[Pictures, dict[str, Any]]:
    """For the report and for summary.json. A row's own choices are its cells, and stay out of both."""
    known = [own for own in found if all(name in schema.label_ids for name in (*own.true, *own.given))]
    scores, confused = by_choice(known), confusions(known)
    worst = list(scores.items())[:_MOST_CHOICES_LISTED]
    listings = [
        Listing(
            f"{prefix}Scores by class, lowest F1 first",
            ["class", "rows", "precision", "recall", "F1"],
            [[name, *own.values()] for name, own in worst],
            bars=4,
        ),
        Listing(
            f"{prefix}Commonest confusions",
            ["true answer", "prediction", "rows"],
            [[*own.values()] for own in confused],
            bars=2,
        ),
    ]
    return Pictures(listings=[own for own in listings if own.rows]), {
        "by_class": scores,
        "confusions": confused,
    }
