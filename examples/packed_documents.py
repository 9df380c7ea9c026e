"""A language model on documents from shards, packed into windows of a fixed number of tokens.

    python packed_documents.py "corpus/*.parquet" "held-out/*.parquet"      # each row has a "text"

A step takes whole documents, and `collate` packs them. No tokens are carried over to the next step, so none
is dropped and a resume is exact. A token attends only to its own document, so the loss does not depend on
how documents fall into windows, micro-batches or ranks.
"""

import sys

import torch
import torch.nn.functional as F
from torch import nn

import stoker
from stoker import Mean, Optim, Shards, Stage, Task

WINDOW, WIDTH, HEADS = 256, 64, 4
BOUNDARY, PADDING = 256, -100


def tokenize(text):
    """Bytes. Put your own tokenizer here."""
    return [BOUNDARY, *text.encode(), BOUNDARY]


def pack(rows):
    """Inputs, targets and positions, each [windows, WINDOW]. Every token is a target exactly once."""
    documents = [tokenize(row["text"]) for row in rows]
    # A long document is cut into passages. Each begins with the last target of the one before.
    passages = [ids[at : at + WINDOW + 1] for ids in documents for at in range(0, len(ids) - 1, WINDOW)]
    windows = []
    for passage in sorted(passages, key=len, reverse=True):  # first fit, longest first
        window = next((own for own in windows if len(own[0]) + len(passage) - 1 <= WINDOW), None)
        if window is None:
            windows.append(window := ([], [], []))
        for column, values in zip(window, (passage[:-1], passage[1:], range(len(passage) - 1)), strict=True):
            column.extend(values)
    return [
        torch.tensor([own[column] + [fill] * (WINDOW - len(own[column])) for own in windows])
        for column, fill in enumerate((0, PADDING, 0))
    ]


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(BOUNDARY + 1, WIDTH), nn.Embedding(WINDOW, WIDTH)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, HEADS, 4 * WIDTH, 0.0, batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, BOUNDARY + 1))

    def forward(self, ids, positions):
        at = torch.arange(WINDOW, device=ids.device)
        back = at[:, None] - at  # [query, key]
        hidden = (back < 0) | (back > positions[:, :, None])  # the future, and earlier passages
        states = self.tokens(ids) + self.positions(positions)
        for layer in self.layers:
            states = layer(states, hidden.repeat_interleave(HEADS, dim=0))
        return self.head(states)


def loss(model, batch, step):
    ids, targets, positions = batch
    total = F.cross_entropy(model(ids, positions).flatten(0, 1), targets.flatten(), reduction="sum")
    step.log("padding", Mean((targets == PADDING).sum(), targets.numel()))
    return Mean(total, (targets != PADDING).sum())


def train(corpus, held_out, out="runs/packed", batch_size=64, runtime=None):
    """`batch_size` counts documents."""
    torch.manual_seed(0)
    task = Task(
        Shards(corpus),
        loss,
        val=Shards(held_out),
        collate=pack,
        length=lambda row: len(tokenize(row["text"])) - 1,
        packed=True,
    )
    stage = Stage("main", task, epochs=1, batch_size=batch_size, optim=Optim(lr=3e-3))
    runtime = runtime or stoker.Runtime(micro_tokens=64 * WINDOW)  # more windows at once pack tighter
    return stoker.fit(LanguageModel(), stage, out, runtime=runtime, on_event=stoker.Progress())


if __name__ == "__main__":
    print(train(*sys.argv[1:]).metrics)
