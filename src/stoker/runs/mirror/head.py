"""head.json: who writes the run, and which objects make it up."""

import contextlib
import dataclasses
import json
import re
from dataclasses import dataclass, field

from stoker.decoding import decode
from stoker.errors import InputError, warn
from stoker.runs.buckets import Bucket, NoSuchObject, Version
from stoker.runs.files import FORMAT, Damaged, check_format, digest_of

HEAD = "head.json"
FILES = "files"
SPARE = ".spare"
"""The ending of a second copy, which the files have that no older checkpoint can stand in for."""
_KEY = re.compile(rf"{FILES}/(?P<run>[0-9a-f]{{8}})-(?P<term>\d+)-\d+/(?P<path>.+)", re.DOTALL)


@dataclass(frozen=True)
class Entry:
    key: str
    """The object's name, relative to the run's URL."""
    size: int
    checksum: str


@dataclass(frozen=True)
class Saved:
    """What has to be known of a checkpoint without downloading it."""

    steps: int
    needs: list[str]
    frozen: list[str]
    best: str | None


@dataclass(frozen=True)
class Contents:
    upload: str
    """The folder of the upload that made this list. Earlier uploads have the files that it did not change."""
    model: str | None = None
    """The folder with all the files of the model."""
    checkpoints: dict[str, Saved] = field(default_factory=dict)
    files: dict[str, Entry] = field(default_factory=dict)
    """By their paths in a run folder."""
    log: list[Entry] = field(default_factory=list)
    """The pieces of metrics.jsonl."""

    @property
    def newest(self) -> str | None:
        return max(self.checkpoints, key=serial_of, default=None)

    @property
    def steps(self) -> int:
        return self.checkpoints[self.newest].steps if self.newest else 0

    def paths_of(self, checkpoint: str) -> list[str]:
        own = [path for path in self.files if path.startswith(f"checkpoints/{checkpoint}/")]
        return own + [f"frozen/{name}" for name in self.checkpoints[checkpoint].frozen]

    def objects(self) -> set[str]:
        listed = [*(entry.key for entry in (*self.files.values(), *self.log)), f"{self.upload}/{HEAD}"]
        return {*listed, *(entry.key + SPARE for path, entry in self.files.items() if has_spare(path))}


@dataclass(frozen=True)
class Head:
    run: str
    """Random, to tell a run from an earlier one at the same URL."""
    term: int
    """How often the lease has been taken."""
    writer: str
    """Random, for each process."""
    host: str
    held: bool
    lease_seconds: float
    revision: int
    """No two writes have the same bytes, as an ETag may be a hash of them."""
    steps_on_disk: int
    """What the writer has saved locally."""
    contents: Contents

    def folder_of_upload(self, number: int) -> str:
        return f"{FILES}/{self.run}-{self.term:04}-{number:06}"

    def follows(self, key: str) -> bool:
        """Whether an earlier writer of this run wrote the object."""
        found = _KEY.fullmatch(key)
        return found is not None and found["run"] == self.run and int(found["term"]) < self.term

    def encoded(self) -> bytes:
        body = {"format": FORMAT, **dataclasses.asdict(self)}
        return json.dumps({**body, "checksum": digest_of(body)}, indent=1).encode()


@dataclass(frozen=True)
class Found:
    head: Head
    version: Version | None
    """None if head.json is missing, and the head is a copy."""


def serial_of(checkpoint: str) -> int:
    return int(checkpoint.partition("-")[0])


def has_spare(path: str) -> bool:
    return not path.startswith(("checkpoints/", "frozen/", "model/", "samples/", "report.html"))


def decoded(data: bytes, place: str) -> Head:
    try:
        body = json.loads(data)
    except ValueError:
        body = None
    if not isinstance(body, dict) or body.pop("checksum", None) != digest_of(body):
        raise Damaged(f"{place} does not match its checksum")
    check_format(body, place)
    return decode(Head, {key: value for key, value in body.items() if key != "format"}, place)


def find_head(bucket: Bucket) -> Found | None:
    """None if there is no run. Each upload keeps a copy of its head, for when head.json is lost."""
    place, version = f"{bucket.url}/{HEAD}", None
    try:
        data, version = bucket.read_versioned(HEAD)
        return Found(decoded(data, place), version)
    except (NoSuchObject, Damaged):
        keys = [found for listed in bucket.list(FILES) if (found := _KEY.fullmatch(listed.key))]
    for copy in reversed([key for key in keys if key["path"] == HEAD]):
        with contextlib.suppress(NoSuchObject, Damaged):
            head = decoded(bucket.read(copy[0]), place)
            warn(f"{place} is {'damaged' if version else 'missing'}. Using its copy, {copy[0]}.")
            term = max(int(key["term"]) for key in keys if key["run"] == head.run)
            return Found(dataclasses.replace(head, term=term), version)
    if version is not None:
        raise InputError(f"{place} is damaged or was not written by Stoker. Choose another URL.")
    return None
