"""What one process needs to train: the locked folder, device, ranks, state, events and checkpoints."""

import contextlib
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from stoker.engine.data import seeds
from stoker.engine.events import Events
from stoker.engine.fork.point import Fork
from stoker.engine.hardware.allocator import reusing_memory
from stoker.engine.hardware.devices import Device, kernels
from stoker.engine.hardware.ranks import Ranks, join_ranks
from stoker.engine.optim.modes import keeping_users_modes
from stoker.engine.resume.checkpoints import Checkpoints
from stoker.engine.resume.identity import Allowed
from stoker.engine.safety.stop import StopRequests
from stoker.engine.settings import Budget, Recipe, Runtime
from stoker.engine.state import TrainState
from stoker.engine.task import Stage, Task
from stoker.runs.events import Event
from stoker.runs.folder import RunFolder

Init = str | os.PathLike[str] | Callable[[Any], None]


@dataclass(frozen=True)
class Call:
    """The arguments of `fit`."""

    model: nn.Module
    stages: list[Stage]
    folder: RunFolder
    seed: int
    runtime: Runtime
    budget: Budget | None = None
    init: Init | None = None
    allowed: Allowed = Allowed(longer=False, mended_rows=False)  # noqa: RUF009
    on_event: Callable[[Event], None] | None = None
    recipe: Recipe | None = None
    fork: Fork | None = None


class Run:
    def __init__(self, call: Call, device: Device, ranks: Ranks, stop: StopRequests) -> None:
        self.call, self.device, self.ranks, self.stop = call, device, ranks, stop
        self.model, self.folder, self.runtime = call.model, call.folder, call.runtime
        self.layout = ranks.on_first(self._own_layout)
        """What decides the order of floating-point operations. It is the first rank's, so that all agree."""
        self.state = TrainState(call.model)
        self.events = Events(self.state, ranks.first, call.on_event)
        self.checkpoints = Checkpoints(
            call.model, call.folder, self.state, self.events, ranks, call.runtime, device
        )
        self.between_steps: Callable[[Any], None] | None = None
        """For a replay or a fork: called with the `Stepper` before each step, and after a stage's last."""
        self.derived: dict[str, dict[str, Task]] = {}
        """Derived tasks that `check_code` has built, by their entry checkpoint, for the resume to reuse."""

    @property
    def stage(self) -> Stage:
        """The current stage, or the last once all are finished."""
        return self.call.stages[min(self.state.stage_index, len(self.call.stages) - 1)]

    @property
    def in_last_stage(self) -> bool:
        return self.stage is self.call.stages[-1]

    def _own_layout(self) -> dict[str, Any]:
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

    def interruptible(self) -> contextlib.AbstractContextManager[None]:
        """Let a signal interrupt long work at once. Several ranks finish it, so that they stop together."""
        return self.stop.at_once() if self.ranks.count == 1 else contextlib.nullcontext()


@contextlib.contextmanager
def locked_run(call: Call) -> Iterator[Run]:
    """Lock the folder, join the other ranks, catch the stop signals and move the model to its device."""
    model, runtime = call.model, call.runtime
    device, stop = Device.of(runtime), StopRequests(runtime)
    with contextlib.ExitStack() as stack:
        stack.enter_context(stop.listening())
        stack.enter_context(seeds.preserved())
        stack.enter_context(kernels(device.where, runtime.deterministic))
        stack.enter_context(torch.enable_grad())
        if runtime.reuse_memory:
            stack.enter_context(reusing_memory())
        stack.enter_context(keeping_users_modes(model))
        ranks = join_ranks(device.where)
        ranks.on_first(lambda: stack.enter_context(call.folder.locked()))
        if not (runtime.shard and ranks.count > 1):
            model.to(device.where)
        run = Run(call, device, ranks, stop)
        stack.callback(run.checkpoints.join)  # nothing may write once the lock is gone
        yield run
