"""Which tasks a run has: the one that its flags describe, or those of a TOML file or a log."""

import dataclasses
import itertools
import json
import os
import random
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from stoker.decoding import decode_fields
from stoker.engine.settings import require_count
from stoker.errors import InputError
from stoker.inputs.cache import cache_folder
from stoker.inputs.eviction import generated_folder
from stoker.inputs.text import read_toml
from stoker.kit.jev_log import is_log
from stoker.recipes.decide.config import Config, TaskConfig
from stoker.recipes.decide.jev.logs import logged_tasks
from stoker.recipes.decide.model import plugins
from stoker.runs.files import checksum, writing

LONE_TASK = "main"
_SPLITS = ("train", "val", "test")
_SET_BY_A_LOG = (
    "label question kind levels choices votes acceptable none text numeric categorical grid ignore group "
    "teacher unlabelled"
)


@dataclass(frozen=True)
class TaskSpec(TaskConfig):
    data: Path | None = None
    val: Path | None = None
    test: Path | None = None
    generator: str | None = None
    """Instead of the files: `function(split, rng)`, which yields rows."""
    rows: int = 100_000
    """The most training rows to take from the generator. The other splits get a fifth as many."""
    weight: float = 1.0
    """The task's weight in the split of the steps, and in the mean that selects the best checkpoint."""
    state: str | None = None
    """The column that `state_encoder` reads."""
    state_encoder: str | None = None
    """`factory(width)`, whose module turns a list of the column's values into [row, width]."""
    encoding: str | None = None
    sheet: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require_count("rows", self.rows)
        if (self.data is None) == (self.generator is None):
            raise InputError("A task takes its rows from either data or a generator: give one of them.")
        if (self.state is None) != (self.state_encoder is None):
            raise InputError("state and state_encoder go together: a column, and the code that reads it.")
        if not 0 < self.weight < float("inf"):
            raise InputError(f"weight must be above 0, not {self.weight}.")
        if self.unlabelled is not None and self.teacher is None:
            raise InputError("--unlabelled rows need a --teacher to answer them.")

    def split_paths(self) -> dict[str, Path]:
        given = zip(_SPLITS, (self.data, self.val, self.test), strict=True)
        return {split: path for split, path in given if path}

    def defining(self) -> dict[str, Any]:
        """The settings that are not at their defaults. Files count by content, elsewhere."""
        values = ((field, getattr(self, field.name)) for field in dataclasses.fields(self))
        return {
            field.name: Path(value).name if field.name == "state_encoder" else value
            for field, value in values
            if value != field.default
            and not isinstance(value, Path)
            and field.name not in ("encoding", "sheet")
        }


def read_tasks(data: Path, config: Config) -> dict[str, TaskSpec]:
    """By name. The rows of a generator are in files by now."""
    shared = {field.name: getattr(config, field.name) for field in dataclasses.fields(TaskConfig)}
    shared |= {"encoding": config.encoding, "sheet": config.sheet}
    if is_log(data):
        return _from_log(data, config, shared)
    if data.suffix.lower() != ".toml":
        return {LONE_TASK: TaskSpec(**shared, data=data, val=config.val, test=config.test)}
    if config.val or config.test:
        raise InputError(f"With {data}, each task names its own val and test there. Drop the flags.")
    document = read_toml(data)
    tables = document.pop("tasks", None)
    if not (isinstance(tables, dict) and tables and all(isinstance(t, dict) for t in tables.values())):
        raise InputError(f'{data} lists no task. Start each with [tasks.NAME], then data = "file.csv".')
    for key in document:
        raise InputError(f'{data}: "{key}" is outside any task. Move it into one, or into a --config file.')
    return {name: _task(data, name, tables[name], shared) for name in sorted(tables)}


def files_named_by(data: Path) -> list[Path]:
    """Those of a TOML file's tasks. Unlike `read_tasks`, this runs no generator."""
    tables = read_toml(data).get("tasks") if data.suffix.lower() == ".toml" and data.is_file() else None
    tasks = [own for own in tables.values() if isinstance(own, dict)] if isinstance(tables, dict) else []
    names = [task.get(key) for task in tasks for key in ("data", "val", "test", "choices", "unlabelled")]
    return [data.parent / Path(name).expanduser() for name in names if isinstance(name, str)]


def _from_log(log: Path, config: Config, shared: dict[str, Any]) -> dict[str, TaskSpec]:
    for name in (name for name in _SET_BY_A_LOG.split() if shared[name] != getattr(TaskConfig, name)):
        raise InputError(
            f"{log} is a log of stoker serve, which gives the columns and answers. Drop --{name}."
        )
    logs = {name: path for name, path in (("data", log), ("val", config.val), ("test", config.test)) if path}
    for name in (name for name, path in logs.items() if not is_log(path)):
        raise InputError(f"--{name} {logs[name]} is not a log of stoker serve, as {log} is. Give such a log.")
    specs = {}
    with logged_tasks(logs, config.repeats) as tasks:
        for name, task in tasks.items():
            files: dict[str, Any] = {k: _write_rows(f"{name}-{k}", rows) for k, rows in task.files.items()}
            specs[name] = TaskSpec(**shared | task.settings | files)
    return specs


def _task(file: Path, name: str, table: dict[str, Any], shared: dict[str, Any]) -> TaskSpec:
    source = f"{file}, [tasks.{name}]"
    if not re.fullmatch(r"[\w-]+", name):
        raise InputError(f"{source}: a task's name may hold only letters, digits, _ and -.")
    table = {key.replace("-", "_"): value for key, value in table.items()}
    for key in table.keys() & {"levels", "votes", "text", "numeric", "categorical", "ignore"}:
        listed = table[key] if isinstance(table[key], list) else [table[key]]
        table[key] = [str(item) if isinstance(item, int | float) else item for item in listed]
    values = decode_fields(TaskSpec, table, source)
    for key, value in values.items():
        if isinstance(value, Path):
            values[key] = file.parent / value.expanduser()
        elif key in ("generator", "state_encoder"):
            values[key] = plugins.within(file.parent, value)
    try:
        spec = TaskSpec(**shared | values)
        return spec if spec.generator is None else _generated(name, spec, spec.generator)
    except InputError as error:
        raise InputError(f"{source}: {error}") from None


def _generated(name: str, spec: TaskSpec, reference: str) -> TaskSpec:
    function, files = plugins.import_callable(reference), spec.split_paths()
    for split in (split for split in _SPLITS if split not in files):
        count = spec.rows if split == "train" else max(1, spec.rows // 5)
        if (file := _write_rows(f"{name}-{split}", _rows(function, reference, split, count))) is not None:
            files[split] = file
    if "train" not in files:
        raise InputError(f'{reference} yields no row for the split "train".')
    return dataclasses.replace(
        spec, generator=None, data=files["train"], val=files.get("val"), test=files.get("test")
    )


def _rows(function: Any, reference: str, split: str, count: int) -> Iterator[str]:
    # The rows do not follow the run's seed, so that runs can be compared.
    random.seed(seed := _SPLITS.index(split))
    np.random.seed(seed)
    try:
        for row in itertools.islice(function(split, np.random.default_rng(seed)) or (), count):
            if not isinstance(row, Mapping):
                raise TypeError(f"a row must be a mapping from columns to values, not {type(row).__name__}")
            yield json.dumps(dict(row), default=_plain) + "\n"
    except Exception as error:
        raise plugins.failure(reference, error) from error


def _plain(value: Any) -> Any:
    if isinstance(value, set | frozenset):
        return sorted(value)
    if not hasattr(value, "tolist"):
        raise TypeError(f"a {type(value).__name__} is no text, number, list or array")
    return value.tolist()


def _write_rows(name: str, lines: Iterator[str]) -> Path | None:
    """A file in the cache, named by its content. None if there is no row."""
    partial = generated_folder(cache_folder()) / f".{name}-{os.getpid()}"
    with writing(partial):
        try:
            with partial.open("w", encoding="ascii") as file:
                file.writelines(lines)
            if not partial.stat().st_size:
                return None
            digest = re.sub(r"\W", "", str(checksum(partial)))[-16:]
            return partial.replace(partial.with_name(f"{name}-{digest}.jsonl"))
        finally:
            partial.unlink(missing_ok=True)
