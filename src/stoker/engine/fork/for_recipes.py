"""A recipe looks into its run before it calls `fit`, so its fork gets the parent's files before that."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from stoker.engine.fork import files
from stoker.engine.fork.point import Fork
from stoker.engine.hardware.devices import Device
from stoker.engine.hardware.ranks import join_ranks
from stoker.engine.resume.bucket import read_by_all, storage_of
from stoker.engine.settings import Runtime
from stoker.runs.folder import RunFolder


def borrow_early(out: Path, given: tuple[Path, int], runtime: Runtime, command: Mapping[str, Any]) -> None:
    folder, fork, ranks = RunFolder(out), Fork.of(given), join_ranks(Device.of(runtime).where)

    def borrow() -> None:
        files.refuse_place(folder.path, fork)
        with folder.locked():
            if files.is_unreached(folder, fork):
                files.borrow(folder, fork, command)

    ranks.on_first(borrow)
    if (nodes := storage_of(folder, ranks).nodes).apart:
        nodes.spread(read_by_all(folder.path) if ranks.first else [])
