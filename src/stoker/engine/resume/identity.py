"""What makes a run the same run: recorded when it starts, and compared on every resume."""

import dataclasses
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from stoker.engine.data.fingerprints import fingerprint, warn_if_unrepeatable
from stoker.engine.data.shards.source import INDEX_KEY
from stoker.engine.optim.external import describe_optimizer
from stoker.engine.optim.parameters import only_training
from stoker.engine.settings import Budget, Guard, Optim, Select
from stoker.engine.state import TrainState
from stoker.engine.task import Stage, Task
from stoker.errors import InputError
from stoker.runs.files import digest_of, to_json

Plan = dict[str, Any]
_ABSENT = "(none)"
_MOST_SHOWN = 12
_SPLIT_SETTINGS = ("split", "length", "packed")
_SETTINGS = {"optim": Optim, "select": Select, "guard": Guard}
_PROBED = [(3**power - 1, 1000 if power < 7 else 600_000) for power in range(13)]
MENDED_ADVICE = "If you fixed some rows, or another machine rounds them differently, pass mended_rows=True."


def describe(
    model: nn.Module,
    stages: Sequence[Stage],
    seed: int,
    budget: Budget | None,
    before: Plan,
    workers: int,
) -> Plan:
    """The run's plan. `before` is the recorded one, or empty, and says how its data was sampled."""
    tensors = model.state_dict(keep_vars=True).items()
    plan = {
        "seed": int(seed),
        "budget": {"seconds": budget.seconds, "steps": budget.steps} if budget else {},
        "model": {name: _shape(tensor) for name, tensor in tensors if isinstance(tensor, Tensor)},
        "stages": {
            stage.name: _describe_stage(
                model, stage, number, before.get("stages", {}).get(stage.name, {}), workers
            )
            for number, stage in enumerate(stages)
        },
    }
    stored: Plan = json.loads(to_json(plan))
    return stored


def _shape(tensor: Tensor) -> str:
    frozen = " frozen" if isinstance(tensor, nn.Parameter) and not tensor.requires_grad else ""
    return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}{frozen}"


def describe_data(
    model: nn.Module, stage: Stage, tasks: Mapping[str, Task], before: Plan, workers: int
) -> Plan:
    described: Plan = {}
    for name, task in tasks.items():
        earlier = before.get(name or "task", {})
        own = described[name or "task"] = dict[str, Any](
            weight=task.weight, augmented=task.augment is not None
        )
        own |= {"split": task.split, "length": task.length is not None, "packed": task.packed}
        if task.trains is not None or task.optim is not None:
            trains = stage.trained_names({name: task})
            own |= {"trains": trains, "optim": _describe_optim(model, task.optim or stage.optim, trains)}
        for part, rows in (("rows", task.rows), ("val", task.val)):
            if rows is not None:
                own[part] = fingerprint(rows, earlier.get(part), workers)
        if task.augment is not None and not earlier and own["rows"].get("sampled") != 0:
            warn_if_unrepeatable(task.rows, task.augment, workers)
    stored: Plan = json.loads(to_json(described))
    return stored


def _describe_stage(model: nn.Module, stage: Stage, number: int, before: Plan, workers: int) -> Plan:
    tasks = describe_data(model, stage, stage.known_tasks, before.get("data", {}), workers)
    optim = stage.optim
    if callable(optim.kind) and tasks and all("optim" in task for task in tasks.values()):
        optim = dataclasses.replace(optim, kind=Optim.kind)  # it is never built for the whole stage
    return {
        "number": number + 1,
        "steps": stage.steps,
        "epochs": stage.epochs,
        "share": stage.share,
        "batch_size": stage.batch_size,
        "trains": stage.trained_names({}),
        **({} if stage.order is None else {"order": list(stage.order)}),
        "optim": _describe_optim(model, optim, stage.trained_names({})),
        "select": stage.selection and dataclasses.asdict(stage.selection),
        # Without selection, evaluating never changes the weights.
        "eval_every": stage.selection and stage.eval_every,
        "guard": stage.guard and dataclasses.asdict(stage.guard),
        "data": tasks,
    }


def _describe_optim(model: nn.Module, optim: Optim, trains: list[str] | None) -> Plan:
    """A function is known by what it does, never by its address."""
    described = vars(optim) | {"rates": dict(optim.rates)}
    if callable(optim.kind):
        with only_training(model, trains):
            described["kind"] = describe_optimizer(model, optim.at())
    if callable(optim.schedule):
        described["schedule"] = {f"{i} of {total}": _factor(optim.schedule, i, total) for i, total in _PROBED}
    return described


def _factor(schedule: Callable[[int, int], float], index: int, total: int) -> str | None:
    try:
        return f"{float(schedule(index, total)):.9g}"  # another machine's cosine may round differently
    except Exception:  # it may look the index up in a table of the run's own length
        return None


def _keep_selection_as_begun(plan: Plan, earlier: Plan, state: TrainState) -> None:
    """A stage that has begun keeps its `Select.from_start`, as its first weights are gone."""
    begun = list(earlier["stages"])[: state.stage_index + (state.stage.steps > 0)]
    for was, now in ((earlier["stages"][name], plan["stages"].get(name, {})) for name in begun):
        if was["select"] and now.get("select"):
            now["select"]["from_start"] = was["select"]["from_start"]


def length_digest(stage: Stage, budget: Budget | None) -> str:
    """Changes when the stage's length has to be worked out again."""
    settings = [stage.steps, stage.epochs, budget and budget.seconds, budget and budget.steps]
    return digest_of([setting and float(setting) for setting in settings])


@dataclasses.dataclass(frozen=True)
class Difference:
    key: tuple[str, ...]
    was: Any
    now: Any

    def __str__(self) -> str:
        return f"  {'.'.join(self.key)}: was {_brief(self.was)}, is now {_brief(self.now)}"


def _brief(value: object) -> str:
    text = value if isinstance(value, str) else json.dumps(value)
    return text if len(text) <= 80 else text[:77] + "..."


def differences(was: Any, now: Any, key: tuple[str, ...] = ()) -> Iterator[Difference]:
    if isinstance(was, Mapping) and isinstance(now, Mapping):
        for name in {**was, **now}:
            if name != INDEX_KEY:
                yield from differences(was.get(name, _ABSENT), now.get(name, _ABSENT), (*key, name))
    elif was != now:
        yield Difference(key, was, now)


def plan_differences(was: Plan, now: Plan) -> list[Difference]:
    """`was` may be from a version that knew fewer settings."""
    return [difference for difference in differences(was, now) if not _is_new_setting(difference)]


def data_differences(was: Plan, now: Plan) -> list[Difference]:
    """Between two results of `describe_data`."""
    found = differences(was, now)
    as_in_a_plan = ("stages", "", "data")
    return [own for own in found if not _is_new_setting(dataclasses.replace(own, key=as_in_a_plan + own.key))]


def _is_new_setting(difference: Difference) -> bool:
    """A setting that a stored run lacks had its default. Format 1 did not record how batches are split."""
    if difference.was != _ABSENT:
        return False
    match difference.key:
        case ("stages", _, group, name) | ("stages", _, "data", _, group, name) if group in _SETTINGS:
            defaults = vars(_SETTINGS[group]())
            return bool(difference.now == json.loads(to_json(defaults[name])))
        case (*_, "optim", "kind", "groups", _, _):  # a setting that the optimiser's library has gained
            return True
        case ("stages", _, "data", _, name):
            return name in _SPLIT_SETTINGS
    return False


@dataclasses.dataclass(frozen=True)
class Allowed:
    """The changes that a resume was told to accept."""

    longer: bool
    mended_rows: bool
    changed_code: bool = False

    @property
    def loss_may_change(self) -> bool:
        return self.mended_rows or self.changed_code


def _changes(was: Plan, now: Plan, state: TrainState) -> list[Difference]:
    """Between two run records, without those that no step taken so far depends on."""
    # A recipe's own settings and files say it best, so they come first.
    found = [
        difference
        for part in ("recipe", "config", "data")
        for difference in differences(was[part], now[part], (part,))
    ] or plan_differences(was["plan"], now["plan"])
    unselected = list(was["plan"]["stages"])[state.stage_index + (state.selection.best is not None) :]
    free = {("stages", name, "guard") for name in was["plan"]["stages"]}
    free |= {("stages", name, setting) for name in unselected for setting in ("select", "eval_every")}
    return [difference for difference in found if difference.key[:3] not in free]


def refuse_changes(folder: Path, was: Plan, now: Plan, state: TrainState, allowed: Allowed) -> None:
    """Raise if the two run records differ in more than is `allowed`. This may update `now`."""
    _keep_selection_as_begun(now["plan"], was["plan"], state)
    names, found = list(was["plan"]["stages"]), _changes(was, now, state)
    ahead = names[min(state.stage_index, len(names) - 1) :]
    longer = [difference for difference in found if _lengthens(difference, ahead)]
    mended = [difference for difference in found if difference.key[-1] == "content"]
    accepted = (longer if allowed.longer else []) + (mended if allowed.mended_rows else [])
    if len(accepted) == len(found):
        return
    lines = [f"{folder} holds a run that was started differently:", *map(str, found[:_MOST_SHOWN])]
    if len(found) > _MOST_SHOWN:
        lines.append(f"  and {len(found) - _MOST_SHOWN} more")
    by_command = now["recipe"] is not None
    if len(longer) + len(mended) == len(found):
        if longer:
            lines.append(f"To lengthen it on purpose, pass {'--extend' if by_command else 'extend=True'}.")
        if mended:
            lines.append(MENDED_ADVICE)
    if all(own.key[-1] in ("lr", "schedule", "warmup") for own in found):
        fork = f"stoker fork {folder} --step N --out NEW" if by_command else f'fork=("{folder}", STEP)'
        lines.append(f"To go on from one of its steps with that change, in a new folder: {fork}.")
    init = f"--init {folder}" if by_command else f'init="{folder}"'
    lines.append(f"Undo the change to resume, or start from its weights in a new folder with {init}.")
    raise InputError("\n".join(lines))


def _lengthens(difference: Difference, stages_ahead: list[str]) -> bool:
    match difference.key:
        case ("stages", _):
            return bool(difference.was == _ABSENT)  # a stage put before others changes their numbers
        case ("stages", name, "steps" | "epochs") if name in stages_ahead:
            pass
        case ("budget", _):
            pass
        case _:
            return False
    numeric = all(isinstance(value, int | float) for value in (difference.was, difference.now))
    return numeric and difference.now > difference.was
