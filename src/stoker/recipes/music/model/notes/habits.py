"""What a track has lately done in the same situation, as in a cache language model.

For each of a note's fields, and each of some keys such as the chord, it counts the track's recent choices.
"""

from dataclasses import dataclass

import numpy as np

from stoker.inputs.cache import Ragged
from stoker.recipes.music.data.phrases import END, with_ends
from stoker.recipes.music.data.song import Ints
from stoker.recipes.music.model.notes.hints import Counts
from stoker.recipes.music.model.notes.sheet import LAGS, Places

_BARS = 24
_BITS = 9
"""Enough for a position, and so for any field."""


@dataclass(frozen=True)
class Situation:
    """Before a choice, within its phrase alone. All are [step, ...]."""

    before: Ints
    """The position and the pitch of the note before, or END and 0."""
    stacked: Ints
    """The notes so far at that position."""
    chosen: Ints
    """At least the fields of this note before the one to choose."""
    chord: Ints

    def keys(self, field: int) -> list[Ints]:
        (position, pitch), chosen, anywhere = self.before.T, self.chosen, np.zeros_like(self.stacked)
        if field == 0:
            return [position << _BITS | self.stacked, position << _BITS | pitch]
        if field == 1:
            after = pitch << 1 | (chosen[:, 0] == position)
            here, chord = chosen[:, 0] << _BITS, self.chord << _BITS
            return [anywhere, chord, after, chord | after, here | after]
        return [anywhere, chosen[:, 0], chosen[:, 0] << _BITS | chosen[:, 1]][: 5 - field]


class Habits:
    def __init__(self, at: Places) -> None:
        earlier = at.bars_back(LAGS[:_BARS])
        owners, _ = np.nonzero(earlier["phrase"])
        slots = earlier[earlier["phrase"] > 0]
        distinct, numbers = np.unique(slots["phrase"], return_inverse=True)
        steps = _steps([at.sheet.pool.notes[phrase] for phrase in distinct.tolist()]).take(numbers)
        lengths, events = np.diff(steps.starts), steps.values[:, 3:]
        late = events[:, 0] >= slots["middle"].repeat(lengths)
        chord = np.where(late, *(slots["chords"][:, half].repeat(lengths) for half in (1, 0)))
        situation = Situation(steps.values[:, :2], steps.values[:, 2], events, chord.astype(np.int64))
        owners, self._tables = owners.repeat(lengths), list[list[tuple[Ints, Ints]]]()
        for field in range(events.shape[1]):
            kept = events[:, 0] != END if field else slice(None)
            codes = (_code(owners, key) | events[:, field] for key in situation.keys(field))
            self._tables.append([np.unique(own[kept], return_counts=True) for own in codes])

    def counts(self, phrases: Ints, situation: Situation, field: int) -> list[Counts]:
        found = []
        for key, (codes, counts) in zip(situation.keys(field), self._tables[field], strict=True):
            lowest = _code(phrases, key)
            firsts, stops = codes.searchsorted(lowest), codes.searchsorted(lowest + (1 << _BITS))
            sizes = stops - firsts
            rows = np.arange(len(sizes)).repeat(sizes)
            entries = np.arange(len(rows)) + (stops - sizes.cumsum())[rows]
            found.append(Counts(rows, codes[entries] & (1 << _BITS) - 1, counts[entries]))
        return found


def _code(owners: Ints, keys: Ints) -> Ints:
    return (owners << 2 * _BITS | keys) << _BITS


def _steps(phrases: list[Ints]) -> Ragged:
    """For each note and each end: the columns of a `Situation`'s `before` and `stacked`, and the event."""
    events = with_ends(phrases)
    before, index = np.roll(events.values, 1, axis=0), np.arange(len(events.values))
    is_new = before[:, 0] != np.roll(before[:, 0], 1)
    stacked = (index - np.maximum.accumulate(index * is_new) + 1) * (before[:, 0] != END)
    return Ragged(np.c_[before[:, :2], stacked, events.values], events.starts)
