"""The whole model: the phrase VAE, and the prior over its latents."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stoker.engine.public import Device
from stoker.inputs.chunks import in_chunks
from stoker.recipes.music.config import Head
from stoker.recipes.music.data.phrases import CLASSES, Phrase, collate
from stoker.recipes.music.data.sequences import KINDS, Repertoire, Slots
from stoker.recipes.music.data.song import LATENT, Ints
from stoker.recipes.music.model.backbone import Backbone
from stoker.recipes.music.model.heads import Flow, Regression
from stoker.recipes.music.model.notes.network import NotePrior
from stoker.recipes.music.model.vae import Decoder, Encoder

_PHRASES_AT_ONCE = 512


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


class LatentPrior(Backbone):
    """At each slot it predicts the slot's kind, and the latent of a new phrase."""

    def __init__(self, setup: Setup) -> None:
        width = setup.prior_width
        super().__init__(width, setup.prior_layers, [*setup.repertoire.label_counts(), KINDS, KINDS])
        self.kinds = nn.Linear(width, KINDS)
        self.head = Flow(width) if setup.head == "flow" else Regression(width)

    def states(self, slots: Slots) -> Tensor:
        return self(slots.labels, slots.numbers, slots.past_kinds, slots.past_latents)


class Composer(nn.Module):
    centre: Tensor
    spread: Tensor

    def __init__(self, setup: Setup) -> None:
        super().__init__()
        self.setup = setup
        self.encoder = Encoder(setup.width, setup.layers, setup.sigma_reparam)
        self.infilling = nn.ModuleList(nn.Linear(setup.width, classes) for classes in CLASSES)
        self.decoder = Decoder(setup.width, setup.layers, setup.sigma_reparam)
        self.prior = (
            NotePrior(setup.prior_width, setup.prior_layers, setup.repertoire)
            if setup.head == "notes"
            else LatentPrior(setup)
        )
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
