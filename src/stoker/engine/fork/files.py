"""A fork's folder before its first own step.

It gets the parent's run.json with the key "fork", and a scratch run that holds copies of a checkpoint and of
the log. Once the scratch run is at the step, its files move up, and a run.json that names that checkpoint
commits them. Until then all of it can be thrown away and copied again.
"""

import contextlib
import dataclasses
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from stoker.engine.fork.point import Fork, Point, checkpoint_before, find_point, identity_of
from stoker.engine.state import TrainState
from stoker.errors import InputError, StokerError
from stoker.runs.checkpoints import MANIFEST, CheckpointStore
from stoker.runs.events import read_events
from stoker.runs.files import Damaged, read_json, sync, write_json, writing
from stoker.runs.folder import RunFolder
from stoker.runs.mirror.reader import fetched_run

PARENTS_LOG, POINT = "parent.jsonl", "point.json"


def is_unreached(folder: RunFolder, fork: Fork | None) -> bool:
    """Whether the fork has yet to reach its step. Refuses a folder that holds some other run."""
    record = folder.read_record()
    own = (record or {}).get("fork")
    if own and "checkpoint" not in own:
        if fork is None:
            raise InputError(
                f"{folder.path} holds a fork of {own['run']} that has yet to reach step {own['step']:,}. "
                "Ask for the fork again, or choose another folder."
            )
        return True
    if fork is None or (record and fork.is_recorded_in(record)):
        return False
    if record is not None or folder.has_begun():
        kind = f"a fork of {own['run']} at step {own['step']:,}" if own else "a run of its own"
        raise InputError(f"{folder.path} holds {kind}. Give this fork a new folder.")
    folder.refuse_foreign_files()
    return True


def refuse_place(out: Path, fork: Fork) -> None:
    parent = Path(fork.run)
    if parent.is_dir() and out.expanduser().resolve().is_relative_to(parent):
        raise InputError(f"A fork leaves {parent} as it is, so it needs a folder of its own.")


def borrowed_point(folder: RunFolder, fork: Fork) -> Point | None:
    """None unless the scratch run is there, is for this fork, and can go on."""
    with contextlib.suppress(Damaged):
        stored = read_json(folder.forking / POINT)
        store = CheckpointStore(RunFolder(folder.forking).checkpoints)
        for name in store.names()[:1]:
            if (
                store.open(name).values["history"].get("forked_at", [])[:1] == [name]
                and name != stored["copied"]
            ):
                return None  # it has left its parent, perhaps with other settings than are asked for now
        if stored["fork"] == dataclasses.asdict(fork):
            return Point(**stored["point"])
    return None


def borrow(folder: RunFolder, fork: Fork, command: Mapping[str, Any]) -> Point:
    """Copy from the parent all that the fork needs of it, unless that is done."""
    if (point := borrowed_point(folder, fork)) is not None:
        write_json(folder.record, folder.require_record() | {"command": dict(command)})
        return point
    parent, scratch = fetched_run(fork.run, "all"), RunFolder(folder.forking)
    point = find_point(parent, fork.step)
    name = checkpoint_before(parent, point)
    record = parent.require_record() | {"began_in_format": parent.began_in_format()}
    own = dataclasses.asdict(fork) | {"identity": identity_of(parent)}
    write_json(folder.record, record | {"command": dict(command), "fork": own})
    with writing(folder.path):
        for path in (folder.forking, folder.inherited, *_moved(folder)):
            _remove(path)
        scratch.checkpoints.mkdir(parents=True)
        if parent.trained_rows.exists():
            _copy(parent.trained_rows, folder.trained_rows)
        if parent.inherited.exists():
            shutil.copytree(parent.inherited, folder.inherited)
        _copy(parent.log, folder.forking / PARENTS_LOG, point.log_bytes)
        if name is not None:
            _copy_checkpoint(parent, name, scratch)
    facts = {"fork": dataclasses.asdict(fork), "point": dataclasses.asdict(point), "copied": name}
    write_json(folder.forking / POINT, facts)
    return point


def _copy_checkpoint(parent: RunFolder, name: str, scratch: RunFolder) -> None:
    """With those that it needs and that are whole, and with the log and the samples up to it."""
    theirs, ours = CheckpointStore(parent.checkpoints), CheckpointStore(scratch.checkpoints)
    gone = StokerError(f"{theirs.path / name} was deleted while it was being copied. Fork again.")
    try:
        state = TrainState().resume(theirs.open(name, check=False))
    except Damaged:
        raise gone from None
    for need in sorted({name, *state.needed_checkpoints()}, reverse=True):
        try:
            checkpoint = theirs.open(need, check=False)
            for file in checkpoint.frozen:
                if (parent.frozen / file).exists() and not (scratch.frozen / file).exists():
                    _copy(parent.frozen / file, scratch.frozen / file)
            for file in (*checkpoint.manifest["files"], MANIFEST):
                _copy(checkpoint.path / file, ours.path / need / file)
            ours.open(need)
        except (Damaged, FileNotFoundError):
            if need == name:  # by a parent that is still running
                raise gone from None
            _remove(ours.path / need)
    _copy(parent.log, scratch.log, state.history.log_bytes)
    for event in read_events(scratch.log):
        for file in event["images"].values() if event["event"] == "watch" else ():
            if parent.sample(file).exists():
                _copy(parent.sample(file), scratch.sample(file))


def adopt(folder: RunFolder, record: Mapping[str, Any], checkpoint: str | None) -> None:
    """Make the scratch run the folder's own."""
    record = {**record, "fork": folder.require_record()["fork"] | {"checkpoint": checkpoint}}
    with writing(folder.path):
        (folder.forking / POINT).unlink()
        for source, target in zip(_moved(RunFolder(folder.forking)), _moved(folder), strict=True):
            if source.exists():
                source.rename(target)
        sync(folder.record.parent)
    write_json(folder.record, record)
    _remove(folder.forking)


def _moved(folder: RunFolder) -> list[Path]:
    return [folder.log, folder.frozen, folder.samples, folder.checkpoints]


def _copy(source: Path, target: Path, length: int | None = None) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(source, target)
    if length is not None:
        with target.open("r+b") as file:
            file.truncate(length)
    sync(target)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
