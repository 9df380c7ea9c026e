"""Which of a training song's tracks a user's tracks stand for."""

import numpy as np

from stoker.recipes.music.data.sequences import Template, voices_of
from stoker.recipes.music.data.song import ROLES, Ints, Song

# Costs, beside 1 for each octave between two tracks' mean pitches, and for each note of their chords.
_SAME_ROLE, _SAME_INSTRUMENT, _OTHER_FAMILY, _NOT_IN_ORDER, _IMPOSSIBLE = -10.0, -0.5, 0.5, 1.0, 1e3
_FAMILY = 8
"""General MIDI groups its programs so: pianos, organs, basses and so on."""


def cast(song: Song, template: Template) -> tuple[Ints, float]:
    """For each of the song's tracks, the index of the template's, or -1; and how badly they fit."""
    from scipy.optimize import linear_sum_assignment

    ours, theirs = (np.array(voices) / [12, 1] for voices in (voices_of(song), template.voices))
    costs = np.abs(ours[:, None] - theirs).sum(axis=2)
    # In most scores the melody comes first, and other tracks are much like it.
    costs += _NOT_IN_ORDER * (1 - np.eye(*costs.shape))
    for row, column in np.ndindex(costs.shape):
        own, other = song.tracks[row], template.tracks[column]
        if own.part and own.part.casefold() == other.part.casefold():
            costs[row, column] += _SAME_ROLE if own.part.casefold() in ROLES else _SAME_INSTRUMENT
        costs[row, column] += _OTHER_FAMILY * (own.program // _FAMILY != other.program // _FAMILY)
        if own.drums != other.drums:
            costs[row, column] = _IMPOSSIBLE
    rows, columns = linear_sum_assignment(costs)
    roles, possible = np.full(len(song.tracks), -1), costs[rows, columns] < _IMPOSSIBLE
    roles[rows[possible]] = columns[possible]
    return roles, float(costs[rows, columns].sum())
