"""The doctor's checks in their order, and their verdicts."""

import contextlib
import shutil
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import torch

from stoker.engine.hardware.ranks import Ranks
from stoker.engine.public import Device, Runtime
from stoker.engine.safety.stop import start_time
from stoker.errors import StokerError, listing
from stoker.explain.doctor import disk, trial
from stoker.explain.doctor.children import run_children
from stoker.explain.findings import Finding
from stoker.runs.files import read_json

_MOST_SECONDS = 110.0
_MOST_LOSS_LEFT = 0.5
_CHECKS = ("disk", "folder", "training", "resume", "speed")


@dataclass
class Examination:
    """A figure is None if a failed check kept it from being measured."""

    device: str
    precision: str
    torch: str
    ranks: int
    folder: Path
    exact_resume: bool = False
    tokens_per_second: float | None = None
    tokens_per_second_nondeterministic: float | None = None
    free_bytes: int | None = None
    write_bytes_per_second: float | None = None
    checks: list[Finding] = field(default_factory=list)

    def passes(self, finding: Finding) -> bool:
        self.checks.append(finding)
        return bool(finding.passed)


def examine(ranks: Ranks, device: str, folder: Path) -> Examination:
    """All ranks call this, and get the same verdicts."""
    chosen = Device.of(Runtime(device))
    found = Examination(chosen.name, chosen.precision, str(torch.__version__), ranks.count, folder)
    with contextlib.ExitStack() as stack:
        found, scratch = ranks.on_first(lambda: (found, _check_disk(found, stack)))
        if scratch is not None and found.passes(disk.sharing(ranks, scratch)):
            _check_training(found, ranks, device, scratch)
        ranks.gather(None)  # no rank reads the scratch folder any more
    found.checks += [Finding(name, None, "An earlier check failed.") for name in _CHECKS[len(found.checks) :]]
    return found


def _check_disk(found: Examination, stack: contextlib.ExitStack) -> Path | None:
    """A scratch folder that lasts as long as the `stack`, if the disk is fit for one."""
    found.free_bytes = shutil.disk_usage(found.folder).free
    free = f"{found.free_bytes / 1e9:,.1f} GB are free in {found.folder}"
    if found.free_bytes < disk.LEAST_FREE_BYTES:
        found.passes(Finding("disk", False, f"Only {free}. Free some space, or pass another --folder."))
        return None
    try:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory("", "stoker-doctor-", found.folder)))
        found.write_bytes_per_second = speed = round(disk.write_bytes_per_second(scratch))
    except (OSError, StokerError) as error:
        cause = getattr(error.__cause__ or error, "strerror", None) or error.__cause__ or error
        message = f"{found.folder} cannot be written ({cause}). Pass another --folder."
        found.passes(Finding("disk", False, message))
        return None
    found.passes(
        Finding("disk", True, f"{free}, and a checkpoint is written at {speed / 1e6:,.0f} MB a second.")
    )
    return scratch


def _check_training(found: Examination, ranks: Ranks, device: str, scratch: Path) -> None:
    def on_the_device(job: str) -> str | None:
        arguments = ["-m", trial.__name__, job, str(scratch), device]
        return run_children(ranks, arguments, start_time() + _MOST_SECONDS)

    fault = on_the_device("die")
    if ranks.on_first(trial.killed_mark(scratch).exists):
        fault = on_the_device("resume")
    else:
        fault = fault or f"It never took step {trial.KILLED_AT}."
    if fault is not None:
        found.passes(Finding("training", False, fault))
        return
    measured = ranks.on_first(lambda: trial.Measured(**read_json(trial.measured_file(scratch))))
    found.passes(_learning(measured))
    found.exact_resume = found.passes(_resuming(measured))
    found.tokens_per_second = repeatable = measured.tokens_per_second
    found.tokens_per_second_nondeterministic = free = measured.tokens_per_second_nondeterministic
    speeds = f"{repeatable:,.0f} tokens a second with deterministic kernels, and {free:,.0f} without."
    found.passes(Finding("speed", True, speeds))


def _learning(measured: trial.Measured) -> Finding:
    if measured.skipped_steps:
        return Finding("training", False, f"In {measured.skipped_steps} steps, a number was not finite.")
    first, last = measured.losses[0], measured.losses[-1]
    learnt = last < _MOST_LOSS_LEFT * first
    told = (
        f"A transformer of {measured.parameters:,} parameters took its loss from {first:.2f} to {last:.2f}."
    )
    return Finding("training", learnt, told + " It should halve: the device computes wrongly." * (not learnt))


def _resuming(measured: trial.Measured) -> Finding:
    story = f"Killed at step {trial.KILLED_AT} and resumed from step {measured.resumed_at}, the run ends on"
    if not measured.resumed_at:
        return Finding(
            "resume", False, f"The checkpoints before the kill at step {trial.KILLED_AT} were lost."
        )
    if measured.differing_tensors:
        return Finding(
            "resume",
            False,
            f"{story} other bits than an uninterrupted one, in {listing(measured.differing_tensors, 3)}. "
            "Runs here resume with the same rows, but not with the same numbers.",
        )
    return Finding("resume", True, f"{story} the same bits as an uninterrupted one.")
