"""A finished `decide` run as the teacher of `stoker train distill`."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from stoker.errors import InputError
from stoker.inputs.tables import open_table
from stoker.kit.jev_log import is_log
from stoker.kit.launch import Launch
from stoker.kit.spec import SplitTexts
from stoker.kit.stored import read_setup
from stoker.recipes.decide.config import Config, TaskConfig
from stoker.recipes.decide.data.schema import CHOICES_COLUMN, QUESTION_COLUMN, Schema, stored_examples
from stoker.recipes.decide.model.stored import Setup
from stoker.recipes.decide.train import fingerprints_of, prepared_tasks
from stoker.runs.model_folder import ModelFolder

_OF_THE_DATA = ("val", "test", "encoding", "sheet", "max_tokens", "trees")


def student(teachers: Config, data: Path, model: ModelFolder) -> Config:
    """The teacher's task, with the default training. N-grams would have more weights than the encoder."""
    if is_log(data):
        raise InputError(
            f"The teacher trained on {data}, a log of stoker serve, which cannot have a teacher. "
            "Distil a plain encoder, and train on the log with that as --encoder."
        )
    names = [*(field.name for field in dataclasses.fields(TaskConfig)), *_OF_THE_DATA]
    settings = Config(**{name: getattr(teachers, name) for name in names}, lexical=False)
    if teachers.init is None or data.suffix.lower() == ".toml":
        return settings
    [task] = read_setup(model, Setup).tasks.values()
    return dataclasses.replace(settings, **_columns_as_in(task.schema, data, teachers))


def _columns_as_in(schema: Schema, data: Path, teachers: Config) -> dict[str, Any]:
    """The flags that the teacher inherited from the run of its --init."""
    if (roles := schema.roles) is None:
        return {}
    used = [*schema.columns, *schema.answers.names, QUESTION_COLUMN, CHOICES_COLUMN, roles.group or ""]
    with open_table(data, schema.columns, teachers.encoding, sheet=teachers.sheet) as table:
        read = {table.find(name) for name in used if name}
        unused = [name for index, name in enumerate(table.columns) if index not in read]
    kinds = {"text": schema.text, "numeric": schema.numeric, "categorical": schema.categorical}
    flags = {kind: tuple(names) for kind, names in (kinds | {"ignore": unused}).items()}
    return flags | {"group": roles.group, "grid": roles.grid, "repeats": roles.repeats}


def texts(config: Config, launch: Launch) -> SplitTexts:
    tasks, _ = prepared_tasks(config, launch)

    def of(split: str) -> Iterator[str]:
        for data in tasks.values():
            if data.schema.text and split in data.splits:
                yield from (e.state_text(data.schema) for e in stored_examples(data.splits[split]))

    return SplitTexts(of("train"), list(of("val")), list(of("test")), fingerprints_of(tasks))
