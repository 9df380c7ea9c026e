"""Saving checkpoints: copy, write in the background, commit, and only then prune."""

import dataclasses
import threading
import time
from collections.abc import Mapping
from pathlib import Path

from stoker.engine.hardware.ranks import Ranks
from stoker.engine.settings import Runtime
from stoker.engine.state import RunState
from stoker.runs.checkpoints import CheckpointStore
from stoker.runs.files import sync, writing
from stoker.runs.tensors import Snapshot

_LEAST_SECONDS_BETWEEN = 60.0
_MOST_SECONDS_BETWEEN = 1800.0
_MOST_SHARE_STALLED = 0.01


class Saver:
    def __init__(
        self, store: CheckpointStore, log: Path, ranks: Ranks, runtime: Runtime, on_cpu: bool
    ) -> None:
        self._on_cpu = on_cpu
        self._store, self._log, self._ranks, self._runtime = store, log, ranks, runtime
        self._serial = ranks.on_first(store.next_serial)
        self._thread: threading.Thread | None = None
        self._failure: BaseException | None = None
        self._due_at = time.monotonic() + _LEAST_SECONDS_BETWEEN

    def due(self, step: int) -> bool:
        self._raise_failure()
        if (every := self._runtime.checkpoint_every) is not None:
            return step % every == 0
        return time.monotonic() >= self._due_at

    def next_name(self, state: RunState) -> str:
        """What a checkpoint of `state` will be called, so that the state can refer to it."""
        return self._store.name(self._serial, len(state.finished), state.stage.progress.step)

    def save(self, state: RunState, parts: Mapping[str, Mapping[str, object]], sharded: bool) -> None:
        started = time.monotonic()
        name, facts, needs = self.next_name(state), dataclasses.asdict(state), state.needs()
        self._serial += 1
        self.wait()

        def commit(files: Mapping[str, str]) -> None:
            with writing(self._log):
                sync(self._log)  # the checkpoint vouches for the log up to its recorded length
            self._store.commit(name, facts, needs, files)
            self._store.prune(self._runtime.keep)

        writes = sharded or self._ranks.first
        copies = {part: Snapshot.of(tensors) for part, tensors in parts.items() if writes}
        if sharded:  # the ranks have to meet before the commit, which only this thread may do
            each = self._ranks.on_each(lambda: self._store.write_tensors(name, copies, self._ranks.rank))
            self._ranks.on_first(
                lambda: commit({file: digest for files in each for file, digest in files.items()})
            )
        self._schedule((copied := time.monotonic()) - started)
        if writes and not sharded:

            def write() -> None:
                try:
                    commit(self._store.write_tensors(name, copies, None))
                    # A busy writer holds up all the threads of a step on a CPU, which wait for each other.
                    self._schedule(copied - started + self._on_cpu * 2 * time.thread_time())
                except BaseException as error:
                    self._failure = error
                    self._store.clear_partials()

            self._thread = threading.Thread(target=write, name="stoker-checkpoint", daemon=True)
            self._thread.start()

    def _schedule(self, stalled_seconds: float) -> None:
        between = min(
            max(_LEAST_SECONDS_BETWEEN, stalled_seconds / _MOST_SHARE_STALLED), _MOST_SECONDS_BETWEEN
        )
        self._due_at = time.monotonic() + between

    def wait(self) -> None:
        """Until the checkpoint under way is on disk. Raises what went wrong with it, on every rank."""
        self.join()
        self._ranks.on_first(self._raise_failure)

    def join(self) -> None:
        if self._thread is not None:
            self._thread.join()
            self._thread = None

    def _raise_failure(self) -> None:
        if (failure := self._failure) is not None:
            self._failure = None
            raise failure
