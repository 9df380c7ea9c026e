"""`RecipeSpec`: all that the commands know of a recipe."""

import importlib
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from stoker.errors import InputError, Say
from stoker.kit.config import TrainConfig
from stoker.kit.launch import Launch
from stoker.kit.summary import Summary

if TYPE_CHECKING:
    from stoker.engine.public import Result
    from stoker.kit.jev import Answerer
    from stoker.runs.model_folder import ModelFolder
    from stoker.shipping.graphs import Exported

Config = TypeVar("Config", bound=TrainConfig)
Model = TypeVar("Model")
Options = TypeVar("Options")


@dataclass(frozen=True)
class Predict(Generic[Model, Options]):
    options: type[Options]
    """A frozen dataclass, whose fields become the command's flags."""
    run: Callable[[Model, Path, Path | None, Options, Say], Iterable[str | bytes]]
    """`run(model, input, out, options, say)` gives lines, or pieces of a file that is not text."""


@dataclass(frozen=True)
class Evaluate(Generic[Model, Options]):
    options: type[Options]
    run: Callable[[Model, Path, Options, Say], Summary]
    """`run(model, data, options, say)` scores the model on labelled data."""


@dataclass(frozen=True)
class Generate(Generic[Model, Options]):
    options: type[Options]
    run: Callable[[Model, Options, Path, Path | None], bytes]
    """`run(model, options, out, picture)` gives the file's content."""


@dataclass(frozen=True)
class Service:
    """A loaded model, as `stoker serve` uses it."""

    predict: Callable[..., list[dict[str, Any]]]
    """`predict(inputs, **options)` gives the lines. Its arguments are a stranger's: none may name a file."""
    input: Any
    """The type of one input, such as `str | dict[str, Any]`."""
    options: type | None = None
    """A dataclass of the keyword arguments that a request may have."""
    batchable: Callable[[list[Any]], tuple[Hashable, list[Any]] | None] = lambda inputs: None
    """A key and the inputs to pass. Requests with equal keys share a call, which must give one line an input.
    None for a request whose answer could depend on its neighbours."""
    max_rows: int = 1024
    """The default limit on the inputs of a request."""
    answerer: "Answerer | None" = None
    """For Jev's routes."""


@dataclass(frozen=True)
class Backtest(Generic[Config, Options]):
    options: type[Options]
    settings: "Callable[[ModelFolder, Options], Config]"
    """`settings(model, options)` gives those with which the recipe's `train` runs the backtest."""


@dataclass(frozen=True)
class SplitTexts:
    """The texts that a run's encoder reads."""

    train: Iterable[str]
    val: Sequence[str]
    test: Sequence[str]
    fingerprints: Mapping[str, Any]
    """Those of the data, among what the run gives to `Launch.fit`."""


@dataclass(frozen=True)
class Teaching(Generic[Config]):
    """Lets a finished run teach one with a smaller encoder. The recipe's settings have `teacher`,
    `unlabelled` and `encoder`, and its model a `PretrainedEncoder` as `encoder`."""

    student: "Callable[[Config, Path, ModelFolder], Config]"
    """`student(settings, data, model)`, from those of the teacher, gives settings for the same task."""
    texts: Callable[[Config, Launch], SplitTexts]
    """Reads and splits the data as `train` would."""


@dataclass(frozen=True)
class Demo:
    about: str
    write: Callable[[Path], tuple[Path, dict[str, Any], Path]]
    """Fills a folder. Returns the training data, the settings, and a file to try the model on."""
    then: str = "predict {run} {file}"
    """The command to suggest afterwards."""


@dataclass(frozen=True, kw_only=True)
class RecipeSpec(Generic[Config, Model]):
    """A package registers one in the entry-point group `stoker.recipes`, under the recipe's name."""

    about: str
    config: type[Config]
    """Its fields become the flags of `stoker train`."""
    train: "Callable[[Config, Launch], Result]"
    load: "Callable[[ModelFolder, str], Model]"
    """From a verified model folder and a device's name to what `stoker.load` returns."""
    predict: Predict[Model, Any]
    evaluate: Evaluate[Model, Any] | None = None
    audit: Callable[[Config, Launch, Sequence[str], Callable[[], Model]], list[dict[str, Any]]] | None = None
    """`audit(settings, launch, keep, load)` gives the lines of `stoker audit`, the worst first."""
    generate: Generate[Model, Any] | None = None
    serve: Callable[[Model], Service] | None = None
    backtest: Backtest[Config, Any] | None = None
    demo: Demo | None = None
    teaching: Teaching[Config] | None = None
    teacher_run: Callable[[Config], Path | None] | None = None
    """For a recipe that makes an encoder: the run that the settings name as its teacher, if they do. The
    command then goes on to train that run's recipe with the new encoder."""
    files_named_by: Callable[[Path], Iterable[Path]] | None = None
    """If the training data may be a list of other files: those, which no output may overwrite either."""
    reads_urls: bool = False
    """Whether its data may lie in a bucket. `Path` folds a URL's two slashes, which `Bucket` accepts."""
    presets: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    exports: "Mapping[str, Callable[[ModelFolder, Path], Exported]]" = field(default_factory=dict)
    """By format: "onnx" or "hf"."""
    hf_pipeline: str | None = None
    """The task of its "hf" export, for the model card."""
    never_pushed: Sequence[str] = ()
    """Files of the model folder that hold the user's data, and that the model works without."""
    check_before_push: "Callable[[ModelFolder], None] | None" = None
    """Raises if the folder holds what must not be published."""


class LazyModule:
    """Stands for a module whose functions import it when called, so that `--help` does not wait for torch."""

    def __init__(self, recipe: str, name: str) -> None:
        self._recipe, self._name = recipe, name

    def __getattr__(self, function: str) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            try:
                module = importlib.import_module(f"stoker.recipes.{self._recipe}.{self._name}")
            except ModuleNotFoundError as error:
                install = f'pip install "stoker[{self._recipe}]"'
                raise InputError(f"{self._recipe} needs the module {error.name}. Run: {install}") from error
            return getattr(module, function)(*arguments)

        return call
