"""Choosing the checkpoint to go on from. It is never a silent fresh start."""

from dataclasses import dataclass

from stoker.errors import StokerError
from stoker.runs.checkpoints import CheckpointStore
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


def choose_checkpoint(folder: RunFolder) -> Choice:
    """The newest whole checkpoint. This changes nothing on disk."""
    store = CheckpointStore(folder.checkpoints)
    damaged: dict[str, str] = {}

    def whole(name: str) -> bool:
        try:
            store.open(name)
        except Damaged as error:
            damaged[name] = str(error)
        return name not in damaged

    newest = None
    for name in store.names():
        if name in damaged or not whole(name):
            continue
        newest = newest or name
        # Going back a little further is better than losing the best weights or a rollback's target.
        needs = store.open(name, check=False).manifest["needs"]
        if all(need == name or (need not in damaged and whole(need)) for need in needs):
            return Choice(name, damaged)
    if newest is None and (damaged or _has_trained(folder)):
        causes = "".join(f"\n  {cause}" for cause in damaged.values()) or " Its checkpoints are gone."
        raise StokerError(
            f"{folder.path} has no whole checkpoint to resume from.{causes}\n"
            "Restore the folder from a copy, or choose another folder to start afresh."
        )
    return Choice(newest, damaged)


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
