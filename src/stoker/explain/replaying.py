"""`replay`: the engine goes to one step again, in a scratch folder, and that step is looked into."""

import contextlib
import dataclasses
import functools
import math
import os
import shutil
import tempfile
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from stoker.engine import opening
from stoker.engine.fit import Call, opened, run_stages
from stoker.engine.identity import describe, differences
from stoker.engine.resuming import Choice
from stoker.engine.run import Run
from stoker.engine.settings import Runtime, require_count
from stoker.engine.step import Stepper
from stoker.engine.task import Stage
from stoker.errors import InputError, StokerError, StokerWarning
from stoker.explain.rows import RowLoss, fault_of, row_losses
from stoker.explain.scripts import Done, instead_of_fit, with_script
from stoker.explain.timeline import Route, Target, find_step, route_to
from stoker.explain.tracing import Fault
from stoker.recipes import RECIPES, recipe_module
from stoker.recipes.config import Launch
from stoker.recipes.recorded import recorded_command
from stoker.runs.checkpoints import CheckpointStore
from stoker.runs.events import Event
from stoker.runs.folder import RunFolder

_MOST_DIFFERENCES = 8


@dataclass(frozen=True)
class Replay:
    """One step of a run, taken again."""

    stage: str
    step: int
    task: str
    """Empty unless the stage has several."""
    checkpoint: str | None
    """That it was rebuilt from. None if from the start of the run."""
    loss: float
    grad_norm: float
    logged: Event
    """The step's event in metrics.jsonl."""
    exact: bool
    """Whether loss and gradient norm are the log's to the last bit, or the step is skipped as it was."""
    fault: Fault | None
    """Where numbers first stop being finite, if the step's loss or gradient is not."""
    rows: list[RowLoss]
    """Those that are not finite come first, then the highest losses. Empty if a row alone has no loss."""


def replay(
    run: str | os.PathLike[str],
    step: int,
    *,
    stage: str | None = None,
    model: nn.Module | None = None,
    stages: Stage | Sequence[Stage] | None = None,
    init: opening.Init | None = None,
    device: str = "auto",
) -> Replay:
    """Rebuild one step from the checkpoint before it, without changing the run.

    Args:
        step: counted from 1 within its stage, as in the log.
        stage: by default one that skipped the step, or else the last that took it.
        model: with `stages` and any `init`, as `fit` got them. It is left with the weights that the step
            began with. A recipe's run needs none of the three.
    """
    replayer = Replayer(RunFolder(run), step, stage, device)
    if model is None or stages is None:
        return replayer.of_recipe()
    listed = [stages] if isinstance(stages, Stage) else list(stages)
    return replayer(Call(model, listed, replayer.folder, 0, Runtime(), init=init))


class Replayer:
    def __init__(
        self,
        folder: RunFolder,
        step: int,
        stage: str | None,
        device: str,
        say: Callable[[str], None] = lambda note: None,
    ) -> None:
        require_count("step", step)
        self.folder, self._record, self._device, self._say = folder, folder.require_record(), device, say
        self._target = find_step(folder, step, stage)

    def of_script(self, script: Path, arguments: Sequence[str]) -> Replay:
        return with_script(script, arguments, self)

    def of_recipe(self) -> Replay:
        if (recipe := self._record["recipe"]) not in RECIPES:
            raise InputError(
                f"{self.folder.path} holds your own model, which only your code can build. "
                "Pass --script SCRIPT.py, or model= and stages= to stoker.replay."
            )
        settings, data, _ = recorded_command(self.folder)
        launch = Launch(data, self.folder.path, _runtime(self._target, self._device))
        return instead_of_fit(
            functools.partial(recipe_module(recipe, "train").train, settings, launch), recipe, self
        )

    def __call__(self, call: Call) -> Replay:
        target, plan = self._target, self._record["plan"]
        _refuse_another_run(call, plan, self.folder)
        route = route_to(self.folder, target)
        start = (
            f"checkpoint {route.checkpoint}"
            if route.checkpoint
            else "the start, as no earlier checkpoint is left"
        )
        self._say(f"Taking {route.steps:,} steps from {start}")
        # The lengths that the run had then, which a budget would work out anew.
        stages = [
            dataclasses.replace(own, steps=target.planned_steps.get(own.name, 1), epochs=None)
            for own in call.stages
        ]
        with contextlib.ExitStack() as stack:
            scratch = RunFolder(stack.enter_context(tempfile.TemporaryDirectory(prefix="stoker-")))
            _borrow_checkpoints(self.folder, scratch, route)
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(target.layout["threads"])
            stack.enter_context(
                warnings.catch_warnings(action="ignore", category=StokerWarning)
            )  # given before
            runtime = _runtime(target, self._device)
            run = stack.enter_context(opened(Call(call.model, stages, scratch, plan["seed"], runtime)))
            return _go_to(run, stages, call.init, target, route)


def _runtime(target: Target, device: str) -> Runtime:
    names = ("precision", "micro_batch", "micro_tokens")
    return Runtime(device, checkpoint_every=1 << 62, **{name: target.layout[name] for name in names})


def _refuse_another_run(call: Call, plan: Mapping[str, Any], folder: RunFolder) -> None:
    now = describe(call.model, call.stages, plan["seed"], None, dict(plan), workers=0)
    changed = [
        str(change)
        for change in differences(plan, now)
        if change.key[0] != "budget" and change.key[2:3] not in (("steps",), ("epochs",), ("guard",))
    ]
    if changed:
        lines = [f"{folder.path} holds a run that was started differently:", *changed[:_MOST_DIFFERENCES]]
        raise InputError(
            "\n".join([*lines, "Replay it with the model, the stages and the data that it had."])
        )


def _borrow_checkpoints(folder: RunFolder, scratch: RunFolder, route: Route) -> None:
    """As links where the system allows it. Pruning never follows a link."""
    names = CheckpointStore(folder.checkpoints).names()
    scratch.checkpoints.mkdir()
    for name in names[names.index(route.checkpoint) :] if route.checkpoint in names else ():
        try:
            (scratch.checkpoints / name).symlink_to(folder.checkpoints / name, target_is_directory=True)
        except OSError:
            shutil.copytree(folder.checkpoints / name, scratch.checkpoints / name)


def _go_to(run: Run, stages: list[Stage], init: opening.Init | None, target: Target, route: Route) -> Replay:
    found: list[Replay] = []

    def before_step(stepper: Stepper) -> None:
        if run.stop.steps_taken == route.steps:
            if (run.stage_name, run.state.stage.progress.step + 1) == (
                target.event["stage"],
                target.event["step"],
            ):
                found.append(_look_into(run, stepper, target.event, route))
            raise Done

    run.before_step = before_step
    resumed = opening.take_up(run, opening.Opening({}, Choice(route.checkpoint, {})), stages)
    with run.logging(), contextlib.suppress(Done):
        run_stages(run, stages, resumed, init)
    if not found:
        raise StokerError(
            "The replay took another way than the run did, so it never came to that step. Replay on the "
            "run's own hardware, with the code that it had."
        )
    return found[0]


def _look_into(run: Run, stepper: Stepper, logged: Event, route: Route) -> Replay:
    state, model = run.state.stage, stepper.replica.model
    weights = {name: tensor.to("cpu", copy=True) for name, tensor in model.state_dict().items()}
    outcome = stepper.step(state)
    model.load_state_dict(weights)
    sound = outcome.verdict == "weightless" or math.isfinite(outcome.loss + outcome.grad_norm)
    fault = None if sound and outcome.verdict != "buffer" else fault_of(stepper, state)
    try:
        rows = row_losses(stepper, state.progress.step)
    except Exception:
        if stepper.tasks[outcome.draw.task].split:
            raise
        rows = []  # the task said that its rows depend on each other
    if logged["event"] == "skip":
        exact = logged["reason"].startswith(outcome.verdict)
    else:
        own = [value if math.isfinite(value) else None for value in (outcome.loss, outcome.grad_norm)]
        exact = own == [logged["loss"], logged["grad_norm"]]
    facts = outcome.loss, outcome.grad_norm, logged, exact, fault, rows
    return Replay(logged["stage"], logged["step"], outcome.draw.task, route.checkpoint, *facts)
