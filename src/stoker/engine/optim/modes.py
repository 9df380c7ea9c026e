"""Which modules are in train mode, and which of them then couple the rows of a batch."""

import contextlib
import re
from collections.abc import Iterator

from torch import nn

from stoker.engine.optim.parameters import within

BATCH_NORM = nn.modules.batchnorm._BatchNorm
_DROPOUT = nn.modules.dropout._DropoutNd
_DROPOUT_RATE = re.compile(r"dropout|layerdrop")
# On the module, so that it reaches a sharded copy, and a later `fit` of the model that this one left in eval.
_STAYS_IN_EVAL = "_stoker_stays_in_eval"


@contextlib.contextmanager
def keeping_users_modes(model: nn.Module) -> Iterator[None]:
    """Note the layers that the user put in eval mode. If the run ends early, give all modes back."""
    modes = {module: module.training for module in model.modules()}
    if any(modes.values()):  # a model that is wholly in eval mode was loaded or scored, which tells nothing
        chosen = set(_put_in_eval(model, parent_trains=False))
        for module in modes:
            if isinstance(module, BATCH_NORM | _DROPOUT):
                setattr(module, _STAYS_IN_EVAL, module in chosen)
    try:
        yield
    except BaseException:
        for module, training in modes.items():
            module.training = training
        raise


def _put_in_eval(module: nn.Module, parent_trains: bool) -> Iterator[nn.Module]:
    library = type(module).__module__.partition(".")[0]
    if not module.training and (hasattr(module, "from_pretrained") or library == "transformers"):
        return  # it came in eval mode
    if not module.training and isinstance(module, BATCH_NORM | _DROPOUT if parent_trains else BATCH_NORM):
        yield module
    for child in module.children():
        yield from _put_in_eval(child, module.training)


def set_train_mode(model: nn.Module, parts: list[str] | None) -> None:
    """A module trains if a parameter in it does. One without parameters follows its parent."""
    model.train()
    _set_mode(model, "", [""] if parts is None else parts, parent_trains=True)


def _set_mode(module: nn.Module, name: str, parts: list[str], parent_trains: bool) -> None:
    learning = [parameter.requires_grad for parameter in module.parameters()]
    trains = any(learning) if learning else parent_trains and any(within(name, part) for part in parts)
    if not trains or getattr(module, _STAYS_IN_EVAL, False):
        module.eval()
        for inner in filter(_needs_train_mode, module.modules()):
            inner.training = True
        return
    for child_name, child in module.named_children():
        _set_mode(child, f"{name}.{child_name}".lstrip("."), parts, module.training)


def _needs_train_mode(module: nn.Module) -> bool:
    """cuDNN's RNN backward and Hugging Face's gradient checkpointing work only in train mode."""
    checkpointing = (m for m in module.modules() if getattr(m, "gradient_checkpointing", False))
    innermost = getattr(module, "gradient_checkpointing", False) and [*checkpointing] == [module]
    return isinstance(module, nn.RNNBase) or bool(innermost)


@contextlib.contextmanager
def training(model: nn.Module, parts: list[str] | None) -> Iterator[None]:
    """Set train mode for `parts`. A frozen module that has to be in train mode too gets a dropout of 0."""
    frozen = (m for m in model.modules() if not any(p.requires_grad for p in m.parameters()))
    dropouts = [
        (module, name, rate)
        for module in filter(_needs_train_mode, frozen)
        for name, rate in vars(module).items()
        if isinstance(rate, float) and _DROPOUT_RATE.search(name)
    ]
    for module, name, _ in dropouts:
        setattr(module, name, 0.0)
    set_train_mode(model, parts)
    try:
        yield
    finally:
        for module, name, rate in dropouts:
            setattr(module, name, rate)


def coupling_layers(model: nn.Module) -> list[nn.Module]:
    """The BatchNorm layers that, in their present mode, normalise by the statistics of the batch."""
    layers = (module for module in model.modules() if isinstance(module, BATCH_NORM))
    return [layer for layer in layers if layer.training or layer.running_mean is None]
