"""Reading a run in a bucket: download only the part that is asked for. This takes no lease."""

import contextlib
import os
import shutil
import tempfile
import time
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

from stoker.errors import InputError, warn
from stoker.runs.buckets import Bucket, NoSuchObject, Unreachable, is_url
from stoker.runs.files import Damaged, read_json, read_manifest, write_json
from stoker.runs.folder import RunFolder
from stoker.runs.mirror.download import Downloads, keep_only
from stoker.runs.mirror.head import Contents, Entry, Found, find_head
from stoker.runs.mirror.local import LocalCopy

Part = Literal["records", "model", "weights", "report", "all"]
Place = str | os.PathLike[str]

_RECORDS = ("run.json", "summary.json", "trained_rows.safetensors", "model/untrained.json")
_STATUS_LOG_BYTES = 1 << 18
_TRIES = 5


class RunInBucket(RunFolder):
    """Some of a run's files, with what the bucket knows of the rest."""

    def __init__(self, path: Path, bucket: Bucket, found: Found) -> None:
        super().__init__(path)
        self.name, self._head, self._copy = bucket.url, found.head, LocalCopy.of(bucket)
        self._written_at = found.version.written_at if found.version else 0
        if self._head.held and self.in_use() and (self.read_summary() or {}).get("status") != "finished":
            self.summary.unlink(missing_ok=True)  # that of an earlier start

    def in_use(self) -> bool:
        """Only for show: on another machine, it goes by the store's clock and ours."""
        if self._head.writer in self._copy.note().writers:
            return self._copy.in_use()
        return self._head.held and time.time() - self._written_at < self._head.lease_seconds

    def saved_steps(self) -> int:
        return self._head.contents.steps

    def upload_status(self) -> dict[str, Any]:
        contents, on_disk = self._head.contents, self._head.steps_on_disk
        if self._head.writer in self._copy.note().writers:
            on_disk = self._copy.folder.saved_steps()
        model = contents.model and f"{self.name}/{contents.model}"
        return {"behind_steps": max(0, on_disk - contents.steps), "writer": self._head.host, "model": model}


class _OutOfReach(RunFolder):
    """This machine's copy of a run whose store does not answer."""

    def __init__(self, bucket: Bucket) -> None:
        super().__init__((copy := LocalCopy.of(bucket)).folder.path)
        self.name, self._sent_steps = bucket.url, copy.note().sent_steps

    def saved_steps(self) -> int:
        return self._sent_steps

    def upload_status(self) -> dict[str, Any]:
        behind = max(0, super().saved_steps() - self._sent_steps)
        return {"behind_steps": behind, "writer": "this machine", "model": None}


def _found(bucket: Bucket) -> Found:
    if (found := find_head(bucket)) is None or "run.json" not in found.head.contents.files:
        raise NoSuchObject(f"{bucket.url} holds no run{' yet' * bool(found)}. Check the URL.")
    return found


def _consistently(bucket: Bucket, download: Callable[[Contents], list[Entry]]) -> Found:
    """A run that is training may prune what is being downloaded. `download` returns what is damaged."""
    found = _found(bucket)
    for _ in range(_TRIES):
        damaged = download(found.head.contents)
        if not damaged or (now := _found(bucket)).head.contents == found.head.contents:
            for entry in damaged:
                warn(f"{bucket.url}/{entry.key} is missing, or does not match its checksum.")
            return found
        found = now
    raise InputError(f"{bucket.url} changes faster than it can be downloaded. Stop the run, and try again.")


def glance(place: Place) -> RunFolder:
    """A run folder itself; or of a run in a bucket, its record, its summary and the end of its log."""
    if not is_url(place):
        return RunFolder(place)
    bucket, scratch = Bucket(place), Path(tempfile.mkdtemp(prefix="stoker-"))

    def download(contents: Contents) -> list[Entry]:
        downloads, tail = Downloads(bucket, scratch), b""
        keep_only(scratch, [])
        downloads.files({path: entry for path, entry in contents.files.items() if path in _RECORDS[:2]})
        for piece in reversed(contents.log):
            if (room := _STATUS_LOG_BYTES - len(tail)) > 0:
                try:
                    tail = bucket.read(piece.key, (max(0, piece.size - room), piece.size)) + tail
                except NoSuchObject:
                    downloads.damaged.append(piece)
        RunFolder(scratch).log.write_bytes(tail)
        return downloads.damaged

    with contextlib.ExitStack() as cleanup:
        cleanup.callback(shutil.rmtree, scratch, ignore_errors=True)
        try:
            folder = RunInBucket(scratch, bucket, _consistently(bucket, download))
        except (Unreachable, NoSuchObject) as error:
            own, deleted = LocalCopy.of(bucket), isinstance(error, NoSuchObject)
            if not own.folder.record.exists() or (deleted and not _is_first_upload_missing(own, bucket)):
                raise
            warn(f"{error} Going by this machine's copy.")
            return _OutOfReach(bucket)
        weakref.finalize(folder, cleanup.pop_all().close)
        return folder


def _is_first_upload_missing(own: LocalCopy, bucket: Bucket) -> bool:
    return (found := find_head(bucket)) is not None and found.head.contents.upload in own.note().uploads


def fetched_run(place: Place, *parts: Part) -> RunFolder:
    """A run folder itself, or a folder in the cache that has at least these parts of a run in a bucket."""
    if not is_url(place):
        return RunFolder(place)
    bucket = Bucket(place)
    copy = LocalCopy.of(bucket, ".read")
    root, have = copy.folder.path, copy.home / ".files.json"

    def download(contents: Contents) -> list[Entry]:
        downloads, listed = Downloads(bucket, root), {path: e.checksum for path, e in contents.files.items()}
        # What an earlier call downloaded stays as long as the run still has it.
        same = dict(read_json(have).items() & listed.items()) if have.exists() else {}
        keep_only(root, [*same, copy.folder.log.name])
        write_json(have, listed)
        for part in parts:
            downloads.files({path: contents.files[path] for path in _paths(contents, part)})
        if "weights" in parts and downloads.damaged:  # an older checkpoint may have to stand in
            downloads.damaged.clear()
            downloads.files(contents.files)
        if {"report", "all"} & set(parts):
            downloads.log(contents.log, copy.folder.log)
        return downloads.damaged

    with copy.locked(None):
        copy.amend(url=bucket.url)
        try:
            return RunInBucket(root, bucket, _consistently(bucket, download))
        except NoSuchObject:
            if not _fetch_model_folder(bucket, root):
                raise
            have.unlink(missing_ok=True)
            return RunFolder(root)


def fetched(place: Place, *parts: Part) -> Path:
    return fetched_run(place, *parts).path if is_url(place) else Path(place)


def _paths(contents: Contents, part: Part) -> list[str]:
    model = [path for path in contents.files if path.startswith("model/")]
    frozen = [path for path in contents.files if path.startswith("frozen/")]
    if part == "model" and not model:
        return ["run.json"]  # which tells an unfinished run from no run
    if part == "weights" and contents.newest:
        wanted = (contents.newest, contents.checkpoints[contents.newest].best)
        names = [name for name in contents.checkpoints if name in wanted]
        return [path for name in names for path in contents.paths_of(name)]
    return {
        "records": [path for path in _RECORDS if path in contents.files],
        "model": model,
        "weights": ["run.json", *model, *frozen],
        "report": [
            p
            for p in contents.files
            if p in (*_RECORDS[:2], ".pictures.json", "scored.jsonl") or p.startswith("samples/")
        ],
        "all": list(contents.files),
    }[part]


def _fetch_model_folder(bucket: Bucket, root: Path) -> bool:
    """The URL may be that of a plain model folder, such as the one inside a run. False if it is not."""
    try:
        bucket.download("stoker.json", root / "stoker.json")
    except NoSuchObject:
        return False
    try:
        files = read_manifest(root / "stoker.json")["files"]
    except Damaged:
        raise Damaged(f"{bucket.url}/stoker.json does not match its checksum. Copy it again.") from None
    keep_only(root, ["stoker.json", *files])
    Downloads(bucket, root).files({name: Entry(name, 0, digest) for name, digest in files.items()})
    return True
