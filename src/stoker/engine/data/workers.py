"""Worker processes that do jobs ahead of time and hand the results back in order.

Torch's DataLoader cannot say which row a dead worker was reading, and reports the death from a signal
handler, which may be in the middle of an update.
"""

import multiprocessing
import os
import signal
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterable, Iterator, MutableSequence
from dataclasses import dataclass
from multiprocessing.connection import wait
from typing import Any, Generic, TypeVar

import torch

from stoker.engine.safety.stop import STOP_SIGNALS
from stoker.errors import StokerError

Job = TypeVar("Job")
Done = TypeVar("Done")

# One number, in memory shared with the parent: the row being read, or NO_ROW.
RowMarker = MutableSequence[int]
NO_ROW = -1

_JOBS_AHEAD = 2
# Forking lets a task hold lambdas and open memory maps. Elsewhere it is unsafe or missing.
START_METHOD = "fork" if sys.platform == "linux" else "spawn"


@dataclass(frozen=True)
class _Worker:
    process: Any
    pipe: Any
    marker: RowMarker


class Workers(Generic[Job, Done]):
    """Runs `work(job, marker)` in `count` processes, or in this one if `count` is 0."""

    def __init__(self, work: Callable[[Job, RowMarker], Done], count: int) -> None:
        self._work, self._count = work, count
        self._workers: list[_Worker] = []
        self._pending: deque[tuple[_Worker, Job]] = deque()

    def map(self, jobs: Iterable[Job]) -> Iterator[Done]:
        """The results in order. Starting a new map abandons the one before."""
        if not self._count:
            marker = [NO_ROW]
            yield from (self._work(job, marker) for job in jobs)
            return
        while self._pending:
            self._receive()
        while len(self._workers) < self._count:
            self._workers.append(self._start())
        for number, job in enumerate(jobs):
            worker = self._workers[number % self._count]
            self._pending.append((worker, job))
            try:
                worker.pipe.send(job)
            except OSError:
                raise _death(worker, job) from None
            if len(self._pending) > _JOBS_AHEAD * self._count:
                yield self._next_result()
        while self._pending:
            yield self._next_result()

    def _start(self) -> _Worker:
        context: Any = multiprocessing.get_context(START_METHOD)
        ours, theirs = context.Pipe()
        try:
            marker = context.RawArray("q", [NO_ROW])
        except OSError as error:
            raise StokerError(
                f"A data worker cannot start ({error.strerror}). Free some space in /dev/shm or in the "
                "temporary folder, or use workers=0."
            ) from error
        process = context.Process(target=_serve, args=(self._work, theirs, marker, os.getpid()), daemon=True)
        try:
            process.start()
        except Exception as error:
            raise StokerError(
                f"A data worker cannot start ({error}). Define the dataset's class, collate, length and "
                "augment at the top level of a module, or use workers=0."
            ) from error
        theirs.close()
        return _Worker(process, ours, marker)

    def _receive(self) -> tuple[Done, str | None]:
        worker, job = self._pending.popleft()
        try:
            if worker.pipe in wait([worker.pipe, worker.process.sentinel]):
                reply: tuple[Done, str | None] = worker.pipe.recv()
                return reply
        except (EOFError, OSError):
            pass
        raise _death(worker, job)

    def _next_result(self) -> Done:
        done, failure = self._receive()
        if failure is not None:
            raise StokerError(failure)
        return done

    def close(self) -> None:
        for worker in self._workers:
            worker.process.kill()
            worker.process.join()
            worker.pipe.close()
        self._workers.clear()
        self._pending.clear()


def _death(worker: _Worker, job: object) -> StokerError:
    worker.process.join(timeout=5)
    code, row = worker.process.exitcode, worker.marker[0]
    how = signal.Signals(-code).name if code is not None and code < 0 else f"exit code {code}"
    doing = "outside any row" if row == NO_ROW else f"while reading row {row}"
    return StokerError(
        f"A data worker died ({how}) {doing}, near {job}. If memory ran out, use fewer workers; workers=0 "
        "shows a crash in full. The run resumes when started again."
    )


def _serve(work: Callable[[Any, RowMarker], Any], pipe: Any, marker: RowMarker, parent: int) -> None:
    # Terminals and schedulers signal the whole group, and the parent still has a step to finish.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_exit_when_orphaned, args=(parent,), daemon=True).start()
    torch.set_num_threads(1)
    while True:
        try:
            job = pipe.recv()
        except (EOFError, OSError):
            os._exit(0)
        try:
            pipe.send((work(job, marker), None))
        except BrokenPipeError:
            os._exit(0)
        except Exception as error:
            message = str(error) if isinstance(error, StokerError) else traceback.format_exc()
            pipe.send((None, message))


def _exit_when_orphaned(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(0)
