"""Checks of the folder that runs will be in."""

import contextlib
import shutil
import time
from pathlib import Path

import torch

from stoker.engine.hardware.ranks import Ranks
from stoker.explain.findings import Finding
from stoker.runs.checkpoints import CheckpointStore
from stoker.runs.folder import RunFolder
from stoker.runs.tensors import HostTensors

LEAST_FREE_BYTES = 10**9
"""About what the checkpoints of the recipes' default encoder take."""
_CHECKPOINT_BYTES = (16 << 20, 64 << 20, 256 << 20)
_ENOUGH_SECONDS = 1.0


def write_bytes_per_second(scratch: Path) -> float:
    """Of a checkpoint, through to the disk and with its checksum. A slow disk gets a smaller one."""
    store = CheckpointStore(scratch / "checkpoints")
    for size in _CHECKPOINT_BYTES:
        weights = HostTensors({"weights": torch.rand(size // 4)})  # random, as some disks compress
        name, started = store.name(1, 0, 0), time.perf_counter()
        store.commit(name, {}, [], store.write_tensors(name, {"model": weights}, None))
        seconds = time.perf_counter() - started
        shutil.rmtree(store.path)
        if seconds > _ENOUGH_SECONDS:
            break
    return size / seconds


def sharing(ranks: Ranks, scratch: Path) -> Finding:
    """Whether every rank sees the first one's folder, and its lock."""
    if blind := [rank for rank, sees in enumerate(ranks.gather(scratch.is_dir())) if not sees]:
        return Finding(
            "folder", False, f"Rank {blind[0]} does not see it. Choose a shared file system, or a bucket."
        )
    folder = RunFolder(scratch / "locked")
    with contextlib.ExitStack() as stack:
        ranks.on_first(lambda: stack.enter_context(folder.locked()))
        held = ranks.gather(folder.in_use())
    if not all(held):
        return Finding(
            "folder",
            False,
            f"Rank {held.index(False)} does not see a lock there, so two jobs could write one run. "
            "Mount it without localflock or nolock.",
        )
    seen = f"All {ranks.count} ranks see it, and its locks." if ranks.count > 1 else "Its locks work."
    return Finding("folder", True, seen)
