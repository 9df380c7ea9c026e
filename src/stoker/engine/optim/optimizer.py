"""AdamW, SGD and Muon over named parameters.

The state is made up front and keyed by name, so a checkpoint of it is plain tensors, whichever
parameters have had a gradient and however they are sharded. AdamW is torch's fused kernel.

bf16 weights are updated in fp32. What rounding them takes off is kept as their "residual" and added back
at the next step, so that small updates add up as they would in an fp32 copy.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from stoker.engine.optim.muon import orthogonalize
from stoker.engine.optim.parameters import Role, roles
from stoker.engine.parts import Part, Values
from stoker.engine.settings import Optim
from stoker.runs.tensors import gathered, is_sharded, local, local_rows


@dataclass(frozen=True)
class _Slot:
    name: str
    parameter: nn.Parameter
    state: dict[str, Tensor]


@dataclass(frozen=True)
class _Lists:
    """What the fused kernel takes for some slots."""

    weights: list[Tensor]
    means: list[Tensor]
    squares: list[Tensor]
    steps: list[Tensor]

    @classmethod
    def of(cls, slots: list[_Slot], weights: list[Tensor]) -> "_Lists":
        means, squares = ([_real(local(slot.state[name])) for slot in slots] for name in ("mean", "square"))
        return cls(weights, means, squares, [slot.state["step"] for slot in slots])


class Optimizer(Part):
    def __init__(self, model: nn.Module, optim: Optim, fast_bf16: bool) -> None:
        self._optim = optim
        self._newton_schulz_dtype = torch.bfloat16 if fast_bf16 else torch.float32
        self._groups: dict[tuple[Role, torch.dtype], list[_Slot]] = defaultdict(list)
        named = dict(model.named_parameters())
        for name, role in roles(model, optim).items():
            parameter = named[name]
            if torch.empty_like(parameter, device="meta").stride() != parameter.stride():
                # The fused kernel reads a parameter, its gradient and its state as one layout.
                parameter.data = parameter.data.contiguous()
            self._groups[role, parameter.dtype].append(_Slot(name, parameter, self._fresh(parameter, role)))
        # The step counts are views of one tensor, so that one operation advances them all.
        counted = [slot for slots in self._groups.values() for slot in slots if "mean" in slot.state]
        device = counted[0].parameter.device if counted else None
        self._counts = torch.zeros(len(counted), dtype=torch.float32, device=device)
        self._ones, self._divisor = torch.ones_like(self._counts), self._counts.new_ones(())
        for slot, count in zip(counted, self._counts, strict=True):
            slot.state["step"] = count
        self._fuses = self._counts.is_cpu or self._counts.is_cuda
        # Gathering the kernel's lists anew would be a twentieth of a small model's step.
        self._plain = {
            key: _Lists.of(slots, [slot.parameter for slot in slots])
            for key, slots in self._groups.items()
            if "mean" in slots[0].state
            and key[1] in (torch.float32, torch.float64)
            and not any(is_sharded(slot.parameter) for slot in slots)
        }
        self._used = False
        self.parameters = [slot.parameter for slots in self._groups.values() for slot in slots]

    def _fresh(self, parameter: nn.Parameter, role: Role) -> dict[str, Tensor]:
        rounded = parameter.dtype == torch.bfloat16
        names = ["momentum"] if self._optim.kind == "sgd" or role.orthogonalized else ["mean", "square"]
        dtype = torch.float32 if rounded else parameter.dtype
        return {name: torch.zeros_like(parameter, dtype=dtype) for name in names + ["residual"] * rounded}

    @torch.no_grad()
    def step(self, lr_factor: float, divisor: float = 1.0) -> None:
        """Update by the gradients over `divisor`. A parameter without one does not decay either."""
        self._used = True
        complete = all(parameter.grad is not None for parameter in self.parameters)
        if complete:
            self._counts.add_(self._ones)
        # The fused kernel can divide as it reads, which saves a pass over all gradients.
        scale = self._divisor.fill_(divisor) if self._fuses and 1e-30 < divisor < 1e30 else None
        for (role, dtype), group in self._groups.items():
            lr, gradients = role.lr * lr_factor, [g for s in group if (g := s.parameter.grad) is not None]
            if complete and scale is not None and (lists := self._plain.get((role, dtype))) is not None:
                self._adamw(role, lists, gradients, lr, scale)
                continue
            if not (slots := [slot for slot in group if slot.parameter.grad is not None]):
                continue
            if not complete and "step" in slots[0].state:
                torch._foreach_add_([slot.state["step"] for slot in slots], 1)
            if dtype != torch.bfloat16:
                self._update(role, slots, [slot.parameter for slot in slots], gradients, lr, divisor, scale)
                continue
            for slot, gradient in zip(slots, gradients, strict=True):  # one fp32 gradient at a time
                exact = slot.state["residual"].add_(slot.parameter)
                self._update(role, [slot], [exact], [gradient.float()], lr, divisor, scale)
                exact.sub_(slot.parameter.copy_(exact)).nan_to_num_(0)  # a weight may be infinite on purpose

    def _update(
        self,
        role: Role,
        slots: list[_Slot],
        whole_weights: Sequence[Tensor],
        whole_gradients: list[Tensor],
        lr: float,
        divisor: float,
        scale: Tensor | None,
    ) -> None:
        decay = self._optim.weight_decay if role.decays else 0.0
        weights = [_real(local(weight)) for weight in whole_weights]
        gradients = [_real(local(gradient)) for gradient in whole_gradients]
        is_adamw = "step" in slots[0].state
        if scale is None or not is_adamw:
            torch._foreach_mul_(gradients, 1 / divisor)
        if is_adamw:
            self._adamw(role, _Lists.of(slots, weights), gradients, lr, scale)
            return
        if decay:
            torch._foreach_mul_(weights, 1 - lr * decay)
        directions = (
            self._muon(slots, whole_gradients) if role.orthogonalized else self._sgd(slots, gradients)
        )
        torch._foreach_add_(weights, directions, alpha=-lr)

    def _adamw(
        self, role: Role, lists: _Lists, gradients: list[Tensor], lr: float, scale: Tensor | None
    ) -> None:
        # The public torch.optim.adamw.adamw gives the same bits, but adds a tenth to a small model's step.
        torch._fused_adamw_(
            lists.weights,
            gradients,
            lists.means,
            lists.squares,
            [],
            lists.steps,
            lr=lr,
            beta1=self._optim.betas[0],
            beta2=self._optim.betas[1],
            weight_decay=self._optim.weight_decay if role.decays else 0.0,
            eps=self._optim.eps,
            amsgrad=False,
            maximize=False,
            grad_scale=scale,
        )

    def _sgd(self, slots: list[_Slot], gradients: list[Tensor]) -> list[Tensor]:
        velocities = [_real(local(slot.state["momentum"])) for slot in slots]
        torch._foreach_mul_(velocities, 0.9 if self._optim.momentum is None else self._optim.momentum)
        torch._foreach_add_(velocities, gradients)
        return velocities

    def _muon(self, slots: list[_Slot], gradients: list[Tensor]) -> list[Tensor]:
        momentum = 0.95 if self._optim.momentum is None else self._optim.momentum
        directions = []
        for slot, gradient in zip(slots, gradients, strict=True):
            average = slot.state["momentum"]
            average.lerp_(gradient, 1 - momentum)
            matrix = gathered(gradient.lerp(average, momentum)).flatten(1)
            # Scaled to the size of a typical AdamW update, so that one learning rate serves both.
            direction = orthogonalize(matrix.to(self._newton_schulz_dtype)).to(gradient.dtype)
            direction = direction.reshape(gradient.shape) * (0.2 * math.sqrt(max(matrix.shape)))
            directions.append(local_rows(direction, slot.parameter))
        return directions

    def _state(self) -> dict[str, Tensor]:
        slots = (slot for group in self._groups.values() for slot in group)
        return {f"{slot.name}/{key}": tensor for slot in slots for key, tensor in slot.state.items()}

    def tensors(self) -> Mapping[str, Tensor]:
        """Empty before the first step, when all are zero."""
        return self._state() if self._used else {}

    @torch.no_grad()
    def load(self, values: Values, tensors: Mapping[str, Tensor]) -> None:
        """Take whole tensors, whatever the sharding."""
        self._used = bool(tensors)
        for name, tensor in self._state().items():
            if tensors and (name in tensors or not name.endswith("/residual")):  # which format 1 lacks
                local(tensor).copy_(local_rows(tensors[name], tensor))
            else:
                local(tensor).zero_()


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor
