"""The copies of runs that this machine keeps in its cache, and what is known of each."""

import contextlib
import dataclasses
import itertools
import os
import re
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from stoker.decoding import decode
from stoker.errors import InputError, StokerError
from stoker.runs import locks
from stoker.runs.buckets import Bucket
from stoker.runs.files import Damaged, cache_folder, checksum, digest_of, read_json, write_json, writing
from stoker.runs.folder import RunFolder
from stoker.runs.mirror.head import Contents

_HOME = re.compile(r"(?P<name>[\w-]+)-[0-9a-f]{16}(?P<kind>\.read|\.rank|\.aside\d+)?")
_MANIFEST = re.compile(r"checkpoints/[^/]+/state\.json|model/stoker\.json")


@dataclass(frozen=True)
class Note:
    """It is written before each write to the bucket that it describes, as the answer may never come."""

    url: str = ""
    run: str = ""
    writers: list[str] = field(default_factory=list)
    """The last processes that held the lease from here. Whoever has the lock knows them to be dead."""
    uploads: list[str] = field(default_factory=list)
    """If the bucket's contents are one of these, the copy is at least as new."""
    sent: list[str] = field(default_factory=list)
    """The checksums of the manifests that are known to have reached the bucket."""
    sent_steps: int = 0
    damaged: list[str] = field(default_factory=list)
    """Objects to upload again. Once their files are mended here, nothing else would tell."""


def manifests_in(contents: Contents) -> list[str]:
    return [entry.checksum for path, entry in contents.files.items() if _MANIFEST.fullmatch(path)]


class LocalCopy:
    def __init__(self, home: Path) -> None:
        found = _HOME.fullmatch(home.name)
        assert found is not None
        self.home, self.folder, self.outbox = home, RunFolder(home / found["name"]), home / ".outbox"
        self._note, self._lock = home / ".note.json", home.with_name(f".{home.name}.lock")
        self._is_disposable = found["kind"] in (".read", ".rank")

    @classmethod
    def of(cls, bucket: Bucket, kind: str = "") -> "LocalCopy":
        """The writer's copy; or ".read" for downloads, or ".rank" for ranks that do not see the writer's."""
        name = re.sub(r"[^\w-]", "_", bucket.url.rpartition("/")[2], flags=re.ASCII)[:60]
        place = digest_of([bucket.endpoint, bucket.url])
        return cls(cache_folder().absolute() / "runs" / f"{name}-{place}{kind}")

    @contextlib.contextmanager
    def locked(self, wait_seconds: float | None) -> Iterator[None]:
        with writing(self.home):
            self.home.parent.mkdir(parents=True, exist_ok=True)
            try:
                lock = locks.acquire(self._lock, wait_seconds)
            except locks.Timeout:
                raise StokerError(
                    f"{self.note().url or self.home} is in use by another process on this machine. Wait for "
                    "it, or choose another URL."
                ) from None
        try:
            with writing(self.home):
                self.folder.path.mkdir(parents=True, exist_ok=True)
            yield
        finally:
            lock.release()

    def in_use(self) -> bool:
        return self.home.exists() and locks.is_held(self._lock)

    def note(self) -> Note:
        try:
            return decode(Note, read_json(self._note), str(self._note))
        except (Damaged, InputError):  # then nothing counts as uploaded, and the bucket is what counts
            return Note()

    def amend(self, **changes: object) -> None:
        write_json(self._note, dataclasses.asdict(self.note()) | changes)

    def has_unsent(self) -> bool:
        """Whether its newest checkpoint or its model is not known to be in the bucket."""
        newest = sorted(self.folder.checkpoints.glob("[0-9]*[0-9]/state.json"))[-1:]
        manifests, sent = [*newest, *self.folder.model.glob("stoker.json")], self.note().sent
        return not self._is_disposable and any(checksum(path) not in sent for path in manifests)

    def set_aside(self) -> Path:
        """Move the run to a home of its own, and leave an empty folder."""
        homes = (self.home.with_name(f"{self.home.name}.aside{number}") for number in itertools.count(1))
        aside = LocalCopy(next(home for home in homes if not home.exists()))
        with writing(aside.home):
            aside.home.mkdir()
            aside.amend(**dataclasses.asdict(self.note()))
            self.folder.path.rename(aside.folder.path)
            self.folder.path.mkdir()
        return aside.folder.path

    def size_bytes(self) -> int:
        sizes = {}
        for path in (Path(folder, name) for folder, _, names in os.walk(self.home) for name in names):
            with contextlib.suppress(OSError):  # a run may be pruning
                sizes[path.stat().st_ino] = path.stat().st_size
        return sum(sizes.values())

    def remove(self) -> bool:
        """False, with nothing removed, if it is in use or holds what the bucket may lack."""
        with contextlib.suppress(StokerError), self.locked(0):
            if not self.has_unsent() and not (self.folder.record.exists() and self.folder.in_use()):
                with writing(self.home):
                    self.amend(uploads=[])  # in case this is cut short
                    shutil.rmtree(self.folder.path)
                    shutil.rmtree(self.home)
                return True
        return False


def local_copies() -> list[LocalCopy]:
    """Only folders with a lock or a note of ours, as the cache's folder may hold other things too."""
    homes = sorted(cache_folder().absolute().glob("runs/*"))
    copies = [LocalCopy(home) for home in homes if _HOME.fullmatch(home.name) and not home.is_symlink()]
    return [copy for copy in copies if copy.note().url]
