"""`fit`: run the stages in a folder, or go on from where they were."""

import contextlib
import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass

import torch
from torch import nn

from stoker.engine.data import seeds
from stoker.engine.hardware.allocator import reusing_memory
from stoker.engine.hardware.devices import Device, kernels
from stoker.engine.hardware.ranks import join_ranks
from stoker.engine.optim.modes import keeping_users_modes
from stoker.engine.optim.parameters import check_stage
from stoker.engine.resume import open_run as opening
from stoker.engine.resume import write_model as product
from stoker.engine.resume.code_changes import check_code, check_code_by_validation
from stoker.engine.resume.identity import Allowed
from stoker.engine.resume.open_run import Init
from stoker.engine.resume.write_model import Recipe, Result
from stoker.engine.run import Run
from stoker.engine.safety.stop import StopRequests
from stoker.engine.settings import Budget, Runtime, require_count
from stoker.engine.stage import run_stage
from stoker.engine.task import Stage
from stoker.errors import InputError, Stopped
from stoker.runs.checkpoints import Checkpoint
from stoker.runs.events import Event
from stoker.runs.folder import RunFolder
from stoker.runs.model_folder import read_weights


@dataclass(frozen=True)
class Call:
    """The arguments of `fit`."""

    model: nn.Module
    stages: list[Stage]
    folder: RunFolder
    seed: int
    runtime: Runtime
    budget: Budget | None = None
    init: Init | None = None
    allowed: Allowed = Allowed(longer=False, mended_rows=False)  # noqa: RUF009
    on_event: Callable[[Event], None] | None = None
    recipe: Recipe | None = None


DIVERSION: ContextVar[Callable[[Call], None] | None] = ContextVar("diversion", default=None)
"""Sees each call first while a user's script is checked or replayed, and raises to end it."""


def fit(
    model: nn.Module,
    stages: Stage | Sequence[Stage],
    out: str | os.PathLike[str],
    *,
    seed: int = 0,
    runtime: Runtime | None = None,
    budget: Budget | float | str | None = None,
    init: Init | None = None,
    extend: bool = False,
    mended_rows: bool = False,
    changed_code: bool = False,
    on_event: Callable[[Event], None] | None = None,
    recipe: Recipe | None = None,
) -> Result:
    """Train `model` through `stages` in the run folder `out`. Call it again to resume.

    On return, `model` holds the result and is in eval mode.

    Args:
        seed: decides the order of the rows and all randomness in training.
        runtime: device, precision, workers and whatever else may change between resumes.
        budget: a time such as "15m" in which to finish. The stages divide it by their shares.
        init: for a new run, a run, model or checkpoint folder to take weights from, or a function
            that sets the model's weights. A resumed run ignores it.
        extend: allow more steps, a larger budget or further stages than the run was started with.
        mended_rows: go on although the content of the rows, but not their number, has changed.
        changed_code: go on, or return a finished run's result, although the model or the loss now gives
            other numbers for a batch that the run has recorded.
        on_event: called on the first rank with each event of metrics.jsonl.
        recipe: settings to record, and work to do after the last stage.

    Raises:
        Stopped: after a signal or `stop_after`, with the run saved.
        StokerError: on a fault.
    """
    stages = [stages] if isinstance(stages, Stage) else list(stages)
    budget = budget if budget is None or isinstance(budget, Budget) else Budget(budget)
    runtime = runtime or Runtime()
    require_count("seed", seed, least=0, most=math.inf)
    _check(model, stages, budget)
    product.kept_part(model, recipe)  # a wrong name must not wait for the end of training
    allowed = Allowed(extend, mended_rows, changed_code)
    call = Call(model, stages, RunFolder(out), seed, runtime, budget, init, allowed, on_event, recipe)
    if (diversion := DIVERSION.get()) is not None:
        diversion(call)
    with opened(call) as run:
        _carry_out(run, stages, init, recipe)
        model.eval()
        summary = run.ranks.on_first(call.folder.read_summary)
    assert summary is not None
    return Result(call.folder.path, summary["metrics"], run.state.finished, summary)


@contextlib.contextmanager
def opened(call: Call) -> Iterator[Run]:
    """With the folder locked, the ranks joined and the model on its device."""
    model, runtime = call.model, call.runtime
    device, stop = Device.of(runtime), StopRequests(runtime)
    with contextlib.ExitStack() as stack:
        stack.enter_context(stop.listening())
        stack.enter_context(seeds.preserved())
        stack.enter_context(kernels(device.where, runtime.deterministic))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(reusing_memory())
        stack.enter_context(keeping_users_modes(model))
        ranks = join_ranks(device.where)
        ranks.on_first(lambda: stack.enter_context(call.folder.locked()))
        if not (runtime.shard and ranks.count > 1):
            model.to(device.where)
        yield Run(
            model,
            call.folder,
            call.seed,
            call.budget,
            runtime,
            device,
            ranks,
            stop,
            call.on_event,
            call.allowed,
        )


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
        check_stage(model, stage)


def _carry_out(run: Run, stages: list[Stage], init: Init | None, recipe: Recipe | None) -> None:
    with run.interruptible():
        found = run.ranks.on_first(lambda: opening.inspect_folder(run, stages, recipe))
    if found.choice.name is not None:
        check_code(run, stages, found)
    if found.only_the_model:
        product.kept_part(run.model, recipe).load_state_dict(read_weights(run.folder.model))
        if not (recipe and recipe.keeps):
            check_code_by_validation(run, stages[-1], found)
        run.state = product.state_in_summary(run.folder) or run.state
        return
    resumed = opening.take_up(run, found, stages)
    trained = len(run.state.finished) == len(stages)
    if trained and run.ranks.on_first(lambda: product.is_delivered(run)):
        if not run.folder.report.exists():
            product.leave_report(run)
        return
    run.ranks.on_first(lambda: opening.prepare_folder(run, found, recipe))
    try:
        with run.logging():
            _train_and_deliver(run, stages, found, resumed, init, recipe)
    except Exception:
        product.leave_report(run)
        raise
    product.leave_report(run)  # not after a stop, which may have only seconds to spare


def _train_and_deliver(
    run: Run,
    stages: list[Stage],
    found: opening.Opening,
    resumed: Checkpoint | None,
    init: Init | None,
    recipe: Recipe | None,
) -> None:
    try:
        run.stage_name = stages[min(len(run.state.finished), len(stages) - 1)].name
        opening.announce(run, found)
        run_stages(run, stages, resumed, init)
        run.model.eval()
        run.ranks.on_first(lambda: product.deliver(run, recipe))
    except Stopped as stopped:
        product.write_unfinished(run, "stopped", reason=str(stopped))
        raise
    except Exception as error:
        product.write_unfinished(run, "failed", reason=str(error) or type(error).__name__)
        raise


def run_stages(run: Run, stages: list[Stage], resumed: Checkpoint | None, init: Init | None) -> None:
    if resumed is None:
        opening.initialize(run, init)
    while len(run.state.finished) < len(stages):
        run_stage(run, stages, resumed)
        resumed = None
