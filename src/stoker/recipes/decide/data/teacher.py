"""A teacher for distillation: another decide model, whose probabilities are the soft labels."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from stoker.engine.public import Device
from stoker.errors import InputError, listing
from stoker.inputs.chunks import in_chunks
from stoker.inputs.numbers import Decimal
from stoker.inputs.tables import Row, Table
from stoker.kit.lineage import lineage_of
from stoker.kit.stored import read_setup
from stoker.recipes.decide.data.examples import ExampleReader
from stoker.recipes.decide.data.schema import Example
from stoker.recipes.decide.model.stored import Setup, load_tasks
from stoker.recipes.decide.model.task_model import TaskModel
from stoker.runs.files import checksum
from stoker.runs.model_folder import MANIFEST, open_model

_LEAST_KEPT = 1e-4


class Teacher:
    def __init__(self, path: Path, task: str, device: Device) -> None:
        self._folder, self._device = open_model(path), device
        if self._folder.recipe != "decide":
            raise InputError(f"--teacher {path} is no decide model. To start from an encoder, use --encoder.")
        tasks = read_setup(self._folder, Setup).tasks
        if len(tasks) > 1 and task not in tasks:
            raise InputError(
                f"The teacher has the tasks {listing(tasks)}. In a task file, name this task as one of them."
            )
        if any(setup.state_encoder for setup in tasks.values()):
            raise InputError(
                f"{path} needs its author's code, so it cannot teach. Predict with it and --trust-code, "
                "and give its probabilities as the labels."
            )
        self._task = task if task in tasks else next(iter(tasks))
        self.schema = tasks[self._task].schema
        self.digest = f"{checksum(self._folder.path / MANIFEST)} {self._task}"
        self.lineage = lineage_of(self._folder.path)
        self.lone_text = self.schema.text[0] if self.schema.columns == self.schema.text[:1] else None

    @functools.cached_property
    def _task_model(self) -> TaskModel:
        return load_tasks(self._folder, self._device)[0][self._task]

    def answers(
        self, table: Table, first: Sequence[Row], rows: Iterable[Row], decimal: Decimal | None
    ) -> Iterator[tuple[Row, dict[str, float] | None]]:
        """Each row with its probabilities, or with None if the teacher has no output for its question."""
        reader = ExampleReader(table, first, self.schema, decimal, labelled=False)
        for chunk in in_chunks(rows, 512):
            examples = [reader.read(row) for row in chunk]
            for row, example in zip(chunk, examples, strict=True):
                reader.require_answerable(row, example)
            decided = self._task_model.decide(examples)
            for row, example, p in zip(chunk, examples, decided.probabilities, strict=True):
                if self.schema.asks_apart and not self._task_model.understands_question(example):
                    table.oddities["ask a question that the teacher cannot answer"] += 1
                    yield row, None
                    continue
                names, kept = self._task_model.names(example), np.flatnonzero(p >= min(_LEAST_KEPT, p.max()))
                total = 1 if self.schema.kind == "several" else p[kept].sum()
                yield row, {names[index]: float(p[index] / total) for index in kept}


def with_teacher(example: Example, weight: float) -> Example:
    """Mix the teacher's probabilities into the example's label."""
    if example.taught is None or (example.is_answered and weight == 0):
        return dataclasses.replace(example, taught=None)
    acceptable = example.acceptable or []
    own = {name: 1 / len(acceptable) for name in acceptable} if example.answer is None else example.answer
    weight = weight if example.is_answered else 1
    names = sorted({*own, *example.taught})
    mixed = {name: (1 - weight) * own.get(name, 0) + weight * example.taught.get(name, 0) for name in names}
    return dataclasses.replace(example, answer=mixed, taught=None)
