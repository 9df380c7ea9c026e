"""A Hugging Face `Dataset` as rows. It gives a batch several times as fast as the same rows one by one."""

import sys
import weakref
from typing import Any

_is_full: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()
"""Whether a dataset has all its values."""


def rows_at_once(rows: Any, indices: list[int]) -> list[Any] | None:
    """None unless the rows are sure to be those that `rows[index]` gives under each row's own seed."""
    kind = getattr(sys.modules.get("datasets"), "Dataset", None)
    if type(rows) is not kind:
        return None
    # A transform may draw random numbers, or pad to its batch. As tensors, one row's missing value
    # would turn the whole batch's integers into floats.
    if rows not in _is_full:
        _is_full[rows] = not any(map(_may_lack_values, rows.data.columns))
    if rows._format_type is not None and not (rows._format_type == "torch" and _is_full[rows]):
        return None
    try:
        return rows.__getitems__(indices)
    except Exception:
        return None  # reading row by row names the one at fault


def _may_lack_values(column: Any) -> bool:
    """Of numbers, texts and lists of them, Arrow knows that without reading."""
    if column.null_count:
        return True
    if not column.type.num_fields:
        return False
    chunks = getattr(column, "chunks", [column])
    return any(not hasattr(chunk, "values") or _may_lack_values(chunk.values) for chunk in chunks)
