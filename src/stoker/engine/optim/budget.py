"""How many steps a stage takes: as it says, or its share of a budget, by a timed trial."""

import math
import time

from stoker.engine.data.shards.source import Shards
from stoker.engine.evaluation import score_chunk
from stoker.engine.optim import search
from stoker.engine.optim.modes import set_train_mode
from stoker.engine.run import Run
from stoker.engine.step import Stepper
from stoker.engine.validation import eval_every

_TRIAL_FRACTION = 0.03
_LONGEST_TRIAL_SECONDS = 20.0
# For what the trial does not see: logging, checkpoints, and writing the model.
_MARGIN = 0.04
# A stage trains for at least this fraction of its share. A late model beats an untrained one.
_LEAST_KEPT = 0.25


def planned_steps(run: Run, stepper: Stepper) -> int:
    stage, stages, budget = run.stage, run.call.stages, run.call.budget
    stages_left = stages[run.state.stage_index :]
    asked = stage.steps
    if stage.epochs is not None:
        asked = math.ceil(round(stage.epochs * stepper.sampler.steps_an_epoch, 6))
    if budget is None:
        assert asked is not None
        return int(asked)
    share = stage.share / sum(later.share for later in stages_left)
    if budget.steps is not None:
        left = budget.steps - sum(result.planned_steps for result in run.state.history.finished)
        allowed = min(round(left * share), left - (len(stages_left) - 1))
    else:
        of_all = stage.share / sum(other.share for other in stages)
        allowed = _steps_in_time(run, stepper, share, of_all)
    return int(max(1, min(allowed, asked or allowed)))


def _steps_in_time(run: Run, stepper: Stepper, share: float, of_all: float) -> int:
    """`share` is the stage's part of the time that is left, and `of_all` its part of the whole budget."""
    budget = run.call.budget
    assert budget is not None and budget.seconds is not None
    total = budget.seconds * (1 - _MARGIN) - budget.spent
    trial_seconds = min(_LONGEST_TRIAL_SECONDS, _TRIAL_FRACTION * share * (total - run.state.clock()))
    step_seconds, row_seconds = _trial(run, stepper, trial_seconds)
    closing_seconds = budget.closing_rows * (row_seconds or step_seconds / stepper.stage.batch_size / 3)
    left = share * (total - run.state.clock() - (closing_seconds if run.in_last_stage else 0))
    least = _LEAST_KEPT * of_all * budget.seconds if run.state.position.step == 0 else 0
    if least and left < least:
        left = least
        run.events.warn(
            f'Preparing and scoring leave little of the budget to stage "{stepper.stage.name}". '
            "It gets a quarter of its share, so the run may take longer.",
        )
    eval_seconds = row_seconds * sum(len(task.val) for task in stepper.tasks.values() if task.val is not None)
    most = max(1, int(left / step_seconds))
    evaluations = math.ceil(most / eval_every(stepper.stage, most, stepper.sampler.steps_an_epoch))
    evaluations += bool(stepper.stage.selection and stepper.stage.selection.from_start)
    # However slow validation is, training keeps a quarter of the time.
    steps = max(left - evaluations * eval_seconds, left / 4) / step_seconds
    steps /= 1 + search.COST * search.is_due(run, stepper)
    fewest_of_any_rank = -run.ranks.max([-steps])[0]
    return run.state.position.step + int(fewest_of_any_rank)


def _trial(run: Run, stepper: Stepper, seconds: float) -> tuple[float, float]:
    """Seconds a step and seconds a validation row, from real steps that are then undone."""
    state = run.state
    with state.trial():
        state.stage.steps, state.position.step = 1 << 40, 0  # deep in a warm-up, where no update does harm
        stepper.update(stepper.compute(0))  # the first also pays for allocation and compilation
        started = time.perf_counter()
        while True:
            state.position.step += 1
            stepper.update(stepper.compute(state.position.step))
            elapsed = time.perf_counter() - started
            enough = elapsed >= seconds and state.position.step >= 2
            if run.ranks.max([enough or run.stop.signal_code()])[0]:
                break
        timings = elapsed / state.position.step, _seconds_a_validation_row(stepper)
    set_train_mode(stepper.replica.model, stepper.trained_names)
    return timings


def _seconds_a_validation_row(stepper: Stepper) -> float:
    stepper.replica.model.eval()
    seconds, rows = 0.0, 0
    for name, task in stepper.tasks.items():
        if task.val is not None:
            if isinstance(task.val, Shards):  # the first rows pay for a whole piece
                next(stepper.batches.validation(name, stepper.limits()))
            stepper.batches.drain()
            started = time.perf_counter()
            chunk = next(stepper.batches.validation(name, stepper.limits()))
            fetched = time.perf_counter()
            score_chunk(stepper, task, chunk)
            seconds += time.perf_counter() - fetched
            seconds += (fetched - started) / max(1, stepper.run.runtime.workers)
            rows += sum(micro.rows for micro in chunk.micro_batches)
    return seconds / (rows * stepper.run.ranks.count) if rows else 0.0
