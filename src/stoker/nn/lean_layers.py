"""peft's LoRA layer in fewer passes over its tensors, and Llama's MLP with fewer tensors kept."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_GATED = ("LlamaMLP", "MistralMLP", "Qwen2MLP", "Qwen3MLP")


def use_lean_layers(network: nn.Module) -> None:
    """For a twin, as this goes by the layers' present settings."""
    for module in network.modules():
        kind = type(module)
        if (kind.__module__, kind.__name__) == ("peft.tuners.lora.layer", "Linear") and _is_plain(module):
            vars(module)["forward"] = functools.partial(_lora, module)
        elif kind.__name__ in _GATED and type(module.act_fn).__name__ in ("SiLU", "SiLUActivation"):
            vars(module)["forward"] = functools.partial(_gated, module)


def _is_plain(layer: Any) -> bool:
    if len(layer.active_adapters) != 1 or (name := layer.active_adapters[0]) not in layer.lora_A:
        return False
    return not (layer.disable_adapters or layer.merged or layer.lora_variant or layer.lora_bias[name])


def _lora(layer: Any, inputs: Tensor) -> Tensor:
    name, flat = layer.active_adapters[0], inputs.flatten(0, -2)
    outputs, up = layer.base_layer(flat), layer.lora_B[name].weight
    low = layer.lora_A[name](layer.lora_dropout[name](flat.to(up.dtype))) * layer.scaling[name]
    if low.dtype != outputs.dtype:  # peft adds in the adapter's precision
        return (outputs + F.linear(low, up)).to(outputs.dtype).unflatten(0, inputs.shape[:-1])
    return outputs.addmm_(low, up.to(low.dtype).T).unflatten(0, inputs.shape[:-1])


def _gated(layer: Any, states: Tensor) -> Tensor:
    return layer.down_proj(_SwiGlu.apply(layer.gate_proj(states), layer.up_proj(states)))


class _SwiGlu(torch.autograd.Function):
    """Computes the activation again in the backward pass, in place of keeping it."""

    @staticmethod
    def forward(context: Any, gate: Tensor, up: Tensor) -> Tensor:
        context.save_for_backward(gate, up)
        return F.silu(gate).mul_(up)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = context.saved_tensors
        return torch.ops.aten.silu_backward(gradient, gate).mul_(up), F.silu(gate).mul_(gradient)
