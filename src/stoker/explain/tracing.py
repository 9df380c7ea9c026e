"""Finding where numbers first stop being finite, in a forward and a backward pass."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from stoker.engine.task import Mean, as_float


@dataclass(frozen=True)
class Fault:
    module: str | None
    """Its name in the model, which itself has "". None is the loss function's own code."""
    kind: Literal["output", "gradient"]
    detail: str

    def __str__(self) -> str:
        where = (
            "the loss function" if self.module is None else f'"{self.module}"' if self.module else "the model"
        )
        return f"The first {self.kind} that is not finite is that of {where} ({self.detail})."


def _tensors(value: Any) -> list[Tensor]:
    if isinstance(value, Mapping):
        value = list(value.values())
    elif dataclasses.is_dataclass(value):
        value = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in _tensors(item)]
    return [value] if isinstance(value, Tensor) else []


def _finite(tensors: Iterable[Tensor | None]) -> bool:
    return all(bool(tensor.detach().to_dense().isfinite().all()) for tensor in tensors if tensor is not None)


def gradients(mean: Mean, parameters: Sequence[nn.Parameter]) -> list[Tensor | None]:
    """Backpropagate the total, and clear `.grad`. Reentrant checkpointing rules out `autograd.grad`."""
    if isinstance(mean.total, Tensor) and mean.total.requires_grad:
        mean.total.backward()
    found = [None if parameter.grad is None else parameter.grad.to_dense() for parameter in parameters]
    for parameter in parameters:
        parameter.grad = None
    return found


class _Trace:
    def __init__(self) -> None:
        self.outputs: list[Fault] = []
        self.masks: list[Fault] = []
        """Outputs whose only infinities are negative, as a mask has on purpose."""
        self.gradients: list[Fault] = []
        self._running: list[tuple[str | None, bool]] = [(None, True)]
        """The modules under way, the innermost last, and whether the inputs of each were finite."""
        self._owned: set[Any] = set()

    def enter(self, name: str, module: nn.Module, *inputs: Any) -> None:
        self.own(tensors := _tensors(inputs))
        self._running.append((name, _finite(tensors)))

    def leave(self, module: nn.Module, inputs: Any, output: Any) -> None:
        self.own(tensors := _tensors(output))
        name, given_finite = self._running.pop()
        if not _finite(tensors):
            if not given_finite:
                cause = "nor is its input, which comes from the batch or from the caller"
            elif _finite([*module.parameters(recurse=False), *module.buffers(recurse=False)]):
                cause = "its input is finite"
            else:
                cause = "its own weights are not finite"
            masks = all(bool((t.isfinite() | (t == -torch.inf)).all()) for t in map(Tensor.detach, tensors))
            (self.masks if masks else self.outputs).append(
                Fault(name, "output", f"{type(module).__name__}; {cause}")
            )

    def own(self, tensors: Iterable[Tensor]) -> None:
        """The operations behind `tensors` that have no owner yet belong to the module under way."""
        pending = [tensor.grad_fn for tensor in tensors]
        while pending:
            if (node := pending.pop()) is not None and node not in self._owned:
                self._owned.add(node)
                node.register_hook(functools.partial(self._passed_back, self._running[-1][0], node.name()))
                pending += [earlier for earlier, _ in node.next_functions]

    def _passed_back(self, owner: str | None, operation: str, given: Any, received: Any) -> None:
        if not self.gradients and not _finite(given):
            self.gradients.append(Fault(owner, "gradient", f"in {operation}"))


def first_fault(
    model: nn.Module, loss: Callable[[], Mean], parameters: Sequence[nn.Parameter]
) -> Fault | None:
    """None if the loss and its gradients are finite, whatever lies on the way to them."""
    trace = _Trace()
    with contextlib.ExitStack() as hooks:
        for name, module in model.named_modules():
            if not isinstance(module, torch.jit.ScriptModule):  # which takes no hook
                enter = functools.partial(trace.enter, name)
                hooks.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(trace.leave))
        mean = loss()
    if not _finite([torch.tensor([as_float(mean.total), as_float(mean.weight)], dtype=torch.float64)]):
        return (*trace.outputs, *trace.masks, Fault(None, "output", "every module's is finite"))[0]
    trace.own(_tensors(mean))
    if _finite(gradients(mean, parameters)):
        return None
    return (*trace.gradients, Fault(None, "gradient", "in a sum that overflows"))[0]
