"""The whole model: the phrase VAE, and the prior over its latents."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stoker.engine.public import Device
from stoker.inputs.chunks import in_chunks
from stoker.nn.dropout import Dropout
from stoker.recipes.music.config import Head
from stoker.recipes.music.data.phrases import CLASSES, Phrase, collate
from stoker.recipes.music.data.sequences import KINDS, Repertoire, Slots
from stoker.recipes.music.data.song import Ints
from stoker.recipes.music.model.heads import Flow, Regression
from stoker.recipes.music.model.mamba import Mamba, Memory
from stoker.recipes.music.model.vae import LATENT, Decoder, Encoder

_PHRASES_AT_ONCE = 512
_INPUT_NOISE = 0.2


@dataclass(frozen=True)
class Setup:
    """All of a model but its tensors."""

    width: int
    layers: int
    sigma_reparam: bool
    prior_width: int
    prior_layers: int
    head: Head
    repertoire: Repertoire


class Prior(nn.Module):
    """A Mamba over slots. At each it predicts the slot's kind, and the latent of a new phrase."""

    offsets: Tensor

    def __init__(self, setup: Setup) -> None:
        super().__init__()
        width, counts = setup.prior_width, [*setup.repertoire.label_counts(), KINDS, KINDS]
        self.register_buffer("offsets", torch.tensor([0, *counts[:-1]]).cumsum(0), persistent=False)
        self.labels = nn.Embedding(sum(counts), width)
        nn.init.normal_(self.labels.weight, std=0.05)
        self.numbers = nn.Linear(2, width, bias=False)
        self.past = nn.Linear(2 * LATENT, width)
        self.dropout = Dropout(0.1)
        self.layers = nn.ModuleList(Mamba(width) for _ in range(setup.prior_layers))
        self.norm = nn.RMSNorm(width)
        self.kinds = nn.Linear(width, KINDS)
        self.head = Flow(width) if setup.head == "flow" else Regression(width)

    def _inputs(self, labels: Tensor, numbers: Tensor, past_kinds: Tensor, past_latents: Tensor) -> Tensor:
        given = self.labels(torch.cat([labels, past_kinds], dim=-1) + self.offsets).sum(dim=-2)
        if self.training:  # in generation it reads its own samples, which are noisier than real latents
            past_latents = past_latents + _INPUT_NOISE * torch.randn_like(past_latents)
        return given + self.numbers(numbers) + self.dropout(self.past(past_latents.flatten(-2)))

    def forward(self, slots: Slots) -> Tensor:
        """[slot, row, width]."""
        states = self._inputs(slots.labels, slots.numbers, slots.past_kinds, slots.past_latents)
        for layer in self.layers:
            states = layer(states)
        return self.dropout(self.norm(states))

    def blank_memories(self, rows: int) -> list[Memory]:
        return [layer.blank_memory(rows) for layer in self.layers if isinstance(layer, Mamba)]

    def step(self, memories: list[Memory], *inputs: Tensor) -> Tensor:
        """As `forward`, for one slot of each row. It updates `memories`."""
        states = self._inputs(*inputs)
        for number, layer in enumerate(self.layers):
            assert isinstance(layer, Mamba)
            states, memories[number] = layer.step(states, memories[number])
        return self.norm(states)


class Composer(nn.Module):
    centre: Tensor
    spread: Tensor

    def __init__(self, setup: Setup) -> None:
        super().__init__()
        self.setup = setup
        self.encoder = Encoder(setup.width, setup.layers, setup.sigma_reparam)
        self.infilling = nn.ModuleList(nn.Linear(setup.width, classes) for classes in CLASSES)
        self.decoder = Decoder(setup.width, setup.layers, setup.sigma_reparam)
        self.prior = Prior(setup)
        # The prior's latents are standardised, with one scale for all, so that unused dimensions stay small.
        self.register_buffer("centre", torch.zeros(LATENT))
        self.register_buffer("spread", torch.ones(()))

    @torch.no_grad()
    def encode(self, phrases: Sequence[Phrase]) -> tuple[Tensor, Tensor]:
        """The means and log variances, on the host. Both are 0 for silence."""
        found = torch.zeros(2, len(phrases), LATENT)
        sounding = [index for index, phrase in enumerate(phrases) if len(phrase.notes)]
        for rows in in_chunks(sounding, _PHRASES_AT_ONCE):
            batch = Device(self.centre.device, "fp32").move(collate([phrases[row] for row in rows]))
            found[:, rows] = torch.stack(self.encoder(batch)).cpu()
        return found[0], found[1]

    @torch.no_grad()
    def decode(self, latents: Tensor, frames: Sequence[Phrase], sounding: Sequence[bool]) -> list[Ints]:
        """The events of each latent that is `sounding`, in the bar and on the instrument of its frame."""
        slots, device = [np.empty((0, 4), np.int64)] * len(frames), self.centre.device
        for rows in in_chunks(np.flatnonzero(sounding).tolist(), _PHRASES_AT_ONCE):
            ticks, instruments = torch.tensor(
                [(frames[r].ticks, frames[r].instrument) for r in rows], device=device
            ).T
            for row, events in zip(
                rows, self.decoder.decode(latents[rows].to(device), ticks, instruments), strict=True
            ):
                slots[row] = events
        return slots

    def standard(self, latents: Tensor, sounding: Sequence[bool]) -> Tensor:
        """Standardise the VAE's latents for the prior, and add a row of zeros for the ending."""
        z_scores = (latents - self.centre.cpu()) / self.spread.cpu() * torch.tensor(sounding)[:, None]
        return F.pad(z_scores, (0, 0, 0, 1))
