"""A run folder as it was at one moment, held by hard links, so that pruning cannot break its upload."""

import contextlib
import os
import re
import shutil
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from stoker.runs.checkpoints import MANIFEST, CheckpointStore
from stoker.runs.files import Damaged, checksum, read_manifest, writing
from stoker.runs.folder import RunFolder, steps_in
from stoker.runs.mirror.head import Saved

# Checkpoints and the model go by their manifests, and the log in pieces. Trackers' files never stop growing.
_NOT_LOOSE = re.compile(
    r"(checkpoints|frozen|model|tensorboard|wandb(?!/run-id$)|metrics\.jsonl|\.lock[^/]*|.*\.partial)(/.*)?"
)
Checksums = dict[str, str]


@dataclass
class Parcel:
    root: Path
    """The links, at their paths in the run folder."""
    log_bytes: int
    loose: list[str]
    """run.json and the other files that no manifest lists."""
    checkpoints: dict[str, tuple[Saved, Checksums]] = field(default_factory=dict)
    """The newest, and then those that it needs."""
    has_checkpoints: bool = False
    """Whether the folder has any, readable or not."""
    model: Checksums = field(default_factory=dict)
    packed_at: float = field(default_factory=time.monotonic)

    @property
    def steps(self) -> int:
        return next((saved.steps for saved, _ in self.checkpoints.values()), 0)

    def discard(self) -> None:
        shutil.rmtree(self.root, ignore_errors=True)


def loose_files(root: Path, within: str = "") -> Iterator[str]:
    for path in sorted((root / within).iterdir()):
        name = path.relative_to(root).as_posix()
        if name == "wandb" or not _NOT_LOOSE.fullmatch(name):
            yield from loose_files(root, name) if path.is_dir() else [name]


def pack(folder: RunFolder, outbox: Path) -> Parcel:
    """Call it while nothing writes a checkpoint or the model."""
    source, store = folder.record.parent, CheckpointStore(folder.checkpoints)
    with writing(outbox):
        outbox.mkdir(exist_ok=True)
        log_bytes = folder.log.stat().st_size if folder.log.exists() else 0
        parcel = Parcel(Path(tempfile.mkdtemp(dir=outbox)), log_bytes, list(loose_files(source)))
        wanted = store.names()[:1]
        parcel.has_checkpoints, last_step = bool(wanted), None
        for name in wanted:
            with contextlib.suppress(Damaged):
                checkpoint = store.open(name, check=False)
                needs, best = checkpoint.manifest["needs"], checkpoint.values["selection"]["best"]
                saved = Saved(
                    steps_in(checkpoint.values), needs, list(checkpoint.frozen), best and best["checkpoint"]
                )
                wanted += [need for need in needs if need not in wanted and not parcel.checkpoints]
                if name == last_step and saved.best and saved.best not in wanted:
                    wanted.append(saved.best)  # should the newest be damaged, the result is in this one
                last_step = last_step or checkpoint.values["history"].get("last_step")
                parcel.checkpoints[name] = saved, _listed(source, f"checkpoints/{name}", MANIFEST)
        with contextlib.suppress(Damaged):
            parcel.model = _listed(source, "model", "stoker.json")
        listed = (path for _, files in parcel.checkpoints.values() for path in files)
        for path in {*parcel.loose, *parcel.model, *listed}:
            if (source / path).exists():  # the upload tells what is missing
                _link(source / path, parcel.root / path)
        parcel.loose = [path for path in parcel.loose if (parcel.root / path).is_file()]
    return parcel


def _listed(root: Path, folder: str, manifest: str) -> Checksums:
    found = read_manifest(root / folder / manifest)
    return {
        **{f"frozen/{name}": digest for name, digest in found.get("frozen", {}).items()},
        **{f"{folder}/{name}": digest for name, digest in found["files"].items()},
        f"{folder}/{manifest}": checksum(root / folder / manifest),
    }


def _link(file: Path, link: Path) -> None:
    link.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(file, link)
    except OSError:  # a file system without hard links
        shutil.copyfile(file, link)
