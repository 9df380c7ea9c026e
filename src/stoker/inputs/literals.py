"""Lists and mappings in a cell, as JSON spells them or as Python and pandas print them."""

import ast
import json
import re
import warnings
from typing import Any

_LONGEST_PRINTED = 100_000


def structured(cell: str) -> Any:
    """The list or the mapping that the cell spells; else None."""
    if not cell.startswith(("[", "{")):
        return None
    try:
        return json.loads(cell)
    except (ValueError, RecursionError):
        return _printed(cell) if len(cell) <= _LONGEST_PRINTED else None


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
