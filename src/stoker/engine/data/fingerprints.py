"""Telling whether a task's rows are the ones that a run started with."""

import array
import contextlib
import copy
import dataclasses
import enum
import numbers
import os
import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
import xxhash
from torch.utils.data import Subset, TensorDataset

from stoker.engine.data.permutation import permute
from stoker.engine.data.seeds import derive, seed_all
from stoker.engine.data.shards.source import Shards
from stoker.engine.data.workers import RowMarker, Workers
from stoker.engine.task import Rows
from stoker.errors import warn

# A dataset that has to be read row by row is read for this long, in a shuffled order.
_SAMPLING_SECONDS = 2.0
_ROWS_A_JOB = 16
_DEEPEST = 8


def fingerprint(rows: Rows, before: Mapping[str, Any] | None, workers: int) -> dict[str, Any]:
    """The count of `rows` and a digest of their content, taken the same way as it was `before`."""
    if isinstance(rows, Shards):
        return rows.describe(before or {})
    count = len(rows)
    if isinstance(own := getattr(rows, "fingerprint", None), str):
        return {"count": count, "content": own}
    if _is_in_memory(rows) and ("sampled" not in before if before else _is_quick(rows)):
        return {"count": count, "content": row_digest(rows)}
    if before is not None and before["count"] != count:
        return {**before, "count": count}
    return {"count": count, **_sample(rows, before or {}, workers)}


def _is_in_memory(rows: object) -> bool:
    if type(rows) is Subset:
        return _is_in_memory(rows.dataset)
    return type(rows) in (list, tuple, range, torch.Tensor, np.ndarray, TensorDataset)


def _is_quick(rows: Rows) -> bool:
    """Rows in a list may each point at something large."""
    if not isinstance(rows, list | tuple):
        return True
    started = time.monotonic()
    row_digest(first := rows[:_ROWS_A_JOB])
    seconds = time.monotonic() - started
    return seconds < 0.005 or seconds * len(rows) / len(first) < 5 * _SAMPLING_SECONDS


def warn_if_unrepeatable(rows: Rows, augment: Callable[[Any], Any] | None, workers: int) -> bool:
    """Read a few rows twice, in one process and under the same seeds."""
    stride = 1 if isinstance(rows, Shards) else -(-len(rows) // _ROWS_A_JOB)
    indices = list(range(0, len(rows), stride)[:_ROWS_A_JOB])
    with contextlib.closing(Workers(_Reader(rows, augment), min(workers, 1))) as readers:
        [digests] = readers.map([_Job(indices * 2)])
    differs = any(a != b and a and b for a, b in zip(digests, digests[len(indices) :], strict=False))
    if differs:
        warn(
            f"The same row {'augmented' if augment else 'read'} twice came out differently, so this run "
            "cannot resume exactly. Draw from the global generators of random, numpy.random or torch, "
            "which are seeded for each row."
        )
    return differs


@dataclasses.dataclass(frozen=True)
class _Reader:
    rows: Rows
    augment: Callable[[Any], Any] | None = None

    def __call__(self, job: "_Job", marker: RowMarker) -> list[str | None]:
        digests: list[str | None] = []
        for index in job.indices:
            marker[0] = index
            seed_all(derive("fingerprint", index))
            try:
                row = self.rows[index]
                digests.append(row_digest(row if self.augment is None else self.augment(copy.deepcopy(row))))
            except Exception:
                digests.append(None)  # training reports it, and fixing it must not bar the resume
        return digests


@dataclasses.dataclass(frozen=True)
class _Job:
    indices: list[int]

    def __str__(self) -> str:
        return "the first look at the data"


def _sample(rows: Rows, before: Mapping[str, Any], workers: int) -> dict[str, Any]:
    if before.get("sampled") == 0:
        return dict(before)
    if not before and warn_if_unrepeatable(rows, None, workers):
        return {"sampled": 0}
    order = permute(np.arange(before.get("sampled", min(len(rows), 1 << 18))), len(rows), seed=0).tolist()
    jobs = [_Job(order[start : start + _ROWS_A_JOB]) for start in range(0, len(order), _ROWS_A_JOB)]
    digests: list[str | None] = []
    with contextlib.closing(Workers(_Reader(rows), workers)) as readers:
        deadline = time.monotonic() + _SAMPLING_SECONDS
        for done in readers.map(jobs):
            digests += done
            if not before and time.monotonic() > deadline:
                break
    read = dict(zip(order, digests, strict=False))
    failing = sorted(index for index, digest in read.items() if digest is None)
    if before and set(failing) - set(before.get("unreadable", ())):
        return dict(before)  # nothing to compare with, and training will name the row
    unreadable = before.get("unreadable", failing)
    for index in unreadable:
        read.pop(index, None)
    return {"sampled": len(digests), "unreadable": unreadable, "content": row_digest(list(read.values()))}


def row_digest(value: object) -> str:
    digest = xxhash.xxh3_64()
    _feed(digest, value, 0)
    return digest.hexdigest()


def _feed(digest: xxhash.xxh3_64, value: Any, depth: int) -> None:
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, os.PathLike):
        value = os.path.split(value)[1]  # data may move with its run
    if value is None or isinstance(value, str | bytes | numbers.Number | range | enum.Enum):
        digest.update(ascii(value).encode() + b",")
    elif isinstance(value, torch.Tensor):
        tensor = value.detach().to_dense().cpu()
        digest.update(f"{tensor.dtype}{list(tensor.shape)}".encode())
        flat = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor) if tensor.numel() < 2 else tensor
        digest.update(flat.contiguous().view(-1).view(torch.uint8).numpy().data)
    elif isinstance(value, np.ndarray) and value.dtype.kind != "O":
        digest.update(f"{value.dtype}{value.shape}".encode())
        digest.update(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
    elif isinstance(value, array.array | bytearray | memoryview):
        digest.update(bytes(value))
    elif depth < _DEEPEST:
        digest.update(b"(")
        for part in _parts(value):
            _feed(digest, part, depth + 1)
        digest.update(b")")


def _parts(value: Any) -> Any:
    if isinstance(value, Mapping):
        return sorted(value.items(), key=lambda item: str(item[0]))
    if isinstance(value, list | tuple | np.ndarray):
        return value
    if isinstance(value, set | frozenset):
        return sorted(map(row_digest, value))
    if hasattr(value, "__array__") or hasattr(value, "__array_interface__"):  # images, data frames
        return [np.asarray(value)]
    if dataclasses.is_dataclass(value):
        return [getattr(value, field.name) for field in dataclasses.fields(value)]
    if type(value) is Subset:
        return [value.dataset, np.asarray(value.indices)]
    if type(value) is TensorDataset:
        return value.tensors
    return [type(value).__name__, getattr(value, "__dict__", None)]
