"""Training into a URL: the ranks work in a local folder, and the first one mirrors it in the bucket."""

import contextlib
import os
import re
import shutil
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path

from stoker.engine.events import Events
from stoker.engine.hardware.devices import Device
from stoker.engine.hardware.nodes import Nodes, lowest_ranks_sharing
from stoker.engine.hardware.ranks import Ranks, join_ranks
from stoker.engine.safety.stop import StopRequests
from stoker.engine.settings import Runtime
from stoker.errors import StokerError, Stopped
from stoker.runs.buckets import Bucket, is_url
from stoker.runs.checkpoints import MANIFEST, CheckpointStore
from stoker.runs.files import writing
from stoker.runs.folder import RunFolder
from stoker.runs.mirror.local import LocalCopy
from stoker.runs.mirror.outbox import loose_files
from stoker.runs.mirror.writer import Mirror

_LOCK_WAIT_SECONDS = 2.0


@dataclass(frozen=True)
class Storage:
    """What there is to a run beside the folder that this rank sees."""

    nodes: Nodes
    mirror: Mirror | None = None
    """On the first rank of a run in a bucket."""

    def tell_news(self, events: Events) -> None:
        """Between steps, as the threads that upload may not touch the log."""
        if self.mirror and (news := self.mirror.news()):
            if news.problem:
                events.warn(news.message, "upload", behind_steps=news.behind_steps)
            else:
                events.emit("upload", caught_up=True, behind_steps=0, message=news.message)

    def spread(self, store: CheckpointStore, name: str) -> None:
        """Give every node a checkpoint, and take from them those that the run no longer has."""
        if not self.nodes.apart:
            return
        first, paths = self.nodes.ranks.first, []
        if first:
            checkpoint = store.open(name, check=False)
            paths = [checkpoint.path / file for file in (MANIFEST, *checkpoint.manifest["files"])]
            paths += store.frozen.paths(checkpoint.frozen)
        self.nodes.keep_only(store.path, store.names() if first else [])
        self.nodes.spread(paths)


_OPEN: ContextVar[Storage | None] = ContextVar("storage", default=None)


def storage_of(folder: RunFolder, ranks: Ranks) -> Storage:
    found = _OPEN.get()
    if found and folder.path == RunFolder(found.nodes.root).forking:
        return Storage(found.nodes)
    return found if found and found.nodes.root == folder.path else Storage(Nodes(ranks))


@contextlib.contextmanager
def working_folder(out: str | os.PathLike[str], runtime: Runtime) -> Iterator[Path]:
    """A path as it is. For a URL, its local copy, all of which is in the bucket once this ends."""
    if not is_url(out):
        yield Path(out)
        return
    bucket, ranks = Bucket(out), join_ranks(Device.of(runtime).where)
    mirror = Mirror(bucket)
    with contextlib.ExitStack() as stack:
        ranks.on_first(lambda: stack.enter_context(mirror.opened()))
        nodes = _nodes(ranks, bucket, stack)
        stack.callback(_OPEN.reset, _OPEN.set(Storage(nodes, mirror if ranks.first else None)))
        try:
            yield nodes.root
        except Stopped:
            _flush(mirror, ranks)
            raise
        except Exception as error:
            if isinstance(error, StokerError):  # the user knows the run by its URL
                own = re.escape(str(nodes.root)) + r"(?![/\\]|\.aside)"
                error.args = (re.sub(own, lambda _: bucket.url, str(error)),)
            if ranks.first:  # alone, as the others may be gone
                _flush_after(error, mirror)
            raise
        _flush(mirror, ranks)


def _flush(mirror: Mirror, ranks: Ranks) -> None:
    """All ranks wait, as torchrun ends the others once one has exited. Two Ctrl-Cs give up."""

    def flush() -> None:
        try:
            mirror.flush()
        except Stopped:
            raise mirror.incomplete("The wait for it was interrupted.") from None

    with StopRequests(Runtime()).listening():
        ranks.on_first(flush)


def _flush_after(error: Exception, mirror: Mirror) -> None:
    """Both faults are told, and the first keeps its type."""
    try:
        _flush(mirror, Ranks())
    except StokerError as failure:
        if isinstance(error, StokerError) and str(failure) != str(error):
            error.args = (f"{error}\n{failure}",)
        elif not isinstance(error, StokerError):
            error.add_note(str(failure))


def _nodes(ranks: Ranks, bucket: Bucket, stack: contextlib.ExitStack) -> Nodes:
    """Give each node that does not see the first rank's folder one of its own, for the time of the run."""
    first, own = LocalCopy.of(bucket), LocalCopy.of(bucket, ".rank")
    if ranks.count == 1:
        return Nodes(ranks, first.folder.path)
    keepers = lowest_ranks_sharing(ranks, first.home.parent)
    nodes = Nodes(ranks, (own if keepers[ranks.rank] else first).folder.path, keepers)

    def make_folder() -> None:
        if nodes.keeps_a_copy:
            stack.enter_context(own.locked(_LOCK_WAIT_SECONDS))
            stack.callback(shutil.rmtree, own.home, ignore_errors=True)
            own.amend(url=bucket.url)
            with writing(nodes.root):
                shutil.rmtree(nodes.root)  # a killed run's
                nodes.root.mkdir()

    ranks.on_each(make_folder)
    nodes.spread(read_by_all(nodes.root) if ranks.first else [])
    return nodes


def read_by_all(root: Path) -> list[Path]:
    """What a recipe may look at before `fit`. Checkpoints' weights follow when they are opened."""
    files = [*root.glob("checkpoints/*/state.json"), *(root / "model").rglob("*")]
    files += RunFolder(root).forking.rglob("*.json")
    files += [root / name for name in loose_files(root) if not name.startswith("samples/")]
    return [file for file in files if file.is_file()]
