"""From a parcel to objects and a list of them, which counts once the head has it."""

import contextlib
import itertools
from collections.abc import Callable, Iterable
from pathlib import Path

import xxhash

from stoker.errors import StokerError
from stoker.runs.buckets import Bucket
from stoker.runs.files import Damaged, checksum
from stoker.runs.folder import RunFolder
from stoker.runs.mirror.head import FILES, HEAD, SPARE, Contents, Entry, Head, has_spare, serial_of
from stoker.runs.mirror.outbox import Checksums, Parcel

_PIECE_BYTES = 4 << 20


class Uploads:
    """It knows which objects are in the bucket, so that no file is uploaded twice."""

    def __init__(self, bucket: Bucket, head: Head, log: Path, on_progress: Callable[[], None]) -> None:
        self._bucket, self._head, self._log, self._on_progress = bucket, head, log, on_progress
        self._numbers = itertools.count(1)
        self._folders: dict[Path, str] = {}
        sizes = {listed.key: listed.size for listed in bucket.list(FILES)}
        self._deletable = {key for key in sizes if head.follows(key)}
        self._adopt(head.contents)
        entries = [*self._files.values(), *self._pieces]
        self.forget(entry for entry in entries if sizes.get(entry.key) != entry.size)

    def _adopt(self, contents: Contents) -> None:
        self._contents, self._older = contents, dict(contents.checkpoints)
        self._files = {(path, entry.checksum): entry for path, entry in contents.files.items()}
        self._pieces = list(contents.log)

    def forget(self, damaged: Iterable[Entry]) -> None:
        lost = set(damaged)
        self._files = {file: entry for file, entry in self._files.items() if entry not in lost}
        self._pieces = list(itertools.takewhile(lambda piece: piece not in lost, self._pieces))

    def drop_checkpoints_after(self, name: str | None) -> None:
        """The run takes their steps again."""
        last = serial_of(name) if name else 0
        self._older = {older: saved for older, saved in self._older.items() if serial_of(older) <= last}

    def has_begun(self, parcel: Parcel) -> bool:
        folder = f"{self._folders.get(parcel.root)}/checkpoints/"
        return any(entry.key.startswith(folder) for entry in self._files.values())

    def send(self, parcel: Parcel, keep: int) -> Contents | None:
        """Upload what the bucket lacks. None if that changes nothing. After an error, call it again."""
        if parcel.root not in self._folders:
            self._folders = {parcel.root: self._head.folder_of_upload(next(self._numbers))}
        folder, files, saved = self._folders[parcel.root], dict[str, Entry](), {}
        for name, (facts, listed) in parcel.checkpoints.items():
            try:
                files |= self._send_all(parcel, listed)
                saved[name] = facts
            except Damaged:
                if not saved:  # without one that it only needs, it is worth as much as on the disk
                    raise
        if not saved and (self._older or parcel.has_checkpoints):
            raise Damaged(f"{self._log.with_name('checkpoints')}: the newest checkpoint cannot be read")
        model = self._send_model(parcel, files)
        for path in parcel.loose:
            known = self._contents.files.get(path) if path.startswith("samples/") else None  # never changed
            is_sent = known and (path, known.checksum) in self._files
            digest = known.checksum if known and is_sent else checksum(parcel.root / path)
            files |= self._send_all(parcel, {path: digest})
        contents = Contents(folder, model, saved, files, self._send_log(parcel, folder))
        self._add_older(contents, keep)
        unchanged = (contents.files, contents.log) == (self._contents.files, self._contents.log)
        return None if unchanged else contents

    def _send_all(self, parcel: Parcel, listed: Checksums) -> dict[str, Entry]:
        for path, digest in listed.items():
            if (path, digest) not in self._files:
                copies = [parcel.root / other for other in (path, *listed) if listed[other] == digest]
                file = next((file for file in copies if file.exists() and checksum(file) == digest), None)
                if file is None:
                    raise Damaged(f"{self._log.parent / path} is missing, or does not match its checksum")
                key = f"{self._folders[parcel.root]}/{path}"
                for ending in ("", SPARE)[: 1 + has_spare(path)]:
                    self._put(key + ending, file)
                self._files[path, digest] = Entry(key, file.stat().st_size, digest)
        return {path: self._files[path, digest] for path, digest in listed.items()}

    def _send_model(self, parcel: Parcel, files: dict[str, Entry]) -> str | None:
        """Its files lie in one folder, for people to fetch. So if one has changed, all go again."""
        own = [file for file in parcel.model.items() if file[0].startswith("model/")]
        folders = {self._files[file].key.removesuffix(file[0]) if file in self._files else "" for file in own}
        if len(folders) > 1:
            ours = self._folders[parcel.root]
            self.forget(e for file, e in self._files.items() if file in own and not e.key.startswith(ours))
        try:
            files |= self._send_all(parcel, parcel.model)
        except Damaged:
            if (RunFolder(parcel.root).read_summary() or {}).get("status") == "finished":
                raise
            return None  # an old one, of a run that is being lengthened
        return files["model/stoker.json"].key.rpartition("/")[0] if own else None

    def _send_log(self, parcel: Parcel, folder: str) -> list[Entry]:
        """A new piece takes in those before it that are no larger, which keeps their number small."""
        pieces, end = self._pieces, parcel.log_bytes
        if not end:
            return []
        with self._log.open("rb") as log:

            def read(start: int, stop: int) -> bytes:
                log.seek(start)
                return log.read(min(stop, end) - start) if start < end else b""

            start = sum(piece.size for piece in pieces)
            while pieces and (
                pieces[-1].size <= end - start < _PIECE_BYTES - pieces[-1].size
                # A resume cuts the log back. Events have times, so what follows never has the same bytes.
                or xxhash.xxh3_128_hexdigest(read(start - pieces[-1].size, start)) != pieces[-1].checksum
            ):
                start -= pieces.pop().size
            while data := read(start, start + _PIECE_BYTES):
                data = data[: data.rfind(b"\n") + 1] or data
                key, file = f"{folder}/log/{start:012}-{start + len(data):012}.jsonl", parcel.root / ".piece"
                file.write_bytes(data)
                self._put(key, file)
                pieces.append(Entry(key, len(data), xxhash.xxh3_128_hexdigest(data)))
                start += len(data)
        return list(pieces)

    def _add_older(self, contents: Contents, keep: int) -> None:
        """The bucket keeps the newest `keep` that reached it. The disk may have pruned them long since."""
        before = self._contents
        whole = {path: entry for path, entry in before.files.items() if (path, entry.checksum) in self._files}
        older = {
            name: saved for name, saved in self._older.items() if whole.keys() >= set(before.paths_of(name))
        }
        known = older | contents.checkpoints
        newest = sorted(known, key=serial_of)[-keep:]
        wanted = {*newest, *(need for name in newest for need in known[name].needs)}
        for name in sorted(wanted & older.keys()):
            contents.checkpoints.setdefault(name, older[name])
            for path in before.paths_of(name):
                contents.files.setdefault(path, whole[path])

    def _put(self, key: str, file: Path) -> None:
        self._deletable.add(key)
        self._bucket.upload(key, file)
        self._on_progress()

    def committed(self, head: Head) -> None:
        """Keep a copy of the head, and only then delete what it does not list. The next call makes up."""
        self._adopt(head.contents)
        self._folders = {}
        self._deletable.add(copy := f"{head.contents.upload}/{HEAD}")
        with contextlib.suppress(StokerError):
            self._bucket.write(copy, head.encoded())
            for key in sorted(self._deletable - head.contents.objects()):
                self._bucket.delete(key)
                self._deletable.remove(key)
