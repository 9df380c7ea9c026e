"""Faster CPU inference: linear layers' frozen weights, prepacked once into oneDNN's layout."""

import contextlib
import functools
import platform
from collections.abc import Iterable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_USUAL_TOKENS = 32


def prepack_weights(model: nn.Module, bf16: bool = False) -> list[nn.Linear]:
    """Speed up `model`'s fp32 linear layers, at the price of a second copy. Returns those changed.

    With `bf16` they compute as under autocast, which would convert frozen weights anew on each call.
    """
    if not torch.backends.mkldnn.is_available() or platform.machine().lower() not in ("x86_64", "amd64"):
        return []
    if bf16 and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        return []
    layers = [
        layer
        for layer in model.modules()
        if type(layer) is nn.Linear and layer.weight.is_cpu and layer.weight.dtype == torch.float32
    ]
    layers = [layer for layer in layers if not is_prepacked(layer)]
    for layer in layers:
        weight = layer.weight.detach()
        laid_out = torch.ops.mkldnn._reorder_linear_weight(
            weight.bfloat16() if bf16 else weight, _USUAL_TOKENS
        )
        vars(layer)["forward"] = functools.partial(_linear, layer.weight, layer.bias, laid_out)
    return layers


def _linear(weight: Tensor, bias: Tensor | None, laid_out: Tensor, inputs: Tensor) -> Tensor:
    if torch.is_grad_enabled() or inputs.dtype not in (torch.float32, laid_out.dtype) or not inputs.numel():
        return F.linear(inputs, weight, bias)
    return torch.ops.mkldnn._linear_pointwise(inputs.to(laid_out.dtype), laid_out, bias, "none", [], "")


def is_prepacked(layer: nn.Linear) -> bool:
    return "forward" in vars(layer)


def drop_prepacked(layers: Iterable[nn.Module]) -> None:
    """Undo `prepack_weights`."""
    for layer in layers:
        if type(layer) is nn.Linear:
            vars(layer).pop("forward", None)


@contextlib.contextmanager
def prepacked(model: nn.Module) -> Iterator[None]:
    """Prepack temporarily, for a model that will go on training."""
    layers = prepack_weights(model)
    try:
        yield
    finally:
        drop_prepacked(layers)
