"""How many steps a stage takes: as it says, or its share of a budget, by a timed trial."""

import math
import time
from collections.abc import Sequence

from stoker.engine.evaluation import score_share
from stoker.engine.optim.modes import set_train_mode
from stoker.engine.run import Run
from stoker.engine.state import StageState
from stoker.engine.step import Stepper
from stoker.engine.task import Stage
from stoker.runs.tensors import Snapshot, gathered

_TRIAL_SHARE = 0.03
_LONGEST_TRIAL_SECONDS = 20.0
# For what the trial does not see: logging, checkpoints, and writing the model.
_MARGIN = 0.04
# Of a stage's part of the budget, whatever else took the time. A late model beats an untrained one.
_LEAST_KEPT = 0.25


def eval_every(stage: Stage, steps: int, steps_an_epoch: int) -> int:
    return stage.eval_every or max(math.ceil(steps / 100), min(steps_an_epoch, math.ceil(steps / 5)))


def planned_steps(run: Run, stepper: Stepper, stages: Sequence[Stage]) -> int:
    stages_left = stages[len(run.state.finished) :]
    stage, budget = stages_left[0], run.budget
    own = stage.steps
    if stage.epochs is not None:
        own = math.ceil(round(stage.epochs * stepper.plan.steps_an_epoch, 6))
    if budget is None:
        assert own is not None
        return int(own)
    share = stage.share / sum(later.share for later in stages_left)
    if budget.steps is not None:
        left = budget.steps - sum(result.planned_steps for result in run.state.finished)
        allowed = min(round(left * share), left - (len(stages_left) - 1))
    else:
        of_all = stage.share / sum(other.share for other in stages)
        allowed = _steps_in_time(run, stepper, share, of_all, last=len(stages_left) == 1)
    return int(max(1, min(allowed, own or allowed)))


def _steps_in_time(run: Run, stepper: Stepper, share: float, of_all: float, last: bool) -> int:
    """`share` is the stage's part of the time that is left, and `of_all` its part of the whole budget."""
    assert run.budget is not None and run.budget.seconds is not None
    total = run.budget.seconds * (1 - _MARGIN) - run.budget.spent
    trial_seconds = min(_LONGEST_TRIAL_SECONDS, _TRIAL_SHARE * share * (total - run.clock()))
    step_seconds, row_seconds = _trial(run, stepper, trial_seconds)
    closing_seconds = run.budget.closing_rows * (row_seconds or step_seconds / stepper.stage.batch_size / 3)
    left = share * (total - run.clock() - (closing_seconds if last else 0))
    least = _LEAST_KEPT * of_all * run.budget.seconds if run.state.stage.progress.step == 0 else 0
    if least and left < least:
        left = least
        run.notify(
            "warning",
            f'Preparing and scoring leave little of the budget to stage "{stepper.stage.name}". '
            "It gets a quarter of its share, so the run may take longer.",
        )
    eval_seconds = row_seconds * sum(len(task.val) for task in stepper.tasks.values() if task.val is not None)
    most = max(1, int(left / step_seconds))
    evaluations = math.ceil(most / eval_every(stepper.stage, most, stepper.plan.steps_an_epoch))
    evaluations += bool(stepper.stage.selection and stepper.stage.selection.from_start)
    # However slow validation is, training keeps a quarter of the time.
    steps = max(left - evaluations * eval_seconds, left / 4) / step_seconds
    return run.state.stage.progress.step + int(-run.ranks.max([-steps])[0])


def _trial(run: Run, stepper: Stepper, seconds: float) -> tuple[float, float]:
    """Seconds a step and seconds a validation row, from real steps that are then undone."""
    model, state = stepper.replica.model, run.state.stage
    weights = {name: gathered(tensor) for name, tensor in model.state_dict().items()}
    moments = {name: gathered(t) for name, t in stepper.optimizer.state().items() if state.progress.updates}
    weights, moments = Snapshot.of(weights).tensors, Snapshot.of(moments).tensors
    scratch = StageState(steps=1 << 40, micro_batch=state.micro_batch)
    try:
        stepper.step(scratch)  # the first also pays for allocation and compilation
        started = time.perf_counter()
        while True:
            scratch.progress.step += 1
            stepper.step(scratch)
            elapsed = time.perf_counter() - started
            enough = elapsed >= seconds and scratch.progress.step >= 2
            if run.ranks.max([enough or run.stop.signal_code()])[0]:
                break
        state.micro_batch = scratch.micro_batch
        return elapsed / scratch.progress.step, _seconds_a_validation_row(stepper, scratch)
    finally:
        stepper.replica.load(weights)
        stepper.optimizer.load(moments)
        stepper.unsound = False
        set_train_mode(model, stepper.stage.trained_names)


def _seconds_a_validation_row(stepper: Stepper, state: StageState) -> float:
    stepper.replica.model.eval()
    seconds, rows = 0.0, 0
    for name, task in stepper.tasks.items():
        if task.val is not None:
            stepper.batches.drain()
            started = time.perf_counter()
            share = next(stepper.batches.validation(name, stepper.limits(state)))
            fetched = time.perf_counter()
            score_share(stepper, task, share)
            seconds += (fetched - started) / max(1, stepper.runtime.workers) + time.perf_counter() - fetched
            rows += sum(micro.rows for micro in share.micro_batches)
    return seconds / (rows * stepper.ranks.count) if rows else 0.0
