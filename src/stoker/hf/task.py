"""`hf_task`: the model computes its own loss, and Stoker finds its weight and the cheapest way to it."""

import functools
import inspect
import operator
import sys
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from stoker.engine.optim.modes import BATCH_NORM
from stoker.engine.task import Mean, Rows, Task
from stoker.errors import InputError
from stoker.hf.batches import (
    ANY_PADDING,
    TARGET_COLUMNS,
    TOKEN_COLUMNS,
    Batch,
    Collate,
    Collator,
    Text,
    length_of,
)
from stoker.hf.losses import Watcher, Weighed
from stoker.hf.packed import ROW_HEAD, TOKEN_HEADS, can_pack, is_stock, packing_rows
from stoker.nn.compiling import uncompiled
from stoker.nn.packing import group_rows
from stoker.nn.transfers import to_device


def hf_task(rows: Rows, val: Rows | None = None, *, collate: Collator | None = None, **options: Any) -> Task:
    """A task for a transformers model that takes `labels`, or for a peft model around one.

    Rows are dicts of the model's inputs. `collate` is optional, and may be any of transformers' collators.
    `options` are further fields of `Task`, such as `split` and `weight`.
    """
    whole = options.get("split") in (False, "ranks")
    loss = functools.partial(_loss, whole=whole)
    fields: dict[str, Any] = {"collate": Collate(collate), "score": functools.partial(_score, whole=whole)}
    first = Task(rows, loss, val).rows[0]
    if not isinstance(first, Mapping) and collate is None:
        raise InputError(
            f"hf_task takes rows that are dicts of the model's inputs, and the first is a "
            f"{type(first).__name__}. Tokenize the rows, or pass collate= to make a batch of them."
        )
    if isinstance(first, Mapping) and "input_ids" in first:
        fields |= {"length": length_of, "packed": True}
    return Task(rows, loss, val, **fields | options)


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
    inputs, call = _inputs(inner, batch), functools.partial(_call, model, inner, whole)
    # [row, 3]: where its labels start, where they end, and their count.
    spans = np.array(batch.label_spans) if batch.label_spans and is_stock(inner) else None
    if (text := batch.text) is None or (kind := _kind_of_labels(inner, inputs, text)) is None:
        if isinstance(ids := inputs.get("input_ids"), Tensor):
            inputs["input_ids"] = ids.masked_fill(ids == ANY_PADDING, _padding_id(inner))
        return [call(inputs, spans)]
    inputs |= {name: values for name, values in text.columns.items() if name in _parameters(inner)}
    inputs["input_ids"] = inputs["input_ids"].masked_fill(
        text.columns["attention_mask"] == 0, _padding_id(inner)
    )
    if kind == "tokens":
        inputs["labels"] = text.labels
    if _adapts_each_token(model) and can_pack(inner):
        with packing_rows(inner, inputs, text) as packed:
            return [call(packed, spans)]
    lengths = np.array(text.lengths)
    ends = dict.fromkeys((*TOKEN_COLUMNS, "labels") if kind == "tokens" else TOKEN_COLUMNS, lengths)
    if kind == "target" and spans is not None:
        if spans[:, 0].any():
            raise InputError("The labels of an encoder-decoder model begin with -100. Pad them on the right.")
        ends |= dict.fromkeys(TARGET_COLUMNS, spans[:, 1].clip(min=1))
    in_parts = not whole and _may_call_in_parts(inner)
    return [
        call(_of_rows(inputs, rows, ends), None if spans is None else spans[rows])
        for rows in (_of_like_length(lengths, inputs) if in_parts else [np.arange(len(lengths))])
    ]


def _inputs(model: nn.Module, batch: Batch) -> dict[str, Any]:
    """The columns that the model takes, as HF Trainer chooses them."""
    names = _parameters(model)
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


def _parameters(model: nn.Module) -> set[str]:
    parameters = inspect.signature(type(model).forward).parameters.values()
    return {"**" if own.kind is own.VAR_KEYWORD else own.name for own in parameters}


def _kind_of_labels(
    model: Any, inputs: Mapping[str, Any], text: Text
) -> Literal["rows", "tokens", "target"] | None:
    """What they belong to. None if that is not known: the model then gets its batch as it was collated."""
    if not is_stock(model) or not {"input_ids"} <= inputs.keys() <= {*TOKEN_COLUMNS, *TARGET_COLUMNS}:
        return None
    if type(model).__name__.endswith(ROW_HEAD):
        return "rows"
    if model.config.is_encoder_decoder:
        return "target"
    return "tokens" if text.labels is not None and type(model).__name__.endswith(TOKEN_HEADS) else None


def _padding_id(model: nn.Module) -> int:
    """A decoder's classifier finds a row's last token by it."""
    config: Any = getattr(model, "config", None)
    config = config.get_text_config() if hasattr(config, "get_text_config") else config
    return max(0, getattr(config, "pad_token_id", None) or 0)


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


def _of_rows(inputs: Mapping[str, Tensor], rows: Any, ends: Mapping[str, Any]) -> dict[str, Tensor]:
    """`ends` has, for each column that is padded, where each row's padding begins."""
    index = to_device(torch.from_numpy(rows), inputs["input_ids"].device)
    cut = {name: x[:, : ends[name][rows].max()] if name in ends else x for name, x in inputs.items()}
    return {name: values.index_select(0, index) for name, values in cut.items()}


def _call(model: Any, inner: Any, whole: bool, inputs: dict[str, Any], spans: Any) -> Weighed:
    """With the labels' `spans`, the logits of a language model are put off."""
    head = None if spans is None else getattr(inner.get_output_embeddings(), "weight", None)
    cache = {"use_cache": False} if "use_cache" in _parameters(inner) else {}
    watcher = Watcher(head, 0 if head is None else int(spans[:, 2].sum()))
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
