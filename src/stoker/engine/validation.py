"""Keeping track of a stage's best weights, and of how long it has gone without a gain."""

import math
from collections.abc import Mapping

from stoker.engine.safety.guard import has_diverged
from stoker.engine.settings import Select
from stoker.engine.state import Best, StageState
from stoker.errors import InputError, suggest


def record_scores(select: Select | None, state: StageState, metrics: Mapping[str, float], name: str) -> bool:
    """Note an evaluation. If it is the best so far, the caller has to save the checkpoint `name`."""
    state.metrics = {key: value if math.isfinite(value) else None for key, value in metrics.items()}
    state.progress.evaluated_at = state.progress.step
    if select is None:
        return False
    if select.metric not in metrics:
        raise InputError(
            f'There is no metric "{select.metric}" to select by. {suggest(select.metric, metrics)}'
        )
    score = metrics[select.metric] * (1 if select.mode == "min" else -1)
    finite = math.isfinite(score)
    # Gains count from the last score that renewed the patience, so that small ones add up.
    if state.progress.step == 0:
        pass  # a warm-up may make things worse for a while
    elif finite and (state.score_to_beat is None or score < state.score_to_beat - select.min_gain):
        state.score_to_beat, state.evaluations_without_gain = score, 0
    else:
        state.evaluations_without_gain += 1
    if select.patience is not None and state.evaluations_without_gain >= select.patience and not state.done:
        state.stopped_early = True
    if finite and (state.best is None or score < state.best.score):
        state.best = Best(state.progress.step, score, state.metrics, name, has_diverged(state.progress))
        return True
    return False
