"""metrics.jsonl: one event a line, cut back to its checkpoint's length when a run resumes."""

import json
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from stoker.runs.files import to_json, writing

Event = dict[str, Any]

_FLUSH_SECONDS = 1.0


class EventLog:
    """Appends whole lines only, so that a kill cannot tear one."""

    def __init__(self, path: Path, keep_bytes: int) -> None:
        self.path = path
        self._lines: list[str] = []
        self._flushed_at = time.monotonic()
        with writing(path):
            self._file = path.open("a+b", buffering=0)
            self._bytes = self._last_line_end(min(keep_bytes, path.stat().st_size))
            self._file.truncate(self._bytes)

    def _last_line_end(self, limit: int) -> int:
        # A copy of the folder that was cut short can hold less than the checkpoint recorded.
        while limit > 0:
            start = max(0, limit - 65536)
            self._file.seek(start)
            if (end := self._file.read(limit - start).rfind(b"\n")) >= 0:
                return start + end + 1
            limit = start
        return 0

    def append(self, event: Event) -> None:
        self._lines.append(to_json(event) + "\n")
        if time.monotonic() - self._flushed_at > _FLUSH_SECONDS:
            self.flush()

    def flush(self) -> int:
        """Write what is waiting, and return the log's length in bytes."""
        data = "".join(self._lines).encode()
        with writing(self.path):
            try:
                written = 0
                while written < len(data):
                    written += self._file.write(data[written:])
            except OSError:
                self._file.truncate(self._bytes)  # a full disk takes half a line
                raise
        self._lines.clear()
        self._bytes += len(data)
        self._flushed_at = time.monotonic()
        return self._bytes

    def close(self) -> None:
        self._file.close()


def events_from(path: Path, offset: int) -> Iterator[Event]:
    """The events after `offset`, which is the log's length as a checkpoint recorded it."""
    size = path.stat().st_size if path.exists() else 0
    return read_events(path, size - offset + 1) if offset < size else iter(())


def read_events(path: Path, last_bytes: int | None = None) -> Iterator[Event]:
    """The events of a log that may still be growing; with `last_bytes`, only those near its end."""
    return (event for _, event in located_events(path, last_bytes))


def located_events(path: Path, last_bytes: int | None = None) -> Iterator[tuple[int, Event]]:
    """Each with the offset of its line."""
    if not path.exists():
        return
    with path.open("rb") as file:
        if last_bytes is not None and path.stat().st_size > last_bytes:
            file.seek(-last_bytes, 2)
            file.readline()
        offset = file.tell()
        for line in file:
            if (event := _parsed(line)) is not None:
                yield offset, event
            offset += len(line)


def _parsed(line: bytes) -> Event | None:
    """None for a line that is still being written, or that a power cut or a copy has torn."""
    try:
        event = json.loads(line)
    except ValueError:
        return None
    whole = line.endswith(b"\n") and isinstance(event, dict) and {"event", "stage", "step"} <= event.keys()
    return event if whole else None
