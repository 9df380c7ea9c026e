"""Which rows a model and its ancestors trained on, so that none is scored on them.

The rows' keys lie in the run folder. They would let anybody test whether a row was in the training data,
so the model folder, which gets published, tells only which part of the range of keys was never trained on.
"""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import safetensors.numpy
import xxhash

from stoker.errors import InputError
from stoker.kit.holdout import Keys, Mask, quantile_of
from stoker.runs.files import read_json, replacing, write_json
from stoker.runs.folder import RunFolder
from stoker.runs.mirror.reader import fetched

_IN_MODEL = "untrained.json"


@dataclass(frozen=True)
class Trained:
    """The keys of one kind, such as texts or groups, that one run trained on."""

    keys: Keys
    listed_below: float = 1.0
    """The list is complete up to this quantile of the keys' range. Of the rest, nothing is known."""

    def untrained_below(self) -> float:
        lowest = float(quantile_of(self.keys).min(initial=self.listed_below))
        return math.floor(lowest * 1000) / 1000  # rounded, or it would be a row's key


Generation = Mapping[str, Trained]
"""What one run trained on, by the kind of key. A run that recorded nothing has no kinds."""


@dataclass(frozen=True)
class Lineage:
    """What a run and its ancestors trained on. Its methods take rows as their keys, by kind."""

    generations: tuple[Generation, ...] = ()
    """The oldest first."""

    @property
    def kinds(self) -> list[str]:
        return sorted({kind for generation in self.generations for kind in generation})

    @property
    def digest(self) -> str:
        """For the key of a cache entry."""
        digest = xxhash.xxh3_64(json.dumps(self._bounds()).encode())
        for keys in self._arrays().values():
            digest.update(keys.data)
        return digest.hexdigest()

    def trained_on(self, keys: Mapping[str, Keys]) -> Mask:
        """The rows that are known to have been trained on."""
        found = np.zeros(len(next(iter(keys.values()))), bool)
        for generation in self.generations:
            for kind in generation.keys() & keys.keys():
                found |= np.isin(keys[kind], generation[kind].keys)
        return found

    def unseen(self, keys: Mapping[str, Keys]) -> Mask:
        """The rows that are known not to have been trained on."""
        unseen = ~self.trained_on(keys)
        for generation in self.generations:
            known = np.zeros(len(unseen), bool)
            for kind in generation.keys() & keys.keys():
                known |= quantile_of(keys[kind]) <= generation[kind].listed_below
            unseen &= known
        return unseen

    def write(self, run: RunFolder) -> None:
        arrays = {name: np.unique(keys) for name, keys in self._arrays().items()}
        with replacing(run.trained_rows, durable=True) as partial:
            safetensors.numpy.save_file(arrays, partial, {"listed_below": json.dumps(self._bounds())})

    def write_for_model(self, folder: Path) -> None:
        bounds = [{kind: own.untrained_below() for kind, own in each.items()} for each in self.generations]
        write_json(folder / _IN_MODEL, {"untrained_below": bounds})

    def _bounds(self) -> list[dict[str, float]]:
        return [{kind: own.listed_below for kind, own in each.items()} for each in self.generations]

    def _arrays(self) -> dict[str, Keys]:
        return {
            f"{number}/{kind}": np.ascontiguousarray(own.keys)
            for number, generation in enumerate(self.generations)
            for kind, own in generation.items()
        }


def run_of(path: Path) -> RunFolder:
    """The run whose model or checkpoint `path` is, or else `path` itself."""
    own = RunFolder(path := fetched(path, "records").expanduser().resolve())
    runs = () if own.record.exists() else map(RunFolder, path.parents[:2])
    return next((run for run in runs if path == run.model or path.parent == run.checkpoints), own)


def lineage_of(path: Path) -> Lineage:
    """The lineage of a run folder, or of a model or checkpoint folder, inside its run or not."""
    path = fetched(path, "records")
    if (run := run_of(path)).trained_rows.exists():
        return _of_run(run)
    for file in (RunFolder(path).path / _IN_MODEL, RunFolder(path).model / _IN_MODEL):
        if file.exists():
            none, bounds = np.empty(0, np.int64), read_json(file)["untrained_below"]
            return Lineage(tuple({kind: Trained(none, below) for kind, below in b.items()} for b in bounds))
    return Lineage(({},))


def _of_run(run: RunFolder) -> Lineage:
    try:
        with safetensors.safe_open(run.trained_rows, "numpy") as file:
            return Lineage(
                tuple(
                    {kind: Trained(file.get_tensor(f"{n}/{kind}"), below) for kind, below in bounds.items()}
                    for n, bounds in enumerate(json.loads(file.metadata()["listed_below"]))
                )
            )
    except (OSError, safetensors.SafetensorError) as error:
        raise InputError(f"{run.trained_rows} cannot be read ({error}). Restore it, or delete it.") from error
