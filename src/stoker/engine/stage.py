"""One stage from end to end: derive its data, plan its length, train, and hand on the chosen weights."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from stoker.engine.data.batches import Assembler, Batches
from stoker.engine.data.sampler import BatchPlan
from stoker.engine.data.seeds import derive, seed_all
from stoker.engine.hardware.devices import fast_at_bf16
from stoker.engine.hardware.replica import Replica
from stoker.engine.loop import Loop
from stoker.engine.optim.budget import planned_steps
from stoker.engine.optim.modes import BATCH_NORM, coupling_layers, training
from stoker.engine.optim.optimizer import Optimizer
from stoker.engine.optim.parameters import only_training
from stoker.engine.resume.identity import MENDED_ADVICE, describe_data, differences, length_digest
from stoker.engine.run import Run
from stoker.engine.safety.divergence import judge_ending
from stoker.engine.settings import Runtime
from stoker.engine.state import Progress, StageResult, StageState
from stoker.engine.step import Stepper
from stoker.engine.task import Stage, Task
from stoker.errors import InputError, StokerError, Stopped
from stoker.runs.checkpoints import Checkpoint
from stoker.runs.tensors import gathered


def run_stage(run: Run, stages: Sequence[Stage], resumed: Checkpoint | None) -> None:
    """Finish the first stage that is left. On a resume, `resumed` holds the tensors to go on from."""
    stages_left = stages[len(run.state.finished) :]
    stage = stages_left[0]
    run.stage_name = stage.name
    tasks = tasks_of(run, stage, resumed)
    with stepper_of(run, stage, tasks, resumed) as stepper:
        _plan(run, stepper, stages)
        loop = Loop(run, stepper, last_stage=len(stages_left) == 1)
        loop.train()
        result = _conclude(run, stepper)
    state = run.state
    run.emit("stage_end", **{key: value for key, value in vars(result).items() if key != "name"})
    state.last_step = loop.last_checkpoint if len(stages_left) == 1 else None
    state.last_planned_from = state.stage.planned_from
    state.finished.append(result)
    state.stage = StageState()
    save_entry(run, stages_left[1:])


def save_entry(run: Run, stages_left: Sequence[Stage]) -> None:
    """Save the weights that the next stage starts from, or that the run ends with."""
    if stages_left and callable(stages_left[0].task):
        run.state.stage.entry = run.saver.next_name(run.state)
    run.save()
    run.saver.wait()


def tasks_of(run: Run, stage: Stage, resumed: Checkpoint | None) -> dict[str, Task]:
    state = run.state.stage
    if not callable(stage.task):
        return stage.named(stage.task)
    if state.entry is None:
        save_entry(run, [stage])
    elif state.entry in run.derived:
        return run.derived.pop(state.entry)
    elif resumed is not None and state.progress.step > 0:
        # The data has to come from the weights that the stage began with, not from those it has reached.
        if (entry := run.checkpoint(state.entry)) is None:
            raise StokerError(
                f'The weights that stage "{stage.name}" derives its data from are lost. Restore '
                f"{run.store.path / state.entry}, or start a new run from this one's weights."
            )
        run.model.load_state_dict(dict(entry.tensors("model")))
    run.model.eval()
    seed_all(derive(run.seed, stage.name, "derive"), run.device.where)
    with run.interruptible(), torch.no_grad(), run.device.autocast():
        tasks = stage.named(stage.task(run.model))
    with run.interruptible():
        state.derived = run.ranks.on_first(lambda: _check_derived(run, stage, tasks))
    return tasks


def _check_derived(run: Run, stage: Stage, tasks: dict[str, Task]) -> dict[str, Any]:
    """The same weights have to give the same rows, where the arithmetic is the same."""
    before, layout = run.state.stage.derived, run.layout()
    found = describe_data(tasks, before.get("fingerprints", {}), run.runtime.workers)
    comparable = before.get("layout") == layout and run.runtime.deterministic and not run.allowed.mended_rows
    if comparable and (changed := list(differences(before["fingerprints"], found))):
        raise InputError(
            "\n".join(
                [f'Stage "{stage.name}" derives other data than it did:', *map(str, changed), MENDED_ADVICE]
            )
            + f'\nUndo the change to resume, or start a new run with init="{run.folder.path}".'
        )
    return {"fingerprints": found, "layout": layout}


@contextlib.contextmanager
def stepper_of(
    run: Run, stage: Stage, tasks: dict[str, Task], resumed: Checkpoint | None
) -> Iterator[Stepper]:
    begun = resumed if run.state.stage.steps else None
    if begun is not None and callable(stage.task):
        run.model.load_state_dict(dict(begun.tensors("model")))
    seed, device, ranks = derive(run.seed, stage.name), run.device, run.ranks
    plan = BatchPlan(
        tasks, stage.batch_size, seed, any(isinstance(m, BATCH_NORM) for m in run.model.modules())
    )
    with contextlib.ExitStack() as stack:
        stack.enter_context(only_training(run.model, stage.trained_names))
        stack.enter_context(training(run.model, stage.trained_names))
        if coupling := coupling_layers(run.model):
            tasks = {name: _under_batch_norm(task, coupling, run.runtime) for name, task in tasks.items()}
        replica = stack.enter_context(
            contextlib.closing(Replica(run.model, device.where, ranks, run.runtime))
        )
        optimizer = Optimizer(replica.model, stage.optim, fast_at_bf16(device.where))
        if begun is not None:
            optimizer.load(begun.tensors("optimizer"))
        assembler = Assembler(tasks, plan, seed, ranks.rank, ranks.count, coupled=bool(coupling))
        batches = Batches(assembler, stage.batch_size, run.runtime.workers)
        stack.callback(batches.close)
        stepper = Stepper(
            stage, tasks, plan, batches, replica, optimizer, device, ranks, run.runtime, run.notify
        )
        if run.runtime.compile:
            _compile_as_at_first(stepper, run.state.stage)
        yield stepper


def _compile_as_at_first(stepper: Stepper, state: StageState) -> None:
    """Inductor lays out its sums for the shapes that it sees first, so every start shows it the same."""
    for step in stepper.plan.first_steps():
        scratch = StageState(progress=Progress(step), micro_batch=state.micro_batch)
        with stepper.replica.uncompiled():  # what a first call sets up would split the graph
            stepper.measure(scratch)
        stepper.measure(scratch)


def _under_batch_norm(task: Task, layers: list[nn.Module], runtime: Runtime) -> Task:
    """Its batches stay whole, unless the user has said otherwise in one way or another."""
    if task.split is not None or runtime.micro_batch or runtime.micro_tokens:
        return task
    synchronized = all(isinstance(layer, nn.SyncBatchNorm) for layer in layers)
    return dataclasses.replace(task, split="ranks" if synchronized else False)


def _plan(run: Run, stepper: Stepper, stages: Sequence[Stage]) -> None:
    stage, state = stepper.stage, run.state.stage
    rows = {name: [len(t.rows), 0 if t.val is None else len(t.val)] for name, t in stepper.tasks.items()}
    if state.steps and rows != state.rows:
        raise InputError(
            f'Stage "{stage.name}" derived {state.rows} training and validation rows before, and {rows} now. '
            f'Undo the change to resume, or start a new run with init="{run.folder.path}".'
        )
    if (digest := length_digest(stage, run.budget)) != state.planned_from:
        steps = max(state.steps, planned_steps(run, stepper, stages))
        if run.budget and run.budget.time and (code := int(run.ranks.max([run.stop.signal_code()])[0])):
            raise Stopped(code)  # the trial was cut short, and is no ground for a plan
        if steps > state.steps:
            state.stopped_early, state.evaluations_without_gain = False, 0
        state.steps, state.planned_from, state.rows = steps, digest, rows
        if run.ranks.count > 1 and any(task.split is False for task in stepper.tasks.values()):
            run.notify(
                "warning",
                "The rows of a batch depend on each other, so every rank computes all of it, which is no "
                'faster than one. If each may see only its own part, pass Task(split="ranks").',
            )
    later = len(stages) - len(run.state.finished) - 1
    run.emit("stage", steps=state.steps, steps_an_epoch=stepper.plan.steps_an_epoch, later=later)


def _conclude(run: Run, stepper: Stepper) -> StageResult:
    """Put the stage's chosen weights into the user's model."""
    stage, state = stepper.stage, run.state.stage
    if state.progress.updates == 0:
        raise StokerError(
            f'Stage "{stage.name}" made no update in {state.progress.step} steps: each loss had a weight of '
            f"0 or was not finite. The events in {run.folder.log} name the rows."
        )
    checkpoint = run.checkpoint(state.best.checkpoint) if state.best else None
    best = state.best if checkpoint else None
    judge_ending(run, stepper, best)
    if checkpoint is not None:
        run.model.load_state_dict(dict(checkpoint.tensors("model")))
    elif stepper.replica.sharded:
        whole = run.model.state_dict()
        for name, tensor in stepper.replica.model.state_dict().items():
            whole[name].copy_(gathered(tensor))
    if state.skipped:
        run.notify("warning", f'Stage "{stage.name}" skipped {state.skipped} steps that were not finite.')
    run.clock()
    return StageResult(
        name=stage.name,
        planned_steps=state.steps,
        steps=state.progress.step,
        selected_step=best.step if best else state.progress.step,
        metrics=best.metrics if best else state.metrics,
        stopped_early=state.stopped_early,
        skipped=state.skipped,
        rollbacks=state.rollbacks,
        trained_parameters=sum(parameter.numel() for parameter in stepper.optimizer.parameters),
        seconds=state.seconds,
    )
