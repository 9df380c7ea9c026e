"""model/: the weights and whatever else prediction needs, movable on its own."""

import contextlib
import itertools
import os
import shutil
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from stoker.errors import InputError, warn
from stoker.runs import checkpoints, frozen
from stoker.runs.files import Damaged, checksum, read_json, sync, verify, write_manifest, writing
from stoker.runs.mirror.reader import fetched_run
from stoker.runs.tensors import HostTensors, StoredTensors
from stoker.version import __version__

MANIFEST = "stoker.json"
WEIGHTS = "model.safetensors"


@dataclass(frozen=True)
class ModelFolder:
    path: Path
    recipe: str | None
    trusted: bool = False
    """Whether code that the folder holds or names may run."""

    def weights(self) -> Mapping[str, Tensor]:
        return StoredTensors([self.path / WEIGHTS])


@contextlib.contextmanager
def staging(path: Path) -> Iterator[Path]:
    """An empty folder in which to gather the files of the model folder `path`."""
    partial = path.with_name(f".{path.name}.partial")
    with writing(partial):
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir()
    try:
        yield partial
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def commit(
    staged: Path, path: Path, weights: HostTensors, recipe: str | None, base: Mapping[str, str] | None = None
) -> None:
    """Move the files in one by one, which spares the user's own, and the manifest last.

    `base` is the file in frozen/ that has the weights which an adapter's model leaves out.
    """
    with writing(path):
        weights.write(staged / WEIGHTS)
        files, own = {}, _listed_in(path)
        for file in sorted(file for file in staged.rglob("*") if file.is_file()):
            name = file.relative_to(staged).as_posix()
            sync(file)
            files[name] = checksum(file)
            if name not in own and (path / name).is_file() and checksum(path / name) != files[name]:
                _set_aside(path / name)
            (path / name).parent.mkdir(parents=True, exist_ok=True)
            file.replace(path / name)
        facts = {"recipe": recipe, "stoker": __version__, **({"frozen": base} if base else {})}
        write_manifest(path / MANIFEST, facts, files)


def _listed_in(path: Path) -> Collection[str]:
    try:
        return list(read_json(path / MANIFEST).get("files", ()))
    except Damaged:
        return ()


def _set_aside(file: Path) -> None:
    names = (file.with_name(f"{file.name}.yours{number or ''}") for number in itertools.count())
    kept = file.rename(next(name for name in names if not name.exists()))
    warn(f"The model needs the name {file}, so your file of that name is now {kept.name}.")


def open_model(path: str | os.PathLike[str]) -> ModelFolder:
    """Verify the model of a run folder, or a model folder itself."""
    run = fetched_run(path, "model")
    for folder in (run.path, run.model):
        if (folder / MANIFEST).exists():
            try:
                return ModelFolder(folder, verify(folder / MANIFEST)["recipe"])
            except Damaged as error:
                raise Damaged(
                    f"{error}. Copy the model again, or resume its run, which writes it anew."
                ) from None
    if run.record.exists():
        raise InputError(f"{run.name} has no model yet, as the run has not finished. Resume it first.")
    cause = f"it has no {MANIFEST}" if run.path.exists() else "it does not exist"
    raise InputError(f"{run.name} is not a run or model folder: {cause}.")


def read_weights(path: str | os.PathLike[str]) -> dict[str, Tensor]:
    """The verified weights of a model folder, a checkpoint, or a run.

    An unfinished run gives the best weights of its stage if that selects, and else its newest.
    The result suits `model.load_state_dict`.
    """
    run = fetched_run(path, "weights")
    if (run.path / checkpoints.MANIFEST).exists():
        return _weights_of(checkpoints.CheckpointStore(run.path.parent).open(run.path.name))
    store = checkpoints.CheckpointStore(run.checkpoints)
    names = []
    for name in store.names():
        with contextlib.suppress(Damaged):
            names.append(_selected(store.open(name, check=False)))
        names.append(name)
    for name in dict.fromkeys(names):
        try:
            return _weights_of(store.open(name))
        except Damaged as error:
            warn(f"{error}. Trying other weights.")
        if (run.read_summary() or {}).get("status") == "finished":
            with contextlib.suppress(Damaged):
                if verify(run.model / MANIFEST)["recipe"] is None:  # a recipe may keep only a part
                    return _base_beside(run.model) | dict(StoredTensors([run.model / WEIGHTS]))
    model = open_model(path)
    return _base_beside(model.path) | dict(model.weights())


def _base_beside(model: Path) -> dict[str, Tensor]:
    """Empty unless this is an adapter's model folder, and is still in its run with the base's file."""
    store = frozen.FrozenStore(model.absolute().parent / frozen.FOLDER)
    files = read_json(model / MANIFEST).get("frozen", {}) if store.path.exists() else {}
    store.verify(files)
    return {name: tensor for path in store.paths(files) for name, tensor in StoredTensors([path]).items()}


def _weights_of(checkpoint: checkpoints.Checkpoint) -> dict[str, Tensor]:
    """With the average of those weights that have one, as that is what was evaluated."""
    weights, averages = dict(checkpoint.tensors("model")), checkpoint.tensors("average")
    return weights | {name: average.to(weights[name].dtype) for name, average in averages.items()}


def _selected(checkpoint: checkpoints.Checkpoint) -> str:
    state = checkpoint.values
    best, compared = state["selection"]["best"], state["position"]["evaluated_at"]
    # A run's untrained weights count as the best only once a later evaluation has failed to beat them.
    if best and (compared or state["history"]["finished"]):
        return str(best["checkpoint"])
    return checkpoint.path.name
