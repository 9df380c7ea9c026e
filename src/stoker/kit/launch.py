"""One start of a recipe's run: what the command gives the recipe, and its way into `fit`."""

import dataclasses
import functools
import json
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stoker.engine.settings import Budget, Optim, Runtime
from stoker.errors import Say
from stoker.kit.config import TrainConfig
from stoker.runs.events import Event
from stoker.runs.files import to_json
from stoker.runs.folder import RunFolder

if TYPE_CHECKING:
    from stoker.engine.public import Recipe, Result, Stage
    from stoker.kit.lineage import Generation, Lineage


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
        from stoker.kit.lineage import Lineage, lineage_of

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
        from stoker.kit.lineage import Lineage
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
