"""`TrainState`: all that decides a future step, as named parts.

A checkpoint, a rollback, a budget's trial and a replay are each a snapshot or a restore of it. A new `Part`
becomes an attribute here, or is attached for a stage. It is then saved, resumed and rolled back too.
"""

import contextlib
import json
import time
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

from torch import Tensor, nn

from stoker.engine import parts
from stoker.engine.parts import Part, Trouble, Values
from stoker.runs.checkpoints import Checkpoint
from stoker.runs.files import to_json
from stoker.runs.tensors import HostTensors, gathered

KEPT_BY_A_ROLLBACK = ("history", "stage", "rollbacks", "selection")


@dataclass(frozen=True)
class Snapshot:
    """A copy of the state in host memory. A `Checkpoint` is one on disk."""

    values: Mapping[str, Values]
    copies: Mapping[str, HostTensors]

    def tensors(self, part: str) -> Mapping[str, Tensor]:
        return self.copies[part].named() if part in self.copies else {}


class TrainState:
    def __init__(self, model: nn.Module | None = None) -> None:
        """Without a model, it is only for reading a checkpoint's values."""
        self.history = parts.History()
        self._tensor_parts: dict[str, Part] = {} if model is None else {"model": parts.Weights(model)}
        self._clocked_at = time.monotonic()
        self._updating = False
        self.start_stage()

    def start_stage(self) -> None:
        self.stage = parts.StageState()
        self.position = parts.Position()
        self.loss_scale = parts.LossScale()
        self.clipping = parts.NormHistory()
        self.guard = parts.GuardState()
        self.rollbacks = parts.Rollbacks()
        self.selection = parts.Selection()
        self.trouble: Trouble | None = None
        """Set between the step that calls for a rollback and the rollback itself."""
        self.resumed_from: Checkpoint | None = None

    @property
    def parts(self) -> dict[str, Part]:
        attributes = {name: part for name, part in vars(self).items() if isinstance(part, Part)}
        return attributes | self._tensor_parts

    def snapshot(self, *, whole: bool = False, without: Collection[str] = ()) -> Snapshot:
        """Copy all parts, `without` some of the model's weights.

        Sharded tensors give this rank's shard, unless `whole`, which is a collective.
        """
        tensors = {name: part.tensors() for name, part in self.parts.items()}
        if without:
            tensors["model"] = {key: t for key, t in tensors["model"].items() if key not in without}
        if whole:
            tensors = {name: {key: gathered(t) for key, t in own.items()} for name, own in tensors.items()}
        values = {name: own for name, part in self.parts.items() if (own := part.values())}
        return Snapshot(
            json.loads(to_json(values)),  # the types that a checkpoint would give back
            {name: HostTensors.of(own) for name, own in tensors.items() if own},
        )

    def restore(self, snapshot: Snapshot | Checkpoint, only: Collection[str] | None = None) -> None:
        for name, part in self.parts.items():
            if only is None or name in only:
                part.load(snapshot.values.get(name, {}), snapshot.tensors(name))

    def resume(self, checkpoint: Checkpoint) -> "TrainState":
        """Restore all parts. The optimiser is restored from the same checkpoint once it is attached."""
        self.restore(checkpoint)
        self.resumed_from = checkpoint
        return self

    @contextlib.contextmanager
    def attached(self, **added: Part) -> Iterator[None]:
        """Add the parts that exist only while a stage runs: its optimiser, and its replica of the model."""
        before, self._tensor_parts = self._tensor_parts, self._tensor_parts | added
        try:
            if self.resumed_from is not None and self.stage.steps:
                self.restore(self.resumed_from, only=added.keys() - before.keys())
            yield
        finally:
            self._tensor_parts = before

    def replace(self, parts: Mapping[str, Part]) -> None:
        """Within `attached`."""
        self._tensor_parts = self._tensor_parts | dict(parts)

    @contextlib.contextmanager
    def undone(self) -> Iterator[None]:
        """Restore the state on exit, so that trial steps leave no trace."""
        snapshot = self.snapshot(whole=True)
        try:
            yield
        finally:
            self.restore(snapshot)

    @contextlib.contextmanager
    def trial(self) -> Iterator[None]:
        """As `undone`, but keep the micro-batch size that running out of memory has shown."""
        with self.undone():
            yield
            micro_batch = self.stage.micro_batch
        self.stage.micro_batch = micro_batch

    @contextlib.contextmanager
    def updating(self) -> Iterator[None]:
        """Wrap a change to several parts. If it raises, the state is inconsistent and is never saved."""
        self._updating = True
        yield
        self._updating = False

    @property
    def is_between_steps(self) -> bool:
        """Whether a run could go on from a snapshot taken now."""
        return not self._updating and self.trouble is None

    @property
    def is_sharded(self) -> bool:
        return any(isinstance(part, parts.Weights) and part.sharded for part in self._tensor_parts.values())

    @property
    def done(self) -> bool:
        """Whether the stage has taken its last step."""
        return self.selection.stopped_early or self.position.step >= self.stage.steps

    @property
    def stage_index(self) -> int:
        return len(self.history.finished)

    @property
    def earlier_steps(self) -> int:
        return sum(result.steps for result in self.history.finished)

    def clock(self) -> float:
        """Bring the times up to date, and return the seconds that the run has worked."""
        elapsed = time.monotonic() - self._clocked_at
        self._clocked_at += elapsed
        self.history.seconds += elapsed
        self.stage.seconds += elapsed
        return self.history.seconds

    def relied_on(self) -> set[str]:
        """The checkpoints whose weights a later step or the result may come from."""
        best = self.selection.best
        names = [self.history.last_step, self.stage.entry, best.checkpoint if best else None]
        return {name for name in names if name} | {anchor.checkpoint for anchor in self.rollbacks.anchors}

    def needed_checkpoints(self) -> list[str]:
        """The checkpoints that a run resumed from here may read, which must not be pruned."""
        best = self.selection.best
        earlier = [best.earlier] if best and best.earlier else []
        return sorted({*self.relied_on(), *self.history.first_checkpoints, *self.history.forked_at, *earlier})

    def forget_all_but(self, checkpoints: Collection[str]) -> None:
        """For a fork. Its parent may have deleted the best weights of that time once it found better ones."""
        history, best = self.history, self.selection.best
        history.first_checkpoints = [name for name in history.first_checkpoints if name in checkpoints]
        self.rollbacks.anchors = [own for own in self.rollbacks.anchors if own.checkpoint in checkpoints]
        if best and best.earlier not in checkpoints:
            best.earlier = None
        if best and best.checkpoint not in checkpoints:
            self.selection.best = None
