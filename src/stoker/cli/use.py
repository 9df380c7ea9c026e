"""The commands that use a trained model: predict, evaluate and generate."""

import contextlib
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field, make_dataclass
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any, TextIO

import tyro

from stoker.cli.overwriting import refuse_overwriting
from stoker.cli.progress import say
from stoker.errors import InputError
from stoker.recipes import load, recipe_module
from stoker.recipes.config import Reading
from stoker.recipes.music.config import Generating
from stoker.report.scores import format_scores
from stoker.runs.files import Damaged, read_json, replacing, to_json, writing
from stoker.shipping.hub import located


@dataclass(frozen=True)
class _Use:
    run: tyro.conf.Positional[Path]
    """A run or model folder, or a model's name on the hub."""
    input: tyro.conf.Positional[Path]
    """The data; - reads standard input."""
    device: str = "auto"
    """cpu, mps, cuda or cuda:N."""
    trust_code: bool = False
    """Run the Python code that the model's author gave it, if it has any."""

    def open(self) -> tuple[ModuleType, Any]:
        if str(self.input) != "-" and not self.input.exists():
            raise InputError(f"{self.input}: there is no such file.")
        folder = located(self.run)
        predictor = load(folder, self.device, trust_code=self.trust_code)
        return recipe_module(str(_recipe_of(str(folder))), "predict"), predictor


@dataclass(frozen=True)
class _Predict(_Use):
    """Write one JSON line for each row of the input, in order. After RUN, --help lists its own flags too."""

    out: Path | None = None
    """A file to write, in place of standard output. One that ends in .csv, .tsv or .parquet gets a table."""


@dataclass(frozen=True)
class _Evaluate(_Use):
    """Score a model on labelled data."""

    json: bool = False
    """Print the scores as JSON."""


@dataclass(frozen=True)
class _Generate:
    """Write a new song with a music model."""

    run: tyro.conf.Positional[Path]
    """A run or model folder."""
    out: Path
    """The MIDI file to write."""
    picture: Path | None = None
    """Also draw the piano roll, as PNG, SVG or PDF."""
    device: str = "auto"
    """cpu, mps, cuda or cuda:N."""
    options: Annotated[Generating, tyro.conf.arg(name="")] = field(default_factory=Generating)


def _parse(command: type, options_name: str, arguments: list[str]) -> Any:
    """The command's own flags, and under `options` those of the recipe whose model is named."""
    prog, about = f"stoker {command.__name__[1:].lower()}", command.__doc__
    recipe = next(filter(None, map(_recipe_of, arguments)), None)
    if recipe is None:  # perhaps a name on the hub
        run = next(iter(arguments), "-")
        if run.startswith("-"):
            run = tyro.cli(command, args=arguments, prog=prog, description=about, return_unknown_args=True)[
                0
            ].run
        recipe = _recipe_of(str(located(run)))
    options = getattr(recipe_module(recipe, "config"), options_name) if recipe else Reading
    flat = Annotated[options, tyro.conf.arg(name="")]  # type: ignore[valid-type]
    whole = make_dataclass(
        "Use", [("options", flat, field(default=options()))], bases=(command,), frozen=True
    )
    if recipe is None:  # its flags cannot be judged, and opening the folder will say what is wrong
        return tyro.cli(whole, args=arguments, prog=prog, description=about, return_unknown_args=True)[0]
    return tyro.cli(whole, args=arguments, prog=prog, description=about)


def _recipe_of(argument: str) -> str | None:
    for name in ("stoker.json", "model/stoker.json"):
        with contextlib.suppress(Damaged):
            return read_json(Path(argument).expanduser() / name).get("recipe")
    return None


def predict(arguments: list[str]) -> None:
    parsed = _parse(_Predict, "Predicting", arguments)
    _spare_inputs(parsed, {"the input": parsed.input})
    recipe, predictor = parsed.open()
    with _output(parsed.out) as output:
        for line in recipe.predict_file(predictor, parsed.input, parsed.out, parsed.options, say):
            if isinstance(line, bytes):  # a piece of a file that is not text
                output.buffer.write(line)
            else:
                output.write(line + "\n")


def _spare_inputs(parsed: Any, inputs: dict[str, Path]) -> None:
    given = {name: path for name, path in vars(parsed.options).items() if isinstance(path, Path)}
    picture = given.pop("picture", None) or getattr(parsed, "picture", None)
    inputs = inputs | {f"the {name}": path for name, path in given.items()}
    refuse_overwriting("--out", parsed.out, parsed.run, inputs)
    refuse_overwriting("--picture", picture, parsed.run, inputs)
    if picture and parsed.out and picture.resolve() == parsed.out.resolve():
        raise InputError(f"--out and --picture both name {picture}. Give each its own file.")


@contextlib.contextmanager
def _output(path: Path | None) -> Iterator[TextIO]:
    """A file gets its name only once it is complete, so that a failure leaves the old one alone."""
    if path is None:
        yield sys.stdout
        return
    if path.is_dir():
        raise InputError(f"--out {path} is a folder. Name a file.")
    with contextlib.ExitStack() as stack:
        try:
            if path.is_file() or not path.exists():  # and not a pipe, or /dev/null
                path.resolve().parent.mkdir(parents=True, exist_ok=True)
                partial = stack.enter_context(replacing(path.resolve()))
            else:
                partial = path
                stack.enter_context(writing(path))
            file = stack.enter_context(partial.open("w", encoding="utf-8", newline="\n"))
        except OSError as error:
            raise InputError(f"{path} cannot be written ({error.strerror}). Choose another --out.") from error
        yield file


def evaluate(arguments: list[str]) -> None:
    parsed = _parse(_Evaluate, "Evaluating", arguments)
    recipe, predictor = parsed.open()
    scores = recipe.evaluate_file(predictor, parsed.input, parsed.options, say)
    print(to_json(scores, indent=2) if parsed.json else format_scores(scores))


def generate(arguments: list[str]) -> None:
    parsed = tyro.cli(_Generate, args=arguments, prog="stoker generate")
    _spare_inputs(parsed, {})
    if (recipe := _recipe_of(str(located(parsed.run)))) not in (None, "music"):
        raise InputError(f"{parsed.run} holds a {recipe} model, and only a music model generates.")
    predictor = load(parsed.run, parsed.device)
    song = recipe_module("music", "predict").generate_file(predictor, parsed.options, parsed.picture)
    with _output(parsed.out) as output:
        output.buffer.write(song)
