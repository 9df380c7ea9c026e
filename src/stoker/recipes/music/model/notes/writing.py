"""Writing a batch of songs, choice by choice."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import log_softmax
from torch import Tensor

from stoker.engine.public import Device
from stoker.recipes.music.data.phrases import END, FIELDS, Phrase
from stoker.recipes.music.data.song import Ints, Song
from stoker.recipes.music.model.network import Composer
from stoker.recipes.music.model.notes import form
from stoker.recipes.music.model.notes.assignment import UNKNOWN, Assignment
from stoker.recipes.music.model.notes.drafts import Drafts
from stoker.recipes.music.model.notes.hints import Hints
from stoker.recipes.music.model.notes.network import NotePrior
from stoker.recipes.music.model.notes.phrase import Surroundings
from stoker.recipes.music.model.notes.questions import Phrases
from stoker.recipes.music.model.notes.sheet import (
    NEW,
    OVER,
    SILENT,
    VARIATION,
    Places,
    Pool,
)
from stoker.recipes.music.model.request import Request
from stoker.recipes.music.model.vae import FORBIDDEN

Mask = NDArray[np.bool_]

# Each unlikely pitch is rare, but together they often put a note outside the chord.
_MIN_P = {"pitch": 0.03}
"""By field: a class is never drawn if it has less than this fraction of the likeliest one's probability."""


class _Writer:
    def __init__(self, model: Composer, requests: Sequence[Request], temperature: float, seed: int) -> None:
        assert isinstance(model.prior, NotePrior)
        self._model, self._prior, self._temperature = model, model.prior, temperature
        self._device, self._rng = Device(model.centre.device, "fp32"), np.random.default_rng(seed)
        pool, memories = Pool(), self._prior.blank_memories(len(requests))
        self._drafts = Drafts([Assignment(model, request, pool) for request in requests], pool, memories)

    def songs(self) -> list[Song]:
        drafts, slot = self._drafts, 0
        while slot < drafts.stops.max():
            drafts.branch(slot)
            rows = np.flatnonzero(slot < drafts.stops)
            at, states = drafts.sheet.at(rows, slot), self._read(slot)[self._moved(rows)]
            if (begins := at.track == 0).any():
                self._plan(*self._some(at, states, begins))
            if (goes_on := slot < drafts.stops[rows]).any():
                self._fill(*self._some(at, states, goes_on))
            drafts.resample(slot, self._rng)
            slot += 1
        return drafts.songs(self._rng)

    def _assignments(self, at: Places) -> list[Assignment]:
        return [self._drafts.assignments[row] for row in at.rows]

    def _moved(self, value: Any) -> Any:
        return self._device.move(torch.from_numpy(value) if isinstance(value, np.ndarray) else value)

    def _some(self, at: Places, states: Tensor, kept: Mask) -> tuple[Places, Tensor]:
        return at.where(kept), states[self._moved(np.flatnonzero(kept))]

    def _read(self, slot: int) -> Tensor:
        """The Mamba's step, for all drafts. What it gives for those that have ended is not used."""
        assignments = self._drafts.assignments
        labels = np.array([own.labels[min(slot, own.stop)] for own in assignments])
        numbers = np.array([own.numbers[min(slot, own.stop)] for own in assignments])
        past = form.past(self._drafts.sheet.at(np.arange(len(assignments)), slot))
        return self._prior.step(self._drafts.memories, *map(self._moved, (labels, numbers, *past)))

    def _draw(self, logits: NDArray[np.float32], allowed: Mask, min_p: float | None = None) -> Ints:
        logits = np.where(allowed, np.nan_to_num(logits).clip(FORBIDDEN), -np.inf)
        if min_p is not None:
            logits[logits < logits.max(axis=1, keepdims=True) + math.log(min_p)] = -np.inf
        return (logits + self._temperature * self._rng.gumbel(size=logits.shape)).argmax(axis=1)

    def _settle(self, at: Places, logits: Tensor, allowed: Mask, known: Ints) -> Ints:
        """Draw what is unknown, and weigh the drafts by what is known."""
        values, given = logits.cpu().numpy(), np.flatnonzero(known != UNKNOWN)
        self._drafts.log_weights[at.rows[given]] += log_softmax(values, axis=1)[given, known[given]]
        return np.where(known == UNKNOWN, self._draw(values, allowed), known)

    def _plan(self, at: Places, states: Tensor) -> None:
        """The echo and the chords of the bars that begin here."""
        sheet, slot = at.sheet, int(at.slots[0])
        bars, assignments = (
            [(row, slice(slot, slot + sheet.tracks[row])) for row in at.rows],
            self._assignments(at),
        )
        known = [
            UNKNOWN if own.wanted[bar].any() else sheet.find_echo(row, slot)
            for own, (row, bar) in zip(assignments, bars, strict=True)
        ]
        (echo, *chords), hints = self._prior.plan_choices(), form.echo_hints(at)
        logits, states = echo.given(states, self._moved(hints))
        allowed = hints.allowed.numpy().copy()
        allowed[:, OVER] = [slot >= own.may_end_from for own in assignments]
        echoes = self._settle(at, logits, allowed, np.array(known))
        self._drafts.stops[at.rows[echoes == OVER]] = slot
        for bar, own in zip(bars, echoes, strict=True):
            sheet.slots["echo"][bar] = own
        for half, choice in enumerate(chords):
            logits, states = choice.given(states, self._moved(hints := form.chord_hints(at, half)))
            drawn = self._settle(at, logits, hints.allowed.numpy(), at.own["chords"][:, half])
            for bar, own in zip(bars, drawn, strict=True):
                sheet.slots["chords"][..., half][bar] = own

    def _fill(self, at: Places, states: Tensor) -> None:
        """The kinds and the notes of these slots."""
        sheet, slot, assignments = at.sheet, int(at.slots[0]), self._assignments(at)
        wanted, begun = np.array([(own.wanted[slot], slot >= own.start) for own in assignments]).T
        known, hints = np.full(len(at), UNKNOWN), form.kind_hints(at)
        allowed = hints.allowed.numpy().copy()
        for place, row in enumerate(at.rows):
            if wanted[place]:
                allowed[place, SILENT] = assignments[place].may_rest(sheet.slots["phrase"][row], slot)
            else:
                known[place] = form.kind_class(*np.array(sheet.find_kind(row, slot)))
        echoed = self._moved(form.source_latents(at, at.own["echo"]))
        logits, states = self._prior.kind_logits(states, echoed, self._moved(hints))
        for row, number in zip(at.rows, self._settle(at, logits, allowed, known).tolist(), strict=True):
            sheet.set_kind(row, slot, *form.kind_and_lag(number))
        has_own_notes = np.isin(at.own["kind"], (NEW, VARIATION))
        if (heard := has_own_notes & ~wanted & begun).any():
            self._hear(*self._some(at, states, heard))
        if (written := has_own_notes & wanted).any():
            self._write(*self._some(at, states, written))

    def _hear(self, at: Places, states: Tensor) -> None:
        """Weigh the drafts by their given phrases. Velocities say little of a fit."""
        phrases = Phrases.at(at)
        losses = torch.stack(self._prior.phrase_losses(states, self._moved(phrases))[:3]).sum(dim=0)
        self._drafts.log_weights[at.rows] -= np.bincount(phrases.owners.numpy(), losses.cpu().numpy())

    def _write(self, at: Places, states: Tensor) -> None:
        around, prior = Surroundings(at), self._prior
        guides = prior.guides(states, self._moved(around.latents), self._moved(around.phrase_hints()))
        cursor, pasts = around.start(), [list[Tensor]() for _ in prior.blocks]
        found: list[list[Ints]] = [[] for _ in range(len(at))]
        while len(cursor.phrases):
            notes = np.empty((len(cursor.phrases), 0), np.int64)
            for field, choice in enumerate(prior.field_choices()):
                hints: Hints = around.hints(cursor, notes)
                moved = self._moved(hints)
                states = (states if field else guides) + choice.inputs(moved.inputs)
                logits, states = choice(states if field else prior.next_note(states, pasts), moved)
                drawn = self._draw(logits.cpu().numpy(), hints.allowed.numpy(), _MIN_P.get(FIELDS[field]))
                notes = np.c_[notes, drawn]
                if (notes[:, 0] == END).all():
                    break
            if not (going := notes[:, 0] != END).any():
                break
            if not going.all():
                kept = self._moved(np.flatnonzero(going))
                guides, pasts = guides[kept], [[own[kept] for own in past] for past in pasts]
            cursor = cursor.after(notes)
            for phrase, note in zip(cursor.phrases, cursor.before, strict=True):
                found[phrase].append(note)
        self._keep(at, [np.array(notes) for notes in found])

    def _keep(self, at: Places, written: Sequence[Ints]) -> None:
        """The Mamba reads a phrase as the VAE encodes it."""
        frames = [own.phrases[at.slots[0]] for own in self._assignments(at)]
        phrases = [
            Phrase(notes, own.ticks, own.instrument) for notes, own in zip(written, frames, strict=True)
        ]
        latents = self._model.standard(self._model.encode(phrases)[0], [True] * len(phrases)).numpy()
        numbers = [at.sheet.pool.add(*pair) for pair in zip(written, latents, strict=False)]
        at.sheet.slots["phrase"][at.rows, at.slots] = numbers


def write_songs(model: Composer, requests: Sequence[Request], temperature: float, seed: int) -> list[Song]:
    return _Writer(model, requests, temperature, seed).songs()
