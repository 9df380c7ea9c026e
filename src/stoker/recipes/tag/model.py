"""An encoder with a linear head that tags each word, by its first token."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from stoker.inputs.cache import key_of
from stoker.nn.dropout import Dropout
from stoker.nn.encoders import PretrainedEncoder
from stoker.nn.packing import Tokens
from stoker.recipes.tag.windows import Encoded, Windower


@dataclass(frozen=True)
class Batch:
    tokens: Tokens
    places: Tensor
    """Of each word's first token among the batch's."""
    words: Tensor
    """Each word's number among all."""
    tags: Tensor


@dataclass(frozen=True)
class Windows:
    """A task's rows. A row is only its number, and stays in the arrays until it is collated."""

    data: Encoded
    fingerprint: str = ""

    def __len__(self) -> int:
        return len(self.data.windows)

    def __getitem__(self, index: int) -> tuple["Windows", int]:
        return self, index


def length(row: tuple[Windows, int]) -> int:
    return len(row[0].data.windows[row[1]])


def collate(rows: Sequence[tuple[Windows, int]]) -> Batch:
    data, indices = rows[0][0].data, [index for _, index in rows]
    tokens = Tokens.of([data.windows[index] for index in indices])
    starts = np.cumsum([0, *tokens.lengths])
    places = np.concatenate(
        [data.places[index] + start for index, start in zip(indices, starts, strict=False)]
    )
    words = np.concatenate([np.arange(*data.places.starts[index : index + 2]) for index in indices])
    return Batch(tokens, *(torch.from_numpy(array).long() for array in (places, words, data.tags[words])))


class Tagger(nn.Module):
    tag_keys: Tensor

    def __init__(self, encoder: PretrainedEncoder, labels: Sequence[str]) -> None:
        super().__init__()
        self.labels = list(labels)
        self.tags = tags = ["O", *(f"{role}-{label}" for label in labels for role in "BI")]
        self.encoder, self.dropout, self.head = encoder, Dropout(0.1), nn.Linear(encoder.width, len(tags))
        nn.init.normal_(self.head.weight, std=0.02)
        self.register_buffer("tag_keys", torch.tensor([key_of(tag) for tag in tags]))

    def forward(self, batch: Batch) -> Tensor:
        """Logits, [word, tag]."""
        states = self.dropout(self.encoder.token_states(batch.tokens).index_select(0, batch.places))
        with torch.autocast(states.device.type, enabled=False):
            return self.head(states.float())

    def windower(self) -> Windower:
        vocabulary = self.encoder.network.get_input_embeddings().num_embeddings
        return Windower(self.encoder.tokenizer, self.encoder.max_tokens, vocabulary, self.labels)

    @torch.no_grad()
    def take_over(self, stored: Mapping[str, Tensor]) -> bool:
        """Copy another run's encoder if it fits, and its head's rows for the tags that both have."""
        theirs = {
            name.removeprefix("encoder."): t for name, t in stored.items() if name.startswith("encoder.")
        }
        ours = self.encoder.state_dict()
        if any(name not in theirs or theirs[name].shape != tensor.shape for name, tensor in ours.items()):
            return False
        self.encoder.load_state_dict(theirs, strict=False)
        rows = {key: row for row, key in enumerate(stored.get("tag_keys", torch.empty(0)).tolist())}
        for row, key in enumerate(self.tag_keys.tolist()):
            if key in rows:
                self.head.weight[row], self.head.bias[row] = (
                    stored[f"head.{n}"][rows[key]] for n in ("weight", "bias")
                )
        return True
