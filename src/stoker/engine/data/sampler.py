"""Which rows a step sees: a pure function of (seed, stage, step), found in constant time."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from stoker.engine.data.permutation import SORTED_SHUFFLE_ROWS, Indices, permute
from stoker.engine.data.seeds import derive
from stoker.engine.data.shards.order import Lanes
from stoker.engine.data.shards.source import Shards
from stoker.engine.task import Rows, Task

_ROWS_A_BLOCK = 1 << 14
_LONGEST_PERIOD = 100_000


@dataclass(frozen=True)
class Sample:
    """The rows of one step, all from one task."""

    task: str
    rows: Indices
    epoch: int
    batch: int
    """Its number in the epoch."""


class StepSampler:
    def __init__(
        self,
        tasks: Mapping[str, Task],
        batch_size: int,
        seed: int,
        coupled: bool = False,
        order: Sequence[str] | None = None,
    ) -> None:
        """If rows are `coupled` or a task refuses splitting, one row left over joins the last batch."""
        self._names = list(tasks)
        self._shuffles = [
            _order_of(
                task.rows, batch_size, derive(seed, name), coupled or not task.splits_into_micro_batches
            )
            for name, task in tasks.items()
        ]
        self.lanes = {n: own for n, own in zip(tasks, self._shuffles, strict=True) if isinstance(own, Lanes)}
        """The order of each task that reads shards."""
        self.scored_by_rank = {name for name, task in tasks.items() if task.split == "ranks"}
        """The tasks whose loss couples the rows of one rank."""
        sizes = [shuffle.steps_an_epoch for shuffle in self._shuffles]
        self.steps_an_epoch = sum(sizes)
        weights = [task.weight for task in tasks.values()]
        self._turns = _turns([weight or 1.0 for weight in weights]) if any(weights) else _lowest_terms(sizes)
        self._turns = [order.count(name) for name in tasks] if order else self._turns
        self.fractions = {
            name: turns / sum(self._turns) for name, turns in zip(tasks, self._turns, strict=True)
        }
        # One period holds each task's exact number of turns, spread as evenly as they go.
        owner = np.repeat(np.arange(len(tasks)), self._turns)
        turn = np.concatenate([np.arange(turns) for turns in self._turns])
        spread = np.argsort((turn + 0.5) / np.repeat(self._turns, self._turns), kind="stable")
        self._owner, self._turn = owner[spread].tolist(), turn[spread].tolist()
        if order:
            self._owner = [self._names.index(name) for name in order]
            self._turn = [order[:position].count(name) for position, name in enumerate(order)]

    def first_steps(self) -> list[int]:
        """The index of each task's first step."""
        return sorted(self._owner.index(task) for task in range(len(self._names)))

    def at(self, step: int) -> Sample:
        """The sample of the step with this index, counted from 0."""
        period, position = divmod(step, len(self._owner))
        task = self._owner[position]
        shuffle = self._shuffles[task]
        epoch, batch = divmod(period * self._turns[task] + self._turn[position], shuffle.steps_an_epoch)
        return Sample(self._names[task], shuffle.batch(epoch, batch), epoch, batch)


def _order_of(rows: Rows, batch_size: int, seed: int, coupled: bool) -> "Lanes | _Shuffle":
    if isinstance(rows, Shards):
        windows_a_round = rows.round_mb and rows.round_mb / rows.window_mb
        return Lanes(rows.index, rows.lanes, batch_size, seed, coupled, windows_a_round)
    return _Shuffle(len(rows), batch_size, seed, coupled)


def _turns(weights: list[float]) -> list[int]:
    """Whole numbers in the ratio of `weights`: exact for plain ratios, else within 1 in 100,000."""
    ratios = [Fraction(weight / min(weights)).limit_denominator(1000) for weight in weights]
    common = math.lcm(*(ratio.denominator for ratio in ratios))
    if sum(ratios) * common <= _LONGEST_PERIOD:
        return _lowest_terms([int(ratio * common) for ratio in ratios])
    return [max(1, round(_LONGEST_PERIOD * weight / sum(weights))) for weight in weights]


def _lowest_terms(counts: list[int]) -> list[int]:
    return [count // math.gcd(*counts) for count in counts]


class _Shuffle:
    """One task's rows in a fresh order each epoch, worked out a block of batches at a time."""

    def __init__(self, rows: int, batch_size: int, seed: int, coupled: bool) -> None:
        self._rows, self._batch_size, self._seed = rows, batch_size, seed
        self._folds = coupled and rows > batch_size and rows % batch_size == 1
        self.steps_an_epoch = -(-rows // batch_size) - self._folds
        whole = rows <= SORTED_SHUFFLE_ROWS
        self._batches_a_block = self.steps_an_epoch if whole else max(1, _ROWS_A_BLOCK // batch_size)
        self._held: tuple[int, int] | None = None
        self._block: Indices = np.empty(0, np.int64)

    def batch(self, epoch: int, batch: int) -> Indices:
        if self._folds and batch == self.steps_an_epoch - 1:
            return permute(
                np.arange(batch * self._batch_size, self._rows), self._rows, derive(self._seed, epoch)
            )
        block, within = divmod(batch, self._batches_a_block)
        if self._held != (epoch, block):
            size = self._batches_a_block * self._batch_size
            positions = np.arange(block * size, min((block + 1) * size, self._rows))
            self._block = permute(positions, self._rows, derive(self._seed, epoch))
            self._held = epoch, block
        return self._block[within * self._batch_size : (within + 1) * self._batch_size]
