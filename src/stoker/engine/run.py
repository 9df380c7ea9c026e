"""One process's hold on a run: its state, its events and its checkpoints."""

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from stoker.engine.hardware.devices import Device
from stoker.engine.hardware.ranks import Ranks
from stoker.engine.resume.checkpoints import Saver
from stoker.engine.resume.identity import Allowed
from stoker.engine.safety.stop import StopRequests
from stoker.engine.settings import Budget, Runtime
from stoker.engine.state import RunState
from stoker.engine.task import Task
from stoker.errors import warn
from stoker.runs.checkpoints import Checkpoint, CheckpointStore
from stoker.runs.events import Event, EventLog
from stoker.runs.files import Damaged
from stoker.runs.folder import RunFolder
from stoker.runs.trackers import Trackers


@dataclass
class Run:
    model: nn.Module
    folder: RunFolder
    seed: int
    budget: Budget | None
    runtime: Runtime
    device: Device
    ranks: Ranks
    stop: StopRequests
    on_event: Callable[[Event], None] | None
    allowed: Allowed
    state: RunState = field(default_factory=RunState)
    stage_name: str | None = None
    before_step: Callable[[Any], None] | None = None
    """Called with the stage's `Stepper`, for a replay to look inside."""

    derived: dict[str, dict[str, Task]] = field(default_factory=dict)
    """By the checkpoint that they came from: tasks that a check of the code leaves for the resume."""

    def __post_init__(self) -> None:
        self.store = CheckpointStore(self.folder.checkpoints)
        self.saver = Saver(
            self.store, self.folder.log, self.ranks, self.runtime, self.device.where.type == "cpu"
        )
        self._log: EventLog | None = None
        self._trackers: Trackers | None = None
        self._clocked_at = time.monotonic()

    @contextlib.contextmanager
    def logging(self) -> Iterator[None]:
        """Open the event log where the state left it."""
        if self.ranks.first:
            self._log = EventLog(self.folder.log, self.state.log_bytes)
            steps_done = self.state.finished_steps + self.state.stage.progress.step
            self._trackers = Trackers(self.runtime.track, self.folder, steps_done)
        try:
            yield
        finally:
            self.saver.join()  # nothing may write once the lock is gone
            if self._log is not None:
                with contextlib.closing(self._log), contextlib.suppress(Exception):
                    self._log.flush()  # what a checkpoint vouches for is written already
            if self._trackers is not None:
                self._trackers.close()

    def emit(self, event: str, **facts: Any) -> None:
        if self._log is None:
            return
        record = {"event": event, "stage": self.stage_name, "step": self.state.stage.progress.step, **facts}
        record["time"] = round(time.time(), 3)
        self._log.append(record)
        if self._trackers is not None:
            self._trackers.log(record, self.state.finished_steps)
        if self.on_event is not None:
            self.on_event(record)

    def notify(self, event: str, message: str, **facts: Any) -> None:
        self.emit(event, **facts, message=message)
        if self.ranks.first:
            warn(message)

    def clock(self) -> float:
        """Bring the state's times up to date, and return the seconds that the run has worked."""
        elapsed = time.monotonic() - self._clocked_at
        self._clocked_at += elapsed
        self.state.seconds += elapsed
        self.state.stage.seconds += elapsed
        return self.state.seconds

    def layout(self) -> dict[str, Any]:
        """What decides the order of floating-point operations."""
        return {
            "device": self.device.name,
            "precision": self.device.precision,
            "threads": torch.get_num_threads(),
            "ranks": self.ranks.count,
            "shard": self.runtime.shard and self.ranks.count > 1,
            "micro_batch": self.runtime.micro_batch,
            "micro_tokens": self.runtime.micro_tokens,
            "compile": self.runtime.compile,
            "torch": str(torch.__version__),
        }

    def save(self, parts: Mapping[str, Mapping[str, object]] | None = None, sharded: bool = False) -> None:
        """Start a checkpoint of the state and of `parts`; by default, of the whole model's weights."""
        self.clock()
        if self._log is not None:
            self.state.log_bytes = self._log.flush()
        self.saver.save(self.state, parts or {"model": self.model.state_dict(keep_vars=True)}, sharded)

    def checkpoint(self, name: str) -> Checkpoint | None:
        """A checkpoint that the first rank has verified; None, with a warning, if it is damaged."""
        self.saver.wait()

        def damage() -> str | None:
            try:
                self.store.open(name)
            except Damaged as error:
                return str(error)
            return None

        if (found := self.ranks.on_first(damage)) is not None:
            self.notify("warning", f"{found}, so that checkpoint cannot be used.")
            return None
        return self.store.open(name, check=False)

    def interruptible(self) -> contextlib.AbstractContextManager[None]:
        """Around long work with nothing unsaved. Several ranks finish it, so as to stop together."""
        return self.stop.at_once() if self.ranks.count == 1 else contextlib.nullcontext()
