"""From a step's row numbers to this rank's collated micro-batches."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset, TensorDataset, default_collate

from stoker.engine.data.hugging_face import rows_at_once
from stoker.engine.data.micro_batches import (
    Limits,
    split_by_length,
    split_coupled,
    split_evenly,
    split_packed,
)
from stoker.engine.data.permutation import Indices, permute
from stoker.engine.data.sampler import Sample, StepSampler
from stoker.engine.data.seeds import derive, seed_all
from stoker.engine.data.shards import order
from stoker.engine.data.shards.source import Shards
from stoker.engine.data.workers import NO_ROW, RowMarker, Workers
from stoker.engine.task import Rows, Task, shards_of
from stoker.errors import StokerError, listing

# Validation rows are sorted by length this many batches at a time.
_VAL_BATCHES_A_CHUNK = 8
# Small batches are taken several in a row, which is quicker than one after each step has emptied the caches.
_BATCHES_A_BURST, _MOST_BYTES_A_BURST = 32, 1 << 20


@dataclass(frozen=True)
class MicroBatch:
    batch: Any
    members: list[int]
    """The positions of its rows in the rank's batch."""
    seed: int
    """For the forward pass."""

    @property
    def rows(self) -> int:
        return len(self.members)


@dataclass(frozen=True)
class RankBatch:
    """One rank's part of a step or of a chunk of validation rows."""

    micro_batches: list[MicroBatch]
    tokens: int
    is_filler: bool
    """The rank has no rows here. It runs another's, uncounted, as every rank has to take part."""


@dataclass(frozen=True)
class TrainJob:
    step: int
    limits: Limits

    def __str__(self) -> str:
        return f"step {self.step + 1}"


@dataclass(frozen=True)
class ValJob:
    task: str
    start: int
    stop: int
    limits: Limits

    def __str__(self) -> str:
        return f"validation rows {self.start} to {self.stop - 1}"


@dataclass(frozen=True)
class Assembler:
    """Fetches, augments, sorts, cuts and collates. It holds no state, so any process can do any job."""

    tasks: Mapping[str, Task]
    sampler: StepSampler
    seed: int
    rank: int
    ranks: int
    coupled: bool = False
    """BatchNorm trains, so a batch is cut no finer than the limits ask, and never down to one row."""

    def __getstate__(self) -> dict[str, Any]:
        """For a worker that is not forked. It needs no loss, which may be a lambda or hold a teacher."""
        unused: dict[str, Any] = dict.fromkeys(("loss", "score", "summarize", "place"))
        tasks = {name: dataclasses.replace(task, **unused) for name, task in self.tasks.items()}
        return vars(self) | {"tasks": tasks}

    def __call__(self, job: TrainJob | ValJob, marker: RowMarker) -> RankBatch:
        if isinstance(job, TrainJob):
            sample = self.sampler.at(job.step)
            name, indices, seed = sample.task, sample.rows, derive(self.seed, job.step)
            # Every rank takes all of a batch that may not be split. Total and weight grow alike, and cancel.
            whole = self.tasks[name].split is False or (self.coupled and len(indices) < 2 * self.ranks)
            positions, lanes = self._share(sample, seed, *((0, 1) if whole else (self.rank, self.ranks)))
        else:
            name, seed, whole = job.task, derive(self.seed, "val", job.task, job.start), False
            indices = np.arange(job.start, job.stop) if job.start < job.stop else np.arange(1)
            positions = np.arange(job.stop - job.start)
        is_filler = len(positions) == 0
        if is_filler:
            positions = np.arange(min(2, len(indices)))
        task = self.tasks[name]
        source = task.rows if isinstance(job, TrainJob) else task.val
        assert source is not None
        part = _JobRows(name, task, source, indices[positions], positions.tolist(), seed, job, self.coupled)
        if not isinstance(source, Shards):
            read = rows_at_once(source, part.indices.tolist())
        elif isinstance(job, TrainJob):
            read = source.reader.training_rows(
                self.sampler.lanes[name], sample.epoch, sample.batch, part.indices, lanes
            )
        else:
            read = source.reader.neighbouring_rows(part.indices)
        tensors = _plain_tensors(source, part.indices) if part.untouched else None
        micro_batches, tokens = part.gather(*tensors) if tensors else part.fetch(marker, read)
        return RankBatch(micro_batches, 0 if is_filler or (whole and self.rank) else tokens, is_filler)

    def _share(self, sample: Sample, seed: int, rank: int, ranks: int) -> tuple[Indices, range]:
        """A rank's positions in the batch and, of shards, the lanes that they draw on."""
        rows = len(sample.rows)
        if (lanes := self.sampler.lanes.get(sample.task)) is None:
            return np.arange(rank, rows, ranks), range(0)
        # Neighbours in the batch come from one part of the data. Rows that affect each other's loss in a
        # micro-batch or on a rank have to be a fair sample, though each rank then fetches from all lanes.
        if sample.task in self.sampler.scored_by_rank or (
            self.coupled and self.tasks[sample.task].splits_into_micro_batches
        ):
            positions = np.arange(rank, rows, ranks)
            return permute(positions, rows, seed) if self.coupled else positions, lanes.of_rank(0, 1)
        own = order.part(rows, rank, ranks)
        return np.arange(own.start, own.stop), lanes.of_rank(rank, ranks)


@dataclass(frozen=True)
class _JobRows:
    """The rows that one job reads."""

    name: str
    task: Task
    source: Rows
    indices: Indices
    positions: list[int]
    """Each row's position in the whole batch, which seeds it whatever the ranks and micro-batches."""
    seed: int
    job: TrainJob | ValJob
    coupled: bool

    @property
    def augments(self) -> bool:
        return self.task.augment is not None and isinstance(self.job, TrainJob)

    @property
    def untouched(self) -> bool:
        return self.task.collate is None and self.task.length is None and not self.augments

    def gather(self, tensors: tuple[torch.Tensor, ...], indices: Indices) -> tuple[list[MicroBatch], int]:
        """No code of the user's sees these rows, so take them a micro-batch at a time."""
        micro_batches = []
        for group in self._groups(None):
            index = torch.from_numpy(indices[group[0] : group[-1] + 1])
            batch = [tensor.index_select(0, index.to(tensor.device)) for tensor in tensors]
            micro_batches.append(self._micro_batch(batch, group))
        return micro_batches, 0

    def fetch(self, marker: RowMarker, read: list[Any] | None) -> tuple[list[MicroBatch], int]:
        """`read` has the rows, if they came all at once and without any code of the user's."""
        is_ready = not self.augments and self.task.length is None
        rows, lengths = (read, []) if read is not None and is_ready else self._one_by_one(marker, read)
        groups = self._groups(lengths or None)
        return [self._micro_batch(self._collate(rows, group), group) for group in groups], sum(lengths)

    def _one_by_one(self, marker: RowMarker, read: list[Any] | None) -> tuple[list[Any], list[int]]:
        """The rows and their lengths, each under its own seed."""
        rows, lengths = [], []
        for member, (index, position) in enumerate(zip(self.indices.tolist(), self.positions, strict=True)):
            marker[0] = index
            seed_all(row_seed(self.seed, position))
            try:
                row = self.source[index] if read is None else read[member]
                if self.task.augment is not None and self.augments:
                    row = self.task.augment(row)
                if self.task.length is not None:
                    lengths.append(int(self.task.length(row)))
            except Exception as error:
                raise self._fault(f"Reading row {index}", error) from error
            rows.append(row)
        marker[0] = NO_ROW
        return rows, lengths

    def _groups(self, lengths: list[int] | None) -> list[list[int]]:
        if not self.task.splits_into_micro_batches:
            return [list(range(len(self.indices)))]
        if self.coupled and isinstance(self.job, TrainJob):
            return split_coupled(len(self.indices), lengths, self.job.limits)
        if lengths is None:
            return split_evenly(len(self.indices), self.job.limits.rows)
        return (split_packed if self.task.packed else split_by_length)(lengths, self.job.limits)

    def _collate(self, rows: list[Any], group: list[int]) -> Any:
        if self.task.collate is not None:
            seed_all(derive(self.seed, "collate", self.positions[group[0]]))
        try:
            return (self.task.collate or default_collate)([rows[member] for member in group])
        except Exception as error:
            raise self._fault(f"Collating rows {listing(self.indices[group], 10)}", error) from error

    def _micro_batch(self, batch: Any, group: list[int]) -> MicroBatch:
        return MicroBatch(batch, group, derive(self.seed, "forward", self.positions[group[0]]))

    def _fault(self, doing: str, error: Exception) -> StokerError:
        task = f' of task "{self.name}"' if self.name else ""
        return StokerError(
            f"{doing}{task} for {self.job} raised {type(error).__name__}: {error}. "
            "Fix the cause, and start the run again."
        )


def row_seed(seed_of_step: int, position: int) -> int:
    return derive(seed_of_step, "row", position)


def _plain_tensors(rows: Rows, indices: Indices) -> tuple[tuple[torch.Tensor, ...], Indices] | None:
    if type(rows) is Subset and type(rows.dataset) is TensorDataset:
        within = np.array([int(rows.indices[index]) for index in indices]) % len(rows.dataset)
        return rows.dataset.tensors, within
    return (rows.tensors, indices) if type(rows) is TensorDataset else None


def _is_small_and_plain(task: Task, batch_size: int) -> bool:
    """Whether batches are small, and no code of the user's runs to make them."""
    if task.collate or task.length or task.augment or not (found := _plain_tensors(task.rows, np.arange(1))):
        return False
    row_bytes = sum(t[0].numel() * t.element_size() if t.is_cpu else _MOST_BYTES_A_BURST for t in found[0])
    return row_bytes * batch_size * _BATCHES_A_BURST < _MOST_BYTES_A_BURST


def _in_bursts(batches: Iterator[RankBatch]) -> Iterator[RankBatch]:
    while True:
        yield from list(itertools.islice(batches, _BATCHES_A_BURST))


class Batches:
    """Hands out this rank's batches by step, with the following steps under way in the workers."""

    def __init__(self, assembler: Assembler, batch_size: int, workers: int) -> None:
        self.assembler, self._batch_size = assembler, batch_size
        self._workers: Workers[TrainJob | ValJob, RankBatch] = Workers(assembler, workers)
        self._ahead: Iterator[RankBatch] = iter(())
        self._bursts = not workers and all(
            _is_small_and_plain(t, batch_size) for t in assembler.tasks.values()
        )
        self._fetched: RankBatch | None = None
        self._next: tuple[int, Limits] | None = None

    def prefetch(self, prepare: Callable[[Any], Any]) -> None:
        """Fetch the next step's batch now. If that fails, it fails again in its own step."""
        upcoming, self._next = self._next, None
        with contextlib.suppress(StokerError):
            batch = next(self._ahead)
            ready = [dataclasses.replace(micro, batch=prepare(micro.batch)) for micro in batch.micro_batches]
            self._fetched, self._next = dataclasses.replace(batch, micro_batches=ready), upcoming

    def at(self, step: int, limits: Limits) -> RankBatch:
        if self._next != (step, limits):
            self._fetched = None
            self._ahead = self._workers.map(TrainJob(later, limits) for later in range(step, 1 << 62))
            self._ahead = _in_bursts(self._ahead) if self._bursts else self._ahead
        self._next = None  # until it has come: a failure ends the stream
        batch, self._fetched = self._fetched or next(self._ahead), None
        self._next = step + 1, limits
        return batch

    def validation(self, name: str, limits: Limits) -> Iterator[RankBatch]:
        """This rank's chunks of a task's validation rows. All ranks get the same number."""
        self._next = None
        task, rank, ranks = self.assembler.tasks[name], self.assembler.rank, self.assembler.ranks
        assert task.val is not None
        size = self._batch_size * (
            _VAL_BATCHES_A_CHUNK if task.length and task.splits_into_micro_batches else 1
        )
        rows = len(task.val)
        starts = (first + rank * size for first in range(0, rows, size * ranks))
        if isinstance(task.val, Shards):  # one stretch for each rank, which then fetches only that
            share = -(-rows // (size * ranks)) * size
            starts = (rank * share + first for first in range(0, share, size))
        return self._workers.map(ValJob(name, min(at, rows), min(at + size, rows), limits) for at in starts)

    def drain(self) -> None:
        """Wait for the work that the workers have under way, and drop it."""
        self._next = None
        list(self._workers.map([]))

    def close(self) -> None:
        self._workers.close()
        for shards in shards_of(self.assembler.tasks):
            shards.close()
