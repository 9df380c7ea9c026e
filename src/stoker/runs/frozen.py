"""The frozen/ folder: weights that do not train, written once and shared by the checkpoints.

A manifest lists the files that it needs with their checksums. Files with the same checksum are copies.
"""

import contextlib
import functools
import re
import shutil
import time
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from stoker.runs.files import Damaged, checksum, digest_of, replacing, writing

if TYPE_CHECKING:  # `stoker --help` must not wait for torch
    from stoker.runs.tensors import HostTensors

FOLDER = "frozen"
_OWN_FILE = re.compile(r"\.?[0-9a-f]{16}-\d\.safetensors(\.partial)?")
_TRUSTED_SECONDS = 60  # a resume opens several checkpoints, and should read a large file once


class FrozenStore:
    def __init__(self, path: Path) -> None:
        self.path = path

    @staticmethod
    def names(digests: Mapping[str, str], copies: int) -> list[str]:
        """The files for weights with these digests."""
        return [f"{digest_of(digests)}-{copy}.safetensors" for copy in range(copies)]

    def write(self, name: str, tensors: "HostTensors") -> str:
        with writing(self.path):
            self.path.mkdir(exist_ok=True)
        with replacing(self.path / name, durable=True) as partial:
            return tensors.write(partial)

    def is_whole(self, name: str, expected: str | None) -> bool:
        try:
            found = (self.path / name).stat()
            version = found.st_ino, found.st_size, found.st_ctime_ns, time.monotonic() // _TRUSTED_SECONDS
            return _checksum(self.path / name, version) == expected
        except OSError:
            return False

    def paths(self, files: Mapping[str, str]) -> list[Path]:
        """One copy of each: a whole one, if there is a choice."""
        copies: dict[str, list[str]] = {}
        for name, expected in sorted(files.items()):
            copies.setdefault(expected, []).append(Path(name).name)
        return [
            self.path / next((name for name in names[:-1] if self.is_whole(name, expected)), names[-1])
            for expected, names in copies.items()
        ]

    def verify(self, files: Mapping[str, str]) -> None:
        for path in self.paths(files):
            if not self.is_whole(path.name, files[path.name]):
                raise Damaged(f"{path} {'does not match its checksum' if path.exists() else 'is missing'}")

    def mend(self, files: Mapping[str, str]) -> list[str]:
        """Replace each damaged file by a whole copy. Returns those that have none."""
        whole = {name: expected for name, expected in files.items() if self.is_whole(name, expected)}
        sources = {expected: name for name, expected in whole.items()}
        for name in files.keys() - whole.keys():
            if files[name] in sources:
                with replacing(self.path / Path(name).name, durable=True) as partial:
                    shutil.copyfile(self.path / sources[files[name]], partial)
        return [name for name, expected in files.items() if expected not in sources]

    def prune(self, wanted: Collection[str]) -> None:
        for path in self.path.glob("*"):
            if _OWN_FILE.fullmatch(path.name) and path.name not in wanted:
                with contextlib.suppress(OSError):
                    path.unlink()


@functools.lru_cache(maxsize=32)
def _checksum(path: Path, version: object) -> str:
    return checksum(path)
