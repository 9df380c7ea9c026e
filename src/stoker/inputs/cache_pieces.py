"""The cache's part for shards: many small files, each built once and read one checked block at a time."""

import contextlib
import os
import struct
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, BinaryIO

import xxhash
from filelock import FileLock

from stoker.errors import StokerError
from stoker.inputs.cache import cache_folder
from stoker.inputs.cache_versions import KINDS
from stoker.inputs.eviction import cap_bytes, evict, open_in_use, stored_entries
from stoker.runs.files import digest_of, writing

_VERSION = 1  # raise it with any change to what an index or a piece holds
_BLOCK = struct.Struct("<3Q")  # a file begins with each block's offset, size and checksum
# Listing the cache takes too long to do for each piece, so a process makes room for this share of it at once.
_ROOM = 1 / 32
_room_left: dict[object, float] = {}


class Piece:
    def __init__(self, kind: str, key: object, blocks: int, build: Callable[[], Iterable[Any]]) -> None:
        """`build` gives the bytes of that many blocks."""
        self.path = cache_folder() / kind / digest_of([_VERSION, key])
        self.blocks, self._build = blocks, build

    def prepare(self) -> None:
        """Build it, unless another thread or process is at it. What fails here fails again in `read`."""
        with contextlib.suppress(StokerError):
            self._opened(wait=False).close()

    def read(self, number: int) -> tuple[bytes, BinaryIO]:
        """A block, and the file, which is safe from eviction until the caller closes it."""
        for _ in range(2):
            file = self._opened(wait=True)
            with contextlib.suppress(OSError, struct.error):
                file.seek(number * _BLOCK.size)
                offset, size, check = _BLOCK.unpack(file.read(_BLOCK.size))
                if offset + size <= file.seek(0, os.SEEK_END):
                    file.seek(offset)
                    if xxhash.xxh3_64_intdigest(data := file.read(size)) == check:
                        with contextlib.suppress(OSError):
                            os.utime(self.path)  # the time of last use, for eviction
                        return data, file
            file.close()
            with writing(self.path):
                self.path.unlink(missing_ok=True)  # files are not synced, so a power cut may leave this
        raise StokerError(f"{self.path} reads back damaged. Set STOKER_CACHE to a folder on another disk.")

    def _opened(self, wait: bool) -> BinaryIO:
        with contextlib.suppress(OSError):
            return open_in_use(self.path)
        lock = FileLock(self.path.with_suffix(".lock"), blocking=wait, poll_interval=0.005)
        with contextlib.ExitStack() as stack:
            with writing(self.path):
                self.path.parent.mkdir(parents=True, exist_ok=True)
                stack.enter_context(lock)
            stack.callback(_unlink, self.path.with_suffix(".lock"))
            with contextlib.suppress(OSError):
                return open_in_use(self.path)
            return self._write()

    def _write(self) -> BinaryIO:
        partial = self.path.with_suffix(".partial")
        with writing(self.path), contextlib.ExitStack() as undo:
            undo.callback(_unlink, partial)
            file, table = undo.enter_context(open_in_use(partial, "w+b")), bytearray()
            file.seek(self.blocks * _BLOCK.size)
            for data in self._build():
                _make_room(len(data))
                table += _BLOCK.pack(file.tell(), len(data), xxhash.xxh3_64_intdigest(data))
                file.write(data)
            file.seek(0)
            file.write(table)
            file.flush()
            if os.name == "nt":  # which renames no open file
                file.close()
                return open_in_use(partial.replace(self.path))
            partial.replace(self.path)
            undo.pop_all()
            return file


def cached_bytes(kind: str, key: object, build: Callable[[], bytes]) -> bytes:
    data, file = Piece(kind, key, 1, lambda: [build()]).read(0)
    file.close()
    return data


def _unlink(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()


def _make_room(size: int) -> None:
    folder, cap = key = cache_folder(), cap_bytes()
    if (left := _room_left.get(key, 0) - size) >= 0:
        _room_left[key] = left
    else:
        _room_left[key] = cap * _ROOM
        evict(stored_entries(folder, KINDS), cap * (1 - _ROOM) - size)
