"""What a fork may change, and the parent's settings for the steps that are repeated."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from stoker.engine.resume.identity import MENDED_ADVICE, Difference, Plan, differences, plan_differences
from stoker.engine.settings import Guard, Optim, Select
from stoker.engine.task import Stage, Task
from stoker.errors import InputError

_LENGTH = ("steps", "epochs", "share")
_OF_THE_SCHEDULE = ("lr", "rates", "schedule", "warmup", "floor", "decay", "period", "period_growth")
_OF_ANY_OPTIMIZER = (*_OF_THE_SCHEDULE, "clip", "zclip")
_OF_OUR_OPTIMIZERS = ("weight_decay", "betas", "eps", "momentum")
_MOST_SHOWN = 12

LoggedFactor = Callable[[float], float]
"""From a peak learning rate to the factor that gives the parent's learning rate for the step under way."""


def fork_changes(parent: str, was: Plan, now: Plan, stage: int, mended_rows: bool) -> list[Difference]:
    """Between two run records, for a fork within the stage of that index. Raises if it cannot have them."""
    begun = list(was["plan"]["stages"])[: stage + 1]
    found = [own for part in ("recipe", "data") for own in differences(was[part], now[part], (part,))]
    found = found or plan_differences(was["plan"], now["plan"])
    refused = [own for own in found if not _is_allowed(own, was["plan"], begun)]
    mended = [own for own in refused if own.key[-1] == "content"]
    if len(refused) == len(mended) * mended_rows:
        return found
    lines = [f"A fork cannot differ from {parent} in this:", *map(str, refused[:_MOST_SHOWN])]
    lines += [MENDED_ADVICE] * (len(mended) == len(refused))
    init = f"--init {parent}" if now["recipe"] else f'init="{parent}"'
    lines.append(
        "It keeps the model, the kind of optimiser and the place in the data, under another learning rate, "
        f"schedule or length. To keep only the weights, start a new run with {init}."
    )
    raise InputError("\n".join(lines))


def _is_allowed(difference: Difference, plan: Plan, begun: list[str]) -> bool:
    match difference.key:
        case ("budget", *_):
            return True
        case ("stages", name, *_) if name not in begun:
            return True
        case ("stages", _, setting, *_) if setting in (*_LENGTH, "eval_every", "select", "guard"):
            return True
        case ("stages", name, "optim", *key):
            return _suits_optimizer(plan["stages"][name]["optim"], key, difference)
        case ("stages", name, "data", task, "optim", *key) if key:
            return _suits_optimizer(plan["stages"][name]["data"][task]["optim"], key, difference)
    return False


def _suits_optimizer(was: Plan, key: Sequence[str], difference: Difference) -> bool:
    if difference.now == "auto":  # its trials begin from the stage's first weights
        return False
    if isinstance(was["kind"], str):
        return key[0] in (*_OF_ANY_OPTIMIZER, *_OF_OUR_OPTIMIZERS)
    # Any other optimiser takes its groups, and all their settings but the learning rate, from its state.
    if key[0] == "rates" or (key[0] == "kind" and key[-1] == "lr"):
        return all(isinstance(value, int | float) for value in (difference.was, difference.now))
    return key[0] in _OF_ANY_OPTIMIZER


def changes_a_length(changes: Sequence[Difference]) -> bool:
    keys = [own.key for own in changes]
    return any(k[0] == "budget" or (k[0] == "stages" and (len(k) == 2 or k[2] in _LENGTH)) for k in keys)


def as_in_parent(stage: Stage, was: Plan, steps: int, logged: LoggedFactor) -> Stage:
    """The fork's stage with the settings that the parent's plan has for it."""

    def own(name: str, task: Task) -> Task:
        optim = was["data"][name or "task"].get("optim")
        return dataclasses.replace(task, optim=optim and _optim(optim, task.optim or stage.optim, logged))

    tasks = {name: own(name, task) for name, task in stage.known_tasks.items()}
    return dataclasses.replace(
        stage,
        task=tasks or stage.task,
        steps=steps,
        epochs=None,
        optim=_optim(was["optim"], stage.optim, logged),
        select=was["select"] and Select(**was["select"]),
        eval_every=was["eval_every"] if was["select"] else stage.eval_every,
        guard=was["guard"] and Guard(**was["guard"]),
    )


def _optim(was: Mapping[str, Any], now: Optim, logged: LoggedFactor) -> Optim:
    """A plan only describes a function. The optimiser's is the fork's; a schedule's values are in the log."""
    values = {**was, "betas": tuple(was["betas"])}
    if isinstance(was["kind"], dict):
        values["kind"] = now.kind
    if isinstance(was["schedule"], dict):
        values["schedule"] = now.schedule if was["lr"] == "auto" else lambda *_: logged(was["lr"])
    return Optim(**values)


def factor_giving(lr: float, peak: float, backoff: float) -> float:
    """The schedule's value from which a step computes just that learning rate. Dividing may miss by a bit."""
    near = lr / peak / backoff if peak else 0.0
    around = (near, math.nextafter(near, 0), math.nextafter(near, math.inf))
    return next((factor for factor in around if peak * (factor * backoff) == lr), near)
