"""A song as the prior reads it: one slot for each track of each bar, and then its ending."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from stoker.inputs.names import folded
from stoker.recipes.music.data.keys import Key
from stoker.recipes.music.data.phrases import DRUMS, Phrase, instruments_of
from stoker.recipes.music.data.prepare import Piece
from stoker.recipes.music.data.song import (
    BAR,
    LONGEST_BAR,
    MOST_TRACKS,
    PITCH,
    POSITION,
    QUARTER,
    TRACK,
    Ints,
    Meter,
    Song,
    Track,
    transposed,
)

NEW, SILENT, OVER = range(3)
"""What a slot holds. OVER + n repeats the track's phrase of n bars before."""
FARTHEST_REPEAT = 32
KINDS = OVER + 1 + FARTHEST_REPEAT
COUNTDOWN = 8
STYLE, LEFT = 0, 1
"""The columns of a slot's labels in which 0 means unknown."""
_DENSITY_BARS = 8
_BEAT_VALUES = 6


@dataclass(frozen=True)
class Template:
    """Defaults for a generated song, taken from a training song."""

    tracks: list[Track]
    meter: Meter
    tempo: float
    key: Key
    density: float
    style: str
    voices: list[list[float]] = dataclasses.field(default_factory=list)
    """For each track, its mean pitch and its notes at an onset."""


@dataclass(frozen=True)
class Repertoire:
    styles: list[str]
    densities: list[float]
    """Evenly spaced quantiles of the training songs' notes per quarter."""
    templates: list[Template]

    def density(self, notes_per_quarter: Any) -> Any:
        """The fraction of the training songs that are sparser."""
        return np.interp(notes_per_quarter, self.densities, np.linspace(0, 1, len(self.densities)))

    def template(self, piece: Piece) -> Template:
        song = piece.song
        density = float(self.density(notes_per_quarter(song)))
        style, voices = self.known_style(piece.style), voices_of(transposed(song, piece.key.shift))
        return Template(song.tracks, song.meter, song.tempo, piece.key, density, style, voices)

    def known_style(self, style: str) -> str:
        """As the model spells it, or empty if it has no such style."""
        alike = [own for own in self.styles if folded(own) == folded(style)]
        return style if style in alike else next(iter(alike), "")

    def label_counts(self) -> list[int]:
        return [
            len(self.styles) + 1,
            COUNTDOWN + 2,
            2,
            12,
            MOST_TRACKS**2,
            DRUMS + 1,
            LONGEST_BAR // 3 + 1,
            8,
            33,
            _BEAT_VALUES,
        ]


def notes_per_quarter(song: Song) -> float:
    return float(len(song.notes) * QUARTER / song.bar_starts[-1])


def voices_of(song: Song) -> list[list[float]]:
    """As in a `Template`, rounded so that they identify no song."""
    voices = []
    for track in range(len(song.tracks)):
        notes = song.notes[song.notes[:, TRACK] == track]
        onsets = len(np.unique(notes[:, BAR] * LONGEST_BAR + notes[:, POSITION]))
        pitch, stacked = notes[:, PITCH].sum() / max(1, len(notes)), len(notes) / max(1, onsets)
        voices.append([3.0 * round(pitch / 3), round(2 * stacked) / 2])
    return voices


def conditions(
    frame: Song, template: Template, repertoire: Repertoire, densities: NDArray[np.float64], ends: bool
) -> tuple[Ints, NDArray[np.float32]]:
    """The prior's conditioning, labels and numbers, for each slot and the end. `densities` is by bar."""
    count, tracks = len(frame.meters), len(frame.tracks)
    bars, track = np.divmod(np.arange(count * tracks + 1), tracks)
    real, key = np.minimum(bars, count - 1), template.key
    labels = np.broadcast_arrays(
        repertoire.styles.index(template.style) + 1 if template.style in repertoire.styles else 0,
        (1 + np.minimum(count - bars, COUNTDOWN)) * ends,
        int(key.minor),
        key.shift % 12,
        (tracks - 1) * MOST_TRACKS + track,
        np.array(instruments_of(frame))[track],
        np.array([meter.ticks // 3 for meter in frame.meters])[real],
        bars % 8,
        np.minimum(bars // 4, 32),
        # With the bar's length, this tells 3/4 from 6/8.
        np.array([min(meter.denominator.bit_length(), _BEAT_VALUES) - 1 for meter in frame.meters])[real],
    )
    numbers = np.broadcast_arrays(np.log2(template.tempo / 100), 4 * densities[real] - 2)
    return np.column_stack(labels), np.column_stack(numbers).astype(np.float32)


def bar_densities(song: Song, repertoire: Repertoire) -> NDArray[np.float64]:
    """The mean of the song's density and the local one, which gives more varied examples than songs do."""
    blocks = np.arange(len(song.meters)) // _DENSITY_BARS
    notes = np.bincount(blocks[song.notes[:, BAR]], minlength=blocks[-1] + 1)
    local = notes * QUARTER / np.bincount(blocks, np.diff(song.bar_starts))
    return (repertoire.density(local)[blocks] + repertoire.density(notes_per_quarter(song))) / 2


def kinds_of(slots: Sequence[Phrase], tracks: int) -> Ints:
    """Each slot's kind, and then OVER. A repeat keeps the previous bar's distance where it can."""
    keys, kinds = [phrase.key() for phrase in slots], np.full(len(slots) + 1, OVER)
    for slot, phrase in enumerate(slots):
        reach = range(1, min(FARTHEST_REPEAT, slot // tracks) + 1)
        backs = [back for back in reach if keys[slot - back * tracks] == keys[slot]]
        going_on = kinds[slot - tracks] - OVER if slot >= tracks else 0
        repeat = OVER + (going_on if going_on in backs else backs[0]) if backs else NEW
        kinds[slot] = repeat if len(phrase.notes) else SILENT
    return kinds


@dataclass(frozen=True)
class Slots:
    """Of one song, [slot, ...], or of a batch, [slot, row, ...]."""

    labels: Tensor
    numbers: Tensor
    kinds: Tensor
    """-1 is padding."""
    latents: Tensor
    """0 for silence."""
    past_kinds: Tensor
    """Of the slot before, and of the same track in the bar before."""
    past_latents: Tensor

    @classmethod
    def of(
        cls, labels: Ints, numbers: NDArray[Any], kinds: Ints, latents: NDArray[Any], tracks: int
    ) -> "Slots":
        def past(values: NDArray[Any], before_the_start: int) -> NDArray[Any]:
            start = np.full((tracks, *values.shape[1:]), before_the_start, values.dtype)
            padded = np.concatenate([start, values])
            return np.stack([padded[tracks - 1 : -1], padded[:-tracks]], axis=1)

        arrays = (labels, numbers, kinds, latents, past(kinds, OVER), past(latents, 0))
        return cls(*(torch.tensor(array) for array in arrays))

    def cut(self, start: int, stop: int) -> "Slots":
        return Slots(*(tensor[start:stop] for tensor in vars(self).values()))

    def length(self) -> int:
        return len(self.kinds)


@dataclass(frozen=True)
class SlotBatch(Slots):
    new: Tensor
    """The flat indices of the new phrases. Finding them on a GPU would force a sync."""


def collate_slots(rows: Sequence[Slots]) -> SlotBatch:
    padded = {
        f.name: pad_sequence([getattr(row, f.name) for row in rows], padding_value=-(f.name == "kinds"))
        for f in dataclasses.fields(Slots)
    }
    return SlotBatch(**padded, new=(padded["kinds"].flatten() == NEW).nonzero()[:, 0])


def forget_labels(slots: Any) -> Any:
    """Condition dropout, so that the model also works without a style, and can end a song by itself."""
    labels = slots.labels.clone()
    for column, probability in ((STYLE, 0.15), (LEFT, 0.5)):
        labels[:, column] *= np.random.random() >= probability
    return dataclasses.replace(slots, labels=labels)
