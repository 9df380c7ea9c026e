"""The model: it scores a choice by how near it lies to the state, as seen through the question."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stoker.inputs.cache import key_of
from stoker.nn.dropout import Dropout, dropout
from stoker.nn.encoders import TextEncoder
from stoker.nn.packing import Tokens
from stoker.recipes.decide.features import Batch
from stoker.recipes.decide.lexicon import Lexicon
from stoker.recipes.decide.schema import Schema

_RECORD_WIDTH = 128
_LARGEST_LEXICAL_RANK = 256
_TOKENS_A_PASS = 2048


class KeyedTable(nn.Embedding):
    """Vectors that each belong to a name, so that another model can take over those that it shares."""

    keys: Tensor

    def __init__(self, keys: Iterable[int], width: int, std: float) -> None:
        listed = torch.tensor(list(keys), dtype=torch.int64)
        super().__init__(len(listed), width)
        self.register_buffer("keys", listed)
        nn.init.normal_(self.weight, std=std)


class RecordEncoder(nn.Module):
    """Piecewise-linear features of each number (Gorishniy et al. 2022) and a vector for each category."""

    ramps: Tensor

    def __init__(self, schema: Schema, width: int) -> None:
        super().__init__()
        ramps = [
            (column, bin_) for column, knots in enumerate(schema.knots) for bin_ in range(len(knots) - 1)
        ]
        self.register_buffer("ramps", torch.tensor(ramps, dtype=torch.int64).reshape(-1, 2), persistent=False)
        names = [f"{schema.numeric[column]}\0{bin_}" for column, bin_ in ramps]
        names += [f"{column}\0gap" for column in schema.numeric]
        for column, values in zip(schema.categorical, schema.categories, strict=True):
            names += [f"{column}\0rare", *(f"{column}\0={value}" for value in values)]
        self._dense = len(ramps) + len(schema.numeric)
        self.features = KeyedTable((key_of(name.casefold()) for name in names), _RECORD_WIDTH, std=0.02)
        self.layers = nn.Sequential(
            nn.GELU(),
            Dropout(0.2),
            nn.Linear(_RECORD_WIDTH, _RECORD_WIDTH),
            nn.GELU(),
            Dropout(0.2),
            nn.Linear(_RECORD_WIDTH, width),
        )

    def forward(self, numbers: Tensor, categories: Tensor) -> Tensor:
        column, bin_ = self.ramps.unbind(dim=1)
        # Centred, so that a gap, which is 0 here, sits in the middle of every ramp.
        ramps = ((numbers[:, column] - bin_).clamp(0, 1) - 0.5).nan_to_num(0.0)  # [row, ramp]
        dense = torch.cat([ramps, numbers.isnan().float()], dim=1) @ self.features.weight[: self._dense]
        vectors: Tensor = self.layers(dense + self.features(categories + self._dense).sum(dim=1))
        return vectors


class Head(nn.Module):
    """All between the text's vector and the scores."""

    def __init__(self, schema: Schema, width: int) -> None:
        super().__init__()
        self.record = RecordEncoder(schema, width) if schema.has_record else None
        self.questions = KeyedTable([key_of(schema.question)], width, std=width**-0.5)
        self.choices = KeyedTable(map(key_of, schema.choices), width, std=width**-0.5)
        self.core = nn.Sequential(nn.Linear(width, width), nn.GELU(), Dropout(0.1), nn.Linear(width, width))
        for parameter in self.core[-1].parameters():
            nn.init.zeros_(parameter)  # the encoder's own geometry comes through untouched at first
        self.log_scale = nn.Parameter(torch.tensor([math.log(20.0 if schema.text else 1.0)]))

    def forward(self, batch: Batch, text: Tensor | None, new_choices: Tensor | None) -> Tensor:
        state: Tensor | float = 0.0 if text is None else F.normalize(text, dim=-1)
        if self.record is not None:
            state = state + self.record(batch.numbers, batch.categories)
        state = state + self.core(state + self.questions.weight[0])
        assert isinstance(state, Tensor)
        choices = (
            self.choices.weight if new_choices is None else torch.cat([self.choices.weight, new_choices])
        )
        with torch.autocast(state.device.type, enabled=False):  # cosines in bf16 are too coarse to rank by
            # A record's vector keeps its length: from a random start, its cosine can saturate for good.
            state = state.float() if text is None else F.normalize(state.float(), dim=-1)
            return self.log_scale.exp() * state @ F.normalize(choices, dim=-1).T


class Words(nn.Module):
    """A linear model of TF-IDF terms, of limited rank where the choices are many."""

    idf: Tensor

    def __init__(self, schema: Schema, lexicon: Lexicon) -> None:
        super().__init__()
        rank = min(_LARGEST_LEXICAL_RANK, 8 * math.ceil(len(schema.choices) / 8))
        self.terms = KeyedTable(lexicon.keys.tolist(), rank, std=0.0)
        self.choices = KeyedTable(map(key_of, schema.choices), rank, std=rank**-0.5)
        if len(schema.choices) <= rank:
            nn.init.eye_(self.choices.weight)
            self.choices.requires_grad_(False)
        self.bias = nn.Parameter(torch.zeros(rank))
        self.register_buffer("idf", torch.tensor(lexicon.idf))

    def forward(self, batch: Batch) -> Tensor:
        weights = dropout(batch.term_weights, 0.3, self.training)
        with torch.autocast(weights.device.type, enabled=False):
            summed = F.embedding_bag(
                batch.terms, self.terms.weight, batch.term_starts, mode="sum", per_sample_weights=weights
            )
            return (summed + self.bias) @ self.choices.weight.T


class Decider(nn.Module):
    def __init__(self, schema: Schema, encoder: TextEncoder | None, lexicon: Lexicon | None) -> None:
        super().__init__()
        self.encoder, self.texts_cut = encoder, 0
        self.head = Head(schema, _RECORD_WIDTH if encoder is None else encoder.width)
        self.words = None if lexicon is None else Words(schema, lexicon)

    def forward(self, batch: Batch, new_choices: Tensor | None = None) -> Tensor:
        """Scores, [row, choice], of the known choices and then of the encoded `new_choices`."""
        text = batch.vectors
        if self.encoder is not None and text is None:
            text = self.encoder(batch.tokens)
        scores: Tensor = self.head(batch, text, new_choices)
        return scores

    def encode(self, texts: Sequence[str]) -> Tensor:
        """One unit vector a text, with texts of like length read together."""
        assert self.encoder is not None
        device, (ids, cut) = self.head.log_scale.device, self.encoder.tokenize(texts)
        self.texts_cut += cut
        vectors = torch.empty(len(ids), self.encoder.width, device=device)
        order = sorted(range(len(ids)), key=lambda row: -len(ids[row]))
        start = 0
        while start < len(order):
            group = order[start : start + max(1, _TOKENS_A_PASS // len(ids[order[start]]))]
            vectors[group] = F.normalize(self.encoder(Tokens.of([ids[row] for row in group], device)), dim=-1)
            start += len(group)
        return vectors

    def encode_names(self, names: Sequence[str]) -> Tensor:
        """Choices and questions, with card_arrival and CardArrival read as the words they are."""
        return self.encode([re.sub(r"_+|(?<=[a-z])(?=[A-Z])", " ", name) for name in names])

    @torch.no_grad()
    def take_over(self, stored: Mapping[str, Tensor]) -> list[str]:
        """Copy another model's weights, matching tables by name. Returns the tensors that did not fit."""
        tables = {
            f"{name}.weight": table for name, table in self.named_modules() if isinstance(table, KeyedTable)
        }
        left = []
        for name, parameter in self.named_parameters():
            table, source = tables.get(name), stored.get(name)
            skipped_axes = 0 if table is None else 1
            if source is None or source.shape[skipped_axes:] != parameter.shape[skipped_axes:]:
                left.append(name)
            elif table is None:
                parameter.copy_(source)
            else:
                theirs = {key: row for row, key in enumerate(stored[name[:-6] + "keys"].tolist())}
                shared = {row: theirs[key] for row, key in enumerate(table.keys.tolist()) if key in theirs}
                parameter[list(shared)] = source[list(shared.values())].to(parameter.device)
        return left
