"""`Mirror`: holds the lease, brings the local copy up to date, and uploads it behind the training."""

import contextlib
import math
import os
import shutil
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeVar

from stoker.errors import InputError, StokerError, one_line, warn
from stoker.runs.buckets import Bucket, Unreachable
from stoker.runs.checkpoints import CheckpointStore
from stoker.runs.files import Damaged, verify
from stoker.runs.mirror.download import Downloads, keep_only
from stoker.runs.mirror.head import Contents, Entry, has_spare, serial_of
from stoker.runs.mirror.lease import RENEWALS_A_LEASE, Lease, Lost
from stoker.runs.mirror.local import LocalCopy, manifests_in
from stoker.runs.mirror.outbox import Parcel, pack
from stoker.runs.mirror.upload import Uploads
from stoker.units import format_seconds, parse_seconds

T = TypeVar("T")

_DEFAULT_SECONDS = {"STOKER_BUCKET_LEASE": 60, "STOKER_BUCKET_PATIENCE": 300}
_LOCK_WAIT_SECONDS = 2.0
_LEASES_BETWEEN_WARNINGS = 5


@dataclass(frozen=True)
class News:
    """For an event. Without a `problem`, the bucket has caught up."""

    message: str
    behind_steps: int
    """Those that are saved on the disk, and not in the bucket."""
    problem: bool


@dataclass(frozen=True)
class _Failing:
    """Requests of one kind have failed without a break."""

    since: float
    last: float
    cause: str


class Mirror:
    def __init__(self, bucket: Bucket) -> None:
        self.bucket, self.copy = bucket, LocalCopy.of(bucket)
        self._lease_seconds, self._patience = map(_setting, _DEFAULT_SECONDS)
        self._pause = min(2, self._lease_seconds / RENEWALS_A_LEASE)
        self._lease = Lease(bucket, self._lease_seconds)
        self._uploads: Uploads
        self._keep: int | None = None
        """None until the engine has accepted the folder. A start that it refuses uploads nothing."""
        self._changed = threading.Condition()
        self._parcels: list[Parcel] = []
        """The one being sent, and the newest since. So an outage holds two checkpoints more on the disk."""
        self._steps_on_disk = 0
        self._failing: dict[str, _Failing] = {}
        self._damage: Damaged | None = None
        self._lost: Lost | None = None
        self._warned_at = -math.inf
        self._closed = threading.Event()

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        """Hold the run, with the local copy ready to train in. Call `flush` before leaving."""
        copy, lease = self.copy, self._lease
        with copy.locked(_LOCK_WAIT_SECONDS):
            shutil.rmtree(copy.outbox, ignore_errors=True)
            dead = copy.note().writers
            copy.amend(url=self.bucket.url, writers=[*dead[-20:], lease.writer])
            self._patiently(lambda: lease.take(dead))
            self._steps_on_disk = lease.head.contents.steps
            try:
                _in_background(self._renew)
                self._uploads = self._patiently(
                    lambda: Uploads(self.bucket, lease.head, copy.folder.log, self._progressed)
                )
                self._reconcile(lease.head.contents)
                _in_background(self._send_parcels)
                yield
            finally:
                with self._changed:
                    self._closed.set()
                    self._changed.notify_all()
                if not self._lost and "lease" not in self._failing:
                    with contextlib.suppress(StokerError):  # then it expires
                        lease.write(held=False, steps_on_disk=self._steps_on_disk)
                shutil.rmtree(copy.outbox, ignore_errors=True)

    def _patiently(self, request: Callable[[], T]) -> T:
        deadline = None
        while True:
            try:
                return request()
            except Unreachable as error:
                if deadline is None:
                    deadline = time.monotonic() + self._patience
                    warn(f"{error} Trying for {format_seconds(self._patience)}.")
                if time.monotonic() >= deadline:
                    raise
                time.sleep(self._pause)

    def _reconcile(self, contents: Contents) -> None:
        """The bucket is what counts, unless the local copy has gone on from just what the bucket holds."""
        copy, note, run = self.copy, self.copy.note(), self._lease.head.run
        current = contents.upload in note.uploads
        root = copy.folder.path
        downloads = Downloads(self.bucket, root, self._patiently)
        # Whoever finds the model damaged is told to resume, which may be on the machine that has it whole.
        model = {path: entry for path, entry in contents.files.items() if path.startswith("model/")}
        downloads.check([model[path] for path in model if (root / path).exists()], copy.home / ".checked")
        if current and self._is_ahead_of(contents):
            # What is damaged on the disk may be whole in the bucket.
            shared = (path for path in contents.files if path.startswith(("checkpoints/", "frozen/")))
            downloads.files({path: contents.files[path] for path in shared if (root / path).parent.exists()})
            self._upload_again(downloads.damaged, contents)
            return
        if not current and (copy.has_unsent() or (note.run != run and copy.folder.has_begun())):
            what = "was continued elsewhere" if note.run == run else "was deleted or replaced"
            warn(f"{self.bucket.url} {what} since this machine wrote it. Its copy is now {copy.set_aside()}.")
        copy.amend(run=run, uploads=[], sent=[*copy.note().sent, *manifests_in(contents)])
        keep_only(root, [*contents.files, *[copy.folder.log.name] * bool(contents.log)])
        downloads.files(contents.files)
        if contents.log:
            downloads.log(contents.log, copy.folder.log)
        self._upload_again(downloads.damaged, contents)
        for entry in dict.fromkeys(downloads.damaged):
            place, path = f"{self.bucket.url}/{entry.key}", entry.key.split("/", 2)[2]
            if path == copy.folder.record.name:
                raise InputError(f"{place} and its spare are damaged. Start a new run with this as its init.")
            warn(f"{place} is missing, or does not match its checksum.")
            if has_spare(path) or path.startswith("samples/"):  # no manifest would tell
                (root / path).unlink(missing_ok=True)
        self._note_sent(contents)

    def _upload_again(self, damaged: list[Entry], contents: Contents) -> None:
        keys = {*self.copy.note().damaged, *(entry.key for entry in damaged)}
        entries = [entry for entry in (*contents.files.values(), *contents.log) if entry.key in keys]
        self.copy.amend(damaged=[entry.key for entry in entries])
        self._uploads.forget(entries)

    def _is_ahead_of(self, contents: Contents) -> bool:
        """Whether it has a whole checkpoint or model that the bucket lacks."""
        folder, store = self.copy.folder, CheckpointStore(self.copy.folder.checkpoints)
        try:
            if folder.read_record() is None or not self.copy.has_unsent():
                return False
        except InputError:
            return False
        newest = serial_of(contents.newest or "0")
        for name in [name for name in store.names() if serial_of(name) > newest]:
            with contextlib.suppress(Damaged):
                verify(store.path / name / "state.json")  # the engine may be able to mend frozen weights
                return True
        with contextlib.suppress(Damaged):
            return bool(verify(folder.model / "stoker.json")) and contents.newest in store.names()[:1]
        return False

    def _note_sent(self, contents: Contents) -> None:
        self.copy.amend(uploads=[contents.upload], sent=manifests_in(contents), sent_steps=contents.steps)

    def begin(self, checkpoint: str | None, keep: int) -> None:
        """The run goes on from `checkpoint`, and has cut its log back to there."""
        self._uploads.drop_checkpoints_after(checkpoint)
        self._keep = keep
        self.post()

    def has_sent(self, checkpoint: str) -> bool:
        return checkpoint in self._lease.head.contents.checkpoints

    def post(self) -> None:
        """Have the folder uploaded as it is now. This never waits for the store."""
        parcel = pack(self.copy.folder, self.copy.outbox)
        with self._changed:
            passed_over, self._parcels[1:] = self._parcels[1:], []
            self._parcels.append(parcel)
            self._steps_on_disk = parcel.steps
            self._changed.notify_all()
        for other in passed_over:
            parcel.packed_at = other.packed_at
            other.discard()

    def _send_parcels(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._parcels or self._closed.is_set())
                if self._closed.is_set() or self._lost:
                    return
                parcel, done = self._parcels[0], False
            with self._attempt("upload"):
                try:
                    self._send(parcel)
                    self._damage = None
                except Damaged as error:  # only a later checkpoint can help
                    self._damage = error
                done = True
            with self._changed:
                # One that is under way is finished first, or a poor connection might never finish any.
                if done or (self._parcels[1:] and not self._uploads.has_begun(parcel)):
                    self._parcels.pop(0).discard()
                self._changed.notify_all()
            self._closed.wait(0 if done else self._pause)

    def _send(self, parcel: Parcel) -> None:
        assert self._keep is not None
        if (contents := self._uploads.send(parcel, self._keep)) is None:
            return
        with self._while_open():
            self.copy.amend(uploads=list(dict.fromkeys([*self.copy.note().uploads, contents.upload])))
        head = self._lease.write(contents=contents, steps_on_disk=self._steps_on_disk)
        self._failing.pop("lease", None)
        self._uploads.committed(head)
        with self._while_open():
            self._note_sent(contents)

    @contextlib.contextmanager
    def _while_open(self) -> Iterator[None]:
        """An upload that was given up may still be under way, and the local copy may then be another's."""
        with self._changed:
            if self._closed.is_set():
                raise StokerError("The upload was given up.")
            yield

    def _renew(self) -> None:
        interval = self._lease_seconds / RENEWALS_A_LEASE
        while not self._lost and not self._closed.wait(self._pause if self._failing else interval):
            with self._attempt("lease"):
                self._lease.write(steps_on_disk=self._steps_on_disk)

    @contextlib.contextmanager
    def _attempt(self, kind: str) -> Iterator[None]:
        """Whatever fails is tried again, also refused credentials, as nothing may stop the training."""
        try:
            yield
            self._failing.pop(kind, None)
        except Lost as error:
            self._lost = error
        except Exception as error:
            now, before = time.monotonic(), self._failing.get(kind)
            cause = str(error) if isinstance(error, StokerError) else f"{one_line(error)}."
            self._failing[kind] = _Failing(before.since if before else now, now, cause)

    def _progressed(self) -> None:
        self._failing.pop("upload", None)

    def _cause(self) -> str:
        causes = [failing.cause for failing in list(self._failing.values())]
        return next(iter(causes), f"{self._damage}." if self._damage else "")

    def _behind(self) -> tuple[int, str]:
        steps = max(0, self._steps_on_disk - (sent := self._lease.head.contents.steps))
        has = f"has {sent:,} steps of the {self._steps_on_disk:,}" if steps else "lacks the newest files"
        return steps, f"{has} that are saved on this machine"

    def news(self) -> News | None:
        """What the user has not been told yet. Raises if the run has another writer now."""
        if self._lost:
            raise self._lost
        now, cause = time.monotonic(), self._cause()
        waited = max((now - parcel.packed_at for parcel in list(self._parcels)), default=0)
        if cause or waited > self._lease_seconds:
            if now - self._warned_at < _LEASES_BETWEEN_WARNINGS * self._lease_seconds:
                return None
            self._warned_at, (steps, behind) = now, self._behind()
            cause = cause or f"The upload is {format_seconds(waited)} behind."
            return News(f"{cause} Training goes on. The bucket {behind}.", steps, True)
        if self._warned_at > -math.inf and not self._parcels:
            self._warned_at = -math.inf
            return News(f"{self.bucket.url} has caught up.", 0, False)
        return None

    def flush(self) -> None:
        """Wait until the bucket has all that the folder has, for as long as the upload gets on."""
        if self._keep is None and self.copy.has_unsent():  # as when it finished here during an outage
            self._keep = max(2, len(self._lease.head.contents.checkpoints))
        if self._keep is None:
            return
        self.post()
        started, told = time.monotonic(), False
        with self._changed:
            while self._parcels and not self._lost:
                for failing in list(self._failing.values()):
                    if failing.last - max(failing.since, started) >= self._patience:
                        raise self.incomplete(failing.cause)
                if not told and (self._cause() or time.monotonic() - started > self._lease_seconds / 6):
                    told = True
                    warn(f"{self._cause()} Waiting for the upload: the bucket {self._behind()[1]}.".strip())
                self._changed.wait(self._pause / 10)
        if self._lost:
            raise self._lost
        if self._damage:
            raise self.incomplete(f"{self._damage}.")

    def incomplete(self, cause: str) -> StokerError:
        return StokerError(
            f"The upload to {self.bucket.url} is NOT complete. {cause} The bucket {self._behind()[1]}, in "
            f"{self.copy.home}. Keep this machine, and run the same command on it again."
        )


def _setting(name: str) -> float:
    if not (seconds := parse_seconds(os.environ.get(name) or _DEFAULT_SECONDS[name], name)):
        raise InputError(f"{name} must be more than 0.")
    return seconds


def _in_background(work: Callable[[], None]) -> None:
    threading.Thread(target=work, name="stoker-mirror", daemon=True).start()
