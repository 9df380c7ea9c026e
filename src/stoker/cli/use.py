"""The commands that use a trained model: predict, evaluate and generate."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, make_dataclass
from pathlib import Path
from typing import Annotated, Any, TextIO

import tyro

from stoker.cli.overwriting import refuse_overwriting
from stoker.cli.progress import say
from stoker.errors import InputError
from stoker.kit.config import Reading
from stoker.kit.outputs import written
from stoker.kit.registry import find_recipe, load
from stoker.report.scores import format_scores
from stoker.runs.buckets import is_url, refuse_url
from stoker.runs.files import Damaged, read_json, replacing, to_json, writing
from stoker.runs.mirror.reader import Part, fetched_run
from stoker.shipping.hub import located


@dataclass(frozen=True)
class _Use:
    run: tyro.conf.Positional[Path]
    """A run or model folder, a run's URL, or a model's name on the hub."""
    input: tyro.conf.Positional[Path]
    """The data; - reads standard input."""
    device: str = "auto"
    """cpu, mps, cuda or cuda:N."""
    trust_code: bool = False
    """Run the Python code that the model's author gave it, if it has any."""

    def load(self, *parts: Part) -> Any:
        refuse_url(self.input)
        if str(self.input) != "-" and not self.input.exists():
            raise InputError(f"{self.input}: there is no such file.")
        return load(_model_of(self.run, *parts), self.device, trust_code=self.trust_code)


@dataclass(frozen=True)
class _Predict(_Use):
    """Write one JSON line for each row of the input, in order. After RUN, --help lists its own flags too."""

    out: Path | None = None
    """A file to write, in place of standard output. A .csv, .tsv, .xlsx or .parquet gets a table."""


@dataclass(frozen=True)
class _Evaluate(_Use):
    """Score a model on labelled data."""

    json: bool = False
    """Print the scores as JSON."""
    out: Path | None = None
    """Also write each row with its answer, prediction and loss: a table as for predict, or JSON Lines."""


@dataclass(frozen=True)
class _Generate:
    """Write a new song with a music model."""

    run: tyro.conf.Positional[Path]
    """A run or model folder, or a run's URL."""
    out: Path
    """The file to write: MIDI, or sound if it ends in .wav."""
    picture: Path | None = None
    """Also draw the piano roll, as PNG, SVG or PDF."""
    device: str = "auto"
    """cpu, mps, cuda or cuda:N."""


def _model_of(run: Path, *parts: Part) -> Path:
    if not is_url(run):
        return run
    folder = fetched_run(run, "model", *parts)
    return folder.path if _recipe_of(str(folder.path)) else run  # for `load` to say what is wrong with it


def _parse(command: type, arguments: list[str], usual_recipe: str | None = None) -> tuple[Any, Any]:
    """The flags, with the recipe's under `options`; and the recipe's function for the command."""
    name = command.__name__[1:].lower()
    cli = functools.partial(tyro.cli, args=arguments, prog=f"stoker {name}", description=command.__doc__)
    recipe = next(filter(None, map(_recipe_of, arguments)), None)
    if recipe is None and arguments[:1] not in (["-h"], ["--help"]):  # perhaps a name on the hub
        run = next(iter(arguments), "-")
        run = cli(command, return_unknown_args=True)[0].run if run.startswith("-") else run
        recipe = _recipe_of(str(_model_of(located(run))))
    known = recipe or usual_recipe
    action = getattr(find_recipe(known), name) if known else None
    if recipe and action is None:
        only = f"only a {usual_recipe} model {name}s" if usual_recipe else f"its recipe cannot {name}"
        raise InputError(f"That run holds a {recipe} model, and {only}.")
    options = action.options if action else Reading
    flat = Annotated[options, tyro.conf.arg(name="")]  # type: ignore[valid-type]
    whole = make_dataclass(
        "Use", [("options", flat, field(default=options()))], bases=(command,), frozen=True
    )
    if action is None:  # its flags cannot be judged, and loading the model will say what is wrong
        return cli(whole, return_unknown_args=True)[0], None
    return cli(whole), action.run


def _recipe_of(argument: str) -> str | None:
    for name in ("stoker.json", "model/stoker.json"):
        with contextlib.suppress(Damaged):
            return read_json(Path(argument).expanduser() / name).get("recipe")
    return None


def predict(arguments: list[str]) -> None:
    parsed, run = _parse(_Predict, arguments)
    _spare_inputs(parsed, {"the input": parsed.input})
    predictor = parsed.load()
    write_out(parsed.out, lambda: run(predictor, parsed.input, parsed.out, parsed.options, say))


def write_out(path: Path | None, work: Callable[[], Iterable[str | bytes]]) -> None:
    """The `work` begins once the file is known to be writable."""
    with _output(path) as output:
        for line in work():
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
    parsed, run = _parse(_Evaluate, arguments)
    _spare_inputs(parsed, {"the input": parsed.input})
    summary = run(parsed.load("records"), parsed.input, parsed.options, say)
    print(to_json(summary.as_json(), indent=2) if parsed.json else format_scores(summary.as_json()))
    if parsed.out is not None:
        if summary.rows is None:
            raise InputError("This recipe's scores are not by row, so there is nothing for --out. Drop it.")
        write_out(parsed.out, lambda: written((row.line for row in summary.rows()), parsed.out))


def generate(arguments: list[str]) -> None:
    parsed, run = _parse(_Generate, arguments, usual_recipe="music")
    _spare_inputs(parsed, {})
    song = run(load(_model_of(parsed.run), parsed.device), parsed.options, parsed.out, parsed.picture)
    with _output(parsed.out) as output:
        output.buffer.write(song)
