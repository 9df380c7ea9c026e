"""A small ALBERT on one text. There the library's calls between the operations take longer than those do."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stoker.nn.inference import is_prepacked

# Beyond this many multiplications in one layer's matrix, prepacked weights gain more than the calls cost.
_MOST_PRODUCTS = 1 << 21


def suits(network: Any, tokens: int) -> bool:
    """Only for a network that is set up to predict, as no module's hooks are called."""
    config = network.config
    return (
        config.model_type == "albert"
        and tokens * config.hidden_size**2 <= _MOST_PRODUCTS
        and not network.training
        and is_prepacked(network.encoder.embedding_hidden_mapping_in)
    )


def row_states(network: Any, ids: Tensor) -> Tensor:
    """The last states, [token, width]."""
    config, embeddings, encoder = network.config, network.embeddings, network.encoder
    count, depth, groups = len(ids), config.num_hidden_layers, list(encoder.albert_layer_groups)
    states = embeddings.word_embeddings.weight[ids] + embeddings.token_type_embeddings.weight[0]
    states = _norm(embeddings.LayerNorm, states.add_(embeddings.position_embeddings.weight[:count]))
    states = _linear(encoder.embedding_hidden_mapping_in, states)
    for number in range(depth):
        for layer in groups[number * len(groups) // depth].albert_layers:
            own, shape = layer.attention, (1, count, config.num_attention_heads, -1)
            query, key, value = (
                _linear(part, states).view(shape).transpose(1, 2) for part in (own.query, own.key, own.value)
            )
            attended = F.scaled_dot_product_attention(query, key, value).transpose(1, 2).reshape(count, -1)
            states = _norm(own.LayerNorm, _linear(own.dense, attended).add_(states))
            inner = layer.activation(_linear(layer.ffn, states))
            states = _norm(layer.full_layer_layer_norm, _linear(layer.ffn_output, inner).add_(states))
    return states


def _linear(layer: nn.Linear, inputs: Tensor) -> Tensor:
    return F.linear(inputs, layer.weight, layer.bias)


def _norm(norm: nn.LayerNorm, inputs: Tensor) -> Tensor:
    return torch.layer_norm(inputs, norm.normalized_shape, norm.weight, norm.bias, norm.eps)
