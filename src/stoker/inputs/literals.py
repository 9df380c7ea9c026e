"""Lists and mappings in a cell, as JSON spells them or as Python and pandas print them."""

import ast
import json
import re
import warnings
from typing import Any

DEEPEST = 100
_LONGEST_PRINTED = 100_000


def is_too_deep(value: Any, source: str) -> bool:
    """What passes can be walked by recursion. `source` is the text that `value` was read from."""
    level = [value] if source.count("[") + source.count("{") > DEEPEST else []
    for _ in range(DEEPEST if level else 0):
        parts = (outer.values() if isinstance(outer, dict) else outer for outer in level)
        level = [inner for part in parts for inner in part if isinstance(inner, list | dict)]
    return bool(level)


def structured(cell: str) -> Any:
    """The list or the mapping that the cell spells; else None."""
    try:
        value = json.loads(cell) if cell.startswith(("[", "{")) else None
    except (ValueError, RecursionError):
        value = _printed(cell) if len(cell) <= _LONGEST_PRINTED else None
    return None if value is None or is_too_deep(value, cell) else value


def _printed(cell: str) -> Any:
    # NumPy prints no commas, and Python would join two texts that have none between them.
    parts = re.split(r"""('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")""", cell)
    parts[2:-1:2] = [", " if part.isspace() else re.sub(r"\]\s+\[", "], [", part) for part in parts[2:-1:2]]
    try:
        with warnings.catch_warnings(action="ignore"):
            value = json.loads(json.dumps(ast.literal_eval("".join(parts))))
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return None
    return value if isinstance(value, list | dict) else None
