"""What a run leaves behind: the model folder, summary.json and the page."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import nn

from stoker.decoding import decode
from stoker.engine.run import Run
from stoker.engine.state import RunState, StageResult
from stoker.errors import InputError, StokerError, warn
from stoker.report.page import save_pictures, write_report
from stoker.report.pictures import Pictures
from stoker.runs import model_folder
from stoker.runs.files import Damaged, verify, write_json
from stoker.runs.folder import RunFolder
from stoker.runs.tensors import Snapshot


@dataclass(frozen=True)
class Recipe:
    """What a program that wraps `fit` adds to a run."""

    name: str
    config: Mapping[str, Any] = field(default_factory=dict)
    """Its settings, as JSON values. A resume with others is refused."""
    data: Mapping[str, Any] = field(default_factory=dict)
    """Fingerprints of its files. A resume with others is refused."""
    command: Mapping[str, Any] = field(default_factory=dict)
    """What it takes to start the program again. It is recorded, and may change."""
    finish: Callable[[Any, Path], Mapping[str, Any]] | None = None
    """`finish(model, folder)` runs on the first rank after the last stage. What it writes into the folder
    joins the weights in model/, and what it returns joins the summary."""
    keeps: str = ""
    """The sub-module whose weights model/ holds, under their own names. By default the whole model."""
    prepare: Callable[[Path], None] | None = None
    """`prepare(run_folder)` runs on the first rank whenever the run starts or resumes, to add files to it."""


@dataclass(frozen=True)
class Result:
    """A finished run."""

    path: Path
    metrics: dict[str, Any]
    """The validation metrics of the final weights, unless a recipe gave others."""
    stages: list[StageResult]
    summary: dict[str, Any]
    """All of summary.json."""


def state_in_summary(folder: RunFolder) -> RunState | None:
    """What the summary tells of a finished run whose model is whole."""
    if (summary := folder.read_summary() or {}).get("status") != "finished":
        return None
    try:
        verify(folder.model / model_folder.MANIFEST)
    except Damaged:
        return None
    return decode(RunState, {"finished": summary["stages"]}, str(folder.summary))


def is_delivered(run: Run) -> bool:
    """Whether the summary and the model folder are whole, and are those of the finished stages."""
    told = state_in_summary(run.folder)
    return told is not None and told.finished == run.state.finished


def kept_part(model: nn.Module, recipe: Recipe | None) -> nn.Module:
    try:
        return model.get_submodule(recipe.keeps if recipe else "")
    except AttributeError as error:
        raise InputError(f"The recipe keeps a sub-module that the model lacks: {error}.") from None


def deliver(run: Run, recipe: Recipe | None) -> None:
    weights = Snapshot.of(kept_part(run.model, recipe).state_dict(keep_vars=True))
    with model_folder.staging(run.folder.model) as staged:
        with run.interruptible():
            added = dict(recipe.finish(run.model, staged) or {}) if recipe and recipe.finish else {}
        model_folder.commit(staged, run.folder.model, weights, recipe.name if recipe else None)
    if isinstance(added.get("pictures"), Pictures):  # beside model/, as they may show the user's rows
        save_pictures(run.folder, added.pop("pictures"))
    run.emit("finish")
    write_summary(run, "finished", **added)


def write_summary(run: Run, status: str, **added: Any) -> None:
    seconds = run.clock()
    price = run.runtime.price_per_hour
    metrics = run.state.stage.metrics or (run.state.finished[-1].metrics if run.state.finished else {})
    summary = {
        "status": status,
        "metrics": metrics,
        "baselines": {},
        "steps": run.state.finished_steps + run.state.stage.progress.step,
        "parameters": {
            "total": sum(parameter.numel() for parameter in run.model.parameters()),
            "trainable": sum(p.numel() for p in run.model.parameters() if p.requires_grad),
            "parts": {
                name: sum(p.numel() for p in part.parameters()) for name, part in run.model.named_children()
            },
        },
        "seconds": round(seconds, 2),
        "cost": None if price is None else price * seconds / 3600,
        "peak_memory_bytes": run.device.peak_memory_bytes(),
        "stages": _stages(run),
    }
    write_json(run.folder.summary, summary | added)


def write_unfinished(run: Run, status: str, **added: Any) -> None:
    """Say how the run ended, if the disk allows: the fault itself matters more."""
    if run.ranks.first:
        with contextlib.suppress(StokerError):
            write_summary(run, status, **added)


def leave_report(run: Run) -> None:
    """The page only shows the run, so nothing that goes wrong with it may fail the run."""
    try:
        if run.ranks.first and run.folder.summary.exists():
            write_report(run.folder)
    except Exception as error:
        warn(f"There is no new report.html: {error}")


def _stages(run: Run) -> list[dict[str, Any]]:
    return [dataclasses.asdict(result) for result in run.state.finished]
