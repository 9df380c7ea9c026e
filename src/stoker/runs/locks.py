"""Locks that end with their holder: the system's flock, or a lease where the file system has none.

filelock's own fallback is a marker file, which only the holder's host can tell to be stale, so a dead node
would keep the lock for ever. A lease is a marker that its holder keeps renewing.
"""

import errno
import os
import sys
import time
from pathlib import Path

from filelock import BaseFileLock, FileLock, LeaseCompromise, SoftFileLease, Timeout

__all__ = ["Timeout", "acquire", "is_held", "lease_of"]

_LEASE_SECONDS = 30.0
_RENEWAL_SECONDS = 1.0
_SURE_RENEWALS = 3


def lease_of(path: Path) -> Path:
    return path.with_name(f"{path.name}.lease")


def acquire(path: Path, wait_seconds: float | None) -> BaseFileLock:
    """The held lock, for the caller to release. Raises `Timeout` if a live process still holds it."""
    try:
        lock: BaseFileLock = FileLock(path, fallback_to_soft=False)
        lock.acquire(-1 if wait_seconds is None else wait_seconds)
    except OSError as error:
        if error.errno != errno.ENOSYS:
            raise
        lock = SoftFileLease(
            lease_of(path),
            lease_duration=_LEASE_SECONDS,
            heartbeat_interval=_RENEWAL_SECONDS,
            on_compromise=_end_process,
        )
        lock.acquire(-1 if wait_seconds is None else wait_seconds + _LEASE_SECONDS)
    return lock


def _end_process(loss: LeaseCompromise) -> None:
    """As a kill would. An exception would save on its way out, into a folder that is now another's."""
    try:
        print(
            f"error: {loss.lock_file} was not renewed in time or was removed, so another process may be "
            "writing there. If none is, run the same command again.",
            file=sys.stderr,
            flush=True,
        )
    finally:
        os._exit(1)


def is_held(path: Path) -> bool:
    """Whether `acquire` would be refused."""
    if lease_of(path).exists():
        return _is_renewed(lease_of(path))
    try:
        with FileLock(path, timeout=0, fallback_to_soft=False):
            return False
    except OSError as error:  # a folder that cannot be written has no writer either
        return isinstance(error, Timeout)


def _is_renewed(lease: Path) -> bool:
    """Watch it, as the holder's clock may not be ours. Taking it would end a holder that is only slow."""
    try:
        renewed = lease.stat().st_mtime
        seconds_left = min(renewed + _LEASE_SECONDS - time.time(), _LEASE_SECONDS)
        deadline = time.monotonic() + max(seconds_left, _SURE_RENEWALS * _RENEWAL_SECONDS)
        while time.monotonic() < deadline:
            time.sleep(_RENEWAL_SECONDS / 10)
            if lease.stat().st_mtime != renewed:
                return True
    except FileNotFoundError:
        pass
    return False
