"""`check`: a few steps of a user's own `fit`, in a scratch folder."""

import copy
import dataclasses
import os
import shutil
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from stoker.engine.data.sampler import StepSampler
from stoker.engine.data.seeds import derive
from stoker.engine.data.shards.source import Shards
from stoker.engine.fit import fit
from stoker.engine.run import Call
from stoker.engine.settings import Runtime
from stoker.engine.task import Stage, Task
from stoker.errors import StokerError, StokerWarning, listing
from stoker.explain.findings import Finding, Trial, idle_parameters, splitting
from stoker.explain.leakage import leakage
from stoker.explain.overfitting import overfitting
from stoker.explain.scripts import users_faults, with_script
from stoker.runs.checkpoints import CheckpointStore
from stoker.runs.events import read_events
from stoker.runs.folder import RunFolder
from stoker.runs.model_folder import read_weights

_STEPS = 6
_RESUMED_AT = 3
_ROWS_OF_SHARDS = 256

Labelled = tuple[str, Finding]
"""A finding, after the names of its stage and task if there are several."""


def _runtime(call: Call) -> Runtime:
    changes: dict[str, Any] = {"checkpoint_every": _RESUMED_AT, "keep": 1000, "stop_after": None, "track": ()}
    return dataclasses.replace(call.runtime, **changes)


def trial_run(call: Call, out: Path) -> dict[str, dict[str, Task]]:
    """A few steps of each stage, with no validation. Returns each stage's tasks."""
    seen: dict[str, dict[str, Task]] = {}

    def shortened(stage: Stage) -> Stage:
        def tasks(model: Any) -> dict[str, Task]:
            seen[stage.name] = stage.named(stage.task(model) if callable(stage.task) else stage.task)
            return {name: dataclasses.replace(task, val=None) for name, task in seen[stage.name].items()}

        task = tasks if callable(stage.task) else tasks(None)
        return dataclasses.replace(stage, task=task, steps=_STEPS, epochs=None, select=None, watch=None)

    fit(
        call.model,
        list(map(shortened, call.stages)),
        out,
        seed=call.seed,
        runtime=_runtime(call),
        init=call.init,
    )
    return seen


def findings(call: Call, again: Callable[[Path], str | None]) -> Iterator[Labelled]:
    """`again` resumes a scratch folder in a new process, and returns why that failed."""
    with tempfile.TemporaryDirectory(prefix="stoker-") as scratch:
        whole = RunFolder(Path(scratch) / "whole")
        try:
            tasks = trial_run(call, whole.path)
        except StokerError:
            if not (skips := [event for event in read_events(whole.log) if "rows" in event]):
                raise
            rows = listing(skips[0]["rows"], 12)
            raise StokerError(f"The first steps fail: a {skips[0]['reason']} on rows {rows}.") from None
        names = CheckpointStore(whole.checkpoints).names()[::-1]
        for number, stage in enumerate(call.stages, 1):
            own = [name for name in names if f"-stage{number}-" in name]
            label = stage.name if len(call.stages) > 1 else ""
            middle = next(name for name in own if name.endswith(f"-step{_RESUMED_AT}"))
            found = _resuming(whole, names[: names.index(middle) + 1], again)
            if _has_callback(call):
                caveat = "Your on_event was not called; it must not change the training."
                found = dataclasses.replace(found, message=f"{found.message} {caveat}")
            yield label, found
            runtime = dataclasses.replace(_runtime(call), checkpoint_every=None)
            trial = Trial(call.model, stage, _in_memory(tasks[stage.name], stage, call.seed), runtime)
            # After some steps, as a layer that starts at zero passes no gradient back at first.
            call.model.load_state_dict(read_weights(whole.model))
            yield label, _run_check("gradients", idle_parameters, trial)
            for name, task in trial.tasks.items():
                call.model.load_state_dict(read_weights(whole.checkpoints / own[0]))
                of_task = _of_task(trial, task, tasks[stage.name][name])
                yield from (("/".join(filter(None, [label, name])), one) for one in of_task)


def _in_memory(tasks: dict[str, Task], stage: Stage, seed: int) -> dict[str, Task]:
    """In place of shards, the rows of their first steps. Rows from all over would each cost a fetch."""
    sampler, few = StepSampler(tasks, stage.batch_size, derive(seed, stage.name)), dict(tasks)
    for name, task in tasks.items():
        if isinstance(shards := task.rows, Shards):
            lanes, rows = sampler.lanes[name], []
            for batch in range(lanes.steps_an_epoch)[: -(-_ROWS_OF_SHARDS // stage.batch_size)]:
                rows += shards.reader.training_rows(lanes, 0, batch, lanes.batch(0, batch), range(0))
            shards.close()
            few[name] = dataclasses.replace(task, rows=_Copies(rows))
    return few


@dataclasses.dataclass(frozen=True)
class _Copies:
    """Shards give a new row each time, so `augment` and `collate` may change it in place."""

    rows: list[Any]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Any:
        return copy.deepcopy(self.rows[index])


def _has_callback(call: Call) -> bool:
    return call.on_event is not None and not type(call.on_event).__module__.startswith("stoker.")


def _of_task(trial: Trial, task: Task, whole: Task) -> Iterator[Finding]:
    split = _run_check("splitting", splitting, trial, task)
    fitted = _run_check("overfitting", overfitting, trial, task)
    if split.passed and fitted.passed:
        # Again on trained weights: an untrained model's losses are all alike, which can hide a wrong Mean.
        split = _run_check("splitting", splitting, trial, task)
    yield from (split, fitted, _run_check("leakage", leakage, whole))


def _run_check(name: str, check: Callable[..., Finding], *arguments: object) -> Finding:
    try:
        with users_faults(), warnings.catch_warnings(action="ignore", category=StokerWarning):
            return check(*arguments)
    except StokerError as error:
        return Finding(name, None, f"It cannot run on this script: {error}")


def _resuming(whole: RunFolder, checkpoints: list[str], again: Callable[[Path], str | None]) -> Finding:
    """The copy is what a kill after the last of `checkpoints` would have left."""
    with tempfile.TemporaryDirectory(prefix="stoker-") as scratch:
        killed = RunFolder(scratch)
        for name in checkpoints:
            shutil.copytree(whole.checkpoints / name, killed.checkpoints / name)
        if whole.frozen.exists():
            shutil.copytree(whole.frozen, killed.frozen)
        shutil.copy(whole.record, killed.record)
        if (cause := again(killed.path)) is not None:
            changes = [
                line.strip() for line in cause.splitlines() if line.startswith("  ") and ": was " in line
            ]
            unseeded = f"Each start gives another run ({listing(changes, 2)}). Seed the data and its splits."
            return Finding("resuming", False, unseeded if changes else f"The second start failed: {cause}")
        ours, theirs = read_weights(whole.model), read_weights(killed.model)
        if differing := [
            name for name in ours if not torch.equal(ours[name].nan_to_num(), theirs[name].nan_to_num())
        ]:
            return Finding(
                "resuming",
                False,
                f"After a resume in a new process, {listing(differing, 3)} end on other values. Look for a "
                "counter or a generator of your own: keep state in buffers, and draw from the global ones.",
            )
    return Finding(
        "resuming", True, f"Resumed at step {_RESUMED_AT} in a new process, it ends on the same bits."
    )


def resume_in_new_process(
    folder: Path, script: Path, arguments: Sequence[str], started_in: Path
) -> str | None:
    """A new process has none of this one's hidden state. Returns why the resume failed, if it did."""
    command = [sys.executable, "-m", __name__, str(folder), str(script), *arguments]
    done = subprocess.run(command, cwd=started_in, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    return (done.stdout or done.stderr[-500:] or "It crashed.").strip() if done.returncode else None


def resume(folder: str, script: str, *arguments: str) -> None:
    def go_on(call: Call) -> None:
        try:
            with users_faults():
                trial_run(call, Path(folder))
        except StokerError as error:
            print(error, file=sys.__stdout__, flush=True)
            os._exit(1)
        os._exit(0)  # so that no `finally` of the script's saves a model

    with_script(Path(script), arguments, go_on)


if __name__ == "__main__":
    resume(*sys.argv[1:])
