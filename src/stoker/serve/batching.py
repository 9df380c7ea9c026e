"""One thread runs the model, on all the requests that came while it was busy."""

import asyncio
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

Run = Callable[[list[Any]], list[Any]]

# A larger batch gains no speed, and would keep its first request waiting.
_MOST_ROWS = 64
_LULL_SECONDS = 0.002


@dataclass(frozen=True)
class _Job:
    key: Hashable | None
    rows: list[Any]
    run: Run
    done: "asyncio.Future[list[Any]]"


class Batcher:
    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "stoker-model")
        self._waiting: list[_Job] = []
        self._worker: asyncio.Task[None] | None = None
        self.batches = 0

    async def submit(self, key: Hashable | None, rows: list[Any], run: Run) -> list[Any]:
        """`run(rows)`. Jobs with one key may share a call, in which each row gives one result."""
        job = _Job(key, rows, run, asyncio.get_running_loop().create_future())
        self._waiting.append(job)
        if self._worker is None or self._worker.done():
            self._worker = asyncio.create_task(self._work())
        return await job.done

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)

    async def _work(self) -> None:
        while self._waiting:
            batch = self._next_batch()
            self.batches += 1
            outcomes = await asyncio.get_running_loop().run_in_executor(self._thread, _outcomes, batch)
            for job, outcome in zip(batch, outcomes, strict=True):
                if job.done.cancelled():
                    continue
                if isinstance(outcome, Exception):
                    job.done.set_exception(outcome)
                else:
                    job.done.set_result(outcome)
            if len(batch) > 1:
                await self._until_a_lull()

    async def _until_a_lull(self) -> None:
        """Busy clients send again at once. Left to a later batch, they would halve the size of every one."""
        count = -1
        while count < len(self._waiting) < _MOST_ROWS:
            count = len(self._waiting)
            await asyncio.sleep(_LULL_SECONDS)

    def _next_batch(self) -> list[_Job]:
        """The oldest job, and those that can join it."""
        first, *others = self._waiting
        batch, rows, self._waiting = [first], len(first.rows), []
        for job in others:
            joins = first.key is not None and job.key == first.key and rows + len(job.rows) <= _MOST_ROWS
            (batch if joins else self._waiting).append(job)
            rows += len(job.rows) * joins
        return batch


def _outcomes(batch: list[_Job]) -> list[list[Any] | Exception]:
    """A batch that fails is halved until the bad request is alone, and only that one gets the error."""
    try:
        results = batch[0].run([row for job in batch for row in job.rows])
    except Exception as error:
        if len(batch) == 1:
            return [error]
    else:
        if len(batch) == 1:
            return [results]
        if len(results) == sum(len(job.rows) for job in batch):
            each = iter(results)
            return [[next(each) for _ in job.rows] for job in batch]
    return _outcomes(batch[: len(batch) // 2]) + _outcomes(batch[len(batch) // 2 :])
