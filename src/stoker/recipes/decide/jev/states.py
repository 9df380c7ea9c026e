"""From the JSON of a request to rows for `predict`."""

import json
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from typing import Any

from stoker.errors import InputError, listing
from stoker.inputs.grids import column_key
from stoker.inputs.numbers import parse_number
from stoker.recipes.decide.data.schema import Schema
from stoker.recipes.decide.data.values import LONGEST_TEXT

# Each nested field repeats the names above it, so a small body could hold gigabytes of them.
_MOST_NAME_CHARACTERS = 20_000_000


def as_text(content: Any) -> str:
    """A line of "path: value" for each value of nested content. A lone value stands for itself.

    Models that learned from a log depend on this, so it may never change.
    """
    lines, size, lone = [], 0, ""
    for path, value in _leaves(content, ""):
        lone = value if isinstance(value, str) else json.dumps(value)
        lines.append(f"{path}: {lone}" if path else lone)
        if (size := size + len(lines[-1]) + 1) > LONGEST_TEXT:
            break
    return (lone if len(lines) == 1 else "\n".join(lines))[:LONGEST_TEXT]


def _leaves(content: Any, path: str) -> Iterator[tuple[str, Any]]:
    if isinstance(content, dict):
        for name in sorted(content):
            yield from _leaves(content[name], f"{path}.{name}"[-200:] if path else name)
    elif isinstance(content, list):
        for item in content:
            yield from _leaves(item, path)
    elif content is not None:
        yield path, content


def row_of(state: Any, schema: Schema) -> dict[str, Any]:
    """The task's columns alone, so that no field of a state is taken for a question or a task."""
    columns = {column_key(name): name for name in schema.columns}
    found = {columns[key]: value for key, value in _wanted(state, columns, "")}
    if len(columns) == 1 and not found and (schema.text or schema.state or not isinstance(state, dict)):
        found = {schema.columns[0]: state}
    if missing := [name for name in schema.columns if name not in found]:
        raise InputError(f"The state must be an object with the fields {listing(missing, 20)}.")
    return {name: as_text(value) if name in schema.text else value for name, value in found.items()}


def _wanted(state: Any, columns: Collection[str], path: str) -> Iterator[tuple[str, Any]]:
    """Nested fields are named as in a JSON file: customer.plan."""
    for name, value in state.items() if isinstance(state, dict) else ():
        if (key := column_key(path + name)) in columns:
            yield key, value
        elif any(column.startswith(f"{key}.") for column in columns):
            yield from _wanted(value, columns, f"{path}{name}.")


def reads_numbers(schemas: Iterable[Schema]) -> bool:
    return any(schema.numeric or schema.grid for schema in schemas)


def batch_key(rows: Sequence[Any], numeric: bool) -> Hashable | None:
    """Rows with equal keys are read the same together as apart. None if these have to be read alone.

    `predict` reads its rows as one table, which has the columns of them all and one decimal mark, and
    refuses a column that is blank in all of several rows.
    """
    names, size, commas = set[str](), 0, False
    for name, value in (field for row in rows for field in _fields(row, "")):
        if (size := size + len(name)) > _MOST_NAME_CHARACTERS:
            raise InputError("The names of these nested fields are too long. Send only the model's columns.")
        names.add(name)
        commas = commas or (numeric and has_decimal_comma(value))
    if commas or len(set(map(column_key, names))) < len(names):
        return None
    return frozenset(names) if len(rows) == 1 or all(isinstance(row, str) for row in rows) else None


def _fields(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict) and value:
        for name, inner in value.items():
            yield from _fields(inner, f"{path}.{name}")
    else:
        yield path + "{}" * isinstance(value, dict), value


def has_decimal_comma(value: Any) -> bool:
    """Such a value would change how the numbers of its neighbours are read."""
    if isinstance(value, list):
        return any(map(has_decimal_comma, value))
    cell = value.strip() if isinstance(value, str) and ("," in value or "." in value) else ""
    return bool(cell) and parse_number(cell, "point") is None and parse_number(cell, "comma") is not None
