"""`replay`: the engine goes to one step again, in a scratch folder, and that step is looked into."""

import contextlib
import dataclasses
import functools
import math
import os
import shutil
import tempfile
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from stoker.engine.fork.point import identity_of
from stoker.engine.resume.identity import describe, plan_differences
from stoker.engine.resume.open_run import initialize
from stoker.engine.run import Call, Init, Run, locked_run
from stoker.engine.settings import Runtime, require_count
from stoker.engine.stage import run_stages
from stoker.engine.state import TrainState
from stoker.engine.step import Gradients, Stepper
from stoker.engine.task import Stage
from stoker.errors import InputError, Say, StokerError, StokerWarning, one_line
from stoker.explain.rows import RowLoss, fault_of, row_losses
from stoker.explain.scripts import Done, instead_of_fit
from stoker.explain.timeline import Route, Target, find_step, route_to
from stoker.explain.tracing import Fault
from stoker.kit.launch import Launch
from stoker.kit.recorded import recorded_command
from stoker.kit.registry import find_recipe
from stoker.runs.checkpoints import CheckpointStore
from stoker.runs.events import Event, located_events
from stoker.runs.folder import RunFolder
from stoker.runs.mirror.reader import fetched_run

_MOST_DIFFERENCES = 8


@dataclass(frozen=True)
class Replay:
    """One step of a run, taken again."""

    stage: str
    step: int
    task: str
    """Empty unless the stage has several."""
    checkpoint: str | None
    """The one that the replay started from; None for the start of the run."""
    loss: float
    grad_norm: float
    logged: Event
    """The step's event in metrics.jsonl."""
    exact: bool
    """Whether loss and gradient norm are the log's to the last bit, or the step fails as it did."""
    doubts: list[str]
    """What is known to differ from the run, if the replay is not exact."""
    fault: Fault | None
    """Where numbers first stop being finite, if the step's loss or gradient is not."""
    rows: list[RowLoss]
    """Those that raise or are not finite come first, then the highest losses. Empty if none has a loss."""
    error: str | None = None
    """What the step raises, if it does."""


def replay(
    run: str | os.PathLike[str],
    step: int,
    *,
    stage: str | None = None,
    model: nn.Module | None = None,
    stages: Stage | Sequence[Stage] | None = None,
    init: Init | None = None,
    device: str = "auto",
) -> Replay:
    """Rebuild one step from the checkpoint before it, without changing the run.

    Args:
        step: counted from 1 within its stage, as in the log.
        stage: by default one that skipped the step or raised in it, or else the last that took it.
        model: with `stages` and any `init`, as `fit` got them. It gets its own weights back at the end.
            A recipe's run needs none of the three.
    """
    replayer = Replayer(fetched_run(run, "all"), step, stage, device)
    if model is None or stages is None:
        return replayer.of_recipe()
    listed = [stages] if isinstance(stages, Stage) else list(stages)
    with TrainState(model).undone():
        return replayer(Call(model, listed, replayer.folder, 0, Runtime(), init=init))


class Replayer:
    def __init__(
        self,
        folder: RunFolder,
        step: int,
        stage: str | None,
        device: str,
        say: Say = lambda note: None,
    ) -> None:
        require_count("step", step)
        self.folder, self._record, self._device, self._say = folder, folder.require_record(), device, say
        self._target = find_step(folder, step, stage)
        forks = (at for at, event in located_events(folder.log) if event["event"] == "fork")
        if "fork" in self._record and self._target.offset < max(forks, default=0):
            raise InputError(f"That step was taken by {self._record['fork']['run']}. Replay it there.")

    def of_recipe(self) -> Replay:
        recipe = self._record["recipe"]
        if "settings" not in self._record["command"]:
            raise InputError(
                f"{self.folder.path} holds your own model, which only your code can build. "
                "Pass --script SCRIPT.py, or model= and stages= to stoker.replay."
            )
        settings, data, _ = recorded_command(self.folder)
        anew = route_to(self.folder, self._target).checkpoint is None
        launch = Launch(
            recipe, data, self.folder.path, _runtime(self._target, self._device), from_the_start=anew
        )
        return instead_of_fit(functools.partial(find_recipe(recipe).train, settings, launch), recipe, self)

    def __call__(self, call: Call) -> Replay:
        route = route_to(self.folder, self._target)
        start = (
            f"checkpoint {route.checkpoint}"
            if route.checkpoint
            else "the start, as no earlier checkpoint is left"
        )
        with scratch_run(self.folder, call, self._target, route.checkpoint, self._device) as run:
            self._say(f"Taking {route.steps:,} steps from {start}")
            return _go_to(run, self._target, route)


def is_another_run(folder: RunFolder, call: Call) -> bool:
    """Whether a script's call is for some other run that has finished, and so will train nothing."""
    is_finished = (call.folder.read_summary() or {}).get("status") == "finished"
    return is_finished and identity_of(folder) != identity_of(call.folder)


@contextlib.contextmanager
def scratch_run(
    folder: RunFolder, call: Call, target: Target, checkpoint: str | None, device: str
) -> Iterator[Run]:
    """The run as it was set up at the `target`, in a folder that has that checkpoint and those before it."""
    record = folder.require_record()
    _refuse_another_run(call, record["plan"], folder)
    # The lengths that the run had then, which a budget would work out anew.
    stages = [
        dataclasses.replace(own, steps=target.planned_steps.get(own.name, 1), epochs=None, watch=None)
        for own in call.stages
    ]
    with contextlib.ExitStack() as stack:
        scratch = RunFolder(stack.enter_context(tempfile.TemporaryDirectory(prefix="stoker-")))
        _borrow_checkpoints(folder, scratch, checkpoint)
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(target.layout["threads"])
        # The run gave its warnings when it took these steps.
        stack.enter_context(warnings.catch_warnings(action="ignore", category=StokerWarning))
        seed, runtime = record["plan"]["seed"], _runtime(target, device)
        run = stack.enter_context(
            locked_run(Call(call.model, stages, scratch, seed, runtime, init=call.init))
        )
        run.checkpoints.frozen.adopt(record)
        yield run


def _runtime(target: Target, device: str) -> Runtime:
    names = ("precision", "micro_batch", "micro_tokens")
    return Runtime(device, checkpoint_every=1 << 62, **{name: target.layout[name] for name in names})


def _refuse_another_run(call: Call, plan: Mapping[str, Any], folder: RunFolder) -> None:
    now = describe(call.model, call.stages, plan["seed"], None, dict(plan), workers=0)
    changed = [
        str(change)
        for change in plan_differences(dict(plan), now)
        if change.key[0] != "budget" and change.key[2:3] not in (("steps",), ("epochs",), ("guard",))
    ]
    if changed:
        lines = [f"{folder.path} holds a run that was started differently:", *changed[:_MOST_DIFFERENCES]]
        raise InputError("\n".join([*lines, "Give it the model, the stages and the data that it had."]))


def _borrow_checkpoints(folder: RunFolder, scratch: RunFolder, newest: str | None) -> None:
    """As links where the system allows it. Pruning never follows a link."""
    names = CheckpointStore(folder.checkpoints).names()
    scratch.checkpoints.mkdir()
    for name in names[names.index(newest) :] if newest in names else ():
        try:
            (scratch.checkpoints / name).symlink_to(folder.checkpoints / name, target_is_directory=True)
        except OSError:
            shutil.copytree(folder.checkpoints / name, scratch.checkpoints / name)
    scratch.frozen.mkdir()
    for file in folder.frozen.glob("*.safetensors"):
        try:
            (scratch.frozen / file.name).symlink_to(file)
        except OSError:
            shutil.copy(file, scratch.frozen)


def _go_to(run: Run, target: Target, route: Route) -> Replay:
    found: list[Replay] = []

    def before_step(stepper: Stepper) -> None:
        if run.stop.steps_taken == route.steps and not run.state.done:
            if (run.stage.name, run.state.position.step + 1) == (target.event["stage"], target.event["step"]):
                found.append(_look_into(run, stepper, target, route))
            raise Done

    def compare_start(event: Event) -> None:
        if event["event"] == "train" and route.first is not None:
            run.events.on_event = None
            if not math.isclose(event["loss"], route.first["loss"] or event["loss"], rel_tol=0.01):
                raise InputError(
                    "No checkpoint before that step is left, and the run does not begin again as it did: its "
                    f"first loss is {event['loss']:.4g} for {route.first['loss']:.4g}. Pass a new model that "
                    "is seeded as it was, or choose a later step."
                )

    run.between_steps = before_step
    if route.checkpoint is None:
        run.events.on_event = compare_start
        initialize(run)
    else:
        run.checkpoints.resume(route.checkpoint)
    with run.events.opened(run.folder, track=()), contextlib.suppress(Done):
        run_stages(run)
    if not found:
        raise StokerError(
            "The replay took another way than the run did, so it never came to that step. Replay on the "
            "run's own hardware, with the code that it had."
        )
    return found[0]


def _look_into(run: Run, stepper: Stepper, target: Target, route: Route) -> Replay:
    index, logged = run.state.position.step, target.event
    with run.state.undone():
        try:
            stepper.update(gradients := stepper.compute(index))
            loss, norm, error, exact = gradients.loss, gradients.norm, None, _agrees(gradients, logged)
            not_finite = gradients.not_finite or (gradients.weight and not math.isfinite(loss + norm))
        except Exception as raised:
            loss, norm, error, not_finite = math.nan, math.nan, one_line(raised), None
            exact = error == logged.get("reason")
    fault = fault_of(stepper, index) if not_finite else None
    doubts = route.doubts + [
        f"{key} was {target.layout[key]}, is now {now}"
        for key, now in run.layout.items()
        if target.layout[key] != now
    ]
    return Replay(
        stage=logged["stage"],
        step=logged["step"],
        task=stepper.sampler.at(index).task,
        checkpoint=route.checkpoint,
        loss=loss,
        grad_norm=norm,
        logged=logged,
        exact=exact,
        doubts=[] if exact else doubts,
        fault=fault,
        rows=row_losses(stepper, index),
        error=error,
    )


def _agrees(gradients: Gradients, logged: Event) -> bool:
    if logged["event"] != "train":
        return logged["event"] == "skip" and logged["reason"] == f"{gradients.not_finite} is not finite"
    own = [value if math.isfinite(value) else None for value in (gradients.loss, gradients.norm)]
    return own == [logged["loss"], logged["grad_norm"]]
