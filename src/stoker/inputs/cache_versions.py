"""What decides a cache entry's content, besides its caller's key: Stoker's code and that of some libraries.

Raise a kind's version with every change that can alter what it holds for any input, or users keep reading
what the old code prepared. tests/inputs/test_cache_versions.py fails where its sample files show the change.
"""

import functools
import importlib.metadata
import platform
from typing import NamedTuple

from stoker.version import __version__


class Kind(NamedTuple):
    version: int
    built_from: str | None
    """Whatever makes that kind stale makes this one stale too."""
    libraries: str = ""


KINDS = {
    # The readers in inputs/, which have no entries of their own.
    "inputs": Kind(1, None, "chardet markdown-it-py numpy openpyxl pyarrow python-dateutil"),
    # decide
    "examples": Kind(3, "inputs"),
    "scored": Kind(2, "examples"),
    "decide": Kind(2, "scored"),
    "tokens": Kind(1, "decide", "tokenizers"),
    "vectors": Kind(1, "tokens", "torch transformers"),
    "trees": Kind(1, "decide", "scikit-learn"),
    "boosting": Kind(1, "decide", "scikit-learn scipy"),
    "centroids": Kind(1, "decide", "scikit-learn scipy"),
    "prior": Kind(1, "decide", "scikit-learn scipy"),
    "tfidf": Kind(1, "decide", "scikit-learn scipy"),
    # tag
    "documents": Kind(4, "inputs", "regex"),
    "windows": Kind(1, "documents", "tokenizers"),
    "taught": Kind(1, "windows", "torch transformers"),
    # distill
    "corpus": Kind(1, "inputs", "datasets tokenizers"),
    # music
    "songs": Kind(1, "inputs"),
    "latents": Kind(1, "songs", "torch"),
    "sheets": Kind(1, "songs"),
}


def versions_of(kind: str) -> list[object]:
    if kind not in KINDS:  # no test watches its content, so it lasts for one release
        return [__version__, *versions_of("inputs")]
    version, built_from, libraries = KINDS[kind]
    inherited = versions_of(built_from) if built_from else [platform.python_version()]
    return [*inherited, version, *map(_installed_version, libraries.split())]


@functools.cache
def _installed_version(library: str) -> str | None:
    try:
        return importlib.metadata.version(library)
    except importlib.metadata.PackageNotFoundError:
        return None
