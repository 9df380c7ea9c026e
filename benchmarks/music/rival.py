"""The field's plain method: a decoder-only transformer over MidiTok's REMI tokens, trained by `stoker.fit`.

It learns from the songs as Stoker reads them: on its grid, with the pedal applied, in C major or A minor.
"""

import functools
from collections.abc import Iterable
from pathlib import Path

import miditok
import numpy as np
import symusic
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import stoker
from stoker.nn.attention import attend
from stoker.nn.transformer import Block
from stoker.recipes.music.data.midi.writing import midi_bytes
from stoker.recipes.music.data.song import QUARTER, VELOCITIES, Song
from stoker.recipes.music.evaluation.classifier import numbered

CONTEXT, WIDTH, LAYERS, HEADS = 1024, 192, 4, 3
_KEPT = 3 * CONTEXT // 4
"""Tokens that are read again once the context is full."""
_WINDOW_STRIDE = 128
_PARTS = 3
_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_MOST_TOKENS_A_BAR = 160


@functools.cache
def tokenizer() -> miditok.REMI:
    """It holds all that Stoker's grid does. A program stands for a track's place in its song."""
    config = miditok.TokenizerConfig(
        beat_res={(0, 8): QUARTER, (8, 16): 1},
        num_velocities=len(VELOCITIES),
        use_tempos=True,
        use_time_signatures=True,
        time_signature_range={4: list(range(1, 17)), 8: [1, 3, 5, 6, 7, 9, 12]},
        use_programs=True,
        programs=list(range(_PARTS)),
        program_changes=True,
        use_pitchdrum_tokens=False,
    )
    return miditok.REMI(config)


def tokens_of(song: Song) -> list[int]:
    score = symusic.Score.from_midi(midi_bytes(numbered(song)))
    return [tokenizer()["BOS_None"], *tokenizer().encode(score).ids, tokenizer()["EOS_None"]]


class Windows:
    def __init__(self, songs: Iterable[Song], stride: int) -> None:
        self._tokens = torch.tensor([token for song in songs for token in tokens_of(song)])
        self._starts = range(0, len(self._tokens) - CONTEXT, stride)

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, index: int) -> Tensor:
        return self._tokens[self._starts[index] :][: CONTEXT + 1]


class Transformer(nn.Module):
    """Pre-norm, with rotary positions."""

    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(len(tokenizer()), WIDTH)
        nn.init.normal_(self.tokens.weight, std=0.05)
        self.blocks = nn.ModuleList(Block(WIDTH, HEADS) for _ in range(LAYERS))
        self.norm = nn.LayerNorm(WIDTH)
        self.classes = nn.Embedding(len(tokenizer()), WIDTH)  # not a Linear, which Muon would take
        nn.init.normal_(self.classes.weight, std=0.02)
        angles = torch.arange(CONTEXT)[:, None] * 1e4 ** -torch.linspace(0, 1, WIDTH // HEADS // 2)
        self.register_buffer("turns", torch.stack([angles.cos(), angles.sin()]), persistent=False)

    def forward(self, ids: Tensor, cache: Tensor | None = None, start: int = 0) -> Tensor:
        """Logits. `cache` is [layer, 2, row, head, position, width], and is written from `start` on."""
        states = self.tokens(ids)
        for layer, block in enumerate(self.blocks):
            own = None if cache is None else cache[layer]
            states = block(states, attention=functools.partial(self._attend, own, start))
        return F.linear(self.norm(states), self.classes.weight).float()

    def _attend(self, cache: Tensor | None, start: int, *projected: Tensor) -> Tensor:
        query, key, value = (x.transpose(1, 2) for x in projected)
        stop = start + query.shape[2]
        cos, sin = self.turns[:, start:stop].to(query.dtype)
        query, key = (
            torch.cat([a * cos - b * sin, a * sin + b * cos], dim=-1)
            for a, b in (x.chunk(2, dim=-1) for x in (query, key))
        )
        if cache is not None:
            cache[0, :, :, start:stop], cache[1, :, :, start:stop] = key, value
            if not start:
                return F.scaled_dot_product_attention(query, key, value, is_causal=True).transpose(1, 2)
            # The whole cache, as a slice of it would be copied.
            written = torch.arange(CONTEXT, device=query.device) < stop
            return attend(query, cache[0], cache[1], written[None]).transpose(1, 2)
        # In blocks of queries, which skip the keys that they may not see.
        seen = torch.ones(stop, stop, dtype=torch.bool, device=query.device).tril()
        blocks = [
            attend(query[:, :, at - 256 : at], key[:, :, :at], value[:, :, :at], seen[at - 256 : at, :at])
            for at in range(256, stop + 1, 256)
        ]
        return torch.cat(blocks, dim=2).transpose(1, 2)


def loss(model: Transformer, batch: Tensor) -> stoker.Mean:
    targets = batch[:, 1:].flatten()
    total = F.cross_entropy(model(batch[:, :-1]).flatten(0, 1), targets, reduction="sum")
    return stoker.Mean(total, len(targets))


def train(songs: Iterable[Song], val: Iterable[Song], steps: int, out: Path) -> Transformer:
    torch.manual_seed(0)
    model = Transformer()
    task = stoker.Task(Windows(songs, _WINDOW_STRIDE), loss, Windows(val, 8 * CONTEXT))
    optim = stoker.Optim(3e-3, "muon", schedule="linear", warmup=0.03, betas=(0.9, 0.98))
    stage = stoker.Stage("main", task, steps, 4, optim, eval_every=450)
    stoker.fit(model, stage, out)
    return model.eval()


def _may_follow() -> Tensor:
    """[token, next token], by MidiTok's grammar. No song ends early, as none of Stoker's may."""
    kinds = [tokenizer().token_id_type(number) for number in range(len(tokenizer()))]
    graph = tokenizer().tokens_types_graph | {"BOS": {"Bar"}}
    return torch.tensor([[b in graph[a] and b not in ("PAD", "BOS", "EOS") for b in kinds] for a in kinds])


@torch.inference_mode()
def generate(model: Transformer, count: int, bars: int, temperature: float) -> list[bytes]:
    """MIDI files."""
    torch.manual_seed(0)
    device = stoker.Device.of(stoker.Runtime())
    shape = (LAYERS, 2, count, HEADS, CONTEXT, WIDTH // HEADS)
    cache = torch.zeros(shape, device=device.where, dtype=_DTYPES[device.precision])
    ids, first, read, allowed = torch.full((count, 1), tokenizer()["BOS_None"]), 0, 0, _may_follow()
    bar, found = tokenizer()["Bar_None"], []
    while len(ids):
        if ids.shape[1] - first > CONTEXT:
            first, read = ids.shape[1] - _KEPT, 0
        with device.autocast():
            logits = model(ids[:, first + read :].to(device.where), cache, read)[:, -1].cpu()
        read = ids.shape[1] - first
        logits = logits.masked_fill(~allowed[ids[:, -1]], -torch.inf) / temperature
        ids = torch.cat([ids, logits.softmax(dim=1).multinomial(1)], dim=1)
        done = ((ids == bar).sum(dim=1) > bars) | (ids.shape[1] > bars * _MOST_TOKENS_A_BAR)
        if done.any():
            found += ids[done, 1:].tolist()
            ids, cache = ids[~done], cache[:, :, ~done]
    return [_midi(own) for own in found]


def _midi(ids: list[int]) -> bytes:
    return tokenizer().decode(np.array(ids)).dumps_midi()
