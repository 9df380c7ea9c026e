"""A split's texts as tokens, or as the vectors of a frozen encoder. Both are cached."""

import dataclasses
from collections.abc import Iterator

import numpy as np
import torch
import xxhash

from stoker.errors import Say
from stoker.inputs.cache import Ragged, Writer, streamed
from stoker.inputs.chunks import in_chunks
from stoker.nn.encoders import TextEncoder
from stoker.nn.inference import prepacked
from stoker.recipes.decide.data.batches import Rows
from stoker.recipes.decide.data.schema import stored_examples
from stoker.recipes.decide.model.network import Decider


def _texts(rows: Rows) -> Iterator[str]:
    return (text for example in stored_examples(rows.arrays) for text in example.texts(rows.schema))


def tokenized(rows: Rows, encoder: TextEncoder, split: str, say: Say) -> Rows:
    def write(writer: Writer) -> dict[str, int]:
        cut = 0
        for chunk in in_chunks(_texts(rows)):
            ids, cut_here = encoder.tokenize(chunk)
            writer.add_ragged("tokens", Ragged.of(ids, np.int32))
            cut += cut_here
        return {"cut": cut}

    entry = streamed("tokens", [rows.fingerprint, encoder.tokenizer_digest], write)
    if entry.facts["cut"]:
        say(f"{entry.facts['cut']:,} {split} texts were cut to what the encoder reads (--max-tokens)")
    if rows.schema.asks_apart:
        _, firsts, owners = np.unique(rows.arrays["texts"], return_index=True, return_inverse=True)
        rows = dataclasses.replace(rows, vector_rows=firsts[owners])
    return dataclasses.replace(rows, tokens=Ragged.named(entry.arrays, "tokens"))


def encoded(rows: Rows, model: Decider, say: Say = lambda note: None) -> Rows:
    """The rows with their texts' embeddings. Each distinct text is encoded once, across restarts too."""
    assert model.encoder is not None

    def write(writer: Writer) -> dict[str, int]:
        _, firsts, owners = np.unique(rows.arrays["texts"], return_index=True, return_inverse=True)
        say(f"Encoding {len(firsts):,} texts")
        is_first = np.zeros(len(owners), bool)
        is_first[firsts] = True
        writer.add("vector_rows", (np.cumsum(is_first) - 1)[firsts][owners])
        distinct = (text for text, first in zip(_texts(rows), is_first, strict=True) if first)
        with torch.autocast(next(model.parameters()).device.type, enabled=False), prepacked(model):
            for chunk in in_chunks(distinct):
                writer.add("vectors", model.encode(chunk).cpu().numpy())
        return {}

    weights = xxhash.xxh3_64()
    for parameter in model.encoder.parameters():
        weights.update(parameter.detach().cpu().contiguous().numpy().data)
    key = [rows.fingerprint, model.encoder.tokenizer_digest, weights.hexdigest()]
    arrays = streamed("vectors", key, write).arrays
    return dataclasses.replace(
        rows, tokens=None, vectors=arrays["vectors"], vector_rows=arrays["vector_rows"]
    )
