"""The choices that make a phrase: for each note its position, pitch, duration and velocity.

Each is made beside three **references**: the phrase's source, the last phrase of its track, and the nearest
pitched track before it in its bar. The hints say what those do at the same place.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.recipes.music.data.chords import CHORDS, NO_CHORD, TONES
from stoker.recipes.music.data.phrases import CLASSES, END, ENDING, with_ends
from stoker.recipes.music.data.song import DURATIONS, LONGEST_BAR, MOST_NOTES, MOST_TRACKS, QUARTER, Ints
from stoker.recipes.music.model.notes.habits import Habits, Situation
from stoker.recipes.music.model.notes.hints import NOWHERE, Counts, Hints, anything, around, only
from stoker.recipes.music.model.notes.sheet import LAGS, OVER, Places

_NO_LAST_NOTE = np.array([0, 64, 0, 10])
_SIXTEENTH = QUARTER // 4
_USUAL_GAPS = np.array([3, 4, 6, 8, 12, 18, 24, 48])
_PITCH_CLASSES = np.arange(12)
_DURATION_OF = np.full(LONGEST_BAR + 2, NOWHERE)
_DURATION_OF[DURATIONS] = np.arange(len(DURATIONS))


@dataclass(frozen=True)
class Cursor:
    """How far some phrases are written. All are [step, ...]."""

    phrases: Ints
    order: Ints
    """The notes so far."""
    before: Ints
    """The last of them. At first it is the track's last note, at position -1."""
    stacked: Ints
    """The notes so far at its position."""
    top: Ints
    """The highest pitch of the position before that."""

    def after(self, notes: Ints) -> "Cursor":
        """Without the phrases that end."""
        same, going = notes[:, 0] == self.before[:, 0], notes[:, 0] != END
        top = np.where(same, self.top, self.before[:, 1])
        parts = self.phrases, self.order + 1, notes, self.stacked * same + 1, top
        return Cursor(*(part[going] for part in parts))


class Surroundings:
    """Of some phrases whose kinds are chosen."""

    def __init__(self, at: Places) -> None:
        own, pool, rows = at.own, at.sheet.pool, np.arange(len(at))
        earlier, nearer = at.bars_back(LAGS), np.arange(1, MOST_TRACKS)
        gap = (earlier["phrase"] > 0).argmax(axis=1)
        others = at.slots_back(nearer)
        others["phrase"] *= (nearer <= at.track[:, None]) & (others["drums"] == 0)
        beside = others[rows, (others["phrase"] > 0).argmax(axis=1)]
        references = np.c_[at.bars_back(own["lag"][:, None]), earlier[rows, gap], beside]
        self._own, self._references, self._habits = own, references, Habits(at)
        self._gap = np.where(references["phrase"][:, 1], np.minimum(gap, 2), 3)
        self.latents = pool.latents_of(references["phrase"][:, ::2])
        # All references in one sorted array, each with its end, so that one search serves every step.
        phrases = [pool.notes[phrase] for phrase in references["phrase"].ravel().tolist()]
        ended = with_ends([ENDING[:0], *phrases])
        self._notes, owners = ended.values, np.arange(-1, len(phrases)).repeat(np.diff(ended.starts))
        self._keys = (owners << 16) + (self._notes[:, 0] << 7) + self._notes[:, 1]
        lasts = [own[-1] if len(own) else _NO_LAST_NOTE for own in phrases[1::3]]
        self._last = np.array(lasts, np.int64).reshape(-1, 4)
        held = self._last[:, 0] + DURATIONS[self._last[:, 2]] - references["ticks"][:, 1]
        self._held = only((self._gap == 0) & (held > 0), held)
        self._harmony = _harmony([[pool.notes[p] for p in row if p] for row in others["phrase"].tolist()])

    def phrase_hints(self) -> Hints:
        own = self._own
        inputs = [(own["lag"], OVER), (own["ticks"] // 3, LONGEST_BAR // 3 + 1), (self._gap, 4)]
        alike = (self._references["chords"][:, :2] == own["chords"][:, None]).reshape(len(own), 4)
        return Hints.of([*inputs, (own["chords"], CHORDS), (alike, 2)], anything(len(own), 0))

    def start(self) -> Cursor:
        before = np.c_[np.full(len(self._last), -1), self._last[:, 1:]]
        zeros = np.zeros(len(before), np.int64)
        return Cursor(np.arange(len(before)), zeros, before, zeros, before[:, 1])

    def through(self, phrases: Sequence[Ints]) -> tuple[Cursor, Ints]:
        """The cursor before each note and each end of these phrases, in their order; and those events."""
        ended, cursors = with_ends(phrases), [self.start()]
        events, firsts = ended.values, ended.starts
        while len((last := cursors[-1]).phrases):
            cursors.append(last.after(events[firsts[last.phrases] + last.order]))
        parts = [np.concatenate(part) for part in zip(*(vars(own).values() for own in cursors), strict=True)]
        order = np.argsort(parts[0], kind="stable")
        return Cursor(*(part[order] for part in parts)), events

    def hints(self, at: Cursor, chosen: Ints) -> Hints:
        """For the next of a note's events, after those `chosen`, [step, field]."""
        fields = (self._position, self._pitch, self._duration, self._velocity)
        return fields[chosen.shape[1]](at, chosen)

    def _counts(self, at: Cursor, chosen: Ints) -> list[Counts]:
        own, field = self._own[at.phrases], chosen.shape[1]
        before = np.where(at.order[:, None] > 0, at.before[:, :2], ENDING[:, :2])
        is_late = chosen[:, 0] >= own["middle"] if field else False
        chord = np.where(is_late, own["chords"][:, 1], own["chords"][:, 0]).astype(np.int64)
        return self._habits.counts(at.phrases, Situation(before, at.stacked, chosen, chord), field)

    def _seek(self, at: Cursor, positions: Ints, pitches: Any = 0) -> Ints:
        """[step, reference]: the index of its first note from there on, or of its end."""
        codes = np.clip((positions << 7) + pitches, 0, END << 7)
        owners = 3 * at.phrases[:, None] + np.arange(3)
        return np.searchsorted(self._keys, (owners << 16) + (codes[:, None] if codes.ndim == 1 else codes))

    def _end_of_before(self, at: Cursor) -> Ints:
        return np.where(at.order > 0, at.before[:, 0] + DURATIONS[at.before[:, 2]], self._held[at.phrases])

    def _position(self, at: Cursor, chosen: Ints) -> Hints:
        position, pitch, duration, _ = at.before.T
        here, later = self._seek(at, position), self._seek(at, position + 1)
        following = self._notes[later, 0]
        above = self._seek(at, position, pitch + 1)
        had_it = (above > here) & (self._notes[above - 1, 1] == pitch[:, None])
        classes, ticks = np.arange(CLASSES[0]), self._own["ticks"][at.phrases]
        allowed = (classes >= (position + (pitch == 127))[:, None]) & (classes < ticks[:, None])
        allowed &= (at.order < MOST_NOTES)[:, None]
        allowed[:, END] = at.order > 0
        return Hints.of(
            [
                (position + 1, CLASSES[0]),
                (position % QUARTER, QUARTER),
                (pitch, 128),
                (pitch % 12, 12),
                (duration, CLASSES[2]),
                (at.stacked, 7),
                (at.order, 33),
                (following, CLASSES[0]),
                (later - here - at.stacked[:, None] + 3, 7),
                ((later > here) + 2 * had_it + 4 * (later > above), 8),
            ],
            allowed,
            [
                position,
                self._end_of_before(at),
                *following.T,
                *self._notes[self._seek(at, following + 1), 0].T,
                position[:, None] + _USUAL_GAPS,
            ],
            counts=self._counts(at, chosen),
        )

    def _matches(self, at: Cursor, position: Ints) -> tuple[Ints, NDArray[np.bool_]]:
        """Each reference's note in the same place of a chord, or else its last; and whether it is there."""
        first, later = self._seek(at, position), self._seek(at, position + 1)
        place = (at.stacked * (position == at.before[:, 0]))[:, None]
        return np.minimum(first + place, later - 1), later > first

    def _field(self, indices: Ints, field: int) -> Ints:
        return only(self._notes[indices, 0] != END, self._notes[indices, field])

    def _pitch(self, at: Cursor, chosen: Ints) -> Hints:
        position, before, own = chosen[:, 0], at.before[:, 1], self._own[at.phrases]
        same = position == at.before[:, 0]
        lowest, top = (before + 1) * same, np.where(same, at.top, before)
        matches, struck = self._matches(at, position)
        theirs = self._field(matches, 1)
        ahead = only(theirs >= 0, self._field(matches - 1, 1))
        above, later = self._seek(at, position, lowest), self._seek(at, position + 1)
        left = above[..., None] + np.arange(3)
        left = only(left < later[..., None], self._notes[np.minimum(left, later[..., None]), 1])
        half, steps = (position >= own["middle"]).astype(int), np.arange(len(position))
        chord, their_chords = own["chords"][steps, half], self._references["chords"][at.phrases, :2, half]
        degrees = theirs[:, :2] - their_chords % 12
        harmony = self._harmony[at.phrases]
        sounding = harmony[steps, np.minimum(position // _SIXTEENTH, harmony.shape[1] - 1)]
        in_the_bar = np.bitwise_or.reduce(harmony, axis=1)
        return Hints.of(
            [
                (position, CLASSES[0]),
                (position % QUARTER, QUARTER),
                (at.stacked * same, 7),
                (top, 128),
                (chord, CHORDS),
                (chord // 12, NO_CHORD // 12 + 1),
                ((before - chord) % 12, 12),
                ((their_chords == chord[:, None]) + 2 * (ahead[:, :2] == before[:, None]), 4),
                (struck + later - above, 6),
                (theirs + 1, 129),
                (theirs[:, :2] - before[:, None] + 13, 27),
                (degrees % 12, 12),
                (sounding[:, None] >> [0, 4, 8] & 15, 16),
            ],
            np.arange(128) >= lowest[:, None],
            [
                around(before, 24, 24),
                around(top, 12, 12),
                around(theirs[:, 0], 7, 7),
                around(theirs[:, 1], 7, 7),
                around(theirs[:, 2], 24, 12),
                *left.transpose(1, 0, 2),
                *only(ahead >= 0, before[:, None] + theirs - ahead).T,  # the same interval
            ],
            [
                around(chord, 0, 11),
                only(TONES[chord], _PITCH_CLASSES),
                *(
                    only(bits[:, None] >> _PITCH_CLASSES & 1, _PITCH_CLASSES)
                    for bits in (sounding, in_the_bar)
                ),
                *(degrees + chord[:, None] % 12).T,
                *theirs.T,
            ],
            counts=self._counts(at, chosen),
        )

    def _same_notes(self, at: Cursor, chosen: Ints) -> tuple[Ints, Ints]:
        """As `_matches`, but the note of the same pitch if there is one. 0, 1 or 2 says how alike it is."""
        matches, struck = self._matches(at, chosen[:, 0])
        found = self._seek(at, chosen[:, 0], chosen[:, 1])
        exact = (self._notes[found, :2] == chosen[:, None, :2]).all(axis=2)
        return np.where(exact, found, matches), struck.astype(np.int64) + exact

    def _duration(self, at: Cursor, chosen: Ints) -> Hints:
        (position, pitch), own = chosen.T, self._own[at.phrases]
        notes, likeness = self._same_notes(at, chosen)
        theirs, following = self._field(notes, 2), self._notes[self._seek(at, position + 1), 0]
        ends = np.c_[self._end_of_before(at), own["ticks"], own["middle"], following]
        until = _DURATION_OF[np.clip(ends - position[:, None], 0, LONGEST_BAR + 1)]
        return Hints.of(
            [
                (pitch, 128),
                (pitch - at.before[:, 1] + 24, 49),
                (likeness, 3),
                (theirs[:, :2] + 1, CLASSES[2] + 1),
                (until[:, 0] + 1, CLASSES[2] + 1),
            ],
            anything(len(position), CLASSES[2]),
            [at.before[:, 2], *theirs.T, *until.T],
            counts=self._counts(at, chosen),
        )

    def _velocity(self, at: Cursor, chosen: Ints) -> Hints:
        theirs, before = self._field(self._same_notes(at, chosen)[0], 3), at.before[:, 3]
        return Hints.of(
            [(chosen[:, 2], CLASSES[2]), (before, CLASSES[3]), (theirs + 1, CLASSES[3] + 1)],
            anything(len(before), CLASSES[3]),
            [around(before, 3, 3), around(theirs[:, 0], 1, 1), around(theirs[:, 1], 1, 1)],
            counts=self._counts(at, chosen),
        )


def _harmony(bars: Sequence[Sequence[Ints]]) -> Ints:
    """[bar, sixteenth]: a bit for each pitch class that sounds in the bar's phrases."""
    notes = np.concatenate([ENDING[:0], *(phrase for bar in bars for phrase in bar)])
    owners = np.repeat(np.arange(len(bars)), [sum(map(len, bar)) for bar in bars])
    changes = np.zeros((len(bars), LONGEST_BAR // _SIXTEENTH + 1, 12), np.int16)
    stops = np.minimum(notes[:, 0] + DURATIONS[notes[:, 2]] + _SIXTEENTH - 1, LONGEST_BAR)
    for ticks, change in ((notes[:, 0], 1), (stops, -1)):
        np.add.at(changes, (owners, ticks // _SIXTEENTH, notes[:, 1] % 12), change)
    return (changes.cumsum(axis=1)[:, :-1] > 0) @ (1 << _PITCH_CLASSES)
