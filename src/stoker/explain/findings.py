"""A stage on trial, and the checks of its loss and its gradients."""

import math
import statistics
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import nn

from stoker.engine.data.batches import Assembler, MicroBatch
from stoker.engine.data.sampler import StepSampler
from stoker.engine.data.seeds import seed_all
from stoker.engine.hardware.devices import Device
from stoker.engine.optim.modes import training
from stoker.engine.optim.parameters import only_training
from stoker.engine.safety.buffers import Buffers
from stoker.engine.settings import Runtime
from stoker.engine.task import Mean, Stage, Step, Task, as_float
from stoker.errors import listing
from stoker.explain.rows import micro_batches
from stoker.explain.tracing import gradients

_ROWS = 8
_BATCHES = 4
_REPEATS = 8
_USUAL_STEPS = 1000


@dataclass(frozen=True)
class Finding:
    check: str
    passed: bool | None
    """None where the check does not apply, or could not run."""
    message: str


@dataclass(frozen=True)
class Trial:
    model: nn.Module
    stage: Stage
    tasks: Mapping[str, Task]
    runtime: Runtime

    def batches(self, task: Task, rows: int, step: int, most_rows: int, seed: int = 0) -> list[MicroBatch]:
        """The `seed` changes all that is drawn, but not which rows a step has."""
        assembler = Assembler({"": task}, StepSampler({"": task}, rows, seed=0), seed, rank=0, ranks=1)
        return micro_batches(assembler, step, most_rows)

    def loss(self, task: Task, micro: MicroBatch) -> Mean:
        """In fp32, so that no rounding looks like a fault."""
        device = Device.of(self.runtime)
        seed_all(micro.seed, device.where)
        total = self.stage.steps or _USUAL_STEPS  # at the end, where a term that is phased in counts in full
        return task.loss_at(Step(total - 1, total), self.model, device.move(micro.batch))


def _sums(trial: Trial, task: Task, rows: int, step: int, most_rows: int) -> Iterator[list[Mean]]:
    """Each micro-batch's loss, under several seeds, as a collate or a loss may draw noise."""
    for seed in range(_REPEATS):
        yield [trial.loss(task, part) for part in trial.batches(task, rows, step, most_rows, seed)]


@torch.no_grad()
def splitting(trial: Trial, task: Task) -> Finding:
    if not task.splits_into_micro_batches:
        return Finding("splitting", None, "The task keeps its batches whole.")
    rows = min(max(trial.stage.batch_size, 3), _ROWS)
    trial.model.eval()
    for step in range(_BATCHES):
        sides = [list(_sums(trial, task, rows, step, most)) for most in (rows, max(2, rows // 3))]
        for what in ("total", "weight"):
            whole, parts = ([[as_float(getattr(m, what)) for m in means] for means in side] for side in sides)
            gaps = [sum(one) - sum(other) for one, other in zip(whole, parts, strict=True)]
            if not math.isfinite(sum(gaps)):
                return Finding("splitting", False, f"The loss's {what} is not finite on {rows} rows.")
            if abs(statistics.mean(gaps)) > 1e-3 * sum(map(abs, parts[0])) + 3 * statistics.stdev(gaps):
                return Finding(
                    "splitting",
                    False,
                    f"The {what} is {sum(whole[0]):.5g} for a batch, and {sum(parts[0]):.5g} over its parts. "
                    'Return a sum (reduction="sum") and its count, without padding; or if rows depend on '
                    "each other, pass Task(split=False).",
                )
    if any(mean.is_pooled for mean in sides[0][0]):
        return Finding(
            "splitting",
            True,
            "The parts of a batch add up. But the loss is a Mean + Mean, which pools: it is a weighted "
            "average of the two means. For their sum, return Mean(first_total + second_total, count).",
        )
    return Finding("splitting", True, "The parts of a batch add up to the whole.")


def idle_parameters(trial: Trial) -> Finding:
    model, stage, buffers = trial.model, trial.stage, Buffers(trial.model)
    buffers.remember()
    parts = stage.trained_names(trial.tasks)
    with only_training(model, parts), training(model, parts):
        trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
        idle = list(trained)
        for step, task in ((step, task) for step in range(_BATCHES) for task in trial.tasks.values()):
            for micro in trial.batches(
                task, stage.batch_size, step, trial.runtime.micro_batch or _ROWS, step
            ):
                if idle:
                    found = dict(
                        zip(trained, gradients(trial.loss(task, micro), [*trained.values()]), strict=True)
                    )
                    idle = [name for name in idle if (own := found[name]) is None or not own.any()]
    buffers.restore()
    if not idle:
        return Finding("gradients", True, f"All {len(trained):,} tensors that train get a gradient.")
    return Finding(
        "gradients",
        False,
        f"No gradient reaches {listing(idle, 12)} in {_BATCHES} batches. Look for a layer that is never "
        "called, a detach or a no_grad; or freeze what is not meant to train.",
    )
