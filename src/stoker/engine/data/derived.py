"""A stage's tasks, where they are a function of the model that the stage begins with."""

from typing import Any

import torch

from stoker.engine.data.seeds import derive, seed_all
from stoker.engine.resume.identity import MENDED_ADVICE, data_differences, describe_data
from stoker.engine.run import Run
from stoker.engine.task import Task, shards_of
from stoker.errors import InputError, StokerError


def save_stage_entry(run: Run) -> None:
    """Save the weights that the next stage starts from, or that the run ends with."""
    if run.state.stage_index < len(run.call.stages) and callable(run.stage.task):
        run.state.stage.entry = run.checkpoints.reserve_name()
    run.checkpoints.save(wait=True)


def tasks_of_stage(run: Run) -> dict[str, Task]:
    tasks = _given_or_derived(run)
    for shards in shards_of(tasks):  # only the first rank has indexed them
        shards.use(run.ranks.on_first(lambda: shards.index.shards))  # noqa: B023
    return tasks


def _given_or_derived(run: Run) -> dict[str, Task]:
    stage, state = run.stage, run.state
    if not callable(stage.task):
        return stage.named(stage.task)
    if state.stage.entry is None:
        save_stage_entry(run)
    elif state.stage.entry in run.derived:
        return run.derived.pop(state.stage.entry)
    elif state.position.step > 0:
        # The data has to come from the weights that the stage began with, not from those it has reached.
        if (entry := run.checkpoints.open(state.stage.entry)) is None:
            raise StokerError(
                f'The weights that stage "{stage.name}" derives its data from are lost. Restore '
                f"{run.folder.checkpoints / state.stage.entry}, or start a new run from this one's weights."
            )
        state.restore(entry, only=["model"])
    run.model.eval()
    seed_all(derive(run.call.seed, stage.name, "derive"), run.device.where)
    with run.interruptible(), torch.no_grad(), run.device.autocast():
        tasks = stage.named(stage.task(run.model))
    with run.interruptible():
        state.stage.derived = run.ranks.on_first(lambda: _check_derived_rows(run, tasks))
    if state.resumed_from is not None and state.stage.steps:
        state.restore(state.resumed_from, only=["model"])
    return tasks


def _check_derived_rows(run: Run, tasks: dict[str, Task]) -> dict[str, Any]:
    """The same weights have to give the same rows, where the arithmetic is the same."""
    before, layout = run.state.stage.derived, run.layout
    found = describe_data(run.model, run.stage, tasks, before.get("fingerprints", {}), run.runtime.workers)
    comparable = before.get("layout") == layout and run.runtime.deterministic
    changed = data_differences(before["fingerprints"], found) if comparable else []
    if changed and not run.call.allowed.mended_rows:
        lines = [
            f'Stage "{run.stage.name}" derives other data than it did:',
            *map(str, changed),
            MENDED_ADVICE,
        ]
        lines.append(f'Undo the change to resume, or start a new run with init="{run.folder.path}".')
        raise InputError("\n".join(lines))
    return {"fingerprints": found, "layout": layout}
