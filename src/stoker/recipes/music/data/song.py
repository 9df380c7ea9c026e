"""A song on the grid: tracks, bars and notes."""

import os
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]

QUARTER = 24
"""Ticks per quarter note, enough for both 32nd notes and triplets."""
LONGEST_BAR = 16 * QUARTER
MOST_TRACKS = 16
MOST_NOTES = 128
"""In one bar of one track."""
USUAL_TEMPO = 120.0
LATENT = 64
"""The size of a phrase's latent."""

# Every sixteenth up to eight quarters, then whole quarters; triplets; dotted sixteenths and their like.
DURATIONS = np.array(
    sorted({*range(6, 193, 6), *range(216, 385, 24), *range(4, 48, 4), 56, 64, 80, *range(3, 24, 3)})
)
VELOCITIES = np.arange(4, 128, 8)

BAR, TRACK, POSITION, PITCH, DURATION, VELOCITY = range(6)
"""The columns of a song's notes."""

ROLES = frozenset(
    "melody lead bridge vocal vocals voice soprano alto tenor baritone bass harmony chords "
    "accompaniment".split()
)
_PARTS = ROLES | {
    *"pad piano organ guitar strings violin viola cello flute brass synth drums percussion".split()
}


@dataclass(frozen=True)
class Track:
    name: str
    program: int
    drums: bool

    @property
    def part(self) -> str:
        """Its name if that is a plain part name, else "": other names may hold personal data."""
        return self.name if self.name.casefold() in _PARTS else ""


@dataclass(frozen=True)
class Meter:
    numerator: int = 4
    denominator: int = 4

    @property
    def ticks(self) -> int:
        return 4 * QUARTER * self.numerator // self.denominator

    @classmethod
    def lasting(cls, ticks: int) -> "Meter":
        """The plainest meter of a length that is a whole number of 32nd notes."""
        denominator = next(d for d in (4, 8, 16, 32) if ticks * d % (4 * QUARTER) == 0)
        return cls(ticks * denominator // (4 * QUARTER), denominator)


@dataclass(frozen=True, eq=False)
class Song:
    tracks: list[Track]
    meters: list[Meter]
    """One a bar."""
    tempos: list[tuple[int, float]]
    """(first tick, quarter notes per minute). The first starts at 0."""
    notes: Ints
    """[note, 6]: bar, track, position, pitch, duration and velocity, sorted so. Times are ticks."""
    midi: bytes | None = field(default=None, init=False, repr=False)
    """If it has a user's own notes, the file that holds them exactly. A changed copy has none."""

    def saved_as(self, midi: bytes) -> "Song":
        object.__setattr__(copy := replace(self), "midi", midi)
        return copy

    @property
    def bar_starts(self) -> Ints:
        """In ticks, and last the song's end."""
        return np.cumsum([0, *(meter.ticks for meter in self.meters)])

    @property
    def tempo(self) -> float:
        """The one that holds for the most ticks."""
        ticks, tempos = zip(*self.tempos, strict=True)
        spans = np.diff(np.minimum([*ticks, np.inf], self.bar_starts[-1]))
        distinct, owners = np.unique(tempos, return_inverse=True)
        return float(distinct[np.bincount(owners, spans).argmax()])

    @property
    def meter(self) -> Meter:
        """The one that most bars have."""
        return max(dict.fromkeys(self.meters), key=self.meters.count)

    @property
    def pitched(self) -> NDArray[np.bool_]:
        """Which notes are no drums."""
        return ~np.array([track.drums for track in self.tracks], bool)[self.notes[:, TRACK]]

    def first_bars(self, count: int) -> "Song":
        return Song(self.tracks, self.meters[:count], self.tempos, self.notes[self.notes[:, BAR] < count])

    def save(self, path: str | os.PathLike[str], soundfont: str | os.PathLike[str] | None = None) -> None:
        """As a MIDI file or, if the name ends in .wav, as sound."""
        from stoker.recipes.music.data.midi.sound import file_bytes

        Path(path).write_bytes(file_bytes(self, Path(path), None if soundfont is None else Path(soundfont)))

    def draw(self, path: str | os.PathLike[str]) -> None:
        """Its piano roll, as PNG, SVG or PDF."""
        from stoker.recipes.music.evaluation.pictures import save_piano_roll

        save_piano_roll(self, Path(path))


def in_order(notes: Ints) -> Ints:
    """Sorted. Of notes with one onset and pitch in a track, the longest stays."""
    notes = notes[np.lexsort((-notes[:, DURATION], *notes[:, PITCH::-1].T))]
    return notes[np.append(True, (np.diff(notes[:, :DURATION], axis=0) != 0).any(axis=1))[: len(notes)]]


def transposed(song: Song, semitones: int) -> Song:
    """Drums stay. A note that would leave MIDI's range moves by an octave less."""
    notes = song.notes.copy()
    pitches = notes[:, PITCH] + semitones * song.pitched
    notes[:, PITCH] = pitches + 12 * (pitches < 0) - 12 * (pitches > 127)
    return Song(song.tracks, song.meters, song.tempos, in_order(notes))


def nearest(table: Ints, values: NDArray[np.number]) -> Ints:
    """The indices of the nearest entries of a sorted table."""
    return np.searchsorted((table[:-1] + table[1:]) / 2, values)
