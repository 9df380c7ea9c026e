"""What to train: a loss over rows, and the stages of a run."""

import functools
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal, Protocol

from torch import Tensor
from torch.utils.data import ConcatDataset, Subset

from stoker.engine.data.shards.source import Shards
from stoker.engine.settings import Guard, Optim, Select, require_count, require_within
from stoker.errors import InputError


class Rows(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


@dataclass(frozen=True)
class Mean:
    """A mean that is not yet divided, so that parts of a batch add up exactly."""

    total: Tensor | float
    """The sum over the rows, tokens or whatever is averaged."""
    weight: Tensor | float
    """How many those were, or the sum of their weights."""
    is_pooled: bool = field(default=False, compare=False, repr=False, kw_only=True)
    """It came from `+`, which `stoker check` points out."""

    def __add__(self, other: "Mean") -> "Mean":
        """The mean of both parts together, which is not the sum of their means."""
        return Mean(self.total + other.total, self.weight + other.weight, is_pooled=True)

    @property
    def value(self) -> float:
        """The mean; 0 where there was nothing to average."""
        total, weight = as_float(self.total), as_float(self.weight)
        return total / weight if weight else 0.0


def as_float(number: Tensor | float) -> float:
    return float(number.item() if isinstance(number, Tensor) else number)


def require_mean(result: object) -> Mean:
    if not isinstance(result, Mean):
        raise InputError(
            f"The loss returned a {type(result).__name__}. Return Mean(total, weight): the loss summed over "
            'the batch (reduction="sum"), and the number of rows or tokens in that sum.'
        )
    for part in (result.total, result.weight):
        if isinstance(part, Tensor) and part.numel() != 1:
            raise InputError(f"A Mean holds two single numbers, not shape {list(part.shape)}. Sum it first.")
    return result


@dataclass(frozen=True)
class Step:
    """What a loss with a third parameter named `step` gets."""

    index: int
    """From 0, within the stage. In validation, that of the next step or of the last."""
    total: int
    """The stage's length."""
    terms: dict[str, Mean] = field(default_factory=dict)

    def log(self, name: str, term: Mean) -> None:
        """Report a term of the loss. It is merged over micro-batches and ranks as the loss is."""
        if name == "loss" or not isinstance(name, str) or not isinstance(term, Mean):
            raise InputError('step.log takes a name other than "loss", and a Mean(total, weight).')
        parts = (n.detach() if isinstance(n, Tensor) else n for n in (require_mean(term).total, term.weight))
        self.terms[name] = self.terms.get(name, Mean(0.0, 0.0)) + Mean(*parts)


def _names(trains: str | Sequence[str] | None) -> list[str] | None:
    return None if trains is None else [trains] if isinstance(trains, str) else list(trains)


def _require_rows(name: str, rows: object) -> None:
    # By name, as torch and Hugging Face each have such a class.
    if any(kind.__name__ in ("IterableDataset", "DataPipeline") for kind in type(rows).__mro__):
        raise InputError(
            f"A task's {name} cannot be an IterableDataset, as a resume could not find its place in one. "
            'Pass the files that it reads, as stoker.Shards("data/*.parquet"): Parquet, JSON Lines, text or '
            "tar, here or in a bucket. Its map steps go into collate or augment."
        )
    if not (hasattr(rows, "__len__") and hasattr(rows, "__getitem__")):
        raise InputError(
            f"A task's {name} need __len__ and __getitem__, and a {type(rows).__name__} lacks one. "
            "Pass the dataset itself, not a loader or an iterator."
        )
    if not isinstance(rows, Shards) and _holds_shards(rows):
        raise InputError(
            f"A {type(rows).__name__} of Shards would fetch a whole block for each row. Choose files "
            "instead, as in Shards(files[:-1]) and val=Shards(files[-1:])."
        )


def _holds_shards(rows: object) -> bool:
    if isinstance(rows, ConcatDataset):
        return any(map(_holds_shards, rows.datasets))
    return _holds_shards(rows.dataset) if isinstance(rows, Subset) else isinstance(rows, Shards)


def _is_empty(rows: Rows) -> bool:
    """Shards are not counted yet, as a resume has their index."""
    return not isinstance(rows, Shards) and len(rows) == 0


@dataclass(frozen=True)
class Task:
    """Rows, and the loss to minimise on them."""

    rows: Rows
    """Anything with `__len__` and `__getitem__`, or `Shards`."""
    loss: Callable[[Any, Any], Mean] | Callable[[Any, Any, Step], Mean]
    """`loss(model, batch)`, or `loss(model, batch, step)` to get a `Step`."""
    val: Rows | None = None
    """Held-out rows. Every evaluation reads all of them."""
    _: KW_ONLY
    collate: Callable[[list[Any]], Any] | None = None
    """From a list of rows to a batch. By default torch's `default_collate`."""
    length: Callable[[Any], int] | None = None
    """A row's length in tokens. With it, rows of like length share a micro-batch."""
    packed: bool = False
    """True if `collate` puts rows end to end, so that a micro-batch's size is the sum of their lengths."""
    augment: Callable[[Any], Any] | None = None
    """From a training row to a changed copy. It may draw from the global generators."""
    score: Callable[[Any, Any], Mapping[str, Mean | Tensor]] | None = None
    """`score(model, batch)`: validation metrics as `Mean`s, and tensors for `summarize`."""
    summarize: Callable[[dict[str, Tensor]], Mapping[str, float]] | None = None
    """Metrics that need the whole set, from the tensors of `score` joined along their first axis."""
    weight: float | None = None
    """How often a mixture samples this task. If no task has a weight, it goes by their sizes."""
    split: bool | Literal["ranks"] | None = None
    """Whether a batch may be cut. False if the loss couples rows, as a contrastive one does; "ranks" cuts it
    only among ranks. By default it may be, unless BatchNorm trains."""
    place: Callable[[int], str] | None = None
    """From a training row's index to where it came from, such as "a.csv, line 7", for a replay."""
    trains: str | Sequence[str] | None = None
    """What this task's steps train, in place of the stage's `trains`. It then has an optimiser of its own."""
    optim: Optim | None = None
    """For an optimiser of its own, in place of the stage's."""

    def __post_init__(self) -> None:
        for name, rows in (("rows", self.rows), ("val", self.val)):
            if rows is not None or name == "rows":
                _require_rows(name, rows)
        if _is_empty(self.rows):
            raise InputError("The task has no training rows, so its stage would take no step.")
        if self.val is not None and _is_empty(self.val):
            raise InputError("The task's validation set is empty. Give it rows, or leave val out.")
        if self.weight is not None and not 0 < self.weight < math.inf:
            raise InputError(f"A task's weight must be above 0, not {self.weight}.")
        if self.split not in (None, True, False, "ranks"):
            raise InputError(f'A task\'s split is True, False or "ranks", not {self.split!r}.')

    @property
    def splits_into_micro_batches(self) -> bool:
        return self.split in (None, True)

    @functools.cached_property
    def takes_step(self) -> bool:
        try:
            parameters = [*inspect.signature(getattr(self.loss, "forward", self.loss)).parameters.values()]
        except (TypeError, ValueError):  # it is written in C
            return False
        return any(own.name == "step" and own.default is own.empty for own in parameters[2:3])

    def loss_at(self, step: Step, model: Any, batch: Any) -> Mean:
        loss: Callable[..., Mean] = self.loss
        return require_mean(loss(model, batch, step=step) if self.takes_step else loss(model, batch))


Tasks = Task | Mapping[str, Task]


def shards_of(tasks: Mapping[str, Task]) -> list[Shards]:
    return [rows for task in tasks.values() for rows in (task.rows, task.val) if isinstance(rows, Shards)]


@dataclass(frozen=True)
class Stage:
    """A stretch of training with its own data, optimiser and schedule."""

    name: str
    task: Tasks | Callable[[Any], Tasks]
    """A task, a mixture of named tasks, or a function from the model so far to either."""
    steps: int | None = None
    """The stage's length. Under a budget, the most that it may take."""
    batch_size: int = 32
    """Rows a step, over all ranks and micro-batches."""
    optim: Optim = field(default_factory=Optim)
    _: KW_ONLY
    epochs: float | None = None
    """The length in passes over the rows, in place of `steps`."""
    trains: str | Sequence[str] | None = None
    """The sub-modules or parameters that train. The rest is frozen and in eval mode."""
    select: Select | str | None = None
    """The metric whose best weights end the stage. Without it, the last weights do."""
    eval_every: int | None = None
    """Steps between evaluations. By default an epoch, but at least 5 and at most 100 times a stage."""
    guard: Guard | None = field(default_factory=Guard)
    """None applies every update, finite or not."""
    share: float = 1.0
    """The stage's part of a budget, against the shares of the stages after it."""
    order: Sequence[str] | None = None
    """The names of a mixture's tasks, which then take one step each in this order, over and over."""
    watch: Callable[[Any, Step], Mapping[str, str | Tensor]] | None = None
    """`watch(model, step)` gives texts and images at each evaluation, for the report and the trackers."""

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name:
            raise InputError('A stage starts with its name, as in Stage("main", task, steps=1000).')
        if self.steps is not None and self.epochs is not None:
            raise InputError(f'Stage "{self.name}" has both steps and epochs. Give one of them.')
        for name, length in (("steps", self.steps), ("epochs", self.epochs), ("share", self.share)):
            if length is not None and length <= 0:
                raise InputError(f'Stage "{self.name}" would take no step: {name} is {length}.')
        require_within("epochs", self.epochs or 0, 0)
        for name in ("steps", "batch_size", "eval_every"):
            require_count(name, getattr(self, name))
        if not callable(self.task):
            self.named(self.task)

    @property
    def selection(self) -> Select | None:
        return Select(self.select) if isinstance(self.select, str) else self.select

    @property
    def known_tasks(self) -> dict[str, Task]:
        """By name. Empty if they are derived from the model, and so not known before the stage begins."""
        return {} if callable(self.task) else self.named(self.task)

    def trained_names(self, tasks: Mapping[str, Task]) -> list[str] | None:
        """What any of these tasks trains. None is the whole model."""
        chosen = [_names(self.trains if task.trains is None else task.trains) for task in tasks.values()]
        chosen = chosen or [_names(self.trains)]
        return None if None in chosen else [name for names in chosen for name in names or ()]

    def named(self, tasks: object) -> dict[str, Task]:
        """The stage's tasks by name, checked. A lone task has the empty name."""
        named = {"": tasks} if isinstance(tasks, Task) else tasks
        if not (isinstance(named, Mapping) and named and all(isinstance(t, Task) for t in named.values())):
            raise InputError(f'Stage "{self.name}" needs a Task or a mapping from names to Tasks.')
        if self.selection is not None and all(task.val is None for task in named.values()):
            raise InputError(f'Stage "{self.name}" selects weights but has no validation rows. Pass val=.')
        if self.order is not None and (isinstance(self.order, str) or {*self.order} != {*map(str, named)}):
            raise InputError(f'Stage "{self.name}": order has to list all of {[*named]}, and nothing else.')
        if self.order is not None and any(task.weight for task in named.values()):
            raise InputError(f'Stage "{self.name}" has an order, so its tasks can have no weight.')
        return {str(name): named[name] for name in sorted(named, key=str)}
