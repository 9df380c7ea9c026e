"""One writer at a time. No clock is compared with another: a lease expires once it is seen not to change."""

import contextlib
import dataclasses
import itertools
import platform
import secrets
import threading
import time
from typing import Any

from stoker.errors import InputError, StokerError, warn
from stoker.runs.buckets import Bucket, Changed, NoSuchObject, Refused, Version
from stoker.runs.files import Damaged
from stoker.runs.mirror.head import FILES, HEAD, Contents, Found, Head, decoded, find_head
from stoker.units import format_seconds

RENEWALS_A_LEASE = 6


class Lost(StokerError):
    """The run in the bucket is no longer this process's to write."""


class Lease:
    def __init__(self, bucket: Bucket, seconds: float) -> None:
        self.writer = secrets.token_hex(8)
        self.head: Head
        """As it was last written."""
        self._bucket, self._seconds = bucket, seconds
        self._version: Version | None = None
        self._revisions = itertools.count()
        self._writing = threading.Lock()

    def take(self, dead_writers: list[str]) -> None:
        """Wait for the lease of any writer that is not known to be dead, and refuse if it is alive."""
        while True:
            found = find_head(self._bucket)
            if found is None:
                self._refuse_a_plain_folder()
            elif found.head.held and found.head.writer not in (*dead_writers, self.writer):
                found = self._expired(found)
            own = {"writer": self.writer, "host": platform.node(), "lease_seconds": self._seconds}
            head, version = (found.head, found.version) if found else (_new_head(), None)
            self.head = self._revised(head, term=head.term + 1, held=True, **own)
            with contextlib.suppress(Changed, NoSuchObject):  # another was quicker, or the answer was lost
                self._version = self._bucket.replace(HEAD, self.head.encoded(), version)
                self._require_conditional_writes()
                return
            time.sleep(min(1, self._seconds / RENEWALS_A_LEASE))

    def _expired(self, found: Found) -> Found | None:
        """What the bucket holds once the lease has run out, or has been given up."""
        seconds, url = found.head.lease_seconds, self._bucket.url
        warn(
            f"{url} was being written on {found.head.host}. Waiting {format_seconds(seconds)} for that "
            "lease to expire."
        )
        deadline = time.monotonic() + seconds
        while (left := deadline - time.monotonic()) > 0:
            time.sleep(min(left, seconds / RENEWALS_A_LEASE))
            if (now := find_head(self._bucket)) is None or not now.head.held:
                return now
            if now != found:
                raise StokerError(
                    f"{url} is in use by a process on {now.head.host}. Stop that, or choose another URL."
                )
        return found

    def _refuse_a_plain_folder(self) -> None:
        with contextlib.suppress(NoSuchObject):
            self._bucket.stat("run.json")
            raise InputError(
                f"{self._bucket.url} holds a copy of a local run folder. Download it to resume it, or choose "
                "another URL."
            )

    def _require_conditional_writes(self) -> None:
        """Some S3 servers ignore the condition."""
        for wrong in (None, Version('"0"', "1")):
            with contextlib.suppress(Changed):
                self._bucket.replace(HEAD, self.head.encoded(), wrong)
                raise Refused(
                    f"{self._bucket.url}: the store ignores conditional writes, so two jobs could write one "
                    "run. Upgrade the server, or choose another store."
                )

    def write(self, **changes: Any) -> Head:
        """Change the head, which also renews the lease. That works however late, unless it is `Lost`."""
        with self._writing:
            for last_try in (False, False, True):
                head = self._revised(self.head, **changes)
                try:
                    self._version = self._bucket.replace(HEAD, head.encoded(), self._version)
                    break
                except (Changed, NoSuchObject):
                    self._catch_up()
                    if last_try:
                        raise
            self.head = head
            return head

    def _catch_up(self) -> None:
        """The head that is there may be one of ours, whose answer was lost."""
        url = self._bucket.url
        try:
            data, version = self._bucket.read_versioned(HEAD)
            head = decoded(data, f"{url}/{HEAD}")
        except NoSuchObject:
            raise Lost(f"{url} was deleted while this process trained it.") from None
        except Damaged as error:
            raise Lost(f"{error}, so it is not known who writes the run. Start it again.") from None
        if head.writer != self.writer:
            raise Lost(
                f"{url} was taken over by a process on {head.host}, which had seen no sign of this one for "
                f"{format_seconds(self._seconds)}. This one has ended, and has changed nothing there since."
            )
        self.head, self._version = head, version

    def _revised(self, head: Head, **changes: Any) -> Head:
        return dataclasses.replace(head, revision=next(self._revisions), **changes)


def _new_head() -> Head:
    run = secrets.token_hex(4)
    return Head(run, 0, "", "", False, 0.0, 0, 0, Contents(f"{FILES}/{run}-0000-000000"))
