"""When to save the state, and how: snapshot, write in the background, commit, and only then prune."""

import contextlib
import threading
import time
from collections.abc import Iterator, Mapping

from torch import nn

from stoker.engine.events import Events
from stoker.engine.hardware.devices import Device
from stoker.engine.hardware.ranks import Ranks
from stoker.engine.resume.bucket import storage_of
from stoker.engine.resume.choose_checkpoint import choose_checkpoint
from stoker.engine.resume.frozen import FrozenWeights
from stoker.engine.settings import Runtime
from stoker.engine.state import TrainState
from stoker.errors import StokerError
from stoker.runs.checkpoints import Checkpoint, CheckpointStore
from stoker.runs.files import Damaged, sync, writing
from stoker.runs.folder import RunFolder

_MIN_INTERVAL_SECONDS = 60.0
_MAX_INTERVAL_SECONDS = 1800.0
_MAX_STALLED_FRACTION = 0.01


class Checkpoints:
    def __init__(
        self,
        model: nn.Module,
        folder: RunFolder,
        state: TrainState,
        events: Events,
        ranks: Ranks,
        runtime: Runtime,
        device: Device,
    ) -> None:
        self.store = CheckpointStore(folder.checkpoints)
        self.frozen = FrozenWeights(model, self.store, ranks)
        self.latest: str | None = None
        self.lost: frozenset[str] = frozenset()
        """Those that this start knows to be damaged, and goes on without."""
        self._folder, self._storage = folder, storage_of(folder, ranks)
        self._log, self._state, self._events = folder.log, state, events
        self._ranks, self._runtime, self._on_cpu = ranks, runtime, device.where.type == "cpu"
        self._serial = ranks.on_first(self.store.next_serial)
        self._thread: threading.Thread | None = None
        self._failure: BaseException | None = None
        self._due_at = time.monotonic() + _MIN_INTERVAL_SECONDS
        self._note_saved()

    def look_again(self) -> None:
        """After a fork has put checkpoints into the folder."""
        self._serial = self._ranks.on_first(self.store.next_serial)

    def reserve_name(self) -> str:
        """What the next checkpoint will be called, for the state to refer to. That makes it due."""
        self._reserved = True
        return self.store.name(self._serial, self._state.stage_index, self._state.position.step)

    def due(self) -> bool:
        self._raise_failure()
        self._storage.tell_news(self._events)
        step = self._state.position.step
        if self._reserved or self._save_triggers() != self._saved_triggers:
            return True
        if step == self._saved_step:
            return False
        every = self._runtime.checkpoint_every
        return step % every == 0 if every else time.monotonic() >= self._due_at

    def _save_triggers(self) -> tuple[object, ...]:
        """A change in these is saved at once: a stage's start, a rollback, or a smaller micro-batch."""
        state = self._state
        return state.stage_index, state.stage.steps > 0, state.rollbacks.count, state.stage.micro_batch

    def _note_saved(self) -> None:
        self._saved_triggers, self._saved_step = self._save_triggers(), self._state.position.step
        self._reserved = False

    def resume(self, name: str) -> None:
        """Restore the state from a checkpoint that has been verified."""
        self._state.resume(self._on_every_node(name))
        self._note_saved()

    def _on_every_node(self, name: str) -> Checkpoint:
        self._storage.spread(self.store, name)
        return self.store.open(name, check=False)

    def begin(self, name: str | None) -> None:
        """The run goes on from that checkpoint, or from its start."""
        if self._storage.mirror:
            self._storage.mirror.begin(name, self._runtime.keep)

    def save(self, *, wait: bool = False) -> None:
        started, state, ranks = time.monotonic(), self._state, self._ranks
        self.latest = name = self.reserve_name()
        self._serial += 1
        self._note_saved()
        state.clock()
        self._events.flush()
        self.wait()
        shared, frozen_names = self.frozen.store(state)
        if ranks.first or state.is_sharded:
            snapshot, needs = state.snapshot(without=frozen_names), state.needed_checkpoints()
        stalled = time.monotonic() - started
        self._schedule(stalled)

        def commit(files: Mapping[str, str]) -> None:
            with writing(self._log):
                sync(self._log)  # the checkpoint relies on the log up to its recorded length
            self.store.commit(name, snapshot.values, needs, files, shared)
            self.store.prune(self._runtime.keep)
            if self._storage.mirror:
                self._storage.mirror.post()

        def write_in_background() -> None:
            try:
                commit(self.store.write_tensors(name, snapshot.copies, None))
                # A busy writer holds up all the threads of a step on a CPU, which wait for each other.
                self._schedule(stalled + self._on_cpu * 2 * time.thread_time())
            except BaseException as error:
                self._failure = error
                self.store.clear_partials()

        if state.is_sharded:  # the ranks have to meet before the commit, which only this thread may do
            each = ranks.on_each(lambda: self.store.write_tensors(name, snapshot.copies, ranks.rank))
            self._storage.nodes.collect([self.store.partial(name) / file for file in each[ranks.rank]])
            ranks.on_first(lambda: commit({file: digest for files in each for file, digest in files.items()}))
            self._schedule(time.monotonic() - started)
        elif ranks.first:
            self._thread = threading.Thread(target=write_in_background, name="stoker-checkpoint", daemon=True)
            self._thread.start()
        if wait:
            self.wait()

    @contextlib.contextmanager
    def saving_on_error(self) -> Iterator[None]:
        try:
            yield
        except Exception:
            self.save_after_error()
            raise

    def save_after_error(self) -> None:
        """Save the steps taken. Not with several ranks: the others may be gone."""
        state = self._state
        if state.position.step != self._saved_step and state.is_between_steps and self._ranks.count == 1:
            with contextlib.suppress(Exception):  # after a CUDA error, no weight can be read either
                self.save(wait=True)

    def open(self, name: str) -> Checkpoint | None:
        """Verify a checkpoint on the first rank and open it.

        If it is damaged, this fails where the next start makes up for that, and else warns and gives None.
        """
        self.wait()

        def damage() -> str | None:
            try:
                self.frozen.mend()
                self.store.open(name)
            except Damaged as error:
                if name not in self.lost and self._can_regain(name):
                    raise StokerError(
                        f"{error}, and the run needs that checkpoint now. Run the same command again, which "
                        "restores it or trains it anew."
                    ) from None
                return str(error)
            return None

        if (found := self._ranks.on_first(damage)) is not None:
            self._events.warn(f"{found}, so that checkpoint cannot be used.")
            return None
        return self._on_every_node(name)

    def _can_regain(self, name: str) -> bool:
        if self._storage.mirror and self._storage.mirror.has_sent(name):
            return True
        with contextlib.suppress(StokerError):
            return choose_checkpoint(self._folder).exact
        return False

    def _schedule(self, stalled_seconds: float) -> None:
        interval = max(_MIN_INTERVAL_SECONDS, stalled_seconds / _MAX_STALLED_FRACTION)
        self._due_at = time.monotonic() + min(interval, _MAX_INTERVAL_SECONDS)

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
