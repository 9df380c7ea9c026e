"""Running a Hugging Face encoder on rows that have no padding."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from stoker.nn.dropout import use_fast_dropout
from stoker.nn.packing import Packing, Tokens, group_rows
from stoker.nn.transfers import to_device

_ATTENTION = "stoker_packed"
# Model types in which only attention mixes positions. True where position ids start after the padding id.
PACKABLE = {
    "albert": False,
    "bert": False,
    "distilbert": False,
    "electra": False,
    "camembert": True,
    "roberta": True,
    "xlm-roberta": True,
}


def is_packable(config: Any) -> bool:
    absolute = getattr(config, "position_embedding_type", None) in (None, "absolute")
    return config.model_type in PACKABLE and absolute and not getattr(config, "is_decoder", False)


def prepare(network: Any) -> None:
    """Swap in fast dropout and packed attention. On padded batches the network works as before."""
    if getattr(network, "_stoker_prepared", False):
        return
    import transformers

    use_fast_dropout(network)
    if is_packable(network.config):
        transformers.AttentionInterface.register(_ATTENTION, _attention)
        transformers.AttentionMaskInterface.register(
            _ATTENTION, transformers.AttentionMaskInterface()["sdpa"]
        )
        network.config._attn_implementation = _ATTENTION
    network._stoker_prepared = True


def _attention(*inputs: Any, packing: Packing | None = None, **options: Any) -> tuple[Tensor, None]:
    if packing is None:
        import transformers

        return transformers.AttentionInterface()["sdpa"](*inputs, **options)
    query, key, value = (x.squeeze(0).transpose(0, 1) for x in inputs[1:4])  # from [1, head, token, width]
    return packing.attend(query, key, value, options.get("dropout", 0.0), options.get("scaling"))[None], None


def token_states(network: Any, tokens: Tokens) -> Tensor:
    """The last states, [token, width], of a Hugging Face encoder such as `AutoModel` gives."""
    prepare(network)
    config, device = network.config, tokens.ids.device
    pad = getattr(config, "pad_token_id", None) or 0
    if not torch.is_grad_enabled() and len(tokens.lengths) == 1:
        return network(input_ids=tokens.ids[None]).last_hidden_state.squeeze(0)
    if not is_packable(config):
        return _in_padded_groups(network, tokens, pad)
    packing = tokens.traced or Packing(tokens.lengths, device)
    ids = F.pad(tokens.ids, (0, packing.filler), value=pad)[None]
    first = pad + 1 if PACKABLE[config.model_type] else 0
    positions = (packing.positions + first).clamp(max=config.max_position_embeddings - 1)[None]
    types = {} if config.model_type == "distilbert" else {"token_type_ids": torch.zeros_like(ids)}
    # Packed attention reads no mask. Given none of four dimensions, the library would build tokens x tokens.
    unread = ids.new_ones((1, 1, 1, 1), dtype=torch.bool)
    output = network(input_ids=ids, attention_mask=unread, position_ids=positions, packing=packing, **types)
    return output.last_hidden_state.squeeze(0)[: len(tokens.ids)]


def _in_padded_groups(network: Any, tokens: Tokens, pad: int) -> Tensor:
    device, states, start = tokens.ids.device, [], 0
    order = np.empty(len(tokens.ids), np.int64)
    for group in group_rows(np.array(tokens.lengths), device):
        indices, mask = (to_device(torch.from_numpy(array), device) for array in (group.indices, group.mask))
        output = network(input_ids=tokens.ids[indices].masked_fill(~mask, pad), attention_mask=mask.long())
        states.append(output.last_hidden_state.flatten(0, 1))
        order[group.indices[group.mask]] = start + np.flatnonzero(group.mask)
        start += group.mask.size
    return torch.cat(states).index_select(0, to_device(torch.from_numpy(order), device))


def padded_states(network: Any, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
    """[row, token, width], by the library's plain attention, as an export has it."""
    network.config._attn_implementation = "eager"
    return network(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state


def padded_means(network: Any, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
    mask = attention_mask[..., None].float()
    return (padded_states(network, input_ids, attention_mask) * mask).sum(dim=1) / mask.sum(dim=1)
