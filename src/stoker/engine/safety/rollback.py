"""Returning to a checkpoint from before the trouble, and skipping the batches that led to it."""

from stoker.engine.parts import Anchor, Rollbacks, Trouble
from stoker.engine.run import Run
from stoker.engine.safety.guard import LOWEST_BACKOFF
from stoker.engine.state import KEPT_BY_A_ROLLBACK, TrainState
from stoker.errors import StokerError


def add_anchor(run: Run) -> None:
    """Make the next checkpoint a rollback target. The newest two are kept."""
    rollbacks = run.state.rollbacks
    rollbacks.anchors = [
        *rollbacks.anchors[-1:],
        Anchor(run.state.position.step, run.checkpoints.reserve_name()),
    ]


def is_skipped_after_rollback(state: TrainState, index: int) -> bool:
    return any(start <= index < stop for start, stop in state.rollbacks.passed_over)


def roll_back(run: Run, trouble: Trouble) -> None:
    """Restore an anchor and lower the learning rate, or fail if several rollbacks have not helped."""
    state, rollbacks, step = run.state, run.state.rollbacks, run.state.position.step
    assert run.stage.guard is not None
    where = f'Stage "{run.stage.name}", step {step}: {trouble.reason}'
    strikes, most = rollbacks.strikes, run.stage.guard.rollbacks
    anchors = [a for a in rollbacks.anchors if a.step <= trouble.since] or rollbacks.anchors[:1]
    # If the last rollback did not help, go further back. A run that gives up keeps the newest.
    oldest_first = 0 < strikes < most
    _restore_first_intact(run, anchors if oldest_first else anchors[::-1], where)
    target = state.position.step
    if strikes >= most:
        # Whoever fixes the cause and starts the run again should get the skipped batches back.
        state.rollbacks, state.trouble = Rollbacks(rollbacks.count, rollbacks.anchors), None
        run.checkpoints.save(wait=True)
        raise StokerError(
            f"{where}, after {strikes} rollbacks without progress. The last good weights, of step "
            f"{target}, are kept. Check the rows of the steps that {run.folder.log} names, or start a new "
            "run from these weights at a lower learning rate. If the loss rises on purpose, resume with "
            "Stage(guard=Guard(spike_steps=None))."
        )
    rollbacks.passed_over.append([trouble.since, step])
    rollbacks.trouble_until = max(rollbacks.trouble_until, step)
    rollbacks.count += 1
    rollbacks.strikes += 1
    rollbacks.calm_steps = 0
    state.guard.backoff = max(LOWEST_BACKOFF, state.guard.backoff / 2**rollbacks.strikes)
    state.trouble = None
    message = f"{where}. Rolling back to step {target}, and skipping steps {trouble.since + 1} to {step}."
    run.events.warn(message, "rollback", step=step, to_step=target, passed_over=[trouble.since + 1, step])


def _restore_first_intact(run: Run, anchors: list[Anchor], where: str) -> None:
    state = run.state
    for target in anchors:
        if (checkpoint := run.checkpoints.open(target.checkpoint)) is not None:
            state.restore(checkpoint, only=state.parts.keys() - KEPT_BY_A_ROLLBACK)
            state.rollbacks.anchors = [a for a in state.rollbacks.anchors if a.step <= target.step]
            state.selection.evaluations_without_gain = 0
            return
    raise StokerError(f"{where}, and no whole checkpoint is left to roll back to.")
