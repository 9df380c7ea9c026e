"""The training loop."""

import contextlib
import functools
import time

from stoker.engine.hardware.devices import Device
from stoker.engine.run import Run
from stoker.engine.safety import rollback
from stoker.engine.safety.guard import StepGuard
from stoker.engine.step import Gradients, Stepper
from stoker.engine.validation import Validation
from stoker.errors import Stopped, listing, one_line

_MAX_SKIP_WARNINGS = 3
_MEMORY_SECONDS = 0.1


def train(run: Run, stepper: Stepper) -> None:
    """Take the stage's remaining steps. A resumed run enters the same way, and repeats nothing."""
    state, checkpoints = run.state, run.checkpoints
    validation, guard = Validation(run, stepper), StepGuard(run, stepper)
    with checkpoints.saving_on_error():
        while True:
            interrupted = validation.due() and not validation.evaluate()  # by a signal; a resume repeats it
            if not interrupted and guard.anchor_due():
                rollback.add_anchor(run)
            finished = state.done and run.in_last_stage and not interrupted
            due, exit_code = run.ranks.max([checkpoints.due(), 0 if finished else run.stop.exit_code()])
            if exit_code:
                run.events.emit("stop", exit_code=int(exit_code))
            if due or finished or exit_code:
                # Wait at step 0, so that a run with any step in its log has a checkpoint on disk.
                checkpoints.save(wait=bool(exit_code) or state.position.step == 0)
            if exit_code:
                raise Stopped(int(exit_code))
            if run.between_steps is not None:
                run.between_steps(stepper)
            if state.done:
                return
            _take_step(run, stepper, guard)
            if state.trouble is not None:
                rollback.roll_back(run, state.trouble)


def _take_step(run: Run, stepper: Stepper, guard: StepGuard) -> None:
    state, index = run.state, run.state.position.step
    started = time.perf_counter()
    try:
        skipped = rollback.is_skipped_after_rollback(state, index)
        gradients = None if skipped else stepper.compute(index)
        with state.updating():
            lr = 0.0 if gradients is None else stepper.update(gradients)
            state.position.step += 1
            state.trouble = guard.judge(gradients, index)
    except Exception as error:
        run.checkpoints.save_after_error()
        with contextlib.suppress(Exception):  # after the checkpoint, so that a resume cuts it from the log
            run.events.emit("error", step=index + 1, reason=one_line(error))
        raise
    run.stop.steps_taken += 1
    _log_step(run, gradients, lr, time.perf_counter() - started)


def _log_step(run: Run, gradients: Gradients | None, lr: float, seconds: float) -> None:
    if gradients is None:
        run.events.emit("skip", reason="passed over after a rollback")
        return
    state, rows = run.state, gradients.sample.rows
    task = {"task": gradients.sample.task} if gradients.sample.task else {}
    if gradients.not_finite:
        reason = f"{gradients.not_finite} is not finite"
        if state.stage.skipped > _MAX_SKIP_WARNINGS:
            run.events.emit("skip", **task, reason=reason, rows=rows.tolist())
            return
        where = f'step {state.position.step} of stage "{run.stage.name}"'
        message = f"Skipped {where}: a {reason} on rows {listing(rows, 8)}."
        run.events.warn(message, "skip", **task, reason=reason, rows=rows.tolist())
        return
    run.events.emit(
        "train",
        **task,
        epoch=gradients.sample.epoch,
        loss=gradients.loss,
        lr=lr,
        grad_norm=gradients.norm,
        **({"terms": gradients.terms} if gradients.terms else {}),
        rows_per_second=round(len(rows) / seconds, 2),
        tokens_per_second=round(gradients.tokens / seconds, 1) if gradients.tokens else None,
        data_wait=round(gradients.data_wait_seconds / seconds, 3),
        peak_memory_bytes=_peak_memory_bytes(run.device, time.monotonic() // _MEMORY_SECONDS),
        **({"loss_scale": state.loss_scale.scale} if run.device.precision == "fp16" else {}),
    )


@functools.lru_cache(maxsize=1)
def _peak_memory_bytes(device: Device, period: float) -> int | None:
    """Asked once a period, as asking costs as much as a small layer."""
    return device.peak_memory_bytes()
