"""A trained `decide` model in use."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from numbers import Number
from pathlib import Path
from typing import Any

import numpy as np

from stoker.engine.public import Device
from stoker.errors import InputError, Say, listing, suggest, warn
from stoker.inputs.chunks import in_chunks
from stoker.inputs.grids import column_key
from stoker.inputs.records import records_of
from stoker.inputs.tables import Row, Table, cell_text, from_records, open_table
from stoker.kit.kept import beside, keeper
from stoker.kit.outputs import Line, is_table, written
from stoker.kit.stored import predicting_on
from stoker.recipes.decide.config import Predicting
from stoker.recipes.decide.data.examples import (
    ExampleReader,
    question_key,
    wanted_columns,
    with_first,
)
from stoker.recipes.decide.data.schema import CHOICES_COLUMN, QUESTION_COLUMN, Example
from stoker.recipes.decide.evaluation.assessment import uncoverable, unreachable
from stoker.recipes.decide.model.policy import Decisions, Policy
from stoker.recipes.decide.model.stored import load_tasks
from stoker.recipes.decide.model.task_model import ROWS_AT_ONCE, TaskModel
from stoker.runs.model_folder import ModelFolder

TASK_COLUMN = "task"
_MOST_HELD_BACK = 20_000


class Predictor:
    """What `stoker.load` returns for a `decide` model."""

    def __init__(self, folder: ModelFolder, device: Device) -> None:
        self._folder, (self._task_models, self._setup) = folder, load_tasks(folder, device)
        self._model = next(iter(self._task_models.values())).model
        categories = {
            column_key(name): known
            for schema in self._model.schemas.values()
            for name, known in zip(schema.categorical, schema.known_categories, strict=True)
        }
        self._categories = functools.lru_cache(1024)(lambda column: categories.get(column_key(column)))

    @property
    def tasks(self) -> dict[str, list[str]]:
        """Each task's name, and the choices that it saw in training."""
        return {name: list(task_model.schema.label_ids) for name, task_model in self._task_models.items()}

    @property
    def choices(self) -> list[str]:
        """The choices seen in training."""
        return list(dict.fromkeys(choice for choices in self.tasks.values() for choice in choices))

    def predict(
        self,
        rows: Any,
        choices: Sequence[str] | Mapping[str, str] | None = None,
        *,
        question: str | None = None,
        task: str | None = None,
        max_error: float | None = None,
        coverage: float | None = None,
    ) -> list[dict[str, Any]]:
        """One {"choice", "probabilities", "abstain"} a row.

        Args:
            rows: texts, grids, or mappings from column names to values, or a pandas data frame. A mapping
                may have its own "choices", "question" and "task".
            choices: the choices of rows without their own, perhaps with descriptions. By default, all
                those seen in training.
            question: the question of rows without their own.
            task: in a multi-task model, the task of rows without their own.
            max_error: overrides the model's own bound on the error rate.
            coverage: adds a "prediction_set", which holds the answer in this fraction of rows.
        """
        if isinstance(rows, str | Mapping) or isinstance(choices, str):
            raise InputError("predict takes a list of rows and a list of choices, even of one.")
        task = task or self._asking(question or "")
        options = Predicting(task=task, max_error=max_error, coverage=coverage, decimal="point")
        offers = (
            choices if choices is None else dict(choices) if isinstance(choices, Mapping) else list(choices)
        )
        shared = {CHOICES_COLUMN: offers, QUESTION_COLUMN: question}
        if not (records := [self._record(row, shared, options.task) for row in records_of(rows)]):
            return []
        wanted = self._wanted(options.task, labelled=False)
        table = from_records("rows", lambda: enumerate(records, 1), "row", wanted)
        answers = [line for _, line, _ in self._answers(table, options)]
        self._report_notes(table, warn)
        return answers

    def _for_call(self, options: Predicting) -> dict[str, TaskModel]:
        """The tasks under a call's bounds. Between them, they encode a text once."""
        encodings = next(iter(self._task_models.values())).encodings.fresh()
        return {
            name: dataclasses.replace(
                own, policy=own.policy.with_bounds(options.max_error, options.coverage), encodings=encodings
            )
            for name, own in self._task_models.items()
        }

    def _report_notes(self, table: Table, say: Say) -> None:
        cut, self._model.texts_cut = self._model.texts_cut, 0
        for note in table.notes():
            say(note)
        if cut:
            say(f"{table.name}: {cut:,} texts were cut to what the encoder reads")

    def _record(self, row: Any, shared: Mapping[str, Any], task: str | None) -> Mapping[str, Any]:
        record = row if isinstance(row, Mapping) else self._from_bare_state(row, task)
        given = {name: value for name, value in shared.items() if value is not None}
        own = {column_key(name) for name, value in record.items() if cell_text(value)} if given else set()
        codes = {name: self._code(name, value) for name, value in record.items() if isinstance(value, Number)}
        return {**record, **codes, **{name: value for name, value in given.items() if name not in own}}

    def _code(self, column: str, number: object) -> object:
        """pandas reads the code 007 as a number. Unlike the text "7", that does not tell its spelling."""
        if (known := self._categories(column)) is None:
            return number
        try:
            return known.with_lost_zeros(cell_text(number))
        except ValueError as error:
            raise InputError(f'Column "{column}": {error}. Read it as text, as with dtype=str.') from None

    def _from_bare_state(self, state: Any, task: str | None) -> dict[str, Any]:
        task_model, *others = self._candidates(task)
        if others:
            raise InputError(f"Pass task=, as this model has several: {listing(self._task_models, 20)}.")
        schema, columns = task_model.schema, task_model.schema.columns
        if len(columns) == 1 and (schema.grid or schema.state or not isinstance(state, list | tuple)):
            return {columns[0]: state}
        cells = np.asarray(state, dtype=object).ravel().tolist()
        if schema.grid and schema.grid.columns == columns and len(cells) == len(columns):
            return dict(zip(columns, cells, strict=True))
        raise InputError(f"Each row must be a mapping with the columns {listing(columns, 20)}.")

    def _candidates(self, task: str | None) -> list[TaskModel]:
        if task is not None and task not in self._task_models:
            raise InputError(f'The model has no task "{task}". {suggest(task, self._task_models)}')
        return list(self._task_models.values()) if task is None else [self._task_models[task]]

    def _asking(self, question: str) -> str | None:
        """The one task that has this question."""
        key = question_key(question)
        schemas = self._model.schemas.items()
        found = [
            name for name, s in schemas if key == question_key(s.question) or s.known_questions.index(key)
        ]
        return found[0] if len(found) == 1 else None

    def _wanted(self, task: str | None, labelled: bool) -> list[str]:
        self._candidates(task)
        return [
            name
            for task_model in self._task_models.values()
            for name in wanted_columns(task_model.schema, labelled)
        ]

    def _task_of(self, table: Table, default: str | None) -> Callable[[Row], str]:
        """A row goes to the task that it names, else to `default`, else by its question or its columns."""
        if len(self._task_models) == 1:
            return lambda row: next(iter(self._task_models))
        read = {column_key(name) for schema in self._model.schemas.values() for name in schema.columns}
        named, asked = None if TASK_COLUMN in read else table.find(TASK_COLUMN), table.find(QUESTION_COLUMN)
        indices = {n: [table.find(column) for column in s.columns] for n, s in self._model.schemas.items()}
        fitting = {
            name: [c for c in found if c is not None] for name, found in indices.items() if None not in found
        }

        def task_of(row: Row) -> str:
            task = (named is not None and row.cells[named]) or default
            task = task or (asked is not None and self._asking(row.cells[asked])) or None
            filled = [name for name, columns in fitting.items() if any(row.cells[c] for c in columns)]
            filled = filled or list(fitting)
            if task is None and len(filled) != 1 and (any(row.cells) or not filled):
                raise InputError(
                    f'{table.place(row)}: which task is this for? Pass --task, or give the row a "task": '
                    f"{listing(filled or self._task_models, 20)}."
                )
            if task is not None and task not in self._task_models:
                raise InputError(
                    f'{table.place(row)}: the model has no task "{task}". {suggest(task, self._task_models)}'
                )
            return task or filled[0]

        return task_of

    def _examples(
        self, table: Table, first: Sequence[Row], rows: Iterable[Row], options: Predicting, labelled: bool
    ) -> Iterator[tuple[str, Row, Example]]:
        """Each row with its task."""
        task_of, readers = self._task_of(table, options.task), dict[str, ExampleReader]()
        held_back = []
        for row in rows:
            if (task := task_of(row)) not in readers:
                task_model = self._task_models[task]
                readers[task] = ExampleReader(table, first, task_model.schema, options.decimal, labelled)
                if not labelled:
                    _warn_of_bounds(task_model.policy.with_bounds(options.max_error, options.coverage))
            example = readers[task].read(row)
            if not labelled and any(row.cells):
                readers[task].require_answerable(row, example)
            held_back.append((task, row, example))
            # While a column may yet turn out blank throughout, no answer is given.
            if not any(reader.unfilled for reader in readers.values()) or len(held_back) >= _MOST_HELD_BACK:
                yield from held_back
                held_back.clear()
        for reader in readers.values():
            reader.require_filled()
        yield from held_back

    def _answers(self, table: Table, options: Predicting) -> Iterator[tuple[Row, Line, float | None]]:
        """Each row with its line, and the confidence by which the model abstains."""
        read = self._examples(table, *with_first(table.rows), options, labelled=False)
        task_models = self._for_call(options)
        for chunk in in_chunks(read, ROWS_AT_ONCE):
            answers = {}
            for task in dict.fromkeys(task for task, _, _ in chunk):
                examples = [example for name, _, example in chunk if name == task]
                answers[task] = _lines(task_models[task], examples)
            for task, row, _ in chunk:
                line, confidence = next(answers[task])
                yield row, line | ({"task": task} if len(self._task_models) > 1 else {}), confidence


def _warn_of_bounds(policy: Policy) -> None:
    for bound, cause_of in ((policy.max_error, unreachable), (policy.coverage, uncoverable)):
        if bound and (cause := cause_of(policy, bound)):
            warn(cause)


def _lines(task_model: TaskModel, examples: Sequence[Example]) -> Iterator[tuple[Line, float | None]]:
    """The output lines. If the task has no choices of its own, a blank row gets an empty answer."""
    asked = [example for example in examples if example.offered or task_model.schema.choices]
    decided, rows = task_model.decide(asked) if asked else None, iter(range(len(asked)))
    for example in examples:
        if decided and (example.offered or task_model.schema.choices):
            yield _line(task_model, example, decided, row := next(rows)), float(decided.confidence[row])
        else:
            sets: dict[str, Any] = {"prediction_set": []} if task_model.policy.coverage else {}
            yield {"choice": None, "probabilities": {}, "abstain": True, **sets}, None


def _line(task_model: TaskModel, example: Example, decided: Decisions, row: int) -> dict[str, Any]:
    schema, names, p = task_model.schema, task_model.names(example), decided.probabilities[row]
    order = np.argsort(-p, kind="stable")[: decided.offered[row].sum()].tolist()
    line: dict[str, Any] = {
        "choice": names[order[0]],
        "probabilities": dict(zip([names[at] for at in order], p[order].tolist(), strict=True)),
        "abstain": bool(decided.abstain[row]),
    }
    if schema.kind == "several":
        line["selected"] = [names[at] for at in order if decided.picked[row, at]]
    if task_model.policy.coverage:
        line["prediction_set"] = [names[at] for at in order if decided.sets[row, at]]
    if schema.kind == "score":
        line["expected_level"] = float(p @ schema.levels)
    if unseen := example.new_choices(schema):
        line["unseen_choices"] = unseen
    if task_model.is_unseen_question(example):
        line["unseen_question"] = True
    return line


def load(folder: ModelFolder, device: str) -> Predictor:
    return Predictor(folder, predicting_on(device))


def predict_file(
    predictor: Predictor, path: Path, out: Path | None, options: Predicting, say: Say
) -> Iterator[str | bytes]:
    """One line a row, in the file's order and in bounded memory."""
    schemas = [task_model.schema for task_model in predictor._candidates(options.task)]
    lone_text = next((s.text[0] for s in schemas if s.text and len(s.columns) == 1), None)
    wanted = predictor._wanted(options.task, labelled=False)
    with open_table(path, wanted, options.encoding, lone_text, sheet=options.sheet, keep_blank=True) as table:
        kept, answers = keeper(table, options.keep), enumerate(predictor._answers(table, options), 1)
        lines = (
            beside(kept(row), _for_a_table(line, sure, number) if is_table(out) else {"row": number} | line)
            for number, (row, line, sure) in answers
        )
        yield from written(lines, out)
    predictor._report_notes(table, say)


def _for_a_table(line: Line, confidence: float | None, number: int) -> Line:
    """What a reader looks for comes first, and the many probabilities last."""
    rest = {key: value for key, value in line.items() if key != "probabilities"}
    probabilities = dict(sorted(line["probabilities"].items()))
    return {
        "choice": line["choice"],
        "confidence": confidence,
        **rest,
        "row": number,
        "probabilities": probabilities,
    }
