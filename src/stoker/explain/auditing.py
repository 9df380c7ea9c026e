"""`audit` for a user's own model: its training rows, ranked by their mean loss in the course of training.

A loss is a sum over a batch, so the log has none for a row. Each row is scored alone, a few times.
"""

import contextlib
import dataclasses
import math
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from torch import nn

from stoker.engine.data.batches import ValJob
from stoker.engine.data.derived import tasks_of_stage
from stoker.engine.data.micro_batches import Limits
from stoker.engine.data.workers import NO_ROW
from stoker.engine.evaluation import evaluation_mode, score_chunk
from stoker.engine.resume.open_run import first_weights, initialize
from stoker.engine.run import Call, Init, Run
from stoker.engine.settings import Runtime
from stoker.engine.stage import run_stages, stepper_of_stage
from stoker.engine.state import TrainState
from stoker.engine.step import Stepper
from stoker.engine.task import Mean, Stage, Task
from stoker.errors import InputError, Say
from stoker.explain.replaying import scratch_run
from stoker.explain.rows import place_of
from stoker.explain.scripts import Done
from stoker.explain.timeline import Target, last_step
from stoker.inputs.tables import file_and_line
from stoker.runs.checkpoints import CheckpointStore
from stoker.runs.files import Damaged
from stoker.runs.folder import RunFolder
from stoker.runs.mirror.reader import fetched_run

_LOOKS = 5
_LONGEST_REPEAT_SECONDS = 600
_MOST_ROWS = 1_000_000
_ROWS_A_JOB = 256

Line = dict[str, Any]


def audit(
    run: str | os.PathLike[str],
    model: nn.Module,
    stages: Stage | Sequence[Stage],
    *,
    stage: str | None = None,
    init: Init | None = None,
    device: str = "auto",
) -> list[Line]:
    """Rank the training rows by their losses in training, the highest first. The run stays as it is.

    Args:
        model: with `stages` and any `init`, as `fit` got them. It gets its own weights back at the end.
        stage: whose rows to rank. By default the last that took a step.
    """
    folder, listed = fetched_run(run, "all"), [stages] if isinstance(stages, Stage) else list(stages)
    with TrainState(model).undone():
        return ranked_rows(folder, Call(model, listed, folder, 0, Runtime(), init=init), stage, device)


def ranked_rows(
    folder: RunFolder,
    call: Call,
    stage: str | None,
    device: str,
    say: Say = lambda note: None,
    is_untrained: bool = False,
) -> list[Line]:
    """`is_untrained`: the model is as a script gives it to `fit`, even if that is not seeded."""
    record, target, losses = folder.require_record(), last_step(folder, stage), _Losses()
    names = _checkpoints_of(folder, len(target.planned_steps) - 1)
    seconds = (folder.read_summary() or {}).get("seconds", math.inf)
    if seconds <= _LONGEST_REPEAT_SECONDS and "fork" not in record:
        with scratch_run(folder, call, target, None, device) as run:
            initialize(run)
            if is_untrained or first_weights(run) == record.get("first_weights"):
                say(f"Repeating the run, and scoring each row alone at {_LOOKS} of its steps")
                _repeat(run, target, losses)
                return losses.ranked()
    if not names:
        raise InputError(f'{folder.path} has no checkpoint left of stage "{target.event["stage"]}".')
    say(f"Scoring each row alone at the {len(names)} checkpoints that the run has kept")
    with scratch_run(folder, call, target, CheckpointStore(folder.checkpoints).names()[0], device) as run:
        for name in names:
            run.checkpoints.resume(name)
            with stepper_of_stage(run, tasks_of_stage(run)) as stepper:
                losses.add(stepper)
    return losses.ranked()


def _checkpoints_of(folder: RunFolder, stage: int) -> list[str]:
    """Whole ones of different steps, the earliest first, as a model comes to fit even its wrong labels."""
    store, by_step = CheckpointStore(folder.checkpoints), dict[int, str]()
    for name in store.names():
        with contextlib.suppress(Damaged):
            state = TrainState().resume(store.open(name))
            if state.stage_index == stage and state.position.step:
                by_step.setdefault(state.position.step, name)
    return [by_step[step] for step in sorted(by_step)[:_LOOKS]]


def _repeat(run: Run, target: Target, losses: "_Losses") -> None:
    last = target.event["step"]
    due = {math.ceil(last * look / _LOOKS) for look in range(1, _LOOKS + 1)}

    def between_steps(stepper: Stepper) -> None:
        if run.stage.name == target.event["stage"]:
            if (step := run.state.position.step) in due or run.state.done:
                due.discard(step)
                losses.add(stepper)
            if not due or run.state.done:
                raise Done

    run.between_steps = between_steps
    with run.events.opened(run.folder, track=()), contextlib.suppress(Done):
        run_stages(run)


class _Losses:
    def __init__(self) -> None:
        self._by_task: dict[str, list[np.ndarray]] = defaultdict(list)
        self._tasks: dict[str, Task] = {}

    def add(self, stepper: Stepper) -> None:
        self._tasks = dict(stepper.tasks)
        with evaluation_mode(stepper):
            for name in stepper.tasks:
                self._by_task[name].append(np.fromiter(_each_alone(stepper, name), float))

    def ranked(self) -> list[Line]:
        """A loss that is not finite comes first, without a score. A row whose weight is 0 is left out."""
        found = [
            (float(loss), name, index)
            for name, looks in self._by_task.items()
            for index, loss in enumerate(np.mean(looks, axis=0))
            if not math.isnan(loss)
        ]
        return [self._line(*own) for own in sorted(found, key=lambda own: -own[0])]

    def _line(self, loss: float, name: str, index: int) -> Line:
        place = place_of(self._tasks[name], index)
        file, line = file_and_line(place or "") or (place, index + 1)
        score = loss if math.isfinite(loss) else None
        own = {"file": file, "line": line, "label": None, "suggested": None, "score": score, "index": index}
        return own | ({"task": name} if name else {})


def _each_alone(stepper: Stepper, name: str) -> Iterator[float]:
    """Without augmentation. Infinite for a loss that is not finite, and NaN for one of no weight."""
    own = stepper.tasks[name]
    if len(own.rows) > _MOST_ROWS:
        raise InputError(
            f"An audit scores at most {_MOST_ROWS:,} rows one by one, and these are {len(own.rows):,}."
        )
    if own.split is not None and not own.splits_into_micro_batches:
        raise InputError("The rows of a batch depend on each other in this loss, so none has one of its own.")
    task = dataclasses.replace(own, val=own.rows, split=True, score=None, summarize=None)
    assembler = dataclasses.replace(stepper.batches.assembler, tasks={name: task}, coupled=False)
    for start in range(0, len(own.rows), _ROWS_A_JOB):
        stop = min(start + _ROWS_A_JOB, len(own.rows))
        batch = assembler(ValJob(name, start, stop, Limits(1, 1 << 40)), [NO_ROW])
        scores = zip(batch.micro_batches, score_chunk(stepper, task, batch), strict=True)
        for _, found in sorted(scores, key=lambda pair: pair[0].members[0]):
            loss = found["loss"]
            assert isinstance(loss, Mean)
            yield math.nan if not loss.weight else loss.value if math.isfinite(loss.value) else math.inf
