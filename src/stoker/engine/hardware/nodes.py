"""Ranks without a shared file system: each node has a folder of its own, and files travel over gloo.

The first rank's folder is the run. The store plays no part in this, so a rollback works during an outage.
"""

import secrets
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from stoker.engine.hardware.ranks import Ranks
from stoker.errors import StokerError
from stoker.runs.files import replacing, writing

_CHUNK_BYTES = 32 << 20


def lowest_ranks_sharing(ranks: Ranks, folder: Path) -> list[int]:
    """For each rank, the lowest one whose `folder` is the same folder as its own."""
    token = ranks.on_first(lambda: secrets.token_hex(8))
    marks = [folder / f".{token}-{rank}" for rank in range(ranks.count)]

    def mark() -> None:
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
            marks[ranks.rank].touch()

    ranks.on_each(mark)
    lowest = ranks.gather(next(rank for rank, path in enumerate(marks) if path.exists()))
    marks[ranks.rank].unlink()
    return lowest


@dataclass(frozen=True)
class Nodes:
    """Its methods are collective."""

    ranks: Ranks
    root: Path = Path()
    keepers: Sequence[int] = ()
    """For each rank, the one that fills its folder: the lowest that sees it."""

    @property
    def apart(self) -> bool:
        return any(self.keepers)

    @property
    def keeps_a_copy(self) -> bool:
        return self.apart and self.keepers[self.ranks.rank] == self.ranks.rank > 0

    def spread(self, files: Sequence[Path]) -> None:
        """Copy the first rank's `files` to the folders that lack them."""
        if not self.apart:
            return
        names = self._names_of_each(files)[0]
        lacking = [name for name in names if self.keeps_a_copy and not (self.root / name).exists()]
        self._move([(name, 0, rank) for rank, own in enumerate(self.ranks.gather(lacking)) for name in own])

    def collect(self, files: Sequence[Path]) -> None:
        """Move each rank's `files` to the first rank's folder."""
        if not self.apart:
            return
        each = enumerate(self._names_of_each(files))
        self._move([(name, rank, 0) for rank, own in each if self.keepers[rank] for name in own])
        for file in files if self.keepers[self.ranks.rank] else ():
            file.unlink()

    def keep_only(self, folder: Path, names: Sequence[str]) -> None:
        """Delete from the copies of `folder` the sub-folders that are not among the first rank's `names`."""
        kept = self.ranks.gather(names)[0]
        for path in list(folder.glob("*")) if self.keeps_a_copy else ():
            if path.name not in kept:
                shutil.rmtree(path, ignore_errors=True)

    def _names_of_each(self, files: Sequence[Path]) -> list[list[str]]:
        return self.ranks.gather([file.relative_to(self.root).as_posix() for file in files])

    def _move(self, moves: list[tuple[str, int, int]]) -> None:
        def take_part() -> None:
            failures = []
            for name, source, target in moves:  # to the end even after a failure, as the other side waits
                try:
                    if self.ranks.rank == source:
                        self._send(self.root / name, target)
                    elif self.ranks.rank == target:
                        self._receive(self.root / name, source)
                except StokerError as error:
                    failures.append(error)
            if failures:
                raise failures[0]

        self.ranks.on_each(take_part)

    def _send(self, file: Path, target: int) -> None:
        try:
            with file.open("rb") as opened:
                while chunk := bytearray(opened.read(_CHUNK_BYTES)):
                    self.ranks.send(torch.tensor([len(chunk)]), target)
                    self.ranks.send(torch.frombuffer(chunk, dtype=torch.uint8), target)
        except OSError as error:
            raise StokerError(f"{file} cannot be read ({error.strerror}).") from error
        finally:
            self.ranks.send(torch.tensor([0]), target)

    def _receive(self, file: Path, source: int) -> None:
        def chunks() -> Iterator[torch.Tensor]:
            while size := int(self.ranks.receive(torch.tensor([0]), source)):
                yield self.ranks.receive(torch.empty(size, dtype=torch.uint8), source)

        arriving = chunks()
        try:
            with writing(file):
                file.parent.mkdir(parents=True, exist_ok=True)
            with replacing(file, durable=True) as partial, partial.open("wb") as opened:
                for chunk in arriving:
                    opened.write(chunk.numpy().data)
        finally:
            for _ in arriving:  # the sender waits until all is taken
                pass
