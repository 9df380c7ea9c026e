"""Songs as the prior reads and writes them: their phrases, and how each bar relates to earlier ones.

A bar may **echo** an earlier bar, as those of a second verse do. A phrase is silent or new, or it repeats or
varies an earlier phrase of its track, its **source**. A **lag** counts the bars back to either.
"""

import functools
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.recipes.music.data.chords import NO_CHORD, chords_of, middle_of
from stoker.recipes.music.data.phrases import slots_of
from stoker.recipes.music.data.song import LATENT, Ints, Song

SILENT, NEW, REPEAT, VARIATION = range(4)
LONGEST_LAG = 64
LAGS = np.arange(1, LONGEST_LAG + 1)
OVER = LONGEST_LAG + 1
"""The echo after the last bar. An echo of 0 is none."""
_LEAST_FOR_A_VARIATION, _LEAST_FOR_AN_ECHO = 0.5, 0.4
# Of nearly equal candidates, the one that is easier to predict wins.
_GOING_ON, _A_BAR_FURTHER = 0.08, -0.001
_CHORDS_IN_AN_ECHO = 0.25


@dataclass
class Pool:
    """Phrases by number. Number 0 is silence."""

    notes: list[Ints] = field(default_factory=lambda: [np.empty((0, 4), np.int64)])
    latents: list[NDArray[np.float32]] = field(default_factory=lambda: [np.zeros(LATENT, np.float32)])

    def __post_init__(self) -> None:
        self._sets = functools.cache(functools.partial(_as_sets, self.notes))

    def add(self, notes: Ints, latent: NDArray[np.float32]) -> int:
        if not len(notes):
            return 0
        self.notes.append(notes)
        self.latents.append(latent)
        return len(self.notes) - 1

    def likeness(self, phrase: int, other: int) -> float:
        """The mean of three F1 scores: by onset, by pitch too, and by duration too."""
        if not (phrase and other):
            return 0.0
        pairs = zip(self._sets(phrase), self._sets(other), strict=True)
        return sum(2 * len(a & b) / (len(a) + len(b)) for a, b in pairs) / 3

    def latents_of(self, phrases: Ints) -> NDArray[np.float32]:
        found = np.array([self.latents[phrase] for phrase in phrases.ravel().tolist()], np.float32)
        return found.reshape(*phrases.shape, LATENT)


def _as_sets(notes: list[Ints], phrase: int) -> list[set[int]]:
    codes = (notes[phrase][:, :3] << [0, 9, 16]).cumsum(axis=1)
    return [set(column) for column in codes.T.tolist()]


COLUMNS = np.dtype(
    [
        *((name, np.int32) for name in ("phrase", "kind", "lag", "echo", "ticks", "middle", "drums")),
        ("chords", np.int32, 2),
    ]
)
"""What a slot holds. The echo, the ticks, the middle and the chords are those of its bar."""
_BEFORE_THE_START = np.array((0, SILENT, 0, OVER, 0, 0, 0, [NO_CHORD] * 2), COLUMNS)


def slots_for(song: Song, pool: Pool, latents: NDArray[np.float32]) -> NDArray[Any]:
    """The song's slots and then its end, still without kinds, lags and echoes. Its phrases go to the pool."""
    slots, tracks = np.full(len(song.meters) * len(song.tracks) + 1, _BEFORE_THE_START), len(song.tracks)
    own = slots[:-1]
    own["phrase"] = [pool.add(p.notes, latent) for p, latent in zip(slots_of(song), latents, strict=False)]
    own["ticks"] = np.repeat([meter.ticks for meter in song.meters], tracks)
    own["middle"] = np.repeat([middle_of(meter) for meter in song.meters], tracks)
    own["drums"] = [track.drums for track in song.tracks] * len(song.meters)
    own["chords"] = chords_of(song).repeat(tracks, axis=0)
    return slots


@dataclass(frozen=True)
class Sheet:
    """Several songs, or several drafts of one."""

    slots: NDArray[Any]
    """[row, slot] of COLUMNS."""
    tracks: Ints
    """[row]."""
    pool: Pool

    def at(self, rows: Ints, slots: Ints | int) -> "Places":
        return Places(self, *np.broadcast_arrays(rows, slots))

    def _likeness(self, row: int, slot: int) -> NDArray[np.float64]:
        """[lag]: of the slot's phrase with its track's earlier ones, in bars of the same length."""
        own, earlier = self.slots[row, slot], self.slots[row, slot :: -self.tracks[row]][1:OVER]
        others, phrase = (earlier["phrase"] * (earlier["ticks"] == own["ticks"])).tolist(), int(own["phrase"])
        known = {other: self.pool.likeness(phrase, other) for other in set(others)}
        return np.array([known[other] for other in others] + [0.0] * (LONGEST_LAG - len(others)))

    def find_echo(self, row: int, slot: int) -> int:
        """Of the bar that begins at `slot`, all of whose phrases and chords are known."""
        tracks, own = self.tracks[row], self.slots[row, slot]
        earlier = self.slots[row, slot::-tracks][1:OVER]
        sounding = slot + np.flatnonzero(self.slots["phrase"][row, slot : slot + tracks])
        if not len(earlier) or not len(sounding):
            return 0
        notes = np.mean([self._likeness(row, at) for at in sounding.tolist()], axis=0)[: len(earlier)]
        scores = notes + _CHORDS_IN_AN_ECHO * ((earlier["chords"] == own["chords"]).mean(axis=1) - notes)
        lags = LAGS[: len(earlier)]
        scores += _GOING_ON * (lags == earlier["echo"][0]) + _A_BAR_FURTHER * lags
        scores *= earlier["ticks"] == own["ticks"]
        return int(lags[scores.argmax()]) if scores.max() >= _LEAST_FOR_AN_ECHO else 0

    def find_kind(self, row: int, slot: int) -> tuple[int, int]:
        """The kind and the lag of a phrase that is known, as is its bar's echo."""
        own, tracks = self.slots[row, slot], self.tracks[row]
        if not own["phrase"]:
            return SILENT, 0
        likeness = self._likeness(row, slot)
        if likeness.max() < _LEAST_FOR_A_VARIATION:
            return NEW, 0
        before = self.slots["lag"][row, slot - tracks]
        easy = _GOING_ON * ((own["echo"] == LAGS) + (before == LAGS) / 2) + _A_BAR_FURTHER * LAGS
        best = (likeness + easy + (likeness == 1)).argmax()
        return REPEAT if likeness[best] == 1 else VARIATION, int(LAGS[best])

    def set_kind(self, row: int, slot: int, kind: int, lag: int) -> None:
        self.slots["kind"][row, slot], self.slots["lag"][row, slot] = kind, lag
        if kind == REPEAT:
            self.slots["phrase"][row, slot] = self.slots["phrase"][row, slot - lag * self.tracks[row]]


def analysed(song: Song, latents: NDArray[np.float32]) -> Sheet:
    """The sheet of one whole song."""
    pool, tracks = Pool(), len(song.tracks)
    sheet = Sheet(slots_for(song, pool, latents)[None], np.array([tracks]), pool)
    for slot in range(len(song.meters) * tracks):
        if slot % tracks == 0:
            sheet.slots["echo"][0, slot : slot + tracks] = sheet.find_echo(0, slot)
        sheet.set_kind(0, slot, *sheet.find_kind(0, slot))
    return sheet


@dataclass(frozen=True)
class Places:
    """Some slots of a sheet, from which to look back."""

    sheet: Sheet
    rows: Ints
    slots: Ints

    def __len__(self) -> int:
        return len(self.rows)

    def where(self, kept: NDArray[np.bool_]) -> "Places":
        return Places(self.sheet, self.rows[kept], self.slots[kept])

    @property
    def tracks(self) -> Ints:
        return self.sheet.tracks[self.rows]

    @property
    def track(self) -> Ints:
        return self.slots % self.tracks

    @property
    def own(self) -> NDArray[Any]:
        return self.sheet.slots[self.rows, self.slots]

    def slots_back(self, counts: Any) -> NDArray[Any]:
        """[place, count]. `counts` is that too, or the same for all places."""
        slots = self.slots[:, None] - counts
        found = self.sheet.slots[self.rows[:, None], np.maximum(slots, 0)]
        found[slots < 0] = _BEFORE_THE_START
        return found

    def bars_back(self, lags: Any) -> NDArray[Any]:
        """As `slots_back`, in the same track. A lag of 0 gives an empty slot."""
        return self.slots_back(np.where(lags, lags * self.tracks[:, None], self.slots[:, None] + 1))
