"""`Optim(lr="auto")`: short trials from the stage's first weights choose its learning rate.

A trial is the stage in miniature: the same first batches under a warm-up and a decay of its own. Its score is
the training loss of its last quarter, which costs nothing, and is of rows that the weights have not yet seen.
"""

import dataclasses
import math
import statistics
from collections.abc import Mapping

from stoker.engine.optim.schedules import lr_factor
from stoker.engine.parts import LrTrial
from stoker.engine.run import Run
from stoker.engine.settings import Optim
from stoker.engine.step import Stepper
from stoker.errors import InputError, StokerError, Stopped

COST = 0.2
"""Of the trials together, as a fraction of the stage."""
_TRIALS, _MOST_TRIALS = 6, 12
_FEWEST_STEPS, _MOST_STEPS = 4, 2000
_DECADE = 2  # trials stand on a grid of half decades, by their number on it
_HORIZON_EXPONENT = 0.32  # Bjorck et al. 2024, "Scaling optimal LR across token horizons"


def is_due(run: Run, stepper: Stepper) -> bool:
    return run.state.stage.lr is None and bool(_searching(stepper))


def _searching(stepper: Stepper) -> list[Optim]:
    return [own for task in stepper.tasks.values() if (own := task.optim or stepper.stage.optim).is_auto]


def choose_lr(run: Run, stepper: Stepper) -> None:
    """Each trial is saved once it is done, so a resume repeats none."""
    stage, optim = run.state.stage, _searching(stepper)[0]
    if stepper.optimizers.take_turns:
        raise InputError(
            f'Stage "{run.stage.name}": lr="auto" goes by the loss, which says little when tasks train '
            "different parts against each other. Give each task a learning rate."
        )
    steps = min(max(int(stage.steps * COST / _TRIALS), _FEWEST_STEPS), _MOST_STEPS)
    steps = stage.lr_trials[0].steps if stage.lr_trials else steps
    middle = round(_DECADE * math.log10(optim.usual_lr))
    while (number := next_trial(losses := _by_number(stage.lr_trials), middle)) is not None:
        trial = _try(run, stepper, _lr_at(number), steps)
        stage.lr_trials.append(trial)
        run.events.emit("lr_trial", **vars(trial))
        run.checkpoints.save()
    if not math.isfinite(min(losses.values())):
        raise StokerError(
            f'Stage "{run.stage.name}": the loss was not finite at any learning rate down to '
            f"{_lr_at(min(losses)):.0e}. `stoker check` on the script names the rows."
        )
    # The best peak falls in a stage that outlasts its trials by more than usual, or that stays high longer.
    horizon = max(1.0, stage.steps * COST / _TRIALS / _MOST_STEPS)
    factor = horizon**-_HORIZON_EXPONENT / _height(optim, stage.steps)
    stage.lr = float(f"{factor * _lr_at(lowest_point(losses)):.2g}")
    stepper.build_optimizers()
    run.events.emit("lr", lr=stage.lr)
    run.checkpoints.reserve_name()


def _lr_at(number: float) -> float:
    return float(f"{10 ** (number / _DECADE):.3g}")


def _by_number(trials: list[LrTrial]) -> dict[int, float]:
    return {round(_DECADE * math.log10(t.lr)): math.inf if t.loss is None else t.loss for t in trials}


def next_trial(losses: Mapping[int, float], middle: int) -> int | None:
    """Go by decades until the best has a worse one on each side, then try half a decade to each side."""
    first = [number for number in (middle, middle - _DECADE, middle + _DECADE) if number not in losses]
    if first:
        return first[0]
    best = _best(losses)
    if best in (min(losses), max(losses)):
        further = best + _DECADE * (1 if best == max(losses) else -1)
        return further if len(losses) < _MOST_TRIALS else None
    closer = [number for number in (best - 1, best + 1) if number not in losses]
    return closer[0] if closer and len(losses) < _TRIALS else None


def _best(losses: Mapping[int, float]) -> int:
    return min(sorted(losses), key=losses.__getitem__)


def lowest_point(losses: Mapping[int, float]) -> float:
    """Of the parabola through the best trial and its neighbours."""
    best = _best(losses)
    below = max((number for number in losses if number < best), default=None)
    above = min((number for number in losses if number > best), default=None)
    if below is None or above is None or not math.isfinite(losses[below] + losses[above]):
        return best
    falling, rising = ((losses[number] - losses[best]) / (number - best) for number in (below, above))
    vertex = (below + best) / 2 - falling * (above - below) / 2 / (rising - falling)
    return min(max(vertex, best - 0.5), best + 0.5)  # past a cliff, the loss is no parabola


def _height(optim: Optim, steps: int) -> float:
    """Of the stage's schedule against a trial's, whose peak is 1 and whose mean is a half."""
    factors = [lr_factor(optim, index * steps // 200, steps) for index in range(200)]
    return max(*factors, 2 * statistics.fmean(factors)) or 1.0


def _try(run: Run, stepper: Stepper, lr: float, steps: int) -> LrTrial:
    state, losses = run.state, list[float]()
    with state.trial():
        state.stage.steps = steps
        stepper.build_optimizers(
            lambda optim: dataclasses.replace(optim.at(lr), schedule="linear", warmup=0.25, floor=0.0)
        )
        for index in range(steps):
            if code := int(run.ranks.max([run.stop.signal_code()])[0]):
                raise Stopped(code)
            try:
                gradients = stepper.compute(index)
            except ValueError:  # as from torch.distributions, once the weights have blown up
                if index == 0 or run.ranks.count > 1:
                    raise
                losses.clear()
                break
            stepper.update(gradients)
            state.position.step += 1
            if index >= steps - max(1, steps // 4) and gradients.usable and math.isfinite(gradients.loss):
                losses.append(gradients.loss)
    return LrTrial(lr, steps, statistics.fmean(losses) if losses else None)
