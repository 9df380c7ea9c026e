"""Which parameters a stage trains, at what learning rate, and which of them decay."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import nn

from stoker.engine.settings import Optim
from stoker.engine.task import Stage, Task
from stoker.errors import InputError, suggest

_EMBEDDINGS = (nn.Embedding, nn.EmbeddingBag)
_NORMS = (nn.LayerNorm, nn.RMSNorm, nn.GroupNorm)


@dataclass(frozen=True)
class Role:
    """How the optimiser treats one parameter."""

    lr: float
    decays: bool
    orthogonalized: bool


def within(name: str, part: str) -> bool:
    return not part or name == part or name.startswith(part + ".")


def check_stage(model: nn.Module, stage: Stage, tasks: Mapping[str, Task]) -> None:
    """Refuse a misspelt part, and a stage that would change nothing. Derived tasks may not be known yet."""
    known = [name for name, _ in model.named_modules(remove_duplicate=False) if name]
    known += [name for name, _ in model.named_parameters(remove_duplicate=False)]
    rates = [
        *stage.optim.rates,
        *(part for task in tasks.values() if task.optim for part in task.optim.rates),
    ]
    chosen = [stage.trained_names({name: task}) for name, task in tasks.items()] or [stage.trained_names({})]
    for part in [*(part for parts in chosen for part in parts or ()), *rates]:
        if part not in known:
            raise InputError(f'Stage "{stage.name}": the model has no part "{part}". {suggest(part, known)}')
    trained = _trained(model, stage.trained_names(tasks))
    if not all(_trained(model, parts) for parts in chosen):
        raise InputError(f'Stage "{stage.name}" has no parameter to train: all are frozen or left out.')
    if any(nn.parameter.is_lazy(parameter) for parameter in model.parameters()):
        raise InputError("The model has lazy layers with no shape yet. Run one batch through it before fit.")
    for name, tensor in model.state_dict().items():
        if isinstance(tensor, torch.Tensor) and tensor.layout != torch.strided:
            raise InputError(
                f'"{name}" is a sparse tensor, which a checkpoint cannot hold. '
                "Register it with persistent=False."
            )
    if any(parameter.dtype == torch.float16 for parameter in trained):
        raise InputError(
            "The model's weights are fp16, which one update can make infinite. Call model.float() first; "
            'Runtime(precision="fp16") still computes in fp16.'
        )


def _trained(model: nn.Module, parts: Iterable[str] | None) -> set[nn.Parameter]:
    named = model.named_parameters(remove_duplicate=False)
    chosen = [""] if parts is None else list(parts)
    return {p for name, p in named if p.requires_grad and any(within(name, part) for part in chosen)}


@contextlib.contextmanager
def only_training(model: nn.Module, parts: list[str] | None) -> Iterator[list[str]]:
    """Freeze all but `parts`, and give the names of what that froze. What the user froze stays frozen."""
    trained = _trained(model, parts)
    frozen = {name: p for name, p in model.named_parameters() if p.requires_grad and p not in trained}
    for parameter in frozen.values():
        parameter.requires_grad_(False)
    model.zero_grad()
    try:
        yield list(frozen)
    finally:
        model.zero_grad()
        for parameter in frozen.values():
            parameter.requires_grad_(True)


def roles(model: nn.Module, optim: Optim) -> dict[str, Role]:
    """The role of each parameter that trains, by its module's type and its own shape."""
    undecayed: set[nn.Parameter] = set()
    last_matrix = None
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False):
            vector = sum(size > 1 for size in parameter.shape) < 2 and not name.endswith("weight")
            if isinstance(module, _EMBEDDINGS + _NORMS) or parameter.ndim < 2 or vector:
                undecayed.add(parameter)
            else:
                last_matrix = parameter
    rates: dict[nn.Parameter, float] = {}
    for part in sorted(optim.rates, key=len):
        rates.update(dict.fromkeys(_trained(model, [part]), float(optim.rates[part])))
    return {
        name: Role(
            lr=rates.get(parameter, float(optim.lr)),
            decays=parameter not in undecayed,
            # Muon is for hidden layers. The last matrix is taken to be the output layer.
            orthogonalized=optim.kind == "muon"
            and parameter not in undecayed
            and parameter is not last_matrix,
        )
        for name, parameter in model.named_parameters()
        if parameter.requires_grad
    }
