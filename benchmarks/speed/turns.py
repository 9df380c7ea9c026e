"""Timing several programs a step each in turn, so that a machine's drifting speed is the same for all."""

import contextlib
import multiprocessing.context
import os
import signal
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from typing import Any


class Turn:
    """A program's side. Its `seconds` count from the first call to the last, without the others' turns."""

    def __init__(self, pipe: Connection, clock: Callable[[], float]) -> None:
        self.seconds = 0.0
        self._pipe, self._clock = pipe, clock
        self._began: float | None = None

    def pass_on(self) -> None:
        if self._began is not None:
            self.seconds += self._clock() - self._began
        self._pipe.send(None)
        self._pipe.recv()
        self._began = self._clock()


def in_turns(
    programs: Mapping[Any, Callable[[Turn], Any]],
    context: multiprocessing.context.ForkServerContext,
    clock: Callable[[], float],
) -> dict[Any, Any]:
    """What each returns. Out of its turn a program's process is stopped, background threads and all."""
    running, results = {}, {}
    with contextlib.ExitStack() as stack:
        for name, program in programs.items():
            ours, theirs = context.Pipe()
            (process := context.Process(target=_run, args=(program, theirs, clock))).start()
            stack.callback(process.kill)
            theirs.close()
            running[name] = process, ours
        while running:
            for name, (process, pipe) in list(running.items()):
                os.kill(process.pid, signal.SIGCONT)
                pipe.send(None)
                if (result := pipe.recv()) is None:
                    os.kill(process.pid, signal.SIGSTOP)
                else:
                    results[name] = result
                    running.pop(name)[0].join()
    return results


def _run(program: Callable[[Turn], Any], pipe: Connection, clock: Callable[[], float]) -> None:
    pipe.recv()
    pipe.send(program(Turn(pipe, clock)))
