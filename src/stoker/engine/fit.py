"""`fit`: run the stages in a folder, or go on from where they were."""

import dataclasses
import math
import os
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from stoker.engine.fork.files import refuse_place
from stoker.engine.fork.point import Fork
from stoker.engine.fork.reach import reach_fork
from stoker.engine.optim.parameters import check_stage
from stoker.engine.parts import StageResult
from stoker.engine.resume.bucket import working_folder
from stoker.engine.resume.identity import Allowed
from stoker.engine.resume.open_run import begin_or_resume, open_run
from stoker.engine.resume.write_model import kept_module, summary_on_error, write_model
from stoker.engine.run import Call, Init, locked_run
from stoker.engine.settings import Budget, Recipe, Runtime, require_count
from stoker.engine.stage import run_stages
from stoker.engine.task import Stage
from stoker.errors import InputError
from stoker.runs.buckets import Bucket, is_url
from stoker.runs.events import Event
from stoker.runs.folder import RunFolder
from stoker.runs.mirror.local import LocalCopy

INTERCEPTOR: ContextVar[Callable[[Call], None] | None] = ContextVar("interceptor", default=None)
"""Set by `check` and `replay`: it gets the arguments before anything trains, and raises to end the script."""


@dataclass(frozen=True)
class Result:
    """A finished run."""

    path: Path
    """The run folder. For a run in a bucket, its copy on the first rank's machine."""
    metrics: dict[str, Any]
    """The validation metrics of the final weights, unless a recipe gave others."""
    stages: list[StageResult]
    summary: dict[str, Any]
    """All of summary.json."""


def fit(
    model: nn.Module,
    stages: Stage | Sequence[Stage],
    out: str | os.PathLike[str],
    *,
    seed: int = 0,
    runtime: Runtime | None = None,
    budget: Budget | float | str | None = None,
    init: Init | None = None,
    fork: tuple[str | os.PathLike[str], int] | None = None,
    extend: bool = False,
    mended_rows: bool = False,
    changed_code: bool = False,
    on_event: Callable[[Event], None] | None = None,
    recipe: Recipe | None = None,
) -> Result:
    """Train `model` through `stages` in the run folder `out`. Call it again to resume.

    On return, `model` holds the result and is in eval mode.

    Args:
        out: a path, or a URL such as s3://bucket/runs/mine.
        seed: decides the order of the rows and all randomness in training.
        runtime: device, precision, workers and whatever else may change between resumes.
        budget: a time such as "15m" in which to finish. The stages divide it by their shares.
        init: for a new run, a run, model or checkpoint folder (or a run's URL) to take weights from, or
            a function that sets the model's weights. A resumed run ignores it.
        fork: a run and a number of its steps, over all stages, from which a new run goes on with the same
            optimiser state and place in the data. The learning rate, schedule and length may differ.
        extend: allow more steps, a larger budget or further stages than the run was started with.
        mended_rows: go on although the content of the rows, but not their number, has changed.
        changed_code: go on, or return a finished run's result, although the model or the loss now gives
            other numbers for a batch that the run has recorded.
        on_event: called on the first rank with each event of metrics.jsonl.
        recipe: settings to record, and work to do after the last stage.

    Raises:
        Stopped: after a signal or `stop_after`, with the run saved.
        StokerError: on an error, with its cause and the way out.
    """
    stages = [stages] if isinstance(stages, Stage) else list(stages)
    budget = budget if budget is None or isinstance(budget, Budget) else Budget(budget)
    runtime = runtime or Runtime()
    require_count("seed", seed, least=0, most=math.inf)
    _check(model, stages, budget)
    kept_module(model, recipe)  # refuse a wrong name now, not after training
    allowed = Allowed(extend, mended_rows, changed_code)
    folder = LocalCopy.of(Bucket(out)).folder if is_url(out) else RunFolder(out)
    parent = None if fork is None else Fork.of(fork)
    call = Call(model, stages, folder, seed, runtime, budget, init, allowed, on_event, recipe, parent)
    if (interceptor := INTERCEPTOR.get()) is not None:
        interceptor(call)
    if parent is not None:
        refuse_place(folder.path, parent)
    with working_folder(out, runtime) as path:
        return _train(dataclasses.replace(call, folder=RunFolder(path)))


def _train(call: Call) -> Result:
    with locked_run(call) as run:
        reach_fork(run)
        if (opening := open_run(run)) is not None:
            with run.events.opened(call.folder, call.runtime.track), summary_on_error(run):
                begin_or_resume(run, opening)
                run_stages(run)
                write_model(run)
        call.model.eval()
        summary = run.ranks.on_first(call.folder.read_summary)
    assert summary is not None
    return Result(call.folder.path, summary["metrics"], run.state.history.finished, summary)


def _check(model: nn.Module, stages: list[Stage], budget: Budget | None) -> None:
    if not isinstance(model, nn.Module) or not stages or not all(isinstance(s, Stage) for s in stages):
        raise InputError("fit takes a torch.nn.Module, a list of at least one Stage, and a folder.")
    if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        raise InputError("Pass the model itself: under torchrun, fit wraps it as needed.")
    if len({stage.name for stage in stages}) < len(stages):
        raise InputError("Two stages have the same name. Give each its own.")
    if budget is not None and budget.steps is not None and budget.steps < len(stages):
        raise InputError(f"With {budget.steps} steps, one of the {len(stages)} stages would take no step.")
    for stage in stages:
        if budget is None and stage.steps is None and stage.epochs is None:
            raise InputError(f'Stage "{stage.name}" has no length. Give it steps or epochs, or fit a budget.')
        check_stage(model, stage, stage.known_tasks)
