"""The sum and the weight behind a model's own loss, found by watching its forward pass.

A model returns a mean, and does not say over what. So torch's loss functions are intercepted, and if the
model returns the very tensor that one of them gave, its weight is known. The logits of a language model are
put off until something reads them. If that is cross-entropy, they are computed in chunks.
"""

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from stoker.engine.task import Mean
from stoker.nn.chunked_loss import IGNORED, chunked_cross_entropy

_BY_CLASS = (F.cross_entropy, F.nll_loss)
_BY_VALUE = (F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss)
_BINARY = (F.binary_cross_entropy, F.binary_cross_entropy_with_logits)
_LOSSES = {*_BY_CLASS, *_BY_VALUE, *_BINARY}
_READ_NO_VALUE = {
    Tensor.size,
    Tensor.dim,
    *(getattr(Tensor, n).__get__ for n in ("shape", "device", "dtype")),
}
_RESHAPING = (Tensor.view, Tensor.reshape, Tensor.contiguous)
_BY_ELEMENT = (Tensor.float, Tensor.mul, Tensor.div, Tensor.add, torch.tanh)


@dataclass(frozen=True)
class Weighed:
    loss: Mean
    accuracy: Mean | None = None
    """Without gradients, and where each target is one class."""


@dataclass(frozen=True)
class _Logits:
    """Not yet computed."""

    states: Tensor
    weight: Tensor
    bias: Tensor | None = None
    steps: tuple[tuple[Callable[..., Tensor], tuple[Any, ...]], ...] = ()

    def finish(self, products: Tensor) -> Tensor:
        return functools.reduce(lambda x, step: step[0](x, *step[1]), self.steps, products)

    def of(self, states: Tensor) -> Tensor:
        return self.finish(F.linear(states, self.weight, self.bias))

    @functools.cached_property
    def whole(self) -> Tensor:
        return self.of(self.states)


class Watcher(TorchFunctionMode):
    def __init__(self, head: Tensor | None = None, most_labels: int = 0) -> None:
        """`head` is the weight that gives logits to put off. The host knows a bound on their labels."""
        super().__init__()
        self._head, self._most_labels = head, most_labels
        self._seen: list[tuple[Tensor, int, Weighed]] = []
        self._put_off: dict[int, tuple[Tensor, _Logits]] = {}

    def weighed(self, loss: Tensor) -> Weighed | None:
        """None if this is not one of the means, or if something was added to it in place."""
        for mean, version, weighed in self._seen:
            if mean is loss and mean._version == version:
                return weighed
        return None

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._head is not None and function is F.linear and not kwargs and args[1] is self._head:
            return self._placeholder(_Logits(*tree_map_only(Tensor, self._computed, args)))
        if self._put_off and function not in _READ_NO_VALUE:
            if (result := self._without_values(function, args, kwargs)) is not None:
                return result
            args, kwargs = tree_map_only(Tensor, self._computed, (args, kwargs))
        if function in _LOSSES and (weight := _weight(function, *args, **kwargs)) is not None:
            total = function(*args, **kwargs | {"reduction": "sum"})
            return self._mean(Weighed(Mean(total, weight), _accuracy(function, *args, **kwargs)))
        return function(*args, **kwargs)

    def _mean(self, weighed: Weighed) -> Tensor:
        mean = weighed.loss.total / weighed.loss.weight
        assert isinstance(mean, Tensor)
        self._seen.append((mean, mean._version, weighed))
        return mean

    def _placeholder(self, logits: _Logits) -> Tensor:
        with torch.no_grad():
            kind = logits.of(logits.states.flatten(0, -2)[:0])
        placeholder = kind.new_full((), torch.nan).expand(*logits.states.shape[:-1], len(logits.weight))
        self._put_off[id(placeholder)] = placeholder, logits
        return placeholder

    def _computed(self, tensor: Tensor) -> Tensor:
        return self._put_off[id(tensor)][1].whole if id(tensor) in self._put_off else tensor

    def _without_values(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
        """The result, if the first argument is logits that are put off, and can stay so."""
        if not args or id(args[0]) not in self._put_off:
            return None
        (placeholder, logits), rest = self._put_off[id(args[0])], tuple(args[1:])
        if "whole" in vars(logits):  # and so they may have been changed in place
            return None
        if function is F.cross_entropy and _is_plain(placeholder, *rest, **kwargs):
            return self._mean(self._in_chunks(logits, rest[0]))
        if function in _RESHAPING and not kwargs and all(isinstance(size, int) for size in rest):
            *leading, classes = placeholder.reshape(rest or placeholder.shape).shape
            if leading and classes == len(logits.weight):
                states = logits.states.reshape(*leading, -1)
                return self._placeholder(dataclasses.replace(logits, states=states))
        if function in _BY_ELEMENT and not kwargs and all(self._is_constant(value) for value in rest):
            return self._placeholder(dataclasses.replace(logits, steps=(*logits.steps, (function, rest))))
        return None

    def _is_constant(self, value: Any) -> bool:
        """A number, or one for each class."""
        if not isinstance(value, Tensor):
            return isinstance(value, int | float)
        one_line = value.ndim in (1, 2) and value.numel() == value.shape[-1]
        return one_line and not value.requires_grad and id(value) not in self._put_off

    def _in_chunks(self, logits: _Logits, targets: Tensor) -> Weighed:
        count = (targets != IGNORED).sum()
        torch._assert_async(count <= self._most_labels, "The model scores more tokens than have labels.")
        # Not `nonzero`, which would wait for a GPU.
        chosen = (targets == IGNORED).long().argsort(stable=True)[: max(1, self._most_labels)]
        states = logits.states.index_select(0, chosen)
        total, right = chunked_cross_entropy(
            states, logits.weight, logits.bias, logits.finish, targets[chosen]
        )
        return Weighed(Mean(total, count), None if torch.is_grad_enabled() else Mean(right, count))


def _takes_mean(options: dict[str, Any]) -> bool:
    return options["reduction"] == "mean" and options.get("size_average") is options.get("reduce") is None


def _is_plain(logits: Tensor, target: Tensor, **options: Any) -> bool:
    usual = (
        options["weight"] is None and options["ignore_index"] == IGNORED and not options["label_smoothing"]
    )
    return usual and _takes_mean(options) and logits.ndim == 2 and target.shape == logits.shape[:1]


def _weight(function: Any, output: Tensor, target: Tensor, **options: Any) -> Tensor | int | None:
    """What torch divides this loss by. None if it takes no mean, or one that mixes rows."""
    weights = options.get("weight")
    if not _takes_mean(options):
        return None
    if function not in _BY_CLASS:
        plain = output.shape == target.shape and (weights is None or function in _BINARY)
        return output.numel() if plain else None
    if target.is_floating_point():  # a probability for each class
        return output.numel() // output.shape[output.ndim > 1]
    counts = target != options["ignore_index"]
    return counts.sum() if weights is None else (weights.detach()[target * counts] * counts).sum()


def _accuracy(function: Any, output: Tensor, target: Tensor, **options: Any) -> Mean | None:
    if torch.is_grad_enabled() or function not in _BY_CLASS or target.is_floating_point():
        return None
    counts = target != options["ignore_index"]
    return Mean((counts & (output.argmax(dim=int(output.ndim > 1)) == target)).sum(), counts.sum())
