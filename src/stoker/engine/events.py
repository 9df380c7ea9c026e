"""The engine never prints. It emits events: to metrics.jsonl, to the trackers and to `on_event`."""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from stoker.engine.state import TrainState
from stoker.errors import warn
from stoker.runs.events import Event, EventLog
from stoker.runs.folder import RunFolder
from stoker.runs.trackers import Trackers


class Events:
    """Only the first rank writes events. On the others, `emit` does nothing."""

    def __init__(self, state: TrainState, first_rank: bool, on_event: Callable[[Event], None] | None) -> None:
        self.on_event = on_event
        self.stage_name: str | None = None
        self._state, self._first_rank = state, first_rank
        self._log: EventLog | None = None
        self._trackers: Trackers

    @contextlib.contextmanager
    def opened(self, folder: RunFolder, track: Sequence[str]) -> Iterator[None]:
        """Open the log and the trackers. The log is truncated to its length at the restored checkpoint."""
        state = self._state
        with contextlib.ExitStack() as stack:
            if self._first_rank:
                self._log = EventLog(folder.log, state.history.log_bytes)
                stack.callback(self._log.close)
                self._trackers = Trackers(track, folder, state.earlier_steps + state.position.step)
                stack.callback(self._trackers.close)
            try:
                yield
            finally:
                with contextlib.suppress(Exception):  # what a checkpoint relies on is written already
                    self.flush()

    def flush(self) -> None:
        if self._log is not None:
            self._state.history.log_bytes = self._log.flush()

    def emit(self, event: str, **facts: Any) -> None:
        if self._log is None:
            return
        record = {"event": event, "stage": self.stage_name, "step": self._state.position.step, **facts}
        record["time"] = round(time.time(), 3)
        self._log.append(record)
        self._trackers.log(record, self._state.earlier_steps)
        if self.on_event is not None:
            self.on_event(record)

    def warn(self, message: str, event: str = "warning", **facts: Any) -> None:
        """An event that is also a Python warning."""
        self.emit(event, **facts, message=message)
        if self._first_rank:
            warn(message)
