"""Generating a batch of songs. A prior over latents does so here, slot by slot."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from stoker.recipes.music.data.phrases import filled, slots_of
from stoker.recipes.music.data.sequences import (
    KINDS,
    NEW,
    OVER,
    SILENT,
    Slots,
    collate_slots,
    kinds_of,
)
from stoker.recipes.music.data.song import LATENT, Ints, Song
from stoker.recipes.music.model.network import Composer, LatentPrior
from stoker.recipes.music.model.notes.writing import write_songs
from stoker.recipes.music.model.request import SHORTEST_FREE_SONG, Request


class _Draft:
    def __init__(self, model: Composer, request: Request) -> None:
        self.request, self.frame = request, request.frame
        self.tracks, self.phrases = len(self.frame.tracks), slots_of(self.frame)
        self.given, self.end = int((~request.wanted).sum()), len(self.phrases)
        sounding = [len(phrase.notes) > 0 for phrase in self.phrases]
        labels, numbers = request.conditions(model.setup.repertoire)
        self.kinds = kinds_of(self.phrases, self.tracks)
        self.latents = model.standard(model.encode(self.phrases)[0], sounding).numpy()
        self.slots = Slots.of(labels, numbers, self.kinds, self.latents, self.tracks)

    def source(self, slot: int) -> int:
        return slot - (self.kinds[slot] - OVER) * self.tracks

    def past(self, slot: int) -> tuple[list[int], list[np.ndarray]]:
        indices = [min(slot, self.end) - back for back in (1, self.tracks)]
        kinds = [self.kinds[at] if at >= 0 else OVER for at in indices]
        return kinds, [self.latents[at] if at >= 0 else np.zeros(LATENT, np.float32) for at in indices]

    def allowed(self, slot: int) -> np.ndarray:
        """Which kinds the slot may have. A repeat needs a phrase in a bar of the same length."""
        allowed, (bar, track) = np.zeros(KINDS, bool), divmod(slot, self.tracks)
        # No bar is silent in all its tracks: a song has the length that was asked for.
        allowed[NEW] = True
        allowed[SILENT] = track < self.tracks - 1 or (self.kinds[slot - track : slot] != SILENT).any()
        written = bar - self.given // self.tracks
        allowed[OVER] = self.request.bars is None and track == 0 and written >= SHORTEST_FREE_SONG
        for back in range(1, min(KINDS - OVER - 1, bar) + 1):
            at = slot - back * self.tracks
            allowed[OVER + back] = (
                self.kinds[at] != SILENT and self.phrases[at].ticks == self.phrases[slot].ticks
            )
        return allowed

    def write(self, slot: int, kind: int, latent: np.ndarray) -> None:
        self.kinds[slot] = kind
        self.latents[slot] = latent if kind == NEW else self.latents[self.source(slot)] if kind > OVER else 0
        self.end = slot if kind == OVER else self.end

    def song(self, model: Composer) -> Song:
        new = [self.given <= slot < self.end and kind == NEW for slot, kind in enumerate(self.kinds[:-1])]
        latents = torch.from_numpy(self.latents) * model.spread.cpu() + model.centre.cpu()
        slots: list[Ints] = model.decode(latents, self.phrases, new)[: self.end]
        for slot in range(self.end):
            if slot < self.given:
                slots[slot] = self.phrases[slot].notes
            elif self.kinds[slot] > OVER:
                slots[slot] = slots[self.source(slot)]
        return filled(self.frame.first_bars(self.end // self.tracks), slots)


@torch.inference_mode()
def compose(model: Composer, requests: Sequence[Request], temperature: float, seed: int) -> list[Song]:
    if not isinstance(prior := model.prior, LatentPrior):
        return write_songs(model, requests, temperature, seed)
    drafts, device = [_Draft(model, request) for request in requests], model.centre.device
    rng, memories = np.random.default_rng(seed), prior.blank_memories(len(drafts))
    given = collate_slots([draft.slots for draft in drafts])

    def tensor(values: object) -> Tensor:
        return torch.from_numpy(np.asarray(values)).to(device)

    slot = 0
    while slot < max(draft.end for draft in drafts):
        past = map(tensor, zip(*(draft.past(slot) for draft in drafts), strict=True))
        states = prior.step(memories, given.labels[slot].to(device), given.numbers[slot].to(device), *past)
        if rows := [row for row, draft in enumerate(drafts) if draft.given <= slot < draft.end]:
            noise = temperature * rng.gumbel(size=(len(rows), KINDS))
            logits = prior.kinds(states[rows]).cpu().numpy() + noise
            kinds = np.where([drafts[row].allowed(slot) for row in rows], logits, -np.inf).argmax(axis=1)
            latents = temperature * rng.standard_normal((len(rows), LATENT), np.float32)
            if (kinds == NEW).any():
                latents = prior.head.draw(states[rows], tensor(latents)).cpu().numpy()
            for row, kind, latent in zip(rows, kinds, latents, strict=True):
                drafts[row].write(slot, kind, latent)
        slot += 1
    return [draft.song(model) for draft in drafts]


def from_random_latents(model: Composer, like: Song, rng: np.random.Generator) -> Song:
    """The baseline: the song's own rests, and for each phrase a draw from the VAE's standard normal."""
    phrases = slots_of(like)
    latents = torch.from_numpy(rng.standard_normal((len(phrases), LATENT), np.float32))
    return filled(like, model.decode(latents, phrases, [len(phrase.notes) > 0 for phrase in phrases]))
