"""`check`: a few steps of a user's own `fit`, in a scratch folder."""

import dataclasses
import functools
import shutil
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from stoker.engine.fit import Call, fit
from stoker.engine.settings import Runtime
from stoker.engine.task import Stage, Task
from stoker.errors import StokerError, StokerWarning, listing
from stoker.explain.findings import Finding, Trial
from stoker.explain.scripts import with_script
from stoker.runs.checkpoints import CheckpointStore
from stoker.runs.folder import RunFolder
from stoker.runs.model_folder import read_weights

_STEPS = 6
_RESUMED_AT = 3

Placed = tuple[str, Finding]
"""With its stage and task, where there are several."""


def check_script(script: Path, arguments: Sequence[str], tell: Callable[[str, Finding], None]) -> None:
    again = functools.partial(
        _resume_in_new_process, script=script, arguments=arguments, started_in=Path.cwd()
    )

    def check(call: Call) -> None:
        for place, finding in findings(call, again):
            tell(place, finding)

    with_script(script, arguments, check)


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
        return dataclasses.replace(stage, task=task, steps=_STEPS, epochs=None, select=None)

    fit(
        call.model,
        list(map(shortened, call.stages)),
        out,
        seed=call.seed,
        runtime=_runtime(call),
        init=call.init,
    )
    return seen


def findings(call: Call, again: Callable[[Path], str | None]) -> Iterator[Placed]:
    with tempfile.TemporaryDirectory(prefix="stoker-") as scratch:
        whole = RunFolder(Path(scratch) / "whole")
        tasks = trial_run(call, whole.path)
        names = CheckpointStore(whole.checkpoints).names()[::-1]
        for number, stage in enumerate(call.stages, 1):
            own = [name for name in names if f"-stage{number}-" in name]
            place = stage.name * (len(call.stages) > 1)
            middle = next(name for name in own if name.endswith(f"-step{_RESUMED_AT}"))
            yield place, _resuming(whole, names[: names.index(middle) + 1], again)
            trial = Trial(
                call.model,
                stage,
                tasks[stage.name],
                dataclasses.replace(_runtime(call), checkpoint_every=None),
            )
            # After some steps, as a layer that starts at zero passes no gradient back at first.
            call.model.load_state_dict(read_weights(whole.model))
            yield place, trial.gradients()
            call.model.load_state_dict(read_weights(whole.checkpoints / own[0]))
            for task in trial.tasks:
                for check in (trial.splitting, trial.overfitting, trial.leakage):
                    with warnings.catch_warnings(action="ignore", category=StokerWarning):  # given above
                        finding = check(task)
                    yield "/".join(filter(None, [place, task])), finding


def _resuming(whole: RunFolder, checkpoints: list[str], again: Callable[[Path], str | None]) -> Finding:
    """The copy is what a kill after the last of `checkpoints` would have left."""
    with tempfile.TemporaryDirectory(prefix="stoker-") as scratch:
        killed = RunFolder(scratch)
        for name in checkpoints:
            shutil.copytree(whole.checkpoints / name, killed.checkpoints / name)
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


def _resume_in_new_process(
    folder: Path, script: Path, arguments: Sequence[str], started_in: Path
) -> str | None:
    """Which has none of this one's state. Returns why it failed."""
    command = [sys.executable, "-m", __name__, str(folder), str(script), *arguments]
    done = subprocess.run(command, cwd=started_in, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    return (done.stdout or done.stderr[-500:] or "It crashed.").strip() if done.returncode else None


def resume(folder: str, script: str, *arguments: str) -> None:
    try:
        with_script(Path(script), arguments, lambda call: trial_run(call, Path(folder)))
    except StokerError as error:
        print(error)
        sys.exit(1)


if __name__ == "__main__":
    resume(*sys.argv[1:])
