"""How far an int8 export's answers lie from those of the export that it was made of."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from stoker.errors import InputError, Say, StokerError
from stoker.inputs.tables import open_table
from stoker.recipes.decide.config import Predicting
from stoker.recipes.decide.data.examples import with_first
from stoker.recipes.decide.data.portable import Builder, Feed
from stoker.recipes.decide.data.schema import CHOICES_COLUMN, QUESTION_COLUMN, Example
from stoker.recipes.decide.predict import Predictor

# Of the probabilities of a row, on average over the rows.
_LARGEST_CHANGE = 0.1


def scores(
    predictor: Predictor,
    task: str,
    build: Builder,
    made_up: Sequence[Feed],
    sessions: Mapping[str, Any],
    test: Path | None,
    say: Say,
) -> dict[str, dict[str, float]]:
    """On the task's labelled rows in `test`, or else on the `made_up` ones. One row at a time."""
    labelled = _labelled(predictor, task, build, test, say) if test else []
    feeds, several = (
        [feed for feed, _ in labelled] or made_up,
        predictor._model.schemas[task].kind == "several",
    )
    outputs = {
        name: [np.vstack(part) for part in zip(*(session.run(None, feed) for feed in feeds), strict=True)]
        for name, session in sessions.items()
    }
    table, (exact, _, selected, *_) = {}, outputs["fp32"]
    for name, (probabilities, _, own, *_) in outputs.items():
        if not (change := float(np.abs(probabilities - exact).max(axis=1).mean())) <= _LARGEST_CHANGE:
            raise StokerError(
                f"In {name}, the probabilities change by {change:.2g}, so the export was not written. "
                "Leave out --int8."
            )
        table[name] = {"probability_change": change}
        if labelled:
            chosen = (set(np.array(build.choices)[row]) for row in own)
            right = [_is_right(c, example, several) for c, (_, example) in zip(chosen, labelled, strict=True)]
            same = (own == selected).all(axis=1)
            table[name] |= {"same_answer_rate": float(same.mean()), "accuracy": float(np.mean(right))}
    return table


def _is_right(chosen: set[str], example: Example, several: bool) -> bool:
    shares = example.answer or {}
    if several:
        return chosen == {name for name, share in shares.items() if share >= 0.5}
    most_voted = (name for name, share in shares.items() if share == max(shares.values()))
    return not chosen.isdisjoint([*most_voted, *(example.acceptable or ())])


def _labelled(
    predictor: Predictor, task: str, build: Builder, path: Path, say: Say
) -> list[tuple[Feed, Example]]:
    schema, found = predictor._model.schemas[task], []
    with open_table(path, predictor._wanted(None, labelled=True)) as table:
        for own, row, example in predictor._examples(table, *with_first(table.rows), Predicting(), True):
            if own != task or not example.is_answered:
                continue
            record: dict[str, Any] = {name: row.cells[table.require(name)] for name in schema.columns}
            record |= dict(zip(schema.numeric, example.numbers, strict=True))  # whatever their spelling
            record |= {QUESTION_COLUMN: example.question} if example.question else {}
            record |= {CHOICES_COLUMN: list(example.offered)} if example.offered else {}
            try:
                found.append((build([record]), example))
            except ValueError as error:
                raise InputError(f"{table.place(row)}: {error} Leave such rows out of --test.") from error
    if not found and len(predictor.tasks) == 1:
        raise InputError(f"{table.name} has no row with an answer.")
    predictor._report_notes(table, say)
    return found
