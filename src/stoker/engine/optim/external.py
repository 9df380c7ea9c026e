"""Any `torch.optim.Optimizer`, built by the function in `Optim(kind=)`."""

import contextlib
import inspect
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from stoker.engine.optim.flattening import flatten, unflatten
from stoker.engine.optim.parameters import roles
from stoker.engine.parts import Part, Values
from stoker.engine.settings import Optim
from stoker.errors import InputError, listing, warn
from stoker.runs.tensors import is_sharded, local, local_rows

Group = dict[str, Any]


class ExternalOptimizer(Part):
    """It gets an fp32 copy of each bf16 weight, whose own rounding would swallow small updates."""

    def __init__(self, model: nn.Module, optim: Optim) -> None:
        named = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self.parameters = list(named.values())
        exact = {n: nn.Parameter(p.detach().float()) for n, p in named.items() if p.dtype == torch.bfloat16}
        self._copies = {name: (named[name], copy) for name, copy in exact.items()}
        self._optimizer = _build(optim, _groups(model, optim, named | exact), named | exact)
        self._peak_lrs = [float(group["lr"]) for group in self._optimizer.param_groups]
        self.has_modes = all(callable(getattr(self._optimizer, name, None)) for name in ("train", "eval"))
        """A schedule-free optimiser evaluates other weights than it trains."""
        if self.has_modes:
            self._optimizer.train()

    @torch.no_grad()
    def step(self, lr_factor: float, divisor: float = 1.0) -> None:
        for group, peak in zip(self._optimizer.param_groups, self._peak_lrs, strict=True):
            lr = peak * lr_factor
            group["lr"] = group["lr"].fill_(lr) if isinstance(group["lr"], Tensor) else lr
        for weight, copy in self._copies.values():
            copy.grad = None if weight.grad is None else weight.grad.float()
        if gradients := [local(p.grad) for p in self._own_parameters() if p.grad is not None]:
            torch._foreach_mul_([g._values() if g.is_sparse else g for g in gradients], 1 / divisor)
        self._optimizer.step()
        for weight, copy in self._copies.values():
            weight.copy_(copy)
            copy.grad = None

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """The way back through `train` rounds, so the weights are restored from copies."""
        weights = [*self.parameters, *(copy for _, copy in self._copies.values())]
        before = [weight.detach().clone() for weight in weights]
        with torch.no_grad():
            self._optimizer.eval()
            for weight, copy in self._copies.values():
                weight.copy_(copy)
        try:
            yield
        finally:
            with torch.no_grad():
                self._optimizer.train()
                for weight, own in zip(weights, before, strict=True):
                    weight.copy_(own)

    def _own_parameters(self) -> list[Tensor]:
        """In the order by which its state_dict numbers them."""
        return [parameter for group in self._optimizer.param_groups for parameter in group["params"]]

    def values(self) -> Values:
        return {"state_dict": flatten(self._optimizer.state_dict(), {}, "state_dict")}

    def tensors(self) -> Mapping[str, Tensor]:
        tensors: dict[str, Tensor] = {f"fp32/{name}": copy for name, (_, copy) in self._copies.items()}
        for parameter, state in self._optimizer.state.items():
            for key, value in state.items() if isinstance(state, dict) else ():
                if is_sharded(value) and value.shape != parameter.shape:
                    raise InputError(
                        f'The optimiser\'s "{key}" has another shape than its parameter, so it cannot be '
                        "stored in shards. Choose another optimiser, or do without shard."
                    )
        flatten(self._optimizer.state_dict(), tensors, "state_dict")
        return tensors

    @torch.no_grad()
    def load(self, values: Values, tensors: Mapping[str, Tensor]) -> None:
        parameters = self._own_parameters()
        stored = unflatten(values["state_dict"], tensors, parameters[0].device)
        states = {parameters[n]: own for n, own in stored["state"].items() if isinstance(n, int)}
        for parameter, state in states.items():
            state.update({key: _sharded_like(parameter, value) for key, value in state.items()})
        self._optimizer.load_state_dict(stored)
        if type(self._optimizer).load_state_dict is torch.optim.Optimizer.load_state_dict:
            self._optimizer.state.update(states)  # torch casts all state to its parameter's dtype
        for name, (_, copy) in self._copies.items():
            local(copy).copy_(local_rows(tensors[f"fp32/{name}"], copy))


def _sharded_like(parameter: Tensor, value: object) -> object:
    if not (is_sharded(parameter) and isinstance(value, Tensor) and value.shape == parameter.shape):
        return value
    sharded = torch.empty_like(parameter, dtype=value.dtype)
    local(sharded).copy_(local_rows(value, parameter))
    return sharded


def _groups(model: nn.Module, optim: Optim, named: Mapping[str, Tensor]) -> list[Group]:
    members = defaultdict[tuple[float, float], list[Tensor]](list)
    for name, role in roles(model, optim).items():
        if name in named:
            members[role.lr, optim.weight_decay if role.decays else 0.0].append(named[name])
    return [{"params": own, "lr": lr, "weight_decay": decay} for (lr, decay), own in members.items()]


def _build(optim: Optim, groups: list[Group], named: Mapping[str, Tensor]) -> Any:
    assert callable(optim.kind)
    optimizer = optim.kind(groups)
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise InputError(f"Optim's kind gave a {type(optimizer).__name__}, and not a torch.optim.Optimizer.")
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    if closure is not None and closure.default is closure.empty:
        raise InputError(f"{type(optimizer).__name__} needs a closure. Choose an optimiser that does not.")
    taken = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    if taken - set(map(id, named.values())):
        raise InputError("Optim's kind has to build its optimiser from the groups that it is given.")
    if left := [name for name, parameter in named.items() if id(parameter) not in taken]:
        raise InputError(
            f"The optimiser leaves out {listing(left)}. Give it all its groups, or freeze those."
        )
    return optimizer


def describe_optimizer(model: nn.Module, optim: Optim) -> dict[str, Any]:
    """Its class and settings. This refuses one whose state cannot be stored."""
    named = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    optimizer = _build(optim, _groups(model, optim, named), named)
    _warn_of_unused_arguments(optimizer)
    flatten(optimizer.state_dict(), {}, "state_dict")
    flatten(_state_after_a_step(model, optim, named), {}, "state_dict")
    groups = {
        str(number): {key: _setting(value) for key, value in group.items() if key != "params"}
        for number, group in enumerate(optimizer.param_groups)
    }
    return {"class": type(optimizer).__qualname__, "groups": groups}


def _warn_of_unused_arguments(optimizer: torch.optim.Optimizer) -> None:
    arguments = inspect.signature(type(optimizer)).parameters
    for name in ("lr", "weight_decay"):
        given, default = optimizer.defaults.get(name), getattr(arguments.get(name), "default", None)
        used = [group.get(name) for group in optimizer.param_groups]
        if isinstance(given, float) and isinstance(default, int | float) and given not in (default, *used):
            warn(
                f"{type(optimizer).__name__}'s {name}={given:g} has no effect, as its groups have Optim's "
                f"{name}. Pass Optim({name}={given:g}) instead."
            )


def _setting(value: object) -> object:
    if isinstance(value, list | tuple):
        return list(map(_setting, value))
    return value.tolist() if hasattr(value, "tolist") else flatten(value, {}, "")


@torch.no_grad()
def _state_after_a_step(model: nn.Module, optim: Optim, named: Mapping[str, Tensor]) -> object:
    """Most state comes into being in the first step, so take one on copies of a few small weights."""
    largest_first = sorted(named, key=lambda name: -named[name].numel())
    few = {named[name].ndim: name for name in largest_first}.values()
    copies = {name: nn.Parameter(named[name].detach().float().clone()) for name in few}
    with contextlib.suppress(Exception):  # it may need sparse gradients, or the model's own parameters
        optimizer = _build(optim, _groups(model, optim, copies), copies)
        getattr(optimizer, "train", lambda: None)()
        for copy in copies.values():
            copy.grad = torch.ones_like(copy)
        optimizer.step()
        return optimizer.state_dict()
    return None
