"""Keeping the weights that do not train out of each checkpoint.

The *base* is what the user's script froze and loads again at each start, such as the model under a LoRA
adapter. A resume checks it, and can mend its file from it. Nothing could mend the other frozen weights, such
as those of an earlier stage, so they are stored twice. Weights are told apart by their bytes, as a module's
`after_update` may write to frozen ones.
"""

from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch import Tensor, nn

from stoker.engine.hardware.ranks import Ranks
from stoker.engine.state import TrainState
from stoker.errors import InputError, listing
from stoker.runs.checkpoints import CheckpointStore
from stoker.runs.tensors import HostTensors, local, local_rows

Digests = dict[str, str]


class FrozenWeights:
    def __init__(self, model: nn.Module, store: CheckpointStore, ranks: Ranks) -> None:
        self.base: Digests = {}
        """Known to the first rank only, like all that follows."""
        self._model, self._store, self._ranks = model, store, ranks
        self._checksums: dict[str, str] = {}
        self._first_seen: dict[tuple[int, str], str] = {}
        """The digests of the other weights, by stage and name."""

    def digests(self, names: Iterable[str]) -> Digests:
        weights = self._model.state_dict()
        return {name: _digest(weights[name]) for name in names if name in weights}

    def possible_base(self) -> Digests:
        """Empty unless most of the model is frozen: a small frozen layer may be random, and is restored."""
        weights = self._model.state_dict(keep_vars=True)
        # Under that name, peft keeps the unused first weights of a new head, which are random.
        names = [name for name in _frozen_names(weights) if ".original_module." not in name]
        trained = sum(parameter.numel() for parameter in self._model.parameters() if parameter.requires_grad)
        frozen = sum(parameter.numel() for parameter in {weights[name] for name in names})
        return self.digests(names) if frozen > trained else {}

    def unchanged(self, digests: Digests) -> Digests:
        return {name: now for name, now in self.digests(digests).items() if now == digests[name]}

    def check_base(self, folder: Path, stored: Collection[str]) -> None:
        """`stored` names the weights that the run restores from files other than the base's."""
        unchanged = self.unchanged(self.base)
        if changed := [name for name in self.base if name not in unchanged and name not in stored]:
            raise InputError(
                f"{folder} holds a run on another base model: the checksum differs for {len(changed)} of "
                f"{len(self.base)} frozen weights ({listing(changed, 3)}).\n"
                "Load the same base, or train in a new folder. If those weights are random, seed torch "
                "before you build the model. To go on with the run's own, call "
                f'model.load_state_dict(stoker.read_weights("{folder}")) before fit.'
            )

    def base_file(self) -> dict[str, str]:
        """With its checksum. Empty unless it has been written."""
        name = self._store.frozen.names(self.base, 1)[0]
        return {name: self._checksums[name]} if name in self._checksums else {}

    def adopt(self, record: Mapping[str, Any]) -> None:
        """Go on with the base that a run.json names, and with the files that are there."""
        self.base = dict(record.get("base", {}))
        self.mend()

    def mend(self) -> None:
        """Repair the files that checkpoints need, each from its copy or from the model's base."""
        self._checksums = self._store.frozen_files()
        lost = self._store.frozen.mend(self._checksums)
        if self.base_file().keys() & lost and self.unchanged(self.base) == self.base:
            self._keep(self.base, 1)

    def store(self, state: TrainState) -> tuple[dict[str, str], set[str]]:
        """Write what is not yet in frozen/. Returns the files that a checkpoint needs, and their weights."""
        trained = state.parts["model"].tensors()
        names = _frozen_names(trained)
        if state.is_sharded:
            whole = self._model.state_dict()  # which stays on the host, while a sharded copy trains
            same = {
                name
                for name in names
                if torch.equal(local(trained[name]).cpu(), local_rows(whole[name], trained[name]).cpu())
            }
            names = sorted(set.intersection(*self._ranks.gather(same)))
        return self._ranks.on_first(lambda: self._store_on_first(names, state.stage_index))

    def _store_on_first(self, names: list[str], stage: int) -> tuple[dict[str, str], set[str]]:
        digests = self.digests(names)
        base = dict(digests.items() & self.base.items())
        files = {
            name: own for name, own in self.base_file().items() if (self._store.frozen.path / name).exists()
        }
        if not files and base and base == self.base:
            files = self._keep(base, 1)
        others = {
            name: digest
            for name, digest in digests.items()
            if name not in self.base and self._first_seen.setdefault((stage, name), digest) == digest
        }
        held = {*others, *(base if files else ())}
        return files | (self._keep(others, 2) if others else {}), held

    def _keep(self, digests: Mapping[str, str], copies: int) -> dict[str, str]:
        frozen, weights = self._store.frozen, self._model.state_dict(keep_vars=True)
        names = frozen.names(digests, copies)
        if missing := [name for name in names if not frozen.is_whole(name, self._checksums.get(name))]:
            tensors = HostTensors.of({name: weights[name] for name in sorted(digests)}, borrow=True)
            self._checksums |= {name: frozen.write(name, tensors) for name in missing}
        return {name: self._checksums[name] for name in names}


def _frozen_names(weights: Mapping[str, Tensor]) -> list[str]:
    return [name for name, t in weights.items() if isinstance(t, nn.Parameter) and not t.requires_grad]


def _digest(tensor: Tensor) -> str:
    values = tensor.detach().cpu().contiguous().reshape(-1)
    digest = xxhash.xxh3_64(f"{tensor.dtype}{list(tensor.shape)}".encode())
    digest.update(values.view(torch.uint8).numpy().data)
    return digest.hexdigest()
