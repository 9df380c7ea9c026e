"""A run folder's layout, its record, and the lock that gives it one writer."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from stoker.errors import InputError, StokerError
from stoker.runs import frozen, locks
from stoker.runs.buckets import refuse_url
from stoker.runs.files import FORMAT, Damaged, check_format, read_json, read_manifest, writing
from stoker.runs.format1 import values_by_part

# A killed run's workers share its lock, and take a moment to notice that they are orphans.
_LOCK_WAIT_SECONDS = 2.0
_IN_EVERY_SUMMARY = {
    "status",
    "metrics",
    "steps",
    "stages",
    "parameters",
    "seconds",
    "cost",
    "peak_memory_bytes",
}


def steps_in(state: Mapping[str, Any]) -> int:
    """Over all stages, by a checkpoint's values."""
    return sum(stage["steps"] for stage in state["history"]["finished"]) + state["position"]["step"]


class RunFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        refuse_url(path)
        self.path = Path(path).expanduser()
        self.name = str(self.path)
        """What the user calls it."""
        self._root = self.path.absolute()  # user code may change directory while the run goes on
        self.record = self._root / "run.json"
        self.log = self._root / "metrics.jsonl"
        self.checkpoints = self._root / "checkpoints"
        self.frozen = self._root / frozen.FOLDER
        self.model = self._root / "model"
        self.summary = self._root / "summary.json"
        self.trained_rows = self._root / "trained_rows.safetensors"
        self.pictures = self._root / ".pictures.json"
        self.scored = self._root / "scored.jsonl"
        self.report = self._root / "report.html"
        self.samples = self._root / "samples"
        self.inherited = self._root / ".init"
        """Where a recipe may keep what it needs of --init at every start."""
        self.forking = self._root / ".fork.partial"
        """The scratch run of a fork that has yet to reach its step."""
        self._lock = self._root / ".lock"

    def read_record(self) -> dict[str, Any] | None:
        """run.json, or None if no run was started here."""
        if not self.record.exists():
            return None
        try:
            record = read_json(self.record)
        except Damaged as error:
            raise InputError(f"{error}. Restore it, or start a new run from this one's weights.") from error
        if not {"format", "plan"} <= record.keys():
            raise InputError(f"{self.record} was not written by Stoker. Choose another folder.")
        check_format(record, self.record)
        return record

    def require_record(self) -> dict[str, Any]:
        if (record := self.read_record()) is None:
            cause = "it has no run.json" if self.path.exists() else "it does not exist"
            raise InputError(f"{self.path} is not a run folder: {cause}.")
        return record

    def read_summary(self) -> dict[str, Any] | None:
        try:
            summary = read_json(self.summary)
        except Damaged:
            return None  # it is derived from the checkpoint, and is written again
        return summary if summary.keys() >= _IN_EVERY_SUMMARY else None

    def sample(self, name: str) -> Path:
        """An image that a stage's `watch` gave. A log cannot name a file outside that folder."""
        return self.samples / Path(name).name

    def owns(self, path: Path) -> bool:
        """Whether the run writes, or may write, to `path`."""
        files = (self.record, self.log, self.summary, self.pictures, self.report, self.trained_rows)
        folders = (self.checkpoints, self.frozen, self.model, self.forking)
        own = (*files, self.scored, self._lock, locks.lease_of(self._lock), *folders)
        return any(path.resolve().is_relative_to(other.resolve()) for other in own)

    def has_begun(self) -> bool:
        finished = (self.read_summary() or {}).get("status") == "finished"
        return finished or any(self.checkpoints.glob("[0-9]*")) or self.forking.exists()

    def saved_steps(self) -> int:
        """The steps, over all stages, that the newest checkpoint holds."""
        for manifest in sorted(self.checkpoints.glob("[0-9]*[0-9]/state.json"), reverse=True):
            with contextlib.suppress(Damaged):
                return steps_in(values_by_part(read_manifest(manifest)))
        return 0

    def upload_status(self) -> dict[str, Any]:
        """Empty, unless the run is in a bucket."""
        return {}

    def began_in_format(self) -> int:
        """A run keeps the rules that it began under, such as how its rows were split."""
        record = self.read_record()
        return int(record.get("began_in_format", record["format"])) if record and self.has_begun() else FORMAT

    def refuse_foreign_files(self) -> None:
        """Before a first start: nothing that Stoker would overwrite may be here."""
        in_model = sorted(self.model.iterdir()) if self.model.is_dir() else [self.model]
        for path in (self.log, self.summary, self.trained_rows, self.scored, *in_model):
            if path.exists():
                raise InputError(
                    f"{self.path} holds {path.relative_to(self._root)} but no run.json, and a new run could "
                    "overwrite it. Choose another folder."
                )

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the folder. A holder that dies does not keep it."""
        if self._root.exists() and not self._root.is_dir():
            raise InputError(f"{self.path} is a file. A run needs a folder.")
        with writing(self.path):
            self._root.mkdir(parents=True, exist_ok=True)
            try:
                lock = locks.acquire(self._lock, _LOCK_WAIT_SECONDS)
            except locks.Timeout:
                raise StokerError(
                    f"{self.path} is in use by another process. Wait for it, or choose another folder."
                ) from None
        try:
            yield
        finally:
            lock.release()

    def in_use(self) -> bool:
        return locks.is_held(self._lock)
