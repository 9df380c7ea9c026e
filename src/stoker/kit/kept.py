"""`--keep`: columns of the input that go along into the output."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from stoker.errors import InputError, suggest
from stoker.inputs.grids import column_key
from stoker.inputs.tables import Row, Table
from stoker.kit.outputs import Line


def keeper(table: Table, names: Sequence[str]) -> Callable[[Row], dict[str, Any]]:
    """From a row to those of its cells, under the table's own names. A value from JSON keeps its type."""
    places = dict.fromkeys(table.require(name, "It was named by --keep.") for name in names)
    columns = [(table.columns[at], at) for at in places]
    return lambda row: {name: (row.values or {}).get(name, row.cells[at] or None) for name, at in columns}


class KeptFields:
    """For a reader that gives records: it calls `add` with each, some time before that row's answer comes."""

    def __init__(self, names: Sequence[str], source: str) -> None:
        self._names, self._source = names, source
        self._waiting, self._seen = deque[dict[str, Any]](), dict[str, None]()

    def add(self, record: Mapping[str, Any]) -> None:
        if self._names:
            own = {column_key(name): value for name, value in _fields(record)}
            self._waiting.append({name: own.get(column_key(name)) for name in self._names})
            self._seen |= dict.fromkeys(own)

    def joined(self, answers: Iterable[Line], lines_of: Callable[[Line], Iterable[Line]]) -> Iterator[Line]:
        """An answer's own id is the input's, and so is not kept twice."""
        for answer in answers:
            if self._names and not (self._waiting and "row" in answer):
                raise InputError(f"--keep needs a table or JSON Lines, and {self._source} holds other texts.")
            for name in (name for name in self._names if column_key(name) not in self._seen):
                raise InputError(
                    f'{self._source} has no column "{name}" to --keep. {suggest(name, self._seen)}'
                )
            kept = self._waiting.popleft() if self._names else {}
            kept = {name: value for name, value in kept.items() if name != "id" or "id" not in answer}
            yield from (beside(kept, line) for line in lines_of(answer))


def _fields(record: Mapping[Any, Any], path: str = "") -> Iterator[tuple[str, Any]]:
    """Also the inner ones, under names such as meta.author."""
    for key, value in record.items():
        yield f"{path}{key}", value
        yield from _fields(value, f"{path}{key}.") if isinstance(value, Mapping) else ()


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
