"""The checkpoints/ folder: commit by rename, verify on reading, and delete only what Stoker wrote."""

import contextlib
import functools
import re
import shutil
from collections import ChainMap
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stoker.runs import format1, frozen
from stoker.runs.files import Damaged, read_manifest, sync, verify, write_manifest, writing
from stoker.runs.tensors import HostTensors, StoredTensors

MANIFEST = "state.json"
_NAME = re.compile(r"(\d{6,})-stage\d+-step\d+")
_SHARD_SUFFIX = re.compile(r"(-\d{5})?\.safetensors$")
_OWN_FILE = re.compile(r"state\.json|(model|optimizer)(-\d{5})?\.safetensors")


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    manifest: dict[str, Any]

    @functools.cached_property
    def values(self) -> Mapping[str, Mapping[str, Any]]:
        """The plain values of each part of the training state."""
        return format1.values_by_part(self.manifest)

    @property
    def frozen(self) -> dict[str, str]:
        """The files in frozen/ that it needs, with their checksums."""
        return dict(self.manifest.get("frozen", {}))

    def tensors(self, part: str) -> Mapping[str, Any]:
        """The tensors of a part such as "model" or "optimizer"; empty if it saved none."""
        shared = _frozen_beside(self.path.parent).paths(self.frozen) if part == "model" else []
        files: list[Any] = [self.own_tensors(part), *(StoredTensors([path]) for path in shared)]
        return ChainMap(*files) if shared else files[0]

    def own_tensors(self, part: str) -> Mapping[str, Any]:
        """Without those in frozen/."""
        names = sorted(name for name in self.manifest["files"] if _SHARD_SUFFIX.sub("", name) == part)
        return StoredTensors([self.path / name for name in names]) if names else {}


class CheckpointStore:
    def __init__(self, path: Path) -> None:
        self.path, self.frozen = path, _frozen_beside(path)

    def names(self) -> list[str]:
        """Newest first. The order is that of writing, as steps go backwards in a rollback."""
        return sorted(
            (path.name for path in self._folders() if _own_files(path)), key=serial_of, reverse=True
        )

    def _folders(self) -> list[Path]:
        found = self.path.iterdir() if self.path.is_dir() else ()
        return [path for path in found if _NAME.fullmatch(path.name) and path.is_dir()]

    def next_serial(self) -> int:
        found = self.path.iterdir() if self.path.is_dir() else ()
        return 1 + max((serial_of(path.name) for path in found if _NAME.match(path.name)), default=0)

    @staticmethod
    def name(serial: int, stage: int, step: int) -> str:
        return f"{serial:06}-stage{stage + 1}-step{step}"

    def open(self, name: str, *, check: bool = True) -> Checkpoint:
        """Raises `Damaged` unless every byte is as it was written."""
        path = self.path / name
        checkpoint = Checkpoint(path, (verify if check else read_manifest)(path / MANIFEST))
        if check:
            self.frozen.verify(checkpoint.frozen)
        return checkpoint

    def frozen_files(self) -> dict[str, str]:
        """The files in frozen/ that any checkpoint needs, with their checksums."""
        files: dict[str, str] = {}
        for name in reversed(self.names()):
            with contextlib.suppress(Damaged):
                files |= self.open(name, check=False).frozen
        return files

    def write_tensors(self, name: str, parts: Mapping[str, HostTensors], shard: int | None) -> dict[str, str]:
        """Write one rank's files into the checkpoint's temporary folder, and return their checksums."""
        suffix = ".safetensors" if shard is None else f"-{shard:05}.safetensors"
        partial = self.partial(name)
        with writing(self.path / name):
            partial.mkdir(parents=True, exist_ok=True)
            return {
                part + suffix: tensors.write(partial / (part + suffix)) for part, tensors in parts.items()
            }

    def commit(
        self,
        name: str,
        state: object,
        needs: list[str],
        files: Mapping[str, str],
        frozen: Mapping[str, str] | None = None,
    ) -> None:
        """Make the checkpoint exist. `needs` names the others that a run going on from it may read."""
        facts = {"state": state, "needs": needs, **({"frozen": frozen} if frozen else {})}
        with writing(self.path / name):
            write_manifest(self.partial(name) / MANIFEST, facts, files)
            self.partial(name).rename(self.path / name)
            sync(self.path)

    def prune(self, keep: int) -> None:
        """Delete all but the newest `keep` checkpoints and those that they need."""
        names = self.names()
        wanted = set(names[:keep])
        for name in names[:keep]:
            with contextlib.suppress(Damaged):
                wanted.update(self.open(name, check=False).manifest["needs"])
        for name in set(names) - wanted:
            self.delete(name)
        if self.frozen.path.exists():
            self.frozen.prune(self.frozen_files())

    def delete(self, name: str) -> None:
        path = self.path / name
        if path.is_symlink():
            return
        files = set(_own_files(path))
        with contextlib.suppress(Damaged):
            listed = self.open(name, check=False).manifest["files"]
            files |= {file for file in path.iterdir() if file.name in listed}
        with writing(path):
            for file in sorted(files, key=lambda file: file.name == MANIFEST):  # which lists the others
                file.unlink()
        with contextlib.suppress(OSError):  # it stays if it holds a file of the user's
            path.rmdir()

    def set_aside(self, name: str) -> None:
        """Take a damaged checkpoint out of the run, but keep it: the fault may be the disk's."""
        with writing(self.path / name):
            (self.path / name).rename(self.path / f"{name}.damaged")

    def clear_partials(self) -> None:
        for path in self.path.glob(".*.partial"):
            if _NAME.match(path.name[1:]):
                shutil.rmtree(path, ignore_errors=True)

    def partial(self, name: str) -> Path:
        return self.path / f".{name}.partial"


def _frozen_beside(checkpoints: Path) -> frozen.FrozenStore:
    return frozen.FrozenStore(checkpoints.absolute().parent / frozen.FOLDER)


def serial_of(name: str) -> int:
    return int(name.partition("-")[0])


def _own_files(folder: Path) -> list[Path]:
    return [path for path in folder.iterdir() if _OWN_FILE.fullmatch(path.name)]
