"""Opening a run folder: start the run, or check that it is the same one and take up its state."""

import dataclasses
import json
import os
import platform
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from stoker.decoding import decode
from stoker.engine.data.seeds import derive, seed_all
from stoker.engine.resume.choose_checkpoint import Choice, choose_checkpoint, discard_after
from stoker.engine.resume.identity import (
    describe,
    differences,
    keep_selection_as_begun,
    length_digest,
    refuse_changes,
)
from stoker.engine.resume.write_model import Recipe, state_in_summary
from stoker.engine.run import Run
from stoker.engine.state import RunState
from stoker.engine.task import Stage
from stoker.errors import InputError, StokerError, listing
from stoker.runs.checkpoints import Checkpoint
from stoker.runs.files import FORMAT, to_json, write_json
from stoker.runs.model_folder import read_weights
from stoker.version import __version__

Init = str | os.PathLike[str] | Callable[[Any], None]


@dataclass(frozen=True)
class Opening:
    record: dict[str, Any]
    choice: Choice
    only_the_model: bool = False
    """The run is finished, and its owner has deleted its checkpoints."""
    failed: bool = False
    """Its last start ended in an error."""
    before: dict[str, Any] = field(default_factory=dict)
    """The record of that start."""


def inspect_folder(run: Run, stages: Sequence[Stage], recipe: Recipe | None) -> Opening:
    """On the first rank: refuse a run that differs from the folder's. This writes nothing."""
    before = run.folder.read_record()
    if before is None and run.store.names():
        raise InputError(
            f"{run.folder.record} is missing. Restore it, or start a new run from these weights."
        )
    if before is None:
        run.folder.refuse_foreign_files()
    finished = None if run.store.names() else state_in_summary(run.folder)
    choice = Choice(None, {}) if finished else choose_checkpoint(run.folder)
    state = state_of(run.store.open(choice.name, check=False)) if choice.name else finished
    failed = (run.folder.read_summary() or {}).get("status") == "failed"
    if (
        state
        and failed
        and not (state.finished or state.stage.progress.updates or state.stage.rollbacks or choice.damaged)
    ):
        state, choice = None, Choice(None, {})  # nothing was learnt, so whatever mends it may change the plan
    earlier = before["plan"] if before and state else {}
    record = {
        "format": FORMAT,
        "began_in_format": run.folder.began_in_format(),
        "recipe": recipe and recipe.name,
        "config": dict(recipe.config) if recipe else {},
        "data": dict(recipe.data) if recipe else {},
        "command": dict(recipe.command) if recipe else {},
        "plan": describe(run.model, stages, run.seed, run.budget, earlier, run.runtime.workers),
        "versions": {
            "stoker": __version__,
            "python": platform.python_version(),
            "torch": torch.__version__,
            "numpy": np.__version__,
        },
        "hardware": {"system": platform.platform(), **run.layout()},
    }
    record = json.loads(to_json(record))
    if before is not None and state is not None:
        keep_selection_as_begun(record["plan"], earlier, state)
        allowed = dataclasses.replace(run.allowed, longer=run.allowed.longer and finished is None)
        refuse_changes(run.folder.path, before, record, state, allowed)
    return Opening(record, choice, finished is not None, failed, before or {})


def take_up(run: Run, opening: Opening, stages: Sequence[Stage]) -> Checkpoint | None:
    """Load the chosen checkpoint's state and weights."""
    if opening.choice.name is None:
        return None
    checkpoint = load(run, opening.choice.name)
    state = run.state
    lengthened = length_digest(stages[len(state.finished) - 1], run.budget) != state.last_planned_from
    if state.last_step is not None and lengthened:
        # Training goes on from the last step's weights and optimiser, not from the selected weights.
        if run.checkpoint(state.last_step) is None:
            raise StokerError(
                f"{run.store.path / state.last_step} is damaged, so the run cannot be lengthened."
            )
        checkpoint = load(run, state.last_step)
        run.state = dataclasses.replace(run.state, log_bytes=state.log_bytes, seconds=state.seconds)
    return checkpoint


def load(run: Run, name: str) -> Checkpoint:
    checkpoint = run.store.open(name, check=False)
    run.state = state_of(checkpoint)
    run.model.load_state_dict(dict(checkpoint.tensors("model")))
    return checkpoint


def state_of(checkpoint: Checkpoint) -> RunState:
    return decode(RunState, checkpoint.manifest["state"], str(checkpoint.path))


def prepare_folder(run: Run, opening: Opening, recipe: Recipe | None) -> None:
    """On the first rank, once there is work to do."""
    if opening.choice.name is None:
        run.folder.log.unlink(missing_ok=True)
    discard_after(run.store, opening.choice)
    write_json(run.folder.record, opening.record)
    if recipe and recipe.prepare:
        recipe.prepare(run.folder.path)
    run.folder.summary.unlink(missing_ok=True)


def announce(run: Run, opening: Opening) -> None:
    for damage in opening.choice.damaged.values():
        run.notify("warning", f"{damage}. Falling back to {opening.choice.name}.")
    layout = run.layout()
    if opening.choice.name is None:
        run.emit("start", **layout)
    else:
        changed = {"changed_code": True} if run.allowed.other_numbers or opening.failed else {}
        run.emit("resume", checkpoint=opening.choice.name, **changed, **layout)
        if changes := list(differences(run.state.layout, layout)):
            run.state.stage.micro_batch = None  # it was found for another machine or setting
            listed = "; ".join(str(change).strip() for change in changes)
            run.notify(
                "warning", f"The run goes on with the same rows, but its numbers may now differ ({listed})."
            )
    if run.runtime.deterministic and run.device.where.type == "mps":
        run.notify(
            "warning",
            "torch does not promise that MPS kernels repeat their results, so a resume sees the same rows "
            "but may not give the same bits. `stoker doctor` tells whether it does here.",
        )
    run.state.layout = layout


def initialize(run: Run, init: Init | None) -> None:
    """Give a new run its first weights, the same on every rank."""
    if callable(init):
        seed_all(derive(run.seed, "init"), run.device.where)
        with run.interruptible(), torch.no_grad():
            init(run.model)
    elif init is not None:
        stored, own = read_weights(init), run.model.state_dict()
        fitting = {name: t for name, t in stored.items() if name in own and t.shape == own[name].shape}
        if not fitting:
            raise InputError(f"No weight in {init} has the name and shape of one in this model.")
        run.model.load_state_dict(fitting, strict=False)
        if left := [name for name in own if name not in fitting]:
            run.notify(
                "warning", f"{init} has nothing of the right shape for {listing(left)}, which start afresh."
            )
    if run.ranks.count > 1:
        for tensor in run.model.state_dict().values():
            run.ranks.broadcast(tensor)
