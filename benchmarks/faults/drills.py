"""The same faults for Stoker, HF Trainer and Lightning. Needs the `peers` extra."""

import dataclasses
import functools
import os
import signal
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch

from benchmarks.faults import with_peers, with_stoker
from benchmarks.faults.job import CONTEXT, Attempt, Job
from benchmarks.reporting import print_table

TRAINERS = {
    "Stoker": with_stoker.train,
    "HF Trainer": with_peers.hf_trainer,
    "Lightning": with_peers.lightning_trainer,
}
JOB = Job()
PASS = "pass"


def interrupted(attempt: Attempt, job: Job = JOB, number: int = signal.SIGKILL) -> int:
    """In step 68, which is neither at a checkpoint nor at the end of an epoch."""
    return attempt.run(dataclasses.replace(job, signal_at=(68, number)))


def twin(attempt: Attempt) -> Attempt:
    return Attempt(attempt.trainer, attempt.folder.with_name(attempt.folder.name + "-twin"))


def weight_files(attempt: Attempt) -> list[Path]:
    """Those of the newest checkpoint."""
    files = [path for name in ("model.safetensors", "last*.ckpt") for path in attempt.folder.rglob(name)]
    return sorted(files, key=lambda path: path.stat().st_mtime_ns)[-1:]


def kill(attempt: Attempt, augment: bool) -> str:
    job, straight = Job(augment=augment), twin(attempt)
    interrupted(attempt, job)
    if attempt.run(job) or straight.run(job):
        return "cannot resume"
    return PASS if torch.equal(attempt.weights(), straight.weights()) else "weights differ"


def kill_inside_a_save(attempt: Attempt) -> str:
    def files() -> set[str]:
        return {f"{root}/{name}" for root, _, names in os.walk(attempt.folder / "run") for name in names}

    process = attempt.start(Job(pause=0.01))
    attempt.wait_for_steps(process, 39)
    before = files()
    while process.is_alive() and files() <= before:
        pass
    process.kill()
    process.join()
    return "cannot resume" if attempt.run(JOB) else PASS


def damage(attempt: Attempt, flip: bool) -> str:
    undamaged = twin(attempt)
    for each in (attempt, undamaged):
        interrupted(each)
    [file] = weight_files(attempt)
    data = bytearray(file.read_bytes())
    data[len(data) // 4] ^= 0x10
    file.write_bytes(data if flip else data[: len(data) // 2])
    if attempt.run(JOB) or undamaged.run(JOB):
        return "fails, no fallback"
    return PASS if attempt.steps > undamaged.steps else "loads it"


def stop_by(attempt: Attempt, number: int) -> str:
    code = interrupted(attempt, number=number)
    if attempt.run(JOB):
        return "cannot resume"
    redone = attempt.steps - JOB.steps
    faults = [f"loses {redone} step{'s' * (redone > 1)}"] * (redone > 0) + ["exits 0"] * (code == 0)
    return ", ".join(faults) or PASS


def full_disk(attempt: Attempt) -> str:
    interrupted(attempt)
    if attempt.run(Job(largest_file=500_000)) == 0:
        return "not reported"
    return "cannot resume" if attempt.run(JOB) else PASS


def bad_batch(attempt: Attempt) -> str:
    if attempt.run(Job(nan_at=30)):
        return "fails"
    return PASS if attempt.weights().isfinite().all() else "NaN weights, exits 0"


def change(attempt: Attempt, job: Job) -> str:
    interrupted(attempt)
    return PASS if attempt.run(job) else "not noticed"


def second_process(attempt: Attempt) -> str:
    first = attempt.start(Job(pause=1))
    attempt.wait_for_steps(first, 1)
    code = attempt.run(JOB)
    first.kill()
    first.join()
    return PASS if code and attempt.run(JOB) == 0 else "both write"


def restart(attempt: Attempt, job: Job) -> str:
    attempt.run(job)
    steps = attempt.steps
    if attempt.run(job):
        return "fails"
    more = attempt.steps - steps
    return f"takes {more} more step{'s' * (more > 1)}" if more else PASS


def move(attempt: Attempt) -> str:
    interrupted(attempt)
    moved = twin(attempt)
    attempt.folder.rename(moved.folder)
    notes = weight_files(moved)[0].with_name("notes.txt")
    notes.write_text("mine")
    if moved.run(JOB) or moved.steps > JOB.steps + 20:
        return "cannot resume"
    return PASS if notes.exists() else "deletes the file"


DRILLS: dict[str, Callable[[Attempt], str]] = {
    "1. SIGKILL, with dropout": functools.partial(kill, augment=False),
    "1. SIGKILL, with random augmentation too": functools.partial(kill, augment=True),
    "1. SIGKILL inside a save": kill_inside_a_save,
    "2. Newest checkpoint truncated": functools.partial(damage, flip=False),
    "2. One bit flipped": functools.partial(damage, flip=True),
    "3. SIGTERM": functools.partial(stop_by, number=signal.SIGTERM),
    "3. SIGINT": functools.partial(stop_by, number=signal.SIGINT),
    "3. SIGUSR1": functools.partial(stop_by, number=signal.SIGUSR1),
    "4. No room for a checkpoint": full_disk,
    "5. One batch of NaN": bad_batch,
    "6. Other data on resume": functools.partial(change, job=Job(other_data=True)),
    "6. Another learning rate on resume": functools.partial(change, job=Job(lr=1e-4)),
    "7. A second process": second_process,
    "8. A finished run started again": functools.partial(restart, job=JOB),
    "8. An early-stopped run started again": functools.partial(restart, job=Job(patience=2)),
    "9. Moved, with a user's file beside the weights": move,
}


def main() -> None:
    CONTEXT.set_forkserver_preload([with_peers.__name__, with_stoker.__name__])
    with tempfile.TemporaryDirectory() as scratch:
        rows = [
            [name, *(drill(Attempt(t, Path(scratch) / f"{number}-{who}")) for who, t in TRAINERS.items())]
            for number, (name, drill) in enumerate(DRILLS.items())
        ]
    print_table(["Drill", *TRAINERS], rows, device="cpu")


if __name__ == "__main__":
    main()
