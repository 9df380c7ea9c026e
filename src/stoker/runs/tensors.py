"""Named tensors in safetensors files, whole or cut into one shard a rank."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from stoker.errors import InputError
from stoker.runs.files import checksum, sync


@dataclass(frozen=True)
class HostTensors:
    """Copies of tensors in host memory, which training can no longer change."""

    tensors: dict[str, Tensor]
    aliases: dict[str, str] = field(default_factory=dict)
    """Tied weights are stored once: each further name, and the name that holds the values."""
    sharded: list[str] = field(default_factory=list)
    """The names of which this is only one rank's rows."""

    @classmethod
    def of(cls, named: Mapping[str, object], borrow: bool = False) -> "HostTensors":
        """Copy `named`, as given by `state_dict(keep_vars=True)`, where tied weights are one object.

        With `borrow`, what safetensors can write as it lies is not copied: write it before training goes on.
        """
        copies = cls({})
        first_names: dict[int, str] = {}
        storages: dict[int, str] = {}
        for name, tensor in named.items():
            if not isinstance(tensor, Tensor):
                raise InputError(
                    f'The model\'s state "{name}" is a {type(tensor).__name__}. A checkpoint holds only '
                    "tensors: keep it in a buffer, or return a tensor from get_extra_state."
                )
            if (first := first_names.setdefault(id(tensor), name)) != name:
                copies.aliases[name] = first
                continue
            if is_sharded(tensor):
                copies.sharded.append(name)
            values = local(tensor.detach())
            plain = borrow and type(values) is Tensor and values.is_cpu and values.is_contiguous()
            if not (plain and storages.setdefault(values.untyped_storage().data_ptr(), name) == name):
                values = torch.empty(values.shape, dtype=values.dtype).copy_(values)
            copies.tensors[name] = values
        return copies

    def named(self) -> dict[str, Tensor]:
        return self.tensors | {alias: self.tensors[name] for alias, name in self.aliases.items()}

    def write(self, path: Path) -> str:
        """Write the file through to the disk, and return its checksum."""
        layout = json.dumps({"aliases": self.aliases, "sharded": self.sharded})
        path.touch()
        mode = path.stat().st_mode  # safetensors makes its files private, whatever the umask
        save_file(self.tensors, path, metadata={"stoker": layout})
        path.chmod(mode)
        sync(path)
        return checksum(path)


class StoredTensors(Mapping[str, Tensor]):
    """Whole tensors, read one at a time from the files that any number of ranks wrote."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self._files = [safe_open(path, framework="pt") for path in paths]
        layout = json.loads(self._files[0].metadata()["stoker"])
        self._sharded = set(layout["sharded"])
        self._holders = {name: name for name in self._files[0].keys()} | layout["aliases"]  # noqa: SIM118

    def __getitem__(self, name: str) -> Tensor:
        name = self._holders[name]
        if name in self._sharded:
            return torch.cat([file.get_tensor(name) for file in self._files])
        tensor: Tensor = self._files[0].get_tensor(name)
        return tensor

    def __iter__(self) -> Iterator[str]:
        return iter(self._holders)

    def __len__(self) -> int:
        return len(self._holders)


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "to_local")  # a DTensor, whose module takes a second to import


def local(tensor: Tensor) -> Tensor:
    """This rank's rows of a sharded tensor, or all of a plain one."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def local_rows(whole: Tensor, like: Tensor) -> Tensor:
    """The rows of `whole` that this rank holds of `like`."""
    if not hasattr(like, "device_mesh"):
        return whole
    rows_a_rank = -(-len(whole) // like.device_mesh.size())
    start = rows_a_rank * like.device_mesh.get_local_rank()
    return whole[start : start + rows_a_rank]


def gathered(tensor: Tensor) -> Tensor:
    """All of a tensor. For a sharded one this is a collective."""
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
