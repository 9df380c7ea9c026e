"""Phrases, each one bar of one track, and the batches that the VAE reads."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from stoker.inputs.cache import Ragged, key_of
from stoker.nn.packing import Packing, TracedPacking, mask_of
from stoker.recipes.music.data.song import (
    BAR,
    DURATIONS,
    LONGEST_BAR,
    POSITION,
    TRACK,
    VELOCITIES,
    Ints,
    Song,
    in_order,
    nearest,
)

FIELDS = ("position", "pitch", "duration", "velocity")
"""A note's events, each a class. The class of a position is its tick."""
END = LONGEST_BAR
"""The position that ends a phrase."""
ENDING = np.array([[END, 0, 0, 0]])
CLASSES = (LONGEST_BAR + 1, 128, len(DURATIONS), len(VELOCITIES))
DRUMS = 128
"""The instrument after the 128 programs."""


@dataclass(frozen=True)
class Phrase:
    notes: Ints
    """[note, field], by position and then by pitch."""
    ticks: int
    """Of its bar."""
    instrument: int

    def length(self) -> int:
        return len(self.notes) + 1

    def key(self) -> int:
        """Equal for phrases that differ only in their velocities."""
        return key_of(f"{self.ticks} {self.instrument} {self.notes[:, :3].tolist()}")


def slots_of(song: Song) -> list[Phrase]:
    """Bar by bar and track by track, with empty phrases for silence."""
    notes, tracks = song.notes, len(song.tracks)
    events = notes[:, POSITION:].copy()
    events[:, 2], events[:, 3] = nearest(DURATIONS, events[:, 2]), nearest(VELOCITIES, events[:, 3])
    starts = np.searchsorted(
        notes[:, BAR] * tracks + notes[:, TRACK], np.arange(len(song.meters) * tracks + 1)
    )
    rows, instruments = Ragged(events, starts), instruments_of(song)
    return [
        Phrase(rows[slot], song.meters[slot // tracks].ticks, instruments[slot % tracks])
        for slot in range(len(rows))
    ]


def instruments_of(song: Song) -> list[int]:
    return [DRUMS if track.drums else track.program for track in song.tracks]


def filled(frame: Song, slots: Sequence[Ints]) -> Song:
    """`frame` with the events of each slot in place of its own notes."""
    events = np.concatenate([np.empty((0, 4), np.int64), *slots])
    bars, tracks = np.divmod(
        np.repeat(np.arange(len(slots)), [len(slot) for slot in slots]), len(frame.tracks)
    )
    notes = np.column_stack([bars, tracks, events[:, :2], DURATIONS[events[:, 2]], VELOCITIES[events[:, 3]]])
    return Song(frame.tracks, frame.meters, frame.tempos, in_order(notes.astype(np.int64)))


@dataclass(frozen=True)
class Batch:
    """Phrases, packed without padding. Each has a step for each note, and one for its end."""

    events: Tensor
    """[step, field]: the notes, and then the end."""
    owners: Tensor
    """[step]: the index of the step's phrase."""
    lengths: tuple[int, ...]
    ticks: Tensor
    """[phrase], as are the instruments."""
    instruments: Tensor
    mask: Tensor
    """[phrase, step]: the attention mask, for compiled code, which would treat `lengths` as constants."""

    def packing(self, causal: bool = False) -> Packing | TracedPacking:
        if torch.compiler.is_compiling():
            return TracedPacking(self.mask, len(self.events), causal)
        return Packing(self.lengths, self.events.device, causal)


def with_ends(phrases: Sequence[Ints]) -> Ragged:
    """Each phrase's notes, and then its end."""
    events = np.concatenate([ENDING[:0], *(part for notes in phrases for part in (notes, ENDING))])
    return Ragged(events, np.cumsum([0, *(len(notes) + 1 for notes in phrases)]))


def collate(phrases: Sequence[Phrase]) -> Batch:
    lengths = tuple(phrase.length() for phrase in phrases)
    return Batch(
        torch.from_numpy(with_ends([phrase.notes for phrase in phrases]).values).long(),
        torch.from_numpy(np.repeat(np.arange(len(phrases)), lengths)),
        lengths,
        torch.tensor([phrase.ticks for phrase in phrases]),
        torch.tensor([phrase.instrument for phrase in phrases]),
        mask_of(lengths),
    )


def augment(phrase: Phrase) -> Phrase:
    """Randomly transpose the phrase, or drop some of its notes."""
    notes, draws = phrase.notes.copy(), np.random.random(2)
    if draws[0] < 0.3 and phrase.instrument != DRUMS:
        notes[:, 1] += np.clip(np.random.randint(-7, 8), -notes[:, 1].min(), 127 - notes[:, 1].max())
    if draws[1] < 0.3 and (kept := np.random.random(len(notes)) > 0.2).any():
        notes = notes[kept]
    return Phrase(notes, phrase.ticks, phrase.instrument)
