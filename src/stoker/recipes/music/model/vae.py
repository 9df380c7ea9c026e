"""The phrase VAE. Its decoder takes one step a note, with one head for each of the note's events in turn."""

import functools
import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stoker.nn.attention import attend
from stoker.nn.packing import Packing, TracedPacking
from stoker.nn.transformer import Block
from stoker.recipes.music.config import HEAD_WIDTH
from stoker.recipes.music.data.phrases import CLASSES, DRUMS, END, Batch
from stoker.recipes.music.data.song import DURATIONS, LATENT, MOST_NOTES, Ints

FORBIDDEN = -1e4
"""The logit of an event that the grammar rules out. fp16 holds it."""
_QUERIES = 4
# The divisions of a bar and a beat; the intervals within an octave, and then registers.
_TIME_PERIODS = (4, 6, 8, 12, 16, 24, 32, 48, 72, 96, 144, 192, 384, 768)
_PITCH_PERIODS = (2, 2.4, 3, 4, 6, 12, 17, 24, 34, 48, 96, 192)


class Sinusoidal(nn.Module):
    """Sines and cosines of each value, projected, plus a learned bias for each value."""

    waves: Tensor

    def __init__(self, values: Sequence[float] | Ints, periods: Sequence[float], width: int) -> None:
        super().__init__()
        angles = 2 * math.pi * torch.tensor(np.asarray(values, np.float32))[:, None] / torch.tensor(periods)
        self.register_buffer("waves", torch.cat([angles.sin(), angles.cos()], dim=1), persistent=False)
        self.project = nn.Linear(2 * len(periods), width, bias=False)
        self.biases = nn.Embedding(len(values), width)
        nn.init.normal_(self.biases.weight, std=0.1)

    def table(self) -> Tensor:
        return self.project(self.waves) + self.biases.weight


class Embeddings(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.fields = nn.ModuleList(
            Sinusoidal(values, periods, width)
            for values, periods in (
                (range(CLASSES[0]), _TIME_PERIODS),
                (range(CLASSES[1]), _PITCH_PERIODS),
                (DURATIONS, _TIME_PERIODS),
                (range(CLASSES[3]), (16, 32, 64)),
            )
        )
        self.order = Sinusoidal(range(MOST_NOTES + 1), (2, 4, 8, 16, 32, 64, 256), width)
        self.bar = Sinusoidal(range(CLASSES[0]), _TIME_PERIODS, width)
        self.instruments = nn.Embedding(DRUMS + 1, width)
        nn.init.zeros_(self.instruments.weight)  # so that one never seen in training changes nothing

    def tables(self) -> list[Tensor]:
        return [field.table() for field in self.fields if isinstance(field, Sinusoidal)]

    def context(self, ticks: Tensor, instruments: Tensor) -> Tensor:
        return F.embedding(ticks, self.bar.table()) + self.instruments(instruments)


def _blocks(width: int, layers: int, sigma_reparam: bool) -> list[Block]:
    return [Block(width, width // HEAD_WIDTH, sigma_reparam=sigma_reparam) for _ in range(layers)]


def _through(block: nn.Module, states: Tensor, packing: Packing | TracedPacking) -> Tensor:
    return block(states, attention=functools.partial(packing.attend, p=0.0, scale=None))


def _filled(rows: Tensor, packing: Packing | TracedPacking) -> Tensor:
    return F.pad(rows, (0, 0) * (rows.ndim - 1) + (0, packing.filler))


class Encoder(nn.Module):
    def __init__(self, width: int, layers: int, sigma_reparam: bool) -> None:
        super().__init__()
        self.embeddings = Embeddings(width)
        self.masks = nn.Embedding(len(CLASSES), width)
        self.blocks = nn.ModuleList(_blocks(width, layers, sigma_reparam))
        self.norm = nn.LayerNorm(width)
        self.queries = nn.Linear(width, _QUERIES, bias=False)
        self.pooled = nn.Sequential(
            nn.Linear(_QUERIES * width, 2 * width), nn.GELU(), nn.Linear(2 * width, 2 * LATENT)
        )

    def states(self, batch: Batch, masked: Tensor | None = None) -> Tensor:
        """[step, width]. The events that are `masked`, [step, field], are hidden."""
        packing, embeddings = batch.packing(), self.embeddings
        states = F.embedding(batch.owners, embeddings.context(batch.ticks, batch.instruments))
        for field, table in enumerate(embeddings.tables()):
            own = F.embedding(batch.events[:, field], table)
            states = states + (
                own if masked is None else own.where(~masked[:, field, None], self.masks.weight[field])
            )
        states = _filled(states, packing) + F.embedding(packing.positions, embeddings.order.table())
        for block in self.blocks:
            states = _through(block, states, packing)
        return self.norm(states[: len(batch.events)])

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The mean and the log variance, each [phrase, LATENT]."""
        states = self.states(batch)
        # Attention pooling, by a softmax within each phrase. The logits are bounded, so exp cannot overflow.
        weights = (10 * torch.tanh(self.queries(states).float() / 10)).exp()  # [step, query]
        totals = weights.new_zeros(len(batch.ticks), _QUERIES).index_add(0, batch.owners, weights)
        weighted = ((weights / F.embedding(batch.owners, totals))[..., None] * states[:, None]).flatten(1)
        pooled = weighted.new_zeros(len(totals), weighted.shape[1]).index_add(0, batch.owners, weighted)
        mean, log_variance = self.pooled(pooled).float().chunk(2, dim=1)
        return mean, (log_variance - 5).clamp(-15, 5)  # small at first: the decoder has seen no noise


def allowed_positions(before: Tensor, ticks: Tensor, order: Tensor) -> Tensor:
    """[step, class], given the note `before`. Notes rise in position, then in pitch, and a phrase has one."""
    classes = torch.arange(CLASSES[0], device=before.device)
    earliest = (before[:, 0] + (before[:, 1] == CLASSES[1] - 1)).where(order > 0, 0)
    inside = (classes >= earliest[:, None]) & (classes < ticks[:, None]) & (order < MOST_NOTES)[:, None]
    return inside | ((classes == END) & (order > 0)[:, None])


def allowed_pitches(before: Tensor, positions: Tensor, order: Tensor) -> Tensor:
    lowest = (before[:, 1] + 1).where((order > 0) & (positions == before[:, 0]), 0)
    return torch.arange(CLASSES[1], device=before.device) >= lowest[:, None]


class _Head(nn.Module):
    """One event's logits, from the step's state and the note's events so far."""

    def __init__(self, width: int, inner: int, classes: int) -> None:
        super().__init__()
        self.feed = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, inner), nn.GELU(), nn.Linear(inner, width)
        )
        self.norm = nn.LayerNorm(width)
        self.classes = nn.Embedding(classes, width)
        nn.init.normal_(self.classes.weight, std=0.02)

    def forward(self, states: Tensor) -> tuple[Tensor, Tensor]:
        states = states + self.feed(states)
        return F.linear(self.norm(states), self.classes.weight).float(), states


class Decoder(nn.Module):
    def __init__(self, width: int, layers: int, sigma_reparam: bool) -> None:
        super().__init__()
        self.embeddings, self.chained = Embeddings(width), Embeddings(width).fields[:3]
        # Once a phrase, so it can afford to be wide.
        self.unpack = nn.Sequential(
            nn.Linear(LATENT, 2 * width), nn.GELU(), nn.Linear(2 * width, (layers + 3) * width)
        )
        self.direct = nn.Linear(LATENT, (layers + 3) * width, bias=False)
        self.blocks = nn.ModuleList(_blocks(width, layers, sigma_reparam))
        inner = (width, 3 * width, 2 * width, width // 2)
        self.heads = nn.ModuleList(_Head(width, *sizes) for sizes in zip(inner, CLASSES, strict=True))

    def _guides(self, latents: Tensor) -> Tensor:
        """What the latent adds before each block, and before each head but the first."""
        return self.unpack(latents) + self.direct(latents)

    def _chained(self) -> list[Tensor]:
        return [field.table() for field in self.chained if isinstance(field, Sinusoidal)]

    @staticmethod
    def _inputs(before: Tensor, order: Tensor, tables: list[Tensor]) -> Tensor:
        # Without the velocity, whose small errors would otherwise spread to later notes.
        notes = sum(F.embedding(before[:, field], tables[field]) for field in range(3))
        return notes * (order > 0)[:, None] + F.embedding(order, tables[-1])

    def forward(self, latents: Tensor, batch: Batch) -> list[Tensor]:
        """Each field's logits, [step, class], given the true events before it."""
        packing, steps = batch.packing(causal=True), len(batch.events)
        events, owners = _filled(batch.events, packing), _filled(batch.owners, packing)
        before, order = events.roll(1, dims=0), packing.positions
        guides = F.embedding(owners, self._guides(latents)).chunk(len(self.blocks) + 3, dim=1)
        states = self._inputs(before, order, [*self.embeddings.tables(), self.embeddings.order.table()])
        states = states + F.embedding(owners, self.embeddings.context(batch.ticks, batch.instruments))
        for block, guide in zip(self.blocks, guides, strict=False):
            states = _through(block, states + guide, packing)
        logits, chained = [], self._chained()
        for field, head in enumerate(self.heads):
            if field:
                states = states + F.embedding(events[:, field - 1], chained[field - 1]) + guides[field - 4]
            own, states = head(states)
            logits.append(own)
        logits[0] = logits[0].where(allowed_positions(before, batch.ticks[owners], order), FORBIDDEN)
        logits[1] = logits[1].where(allowed_pitches(before, events[:, 0], order), FORBIDDEN)
        return [own[:steps] for own in logits]

    def decode(self, latents: Tensor, ticks: Tensor, instruments: Tensor) -> list[Ints]:
        """Each latent's likeliest events, [note, field], among those that the grammar allows."""
        tables, chained = [*self.embeddings.tables(), self.embeddings.order.table()], self._chained()
        guides, context = self._guides(latents), self.embeddings.context(ticks, instruments)
        going, before = torch.arange(len(latents), device=latents.device), ticks.new_zeros(len(latents), 4)
        pasts: list[list[Tensor]] = [[] for _ in self.blocks]
        found, owners = list[Tensor](), list[Tensor]()
        while len(going):
            order, own = torch.full_like(going, len(found)), guides[going].chunk(len(self.blocks) + 3, dim=1)
            states = self._inputs(before, order, tables) + context[going]
            for block, guide, past in zip(self.blocks, own, pasts, strict=False):
                states = block(states + guide, attention=functools.partial(attend_to_past, past))
            events: list[Tensor] = []
            for field, head in enumerate(self.heads):
                if field:
                    states = states + chained[field - 1][events[-1]] + own[field - 4]
                logits, states = head(states)
                logits = logits.nan_to_num(0).clamp(min=FORBIDDEN)
                if field == 0:
                    logits = logits.where(allowed_positions(before, ticks[going], order), -torch.inf)
                elif field == 1:
                    logits = logits.where(allowed_pitches(before, events[0], order), -torch.inf)
                events.append(logits.argmax(dim=1))
            on = events[0] != END
            going, before = going[on], torch.stack(events, dim=1)[on]
            pasts = [[x[on] for x in past] for past in pasts]
            found.append(before)
            owners.append(going)
        phrases = torch.cat(owners).cpu().numpy()
        notes = torch.cat(found).cpu().numpy()[np.argsort(phrases, kind="stable")]
        return np.split(notes, np.cumsum(np.bincount(phrases, minlength=len(latents)))[:-1])


def attend_to_past(past: list[Tensor], query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """All are [row, head, width]. `past` is the KV cache, and is extended in place."""
    new = [key[:, :, None], value[:, :, None]]
    past[:] = [torch.cat(pair, dim=2) for pair in zip(past, new, strict=True)] if past else new
    return attend(query[:, :, None], past[0], past[1], None)[:, :, 0]
