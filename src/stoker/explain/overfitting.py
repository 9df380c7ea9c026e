"""Whether the model can overfit a few rows."""

import contextlib
import dataclasses
import functools
import math
import operator
import tempfile
import time

import numpy as np
import torch

from stoker.engine.data.permutation import permute
from stoker.engine.data.seeds import derive, seed_all
from stoker.engine.fit import fit
from stoker.engine.optim.modes import set_train_mode
from stoker.engine.settings import Optim, Select
from stoker.engine.task import Stage, Task
from stoker.explain.findings import Finding, Trial
from stoker.explain.scripts import Done
from stoker.runs.events import Event
from stoker.runs.tensors import HostTensors

_ROWS, _OTHER_ROWS = 16, 48
_STEPS, _SECONDS = 300, 60
# A smoothed label leaves under a third of the loss, and a softmax before the cross-entropy more.
_GAIN = 2 / 3


@dataclasses.dataclass
class _Losses:
    first: float = math.nan
    last: float = math.inf
    others: float = math.inf
    """Of rows that were not trained on."""

    @property
    def learnt(self) -> bool:
        """A model that only finds the average answer gains too, but as much on any other rows."""
        fallen, ahead = (base - self.last >= _GAIN * abs(base) for base in (self.first, self.others))
        return fallen and (ahead or 0 <= self.last <= self.first / 1000)


def overfitting(trial: Trial, task: Task) -> Finding:
    """It leaves the model with the weights of its last try."""
    count, rows = min(max(trial.stage.batch_size, 4), _ROWS), []
    positions = np.arange(min(count + _OTHER_ROWS, len(task.rows)))
    for index in permute(positions, len(task.rows), seed=0).tolist():
        seed_all(derive(index))
        rows.append(task.rows[index])
    few = dataclasses.replace(
        task, rows=rows[:count], val=rows[:count], augment=None, score=None, summarize=None, optim=None
    )
    others = dataclasses.replace(few, rows=rows[count:]) if rows[count:] else None
    weights = HostTensors.of(trial.model.state_dict()).tensors
    # A low learning rate is no fault, and only needs more steps than a check has.
    tries = [
        dataclasses.replace(
            (task.optim or trial.stage.optim).at(), schedule="constant", warmup=5, average=None
        ),
        Optim(3e-2),
        Optim(1e-3),
    ]
    results = []
    for optim in tries:
        trial.model.load_state_dict(weights)
        results.append(losses := _train(trial, few, others, optim))
        if losses.learnt:
            return Finding(
                "overfitting", True, f"{_describe(few, losses)}, at a learning rate of {optim.lr:g}."
            )
    best = min(results, key=lambda losses: losses.last)
    return Finding(
        "overfitting",
        False,
        f"{_describe(few, best)} at best, and other rows have {best.others:.3g}. Look for a softmax before "
        "the cross-entropy, shapes that broadcast, or inputs that go unused. A loss with a floor may be "
        "right.",
    )


def _describe(task: Task, losses: _Losses) -> str:
    return f"On {len(task.rows)} rows the loss goes from {losses.first:.3g} to {losses.last:.3g}"


def _train(trial: Trial, few: Task, others: Task | None, optim: Optim) -> _Losses:
    losses, deadline = _Losses(), time.monotonic() + _SECONDS

    def watch(event: Event) -> None:
        if event["event"] != "eval":
            return
        if not math.isfinite(loss := event["metrics"]["loss"]):
            raise Done
        if event["step"] == 0:
            losses.first = loss
        losses.last = loss
        if others is not None:
            losses.others = _mean_loss(trial, others, len(few.rows))
        if losses.learnt or time.monotonic() > deadline:
            raise Done

    stage = Stage("one batch", few, _STEPS, len(few.rows), optim, trains=trial.stage.trains, guard=None)
    stage = dataclasses.replace(stage, select=Select(), eval_every=25)
    trial.model.eval()  # or the modes of the last check would pass for the user's choice
    with tempfile.TemporaryDirectory(prefix="stoker-") as scratch, contextlib.suppress(Done):
        fit(
            trial.model, stage, scratch, runtime=dataclasses.replace(trial.runtime, workers=0), on_event=watch
        )
    return losses


@torch.no_grad()
def _mean_loss(trial: Trial, task: Task, rows: int) -> float:
    trial.model.eval()
    steps = range(max(1, len(task.rows) // rows))
    means = [trial.loss(task, micro) for step in steps for micro in trial.batches(task, rows, step, rows)]
    set_train_mode(trial.model, trial.stage.trained_names({"": task}))
    return functools.reduce(operator.add, means).value
