"""Training from a finished run: a small encoder first, and then the run's own recipe with that encoder."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from stoker.engine.settings import Budget
from stoker.errors import InputError
from stoker.kit.config import TrainConfig
from stoker.runs.buckets import is_url, shown
from stoker.runs.folder import RunFolder

if TYPE_CHECKING:
    from stoker.kit.teaching import TeacherRun

_ENCODER_RUN = "encoder-run"
_ENCODER_SHARE = 0.75


@dataclass(frozen=True)
class Link:
    """One of the two runs."""

    recipe: str
    settings: TrainConfig
    data: Path
    out: Path


def links(asked: Link, teacher: "TeacherRun", extend: bool) -> list[Link]:
    """The encoder's run lies inside that of the task. A budget is for both."""
    settings, texts, out = asked.settings, asked.data, asked.out
    if is_url(out):
        raise InputError(f"--out {shown(out)}: a student of a run needs a folder on this machine.")
    folder, encoder_run = RunFolder(out), out / _ENCODER_RUN
    if (record := folder.read_record()) is None:
        folder.refuse_foreign_files()
    elif _ENCODER_RUN not in Path(record["command"].get("settings", {}).get("encoder") or "").parts:
        raise InputError(f"{out} holds another run. Choose another folder.")
    elif extend:
        raise InputError(
            f"The task in {out} trains on the encoder as it is. For a longer run, use a new --out."
        )
    seconds = settings.budget and Budget(settings.budget).seconds
    first, second = (
        f"{seconds * s:.12g}s" if seconds else None for s in (_ENCODER_SHARE, 1 - _ENCODER_SHARE)
    )
    student = teacher.student(texts, encoder=str(encoder_run / "model"), seed=settings.seed, budget=second)
    return [
        Link(asked.recipe, dataclasses.replace(settings, budget=first), texts, encoder_run),
        Link(teacher.recipe, student, teacher.data, out),
    ]


def paused_encoder(run: Path) -> RunFolder | None:
    """The encoder's run in `run`, if the task's has not begun."""
    if is_url(run) or RunFolder(run).record.exists():
        return None
    return inner if (inner := RunFolder(run / _ENCODER_RUN)).record.exists() else None


def as_commanded(encoders: TrainConfig) -> TrainConfig:
    """From the settings of the encoder's run back to those of the command."""
    seconds = encoders.budget and Budget(encoders.budget).seconds
    return dataclasses.replace(encoders, budget=f"{seconds / _ENCODER_SHARE:.12g}s" if seconds else None)
