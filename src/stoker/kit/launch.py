"""One start of a recipe's run: what the command gives the recipe, and its way into `fit`."""

import dataclasses
import functools
import json
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stoker.engine.settings import Budget, Optim, Recipe, Runtime
from stoker.errors import Say
from stoker.kit.config import TrainConfig
from stoker.kit.summary import Summary
from stoker.runs.events import Event
from stoker.runs.files import to_json
from stoker.runs.folder import RunFolder
from stoker.runs.scored import write_scored

if TYPE_CHECKING:
    from stoker.engine.public import Device, Result, Stage
    from stoker.kit.lineage import Generation, Lineage
    from stoker.kit.parent import Parent


@dataclass(frozen=True)
class Launch:
    """One start of a recipe's run."""

    recipe: str
    """The name under which the recipe is registered."""
    data: Path
    """The training data."""
    out: Path
    """The run folder."""
    runtime: Runtime = field(default_factory=Runtime)
    """What may change between resumes."""
    extend: bool = False
    """Whether the run may be given more steps or time than it began with."""
    command: Mapping[str, Any] = field(default_factory=dict)
    """What `stoker resume` needs."""
    on_event: Callable[[Event], None] | None = None
    say: Say = lambda note: None
    """Tells the user how their files were read."""
    started: float = field(default_factory=time.monotonic)
    """A budget counts from here."""
    from_the_start: bool = False
    """For a replay that has no checkpoint to start from."""
    fork: tuple[Path, int] | None = None
    """As for `stoker.fit`. The run folder already has the parent's records, as on a resume."""

    def parent(self, config: TrainConfig) -> "Parent | None":
        """What --init names. None once the run has a checkpoint, so that a resume does not need it."""
        from stoker.kit.parent import Parent
        from stoker.runs.checkpoints import CheckpointStore

        folders = RunFolder(self.out), RunFolder(RunFolder(self.out).forking)
        begun = not self.from_the_start and any(CheckpointStore(own.checkpoints).names() for own in folders)
        return None if config.init is None or begun else Parent(config.init, self.recipe)

    def scoring_device(self) -> "Device":
        """The run's device in fp32, in which final scores and predictions are computed."""
        from stoker.engine.public import Device

        return Device.of(dataclasses.replace(self.runtime, precision="fp32"))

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
        if config.new_data:  # it overrides only generations that list no rows
            return Lineage(tuple(g for g in known if any(len(own.keys) for own in g.values())))
        return Lineage(known)

    def fit(
        self,
        model: Any,
        stages: "Sequence[Stage]",
        config: TrainConfig,
        finish: Callable[[Any, Path], Summary],
        fingerprints: Mapping[str, Any],
        trained: "Generation | None" = None,
        *,
        closing_rows: int = 0,
        closing_seconds: float = 0,
        settings: Mapping[str, Any] | None = None,
        init: Callable[[Any], None] | None = None,
        prepare: Callable[[Path], None] | None = None,
        keeps: str = "",
        teacher: Path | None = None,
        changed_code: bool = False,
    ) -> "Result":
        """Train or resume, under the --steps or --budget of `config`.

        Args:
            finish: `finish(model, folder)` adds files to the model folder, and scores the model.
            fingerprints: of the data. A resume with others is refused.
            trained: the keys of the training rows, which no later run or evaluation will score.
            closing_rows: the rows that `finish` scores, to leave time for under a budget.
            closing_seconds: further time to leave for `finish`, up to half of the budget.
            settings: what a resume must repeat, beside the fields of `config`.
            init: as for `stoker.fit`.
            prepare: as for `stoker.Recipe`.
            keeps: as for `stoker.Recipe`.
            teacher: a run of the same recipe, which is a baseline if it was scored on the same rows.
            changed_code: as for `stoker.fit`. A resumed run then also keeps its own optimiser settings.
        """
        from stoker.kit.lineage import Lineage
        from stoker.kit.registry import BUILT_IN
        from stoker.kit.taught import beside_teacher
        from stoker.report.fitting import fit
        from stoker.report.page import save_pictures

        run, record = RunFolder(self.out), RunFolder(self.out).read_record()
        lineage = None if trained is None else Lineage((*self.ancestors(config).generations, trained))
        stages = [config.applied_to(stage) for stage in stages]
        if self.runtime.shard:
            on_device = functools.partial(_on_device, runtime=self.runtime)
            stages = [
                dataclasses.replace(s, task=on_device(s.task)) if callable(s.task) else s for s in stages
            ]
            finish, init = on_device(finish), init and on_device(init)

        def prepare_run(folder: Path) -> None:
            if lineage is not None:
                lineage.write(run)
            if prepare is not None:
                prepare(folder)

        def finish_run(model: Any, folder: Path) -> dict[str, Any]:
            if lineage is not None:
                lineage.write_for_model(folder)
            summary = finish(model, folder)
            save_pictures(run, summary.pictures)
            if summary.rows is not None:
                write_scored(run.scored, summary.rows())
            if teacher is not None:
                summary = beside_teacher(summary, run, sum(p.numel() for p in model.parameters()), teacher)
            return summary.as_json()

        settings = {**_defining(config, record), **(settings or {})}
        recipe = Recipe(self.recipe, settings, fingerprints, self.command, finish_run, keeps, prepare_run)
        # Stoker's own recipes promise to resume the runs of earlier versions.
        changed_code = changed_code or self.recipe in BUILT_IN
        return fit(
            model,
            _with_recorded_optims(stages, recipe, record) if changed_code else stages,
            self.out,
            seed=config.seed,
            runtime=self.runtime,
            budget=self._budget(config, closing_rows, closing_seconds),
            init=init,
            fork=self.fork,
            extend=self.extend,
            changed_code=changed_code,
            on_event=self.on_event,
            recipe=recipe,
        )

    def _budget(self, config: TrainConfig, closing_rows: int, closing_seconds: float) -> Budget | None:
        from stoker.engine.public import Device

        if config.steps is None and config.budget is None:
            return None
        if Device.of(self.runtime).precision != "fp32":
            closing_rows *= 2  # they are scored in fp32, as predictions are
        budget = Budget(config.budget, config.steps, closing_rows=closing_rows)
        reserved = min(closing_seconds, (budget.seconds or 0) / 2)
        return dataclasses.replace(budget, spent=time.monotonic() - self.started + reserved)


def _on_device(work: Callable[..., Any], runtime: Runtime) -> Callable[..., Any]:
    """Sharding leaves the whole model on the host: move it to one device for the time of the call."""
    from stoker.engine.public import Device

    def moved(model: Any, *arguments: Any) -> Any:
        home = next(model.parameters()).device
        try:
            return work(model.to(Device.of(runtime).where), *arguments)
        finally:
            model.to(home)

    return moved


def _defining(config: TrainConfig, record: Mapping[str, Any] | None) -> dict[str, Any]:
    """As `config.defining`, less the settings that are newer than the run and at their defaults."""
    settings = config.defining()
    if record is None or "config" not in record:
        return settings
    known, defaults = record["config"], {field.name: field.default for field in dataclasses.fields(config)}
    return {k: v for k, v in settings.items() if k in known or k not in defaults or v != defaults[k]}


def _with_recorded_optims(
    stages: "Sequence[Stage]", recipe: Recipe, record: Mapping[str, Any] | None
) -> "Sequence[Stage]":
    """This version may derive other learning rates from the same settings than the run began with."""
    asked = json.loads(to_json({"recipe": recipe.name, "config": recipe.config, "data": recipe.data}))
    if record is None or any(record.get(part) != value for part, value in asked.items()):
        return stages
    try:
        optims = [record["plan"]["stages"][stage.name]["optim"] for stage in stages]
    except KeyError:
        return stages
    return [
        dataclasses.replace(stage, optim=Optim(**optim | {"betas": tuple(optim["betas"])}))
        if not any(isinstance(optim[name], dict) for name in ("kind", "schedule"))  # a function's record
        else stage
        for stage, optim in zip(stages, optims, strict=True)
    ]
