"""A small GPT on a file of tokens, with an optimiser from another package.

pip install schedulefree
python examples/small_gpt.py wiki.bin --from-text wikitext2.txt.gz   # writes wiki.bin and wiki.json first
python examples/small_gpt.py wiki.bin
"""

import argparse
import gzip
from pathlib import Path

import numpy as np
import tokenizers
import torch
import torch.nn.functional as F
from torch import nn

import stoker
from stoker import Mean, Optim, Stage, Task


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width, bias=False))
        self.out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, states):
        q, k, v = self.qkv(states).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)  # [row, head, position, width]
        states = states + self.out(attended.transpose(1, 2).flatten(2))
        return states + self.mlp(states)


class GPT(nn.Module):
    def __init__(self, vocabulary, context=64, width=128, layers=2, heads=4):
        super().__init__()
        self.context = context
        self.tokens, self.positions = nn.Embedding(vocabulary, width), nn.Embedding(context, width)
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(layers)))
        self.norm = nn.LayerNorm(width)
        for embedding in (self.tokens, self.positions):
            nn.init.normal_(embedding.weight, std=0.02)

    def forward(self, ids):
        states = self.blocks(self.tokens(ids) + self.positions.weight[: ids.shape[1]])
        return F.linear(self.norm(states), self.tokens.weight)

    def generate(self, ids, count, temperature=0.7):
        for _ in range(count):
            logits = self(torch.tensor([ids[-self.context :]], device=self.norm.weight.device))[0, -1]
            ids = [*ids, torch.multinomial((logits.float() / temperature).softmax(dim=0), 1).item()]
        return ids


class Windows:
    """A row is `context` tokens and the one after them. Only the rows of a batch are read from disk."""

    def __init__(self, tokens, context):
        self.tokens, self.context = tokens, context

    def __len__(self):
        return (len(self.tokens) - 1) // self.context

    def __getitem__(self, index):
        return self.tokens[index * self.context : (index + 1) * self.context + 1].astype(np.int64)


def loss(model, ids):
    logits, targets = model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten()
    return Mean(F.cross_entropy(logits.float(), targets, reduction="sum"), len(targets))


def stage(rows, val, steps, batch_size=16, watch=None):
    from schedulefree import AdamWScheduleFree  # here, so that the model can be imported without it

    optim = Optim(
        lr=5e-3,
        weight_decay=0.1,
        kind=lambda groups: AdamWScheduleFree(groups, betas=(0.9, 0.99), warmup_steps=steps // 20),
        schedule=lambda index, total: 1.0,
    )
    return Stage("main", Task(rows, loss, val, length=len), steps, batch_size, optim, watch=watch)


def write_tokens(text, file, vocabulary=2048):
    """Train a BPE tokenizer on a text file, which may be gzipped. Write it beside the uint16 tokens."""
    with (gzip.open if text.suffix == ".gz" else open)(text, "rt", encoding="utf-8") as opened:
        lines = list(opened)
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(lines, vocabulary, show_progress=False)
    tokenizer.save(str(file.with_suffix(".json")))
    np.array([token for line in tokenizer.encode_batch(lines) for token in line.ids], np.uint16).tofile(file)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tokens", type=Path)
    parser.add_argument("--from-text", type=Path)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--out", default="runs/gpt")
    given = parser.parse_args()

    if given.from_text:
        write_tokens(given.from_text, given.tokens)
    tokens = np.memmap(given.tokens, np.uint16, "r")
    tokenizer = tokenizers.Tokenizer.from_file(str(given.tokens.with_suffix(".json")))
    torch.manual_seed(0)
    model, cut = GPT(tokenizer.get_vocab_size()), len(tokens) * 19 // 20
    rows, val = Windows(tokens[:cut], model.context), Windows(tokens[cut:], model.context)

    def watch(model, step):
        return {"text": tokenizer.decode(model.generate(tokenizer.encode(" The").ids, 100))}

    stoker.fit(model, stage(rows, val, given.steps, watch=watch), given.out, on_event=stoker.Progress())
    print(watch(model, None)["text"])


if __name__ == "__main__":
    main()
