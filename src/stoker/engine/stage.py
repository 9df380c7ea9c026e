"""Each stage from end to end: set up its data and optimiser, fix its length, train, choose its weights."""

import contextlib
import dataclasses
from collections.abc import Iterator

from torch import nn

from stoker.engine.data.batches import Assembler, Batches
from stoker.engine.data.derived import save_stage_entry, tasks_of_stage
from stoker.engine.data.sampler import StepSampler
from stoker.engine.data.seeds import derive
from stoker.engine.hardware.replica import Replica
from stoker.engine.loop import train
from stoker.engine.optim import search
from stoker.engine.optim.budget import planned_steps
from stoker.engine.optim.modes import BATCH_NORM, coupling_layers, training
from stoker.engine.optim.parameters import check_stage, only_training
from stoker.engine.parts import StageResult, Weights
from stoker.engine.resume.identity import length_digest
from stoker.engine.run import Run
from stoker.engine.safety.divergence import check_divergence
from stoker.engine.settings import Runtime
from stoker.engine.step import Stepper
from stoker.engine.task import Task
from stoker.errors import InputError, StokerError, Stopped

_MOST_OF_THE_FIRST_WEIGHTS = 0.25


def run_stages(run: Run) -> None:
    """Run the stages that are not yet finished."""
    state, history = run.state, run.state.history
    while state.stage_index < len(run.call.stages):
        run.events.stage_name = run.stage.name
        with stepper_of_stage(run, tasks_of_stage(run)) as stepper:
            _begin(run, stepper)
            if search.is_due(run, stepper):
                search.choose_lr(run, stepper)
            train(run, stepper)
            result = _finish(run, stepper)
        run.events.emit("stage_end", **{key: value for key, value in vars(result).items() if key != "name"})
        history.last_step = run.checkpoints.latest if run.in_last_stage else None
        history.last_planned_from = state.stage.planned_from
        history.finished.append(result)
        state.start_stage()
        save_stage_entry(run)


@contextlib.contextmanager
def stepper_of_stage(run: Run, tasks: dict[str, Task]) -> Iterator[Stepper]:
    """Freeze what the stage does not train, and build its replica, optimiser and batches."""
    stage, model, ranks = run.stage, run.model, run.ranks
    seed = derive(run.call.seed, stage.name)
    has_batch_norm = any(isinstance(module, BATCH_NORM) for module in model.modules())
    sampler = StepSampler(tasks, stage.batch_size, seed, has_batch_norm, stage.order)
    check_stage(model, stage, tasks)
    trained = stage.trained_names(tasks)
    with contextlib.ExitStack() as stack:
        paused = stack.enter_context(only_training(model, trained))
        stack.enter_context(training(model, trained))
        if coupling := coupling_layers(model):
            tasks = {name: _under_batch_norm(task, coupling, run.runtime) for name, task in tasks.items()}
        replica = Replica(model, run.device.where, ranks, run.runtime)
        stack.callback(replica.close)
        assembler = Assembler(tasks, sampler, seed, ranks.rank, ranks.count, coupled=bool(coupling))
        batches = Batches(assembler, stage.batch_size, run.runtime.workers)
        stack.callback(batches.close)
        stepper = Stepper(run, batches, replica, paused)
        weights = Weights(replica.model, replica.sharded)
        stack.enter_context(run.state.attached(model=weights, **stepper.optimizers.parts))
        if run.runtime.compile:
            _compile_on_first_batches(stepper)
        yield stepper


def _compile_on_first_batches(stepper: Stepper) -> None:
    """Inductor orders its reductions by the first shapes it sees, so every start shows it the same."""
    for index in stepper.sampler.first_steps():
        with stepper.replica.uncompiled():  # lazy set-up in a first call would break the graph
            stepper.measure(index)
        stepper.measure(index)


def _under_batch_norm(task: Task, layers: list[nn.Module], runtime: Runtime) -> Task:
    """Keep its batches whole, unless the user has set `split` or a micro-batch limit."""
    if task.split is not None or runtime.micro_batch or runtime.micro_tokens:
        return task
    synchronized = all(isinstance(layer, nn.SyncBatchNorm) for layer in layers)
    return dataclasses.replace(task, split="ranks" if synchronized else False)


def _begin(run: Run, stepper: Stepper) -> None:
    """Fix the stage's length, unless a resumed run already has it."""
    stage, state, budget = run.stage, run.state, run.call.budget
    rows = {name: [len(t.rows), 0 if t.val is None else len(t.val)] for name, t in stepper.tasks.items()}
    if state.stage.steps and rows != state.stage.rows:
        raise InputError(
            f'Stage "{stage.name}" derived {state.stage.rows} training and validation rows before, and '
            f'{rows} now. Undo the change to resume, or start a new run with init="{run.folder.path}".'
        )
    if (digest := length_digest(stage, budget)) != state.stage.planned_from:
        steps = state.history.lengths.get(f"{stage.name} {digest}") or planned_steps(run, stepper)
        steps = max(steps, state.stage.steps if state.stage.planned_from else state.position.step)
        if budget and budget.time and (code := int(run.ranks.max([run.stop.signal_code()])[0])):
            raise Stopped(code)  # the trial was cut short, so its timing is no good
        if steps > state.stage.steps:
            state.selection.stopped_early, state.selection.evaluations_without_gain = False, 0
            state.stage.lengthened += [[state.position.step, state.stage.steps]] * (state.position.step > 0)
        state.stage.steps, state.stage.planned_from, state.stage.rows = steps, digest, rows
        _warn_of_a_slow_average(run, stepper)
        if run.ranks.count > 1 and any(task.split is False for task in stepper.tasks.values()):
            run.events.warn(
                "The rows of a batch depend on each other, so every rank computes all of it, which is no "
                "faster than one. If each may see only its own part, start a new run with "
                'Task(split="ranks").',
            )
    later = len(run.call.stages) - state.stage_index - 1
    if later and state.position.step == 0 and not run.call.allowed.loss_may_change:
        this_stage = f"-stage{state.stage_index + 1}-"
        others = [name for name in state.history.first_checkpoints if this_stage not in name]
        state.history.first_checkpoints = [*others, run.checkpoints.reserve_name()]
    run.events.emit(
        "stage", steps=state.stage.steps, steps_an_epoch=stepper.sampler.steps_an_epoch, later=later
    )


def _warn_of_a_slow_average(run: Run, stepper: Stepper) -> None:
    steps = run.state.stage.steps
    decay = max(own.settings.average or 0 for own in stepper.optimizers.of_task.values())
    if decay**steps > _MOST_OF_THE_FIRST_WEIGHTS:
        run.events.warn(
            f"After {steps:,} steps, an average with a decay of {decay:g} is still {decay**steps:.0%} the "
            f'first weights of stage "{run.stage.name}". A decay of {max(0.5, 1 - 10 / steps):.4g} suits it.'
        )


def _finish(run: Run, stepper: Stepper) -> StageResult:
    """Put the stage's chosen weights into the user's model."""
    name, state, selection = run.stage.name, run.state, run.state.selection
    if state.position.updates == 0:
        raise StokerError(
            f'Stage "{name}" made no update in {state.position.step} steps: each loss had a weight of '
            f"0 or was not finite. The events in {run.folder.log} name the rows."
        )
    checkpoint = run.checkpoints.open(selection.best.checkpoint) if selection.best else None
    best = selection.best if checkpoint else None
    check_divergence(run, stepper, best)
    if checkpoint is not None:
        state.restore(checkpoint, only=["model"])
    stepper.optimizers.average.keep(None if checkpoint is None else checkpoint.tensors("average"))
    stepper.replica.copy_shards_to(run.model)
    if state.stage.skipped:
        run.events.warn(f'Stage "{name}" skipped {state.stage.skipped} steps that were not finite.')
    state.clock()
    return StageResult(
        name=name,
        planned_steps=state.stage.steps,
        steps=state.position.step,
        selected_step=best.step if best else state.position.step,
        metrics=best.metrics if best else selection.metrics,
        stopped_early=selection.stopped_early,
        skipped=state.stage.skipped,
        rollbacks=state.rollbacks.count,
        trained_parameters=sum(parameter.numel() for parameter in stepper.optimizers.parameters),
        seconds=state.stage.seconds,
        lr=state.stage.lr,
    )
