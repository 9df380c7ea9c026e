"""Scoring a trained model on a labelled file."""

import itertools
from collections import defaultdict
from pathlib import Path

import numpy as np

from stoker.errors import InputError, Say, listing
from stoker.inputs.tables import Table, open_table
from stoker.kit.lineage import Lineage, lineage_of
from stoker.kit.summary import Summary
from stoker.recipes.decide.config import Evaluating
from stoker.recipes.decide.data.examples import HEADING, NO_ANSWER, is_heading, with_first
from stoker.recipes.decide.data.schema import Example
from stoker.recipes.decide.data.splits.identity import CellKeyReader, Cells, columns_of, row_kinds
from stoker.recipes.decide.evaluation.assessment import answerable, assess, combined, describe_unknown
from stoker.recipes.decide.predict import Predictor


def evaluate_file(predictor: Predictor, path: Path, options: Evaluating, say: Say) -> Summary:
    """The model's scores on labelled rows that it did not train on."""
    wanted = predictor._wanted(options.task, labelled=True)
    with open_table(path, wanted, options.encoding, sheet=options.sheet) as table:
        by_task = _to_score(predictor, table, options, say)
    summaries, task_models = {}, predictor._for_call(options)
    for task, rows in sorted(by_task.items()):
        task_model = task_models[task]
        examples = list(answerable(rows, task_model.schema, unknown := list[Example]()))
        if not examples:
            choices = listing(task_model.schema.label_ids)
            raise InputError(f"{table.name} has no row with an answer that the model knows ({choices}).")
        if unknown:
            say(f"{table.name}: {describe_unknown(unknown, task_model.schema)}")
        summaries[task] = assess(task_model, examples, task_model.logits(examples), unknown, table.name)
    predictor._report_notes(table, say)
    return combined(summaries, {name: task.weight for name, task in predictor._setup.tasks.items()})


def _to_score(predictor: Predictor, table: Table, options: Evaluating, say: Say) -> dict[str, list[Example]]:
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
            answered.append((task, example))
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
    by_task = defaultdict[str, list[Example]](list)
    for task, example in itertools.compress(answered, ~trained):
        by_task[task].append(example)
    return by_task
