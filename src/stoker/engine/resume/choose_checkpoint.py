"""Choosing the checkpoint to go on from. It is never a silent fresh start."""

import functools
from dataclasses import dataclass

from stoker.engine.state import TrainState
from stoker.errors import StokerError
from stoker.runs.checkpoints import CheckpointStore, serial_of
from stoker.runs.events import read_events
from stoker.runs.files import Damaged
from stoker.runs.folder import RunFolder
from stoker.runs.model_folder import MANIFEST, WEIGHTS


@dataclass(frozen=True)
class Choice:
    name: str | None
    """None for a run that has not begun."""
    damaged: dict[str, str]
    """What is wrong with each checkpoint found to be damaged."""
    lost: frozenset[str] = frozenset()
    """Those that it relies on, and that are damaged or gone."""
    exact: bool = True
    """Whether the run is sure to end as it would have without the damage."""


def choose_checkpoint(folder: RunFolder) -> Choice:
    """The newest whole checkpoint, or an older one from which what that relies on is trained again.

    This changes nothing on disk.
    """
    store = CheckpointStore(folder.checkpoints)
    names, damaged = store.names(), dict[str, str]()
    if first := (folder.read_record() or {}).get("fork", {}).get("checkpoint"):
        names = [name for name in names if serial_of(name) >= serial_of(first)]  # the others are the parent's

    @functools.cache
    def damage(name: str) -> str | None:
        try:
            store.open(name)
        except Damaged as error:
            return str(error)
        return None

    newest, fallback = None, None
    for name in names:
        if cause := damage(name):
            damaged[name] = cause
            continue
        state = TrainState().resume(store.open(name, check=False))
        lost = {need: cause for need in sorted(state.relied_on()) if (cause := damage(need))}
        if newest is None:
            damaged |= lost
            newest, fallback = state, Choice(name, damaged, frozenset(lost), exact=False)
        elif state.stage_index < newest.stage_index and not any(map(damage, _beside_anchors(newest))):
            break  # a rollback that may never come is not worth a whole stage
        if not lost.keys() & _read_on_the_way(name, state, newest):
            return Choice(name, damaged, frozenset(lost))
    if fallback is None and (damaged or _has_trained(folder)):
        causes = "".join(f"\n  {cause}" for cause in damaged.values()) or " Its checkpoints are gone."
        raise StokerError(
            f"{folder.path} has no whole checkpoint to resume from.{causes}\n"
            "Restore the folder from a copy, or choose another folder to start afresh."
        )
    return fallback or Choice(None, damaged)


def _beside_anchors(state: TrainState) -> set[str]:
    best = state.selection.best
    anchors = {anchor.checkpoint for anchor in state.rollbacks.anchors}
    return state.relied_on() - (anchors - {best and best.checkpoint, state.stage.entry})


def _read_on_the_way(name: str, state: TrainState, newest: TrainState) -> set[str]:
    """What a run from the checkpoint `name` may read, given that it reaches `newest` again."""
    is_anchor = any(anchor.checkpoint == name for anchor in newest.rollbacks.anchors)
    no_rollback = (state.stage_index, state.rollbacks.count) == (newest.stage_index, newest.rollbacks.count)
    # If no rollback has led further back than here, what has been replaced since was never read.
    return newest.relied_on() if is_anchor or no_rollback else state.relied_on()


def _has_trained(folder: RunFolder) -> bool:
    """No step is taken before the first checkpoint is on disk, so any step in the log proves one."""
    if (folder.read_summary() or {}).get("status") == "finished":
        return True
    if any((folder.model / name).exists() for name in (MANIFEST, WEIGHTS)):
        return True
    return any(event["event"] in ("train", "skip") for event in read_events(folder.log))


def discard_after(store: CheckpointStore, choice: Choice) -> None:
    """Drop the checkpoints newer than the chosen one, whose steps are about to be taken again."""
    store.clear_partials()
    names = store.names()
    newer = names[: names.index(choice.name)] if choice.name else names
    for name in names:
        if name in choice.damaged:
            store.set_aside(name)
        elif name in newer:
            store.delete(name)
