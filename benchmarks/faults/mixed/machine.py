"""One machine: it starts a job in real processes, and hears what they do through a pipe."""

import contextlib
import os
import pickle
import resource
import select
import shutil
import signal
import sys
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

import stoker
from benchmarks.faults.mixed.jobs import Job
from benchmarks.faults.mixed.store import Link
from stoker.runs.events import read_events
from stoker.runs.mirror.reader import fetched_run

HANG_SECONDS = 120
_GRACE_SECONDS = 5  # as under torchrun, ranks do not long outlive one that has failed
_COMPARED_EVENTS = ("train", "skip", "eval", "watch", "rollback", "lr_trial", "lr")
_TIMINGS = ("time", "rows_per_second", "tokens_per_second", "data_wait", "peak_memory_bytes")


class Machine:
    def __init__(self, folder: Path, port: int) -> None:
        self.folder, (self._heard, self._notes) = folder, os.pipe()
        self.link = Link(port, self._notes)
        self.lines: list[str] = []
        """Output, and notes that begin with @."""
        self.codes: dict[int, int | None] = {}
        """The exit code of each rank, by its process."""
        self._rest, self._deadline = b"", 0.0

    def wipe(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
        self.folder.mkdir(parents=True, exist_ok=True)

    def train(self, job: Job, out: str, data: str) -> None:
        (meeting := self.folder / "ranks").unlink(missing_ok=True)

        def work(rank: int) -> None:
            if job.ranks > 1:
                store = dist.FileStore(str(meeting), job.ranks)
                dist.init_process_group("gloo", store=store, rank=rank, world_size=job.ranks)
            model = job.fit(out, data, lambda event: self._note(f"event {event['event']}"))
            for name, tensor in model.state_dict().items():
                self._note(f"weight {name} {tensor.numpy().tobytes().hex()}")

        self._start(work, job.ranks)

    def read_back(self, out: str) -> tuple[list[dict[str, bytes]], list[Any]] | None:
        """The weights that `fit` left on each rank, those of the run and of its model, and the log."""
        notes = [line.split() for line in self.lines if line.startswith("@weight")]
        returned = [{name: bytes.fromhex(data) for _, name, data in some} for some in (notes, notes[::-1])]

        def work(rank: int) -> None:
            os.environ["STOKER_CACHE"] = str(self.folder / "reader")
            found = [stoker.read_weights(out), stoker.read_weights(fetched_run(out, "model").model)]
            weights = [{name: t.numpy().tobytes() for name, t in each.items()} for each in found]
            events = [
                e for e in read_events(fetched_run(out, "report").log) if e["event"] in _COMPARED_EVENTS
            ]
            log = [{key: value for key, value in e.items() if key not in _TIMINGS} for e in events]
            (self.folder / "result").write_bytes(pickle.dumps((returned + weights, log)))

        self._start(work, 1)
        return None if self.finish() else pickle.loads((self.folder / "result").read_bytes())

    def _note(self, text: str) -> None:
        os.write(self._notes, f"\n@{text}\n".encode())

    def _start(self, work: Callable[[int], None], count: int) -> None:
        self.lines, self.codes, self._deadline = [], {}, time.monotonic() + HANG_SECONDS
        for rank in range(count):
            if not (pid := os.fork()):
                os._exit(self._child(work, rank))
            os.setpgid(pid, pid)
            self.codes[pid] = None

    def _child(self, work: Callable[[int], None], rank: int) -> int:
        def note_reads(event: str, arguments: tuple[Any, ...]) -> None:
            if event == "open" and "r" in (arguments[1] or "") and str(arguments[0]).startswith(root):
                self._note(f"read {arguments[0]}")

        try:
            root = str(self.folder)
            for descriptor in (1, 2):
                os.dup2(self._notes, descriptor)
            signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits "ignore"
            os.environ.update(STOKER_CACHE=f"{root}/cache", AWS_ENDPOINT_URL=self.link.endpoint)
            sys.addaudithook(note_reads)
            torch.set_num_threads(1)
            work(rank)
        except stoker.Stopped as stop:
            return stop.code
        except KeyboardInterrupt:
            return 128 + signal.SIGINT
        except stoker.StokerError as error:
            self._note(f"error {error!s:.1500}".replace("\n", " "))
            return 1
        except BaseException as error:
            traceback.print_exc()
            self._note(f"crash {error!r:.1500}")
            return 1
        return 0

    @property
    def running(self) -> list[int]:
        return [pid for pid, code in self.codes.items() if code is None]

    def listen(self, seconds: float, until: Callable[[], bool] = lambda: False) -> None:
        """Until the time is over, the condition holds or the processes have ended."""
        end = time.monotonic() + seconds
        while self.running and not until() and (left := end - time.monotonic()) > 0:
            select.select([self._heard], [], [], min(left, 0.02))
            for pid in self.running:
                if (ended := os.waitpid(pid, os.WNOHANG))[0]:
                    self.codes[pid] = os.waitstatus_to_exitcode(ended[1])
                    if self.codes[pid]:
                        self._deadline = min(self._deadline, time.monotonic() + _GRACE_SECONDS)
            self.hear()
            if time.monotonic() > self._deadline:
                self.send(signal.SIGKILL)

    def hear(self) -> None:
        while select.select([self._heard], [], [], 0)[0]:
            *lines, self._rest = (self._rest + os.read(self._heard, 1 << 16)).split(b"\n")
            self.lines += [line.decode(errors="replace") for line in lines if line]

    def finish(self) -> int:
        """Wait for the end, and return the first exit code that is not 0."""
        self.listen(2 * HANG_SECONDS)
        return next(filter(None, self.codes.values()), 0)

    def send(self, number: int) -> None:
        """To each rank and its data workers."""
        for pid in self.running:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(pid, number)

    def freeze(self) -> None:
        self.send(signal.SIGSTOP)
        for pid in self.running:
            os.waitid(os.P_PID, pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
        self.hear()

    def limit_files(self, size: int) -> None:
        """From now on, a write beyond that many bytes of any file fails."""
        for pid in self.running:
            with contextlib.suppress(ProcessLookupError):
                resource.prlimit(pid, resource.RLIMIT_FSIZE, (size, size))
