"""The user's own Python objects, named as file.py:name or package.module:name."""

import importlib
import importlib.util
import sys
import traceback
from pathlib import Path
from typing import Any

from stoker.errors import InputError, suggest
from stoker.runs.files import digest_of


def source_file(reference: str) -> Path | None:
    """The file that the reference names, unless it names an installed module."""
    home = reference.rpartition(":")[0]
    return Path(home) if home.endswith(".py") else None


def within(folder: Path, reference: str) -> str:
    return reference if source_file(reference) is None else str(folder / reference)


def import_callable(reference: str) -> Any:
    home, _, name = reference.rpartition(":")
    if not home or not name.isidentifier():
        raise InputError(f'"{reference}" names no Python object. Write file.py:name or package.module:name.')
    file = source_file(reference)
    if file is not None and not file.is_file():
        raise InputError(f"{file}: there is no such file.")
    try:
        module = importlib.import_module(home) if file is None else _run_file(file)
    except Exception as error:
        raise failure(reference, error) from error
    if not callable(found := getattr(module, name, None)):
        known = [key for key, value in vars(module).items() if callable(value)]
        raise InputError(f'{home} has no function or class "{name}". {suggest(name, known)}')
    return found


def _run_file(file: Path) -> Any:
    spec = importlib.util.spec_from_file_location(f"stoker_plugin_{digest_of(str(file.resolve()))}", file)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.append(folder := str(file.resolve().parent))  # for the modules beside it
    try:
        spec.loader.exec_module(module)
    finally:
        sys.path.remove(folder)
    return module


def failure(reference: str, error: Exception) -> InputError:
    """What the user's code raised, with the last of its lines that ran."""
    file = source_file(reference)
    frames = [f for f in traceback.extract_tb(error.__traceback__) if file and f.filename.endswith(file.name)]
    line = f", line {frames[-1].lineno}" if frames else ""
    return InputError(f"{reference}{line} raised {type(error).__name__}: {error}")
