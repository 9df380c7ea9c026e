"""Requests to stop, from signals and from `stop_after`."""

import contextlib
import signal
import threading
import time
from collections.abc import Iterator
from contextvars import ContextVar

from stoker.engine.settings import Runtime
from stoker.errors import PAUSED, Stopped

STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name)]
_STARTED: ContextVar[float] = ContextVar("started")


@contextlib.contextmanager
def counting_from_now() -> Iterator[None]:
    """Around a whole command, so that its imports and its reading of data count towards `stop_after`."""
    token = _STARTED.set(time.monotonic())
    try:
        yield
    finally:
        _STARTED.reset(token)


def start_time() -> float:
    """When the command started, or else now: a user's process may be a notebook, or call `fit` many times."""
    return _STARTED.get(time.monotonic())


class StopRequests:
    def __init__(self, runtime: Runtime) -> None:
        seconds, self._most_steps = runtime.stop_limits()
        self._deadline = start_time() + seconds
        self._signal = 0
        self._at_once = False
        self.steps_taken = 0

    def exit_code(self) -> int:
        """The code to stop with, or 0 to go on."""
        if self._signal:
            return 128 + self._signal
        # However short the allowance, each start takes a step, so that a requeued job does finish.
        if self.steps_taken and (self.steps_taken >= self._most_steps or time.monotonic() >= self._deadline):
            return PAUSED
        return 0

    def signal_code(self) -> int:
        return 128 + self._signal if self._signal else 0

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        """Catch the stop signals, which only the main thread may do."""
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        before = {number: signal.signal(number, self._handle) for number in STOP_SIGNALS}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    @contextlib.contextmanager
    def at_once(self) -> Iterator[None]:
        """Raise `Stopped` from the signal handler itself. For long work with nothing unsaved."""
        self._at_once = True
        try:
            if self._signal:
                raise Stopped(self.signal_code())
            yield
        finally:
            self._at_once = False

    def _handle(self, number: int, frame: object) -> None:
        impatient = number == signal.SIGINT and self._signal != 0
        self._signal = self._signal or number
        if impatient or self._at_once:
            raise Stopped(128 + number)
