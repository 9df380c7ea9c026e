"""Whether the weights that a stage ends on are worth handing on."""

import dataclasses

from stoker.engine.run import Run
from stoker.engine.safety.guard import far_above_first, has_diverged, has_relapsed
from stoker.engine.state import Best, LossTrend, Progress
from stoker.engine.step import Stepper
from stoker.errors import StokerError

_LEAST_ROWS_COMPARED = 8


def judge_ending(run: Run, stepper: Stepper, best: Best | None) -> None:
    """Fail a stage that diverged, unless `best` holds trained weights from before."""
    stage, state = stepper.stage, run.state.stage
    place, trends = f'Stage "{stage.name}"', state.progress.trends
    watched = stage.guard is not None and stage.guard.spike_steps is not None
    paths = {task: _bad_path(run, stepper, trend) for task, trend in trends.items()} if watched else {}
    untrained = best is not None and best.step == 0 and not run.state.finished
    if has_diverged(state.progress) and paths and all(paths.values()):
        path = next(iter(paths.values()))
        if best is None or best.diverged or untrained:
            raise StokerError(
                f"{place} diverged: its loss {path}. Start a new run at a lower learning rate. If the loss "
                "rises on purpose, resume with Stage(guard=Guard(spike_steps=None))."
            )
        run.notify(
            "warning",
            f"{place} diverged: its loss {path}. It ends on its best weights, of step {best.step:,}. A lower "
            "learning rate may give better ones.",
        )
        return
    for task in filter(paths.get, paths):
        run.notify("warning", f'{place}: the loss of task "{task}" {paths[task]}, unlike that of others.')
    if stage.selection is not None and best is None:
        run.notify(
            "warning", f"{place} has no best weights to select. It ends on its last, with their scores."
        )
    elif best is not None and best.step == 0:
        run.notify("warning", f"{place} never beat the weights that it began with, and ends on those.")


def _bad_path(run: Run, stepper: Stepper, trend: LossTrend) -> str | None:
    if has_relapsed(trend):
        return f"fell to {trend.lowest_mean:.3g} and climbed back to {trend.mean:.3g}"
    if not far_above_first(trend, trend.mean):
        return None
    # The first batch may just have been an easy one, so see what the last weights make of it.
    if len(stepper.plan.at(trend.first_step).rows) < _LEAST_ROWS_COMPARED:
        return None
    progress = Progress(trend.first_step, loss_scale=run.state.stage.progress.loss_scale)
    again, _ = stepper.measure(dataclasses.replace(run.state.stage, progress=progress))
    return f"rose from {trend.first:.3g} to {trend.mean:.3g}" if far_above_first(trend, again) else None
