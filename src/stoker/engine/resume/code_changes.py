"""Noticing an edit to the model or the loss: a batch that the log has recorded is computed again."""

import math
import statistics
from dataclasses import dataclass
from typing import Any

from stoker.engine.data.derived import tasks_of_stage
from stoker.engine.evaluation import evaluate
from stoker.engine.optim.modes import BATCH_NORM
from stoker.engine.run import Run
from stoker.engine.stage import stepper_of_stage
from stoker.engine.state import TrainState
from stoker.engine.step import Stepper
from stoker.errors import InputError, warn
from stoker.runs.events import events_from, located_events
from stoker.runs.files import Damaged

# Relative, for a loss. A gradient norm gets ten times as much.
_ROUNDING = 1e-4
_ROUNDING_IN_16_BITS = 2e-2
# On another layout dropout draws other masks, and a generator of the user's own never repeats. The margin
# then grows by some standard deviations of the loss over several seeds.
_SEEDS, _DEVIATIONS = 8, 8


@dataclass(frozen=True)
class _Recorded:
    """A step that was taken from a checkpoint's weights."""

    checkpoint: str
    loss: float
    grad_norm: float
    layout: dict[str, Any]
    planned_steps: int
    """A loss may read it, and a resume may have lengthened the stage since the checkpoint."""


def check_code(run: Run, before: dict[str, Any], failed: bool) -> None:
    """Repeat a logged step of each stage. This writes nothing, but overwrites the model's weights."""
    # Format 1 cut batches under BatchNorm, and trained one that was in eval mode.
    other_rules = before["format"] == 1 and any(isinstance(m, BATCH_NORM) for m in run.model.modules())
    if run.call.allowed.loss_may_change or other_rules:
        return
    with run.interruptible():
        for recorded in run.ranks.on_first(lambda: _recorded_steps(run)):
            if (difference := _difference(run, recorded)) is None:
                continue
            if not failed:
                raise _refusal(run, difference)
            if run.ranks.first:
                warn(f"{difference} As the run had failed, that is taken for the fix, and it goes on.")
            break


def check_code_by_validation(run: Run, before: dict[str, Any]) -> None:
    """For a finished run without checkpoints, whose final weights are in the model."""
    was = (run.folder.read_summary() or {})["stages"][-1]["metrics"].get("loss")
    if run.call.allowed.loss_may_change or was is None or callable(run.stage.task):
        return
    last = run.state.history.finished[-1]
    run.state.stage.steps, run.state.position.step = last.planned_steps, last.selected_step
    with run.interruptible(), stepper_of_stage(run, tasks_of_stage(run)) as stepper:
        now = (evaluate(stepper, lambda: False) or {})["loss"]
    same = run.layout.items() <= before["hardware"].items()
    if not math.isclose(now, was, rel_tol=_ROUNDING if same else _ROUNDING_IN_16_BITS, abs_tol=1e-7):
        raise _refusal(run, f"The validation loss of its weights was {was:.6g}, and is now {now:.6g}.")


def _refusal(run: Run, difference: str) -> InputError:
    return InputError(
        f"{run.folder.path} holds a run whose code has changed. {difference}\n"
        "Look for an edit to the model, the loss, collate or augment, or for state of your own outside the "
        "model's state_dict. Undo it to resume, train in a new folder, or pass changed_code=True to take the "
        "run as it stands."
    )


def _recorded_steps(run: Run) -> list[_Recorded]:
    """Each stage's latest step that follows a checkpoint, unless a change was accepted since."""
    log, store, by_stage = run.folder.log, run.checkpoints.store, dict[int, _Recorded]()
    accepted_at = max((at for at, event in located_events(log) if event.get("changed_code")), default=0)
    for name in store.names():
        try:
            state = TrainState().resume(store.open(name, check=False))
            if state.stage_index in by_stage or state.history.log_bytes < accepted_at:
                continue
            if (recorded := _step_after(run, name, state)) is not None:
                store.open(name)
                if state.stage.entry and state.position.step > 0:
                    store.open(state.stage.entry)
                by_stage[state.stage_index] = recorded
        except Damaged:
            continue
    return [by_stage[number] for number in sorted(by_stage)]


def _step_after(run: Run, checkpoint: str, state: TrainState) -> _Recorded | None:
    layout, steps = state.history.layout, state.stage.steps
    for event in events_from(run.folder.log, state.history.log_bytes) if state.stage.steps else ():
        if event["event"] == "resume":
            layout = {key: event.get(key) for key in layout}
        elif event["event"] == "stage":
            steps = event["steps"]
        elif event["event"] == "train" and event["step"] == state.position.step + 1:
            finite = event["loss"] is not None and event["grad_norm"] is not None
            return _Recorded(checkpoint, event["loss"], event["grad_norm"], layout, steps) if finite else None
        elif event["event"] not in ("eval", "watch", "warning", "upload", "stop", "lr_trial", "lr"):
            break
    return None


def _difference(run: Run, recorded: _Recorded) -> str | None:
    run.checkpoints.resume(recorded.checkpoint)
    run.state.stage.steps = recorded.planned_steps
    step, entry = run.state.position.step, run.state.stage.entry
    tasks = tasks_of_stage(run)
    run.derived = {entry: tasks} if entry else {}
    with stepper_of_stage(run, tasks) as stepper:
        now = stepper.measure(step)
        margins = _margins(run, stepper, recorded, now)
    for name, was, found, margin in zip(
        ("loss", "gradient norm"), (recorded.loss, recorded.grad_norm), now, margins, strict=True
    ):
        if not abs(found - was) <= margin:
            where = f'Step {step + 1:,} of stage "{run.stage.name}"'
            return f"{where} had a {name} of {was:.6g}, and the same weights and rows now give {found:.6g}."
    return None


def _margins(run: Run, stepper: Stepper, recorded: _Recorded, now: tuple[float, float]) -> list[float]:
    """How far the loss and the gradient norm may be from the recorded ones."""
    layout, was = run.layout, (recorded.loss, recorded.grad_norm)
    same = layout == recorded.layout
    # A GPU's convolutions round to fewer bits even in fp32.
    exact = same and run.runtime.deterministic and run.device.where.type != "mps"
    fp32 = {layout["precision"], recorded.layout["precision"]} == {"fp32"} and run.device.where.type == "cpu"
    rounding = _ROUNDING if exact or fp32 else _ROUNDING_IN_16_BITS
    # Near a minimum, rounding is a large part of a small loss and gradient.
    floor = 1e-7 if exact else rounding / 10
    margins = [rounding * abs(was[0]) + floor, 10 * (rounding * was[1] + floor)]
    if all(abs(a - b) <= margin for a, b, margin in zip(was, now, margins, strict=True)):
        return margins
    if same and stepper.measure(run.state.position.step) == now:
        return margins
    split_differently = any(
        layout[key] != recorded.layout[key] for key in ("ranks", "micro_batch", "micro_tokens")
    )
    task = stepper.tasks[stepper.sampler.at(run.state.position.step).task]
    if split_differently and (stepper.batches.assembler.coupled or task.split == "ranks"):
        return [math.inf, math.inf]  # its loss depends on how the batch is split
    tries = [stepper.measure(run.state.position.step, salt) for salt in range(1, _SEEDS + 1)]
    spreads = [statistics.stdev(v) if math.isfinite(sum(v)) else math.inf for v in zip(*tries, strict=True)]
    return [margin + _DEVIATIONS * spread for margin, spread in zip(margins, spreads, strict=True)]
