"""Telling a file's name from a pattern of shards."""

import re
from pathlib import Path

from stoker.runs.buckets import is_url

WILDCARD = re.compile(r"[*?\[]")
BRACES = re.compile(r"\{(?:(\d+)\.\.(\d+)|([^{}]*,[^{}]*))\}")


def is_pattern(path: Path) -> bool:
    """Whether it is a URL, or has wildcards or braces and is no file's own name."""
    return is_url(path) or (
        any(marks.search(str(path)) for marks in (WILDCARD, BRACES)) and not path.exists()
    )


def joined(folder: Path, path: Path) -> Path:
    """`folder / path`, but a URL stays as it is."""
    return path if is_url(path) else folder / path


def resolved(path: Path) -> Path:
    """`path.resolve()`, but a URL stays as it is."""
    return path if is_url(path) else path.resolve()
