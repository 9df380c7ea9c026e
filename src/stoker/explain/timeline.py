"""Finding one step in a run's log, and the checkpoint from which the engine gets there soonest."""

from dataclasses import dataclass

from stoker.engine.state import TrainState
from stoker.errors import InputError, suggest
from stoker.runs.checkpoints import CheckpointStore
from stoker.runs.events import Event, located_events
from stoker.runs.files import Damaged
from stoker.runs.folder import RunFolder

_NO_LAYOUT = {"event", "stage", "step", "time", "checkpoint"}


@dataclass(frozen=True)
class Target:
    """A step that was taken. After a rollback, the last time that it was."""

    event: Event
    offset: int
    """Of its line in the log."""
    layout: Event
    """The start or the resume before it."""
    planned_steps: dict[str, int]
    """Of each stage so far."""


def find_step(folder: RunFolder, step: int, stage: str | None) -> Target:
    """Without a `stage`: one that skipped this step or raised in it, or else the last that took it."""
    layout, planned, reached, found = Event(), dict[str, int](), dict[str, int](), dict[str, Target]()
    for offset, event in located_events(folder.log):
        if event["event"] in ("start", "resume"):
            layout = event
        elif event["event"] == "stage":
            planned[event["stage"]] = event["steps"]
        elif event["event"] in ("train", "error") or (event["event"] == "skip" and "rows" in event):
            reached[event["stage"]] = max(event["step"], reached.get(event["stage"], 0))
            if event["step"] == step and stage in (None, event["stage"]):
                found[event["stage"]] = Target(event, offset, layout, dict(planned))
    if found:
        return max(found.values(), key=lambda target: (target.event["event"] != "train", target.offset))
    if stage is not None and reached and stage not in reached:
        raise InputError(f'{folder.path} took no step in a stage "{stage}". {suggest(stage, reached)}')
    taken = "; ".join(f'1 to {last:,} of stage "{name}"' for name, last in reached.items()) or "none so far"
    raise InputError(f"{folder.path} has no step {step:,}. Its steps are {taken}.")


def last_step(folder: RunFolder, stage: str | None) -> Target:
    """Of that stage, or else of the run."""
    taken = {e["stage"]: e["step"] for _, e in located_events(folder.log) if e["event"] == "train"}
    if stage is None and taken:
        stage = list(taken)[-1]
    return find_step(folder, taken.get(stage, 1), stage)


@dataclass(frozen=True)
class Route:
    checkpoint: str | None
    """None where all those before the step have been pruned, so that the way leads from the start."""
    steps: int
    """To take before the step itself."""
    first: Event | None
    """The first of them that was trained on."""
    doubts: list[str]
    """What changed on the way, and so differs in a replay."""


def route_to(folder: RunFolder, target: Target) -> Route:
    store, checkpoint, start = CheckpointStore(folder.checkpoints), None, 0
    names, stage = store.names(), len(target.planned_steps) - 1
    for name in names:
        try:
            state = TrainState().resume(store.open(name, check=False))
            if state.history.log_bytes > target.offset or state.stage_index > stage:
                continue
            # Within its stage, only the weights that the data is derived from are sure to be read.
            needs = (
                state.needed_checkpoints() if state.stage_index < stage else filter(None, [state.stage.entry])
            )
            for need in {name, *needs}:
                store.open(need)
        except Damaged:
            continue
        checkpoint, start = name, state.history.log_bytes
        break
    steps, first, doubts, layout = 0, None, dict[str, None](), Event()
    planned: dict[str, int] = {}
    for offset, event in located_events(folder.log):
        if offset >= target.offset:
            break
        layout = event if event["event"] in ("start", "resume") else layout
        planned |= {event["stage"]: event["steps"]} if event["event"] == "stage" else {}
        if offset >= start and event["event"] in ("train", "skip"):
            steps, first = steps + 1, first or (event if event["event"] == "train" else None)
            if planned[event["stage"]] != target.planned_steps[event["stage"]]:
                doubts["the run was lengthened on the way, which changed its schedule"] = None
            if any(layout[key] != target.layout[key] for key in layout.keys() - _NO_LAYOUT):
                doubts["the run was resumed with another layout on the way"] = None
    return Route(checkpoint, steps, first, list(doubts))
