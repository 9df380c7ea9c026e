"""The training loop."""

import contextlib
import math
import time
from collections.abc import Callable
from typing import NoReturn

from torch import Tensor

from stoker.decoding import decode
from stoker.engine.evaluation import evaluate
from stoker.engine.optim.budget import eval_every
from stoker.engine.run import Run
from stoker.engine.safety import guard
from stoker.engine.safety.guard import Trouble
from stoker.engine.state import Anchor, Progress, Recovery, RunState
from stoker.engine.step import Outcome, Stepper
from stoker.engine.validation import record_scores
from stoker.errors import StokerError, Stopped, listing, one_line
from stoker.runs.tensors import local

_SKIPS_WARNED_OF = 3


class Loop:
    def __init__(self, run: Run, stepper: Stepper, last_stage: bool) -> None:
        self._run, self._stepper, self._last_stage = run, stepper, last_stage
        self._stage, self._state = stepper.stage, run.state.stage
        self._validates = any(task.val is not None for task in stepper.tasks.values())
        self._eval_every = eval_every(self._stage, self._state.steps, stepper.plan.steps_an_epoch)
        self._parameters = sum(parameter.numel() for parameter in run.model.parameters())
        self._infinite_on_purpose = self._count(Tensor.isinf)
        self._unsaved = self._in_step = False
        self.last_checkpoint: str | None = None

    def train(self) -> None:
        try:
            self._between_steps()
            self._run.saver.wait()  # so that a run with any step in its log has a checkpoint
            while not self._state.done:
                if (trouble := self._advance()) is not None:
                    self._roll_back(trouble)
                self._between_steps()
        except Exception as error:
            self._save_what_is_sound()
            if self._in_step:  # after the checkpoint, so that a resume cuts it from the log
                with contextlib.suppress(Exception):
                    self._run.emit("error", step=self._state.progress.step + 1, reason=one_line(error))
            raise

    def _between_steps(self) -> None:
        """Evaluate, save and stop, as is due. A resumed run comes here again, and repeats nothing."""
        run, state = self._run, self._state
        needed = self._evaluation_due() and self._evaluate()
        if not self._evaluation_due() and guard.anchor_due(self._stage.guard, state, self._parameters):
            anchor = Anchor(state.progress.step, run.saver.next_name(run.state))
            state.recovery.anchors, needed = [*state.recovery.anchors[-1:], anchor], True
        due_here = self._unsaved and run.saver.due(state.progress.step)
        due, exit_code = run.ranks.max([due_here, run.stop.exit_code()])
        if exit_code and (self._evaluation_due() or not (state.done and self._last_stage)):
            self._stop(int(exit_code))
        first = state.progress.step == 0 and self.last_checkpoint is None
        if first and not (self._last_stage or run.allowed.other_numbers):
            own = f"-stage{len(run.state.finished) + 1}-"
            others = (name for name in run.state.first_checkpoints if own not in name)
            run.state.first_checkpoints = [*others, run.saver.next_name(run.state)]
        if needed or due or first or (state.done and self._last_stage):
            self._save()

    def _advance(self) -> Trouble | None:
        """Take one step, log it, and judge it."""
        state, index = self._state, self._state.progress.step
        if self._run.before_step is not None:
            self._run.before_step(self._stepper)
        started, waited = time.perf_counter(), self._stepper.batches.waited_seconds
        limit, self._in_step = state.micro_batch, True
        outcome = None if guard.is_passed_over(state.recovery, index) else self._stepper.step(state)
        self._in_step = False
        state.progress.step += 1
        self._run.stop.steps_taken += 1
        self._unsaved = True
        trouble = None if outcome is None else self._judge(outcome, index)
        self._stepper.unsound = trouble is not None  # no checkpoint may fall between it and the rollback
        if outcome is None:
            self._run.emit("skip", reason="passed over after a rollback")
        else:
            self._log(outcome, time.perf_counter() - started, self._stepper.batches.waited_seconds - waited)
        if trouble is None and state.done:
            trouble = self._check_last_weights(index)
        if trouble is None and state.micro_batch != limit:
            self._save()
        return trouble

    def _judge(self, outcome: Outcome, index: int) -> Trouble | None:
        settings = self._stage.guard
        if settings is None or outcome.verdict == "weightless":
            return None
        if outcome.verdict == "updated":
            return guard.after_update(settings, self._state, index, outcome.draw.task, outcome.loss)
        self._state.skipped += 1
        return guard.after_bad_step(settings, self._state, index)

    def _check_last_weights(self, index: int) -> Trouble | None:
        """No later step will show what the last update did."""
        if self._stage.guard is None:
            return None
        finite = self._count(lambda weights: ~weights.isfinite()) <= self._infinite_on_purpose
        if not self._run.ranks.max([not finite])[0]:
            return None
        self._stepper.unsound = True
        return Trouble("the weights are not finite", max(0, index - self._state.progress.bad_steps))

    def _count(self, test: Callable[[Tensor], Tensor]) -> int:
        return sum(int(test(local(p.detach())).sum()) for p in self._stepper.optimizer.parameters)

    def _log(self, outcome: Outcome, seconds: float, waited_seconds: float) -> None:
        run, draw = self._run, outcome.draw
        task = {"task": draw.task} if draw.task else {}
        if outcome.verdict not in ("updated", "weightless"):
            facts = {**task, "reason": f"{outcome.verdict} is not finite", "rows": draw.rows.tolist()}
            if self._state.skipped > _SKIPS_WARNED_OF:
                run.emit("skip", **facts)
                return
            place = f'step {self._state.progress.step} of stage "{self._stage.name}"'
            message = f"Skipped {place}: a {facts['reason']} on rows {listing(draw.rows, 8)}."
            run.notify("skip", message, **facts)
            return
        run.emit(
            "train",
            **task,
            epoch=draw.epoch,
            loss=outcome.loss,
            lr=outcome.lr,
            grad_norm=outcome.grad_norm,
            rows_per_second=round(len(draw.rows) / seconds, 2),
            tokens_per_second=round(outcome.tokens / seconds, 1) if outcome.tokens else None,
            data_wait=round(waited_seconds / seconds, 3),
            peak_memory_bytes=run.device.peak_memory_bytes(),
            **({"loss_scale": self._state.progress.loss_scale} if run.device.precision == "fp16" else {}),
        )

    def _evaluation_due(self) -> bool:
        step, select = self._state.progress.step, self._stage.selection
        if not self._validates or self._state.progress.evaluated_at == step:
            return False
        if step == 0:
            return select is not None and select.from_start
        return step % self._eval_every == 0 or step == self._state.steps

    def _evaluate(self) -> bool:
        """Whether these are the best weights so far. A signal leaves the evaluation for the resume."""
        run, state = self._run, self._state
        limits = self._stepper.limits(state)
        metrics = evaluate(self._stepper, limits, lambda: any(run.ranks.max([run.stop.signal_code()])))
        if metrics is None:
            return False
        self._stepper.unsound = True  # until the best weights' checkpoint is under way
        best = record_scores(self._stage.selection, state, metrics, run.saver.next_name(run.state))
        self._stepper.unsound = best
        run.emit("eval", metrics=metrics, best=best)
        if not math.isfinite(metrics["loss"]):
            run.notify("warning", f"The validation loss at step {state.progress.step} is not finite.")
        return best

    def _roll_back(self, trouble: Trouble) -> None:
        run, state, settings = self._run, self._state, self._stage.guard
        assert settings is not None
        step = state.progress.step
        place = f'Stage "{self._stage.name}", step {step}: {trouble.reason}'
        target, restored = self._load_anchor(guard.rollback_targets(settings, state.recovery, trouble), place)
        if state.recovery.strikes >= settings.rollbacks:
            self._give_up(place, target, restored)
        guard.record_rollback(state, trouble, target, restored)
        message = (
            f"{place}. Rolling back to step {target.step}, and passing over {trouble.since + 1} to {step}."
        )
        run.notify("rollback", message, step=step, to_step=target.step, passed_over=[trouble.since + 1, step])
        self._save()

    def _load_anchor(self, targets: list[Anchor], place: str) -> tuple[Anchor, Progress]:
        for anchor in targets:
            if (checkpoint := self._run.checkpoint(anchor.checkpoint)) is not None:
                self._stepper.replica.load(checkpoint.tensors("model"))
                self._stepper.optimizer.load(checkpoint.tensors("optimizer"))
                state = decode(RunState, checkpoint.manifest["state"], anchor.checkpoint)
                return anchor, state.stage.progress
        raise StokerError(f"{place}, and no whole checkpoint is left to roll back to.")

    def _give_up(self, place: str, target: Anchor, restored: Progress) -> NoReturn:
        state, strikes = self._state, self._state.recovery.strikes
        guard.return_to(state, target, restored)
        # Whoever mends the cause and starts the run again should not lose the batches passed over.
        state.recovery = Recovery(state.recovery.anchors)
        self._save()
        self._run.saver.wait()
        raise StokerError(
            f"{place}, after {strikes} rollbacks without progress. The last good weights, of step "
            f"{target.step}, are kept. Check the rows of the steps that {self._run.folder.log} names, or "
            "start a new run from these weights at a lower rate. If the loss rises on purpose, resume with "
            "Stage(guard=Guard(spike_steps=None))."
        )

    def _stop(self, exit_code: int) -> NoReturn:
        self._run.emit("stop", exit_code=exit_code)
        self._save()
        self._run.saver.wait()
        raise Stopped(exit_code)

    def _save(self) -> None:
        stepper = self._stepper
        parts = {"model": stepper.replica.model.state_dict(keep_vars=True)}
        if self._state.progress.updates:
            parts["optimizer"] = stepper.optimizer.state()
        self.last_checkpoint = self._run.saver.next_name(self._run.state)
        self._unsaved = False
        self._run.save(parts, stepper.replica.sharded)
        stepper.unsound = False

    def _save_what_is_sound(self) -> None:
        """After a fault, keep the steps taken. Not with several ranks, as the others may be gone."""
        if self._unsaved and not self._stepper.unsound and self._run.ranks.count == 1:
            with contextlib.suppress(StokerError):
                self._save()
                self._run.saver.wait()
