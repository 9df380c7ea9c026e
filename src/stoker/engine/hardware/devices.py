"""The device and precision that a run computes with."""

import contextlib
import copy
import dataclasses
import os
import sys
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any

import torch
import torch.utils.deterministic
from torch.nn.utils.rnn import PackedSequence

from stoker.engine.settings import Runtime
from stoker.errors import InputError
from stoker.nn.attention import without_cudnn_attention
from stoker.nn.transfers import pinned, to_device

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


@dataclasses.dataclass(frozen=True)
class Device:
    """A runtime's device and precision, with "auto" resolved."""

    where: torch.device
    precision: str

    @classmethod
    def of(cls, runtime: Runtime) -> "Device":
        device = _choose(runtime.device)
        automatic = "bf16" if fast_at_bf16(device) else "fp32"
        return cls(device, automatic if runtime.precision == "auto" else runtime.precision)

    @property
    def name(self) -> str:
        if self.where.type == "cuda":
            return torch.cuda.get_device_name(self.where)
        if self.where.type == "cpu":
            model = torch.cpu.get_capabilities().get("cpu_name") or "CPU"
            return f"{model} ({torch.backends.cpu.get_cpu_capability()})"
        return self.where.type

    def autocast(self) -> contextlib.AbstractContextManager[object]:
        if self.precision == "fp32":
            return contextlib.nullcontext()
        return torch.autocast(self.where.type, dtype=_DTYPES[self.precision])

    def move(self, batch: Any) -> Any:
        """The batch with all its tensors on the device."""
        return batch if self.where.type == "cpu" else _map_tensors(batch, self._move_one)

    def _move_one(self, value: Any) -> Any:
        return to_device(value, self.where) if isinstance(value, torch.Tensor) else value.to(self.where)

    def pin(self, batch: Any) -> Any:
        """The batch in pinned memory, for an asynchronous copy to a GPU."""
        return _map_tensors(batch, pinned) if self.where.type == "cuda" else batch

    def peak_memory_bytes(self) -> int | None:
        if self.where.type == "cuda":
            return torch.cuda.max_memory_allocated(self.where)
        if sys.platform == "win32":
            return None
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _choose(name: str) -> torch.device:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    present = [accelerator.type, "cpu"] if accelerator else ["cpu"]
    kind, _, index = (present[0] if name == "auto" else name).partition(":")
    if kind not in present or not (index or "0").isdecimal():
        raise InputError(f'There is no device "{name}" here. This machine has: {", ".join(present)}.')
    if kind != "cuda":
        return torch.device(kind)
    number = int(index or os.environ.get("LOCAL_RANK") or torch.cuda.current_device())
    if number >= torch.cuda.device_count():
        raise InputError(f"There is no GPU {number}: this machine has {torch.cuda.device_count()}.")
    return torch.device(kind, number)


def fast_at_bf16(device: torch.device) -> bool:
    """Whether there are bf16 matrix instructions. Emulated, bf16 is far slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    features = torch.cpu.get_capabilities() if device.type == "cpu" else {}
    return bool(features.get("avx512_bf16") or features.get("amx_bf16"))


def _map_tensors(value: Any, change: Callable[[Any], Any]) -> Any:
    """`change` also gets any other object with a `to` method."""
    if isinstance(value, PackedSequence):  # whose batch sizes have to stay on the host
        return change(value)
    if isinstance(value, MutableMapping):
        moved = copy.copy(value)
        for key, item in value.items():  # not `update`, which the outputs of transformers refuse
            moved[key] = _map_tensors(item, change)
        return moved
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return type(value)(*(_map_tensors(item, change) for item in value))
    if isinstance(value, list | tuple):
        return type(value)(_map_tensors(item, change) for item in value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        duplicate = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(duplicate, field.name, _map_tensors(getattr(value, field.name), change))
        return duplicate
    return change(value) if hasattr(value, "to") else value


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    phrases = ("out of memory", "can't allocate memory", "not enough memory")
    return isinstance(error, RuntimeError) and any(phrase in str(error) for phrase in phrases)


def lacks_deterministic_kernel(error: BaseException) -> bool:
    return isinstance(error, RuntimeError) and "deterministic implementation" in str(error)


def enforce_deterministic_kernels(enforce: bool) -> None:
    """For a training step. With warn_only, torch keeps its nondeterministic attention backward."""
    torch._C._set_deterministic_algorithms(True, warn_only=not enforce)


@contextlib.contextmanager
def kernels(device: torch.device, deterministic: bool) -> Iterator[None]:
    """Choose repeatable kernels, which CPUs need too: the gradient of `x[index]` adds in any order."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
    with without_cudnn_attention(), _repeatable_kernels() if deterministic else contextlib.nullcontext():
        yield


@contextlib.contextmanager
def _repeatable_kernels() -> Iterator[None]:
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    options: Any = torch.utils.deterministic
    mode, fill = torch.get_deterministic_debug_mode(), options.fill_uninitialized_memory
    benchmark = torch.backends.cudnn.benchmark
    torch.set_deterministic_debug_mode("warn")
    options.fill_uninitialized_memory = False
    torch.backends.cudnn.benchmark = False
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(mode)
        options.fill_uninitialized_memory = fill
        torch.backends.cudnn.benchmark = benchmark
