"""Running a Hugging Face network on rows that have no padding."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from stoker.nn import albert_row, disentangled
from stoker.nn.dropout import use_fast_dropout
from stoker.nn.packing import Packing, Tokens, TracedPacking, group_rows
from stoker.nn.shared_start import SharedStart
from stoker.nn.transfers import to_device

_ATTENTION = "stoker_packed"
# Model types in which only attention mixes positions.
ENCODERS = "albert bert camembert deberta-v2 distilbert electra modernbert roberta xlm-roberta".split()
DECODERS = "gemma3_text gpt2 gpt_neox llama mistral qwen2 qwen3".split()
_POSITIONS_AFTER_PAD_ID = ("camembert", "roberta", "xlm-roberta")


def is_packable(config: Any, layouts: Sequence[str] = ENCODERS) -> bool:
    """Whether the model has one of these layouts, without an option that would make packed rows differ."""

    def option(name: str, default: Any = None) -> Any:
        return getattr(config, name, default)

    if config.model_type in DECODERS:
        usual_mask = option("is_causal", True) and not option("use_bidirectional_attention")
    else:
        usual_mask = not option("is_causal") and not option("is_decoder")
    absolute = option("position_embedding_type") in (None, "absolute")
    rope = option("rope_parameters") or {}  # the settings, or such settings for each kind of layer
    kinds = [own.get("rope_type") for own in (rope, *rope.values()) if isinstance(own, dict)]
    rope_follows_longest_row = "dynamic" in kinds or "longrope" in kinds
    mixes = option("conv_kernel_size") or option("chunk_size_feed_forward") or rope_follows_longest_row
    return bool(config.model_type in layouts and usual_mask and absolute and not mixes)


def prepare(network: Any) -> None:
    """Swap in fast dropout and packed attention. On padded batches the network works as before."""
    if getattr(network, "_stoker_prepared", False):
        return
    import transformers

    use_fast_dropout(network)
    if is_packable(network.config, ENCODERS + DECODERS) and network.config.model_type != "deberta-v2":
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
    settings = options.get("dropout", 0.0), options.get("scaling"), options.get("sliding_window")
    return packing.attend(query, key, value, *settings)[None], None


def packed_output(
    network: Any, packing: Packing | TracedPacking | SharedStart, ids: Tensor, types: Tensor | None
) -> Any:
    """What a prepared network gives for the tokens and their filler as one row. `types` are the segments."""
    config = network.config
    pad = getattr(config, "pad_token_id", None) or 0
    ids, positions = F.pad(ids, (0, packing.filler), value=pad), packing.positions
    if config.model_type in _POSITIONS_AFTER_PAD_ID:  # which do not count a padding token inside a row
        counted = (ids != pad).long()
        before = counted.cumsum(dim=0) - counted
        firsts = torch.arange(len(ids), device=ids.device) - positions
        positions = pad + counted * (1 + before - before[firsts])
    if not getattr(config, "rope_parameters", None):
        # Only the filler may be cut to fit the table. A row that is too long has to fail, as it usually does.
        real = len(ids) - packing.filler
        positions = torch.cat(
            [positions[:real], positions[real:].clamp(max=config.max_position_embeddings - 1)]
        )
    inputs = {"input_ids": ids[None], "position_ids": positions[None]}
    if types is not None:
        inputs["token_type_ids"] = F.pad(types, (0, packing.filler))[None]
    elif hasattr(getattr(network, "embeddings", None), "token_type_embeddings"):
        inputs["token_type_ids"] = torch.zeros_like(ids)[None]
    if config.model_type == "deberta-v2":
        assert isinstance(packing, Packing)
        return disentangled.packed_output(network, packing, inputs)
    # Packed attention reads no mask. Given none of four dimensions, the library would build tokens x tokens.
    unread = ids.new_ones((1, 1, 1, 1), dtype=torch.bool)
    cache = {"use_cache": False} if config.model_type in DECODERS else {}
    return network(**inputs, **cache, attention_mask=unread, packing=packing)


def token_states(network: Any, tokens: Tokens) -> Tensor:
    """The last states, [token, width], of a Hugging Face encoder such as `AutoModel` gives."""
    prepare(network)
    config, device = network.config, tokens.ids.device
    pad = getattr(config, "pad_token_id", None) or 0
    if not torch.is_grad_enabled() and len(tokens.lengths) == 1:
        if albert_row.suits(network, len(tokens.ids)):
            return albert_row.row_states(network, tokens.ids)
        return network(input_ids=tokens.ids[None]).last_hidden_state.squeeze(0)
    if not is_packable(config) or (config.model_type == "deberta-v2" and torch.compiler.is_compiling()):
        return _in_padded_groups(network, tokens, pad)
    output = packed_output(network, tokens.traced or Packing(tokens.lengths, device), tokens.ids, None)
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
