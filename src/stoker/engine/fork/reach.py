"""Bringing a fork to its step, by repeating the parent's steps from the checkpoint before."""

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Mapping
from typing import Any

from stoker.engine.fork import files
from stoker.engine.fork.changes import as_in_parent, changes_a_length, factor_giving, fork_changes
from stoker.engine.fork.point import STEPS, Fork, Logged, Point, find_point, steps_after
from stoker.engine.optim.budget import planned_steps
from stoker.engine.parts import Selection
from stoker.engine.resume.identity import Difference, length_digest
from stoker.engine.resume.open_run import first_weights, initialize, new_record
from stoker.engine.run import Run
from stoker.engine.stage import run_stages
from stoker.engine.state import TrainState
from stoker.engine.step import Stepper
from stoker.errors import InputError, StokerError
from stoker.runs.checkpoints import CheckpointStore
from stoker.runs.events import Event, located_events
from stoker.runs.folder import RunFolder
from stoker.runs.mirror.reader import fetched_run

_ROUNDING = 1e-4
_ROUNDING_ELSEWHERE = 0.01


class _Paused(BaseException):
    """Leaves the loop between two steps."""


@dataclasses.dataclass(frozen=True)
class _Way:
    """From the scratch run's newest checkpoint to the fork's step."""

    point: Point
    checkpoint: str | None
    steps: list[Logged]
    lengths: dict[str, int]
    """The stages' planned steps at the point."""
    parent: dict[str, Any]
    """Its run.json."""
    record: dict[str, Any]
    changes: list[Difference]


def reach_fork(run: Run) -> None:
    """Leave a run in the folder that was stopped at the fork's step. Any other run is left as it is."""
    fork = run.call.fork
    if not run.ranks.on_first(lambda: files.is_unreached(run.folder, fork)) or fork is None:
        return
    with run.interruptible():
        way = run.ranks.on_first(lambda: _find_way(run, fork))
    checkpoint, stretches = way.checkpoint, _stretches(way)
    for steps, lengths in stretches:
        checkpoint = _Repeat(run, way, steps, lengths, steps is stretches[-1][0]).take_from(checkpoint)
    run.ranks.on_first(lambda: files.adopt(run.folder, way.record, checkpoint))
    run.checkpoints.look_again()


def _find_way(run: Run, fork: Fork) -> _Way:
    borrowed, folder = files.borrowed_point(run.folder, fork), run.folder
    source = folder if borrowed else fetched_run(fork.run, "all")
    parent, point = source.require_record(), borrowed or find_point(source, fork.step)
    record = new_record(run, parent)
    record["began_in_format"] = source.began_in_format()
    changes = fork_changes(fork.run, parent, record, point.stage, run.call.allowed.mended_rows)
    point, scratch = files.borrow(folder, fork, record["command"]), RunFolder(folder.forking)
    store = CheckpointStore(scratch.checkpoints)
    store.clear_partials()
    name = next(iter(store.names()), None)
    newest = store.open(name) if name else None
    if base := parent.get("base"):
        frozen, record["base"] = run.checkpoints.frozen, base
        frozen.base = base
        frozen.check_base(source.path, newest.own_tensors("model") if newest else ())
    log_bytes = TrainState().resume(newest).history.log_bytes if newest else 0
    taken = sum(at < log_bytes and event["event"] in STEPS for at, event in located_events(scratch.log))
    steps, lengths = steps_after(folder.forking / files.PARENTS_LOG, taken)
    return _Way(point, name, steps, lengths, parent, record, changes)


def _stretches(way: _Way) -> list[tuple[list[Logged], dict[str, int]]]:
    """The steps with their stages' lengths, divided where the parent was lengthened."""
    stretches: list[tuple[list[Logged], dict[str, int]]] = []
    for lengths, steps in itertools.groupby(way.steps, lambda step: step.lengths):
        earlier = stretches.pop()[0] if stretches and stretches[-1][1].items() <= lengths.items() else []
        stretches.append(([*earlier, *steps], lengths))
    return stretches or [([], way.lengths)]


class _Repeat:
    """Some of the parent's steps, taken again in the scratch run under the parent's settings."""

    def __init__(
        self, run: Run, way: _Way, steps: list[Logged], lengths: Mapping[str, int], is_last: bool
    ) -> None:
        self._call, self._way, self._steps, self._is_last = run.call, way, steps, is_last
        self._first_count, self._strayed, self._anew = run.stop.steps_taken, False, False
        was = way.parent["plan"]["stages"]
        stages = [
            as_in_parent(stage, was[stage.name], lengths[stage.name], self._logged_factor)
            if stage.name in lengths
            else stage
            for stage in run.call.stages
        ]
        call = dataclasses.replace(
            run.call,
            stages=stages,
            folder=RunFolder(run.folder.forking),
            budget=None,
            on_event=self._on_event,
        )
        self._run = Run(call, run.device, run.ranks, run.stop)
        self._run.between_steps = self._between_steps
        self._logged_loss: float | None = None

    @property
    def _count(self) -> int:
        return self._run.stop.steps_taken - self._first_count

    def take_from(self, checkpoint: str | None) -> str:
        """Returns the checkpoint after them."""
        run, self._anew = self._run, checkpoint is None
        run.ranks.on_first(lambda: run.checkpoints.frozen.adopt(self._way.record))
        if checkpoint is not None:
            run.checkpoints.resume(checkpoint)
            run.state.stage.derived = {}  # it describes the tasks' optimisers too
        run.events.stage_name = run.stage.name
        with contextlib.ExitStack() as stack:
            stack.callback(run.checkpoints.join)
            stack.enter_context(run.events.opened(run.folder, track=()))
            if checkpoint is None:
                self._begin()
            try:
                run_stages(run)
            except _Paused:
                assert run.checkpoints.latest is not None
                return run.checkpoints.latest
        raise self._astray("the run ended on the way")

    def _begin(self) -> None:
        run, was = self._run, self._way.parent.get("first_weights")
        initialize(run)
        if was and run.ranks.on_first(lambda: first_weights(run)) != was:
            raise InputError(
                f"{self._parent} has no checkpoint left before that step, so the fork has to repeat it from "
                "the start, and this model has other first weights. Seed torch before you build the model, "
                "as for the parent, and pass the same init. Or fork at a later step."
            )
        run.events.emit("start", **run.layout)
        run.state.history.layout = run.layout

    @property
    def _parent(self) -> str:
        assert self._call.fork is not None
        return self._call.fork.run

    def _logged_factor(self, peak: float) -> float:
        lr = self._steps[self._count].event["lr"] if self._count < len(self._steps) else None
        return factor_giving(lr or 0.0, peak, self._run.state.guard.backoff)

    def _on_event(self, event: Event) -> None:
        if event["event"] in STEPS:
            self._logged_loss = event.get("loss")
        if self._call.on_event is not None:
            self._call.on_event(event)

    def _between_steps(self, stepper: Stepper) -> None:
        run = self._run
        if self._count and not self._strayed:
            self._strayed = run.ranks.on_first(self._differs_by_rounding)
        if self._count == len(self._steps):
            if self._is_last:
                self._leave_parent(stepper)
            run.checkpoints.save(wait=True)
            raise _Paused

    def _differs_by_rounding(self) -> bool:
        """For the step just taken. Raises if it differs from the parent's by more."""
        run, logged = self._run, self._steps[self._count - 1]
        was, now = logged.event["loss"], self._logged_loss
        if was is None or now is None or was == now:
            return False
        same = run.layout.items() <= logged.layout.items() and run.runtime.deterministic
        unproven_start = self._anew and self._count == 1 and "first_weights" not in self._way.parent
        where = f'step {logged.event["step"]:,} of stage "{logged.event["stage"]}"'
        margin = _ROUNDING if same else _ROUNDING_ELSEWHERE if unproven_start else math.inf
        if not math.isclose(was, now, rel_tol=margin, abs_tol=1e-7):
            run.events.flush()
            (run.folder.path / files.POINT).unlink()  # so that the next start copies the parent again
            raise self._astray(f"{where} had a loss of {was:.6g}, and now has {now:.6g}")
        run.events.warn(
            f"From {where} on, the repeated steps round differently here than they did in {self._parent}. "
            "The fork sees the same rows, but not the same bits."
        )
        return True

    def _astray(self, sign: str) -> StokerError:
        return InputError(
            f"The steps of {self._parent} cannot be repeated: {sign}. Use the code, the rows and the first "
            "weights that it had, or fork at a step that has a checkpoint."
        )

    def _leave_parent(self, stepper: Stepper) -> None:
        """From here on, the state is the fork's."""
        run, state, call, way = self._run, self._run.state, self._call, self._way
        if (state.stage_index, state.position.step) != (way.point.stage, way.point.step):
            raise self._astray(f"they led to step {state.earlier_steps + state.position.step:,}")
        was, run.call = run.stage.selection, dataclasses.replace(call, folder=run.folder)
        state.history.lengths = {} if changes_a_length(way.changes) else self._parents_lengths()
        steps = way.point.lengths[run.stage.name] if state.history.lengths else math.inf
        if not (state.history.lengths or (call.budget and call.budget.time)):
            steps = planned_steps(run, stepper)
        if steps < state.position.step:
            raise InputError(
                f'Stage "{run.stage.name}" would have {steps:,} steps, and has taken '
                f"{state.position.step:,} by the step of the fork. Make it longer, or fork earlier."
            )
        state.stage.planned_from, state.stage.derived = "", {}
        if not any(
            own.is_auto for own in (run.stage.optim, *(t.optim for t in stepper.tasks.values())) if own
        ):
            state.stage.lr = None
        if (now := run.stage.selection) != was:
            state.selection.stopped_early, state.selection.evaluations_without_gain = False, 0
            if not (now and was and (now.metric, now.mode) == (was.metric, was.mode)):
                state.selection = Selection(state.selection.metrics)
        run.checkpoints.wait()
        state.forget_all_but(run.ranks.on_first(run.checkpoints.store.names))
        changes = [str(change).strip() for change in way.changes]
        run.events.emit("fork", parent=self._parent, changes=changes, changed_code=True)
        read = [state.stage.entry, state.selection.best.checkpoint if state.selection.best else None]
        state.history.forked_at = [run.checkpoints.reserve_name(), *filter(None, read)]
        if changes and run.in_last_stage and steps == state.position.step:
            run.events.warn(
                "The fork is at its last step, so it trains no further. Fork earlier, or make it longer."
            )

    def _parents_lengths(self) -> dict[str, int]:
        """A time budget would give other lengths each time."""
        lengths, budget = self._way.point.lengths, self._call.budget
        return {
            f"{s.name} {length_digest(s, budget)}": lengths[s.name]
            for s in self._call.stages
            if s.name in lengths
        }
