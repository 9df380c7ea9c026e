"""`hf_task`: the model computes its own loss, and Stoker finds its weight and the cheapest way to it."""

import functools
import inspect
import operator
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from stoker.engine.optim.modes import BATCH_NORM
from stoker.engine.task import Mean, Rows, Task
from stoker.errors import InputError
from stoker.hf.batches import TARGET_COLUMNS, TOKEN_COLUMNS, Batch, Collate, Collator, length_of
from stoker.hf.losses import Watcher, Weighed
from stoker.hf.packed import can_pack, is_stock, packing_rows
from stoker.nn.compiling import uncompiled
from stoker.nn.packing import group_rows
from stoker.nn.transfers import to_device


def hf_task(rows: Rows, val: Rows | None = None, *, collate: Collator | None = None, **options: Any) -> Task:
    """A task for a transformers model that takes `labels`, or for a peft model around one.

    Rows are dicts of the model's inputs. `collate` is optional, and may be any of transformers' collators.
    `options` are further fields of `Task`, such as `split` and `weight`.
    """
    whole = options.get("split") in (False, "ranks")
    loss, score = (functools.partial(function, whole=whole) for function in (_loss, _score))
    fields = {"collate": Collate(collate), "score": score} | options
    first = Task(rows, loss, val).rows[0]
    if not isinstance(first, Mapping) and collate is None:
        raise InputError(
            f"hf_task takes rows that are dicts of the model's inputs, and the first is a "
            f"{type(first).__name__}. Tokenize the rows, or pass collate= to make a batch of them."
        )
    if isinstance(first, Mapping) and "input_ids" in first:
        fields = {"length": length_of, "packed": True} | fields
    return Task(rows, loss, val, **fields)


@uncompiled  # the compiler would hide the loss function from the watcher
def _loss(model: nn.Module, batch: Batch, whole: bool) -> Mean:
    return functools.reduce(_added, (part.loss for part in _parts(model, batch, whole)))


def _score(model: nn.Module, batch: Batch, whole: bool) -> dict[str, Mean]:
    parts = _parts(model, batch, whole)
    scores = {"loss": [part.loss for part in parts], "accuracy": [p.accuracy for p in parts if p.accuracy]}
    return {name: functools.reduce(operator.add, means) for name, means in scores.items() if means}


def _added(first: Mean, second: Mean) -> Mean:
    """Not `+`, which `stoker check` takes for two losses added by mistake."""
    return Mean(first.total + second.total, first.weight + second.weight)


def _parts(model: Any, batch: Batch, whole: bool) -> list[Weighed]:
    """One for each call of the model. With `whole`, there is only one, and its loss may be of any kind."""
    inner = model.get_base_model() if hasattr(model, "get_base_model") else model
    inputs = _inputs(inner, batch)
    call = functools.partial(_call, model, inner, whole)
    two_sided = getattr(getattr(inner, "config", None), "is_encoder_decoder", False)
    text = batch.text if inputs.keys() <= {*TOKEN_COLUMNS, *TARGET_COLUMNS} else None
    if text is not None:
        inputs |= _of_text(inner, batch, two_sided)
    spans = np.array(batch.label_spans or [(0, 0, 0)] * len(inputs["labels"]))
    label_counts = spans[:, 2] if batch.label_spans and is_stock(inner) else None
    if two_sided and spans[:, 0].any():
        raise InputError("The labels of an encoder-decoder model begin with -100. Pad them on the right.")
    if text is None or not is_stock(inner):
        return [call(inputs, label_counts)]
    if _adapts_each_token(model) and can_pack(inner) and (_by_row(inner) or text.labels is not None):
        with packing_rows(inner, inputs, text.lengths) as packed:
            return [call(packed, label_counts)]
    lengths, parts = np.array(text.lengths), []
    in_parts = not whole and _may_call_in_parts(inner)
    for rows in _of_like_length(lengths, inputs) if in_parts else [np.arange(len(lengths))]:
        index = to_device(torch.from_numpy(rows), inputs["input_ids"].device)
        ends = dict.fromkeys(TOKEN_COLUMNS, lengths[rows].max())
        if two_sided and batch.label_spans:
            ends |= dict.fromkeys(TARGET_COLUMNS, max(1, spans[rows, 1].max()))
        elif _by_token(inner, batch, two_sided):
            ends["labels"] = ends["input_ids"]
        own = {n: (x[:, : ends[n]] if n in ends else x).index_select(0, index) for n, x in inputs.items()}
        parts.append(call(own, None if label_counts is None else label_counts[rows]))
    return parts


def _inputs(model: nn.Module, batch: Batch) -> dict[str, Any]:
    """The columns that the model takes, as HF Trainer chooses them."""
    names = _parameters(type(model))
    takes_any = "**" in names and not is_stock(model)
    inputs = {n: x for n, x in batch.columns.items() if n in names or (takes_any and x is not None)}
    if "labels" not in inputs:
        raise InputError(
            f'{type(model).__name__} takes no "labels". Load the model with a head, such as by '
            "AutoModelForSequenceClassification, or write its loss in a Task."
        )
    for name in (name for name, values in inputs.items() if values is None):
        raise InputError(f'The column "{name}" makes no tensor. Pass a collate= that pads it, or remove it.')
    return inputs


@functools.cache
def _parameters(kind: type[nn.Module]) -> frozenset[str]:
    parameters = inspect.signature(kind.forward).parameters.values()
    return frozenset("**" if own.kind is own.VAR_KEYWORD else own.name for own in parameters)


def _by_row(model: nn.Module) -> bool:
    return type(model).__name__.endswith("ForSequenceClassification")


def _by_token(model: nn.Module, batch: Batch, two_sided: bool) -> bool:
    return batch.text is not None and batch.text.labels is not None and not (two_sided or _by_row(model))


def _of_text(model: Any, batch: Batch, two_sided: bool) -> dict[str, Any]:
    """The inputs that change when the padding is moved to the right and cut short."""
    assert batch.text is not None
    names = _parameters(type(model))
    own: dict[str, Any] = {n: x for n, x in batch.text.columns.items() if n in names or "**" in names}
    if is_stock(model) and "token_type_ids" not in names:
        own.pop("token_type_ids", None)
    # A decoder's classifier finds a row's last token by the padding id.
    if (pad := getattr(getattr(model, "config", None), "pad_token_id", None)) is not None:
        own["input_ids"] = own["input_ids"].masked_fill(
            batch.text.columns["attention_mask"] == 0, max(pad, 0)
        )
    return own | {"labels": batch.text.labels} if _by_token(model, batch, two_sided) else own


def _adapts_each_token(model: nn.Module) -> bool:
    """Other kinds of peft adapter add tokens, or look at where a token stands."""
    adapters = getattr(model, "peft_config", {}).values()
    return all(
        a.peft_type in ("LORA", "IA3") and not getattr(a, "alora_invocation_tokens", None) for a in adapters
    )


def _may_call_in_parts(model: nn.Module) -> bool:
    """Not if BatchNorm would see the parts, or if it is sharded, so that ranks must call it equally often."""
    sharded = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ())
    return not any(isinstance(module, (BATCH_NORM, sharded)) for module in model.modules())


def _of_like_length(lengths: Any, inputs: Mapping[str, Tensor]) -> list[Any]:
    firsts = np.cumsum(lengths) - lengths
    groups = group_rows(lengths, inputs["input_ids"].device)
    return [np.searchsorted(firsts, group.indices[:, 0]) for group in groups]


def _call(model: Any, inner: Any, whole: bool, inputs: dict[str, Any], label_counts: Any) -> Weighed:
    """With `label_counts`, the logits of a language model are put off."""
    head = None if label_counts is None else getattr(inner.get_output_embeddings(), "weight", None)
    cache = {"use_cache": False} if "use_cache" in _parameters(type(inner)) else {}
    watcher = Watcher(head, 0 if head is None else int(label_counts.sum()))
    with watcher:
        output = model(**inputs, **cache)
    loss = (
        output.get("loss")
        if isinstance(output, Mapping)
        else output[0]
        if isinstance(output, tuple)
        else output
    )
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        raise InputError(f"{type(inner).__name__} gave no loss for its labels. Write the loss in a Task.")
    if (weighed := watcher.weighed(loss)) is not None:
        return weighed
    if whole:
        return Weighed(Mean(loss.sum() * len(inputs["labels"]), len(inputs["labels"])))
    raise InputError(
        f"The loss of {type(inner).__name__} is not one of torch's means, such as cross-entropy alone, so "
        "the losses of micro-batches may not add up to that of their batch. Pass hf_task(..., split=False) "
        "to compute each batch in one pass, or write the loss in a Task."
    )
