"""Where a fork leaves its parent: the step in the parent's log, and the checkpoint nearest before it."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stoker.engine.settings import require_count
from stoker.engine.state import TrainState
from stoker.errors import InputError
from stoker.runs.buckets import is_url, shown
from stoker.runs.checkpoints import CheckpointStore, serial_of
from stoker.runs.events import Event, located_events, read_events
from stoker.runs.files import Damaged, digest_of
from stoker.runs.folder import RunFolder

STEPS = ("train", "skip")
"""The events of which each step has one."""


@dataclass(frozen=True)
class Fork:
    run: str
    """The parent's absolute path, or its URL."""
    step: int
    """The parent's steps that the fork keeps, over all stages."""

    @classmethod
    def of(cls, given: Any) -> "Fork":
        if not (isinstance(given, tuple | list) and len(given) == 2) or not isinstance(
            given[0], str | os.PathLike
        ):
            raise InputError('A fork is a run and a step, as in fork=("runs/mine", 400).')
        run, step = given
        require_count("the step of a fork", step, least=0)
        return cls(shown(run) if is_url(run) else str(Path(run).expanduser().resolve()), int(step))

    def is_recorded_in(self, record: dict[str, Any]) -> bool:
        """The parent may have been moved or deleted since."""
        if (own := record.get("fork")) is None or own["step"] != self.step:
            return False
        if self.run == own["run"] or is_url(self.run):
            return bool(self.run == own["run"])
        if not Path(self.run).exists():
            return Path(own["run"]).name == Path(self.run).name
        return bool(own["identity"] == identity_of(RunFolder(self.run)))


def identity_of(run: RunFolder) -> str:
    """A digest that only a run and its copies share. A fork's log begins as its parent's does."""
    events = read_events(run.log) if "fork" in (run.read_record() or {}) else ()
    return digest_of([next(read_events(run.log), None), *(own for own in events if own["event"] == "fork")])


@dataclass(frozen=True)
class Point:
    stage: int
    step: int
    """Within that stage."""
    log_bytes: int
    """The length of the parent's log up to there."""
    lengths: dict[str, int]
    """The planned steps of each stage, as the parent last had them."""


def find_point(parent: RunFolder, wanted: int) -> Point:
    """After a rollback, it is the last time that the parent took the step."""
    record = parent.require_record()
    if (own := record.get("fork")) and (wanted < own["step"] or "checkpoint" not in own):
        raise InputError(
            f"The first {own['step']:,} steps of {parent.name} are those of {own['run']}. Fork that."
        )
    names, lengths, taken = list(record["plan"]["stages"]), dict[str, int](), dict[str, int]()
    found: tuple[int, int] | None = None
    end: int | None = None
    for offset, event in located_events(parent.log):
        name, kind = event["stage"], event["event"]
        lengthens = kind == "stage" and lengths.get(name, event["steps"]) != event["steps"]
        if found and end is None and (lengthens or kind in (*STEPS, "error", "stage_end", "rollback")):
            end = offset
        if kind in STEPS or (kind == "stage" and not lengths):
            taken[name] = event["step"]
            if sum(taken.values()) == wanted:
                found, end = (names.index(name), event["step"]), None
        if kind == "stage":
            lengths[name] = event["steps"]
        elif kind == "rollback":
            taken[name] = event["to_step"]
    if found is None or wanted > sum(taken.values()):
        raise InputError(f"{parent.name} has no step {wanted:,}. It has taken {sum(taken.values()):,}.")
    return Point(*found, parent.log.stat().st_size if end is None else end, lengths)


def checkpoint_before(parent: RunFolder, point: Point) -> str | None:
    """The newest whole one from which the steps up to the point can be repeated. None is the run's start."""
    store, own = CheckpointStore(parent.checkpoints), parent.require_record().get("fork")
    last_rollback, selected = -1, dict[str, int]()
    for at, event in located_events(parent.log):
        last_rollback = at if event["event"] == "rollback" and at < point.log_bytes else last_rollback
        selected |= {event["stage"]: event["step"]} if event.get("best") else {}
    stages = list(parent.require_record()["plan"]["stages"])
    for name in store.names():
        if own and serial_of(name) < serial_of(own["checkpoint"]):
            break  # the steps after it had other settings
        try:
            state = TrainState().resume(store.open(name, check=False))
            if state.history.log_bytes > point.log_bytes or state.stage_index > point.stage:
                continue
            needs, best = {name, state.stage.entry}, state.selection.best
            if best and best.step == selected.get(stages[state.stage_index]):  # no later step beat it
                needs.add(best.checkpoint)
            if state.history.log_bytes <= last_rollback:
                needs |= {anchor.checkpoint for anchor in state.rollbacks.anchors}
            for need in filter(None, needs):
                store.open(need)
        except Damaged:
            continue
        return name
    if own:
        raise InputError(f"{parent.name} has no whole checkpoint before that step. Choose a later one.")
    return None


@dataclass(frozen=True)
class Logged:
    """One of the parent's steps."""

    event: Event
    lengths: dict[str, int]
    """The planned steps of the stages that had begun."""
    layout: Event
    """The start or the resume before it."""


def steps_after(log: Path, count: int) -> tuple[list[Logged], dict[str, int]]:
    """All but the first `count`, and the stages' lengths at the end of the log."""
    found, lengths, layout = [], dict[str, int](), Event()
    for _, event in located_events(log):
        if event["event"] in ("start", "resume"):
            layout = event
        elif event["event"] == "stage":
            lengths = lengths | {event["stage"]: event["steps"]}
        elif event["event"] in STEPS and (count := count - 1) < 0:
            kept = {key: event.get(key) for key in ("event", "stage", "step", "loss", "lr")}
            found.append(Logged(kept, lengths, layout))
    return found, lengths
