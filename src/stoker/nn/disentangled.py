"""DeBERTa-v2 and v3 on packed rows.

The library scores each token against every relative position. Here it meets only those within its row.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from stoker.nn.packing import Packing
from stoker.nn.transfers import to_device
from stoker.nn.twins import twin_of


def packed_output(network: Any, packing: Packing, inputs: dict[str, Tensor]) -> Any:
    from transformers.modeling_outputs import BaseModelOutput

    encoder, states = twin_of(network).encoder, network.embeddings(**inputs)
    table, index = encoder.get_rel_embedding(), None
    if table is not None:
        distances = torch.empty(packing.longest + 1, 0)  # only its length is read
        ahead = encoder.get_rel_pos(distances[:1], query_states=distances).flatten()
        index = (torch.cat([-ahead[1:].flip(0), ahead]) + len(table) // 2).clamp(0, len(table) - 1)
        first, last = int(index.min()), int(index.max())
        table, index = table[first : last + 1], to_device(index - first, table.device)
    for layer in encoder.layer:
        vars(layer.attention.self)["forward"] = functools.partial(_attention, layer.attention.self)
        states = layer(states, packing, None, index, table)[0]
    return BaseModelOutput(last_hidden_state=states)


def _attention(
    layer: Any,
    states: Tensor,
    packing: Packing,
    *_: Any,
    relative_pos: Tensor,
    rel_embeddings: Tensor,
    **__: Any,
) -> tuple[Tensor, None]:
    """`rel_embeddings[relative_pos]` has a vector for each distance, from -longest to longest."""

    def heads(values: Tensor) -> Tensor:
        return values.unflatten(-1, (layer.num_attention_heads, -1))

    query, key, value = (heads(p(states)[0]) for p in (layer.query_proj, layer.key_proj, layer.value_proj))
    terms = [term for term in ("c2p", "p2c") if term in layer.pos_att_type]
    scale, by_distance = (query.shape[-1] * (1 + len(terms))) ** -0.5, {}
    if layer.relative_attention:
        table = layer.pos_dropout(rel_embeddings)
        for term in terms:
            name = {"c2p": "key_proj", "p2c": "query_proj"}[term]
            projected = getattr(layer, name if layer.share_att_key else f"pos_{name}")(table) * scale
            order = relative_pos.flip(0) if term == "c2p" else relative_pos
            by_distance[term] = heads(projected.index_select(0, order)).permute(1, 2, 0)

    def bias(queries: Tensor, keys: Tensor) -> Tensor:
        first, *rest = (
            _by_pair(queries, vectors) if term == "c2p" else _by_pair(keys, vectors).mT
            for term, vectors in by_distance.items()
        )
        return sum(rest, first)

    p = layer.dropout.p if layer.dropout.training else 0.0
    attended = packing.attend(query, key, value, p, scale, bias=bias if by_distance else None)
    return attended.flatten(1)[None], None


def _by_pair(content: Tensor, vectors: Tensor) -> Tensor:
    """[row, head, i, j]: content[i] times the vector for j - i. `vectors` is [head, width, distance]."""
    length, middle = content.shape[2], vectors.shape[2] // 2
    scores = content @ vectors[..., middle - length + 1 : middle + length + 1]
    # Reading lines of 2 * length values as lines of one less shifts each by its number, with no gather.
    shifted = scores.flatten(2)[..., length - 1 : -1]
    return shifted.unflatten(2, (length, 2 * length - 1))[..., :length]
