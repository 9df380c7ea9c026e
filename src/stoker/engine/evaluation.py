"""Scoring every validation row exactly once, on any number of ranks."""

import contextlib
import dataclasses
import functools
import math
import operator
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from stoker.engine.data.batches import RankBatch
from stoker.engine.data.micro_batches import Limits
from stoker.engine.data.seeds import seed_all
from stoker.engine.data.shards.source import Shards
from stoker.engine.hardware.devices import is_out_of_memory
from stoker.engine.hardware.ranks import losing_peers
from stoker.engine.optim.modes import set_train_mode
from stoker.engine.step import Stepper
from stoker.engine.task import Mean, Step, Task, as_float
from stoker.errors import InputError, StokerError

Scores = dict[str, Mean | Tensor]


@contextlib.contextmanager
def evaluation_mode(stepper: Stepper) -> Iterator[None]:
    """With the model in eval mode and on its averaged weights. Afterwards, all is as it was."""
    stepper.replica.model.eval()
    stepper.buffers.remember()
    try:
        with stepper.optimizers.average.applied():
            yield
    finally:
        stepper.buffers.restore()
        set_train_mode(stepper.replica.model, stepper.trained_names)


def evaluate(stepper: Stepper, interrupted: Callable[[], bool]) -> dict[str, float] | None:
    """The metrics of all tasks, or None if interrupted.

    In a mixture, "task/metric" is one task's, and "metric" the mean weighted by the tasks' steps.
    """
    by_task = {}
    with evaluation_mode(stepper):
        for name in (name for name, task in stepper.tasks.items() if task.val is not None):
            if (metrics := _within_memory(stepper, name, stepper.limits(), interrupted)) is None:
                return None
            by_task[name] = metrics
    merged: dict[str, Mean] = defaultdict(lambda: Mean(0.0, 0.0))
    for name, metrics in by_task.items():
        for key, value in metrics.items():
            merged[key] += Mean(value * stepper.sampler.fractions[name], stepper.sampler.fractions[name])
    each = {
        f"{name}/{key}": value for name, values in by_task.items() if name for key, value in values.items()
    }
    return {key: mean.value for key, mean in merged.items()} | each


def _within_memory(
    stepper: Stepper, name: str, limits: Limits, interrupted: Callable[[], bool]
) -> dict[str, float] | None:
    # Smaller micro-batches here are not remembered, as evaluating must never change the training.
    while True:
        try:
            return _evaluate_task(stepper, name, limits, interrupted)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            splittable = stepper.tasks[name].splits_into_micro_batches and limits.rows > 1
            if not splittable or stepper.run.ranks.count > 1:
                raise StokerError(
                    "Out of memory in validation. Resume with a smaller micro_batch."
                ) from error
            limits = dataclasses.replace(limits, rows=limits.rows // 2)


def _evaluate_task(
    stepper: Stepper, name: str, limits: Limits, interrupted: Callable[[], bool]
) -> dict[str, float] | None:
    task = stepper.tasks[name]
    chunks = []
    for rank_batch in stepper.batches.validation(name, limits):
        if interrupted():
            return None
        chunks.append(score_chunk(stepper, task, rank_batch))
    # In the order of the rows, so that the sums do not depend on the number of ranks.
    values: dict[str, list[Any]] = defaultdict(list)
    by_rank = stepper.run.ranks.gather(chunks)
    for turn in by_rank if isinstance(task.val, Shards) else zip(*by_rank, strict=True):
        for scores in (scores for chunk in turn for scores in chunk):
            for key, value in scores.items():
                values[key].append(value)
    metrics, outputs = {}, {}
    for key, parts in values.items():
        if isinstance(parts[0], Mean):
            mean = functools.reduce(operator.add, parts)
            metrics[key] = mean.value if mean.weight else math.nan  # 0 would look like a perfect loss
        elif task.summarize is None or parts[0].ndim == 0:
            raise InputError(
                f'score gave a tensor for "{key}". Return Mean(total, weight) for a metric, or one value a '
                "row for the task's summarize."
            )
        else:
            outputs[key] = torch.cat(parts)
    if task.summarize is not None:
        metrics.update({key: as_float(value) for key, value in task.summarize(outputs).items()})
    return metrics


@torch.no_grad()
def score_chunk(stepper: Stepper, task: Task, rank_batch: RankBatch) -> list[Scores]:
    device, results = stepper.device, []
    for number in range(stepper.replica.passes(len(rank_batch.micro_batches))):
        micro = rank_batch.micro_batches[min(number, len(rank_batch.micro_batches) - 1)]
        seed_all(micro.seed, device.where)
        step = stepper.step_at(stepper.state.position.step)
        with losing_peers(), device.autocast():
            scores = stepper.replica.apply(functools.partial(_score, task, step), device.move(micro.batch))
        if number < len(rank_batch.micro_batches) and not rank_batch.is_filler:
            results.append(scores)
    return results


def _on_host(tensor: Tensor) -> Tensor:
    """In a type that NumPy has, whatever the run's precision."""
    return (tensor.float() if tensor.dtype in (torch.bfloat16, torch.float16) else tensor).cpu()


def _score(task: Task, step: Step, model: Any, batch: Any) -> Scores:
    given = {} if task.score is None else task.score(model, batch)
    if not isinstance(given, Mapping) or not all(isinstance(v, Mean | Tensor) for v in given.values()):
        raise InputError('score must return names and Means, such as {"accuracy": Mean(right, rows)}.')
    loss = given["loss"] if "loss" in given else task.loss_at(step, model, batch)
    scores = {"loss": loss, **step.terms, **given}
    return {
        key: _on_host(value)
        if isinstance(value, Tensor)
        else Mean(as_float(value.total), as_float(value.weight))
        for key, value in scores.items()
    }
