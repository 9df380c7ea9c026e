"""The commands that use a trained model: predict and evaluate."""

import contextlib
import json
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, Literal, TextIO

import tyro

from stoker.cli.progress import say
from stoker.cli.scores import format_scores
from stoker.errors import InputError
from stoker.recipes import load
from stoker.recipes.config import Reading
from stoker.runs.files import to_json


@dataclass(frozen=True)
class _Use:
    run: tyro.conf.Positional[Path]
    """A run or model folder."""
    input: tyro.conf.Positional[Path]
    """The rows; - reads standard input."""
    device: str = "auto"
    """cpu, mps, cuda or cuda:N."""
    encoding: str | None = None
    """Of a file that is not UTF-8, such as cp1252. By default it is detected."""
    decimal: Literal["point", "comma"] | None = None
    """The decimal mark, where the numbers leave it in doubt."""

    def open(self) -> tuple[ModuleType, Any, Reading]:
        if str(self.input) != "-" and not self.input.exists():
            raise InputError(f"{self.input}: there is no such file.")
        predictor = load(self.run, self.device)
        return sys.modules[type(predictor).__module__], predictor, Reading(self.encoding, self.decimal, say)


@dataclass(frozen=True)
class _Predict(_Use):
    """Write one JSON line for each row of the input, in its order."""

    out: Path | None = None
    """A file to write, in place of standard output."""


@dataclass(frozen=True)
class _Evaluate(_Use):
    """Score a model on labelled data."""

    json: bool = False
    """Print the scores as JSON."""


def predict(arguments: list[str]) -> None:
    parsed = tyro.cli(_Predict, args=arguments, prog="stoker predict")
    if parsed.out is not None and parsed.out.resolve() == parsed.input.resolve():
        raise InputError(f"--out {parsed.out} would overwrite the input. Choose another file.")
    recipe, predictor, reading = parsed.open()
    with _output(parsed.out) as output:
        for answer in recipe.predict_file(predictor, parsed.input, reading):
            output.write(json.dumps(answer) + "\n")


@contextlib.contextmanager
def _output(path: Path | None) -> Iterator[TextIO]:
    """A file gets its name only once it is complete, so that a failure leaves the old one alone."""
    if path is None:
        yield sys.stdout
        return
    if path.is_dir():
        raise InputError(f"--out {path} is a folder. Name a file.")
    special = path.exists() and not path.is_file()  # a pipe, or /dev/null
    target = path if special else path.resolve()
    partial = path if special else target.with_name(f".{target.name}.{os.getpid()}.partial")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("w", encoding="utf-8", newline="\n") as file:
            yield file
        if not special:
            partial.replace(target)
    except OSError as error:
        raise InputError(f"{path} cannot be written ({error.strerror}). Choose another --out.") from error
    finally:
        if not special:
            with contextlib.suppress(OSError):
                partial.unlink()


def evaluate(arguments: list[str]) -> None:
    parsed = tyro.cli(_Evaluate, args=arguments, prog="stoker evaluate")
    recipe, predictor, reading = parsed.open()
    scores = recipe.evaluate_file(predictor, parsed.input, reading)
    print(to_json(scores, indent=2) if parsed.json else format_scores(scores))
