"""The processes of one run, and how they agree. With one process, every call is trivial."""

import atexit
import contextlib
import datetime
import functools
import os
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist

from stoker.errors import StokerError, one_line

T = TypeVar("T")

# The others wait here while the first rank prepares or scores. A dead rank is noticed at once anyway.
_TIMEOUT = datetime.timedelta(hours=12)
_POLL_SECONDS = 0.02


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    count: int = 1
    _group: Any = None
    """A gloo group, so that agreeing on a value needs no GPU synchronisation."""

    @property
    def first(self) -> bool:
        return self.rank == 0

    def sum(self, values: Sequence[float]) -> list[float]:
        return self._reduce(values, "SUM")

    def max(self, values: Sequence[float]) -> list[float]:
        return self._reduce(values, "MAX")

    def _reduce(self, values: Sequence[float], operation: str) -> list[float]:
        if self.count == 1:
            return list(values)
        tensor = torch.tensor(values, dtype=torch.float64)
        with losing_peers():
            dist.all_reduce(tensor, getattr(dist.ReduceOp, operation), self._group)
        return tensor.tolist()

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        values = [value] * self.count
        if self.count > 1:
            with losing_peers():
                dist.all_gather_object(values, value, self._group)
        return values

    def broadcast(self, tensor: torch.Tensor) -> None:
        """Overwrite `tensor` with the first rank's."""
        values = tensor.cpu().contiguous()
        with losing_peers():
            dist.broadcast(values.reshape(-1).view(torch.uint8), 0, self._group)
        tensor.copy_(values)

    def send(self, tensor: torch.Tensor, target: int) -> None:
        with losing_peers():
            dist.send(tensor, target, self._group)

    def receive(self, tensor: torch.Tensor, source: int) -> torch.Tensor:
        with losing_peers():
            dist.recv(tensor, source, self._group)
        return tensor

    def on_each(self, work: Callable[[], T]) -> list[T]:
        """Every rank's result of `work`. A `StokerError` on any rank is raised on all."""
        if self.count == 1:
            return [work()]
        reply: tuple[Any, StokerError | None]
        try:
            reply = work(), None
        except StokerError as error:
            reply = None, error
        replies = self.gather(reply)
        for _, failure in replies:
            if failure is not None:
                raise failure
        return [cast(T, value) for value, _ in replies]

    def on_first(self, work: Callable[[], T]) -> T:
        """The first rank's result of `work`, or its `StokerError`, on every rank."""
        results: list[Any] = self.on_each(lambda: work() if self.first else None)
        result: T = results[0]
        return result


@contextlib.contextmanager
def losing_peers() -> Iterator[None]:
    """Turn a failed collective into a clear error."""
    try:
        yield
    except RuntimeError as error:
        if isinstance(error, dist.DistError) or "gloo" in str(error).lower():
            raise StokerError(
                "Another rank ended or cannot be reached; its own output says why. "
                f"The run resumes when started again. ({str(error).splitlines()[0]})"
            ) from error
        raise


def join_ranks(device: torch.device) -> Ranks:
    """Join the processes that torchrun started, or the group that the user's script made."""
    if not dist.is_available():
        return Ranks()
    if not dist.is_initialized() and int(os.environ.get("WORLD_SIZE", 1)) > 1:
        from torch._C._distributed_c10d import PrefixStore
        from torch.distributed.rendezvous import rendezvous

        store, rank, count = next(rendezvous("env://", timeout=_TIMEOUT))
        with _connecting():
            attempt = PrefixStore(_fresh_prefix(store, rank, count), store)
            backend = "nccl" if device.type == "cuda" else "gloo"
            dist.init_process_group(backend, store=attempt, rank=rank, world_size=count)
        atexit.register(_leave)
    if not dist.is_initialized() or dist.get_world_size() == 1:
        return Ranks()
    return _ranks_of(dist.group.WORLD)


def _fresh_prefix(store: Any, rank: int, count: int) -> str:
    """A prefix that no earlier start has used, the same on all ranks.

    torchrun's store outlives a restart, and still holds the addresses of the dead processes. Its count of
    restarts differs from node to node, and a start may have died with only some of its ranks here. So each
    rank draws a new ticket, and the first rank answers every ticket until all have taken its answer.
    """
    if rank > 0:
        prefix = store.get(f"stoker/answer/{store.add('stoker/tickets', 1)}").decode()
        store.add(f"{prefix}/joined", 1)
        return prefix
    prefix, answered = f"stoker/{store.add('stoker/starts', 1)}", 0
    deadline = time.monotonic() + _TIMEOUT.total_seconds()
    while (joined := 1 + store.add(f"{prefix}/joined", 0)) < count:
        if time.monotonic() > deadline:
            raise StokerError(f"Only {joined} of {count} ranks have started. The others' output says why.")
        while answered < store.add("stoker/tickets", 0):
            answered += 1
            store.set(f"stoker/answer/{answered}", prefix)
        time.sleep(_POLL_SECONDS)
    return prefix


@functools.cache
def _ranks_of(world: object) -> Ranks:
    with _connecting():
        group = dist.new_group(backend="gloo", timeout=_TIMEOUT)
    return Ranks(dist.get_rank(), dist.get_world_size(), group)


@contextlib.contextmanager
def _connecting() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise StokerError(
            "The ranks cannot connect to each other. Unless one of them has ended, set GLOO_SOCKET_IFNAME on "
            f"every node to the network interface that joins the nodes. ({one_line(error)})"
        ) from error


def _leave() -> None:
    _ranks_of.cache_clear()
    if dist.is_initialized():
        dist.destroy_process_group()
