"""Returning to a checkpoint from before the trouble, and passing over the batches that led to it."""

from stoker.engine.parts import Anchor, Rollbacks, Trouble
from stoker.engine.run import Run
from stoker.engine.safety.guard import LOWEST_BACKOFF
from stoker.engine.state import KEPT_BY_A_ROLLBACK, TrainState
from stoker.errors import StokerError


def add_anchor(run: Run) -> None:
    """The next checkpoint becomes one. Two are kept."""
    rollbacks = run.state.rollbacks
    rollbacks.anchors = [*rollbacks.anchors[-1:], Anchor(run.state.position.step, run.checkpoints.next_name)]


def is_passed_over(state: TrainState, index: int) -> bool:
    return any(start <= index < stop for start, stop in state.rollbacks.passed_over)


def roll_back(run: Run, trouble: Trouble) -> None:
    """Or fail, if several in a row have not helped."""
    state, rollbacks, step = run.state, run.state.rollbacks, run.state.position.step
    assert run.stage.guard is not None
    where = f'Stage "{run.stage.name}", step {step}: {trouble.reason}'
    strikes, most = rollbacks.strikes, run.stage.guard.rollbacks
    before = [anchor for anchor in rollbacks.anchors if anchor.step <= trouble.since] or rollbacks.anchors[:1]
    # If the last rollback did not help, go further back. A run that gives up keeps the newest.
    _restore_first_whole(run, before if 0 < strikes < most else before[::-1], where)
    target = state.position.step
    if strikes >= most:
        # Whoever fixes the cause and starts the run again should not lose the batches passed over.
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
    rollbacks.count, rollbacks.strikes, rollbacks.calm_steps = rollbacks.count + 1, strikes + 1, 0
    state.guard.backoff = max(LOWEST_BACKOFF, state.guard.backoff / 2**rollbacks.strikes)
    state.trouble = None
    message = f"{where}. Rolling back to step {target}, and passing over {trouble.since + 1} to {step}."
    run.events.warn(message, "rollback", step=step, to_step=target, passed_over=[trouble.since + 1, step])


def _restore_first_whole(run: Run, anchors: list[Anchor], where: str) -> None:
    state = run.state
    for target in anchors:
        if (checkpoint := run.checkpoints.open(target.checkpoint)) is not None:
            state.restore(checkpoint, only=state.parts.keys() - KEPT_BY_A_ROLLBACK)
            state.rollbacks.anchors = [a for a in state.rollbacks.anchors if a.step <= target.step]
            state.selection.evaluations_without_gain = 0
            return
    raise StokerError(f"{where}, and no whole checkpoint is left to roll back to.")
