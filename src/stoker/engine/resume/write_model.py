"""What a run leaves behind: the model folder and summary.json."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

from torch import nn

from stoker.decoding import decode
from stoker.engine.optim.parameters import within
from stoker.engine.parts import StageResult
from stoker.engine.resume.adapters import write_adapters
from stoker.engine.run import Run
from stoker.engine.settings import Recipe
from stoker.errors import InputError, StokerError, Stopped
from stoker.runs import model_folder
from stoker.runs.files import Damaged, verify, write_json, writing
from stoker.runs.folder import RunFolder
from stoker.runs.tensors import HostTensors


def finished_stages(folder: RunFolder) -> list[StageResult] | None:
    """The stages in summary.json; None unless the run is finished and its model is intact."""
    if (summary := folder.read_summary() or {}).get("status") != "finished":
        return None
    try:
        verify(folder.model / model_folder.MANIFEST)
    except Damaged:
        return None
    return [decode(StageResult, stage, str(folder.summary)) for stage in summary["stages"]]


def kept_module(model: nn.Module, recipe: Recipe | None) -> nn.Module:
    try:
        return model.get_submodule(recipe.keeps if recipe else "")
    except AttributeError as error:
        raise InputError(f"The recipe keeps a sub-module that the model lacks: {error}.") from None


def write_model(run: Run) -> None:
    recipe = run.call.recipe

    def write() -> None:
        kept, frozen = kept_module(run.model, recipe), run.checkpoints.frozen
        frozen.mend()  # the result is read with these files, and no resume will follow
        with model_folder.staging(run.folder.model) as staged:
            with writing(run.folder.model):
                adapted = write_adapters(kept, staged)
            base = frozen.unchanged(frozen.base) if adapted else {}  # an adapter goes without its base
            named = kept.state_dict(keep_vars=True)
            left_out = {name for name in base if any(within(name, part) for part in adapted)}
            weights = HostTensors.of({name: t for name, t in named.items() if name not in left_out})
            with run.interruptible():
                added = dict(recipe.finish(run.model, staged) or {}) if recipe and recipe.finish else {}
            base_file = frozen.base_file() if left_out else None
            model_folder.commit(staged, run.folder.model, weights, recipe.name if recipe else None, base_file)
        run.events.emit("finish")
        _write_summary(run, "finished", **added)

    run.model.eval()
    run.ranks.on_first(write)


@contextlib.contextmanager
def summary_on_error(run: Run) -> Iterator[None]:
    """Write summary.json for a run that stops or fails. Failing to write it must not hide the error."""
    try:
        yield
    except (Stopped, Exception) as error:
        if run.ranks.first:
            with contextlib.suppress(StokerError):
                status = "stopped" if isinstance(error, Stopped) else "failed"
                _write_summary(run, status, reason=str(error) or type(error).__name__)
        raise


def _write_summary(run: Run, status: str, **added: Any) -> None:
    state, finished, price = run.state, run.state.history.finished, run.runtime.price_per_hour
    seconds = state.clock()
    metrics = state.selection.metrics or (finished[-1].metrics if finished else {})
    summary = {
        "status": status,
        "metrics": metrics,
        "baselines": {},
        "steps": state.earlier_steps + state.position.step,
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
        "stages": [dataclasses.asdict(result) for result in finished],
    }
    write_json(run.folder.summary, summary | added)
