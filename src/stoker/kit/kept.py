"""`--keep`: columns of the input that go along into the output."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from stoker.inputs.tables import Row, Table


def keeper(table: Table, names: Sequence[str]) -> Callable[[Row], dict[str, Any]]:
    """From a row to those of its cells, under the table's own names. A value from JSON keeps its type."""
    places = dict.fromkeys(table.require(name, "It was named by --keep.") for name in names)
    columns = [(table.columns[at], at) for at in places]
    return lambda row: {name: (row.values or {}).get(name, row.cells[at] or None) for name, at in columns}


def beside(kept: Mapping[str, Any], line: Mapping[str, Any]) -> dict[str, Any]:
    """The kept cells first. One that has the name of a result, or of its columns, gets "input_" before it."""
    inner = tuple(f"{key}_" for key, value in line.items() if isinstance(value, Mapping))

    def free(name: str) -> str:
        taken = name in line or name.startswith(inner)
        while taken:
            name = f"input_{name}"
            taken = name in line or name in kept
        return name

    return {**{free(name): value for name, value in kept.items()}, **line}
