"""Whether the weights that a stage ends on have diverged."""

from stoker.engine.parts import Best, LossTrend
from stoker.engine.run import Run
from stoker.engine.safety.guard import far_above_first, has_diverged, has_relapsed
from stoker.engine.step import Stepper
from stoker.errors import StokerError

_LEAST_ROWS_COMPARED = 8


def check_divergence(run: Run, stepper: Stepper, best: Best | None) -> None:
    """Fail a stage that diverged, unless `best` holds trained weights from before."""
    stage, state = run.stage, run.state
    where, trends = f'Stage "{stage.name}"', state.guard.trends
    watched = stage.guard is not None and stage.guard.spike_steps is not None
    watched = watched and not stepper.optimizers.take_turns
    changes = (
        {task: _describe_divergence(stepper, trend) for task, trend in trends.items()} if watched else {}
    )
    untrained = best is not None and best.step == 0 and not state.stage_index
    if has_diverged(state.guard) and changes and all(changes.values()):
        change = next(iter(changes.values()))
        if best is None or best.diverged or untrained:
            raise StokerError(
                f"{where} diverged: its loss {change}. Start a new run at a lower learning rate. If the "
                "loss rises on purpose, resume with Stage(guard=Guard(spike_steps=None))."
            )
        run.events.warn(
            f"{where} diverged: its loss {change}. It ends on its best weights, of step {best.step:,}. "
            "A lower learning rate may give better ones.",
        )
        return
    for task in filter(changes.get, changes):
        run.events.warn(f'{where}: the loss of task "{task}" {changes[task]}, unlike that of others.')
    if stage.selection is not None and best is None:
        run.events.warn(f"{where} has no best weights to select. It ends on its last, with their scores.")
    elif best is not None and best.step == 0:
        run.events.warn(f"{where} never beat the weights that it began with, and ends on those.")


def _describe_divergence(stepper: Stepper, trend: LossTrend) -> str | None:
    if has_relapsed(trend):
        return f"fell to {trend.lowest_mean:.3g} and climbed back to {trend.mean:.3g}"
    if not far_above_first(trend, trend.mean):
        return None
    # The first batch may just have been an easy one, so see what the last weights make of it.
    if len(stepper.sampler.at(trend.first_step).rows) < _LEAST_ROWS_COMPARED:
        return None
    again, _ = stepper.measure(trend.first_step)
    return f"rose from {trend.first:.3g} to {trend.mean:.3g}" if far_above_first(trend, again) else None
