"""Scoring a trained model on a labelled file."""

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from stoker.errors import InputError, Say, listing
from stoker.inputs.tables import Row, Table, open_table
from stoker.kit.kept import beside, keeper
from stoker.kit.lineage import Lineage, lineage_of
from stoker.kit.summary import Summary
from stoker.recipes.decide.config import Evaluating
from stoker.recipes.decide.data.examples import HEADING, NO_ANSWER, is_heading, shown_columns, with_first
from stoker.recipes.decide.data.schema import Example
from stoker.recipes.decide.data.splits.identity import CellKeyReader, Cells, columns_of, row_kinds
from stoker.recipes.decide.evaluation.assessment import answerable, assess, combined, describe_unknown
from stoker.recipes.decide.evaluation.rows import Outcome, missed, outcomes, scored_row, where_wrong
from stoker.recipes.decide.predict import Predictor
from stoker.runs.scored import ScoredRow


def evaluate_file(predictor: Predictor, path: Path, options: Evaluating, say: Say) -> Summary:
    """The model's scores on labelled rows that it did not train on."""
    wanted = predictor._wanted(options.task, labelled=True)
    with open_table(path, wanted, options.encoding, sheet=options.sheet) as table:
        kept = keeper(table, options.keep)
        by_task = _to_score(predictor, table, options, say)
    summaries, task_models, scored = {}, predictor._for_call(options), list[tuple[Row, str, Outcome]]()
    for task, labelled in sorted(by_task.items()):
        task_model, unknown = task_models[task], list[Example]()
        schema = task_model.schema
        offered = [(row, next(answerable([own], schema, unknown), None), own) for row, own in labelled]
        if not (examples := [example for _, example, _ in offered if example]):
            choices = listing(schema.label_ids)
            raise InputError(f"{table.name} has no row with an answer that the model knows ({choices}).")
        if unknown:
            say(f"{table.name}: {describe_unknown(unknown, schema)}")
        logits, answers = task_model.logits(examples)
        summary = assess(task_model, examples, (logits, answers), unknown, table.name)
        found = outcomes(task_model, examples, task_model.policy.decide(logits), answers)
        summaries[task] = dataclasses.replace(
            summary, details={**summary.details, **where_wrong("", found, schema)[1]}
        )
        each = iter(found)
        scored += [
            (row, task, next(each) if example else missed(own, schema)) for row, example, own in offered
        ]
    predictor._report_notes(table, say)

    def rows() -> Iterator[ScoredRow]:
        shown = {
            task: keeper(table, shown_columns(own.schema, table))
            for task, own in task_models.items()
            if task in by_task
        }
        for row, task, outcome in sorted(scored, key=lambda own: own[0].line):
            own = scored_row(outcome, task_models[task].schema, task, table.place(row), None)
            line = {"line": row.line, **({"task": task} if len(task_models) > 1 else {}), **own.line}
            yield dataclasses.replace(own, line=beside(kept(row) | shown[task](row), line))

    weights = {name: task.weight for name, task in predictor._setup.tasks.items()}
    return dataclasses.replace(combined(summaries, weights), rows=rows)


def _to_score(
    predictor: Predictor, table: Table, options: Evaluating, say: Say
) -> dict[str, list[tuple[Row, Example]]]:
    """By task, the labelled rows that the model did not train on."""
    lineage = Lineage() if options.all_rows else lineage_of(predictor._folder.path)
    kinds, (first, rows) = row_kinds(lineage), with_first(table.rows)
    columns = sorted({name for kind in kinds for name in columns_of(kind) if table.find(name) is not None})
    schemas = predictor._model.schemas.items()
    readers = {task: CellKeyReader(table, first, s, options.decimal, columns) for task, s in schemas}
    answered, cell_keys = [], []
    for task, row, example in predictor._examples(table, first, rows, options, labelled=True):
        table.oddities[NO_ANSWER] += not example.is_answered
        if is_heading(example, predictor._task_models[task].schema.label_ids):
            table.oddities[HEADING] += 1
        elif example.is_answered:
            answered.append((task, (row, example)))
            cell_keys.append(readers[task].read(row, example))
    if not answered:
        raise InputError(f"{table.name} has no row with an answer.")
    keys = Cells(columns, np.array(cell_keys, np.int64)).row_keys(kinds if columns else ())
    trained = lineage.trained_on(keys) if keys else np.zeros(len(answered), bool)
    if trained.all():
        raise InputError(
            f"{table.name}: the model trained on all these rows, so their score would mislead. "
            "Give it other rows, or pass --all-rows."
        )
    if trained.any():
        say(f"{table.name}: {trained.sum():,} rows that the model trained on are not scored (see --all-rows)")
    if any(not any(len(own.keys) for own in generation.values()) for generation in lineage.generations):
        say("No record of this model's training rows is at hand, so any that are among these are scored too")
    by_task = defaultdict[str, list[tuple[Row, Example]]](list)
    for task, own in itertools.compress(answered, ~trained):
        by_task[task].append(own)
    return by_task
