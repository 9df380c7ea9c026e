"""The settings that all recipes share."""

import dataclasses
import functools
import json
import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stoker.engine.settings import Budget, Optim, Runtime, require_count
from stoker.errors import InputError, Say
from stoker.runs.events import Event
from stoker.runs.files import to_json
from stoker.runs.folder import RunFolder

if TYPE_CHECKING:
    from stoker.engine.public import Recipe, Result, Stage
    from stoker.recipes.lineage import Generation, Lineage

ENCODERS = ("encoder", "teacher")
"""The settings that name either a folder or a model on the hub."""


@dataclass(frozen=True)
class TrainConfig:
    val: Path | None = None
    """Validation data. Without it, some of the training data is held out."""
    test: Path | None = None
    """Test data, scored once when the run finishes."""
    seed: int = 0
    """Decides the first weights, the order of the rows and all other randomness in training."""
    steps: int | None = None
    """The number of steps, over all stages."""
    budget: str | None = None
    """A time to finish in, such as 10m. The steps are planned to fit it."""
    init: Path | None = None
    """A run or model folder whose weights this run starts from."""
    new_data: bool = False
    """The model of --init trained on none of these rows, so any of them may be held out."""
    encoding: str | None = None
    """Of files that are not UTF-8, such as cp1252. By default it is detected."""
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
        """The settings that a resume must repeat. Files count by content, and `fit` watches the length."""
        settings = dataclasses.asdict(self)
        settings |= {name: path.resolve().name for name, path in self.paths().items()}
        return {
            k: v
            for k, v in settings.items()
            if k not in ("val", "test", "steps", "budget", "init", "new_data", "encoding", "sheet")
        }


@dataclass(frozen=True)
class Launch:
    """One start of a recipe's run."""

    data: Path
    """The training data."""
    out: Path
    """The run folder."""
    runtime: Runtime = field(default_factory=Runtime)
    """What may change between resumes."""
    extend: bool = False
    """Whether the run may get longer than it was planned."""
    command: Mapping[str, Any] = field(default_factory=dict)
    """What `stoker resume` needs."""
    on_event: Callable[[Event], None] | None = None
    say: Say = lambda note: None
    """Tells the user how their files were read."""
    started: float = field(default_factory=time.monotonic)
    """A budget counts from here."""
    from_the_start: bool = False
    """For a replay that has no checkpoint to start from."""

    def first_weights(self, config: TrainConfig) -> dict[str, Any] | None:
        """Those of --init, read before a folder is made. A run that has begun needs them no more."""
        from stoker.runs.checkpoints import CheckpointStore
        from stoker.runs.model_folder import read_weights

        begun = not self.from_the_start and CheckpointStore(RunFolder(self.out).checkpoints).names()
        return None if config.init is None or begun else read_weights(config.init)

    @property
    def began_in_format(self) -> int:
        """A run goes on with the rows that it began with, so one of format 1 keeps that format's split."""
        return RunFolder(self.out).began_in_format()

    def ancestors(self, config: TrainConfig) -> "Lineage":
        """What the model of --init trained on. A run that has begun has its own record of that."""
        from stoker.recipes.lineage import Lineage, lineage_of

        folder = RunFolder(self.out)
        if folder.has_begun() and folder.trained_rows.exists():
            return Lineage(lineage_of(self.out).generations[:-1])
        if config.init is None:
            return Lineage()
        known = lineage_of(config.init).generations
        if config.new_data:  # it settles only what is not known
            return Lineage(tuple(g for g in known if any(len(own.keys) for own in g.values())))
        return Lineage(known)

    def budget(self, config: TrainConfig, closing_rows: int) -> Budget | None:
        if config.steps is None and config.budget is None:
            return None
        from stoker.engine.public import Device

        if Device.of(self.runtime).precision != "fp32":
            closing_rows *= 2  # they are scored in fp32, as predictions are
        return Budget(config.budget, config.steps, time.monotonic() - self.started, closing_rows)

    def fit(
        self,
        recipe: "Recipe",
        model: Any,
        stages: "Sequence[Stage]",
        config: TrainConfig,
        budget: Budget | None,
        init: Callable[[Any], None] | None = None,
        trained: "Generation | None" = None,
    ) -> "Result":
        """The recipe's own settings, if it has any, join those of `config`.

        `trained` has the keys of the training rows, which no later run and no evaluation will score.
        """
        from stoker.recipes.lineage import Lineage
        from stoker.report.fitting import fit

        recipe = _saving_pictures(recipe, RunFolder(self.out))
        if trained is not None:
            recipe = _recording(recipe, Lineage((*self.ancestors(config).generations, trained)))
        if self.runtime.shard:
            lend = functools.partial(_on_device, runtime=self.runtime)
            recipe = dataclasses.replace(recipe, finish=recipe.finish and lend(recipe.finish))
            stages = [dataclasses.replace(s, task=lend(s.task)) if callable(s.task) else s for s in stages]
            init = init and lend(init)
        record = RunFolder(self.out).read_record()
        recorded = dataclasses.replace(
            recipe, config={**_defining(config, record), **recipe.config}, command=self.command
        )
        stages = _as_begun(stages, recorded, record)
        given: dict[str, Any] = {"runtime": self.runtime, "extend": self.extend, "on_event": self.on_event}
        # A recipe's code is Stoker's own, and a later version has to go on with the run.
        given["changed_code"] = True
        return fit(
            model, stages, self.out, seed=config.seed, budget=budget, init=init, recipe=recorded, **given
        )


def _on_device(work: Callable[..., Any], runtime: Runtime) -> Callable[..., Any]:
    """Sharding leaves the whole model on the host. A recipe's fits on one device, as it predicts there."""
    from stoker.engine.public import Device

    def lent(model: Any, *arguments: Any) -> Any:
        home = next(model.parameters()).device
        try:
            return work(model.to(Device.of(runtime).where), *arguments)
        finally:
            model.to(home)

    return lent


def _saving_pictures(recipe: "Recipe", run: RunFolder) -> "Recipe":
    """Those that `finish` returns go beside model/, as they may show the user's rows."""
    from stoker.report.page import save_pictures

    def finish(model: Any, folder: Path) -> Mapping[str, Any]:
        summary = dict(recipe.finish(model, folder)) if recipe.finish else {}
        if "pictures" in summary:
            save_pictures(run, summary.pop("pictures"))
        return summary

    return dataclasses.replace(recipe, finish=finish)


def _recording(recipe: "Recipe", lineage: "Lineage") -> "Recipe":
    def finish(model: Any, folder: Path) -> Mapping[str, Any]:
        lineage.write_for_model(folder)
        return recipe.finish(model, folder) if recipe.finish else {}

    return dataclasses.replace(recipe, finish=finish, prepare=lambda run: lineage.write(RunFolder(run)))


def _defining(config: TrainConfig, record: Mapping[str, Any] | None) -> dict[str, Any]:
    """As `config.defining`, less the settings that are newer than the run and at their defaults."""
    settings = config.defining()
    if record is None or "config" not in record:
        return settings
    known, defaults = record["config"], {field.name: field.default for field in dataclasses.fields(config)}
    return {k: v for k, v in settings.items() if k in known or k not in defaults or v != defaults[k]}


def _as_begun(
    stages: "Sequence[Stage]", recipe: "Recipe", record: Mapping[str, Any] | None
) -> "Sequence[Stage]":
    """With the run's own optimisers: this version may derive other rates from the same settings."""
    asked = json.loads(to_json({"recipe": recipe.name, "config": recipe.config, "data": recipe.data}))
    if record is None or any(record.get(part) != value for part, value in asked.items()):
        return stages
    try:
        optims = [record["plan"]["stages"][stage.name]["optim"] for stage in stages]
    except KeyError:
        return stages
    return [
        dataclasses.replace(stage, optim=Optim(**optim | {"betas": tuple(optim["betas"])}))
        for stage, optim in zip(stages, optims, strict=True)
    ]


@dataclass(frozen=True)
class Reading:
    """How to read a file for a trained model. A recipe's `Predicting` and `Evaluating` add to it."""

    encoding: str | None = None
    """Of a file that is not UTF-8, such as cp1252. By default it is detected."""
    sheet: str | None = None
    """The sheet to read, of a workbook that has several tables."""


def named_numbers(flag: str, given: Sequence[str], form: str, above: float = -math.inf) -> dict[str, float]:
    """NAME=NUMBER pairs, apart or joined by commas. `form` says how to write one."""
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
