"""The checks of one stage that need no second process."""

import contextlib
import dataclasses
import functools
import math
import numbers
import operator
import statistics
import tempfile
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from stoker.engine.batches import Assembler, MicroBatch
from stoker.engine.buffers import Buffers
from stoker.engine.devices import Device
from stoker.engine.fingerprints import row_digest
from stoker.engine.fit import fit
from stoker.engine.parameters import only_training, set_train_mode
from stoker.engine.plan import BatchPlan, permute
from stoker.engine.replica import require_mean
from stoker.engine.seeds import derive, seed_all
from stoker.engine.settings import Optim, Runtime, Select
from stoker.engine.task import Mean, Rows, Stage, Task, as_float
from stoker.errors import listing
from stoker.explain.rows import micro_batches
from stoker.explain.scripts import Done
from stoker.explain.tracing import gradients
from stoker.runs.events import Event

_ROWS = 8
_BATCHES = 4
_REPEATS = 5
_OVERFIT_STEPS = 300
_OVERFIT_SECONDS = 60
# A smoothed label leaves under a third of the loss, and a softmax before the cross-entropy more.
_OVERFIT_GAIN = 2 / 3
_READING_SECONDS = 20


@dataclass(frozen=True)
class Finding:
    check: str
    passed: bool | None
    """None where the check does not apply."""
    message: str


@dataclass(frozen=True)
class Trial:
    model: nn.Module
    stage: Stage
    tasks: Mapping[str, Task]
    runtime: Runtime

    def _assembler(self, name: str, rows: int) -> Assembler:
        tasks = {name: self.tasks[name]}
        return Assembler(tasks, BatchPlan(tasks, rows, seed=0), 0, rank=0, ranks=1)

    def _loss(self, name: str, micro: MicroBatch, repeat: int = 0) -> Mean:
        """In fp32, so that no rounding looks like a fault."""
        device = Device.of(self.runtime)
        seed_all(derive(micro.seed, repeat), device.where)
        return require_mean(self.tasks[name].loss(self.model, device.place(micro.batch)))

    @torch.no_grad()
    def splitting(self, name: str) -> Finding:
        if not self.tasks[name].split:
            return Finding("splitting", None, "The task keeps its batches whole.")
        rows = min(max(self.stage.batch_size, 3), _ROWS)
        self.model.eval()

        def sums(parts: list[MicroBatch]) -> list[tuple[float, float]]:
            means = ([self._loss(name, part, repeat) for part in parts] for repeat in range(_REPEATS))
            added = (functools.reduce(operator.add, own) for own in means)
            return [(as_float(mean.total), as_float(mean.weight)) for mean in added]

        for step in range(_BATCHES):
            whole, parts = (
                micro_batches(self._assembler(name, rows), step, most) for most in (rows, rows // 3)
            )
            sides = zip(
                ("total", "weight"),
                zip(*sums(whole), strict=True),
                zip(*sums(parts), strict=True),
                strict=True,
            )
            for what, together, apart in sides:
                if not math.isfinite(sum(together) + sum(apart)):
                    return Finding("splitting", False, f"The loss's {what} is not finite on {rows} rows.")
                one, other = statistics.mean(together), statistics.mean(apart)
                noise = math.hypot(
                    statistics.stdev(together), statistics.stdev(apart)
                )  # of a loss that draws
                if abs(one - other) > 1e-3 * max(abs(one), abs(other)) + 3 * noise + 1e-6:
                    return Finding(
                        "splitting",
                        False,
                        f"The {what} is {one:.5g} for a batch, and {other:.5g} over its parts. "
                        'Return a sum (reduction="sum") and its count, without padding; or if rows depend on '
                        "each other, pass Task(split=False).",
                    )
        coupled = any(isinstance(module, nn.modules.batchnorm._BatchNorm) for module in self.model.modules())
        remark = " In training, BatchNorm still sees each part alone, unless Task(split=False)." * coupled
        return Finding("splitting", True, f"The parts of a batch add up to the whole.{remark}")

    def gradients(self) -> Finding:
        buffers = Buffers(self.model)
        buffers.remember()
        with only_training(self.model, self.stage.trained_names):
            set_train_mode(self.model, self.stage.trained_names)
            idle = {name: p for name, p in self.model.named_parameters() if p.requires_grad}
            count, rows = len(idle), self.stage.batch_size
            for task, step in ((task, step) for step in range(_BATCHES) for task in self.tasks):
                for micro in micro_batches(
                    self._assembler(task, rows), step, self.runtime.micro_batch or _ROWS
                ):
                    found = gradients(self._loss(task, micro), list(idle.values())) if idle else []
                    idle = {
                        n: p
                        for (n, p), g in zip(idle.items(), found, strict=True)
                        if g is None or not g.any()
                    }
        buffers.restore()
        if not idle:
            return Finding("gradients", True, f"All {count:,} tensors that train get a gradient.")
        return Finding(
            "gradients",
            False,
            f"No gradient reaches {listing(idle, 12)} in {_BATCHES} batches. Look for a layer that is never "
            "called, a detach or a no_grad; or freeze what is not meant to train.",
        )

    def overfitting(self, name: str) -> Finding:
        task, optim = self.tasks[name], self.stage.optim
        rows = [row for _, row in _read(task.rows, min(max(self.stage.batch_size, 2), _ROWS))]
        task = dataclasses.replace(task, rows=rows, val=rows, augment=None, score=None, summarize=None)
        weights = {key: tensor.to("cpu", copy=True) for key, tensor in self.model.state_dict().items()}
        # A low rate is no fault, and only needs more steps than a check has.
        tries = [dataclasses.replace(optim, schedule="constant", warmup=5), Optim(1e-3), Optim(3e-2)]
        lowest = math.inf
        for own in tries:
            losses = self._losses(task, own)
            self.model.load_state_dict(weights)
            lowest = min([lowest, *filter(math.isfinite, losses)])
            path = f"On {len(rows)} rows the loss goes from {losses[0]:.3g} to {lowest:.3g}"
            if _has_fallen(losses):
                return Finding("overfitting", True, f"{path}, at a rate of {own.lr:g}.")
        return Finding(
            "overfitting",
            False,
            f"{path} at best, of {len(tries)} rates. Look for a softmax before the cross-entropy, shapes "
            "that broadcast, or inputs that go unused. A loss with a floor of its own may be sound.",
        )

    def _losses(self, task: Task, optim: Optim) -> list[float]:
        losses, deadline = list[float](), time.monotonic() + _OVERFIT_SECONDS

        def watch(event: Event) -> None:
            if event["event"] == "eval":
                losses.append(event["metrics"]["loss"])
                if _has_fallen(losses) or not math.isfinite(losses[-1]) or time.monotonic() > deadline:
                    raise Done

        select = Select(from_start=True)
        options: dict[str, Any] = {
            "trains": self.stage.trains,
            "select": select,
            "eval_every": 25,
            "guard": None,
        }
        stage = Stage("one batch", task, _OVERFIT_STEPS, len(task.rows), optim, **options)
        with tempfile.TemporaryDirectory(prefix="stoker-") as scratch, contextlib.suppress(Done):
            fit(
                self.model,
                stage,
                scratch,
                runtime=dataclasses.replace(self.runtime, workers=0),
                on_event=watch,
            )
        return losses

    def leakage(self, name: str) -> Finding:
        if (val := self.tasks[name].val) is None:
            return Finding("leakage", None, "The task has no validation rows.")
        held = {index: _input_digest(row) for index, row in _read(val, len(val))}
        rows = self.tasks[name].rows
        wanted, twins, count = set(held.values()), dict[str, int](), 0
        for index, row in _read(rows, len(rows)):
            count += 1
            if (digest := _input_digest(row)) in wanted:
                twins.setdefault(digest, index)
        leaked = [
            f"{index} is training row {twins[held[index]]}" for index in sorted(held) if held[index] in twins
        ]
        whole = (len(held), count) == (len(val), len(rows))
        compared = "" if whole else f" Time allowed comparing {len(held):,} with {count:,} training rows."
        if not leaked:
            return Finding(
                "leakage", True, f"None of {len(held):,} validation rows occurs in training.{compared}"
            )
        return Finding(
            "leakage",
            False,
            f"{len(leaked):,} of {len(held):,} validation rows occur in training: row {listing(leaked, 3)}. "
            f"Remove copies before splitting.{compared}",
        )


def _has_fallen(losses: list[float]) -> bool:
    return losses[0] - losses[-1] >= _OVERFIT_GAIN * abs(losses[0])


def _read(rows: Rows, most: int) -> Iterator[tuple[int, Any]]:
    """In a shuffled order, and all under one seed, so that copies get the same random transforms."""
    deadline = time.monotonic() + _READING_SECONDS
    for index in permute(np.arange(min(most, len(rows), 1 << 22)), len(rows), seed=0).tolist():
        seed_all(0)
        yield index, rows[index]
        if time.monotonic() > deadline:
            return


def _input_digest(row: Any) -> str:
    """Without its single numbers where it has more, as a copy may have another id or label."""
    parts = [row[key] for key in sorted(row, key=str)] if isinstance(row, Mapping) else row
    if not isinstance(parts, list | tuple):
        return row_digest(row)
    large = [
        part for part in parts if not isinstance(part, numbers.Number) and getattr(part, "shape", 1) != ()
    ]
    # A label may be a word, so texts alone do not make the numbers beside them count for nothing.
    telling = any(not isinstance(part, str) or " " in part for part in large)
    return row_digest(large if telling else list(parts))
