"""Judging each step: back off after a bad one, and call for a rollback when the trouble lasts."""

import math
from dataclasses import dataclass

from stoker.engine.settings import Guard
from stoker.engine.state import Anchor, LossTrend, Progress, Recovery, StageState

_LOWEST_BACKOFF = 1 / 64
_RECOVERY_A_STEP = 2 ** (1 / 10)
_TREND_WARMUP_STEPS = 20
_TREND_DECAY = 0.98
_CALM_STEPS_OF_PROGRESS = 20
_PARAMETERS_A_STEP = 250_000  # between anchors, as a larger model costs more to save


@dataclass(frozen=True)
class Trouble:
    reason: str
    since: int
    """The index of the first step under suspicion: the one before the symptom, whose update caused it."""


def after_bad_step(guard: Guard, state: StageState, index: int) -> Trouble | None:
    progress = state.progress
    if progress.bad_steps == 0:
        progress.bad_since = index
    progress.bad_steps += 1
    # Only steps in a row compound, or a bad row in every tenth batch would hold the rate down for good.
    progress.backoff = max(_LOWEST_BACKOFF, min(progress.backoff, 0.5**progress.bad_steps))
    if progress.bad_steps < guard.bad_steps:
        return None
    # A loss that climbed before it overflowed dates the trouble.
    onset = min([progress.bad_since, *(t.high_since for t in progress.trends.values() if t.high_steps)])
    return Trouble(f"{progress.bad_steps} steps in a row were not finite", max(0, onset - 1))


def after_update(guard: Guard, state: StageState, index: int, task: str, loss: float) -> Trouble | None:
    progress, recovery = state.progress, state.recovery
    progress.bad_steps = 0
    trend = progress.trends.get(task) or progress.trends.setdefault(task, LossTrend())
    if guard.spike_steps is not None and _is_high(trend, loss):
        if trend.high_steps == 0:
            trend.high_since = index
        trend.high_steps += 1
        if trend.high_steps < guard.spike_steps:
            return None
        reason = f"the loss stayed far above its usual {trend.mean:.3g} for {trend.high_steps} steps"
        return Trouble(reason, max(0, trend.high_since - 1))
    trend.high_steps = 0
    if trend.count == 0:
        trend.first, trend.first_step = loss, index
    _follow(trend, loss)
    if index >= recovery.trouble_until:
        progress.backoff = min(1.0, progress.backoff * _RECOVERY_A_STEP)
        recovery.calm_steps += 1
        if recovery.calm_steps >= _CALM_STEPS_OF_PROGRESS:
            recovery.strikes = 0
    return None


def _is_high(trend: LossTrend, loss: float) -> bool:
    """Far outside the noise, large for a loss of this size, and a real part of all that was gained."""
    if trend.count < _TREND_WARMUP_STEPS:
        return False
    margin = max(4 * math.sqrt(trend.variance), abs(trend.mean) / 2, (trend.first_mean - trend.mean) / 4)
    return loss > trend.mean + margin


def _follow(trend: LossTrend, loss: float) -> None:
    trend.count += 1
    share = max(1 / trend.count, 1 - _TREND_DECAY)
    distance = loss - trend.mean
    trend.mean += share * distance
    trend.variance = (1 - share) * (trend.variance + share * distance**2)
    if trend.count <= _TREND_WARMUP_STEPS:
        trend.first_mean = trend.lowest_mean = trend.mean
    trend.lowest_mean = min(trend.lowest_mean, trend.mean)


def has_relapsed(trend: LossTrend) -> bool:
    """Whether the loss fell, and then climbed most of the way back too slowly to be a spike."""
    gain = trend.first_mean - trend.lowest_mean
    real = gain > max(math.sqrt(trend.variance), abs(trend.first_mean) / 10)
    return real and trend.mean > trend.first_mean - gain / 4


def far_above_first(trend: LossTrend, loss: float) -> bool:
    """Three times the first loss, and 1 more, as a loss near 0 varies by more than that."""
    known = trend.first is not None and trend.count >= _TREND_WARMUP_STEPS
    return known and loss > (first := trend.first or 0) + max(2 * abs(first), 1)


def has_diverged(progress: Progress) -> bool:
    """Whether every task's loss has relapsed, or blew up before there was a usual loss to compare with."""
    trends = progress.trends.values()
    return bool(trends) and all(has_relapsed(t) or far_above_first(t, t.mean) for t in trends)


def is_calm(progress: Progress) -> bool:
    return progress.bad_steps == 0 and not any(trend.high_steps for trend in progress.trends.values())


def anchor_due(guard: Guard | None, state: StageState, parameters: int) -> bool:
    """Anchors go by steps alone, so a rollback's target does not depend on timed saves or on kills."""
    step, anchors = state.progress.step, state.recovery.anchors
    if guard is None or state.done:
        return False
    every = guard.anchor_every or min(1000, max(20, state.steps // 20, parameters // _PARAMETERS_A_STEP))
    return not anchors or (step >= anchors[-1].step + every and is_calm(state.progress))


def rollback_targets(guard: Guard, recovery: Recovery, trouble: Trouble) -> list[Anchor]:
    """The anchors to try, best first.

    If the last rollback did not help, go further back. A run that gives up keeps the newest.
    """
    before = [anchor for anchor in recovery.anchors if anchor.step <= trouble.since] or recovery.anchors[:1]
    return before if 0 < recovery.strikes < guard.rollbacks else before[::-1]


def is_passed_over(recovery: Recovery, index: int) -> bool:
    return any(start <= index < stop for start, stop in recovery.passed_over)


def record_rollback(state: StageState, trouble: Trouble, target: Anchor, restored: Progress) -> None:
    recovery = state.recovery
    recovery.passed_over.append([trouble.since, state.progress.step])
    recovery.trouble_until = max(recovery.trouble_until, state.progress.step)
    recovery.strikes += 1
    recovery.calm_steps = 0
    restored.backoff = max(_LOWEST_BACKOFF, restored.backoff / 2**recovery.strikes)
    state.rollbacks += 1
    return_to(state, target, restored)


def return_to(state: StageState, target: Anchor, restored: Progress) -> None:
    state.progress = restored
    state.recovery.anchors = [anchor for anchor in state.recovery.anchors if anchor.step <= target.step]
    state.evaluations_without_gain = 0
