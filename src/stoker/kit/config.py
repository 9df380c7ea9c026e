"""The settings that all recipes share."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from inspect import get_annotations
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stoker.engine.settings import Budget, LearningRate, Optim, Schedule, Select, require_count
from stoker.errors import InputError

if TYPE_CHECKING:
    from stoker.engine.public import Stage

_OF_OPTIM = ("lr", "weight_decay", "warmup", "schedule", "clip", "average")
ENCODERS = ("encoder", "teacher")
"""The settings that name either a folder or a model on the hub."""


@dataclass(frozen=True)
class TrainConfig:
    val: Path | None = None
    """Validation data. Without it, some of the training data is held out."""
    test: Path | None = None
    """Test data, scored once when the run finishes."""
    seed: int = 0
    """Seeds the initial weights, the order of the rows and all other randomness in training."""
    steps: int | None = None
    """The number of steps, over all stages."""
    budget: str | None = None
    """A time to finish in, such as 10m. The number of steps is chosen to fit it."""
    lr: LearningRate | None = None
    """The peak learning rate, or auto to choose it by short trials."""
    batch_size: int | None = None
    """Rows per step."""
    weight_decay: float | None = None
    """The decoupled weight decay of the weight matrices."""
    warmup: float | None = None
    """The learning-rate warm-up of each stage: a fraction of it if below 1, else a number of steps."""
    schedule: Schedule | None = None
    """The learning-rate schedule after warm-up."""
    clip: float | None = None
    """Clip the gradient norm to this."""
    eval_every: int | None = None
    """Steps between evaluations."""
    patience: int | None = None
    """Stop a stage after this many evaluations without improvement."""
    average: float | None = None
    """Evaluate and keep an exponential moving average of the weights, with a decay such as 0.999."""
    init: Path | None = None
    """A run or model folder whose weights this run starts from."""
    new_data: bool = False
    """The model of --init trained on none of these rows, so any of them may be held out."""
    encoding: str | None = None
    """The encoding of files that are not UTF-8, such as cp1252. By default it is detected."""
    sheet: str | None = None
    """The sheet to read, of a workbook that has several tables."""

    def __post_init__(self) -> None:
        require_count("seed", self.seed, least=0)
        if self.steps is not None and self.budget is not None:
            raise InputError("Give either --steps or --budget, not both.")
        if self.steps is not None and self.steps < 1:
            raise InputError(f"--steps {self.steps} would take no step.")
        if self.budget is not None:
            Budget(self.budget)
        Optim(**self._given(_OF_OPTIM))
        for name in ("batch_size", "eval_every", "patience"):
            require_count(name, getattr(self, name))

    def _given(self, names: Sequence[str]) -> dict[str, Any]:
        """Without those that a recipe declares again, as it then applies them itself."""
        own = {
            name for kind in type(self).__mro__ if kind is not TrainConfig for name in get_annotations(kind)
        }
        return {
            name: getattr(self, name) for name in names if name not in own and getattr(self, name) is not None
        }

    def applied_to(self, stage: "Stage") -> "Stage":
        """With the usual flags, where they were given, in place of the recipe's defaults."""
        changes = self._given(["batch_size", "eval_every"])
        if patience := self._given(["patience"]):
            changes["select"] = dataclasses.replace(stage.selection or Select(), **patience)
        return dataclasses.replace(
            stage, optim=dataclasses.replace(stage.optim, **self._given(_OF_OPTIM)), **changes
        )

    def stage_steps(self, default: float, at_least: int = 1, *, fills_budget: bool = False) -> int | None:
        """For `Stage.steps`. --steps replaces the default; --budget only lowers it, unless `fills_budget`."""
        if self.steps is not None or (self.budget is not None and fills_budget):
            return None
        return max(at_least, math.ceil(default))

    def split_paths(self, train: Path) -> dict[str, Path]:
        """The splits that were given, the training data first."""
        given = {"train": train, "val": self.val, "test": self.test}
        return {name: path for name, path in given.items() if path}

    def paths(self) -> dict[str, Path]:
        """The settings that name a file or a folder, as an encoder may."""
        found = {name: value for name, value in vars(self).items() if isinstance(value, Path)}
        for name in ENCODERS:
            if isinstance(value := getattr(self, name, None), str) and value:
                folder = Path(value)
                found |= {name: folder} if folder.is_absolute() or (folder / "config.json").exists() else {}
        return found

    def defining(self) -> dict[str, Any]:
        """The settings that a resume must repeat. Data is checked by fingerprint, the length by `fit`."""
        settings = dataclasses.asdict(self)
        settings |= {name: path.resolve().name for name, path in self.paths().items()}
        return {
            k: v
            for k, v in settings.items()
            if k not in ("val", "test", "steps", "budget", "init", "new_data", "encoding", "sheet")
        }


@dataclass(frozen=True)
class Reading:
    """How to read a file for a trained model. A recipe's `Predicting` and `Evaluating` add to it."""

    encoding: str | None = None
    """The encoding of a file that is not UTF-8, such as cp1252. By default it is detected."""
    sheet: str | None = None
    """The sheet to read, of a workbook that has several tables."""


@dataclass(frozen=True)
class Keeping(Reading):
    keep: tuple[str, ...] = ()
    """Columns of the input to carry along into the output, such as an id."""


def named_numbers(flag: str, given: Sequence[str], form: str, above: float = -math.inf) -> dict[str, float]:
    """NAME=NUMBER pairs, as separate arguments or joined by commas. `form` shows one, for errors."""
    numbers: dict[str, float] = {}
    for pair in (pair for text in given for pair in text.split(",")):
        name, _, spelt = (part.strip() for part in pair.rpartition("="))
        try:
            number = float(spelt)
        except ValueError:
            number = math.nan
        if not name or name in numbers or not above < number < math.inf:
            raise InputError(f'{flag}: write "{pair}" as {form}.')
        numbers[name] = number
    return numbers
