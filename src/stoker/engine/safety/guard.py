"""Judging each step: lower the learning rate after a bad one, and call for a rollback if that lasts."""

import dataclasses
import math
from collections.abc import Callable

from torch import Tensor

from stoker.engine.parts import GuardState, LossTrend, Trouble
from stoker.engine.run import Run
from stoker.engine.settings import Guard
from stoker.engine.state import TrainState
from stoker.engine.step import Gradients, Stepper
from stoker.runs.tensors import local

LOWEST_BACKOFF = 1 / 64
_RECOVERY_A_STEP = 2 ** (1 / 10)
_TREND_WARMUP_STEPS = 20
_TREND_DECAY = 0.98
_CALM_STEPS_TO_BE_STABLE = 20
_PARAMETERS_A_STEP = 250_000  # anchors are a step further apart for each, as saving them costs more
_WORK_AN_ANCHOR = 10**9  # parameters times rows: about a second of a CPU, against milliseconds for a save


class StepGuard:
    def __init__(self, run: Run, stepper: Stepper) -> None:
        self._settings, self._state, self._ranks = run.stage.guard, run.state, run.ranks
        if self._settings is not None and stepper.optimizers.take_turns:
            self._settings = dataclasses.replace(self._settings, spike_steps=None)
        self._trained = stepper.optimizers.parameters
        parameters = sum(parameter.numel() for parameter in run.model.parameters())
        self._anchor_every = usual_anchor_every(run.state.stage.steps, parameters, run.stage.batch_size)
        self._infinite_on_purpose = self._count_weights(Tensor.isinf)

    def judge(self, gradients: Gradients | None, index: int) -> Trouble | None:
        """Whether this step calls for a rollback. One that was skipped after a rollback has no gradients."""
        settings, state, trouble = self._settings, self._state, None
        if settings is None:
            return None
        if gradients is not None and gradients.not_finite:
            trouble = _after_bad_step(settings, state, index)
        elif gradients is not None and gradients.usable:
            trouble = _after_update(settings, state, index, gradients.sample.task, gradients.loss)
        # Check the weights after the last step, as no later loss would reveal a NaN.
        if trouble is None and state.done:
            broken = self._count_weights(lambda weights: ~weights.isfinite()) > self._infinite_on_purpose
            if self._ranks.max([broken])[0]:
                return Trouble("the weights are not finite", max(0, index - state.guard.bad_steps))
        return trouble

    def anchor_due(self) -> bool:
        return self._settings is not None and anchor_due(self._settings, self._state, self._anchor_every)

    def _count_weights(self, test: Callable[[Tensor], Tensor]) -> int:
        return sum(int(test(local(parameter.detach())).sum()) for parameter in self._trained)


def usual_anchor_every(steps: int, parameters: int, batch_size: int) -> int:
    if_tiny = min(steps // 5, _WORK_AN_ANCHOR // (parameters * batch_size))
    return min(1000, max(20, steps // 20, parameters // _PARAMETERS_A_STEP, if_tiny))


def anchor_due(settings: Guard, state: TrainState, usual: int) -> bool:
    """Anchors go by steps alone, so a rollback's target does not depend on timed saves or on kills."""
    anchors, guard = state.rollbacks.anchors, state.guard
    if state.done:
        return False
    if not anchors:
        return True
    if state.position.step < anchors[-1].step + (settings.anchor_every or usual):
        return False
    return guard.bad_steps == 0 and not any(trend.high_steps for trend in guard.trends.values())


def _after_bad_step(settings: Guard, state: TrainState, index: int) -> Trouble | None:
    guard = state.guard
    state.stage.skipped += 1
    if guard.bad_steps == 0:
        guard.bad_since = index
    guard.bad_steps += 1
    # Only steps in a row compound, or a bad row in every tenth batch would lower the learning rate for good.
    guard.backoff = max(LOWEST_BACKOFF, min(guard.backoff, 0.5**guard.bad_steps))
    if guard.bad_steps < settings.bad_steps:
        return None
    # If the loss climbed before it overflowed, the trouble began there.
    onset = min([guard.bad_since, *(trend.high_since for trend in guard.trends.values() if trend.high_steps)])
    return Trouble(f"{guard.bad_steps} steps in a row were not finite", max(0, onset - 1))


def _after_update(settings: Guard, state: TrainState, index: int, task: str, loss: float) -> Trouble | None:
    guard, rollbacks = state.guard, state.rollbacks
    guard.bad_steps = 0
    if task not in guard.trends:
        guard.trends[task] = LossTrend()
    trend = guard.trends[task]
    if settings.spike_steps is not None and _is_spike(trend, loss):
        if trend.high_steps == 0:
            trend.high_since = index
        trend.high_steps += 1
        if trend.high_steps < settings.spike_steps:
            return None
        reason = f"the loss stayed far above its usual {trend.mean:.3g} for {trend.high_steps} steps"
        return Trouble(reason, max(0, trend.high_since - 1))
    trend.high_steps = 0
    if trend.count == 0:
        trend.first, trend.first_step = loss, index
    _update_trend(trend, loss)
    if index >= rollbacks.trouble_until:
        guard.backoff = min(1.0, guard.backoff * _RECOVERY_A_STEP)
        rollbacks.calm_steps += 1
        if rollbacks.calm_steps >= _CALM_STEPS_TO_BE_STABLE:
            rollbacks.strikes = 0
    return None


def _is_spike(trend: LossTrend, loss: float) -> bool:
    """Above the mean by four standard deviations, half the mean, and a quarter of the loss's fall so far."""
    if trend.count < _TREND_WARMUP_STEPS:
        return False
    margin = max(4 * math.sqrt(trend.variance), abs(trend.mean) / 2, (trend.first_mean - trend.mean) / 4)
    return loss > trend.mean + margin


def _update_trend(trend: LossTrend, loss: float) -> None:
    trend.count += 1
    fraction = max(1 / trend.count, 1 - _TREND_DECAY)
    distance = loss - trend.mean
    trend.mean += fraction * distance
    trend.variance = (1 - fraction) * (trend.variance + fraction * distance**2)
    if trend.count <= _TREND_WARMUP_STEPS:
        trend.first_mean = trend.lowest_mean = trend.mean
    trend.lowest_mean = min(trend.lowest_mean, trend.mean)


def has_relapsed(trend: LossTrend) -> bool:
    """Whether the loss fell, and then climbed most of the way back too slowly to be a spike."""
    gain = trend.first_mean - trend.lowest_mean
    real = gain > max(math.sqrt(trend.variance), abs(trend.first_mean) / 10)
    return real and trend.mean > trend.first_mean - gain / 4


def far_above_first(trend: LossTrend, loss: float) -> bool:
    """Over three times the first loss, and at least 1 above it, as a loss near 0 easily triples."""
    if trend.first is None or trend.count < _TREND_WARMUP_STEPS:
        return False
    return loss > trend.first + max(2 * abs(trend.first), 1)


def has_diverged(guard: GuardState) -> bool:
    """Whether every task's loss has relapsed, or blew up before there was a usual loss to compare with."""
    trends = guard.trends.values()
    return bool(trends) and all(has_relapsed(t) or far_above_first(t, t.mean) for t in trends)
