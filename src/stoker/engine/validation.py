"""When a stage evaluates, which weights are its best, and when it stops early."""

import math
from collections.abc import Mapping

from stoker.engine.evaluation import evaluate
from stoker.engine.parts import Best
from stoker.engine.run import Run
from stoker.engine.safety.guard import has_diverged
from stoker.engine.settings import Select
from stoker.engine.step import Stepper
from stoker.engine.task import Stage
from stoker.engine.watching import take_samples
from stoker.errors import InputError, suggest


def eval_every(stage: Stage, steps: int, steps_an_epoch: int) -> int:
    return stage.eval_every or max(math.ceil(steps / 100), min(steps_an_epoch, math.ceil(steps / 5)))


class Validation:
    def __init__(self, run: Run, stepper: Stepper) -> None:
        self._run, self._stepper, self._select = run, stepper, run.stage.selection
        self._has_rows = any(task.val is not None for task in stepper.tasks.values())
        self._every = eval_every(run.stage, run.state.stage.steps, stepper.sampler.steps_an_epoch)

    def due(self) -> bool:
        state = self._run.state
        step = state.position.step
        if not (self._has_rows or self._run.stage.watch) or state.position.evaluated_at == step:
            return False
        if step == 0:
            return self._select is not None and self._select.from_start
        return step % self._every == 0 or step == state.stage.steps

    def evaluate(self) -> bool:
        """Evaluate, and record the metrics. False if a signal interrupted it, so that it stays due."""
        run, state = self._run, self._run.state
        metrics = evaluate(self._stepper, self._signalled) if self._has_rows else {}
        if metrics is None:
            return False
        samples = take_samples(self._stepper) if run.stage.watch else None
        with state.updating():
            state.selection.metrics = {k: v if math.isfinite(v) else None for k, v in metrics.items()}
            state.position.evaluated_at = state.position.step
            best = self._select is not None and self._compare(self._select, metrics)
        if metrics:
            run.events.emit("eval", metrics=metrics, best=best)
        if samples is not None:
            run.events.emit("watch", **samples)
        if not math.isfinite(metrics.get("loss", 0)):
            run.events.warn(f"The validation loss at step {state.position.step} is not finite.")
        return True

    def _signalled(self) -> bool:
        return any(self._run.ranks.max([self._run.stop.signal_code()]))

    def _compare(self, select: Select, metrics: Mapping[str, float]) -> bool:
        """Whether these are the best weights so far. If so, the next checkpoint is noted as holding them."""
        if select.metric not in metrics:
            raise InputError(
                f'There is no metric "{select.metric}" to select by. {suggest(select.metric, metrics)}'
            )
        state = self._run.state
        step, seen = state.position.step, state.selection
        score = metrics[select.metric] * (1 if select.mode == "min" else -1)
        finite = math.isfinite(score)
        # Gains count from the last score that renewed the patience, so that small ones add up.
        if step == 0:
            pass  # a warm-up may make things worse for a while
        elif finite and (seen.score_to_beat is None or score < seen.score_to_beat - select.min_gain):
            seen.score_to_beat, seen.evaluations_without_gain = score, 0
        else:
            seen.evaluations_without_gain += 1
        out_of_patience = select.patience is not None and seen.evaluations_without_gain >= select.patience
        if out_of_patience and not state.done:
            seen.stopped_early = True
        if not finite or (seen.best is not None and score >= seen.best.score):
            return False
        name, earlier = self._run.checkpoints.reserve_name(), seen.best.checkpoint if seen.best else None
        seen.best = Best(step, score, seen.metrics, name, has_diverged(state.guard), earlier)
        return True
