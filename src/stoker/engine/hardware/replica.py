"""The model as one rank runs it: alone, copied (DDP) or sharded (FSDP2)."""

import contextlib
import copy
import functools
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from stoker.engine.hardware.ranks import Ranks
from stoker.engine.settings import Runtime
from stoker.engine.task import Mean, Step, require_mean
from stoker.nn.compiling import compiled
from stoker.runs.tensors import gathered, is_sharded, local


class _Root(nn.Module):
    """Calls the loss from inside `forward`, so that DDP and FSDP2 see whatever sub-module it uses."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, function: Callable[[Any, Any], Any], batch: Callable[[], Any]) -> Any:
        # The batch comes in a closure, as the wrappers would rebuild its containers.
        result = function(self.model, batch())
        return _Sum(result.total, result.weight) if isinstance(result, Mean) else result


class _Sum(NamedTuple):
    """A `Mean` as a tuple, in which the wrappers find the tensors."""

    total: Tensor | float
    weight: Tensor | float


class Replica:
    def __init__(self, model: nn.Module, device: torch.device, ranks: Ranks, runtime: Runtime) -> None:
        self._ranks = ranks
        self.sharded = runtime.shard and ranks.count > 1
        # Sharding changes a model for good, so it is done to a copy. The user's stays on the host.
        self.model = copy.deepcopy(model) if self.sharded else model
        self._root: Any = _Root(self.model)
        self._wrapped: Any = None
        if self.sharded:
            _shard(self._root, device, ranks.count)
        elif ranks.count > 1:
            # torch 2.13 deprecates broadcast_buffers for an argument that 2.11 lacks.
            with warnings.catch_warnings(action="ignore", category=FutureWarning):
                self._wrapped = nn.parallel.DistributedDataParallel(
                    self._root, find_unused_parameters=True, broadcast_buffers=False
                )
        self._compiled: dict[object, Callable[..., Mean]] | None = {} if runtime.compile else None
        self._options = {"deterministic": runtime.deterministic}  # or inductor picks kernels by timing them

    @contextlib.contextmanager
    def uncompiled(self) -> Iterator[None]:
        kept, self._compiled = self._compiled, None
        try:
            yield
        finally:
            self._compiled = kept

    def loss(self, function: Callable[..., Mean], batch: Any, **step: Step) -> Mean:
        if self._compiled is not None:
            if function not in self._compiled:
                self._compiled[function] = compiled(function, options=dict(self._options))
            function = self._compiled[function]
        if self._ranks.count == 1:
            return require_mean(function(self.model, batch, **step))
        with_step = functools.partial(function, **step)
        return require_mean(_unpack((self._wrapped or self._root)(with_step, lambda: batch)))

    def apply(self, function: Callable[[Any, Any], Any], batch: Any) -> Any:
        """`function(model, batch)`, for evaluation: it bypasses DDP."""
        return _unpack(self._root(function, lambda: batch))

    def passes(self, micro_batches: int) -> int:
        """How many forward passes to make. Each gathers sharded weights, so all ranks make as many."""
        return int(self._ranks.max([micro_batches])[0]) if self.sharded else micro_batches

    def accumulating(self, last: bool) -> contextlib.AbstractContextManager[object]:
        """Around one micro-batch. After the last, gradients are the mean over the ranks."""
        return contextlib.nullcontext() if last or self._wrapped is None else self._wrapped.no_sync()

    def gradients(self, parameters: list[nn.Parameter], dense: bool) -> tuple[list[Tensor], list[Tensor]]:
        """The values of this rank's gradients; and those of them that it counts towards the norm."""
        gradients, counted = [], []
        for parameter in parameters:
            if (gradient := parameter.grad) is None:
                continue
            if gradient.is_sparse:
                parameter.grad = gradient.to_dense() if dense else gradient.coalesce()
                gradient = parameter.grad if dense else parameter.grad._values()
            if self.sharded and not is_sharded(parameter):
                dist.all_reduce(gradient.div_(self._ranks.count))
            gradients.append(local(gradient))
            if self._ranks.first or is_sharded(parameter):
                counted.append(gradients[-1])
        return gradients, counted

    def broadcast_buffers(self, buffers: list[Tensor]) -> None:
        """Give all ranks the first one's buffers, which are those that a checkpoint holds."""
        if self._ranks.count > 1 and buffers:
            torch._C._distributed_c10d._broadcast_coalesced(
                dist.distributed_c10d._get_default_group(), buffers, 1 << 26, 0
            )

    @torch.no_grad()
    def copy_shards_to(self, model: nn.Module) -> None:
        """Update the user's model. Without sharding there is nothing to do, as that is the one trained."""
        if not self.sharded:
            return
        whole, unsharded = model.state_dict(), {}
        for name, tensor in self.model.state_dict().items():
            if is_sharded(tensor):
                whole[name].copy_(gathered(tensor))  # one at a time, as all might not fit on the device
            else:
                unsharded[name] = tensor
        model.load_state_dict(unsharded, strict=False)

    def close(self) -> None:
        if self._wrapped is not None:
            self._wrapped._remove_autograd_hooks()  # or they would fire in the next stage too


def _unpack(result: Any) -> Any:
    return Mean(*result) if isinstance(result, _Sum) else result


def _shard(root: _Root, device: torch.device, ranks: int) -> None:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh(device.type, (ranks,))
    scalars = {parameter for parameter in root.parameters() if parameter.ndim == 0}  # cannot be cut
    for scalar in scalars:
        scalar.data = scalar.data.to(device)
    uses = Counter(parameter for _, parameter in root.named_parameters(remove_duplicate=False))
    for block in _blocks(root):
        if all(uses[parameter] == 1 for parameter in block.parameters()):
            fully_shard(block, mesh=mesh, ignored_params=scalars)
    fully_shard(root, mesh=mesh, ignored_params=scalars, reshard_after_forward=True)


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The repeated layers of a model, each of which is gathered only while it runs."""
    listed = isinstance(module, nn.ModuleList | nn.Sequential)
    for child in module.children():
        callable_layer = type(child).forward is not nn.Module.forward
        composite = any(True for _ in child.children()) and any(True for _ in child.parameters())
        if listed and callable_layer and composite:
            yield child
        else:
            yield from _blocks(child)
