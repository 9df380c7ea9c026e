"""Writing a batch of songs, choice by choice.

The prior reads from left to right, so what is given later cannot be among its inputs. Such a song gets many
drafts instead, as in a particle filter: each is weighted by the probability that it gives to the given chords
and notes, and likelier drafts replace the others.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import log_softmax, softmax
from torch import Tensor

from stoker.engine.public import Device
from stoker.recipes.music.data.phrases import END, Phrase, filled, slots_of
from stoker.recipes.music.data.song import Ints, Song
from stoker.recipes.music.model.mamba import Memory
from stoker.recipes.music.model.network import Composer
from stoker.recipes.music.model.notes import form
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
    Sheet,
    slots_for,
)
from stoker.recipes.music.model.request import SHORTEST_FREE_SONG, Request
from stoker.recipes.music.model.vae import FORBIDDEN

DRAFTS = 64
_BARS_HEARD_AFTER_A_GAP = 2
_UNKNOWN = -1

Mask = NDArray[np.bool_]


class _Task:
    """A request, slot by slot."""

    def __init__(self, model: Composer, request: Request, pool: Pool) -> None:
        self.frame, wanted = request.frame, request.wanted
        self.phrases, self.tracks = slots_of(self.frame), wanted.shape[1]
        latents = model.standard(model.encode(self.phrases)[0], [len(p.notes) > 0 for p in self.phrases])
        self.slots = slots_for(self.frame, pool, latents.numpy())
        self.labels, self.numbers = request.conditions(model.setup.repertoire)
        self.wanted, open_bars = np.append(wanted, False), np.flatnonzero(wanted.any(axis=1))
        chords = self.slots["chords"][: -1 : self.tracks].copy()
        asked = np.full((1, 2), _UNKNOWN) if request.chords is None else request.chords
        chords[open_bars] = np.resize(asked, (len(open_bars), 2))
        self.slots["chords"][:-1] = chords.repeat(self.tracks, axis=0)
        self.first = int(self.wanted.argmax())
        self.stop = min(open_bars[-1] + 1 + _BARS_HEARD_AFTER_A_GAP, len(wanted)) * self.tracks
        self.may_end_from = (
            self.first + SHORTEST_FREE_SONG * self.tracks if request.bars is None else self.stop
        )
        is_plain = (
            request.chords is None and self.wanted[self.first : -1].all() and not self.first % self.tracks
        )
        self.drafts = 1 if is_plain else DRAFTS

    def song(self, slots: NDArray[Any], stop: int, pool: Pool) -> Song:
        count = len(self.phrases) if stop == self.stop else stop
        notes = [
            pool.notes[slots["phrase"][slot]] if self.wanted[slot] else self.phrases[slot].notes
            for slot in range(count)
        ]
        return filled(self.frame.first_bars(count // self.tracks), notes)


def _stacked(arrays: Sequence[NDArray[Any]]) -> NDArray[Any]:
    found = np.zeros((len(arrays), max(map(len, arrays)), *arrays[0].shape[1:]), arrays[0].dtype)
    for row, array in enumerate(arrays):
        found[row, : len(array)] = array
    return found


class _Writer:
    """A row is one draft."""

    def __init__(self, model: Composer, requests: Sequence[Request], temperature: float, seed: int) -> None:
        assert isinstance(model.prior, NotePrior)
        self._model, self._prior, self._temperature = model, model.prior, temperature
        self._device, self._rng, pool = (
            Device(model.centre.device, "fp32"),
            np.random.default_rng(seed),
            Pool(),
        )
        self._tasks = tasks = [_Task(model, request, pool) for request in requests]
        self._owners = owners = np.repeat(np.arange(len(tasks)), [task.drafts for task in tasks])
        tracks = np.array([task.tracks for task in tasks])
        self._sheet = Sheet(_stacked([task.slots for task in tasks])[owners], tracks[owners], pool)
        self._wanted = _stacked([task.wanted for task in tasks])[owners]
        self._labels = _stacked([task.labels for task in tasks])
        self._numbers = _stacked([task.numbers for task in tasks])
        self._stops = np.array([task.stop for task in tasks])[owners]
        self._may_end_from = np.array([task.may_end_from for task in tasks])[owners]
        # Before the bar of their first choice, drafts are all the same.
        self._weighed_from = np.array([task.first - task.first % task.tracks for task in tasks])[owners]
        self._memories, self._log_weights = self._prior.blank_memories(len(owners)), np.zeros(len(owners))

    def songs(self) -> list[Song]:
        slot = 0
        while len(rows := np.flatnonzero(slot < self._stops)):
            at, states = self._sheet.at(rows, slot), self._read(slot)[self._moved(rows)]
            if (begins := at.track == 0).any():
                self._plan(*self._some(at, states, begins))
            if (goes_on := slot < self._stops[rows]).any():
                self._fill(*self._some(at, states, goes_on))
            self._resample()
            slot += 1
        kept = [self._rng.choice(rows, p=softmax(self._log_weights[rows])) for rows in self._drafts()]
        sheet = self._sheet
        return [self._tasks[n].song(sheet.slots[r], self._stops[r], sheet.pool) for n, r in enumerate(kept)]

    def _drafts(self) -> list[Ints]:
        return [np.flatnonzero(self._owners == number) for number in range(len(self._tasks))]

    def _moved(self, value: Any) -> Any:
        return self._device.move(torch.from_numpy(value) if isinstance(value, np.ndarray) else value)

    def _some(self, at: Places, states: Tensor, kept: Mask) -> tuple[Places, Tensor]:
        return at.where(kept), states[self._moved(np.flatnonzero(kept))]

    def _read(self, slot: int) -> Tensor:
        past = form.past(self._sheet.at(np.arange(len(self._owners)), slot))
        inputs = self._labels[self._owners, slot], self._numbers[self._owners, slot], *past
        return self._prior.step(self._memories, *map(self._moved, inputs))

    def _draw(self, logits: NDArray[np.float32], allowed: Mask) -> Ints:
        noisy = np.nan_to_num(logits).clip(FORBIDDEN) + self._temperature * self._rng.gumbel(
            size=logits.shape
        )
        return np.where(allowed, noisy, -np.inf).argmax(axis=1)

    def _settle(self, at: Places, logits: Tensor, allowed: Mask, known: Ints) -> Ints:
        """Draw what is unknown, and weigh the drafts by what is known."""
        values, given = logits.cpu().numpy(), np.flatnonzero(known != _UNKNOWN)
        self._log_weights[at.rows[given]] += log_softmax(values, axis=1)[given, known[given]]
        return np.where(known == _UNKNOWN, self._draw(values, allowed), known)

    def _plan(self, at: Places, states: Tensor) -> None:
        """The echo and the chords of the bars that begin here."""
        sheet, slot = self._sheet, int(at.slots[0])
        bars = [(row, slice(slot, slot + sheet.tracks[row])) for row in at.rows]
        known = [_UNKNOWN if self._wanted[bar].any() else sheet.find_echo(bar[0], slot) for bar in bars]
        (echo, *chords), hints = self._prior.plan_choices(), form.echo_hints(at)
        logits, states = echo.given(states, self._moved(hints))
        allowed = hints.allowed.numpy().copy()
        allowed[:, OVER] = slot >= self._may_end_from[at.rows]
        echoes = self._settle(at, logits, allowed, np.array(known))
        self._stops[at.rows[echoes == OVER]] = slot
        for bar, own in zip(bars, echoes, strict=True):
            sheet.slots["echo"][bar] = own
        for half, choice in enumerate(chords):
            logits, states = choice.given(states, self._moved(hints := form.chord_hints(at, half)))
            drawn = self._settle(at, logits, hints.allowed.numpy(), at.own["chords"][:, half])
            for bar, own in zip(bars, drawn, strict=True):
                sheet.slots["chords"][..., half][bar] = own

    def _fill(self, at: Places, states: Tensor) -> None:
        """The kinds and the notes of these slots."""
        sheet, slot, wanted = self._sheet, int(at.slots[0]), self._wanted[at.rows, at.slots]
        known, hints = np.full(len(at), _UNKNOWN), form.kind_hints(at)
        allowed = hints.allowed.numpy().copy()
        for place, row in enumerate(at.rows):
            if wanted[place]:
                allowed[place, SILENT] = self._may_rest(row, slot)
            else:
                known[place] = form.kind_class(*np.array(sheet.find_kind(row, slot)))
        echoed = self._moved(form.source_latents(at, at.own["echo"]))
        logits, states = self._prior.kind_logits(states, echoed, self._moved(hints))
        for row, number in zip(at.rows, self._settle(at, logits, allowed, known).tolist(), strict=True):
            sheet.set_kind(row, slot, *form.kind_and_lag(number))
        has_own_notes = np.isin(at.own["kind"], (NEW, VARIATION))
        if (heard := has_own_notes & ~wanted & (slot >= self._weighed_from[at.rows])).any():
            self._hear(*self._some(at, states, heard))
        if (written := has_own_notes & wanted).any():
            self._write(*self._some(at, states, written))

    def _may_rest(self, row: int, slot: int) -> bool:
        """No bar is silent in all its tracks: a song has the length that was asked for."""
        start = slot - slot % self._sheet.tracks[row]
        stop = start + self._sheet.tracks[row]
        return bool(
            self._sheet.slots["phrase"][row, start:stop].any() or self._wanted[row, slot + 1 : stop].any()
        )

    def _hear(self, at: Places, states: Tensor) -> None:
        """Weigh the drafts by their given phrases. Velocities say little of a fit."""
        phrases = Phrases.at(at)
        losses = torch.stack(self._prior.phrase_losses(states, self._moved(phrases))[:3]).sum(dim=0)
        self._log_weights[at.rows] -= np.bincount(phrases.owners.numpy(), losses.cpu().numpy())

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
                notes = np.c_[notes, self._draw(logits.cpu().numpy(), hints.allowed.numpy())]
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
        frames = [self._tasks[self._owners[r]].phrases[s] for r, s in zip(at.rows, at.slots, strict=True)]
        phrases = [
            Phrase(notes, own.ticks, own.instrument) for notes, own in zip(written, frames, strict=True)
        ]
        latents = self._model.standard(self._model.encode(phrases)[0], [True] * len(phrases)).numpy()
        numbers = [self._sheet.pool.add(*pair) for pair in zip(written, latents, strict=False)]
        self._sheet.slots["phrase"][at.rows, at.slots] = numbers

    def _resample(self) -> None:
        """Systematic resampling, once the weights amount to fewer than half of a song's drafts."""
        parents = np.arange(len(self._owners))
        for rows in self._drafts():
            weights = softmax(self._log_weights[rows])
            if 1 / np.square(weights).sum() < len(rows) / 2:
                marks = (self._rng.random() + np.arange(len(rows))) / len(rows)
                parents[rows] = rows[np.searchsorted(weights.cumsum()[:-1], marks)]
                self._log_weights[rows] = 0
        if len(changed := np.flatnonzero(parents != np.arange(len(parents)))):
            self._sheet.slots[changed] = self._sheet.slots[parents[changed]]
            self._stops, kept = self._stops[parents], self._moved(parents)
            self._memories = [Memory(own.recent[:, kept], own.state[kept]) for own in self._memories]


def write_songs(model: Composer, requests: Sequence[Request], temperature: float, seed: int) -> list[Song]:
    return _Writer(model, requests, temperature, seed).songs()
