"""Opening a run folder: start the run, or check that it is the same one and restore its state."""

import dataclasses
import json
import os
import platform
import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from stoker.engine.data.seeds import derive, seed_all
from stoker.engine.resume.choose_checkpoint import Choice, choose_checkpoint, discard_after
from stoker.engine.resume.code_changes import check_code, check_code_by_validation
from stoker.engine.resume.identity import describe, differences, length_digest, refuse_changes
from stoker.engine.resume.write_model import finished_stages, kept_module
from stoker.engine.run import Run
from stoker.engine.state import TrainState
from stoker.errors import InputError, StokerError, listing
from stoker.runs.files import FORMAT, digest_of, to_json, write_json
from stoker.runs.model_folder import open_model, read_weights
from stoker.version import __version__


@dataclass(frozen=True)
class Opening:
    """What the run folder was found to hold."""

    record: dict[str, Any]
    """The new run.json."""
    before: dict[str, Any]
    """The previous run.json; empty for a new run."""
    choice: Choice
    failed: bool
    """The last start ended in an error."""
    checkpoints_deleted: bool
    """The run is finished, and its owner has deleted its checkpoints or they are of no use."""


def open_run(run: Run) -> Opening | None:
    """None if the run is finished. Its weights are then in the model, and nothing has been written."""
    state, recipe = run.state, run.call.recipe
    with run.interruptible():
        opening = run.ranks.on_first(lambda: _inspect_folder(run))
    if opening.checkpoints_deleted:
        kept = kept_module(run.model, recipe)
        kept.load_state_dict(kept.state_dict() | dict(open_model(run.folder.model).weights()))  # but its base
        state.history.finished = run.ranks.on_first(lambda: finished_stages(run.folder) or [])
        if not (recipe and recipe.keeps):
            check_code_by_validation(run, opening.before)
        return None
    run.checkpoints.lost = opening.choice.lost
    if opening.choice.name is not None:
        check_code(run, opening.before, opening.failed)
        _restore(run, opening.choice.name)
    trained = state.stage_index == len(run.call.stages)
    if trained and run.ranks.on_first(lambda: finished_stages(run.folder)) == state.history.finished:
        run.ranks.on_first(lambda: run.checkpoints.begin(opening.choice.name))  # a bucket may need mending
        return None
    run.ranks.on_first(lambda: _prepare_folder(run, opening))
    return opening


def _inspect_folder(run: Run) -> Opening:
    """Refuse a run that differs from the folder's."""
    folder, store, before = run.folder, run.checkpoints.store, run.folder.read_record()
    if before is None and store.names():
        raise InputError(f"{folder.record} is missing. Restore it, or start a new run from these weights.")
    if before is None:
        folder.refuse_foreign_files()
    finished = None if store.names() else finished_stages(folder)
    frozen = run.checkpoints.frozen
    frozen.adopt(before or {})
    choice = Choice(None, {}) if finished else choose_checkpoint(folder)
    if not choice.exact and choice.name != store.names()[0] and (finished := finished_stages(folder)):
        choice = Choice(None, {})  # what is left of the checkpoints would overwrite the model with another
    state = TrainState()
    state.history.finished = finished or []
    if choice.name is not None:
        state.resume(store.open(choice.name, check=False))
    failed = (folder.read_summary() or {}).get("status") == "failed"
    has_trained = state.stage_index or state.position.updates or state.rollbacks.count
    if failed and not has_trained and not choice.damaged and not state.history.forked_at:
        choice = Choice(None, {})  # nothing was learnt, so the fix may change the plan
    earlier = before if before and (finished or choice.name) else None
    record = new_record(run, earlier or {})
    if earlier is not None:
        allowed = dataclasses.replace(run.call.allowed, longer=run.call.allowed.longer and not finished)
        refuse_changes(folder.path, earlier, record, state, allowed)
        if frozen.base:
            newest = state.resumed_from
            frozen.check_base(
                folder.path, newest.own_tensors("model") if newest else open_model(folder.model).weights()
            )
            record["base"] = frozen.base
    return Opening(record, before or {}, choice, failed, bool(finished))


def new_record(run: Run, earlier: dict[str, Any]) -> dict[str, Any]:
    """run.json. `earlier` is that of the start before, or of a fork's parent, or empty."""
    call, recipe, earlier_plan = run.call, run.call.recipe, earlier.get("plan", {})
    init = str(call.init) if isinstance(call.init, str | os.PathLike) else None
    record: dict[str, Any] = {
        "format": FORMAT,
        "began_in_format": run.folder.began_in_format(),
        "recipe": recipe and recipe.name,
        "config": dict(recipe.config) if recipe else {},
        "data": dict(recipe.data) if recipe else {},
        "command": dict(recipe.command) if recipe else {},
        "plan": describe(run.model, call.stages, call.seed, call.budget, earlier_plan, run.runtime.workers),
        "versions": {
            "stoker": __version__,
            "python": platform.python_version(),
            "torch": torch.__version__,
            "numpy": np.__version__,
        },
        "hardware": {"system": platform.platform(), **run.layout},
        "architecture": {name: _described(module) for name, module in run.model.named_modules()},
        "init": earlier.get("init") if earlier else init,
        **{key: earlier[key] for key in ("first_weights", "fork") if key in earlier},
    }
    return dict(json.loads(to_json(record)))


def _described(module: torch.nn.Module) -> str:
    return re.sub(r" at 0x\w+", "", f"{type(module).__name__}({module.extra_repr()})")


def first_weights(run: Run) -> str:
    """A digest of the model as it is now, which tells two runs' starts apart."""
    names = [name for name, value in run.model.state_dict().items() if isinstance(value, torch.Tensor)]
    return digest_of(run.checkpoints.frozen.digests(names))


def _restore(run: Run, name: str) -> None:
    run.checkpoints.resume(name)
    history = run.state.history
    digest = length_digest(run.call.stages[run.state.stage_index - 1], run.call.budget)
    if (last_step := history.last_step) is not None and digest != history.last_planned_from:
        # A lengthened run goes on from the last step's weights and optimiser, not from the selected weights.
        if run.checkpoints.open(last_step) is None:
            raise StokerError(
                f"{run.folder.checkpoints / last_step} is damaged, so the run cannot be lengthened."
            )
        log_bytes, seconds = history.log_bytes, history.seconds
        run.checkpoints.resume(last_step)
        history.log_bytes, history.seconds = log_bytes, seconds


def _prepare_folder(run: Run, opening: Opening) -> None:
    if opening.choice.name is None:
        run.folder.log.unlink(missing_ok=True)
    discard_after(run.checkpoints.store, opening.choice)
    write_json(run.folder.record, opening.record)
    if (recipe := run.call.recipe) and recipe.prepare:
        recipe.prepare(run.folder.path)
    run.folder.summary.unlink(missing_ok=True)


def begin_or_resume(run: Run, opening: Opening) -> None:
    """Log the start or the resume, and give a new run its first weights."""
    events, history, layout, name = run.events, run.state.history, run.layout, opening.choice.name
    events.stage_name = run.stage.name
    run.ranks.on_first(lambda: run.checkpoints.begin(name))
    for damage in opening.choice.damaged.values():
        events.warn(f"{damage}. Falling back to {name}.")
    if name is None:
        events.emit("start", **layout)
    else:
        changed = {"changed_code": True} if run.call.allowed.loss_may_change or opening.failed else {}
        events.emit("resume", checkpoint=name, **changed, **layout)
        if changes := list(differences(history.layout, layout)):
            run.state.stage.micro_batch = None  # it was found for another machine or setting
            listed = "; ".join(str(change).strip() for change in changes)
            events.warn(f"The run goes on with the same rows, but its numbers may now differ ({listed}).")
    if run.runtime.deterministic and run.device.where.type == "mps":
        events.warn(
            "torch does not promise that MPS kernels repeat their results, so a resume sees the same rows "
            "but may not give the same bits. `stoker doctor` tells whether it does here.",
        )
    history.layout = layout
    if name is None:
        # A recipe resumes without the weights that it began with, so it has no base.
        given = {} if run.call.recipe else run.ranks.on_first(run.checkpoints.frozen.possible_base)
        initialize(run)
        run.ranks.on_first(lambda: _record_first_weights(run, opening.record, given))


def _record_first_weights(run: Run, record: dict[str, Any], given: dict[str, str]) -> None:
    """The base is what the script has to give at each start, so it has nothing that `init` set."""
    frozen = run.checkpoints.frozen
    frozen.base = given if run.call.init is None else frozen.unchanged(given)
    base = {"base": frozen.base} if frozen.base else {}
    write_json(run.folder.record, record | base | {"first_weights": first_weights(run)})


def initialize(run: Run) -> None:
    """Give a new run its first weights, the same on every rank."""
    if callable(init := run.call.init):
        seed_all(derive(run.call.seed, "init"), run.device.where)
        with run.interruptible(), torch.no_grad():
            init(run.model)
    elif init is not None:
        stored, own = read_weights(init), run.model.state_dict()
        matching = {name: t for name, t in stored.items() if name in own and t.shape == own[name].shape}
        if not matching:
            raise InputError(f"No weight in {init} has the name and shape of one in this model.")
        run.model.load_state_dict(matching, strict=False)
        if left := [name for name in own if name not in matching]:
            run.events.warn(f"{init} has nothing of the right shape for {listing(left)}, which start afresh.")
    if run.ranks.count > 1:
        for tensor in run.model.state_dict().values():
            run.ranks.broadcast(tensor)
