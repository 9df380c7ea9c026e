"""Running a model's layers on packed rows, under its own head and loss."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from stoker.hf.batches import Text
from stoker.nn import unpadded
from stoker.nn.chunked_loss import IGNORED
from stoker.nn.lean_layers import use_lean_layers
from stoker.nn.packing import Packing
from stoker.nn.shared_start import SharedStart
from stoker.nn.transfers import to_device
from stoker.nn.twins import twin_of

_LEAST_TOKENS_SAVED = 16
# Heads that read no state at padding.
ROW_HEAD = "ForSequenceClassification"
TOKEN_HEADS = ("ForTokenClassification", "ForMaskedLM", "ForCausalLM", "LMHeadModel")
_TORCH_LAYERS = ("activation", "container", "dropout", "linear", "loss", "module", "normalization", "sparse")
# Code that is known to treat each token alone, outside attention.
_KNOWN_CODE = (
    *(f"torch.nn.modules.{name}" for name in _TORCH_LAYERS),
    *("torch.distributed.", "transformers.", "peft.tuners.", "peft.utils.", "stoker.nn.dropout"),
)
# Classifiers that read only the first token, and the module of the last layer from which tokens stay apart.
_AFTER_LAST_ATTENTION = {
    "distilbert": "transformer.layer.{}.sa_layer_norm",
    **dict.fromkeys(
        ("bert", "camembert", "deberta-v2", "electra", "roberta", "xlm-roberta"),
        "encoder.layer.{}.attention.output",
    ),
}


def is_stock(model: nn.Module) -> bool:
    """Whether its forward pass is the one that transformers ships."""
    return type(model).forward.__module__.startswith("transformers.")


def can_pack(model: Any) -> bool:
    """For the transformers model itself, and not for peft's wrapper."""
    if not is_stock(model) or not type(model).__name__.endswith((ROW_HEAD, *TOKEN_HEADS)):
        return False
    config = model.config
    if config.output_hidden_states or config.output_attentions or not config.return_dict:
        return False
    modules = list(model.modules())
    code = [*{type(module) for module in modules}]
    code += [kind.forward for kind in code]
    for module in modules:
        if "forward" in vars(module) or module._compiled_call_impl is not None:
            return False
        code += [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
    known = all(getattr(own, "__module__", "").startswith(_KNOWN_CODE) for own in code)
    return known and unpadded.is_packable(config, unpadded.ENCODERS + unpadded.DECODERS)


@contextlib.contextmanager
def packing_rows(model: Any, inputs: dict[str, Tensor], text: Text) -> Iterator[dict[str, Tensor]]:
    """Gives what to call the model with, once, in place of these inputs, which are padded on the right."""
    device, layout, lengths = inputs["input_ids"].device, model.config.model_type, np.array(text.lengths)
    order, firsts, causal = (
        np.arange(lengths.max()),
        np.cumsum(lengths) - lengths,
        layout in unpadded.DECODERS,
    )
    real = order < lengths[:, None]

    def on_device(array: Any) -> Tensor:
        return to_device(torch.from_numpy(array), device)

    unpadded.prepare(body := twin_of(model.base_model))
    use_lean_layers(body)
    packing: Packing | SharedStart = Packing(text.lengths, device, causal)
    # Where each token is in the padded batch; and for each, which computed state is its own.
    places, state_of = np.flatnonzero(real), np.arange(lengths.sum())
    computed = on_device(places)
    if causal and text.shared * (len(lengths) - 1) >= _LEAST_TOKENS_SAVED:
        packing = SharedStart(text.lengths, text.shared, device)
        computed, state_of = on_device(places[packing.computed]), packing.state_of
    ids, types = inputs["input_ids"].take(computed), inputs.get("token_type_ids")
    types = None if types is None else types.take(computed)
    if type(model).__name__.endswith(TOKEN_HEADS):  # which treat each token alone, so one row will do
        inputs = {name: inputs[name].take(on_device(places))[None] for name in ("input_ids", "labels")}
        if causal:  # a row's last token must not predict the next row's first
            inputs["labels"].index_fill_(1, on_device(firsts), IGNORED)
        shown = state_of[None]
    elif layout in _AFTER_LAST_ATTENTION:
        module = body.get_submodule(_AFTER_LAST_ATTENTION[layout].format(model.config.num_hidden_layers - 1))
        vars(module)["forward"] = functools.partial(_on_tokens, module.forward, on_device(firsts))
        shown = np.arange(len(lengths))[:, None]
    else:
        shown = state_of[np.where(real, firsts[:, None] + order, 0)]

    def forward(*_: Any, **__: Any) -> Any:
        with torch._C.DisableTorchFunction():  # the loss is not in here, and watching would only cost time
            return _for_the_head(body, unpadded.packed_output(body, packing, ids, types), on_device(shown))

    vars(model.base_model)["forward"] = forward
    try:
        yield inputs
    finally:
        del vars(model.base_model)["forward"]


def _on_tokens(forward: Any, tokens: Tensor, *states: Tensor) -> Tensor:
    return forward(*(own.index_select(1, tokens) for own in states))


def _for_the_head(body: Any, output: Any, shown: Tensor) -> Any:
    """`shown`, [row, position], says which of the packed states the head gets."""
    states = output.last_hidden_state.squeeze(0).index_select(0, shown.flatten()).unflatten(0, shown.shape)
    output = dataclasses.replace(output, last_hidden_state=states)
    if getattr(body, "pooler", None) is None:
        return output
    albert = body.config.model_type == "albert"
    pooled = body.pooler_activation(body.pooler(states[:, 0])) if albert else body.pooler(states)
    return dataclasses.replace(output, pooler_output=pooled)
