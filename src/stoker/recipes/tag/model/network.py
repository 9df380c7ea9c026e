"""An encoder with a linear head that classifies each word or character by its first token."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stoker.inputs.cache import key_of
from stoker.nn.dropout import Dropout
from stoker.nn.encoders import PretrainedEncoder
from stoker.nn.packing import Tokens
from stoker.recipes.tag.data.portable.cutting import HEADS, heads_of
from stoker.recipes.tag.data.portable.decoding import Floats
from stoker.recipes.tag.data.portable.units import Form, Ints, Units
from stoker.recipes.tag.data.windows import Encoded, Windower


@dataclass(frozen=True)
class Batch:
    tokens: Tokens
    positions: Tensor
    """The index of each word's first token among the batch's tokens."""
    heads: Tensor
    """[word, 3]: the heads whose sum is its logits, if the model tags characters."""
    words: Tensor
    """Each word's index in the dataset."""
    tags: Tensor
    soft_labels: Tensor | None = None
    """[word, tag], if there is a teacher."""


@dataclass(frozen=True)
class Taught:
    probabilities: Floats
    """[word, tag]: the teacher's."""
    labelled_words: int
    """The words after these have no label of their own."""
    weight: float

    def soft_labels(self, words: Ints, tags: Ints) -> Floats:
        weights = np.where(words < self.labelled_words, self.weight, 1).astype(np.float32)
        mixed = self.probabilities[words] * weights[:, None]
        mixed[np.arange(len(words)), tags] += 1 - weights
        return mixed


@dataclass(frozen=True)
class Windows:
    """The dataset. An item is only an index: its data stays in the arrays until it is collated."""

    data: Encoded
    fingerprint: str = ""
    again: Sequence[int] | Ints = ()
    """Windows that are listed once more, after all of them."""
    taught: Taught | None = None

    def __len__(self) -> int:
        return len(self.data.windows) + len(self.again)

    def __getitem__(self, index: int) -> tuple["Windows", int]:
        count = len(self.data.windows)
        return self, index if index < count else int(self.again[index - count])


def length(row: tuple[Windows, int]) -> int:
    return len(row[0].data.windows[row[1]])


def collate(rows: Sequence[tuple[Windows, int]]) -> Batch:
    data, taught, indices = rows[0][0].data, rows[0][0].taught, [index for _, index in rows]
    tokens = Tokens.of([data.windows[index] for index in indices])
    starts = np.cumsum([0, *tokens.lengths])
    positions = np.concatenate(
        [data.places[index] + start for index, start in zip(indices, starts, strict=False)]
    )
    words = np.concatenate([np.arange(*data.places.starts[index : index + 2]) for index in indices])
    batch = Batch(
        tokens,
        *(torch.from_numpy(a).long() for a in (positions, heads_of(positions), words, data.tags[words])),
    )
    if taught is None:
        return batch
    return replace(batch, soft_labels=torch.from_numpy(taught.soft_labels(words, batch.tags.numpy())))


class Tagger(nn.Module):
    tag_keys: Tensor

    def __init__(self, encoder: PretrainedEncoder, labels: Sequence[str], form: Form, units: Units) -> None:
        super().__init__()
        self.labels, self.form, self.units = list(labels), form, units
        self.tags = tags = ["O", *(f"{role}-{label}" for label in labels for role in "BI")]
        self.encoder, self.dropout = encoder, Dropout(0.1)
        self.head = nn.Linear(encoder.width, HEADS[units] * len(tags))
        nn.init.normal_(self.head.weight, std=0.02)
        for parameter in self.head.parameters():  # a character starts with its token's logits
            nn.init.zeros_(parameter[len(tags) :])
        self.register_buffer("tag_keys", torch.tensor([key_of(tag) for tag in tags]))

    def forward(self, batch: Batch) -> Tensor:
        """Logits, [word, tag]."""
        states = self.dropout(self.encoder.token_states(batch.tokens).index_select(0, batch.positions))
        with torch.autocast(states.device.type, enabled=False):
            logits = self.head(states.float())
        if self.units == "words":
            return logits
        chosen = F.one_hot(batch.heads, HEADS[self.units]).sum(dim=1)  # [word, head]
        return (logits.unflatten(1, (-1, len(self.tags))) * chosen[:, :, None]).sum(dim=1)

    def windower(self) -> Windower:
        vocabulary = self.encoder.network.get_input_embeddings().num_embeddings
        tokenizer, max_tokens = self.encoder.tokenizer, self.encoder.max_tokens
        return Windower(tokenizer, max_tokens, vocabulary, self.labels, self.form, self.units)

    @torch.no_grad()
    def load_matching(self, stored: Mapping[str, Tensor]) -> bool:
        """Copy another run's encoder if it fits, and its head's rows for the tags that both have."""
        theirs = {
            name.removeprefix("encoder."): t for name, t in stored.items() if name.startswith("encoder.")
        }
        ours = self.encoder.state_dict()
        if {n: t.shape for n, t in theirs.items()} != {n: t.shape for n, t in ours.items()}:
            return False
        self.encoder.load_state_dict(theirs)
        rows = {key: row for row, key in enumerate(stored.get("tag_keys", torch.empty(0)).tolist())}
        shared = [(row, rows[key]) for row, key in enumerate(self.tag_keys.tolist()) if key in rows]
        for (row, their_row), (name, own) in itertools.product(shared, self.head.named_parameters()):
            heads = stored[f"head.{name}"][their_row :: len(rows)][: HEADS[self.units]]
            own[row :: len(self.tags)][: len(heads)] = heads
        return True
