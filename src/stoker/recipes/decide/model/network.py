"""The model. A choice's logit is the similarity of its embedding to that of the input and the question."""

import math
from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stoker.inputs.cache import key_of
from stoker.nn.dropout import Dropout, dropout
from stoker.nn.encoders import TextEncoder
from stoker.nn.packing import TOKENS_A_PASS, Tokens
from stoker.recipes.decide.data.batches import Batch
from stoker.recipes.decide.data.lexicon import Lexicon
from stoker.recipes.decide.data.schema import Schema
from stoker.recipes.decide.model.state_encoders import (
    GridEncoder,
    KeyedTable,
    OwnEncoder,
    RecordEncoder,
    category_key,
)

_WIDTH_WITHOUT_TEXT = 128
_LARGEST_LEXICAL_RANK = 256


def key(task: str) -> str:
    """A task's name among sub-modules, where "train" or "type" would be taken."""
    return f"of_{task}"


def _of_own_question(logits: Tensor, questions: Tensor) -> Tensor:
    """From a logit for each question to those of no and yes for the row's own. A new one gets even odds."""
    return F.pad(logits.gather(1, questions[:, None]) * (questions[:, None] > 0), (1, 0))


class Vectors(nn.Module):
    """One task's head: embeddings of its questions and choices, in the space that all tasks use."""

    def __init__(self, schema: Schema, width: int) -> None:
        super().__init__()
        self.questions = KeyedTable(
            map(key_of, [schema.question, *schema.question_hashes]), width, std=width**-0.5
        )
        self.choices = KeyedTable(map(key_of, schema.outputs), width, std=width**-0.5)
        self.log_scale = nn.Parameter(torch.tensor([math.log(20.0 if schema.text else 1.0)]))
        self.none = nn.Parameter(torch.zeros(1)) if schema.none else None
        """The similarity that a choice needs to beat "none of these"."""
        self._apart, independent = schema.asks_apart, schema.kind == "several" or schema.asks_apart
        self.biases = KeyedTable(map(key_of, schema.outputs), 1, std=0.0) if independent else None

    def forward(self, state: Tensor, questions: Tensor, texts: Tensor | None, slots: Tensor) -> Tensor:
        similarities = [state @ F.normalize(self.choices.weight, dim=-1).T]
        if self.none is not None:
            similarities.append(self.none.expand(state.shape[0], 1))
        if texts is not None and slots.shape[1]:
            similarities.append((state @ texts.T).gather(1, slots))
        logits = self.log_scale.exp() * torch.cat(similarities, dim=1)
        logits = logits if self.biases is None else logits + F.pad(self.biases.weight.T, (0, slots.shape[1]))
        return _of_own_question(logits, questions) if self._apart else logits


class Words(nn.Module):
    """A linear model of TF-IDF terms, of limited rank where the choices are many."""

    idf: Tensor

    def __init__(self, schema: Schema, lexicon: Lexicon) -> None:
        super().__init__()
        self._apart, outputs = schema.asks_apart, schema.outputs + ([schema.none] if schema.none else [])
        rank = min(_LARGEST_LEXICAL_RANK, 8 * math.ceil(len(outputs) / 8))
        self.terms = KeyedTable(lexicon.keys.tolist(), rank, std=0.0)
        self.choices = KeyedTable(map(key_of, outputs), rank, std=rank**-0.5)
        if len(outputs) <= rank:
            nn.init.eye_(self.choices.weight)
            self.choices.requires_grad_(False)
        self.bias = nn.Parameter(torch.zeros(rank))
        self.register_buffer("idf", torch.tensor(lexicon.idf))

    @torch.no_grad()
    def free_columns_for(self, new: Tensor) -> None:
        """After `load_matching`: give the `new` choices, a mask, columns that no other choice reads."""
        free = (self.choices.weight[~new] == 0).all(dim=0).nonzero()[: int(new.sum()), 0]
        if len(free) == new.sum() and not self.choices.weight.requires_grad:
            self.choices.weight[new] = F.one_hot(free, len(self.bias)).float()
            self.terms.weight[:, free], self.bias[free] = 0, 0

    def forward(self, batch: Batch) -> Tensor:
        weights = dropout(batch.term_weights, 0.3, self.training)
        with torch.autocast(weights.device.type, enabled=False):
            summed = F.embedding_bag(
                batch.terms, self.terms.weight, batch.term_starts, mode="sum", per_sample_weights=weights
            )
            return self.logits(summed, batch.questions)

    def logits(self, summed: Tensor, questions: Tensor) -> Tensor:
        logits = (summed + self.bias) @ self.choices.weight.T
        return _of_own_question(logits, questions) if self._apart else logits


class Decider(nn.Module):
    def __init__(
        self,
        schemas: Mapping[str, Schema],
        encoder: TextEncoder | None,
        lexicons: Mapping[str, Lexicon],
        own_encoders: Mapping[str, str],
    ) -> None:
        super().__init__()
        self.schemas, self.lexicons, self.encoder, self.texts_cut = dict(schemas), dict(lexicons), encoder, 0
        width, tasks = _WIDTH_WITHOUT_TEXT if encoder is None else encoder.width, schemas.items()
        self.records = nn.ModuleDict({key(t): RecordEncoder(s, width) for t, s in tasks if s.has_record})
        self.grids = nn.ModuleDict({key(t): GridEncoder(s.grid, width) for t, s in tasks if s.grid})
        self.own = nn.ModuleDict({key(t): OwnEncoder(code, width) for t, code in own_encoders.items()})
        self.core = nn.Sequential(nn.Linear(width, width), nn.GELU(), Dropout(0.1), nn.Linear(width, width))
        for parameter in self.core[-1].parameters():
            nn.init.zeros_(parameter)  # so the residual block starts as the identity
        self.choices = nn.ModuleDict({key(t): Vectors(s, width) for t, s in tasks})
        self.words = nn.ModuleDict({key(t): Words(schemas[t], lexicon) for t, lexicon in lexicons.items()})

    def vectors(self, task: str) -> Vectors:
        vectors = self.choices[key(task)]
        assert isinstance(vectors, Vectors)
        return vectors

    def forward(self, task: str, batch: Batch) -> Tensor:
        """Logits, [row, column]."""
        texts, parts = batch.vectors, []
        if self.encoder is not None and batch.tokens is not None:
            texts = F.normalize(self.encoder(batch.tokens), dim=-1)
        if texts is not None:
            parts.append(texts.index_select(0, batch.slots[:, 0]))
        for encoders, inputs in (
            (self.records, (batch.numbers, batch.categories)),
            (self.grids, (batch.grids,)),
            (self.own, (batch.states,)),
        ):
            if key(task) in encoders:
                parts.append(encoders[key(task)](*inputs))
        state = self.conditioned(task, parts, batch.questions)
        with torch.autocast(state.device.type, enabled=False):  # cosines in bf16 are too coarse to rank by
            return self.vectors(task)(state, batch.questions, texts, batch.slots[:, 1:])

    def conditioned(self, task: str, parts: Sequence[Tensor], questions: Tensor) -> Tensor:
        """Sum the encoders' outputs and condition them on the question: [row, width], in fp32."""
        state = sum(parts[1:], parts[0])
        state = (state + self.core(state + self.vectors(task).questions(questions))).float()
        # Without text the vector keeps its length: from a random start, its cosine can saturate for good.
        return F.normalize(state, dim=-1) if self.schemas[task].text else state

    def lexical(self, task: str, batch: Batch) -> Tensor | None:
        """The n-gram model's logits, [row, column]. It knows no new choice, and gives each 0."""
        if key(task) not in self.words:
            return None
        return F.pad(self.words[key(task)](batch), (0, batch.slots.shape[1] - 1))

    def encode(self, texts: Sequence[str]) -> Tensor:
        """One unit-length embedding per text. Texts are batched by length, to save padding."""
        assert self.encoder is not None
        device, (ids, cut) = next(self.core.parameters()).device, self.encoder.tokenize(texts)
        self.texts_cut += cut
        vectors = torch.empty(len(ids), self.encoder.width, device=device)
        order = sorted(range(len(ids)), key=lambda row: -len(ids[row]))
        start = 0
        while start < len(order):
            group = order[start : start + max(1, TOKENS_A_PASS // len(ids[order[start]]))]
            vectors[group] = F.normalize(self.encoder(Tokens.of([ids[row] for row in group], device)), dim=-1)
            start += len(group)
        return vectors

    def _keys_of_format1(self) -> dict[int, int]:
        """Today's key of each category and question, by the one that it had before they were hashed."""
        renamed = dict[int, int]()
        for s in self.schemas.values():
            renamed |= dict(zip(map(key_of, s.questions), map(key_of, s.question_hashes), strict=True))
            for column, values, hashes in zip(s.categorical, s.categories, s.category_hashes, strict=True):
                pairs = zip(values, hashes, strict=True)
                renamed |= {category_key(column, old): category_key(column, new) for old, new in pairs}
        return renamed

    @torch.no_grad()
    def load_matching(self, stored: Mapping[str, Tensor]) -> list[str]:
        """Copy another model's weights, matching tables by name. Returns the tensors that did not fit."""
        tables = {
            f"{name}.weight": table for name, table in self.named_modules() if isinstance(table, KeyedTable)
        }
        left, renamed = [], self._keys_of_format1()
        for name, parameter in self.named_parameters():
            table, source = tables.get(name), stored.get(name)
            skipped_axes = 0 if table is None else 1
            if source is None or source.shape[skipped_axes:] != parameter.shape[skipped_axes:]:
                left.append(name)
            elif table is None:
                parameter.copy_(source)
            else:
                keys = stored[name[:-6] + "keys"].tolist()
                theirs = {key: row for row, old in enumerate(keys) for key in (old, renamed.get(old))}
                shared = {row: theirs[key] for row, key in enumerate(table.keys.tolist()) if key in theirs}
                parameter[list(shared)] = source[list(shared.values())].to(parameter.device)
        for name, words in self.words.items():
            if isinstance(words, Words) and f"words.{name}.choices.weight" not in left:
                own = words.choices.keys
                words.free_columns_for(~torch.isin(own, stored[f"words.{name}.choices.keys"].to(own.device)))
        return left
