"""One step's loss and gradient, row by row."""

import dataclasses
import functools
import math
from dataclasses import dataclass

import torch
from torch import nn

from stoker.engine.data.batches import Assembler, MicroBatch, TrainJob, row_seed
from stoker.engine.data.micro_batches import Limits
from stoker.engine.data.seeds import derive, seed_all
from stoker.engine.data.shards.source import Shards
from stoker.engine.data.workers import NO_ROW
from stoker.engine.step import Stepper
from stoker.engine.task import Mean, Task, as_float
from stoker.errors import one_line
from stoker.explain.tracing import Fault, first_fault, gradients


@dataclass(frozen=True)
class RowLoss:
    index: int
    """Among the task's training rows."""
    place: str | None
    """In the source file, if the task has a `place` or reads shards."""
    loss: float
    """Of the row alone, with no dropout. NaN, like the norm, if that is not finite."""
    weight: float
    grad_norm: float
    error: str | None = None
    """What the row's loss raises, if it does."""


def micro_batches(assembler: Assembler, step: int, most_rows: int) -> list[MicroBatch]:
    """The step's rows, cut by their number alone."""
    return assembler(TrainJob(step, Limits(most_rows, 1 << 40)), [NO_ROW]).micro_batches


def without_dropout(model: nn.Module) -> None:
    for module in model.eval().modules():
        if isinstance(module, nn.RNNBase) and not module.dropout:
            module.training = True  # cuDNN passes a gradient back only in train mode


def _loss(stepper: Stepper, step: int, micro: MicroBatch) -> Mean:
    seed_all(micro.seed, stepper.device.where)
    task = stepper.tasks[stepper.sampler.at(step).task]
    with stepper.device.autocast():
        return task.loss_at(stepper.step_at(step), stepper.replica.model, stepper.device.move(micro.batch))


def _trained_in(stepper: Stepper, step: int) -> list[nn.Parameter]:
    return stepper.optimizers.of_task[stepper.sampler.at(step).task].optimizer.parameters


def fault_of(stepper: Stepper, step: int) -> Fault | None:
    """Trace the step's own micro-batches, with its own dropout, to the first value that is not finite."""
    model = stepper.replica.model
    stepper.buffers.remember()
    try:
        for micro in stepper.batches.at(step, stepper.limits()).micro_batches:
            loss = functools.partial(_loss, stepper, step, micro)
            if fault := first_fault(model, loss, _trained_in(stepper, step)):
                return fault
        for name, buffer in model.named_buffers() if not math.isfinite(stepper.buffers.largest()) else ():
            if not buffer.isfinite().all():
                return Fault(name.rpartition(".")[0], "output", f"the buffer {name}")
        return None
    finally:
        stepper.buffers.restore()


def row_losses(stepper: Stepper, step: int) -> list[RowLoss]:
    """Those that raise or are not finite come first, then the highest losses.

    Empty if all raise, as a loss need not take a single row, nor work in eval mode.
    """
    sample, assembler, found = stepper.sampler.at(step), stepper.batches.assembler, []
    task = dataclasses.replace(stepper.tasks[sample.task], split=True)
    without_dropout(stepper.replica.model)
    try:
        singles = micro_batches(
            dataclasses.replace(assembler, tasks={sample.task: task}, coupled=False), step, 1
        )
    except Exception:
        return []
    for micro in singles:
        index, facts = int(sample.rows[micro.members[0]]), _row_alone(stepper, step, micro)
        seed_all(row_seed(derive(assembler.seed, step), micro.members[0]))  # an index may stand for a draw
        found.append(RowLoss(index, place_of(task, index), *facts))
    return [] if all(row.error for row in found) else sorted(found, key=_worst_first)


def place_of(task: Task, index: int) -> str | None:
    place = task.place or (task.rows.place if isinstance(task.rows, Shards) else None)
    return place(index) if place else None


def _row_alone(stepper: Stepper, step: int, micro: MicroBatch) -> tuple[float, float, float, str | None]:
    """One row's loss, weight, gradient norm and error."""
    try:
        mean = _loss(stepper, step, micro)
        parts = [part for part in gradients(mean, _trained_in(stepper, step)) if part is not None]
    except Exception as error:
        return math.nan, math.nan, math.nan, one_line(error)
    total, weight = as_float(mean.total), as_float(mean.weight)
    norm = float(torch.nn.utils.get_total_norm(parts))
    loss, norm = (value / (weight or 1) if math.isfinite(value) else math.nan for value in (total, norm))
    return loss, weight, norm, None


def _worst_first(row: RowLoss) -> tuple[float, ...]:
    return (
        not row.error,
        math.isfinite(row.loss),
        math.isfinite(row.grad_norm),
        -_or_zero(row.loss),
        row.index,
    )


def _or_zero(value: float) -> float:
    return value if math.isfinite(value) else 0.0
