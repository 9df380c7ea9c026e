"""A classifier that tells excerpts of one group of songs from those of another. An AUC of 0.5 means alike."""

import dataclasses
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from stoker.kit.bootstrap import Indices, bootstrap
from stoker.kit.summary import Interval
from stoker.recipes.music.data.midi.reading import song_in
from stoker.recipes.music.data.midi.writing import midi_bytes
from stoker.recipes.music.data.song import (
    BAR,
    DURATION,
    PITCH,
    POSITION,
    QUARTER,
    TRACK,
    VELOCITY,
    Ints,
    Song,
    Track,
    in_order,
)
from stoker.recipes.music.evaluation.metrics import Floats, track_agreement

EXCERPT_BARS = 8
_FOLDS = 5
_FEWEST_SONGS = 10
_TRACKS_APART = 4
_LAGS = (1, 2, 3, 4)
_TIME_EDGES = [4, 7, 9, 13, 19, 25, 37, 49, 73, 97]
_LEAP_EDGES = [-4, -2, 0, 1, 3, 5]


def numbered(song: Song) -> Song:
    """Each track's program is its index, by which `read_numbered` finds it even after a silent one."""
    tracks = [dataclasses.replace(track, program=number) for number, track in enumerate(song.tracks)]
    return dataclasses.replace(song, tracks=tracks)


def read_numbered(midi: bytes, tracks: list[Track]) -> Song:
    song = song_in(midi, Counter())
    notes = song.notes.copy()
    notes[:, TRACK] = np.array([track.program for track in song.tracks])[notes[:, TRACK]]
    return Song(tracks, song.meters, song.tempos, in_order(notes))


def excerpts(song: Song) -> Iterator[Song]:
    """In the song's usual meter, from the song as its MIDI file is read: so all have passed the same grid."""
    song, start = read_numbered(midi_bytes(numbered(song)), song.tracks), 0
    meters = [song.meter] * EXCERPT_BARS
    while start + EXCERPT_BARS <= len(song.meters):
        if song.meters[start : start + EXCERPT_BARS] != meters:
            start += 1
            continue
        notes = song.notes - start * np.eye(6, dtype=np.int64)[BAR]
        if len(notes := notes[(notes[:, BAR] >= 0) & (notes[:, BAR] < EXCERPT_BARS)]):
            yield Song(song.tracks, meters, song.tempos, notes)
        start += EXCERPT_BARS


def features(excerpt: Song) -> Floats:
    """Of all notes, of each of the first four tracks, and of how the tracks fit together."""
    notes, ticks = excerpt.notes, excerpt.meter.ticks
    parts = [notes, *(notes[notes[:, TRACK] == track] for track in range(_TRACKS_APART))]
    pitched = notes[excerpt.pitched]
    onsets = pitched[:, BAR] * ticks + pitched[:, POSITION]
    clashes, together = [], []
    for start in range(0, len(pitched), 512):  # in pieces, as the pairs of a dense excerpt are many
        own, at = pitched[start : start + 512, None], onsets[start : start + 512, None]
        other = own[..., TRACK] != pitched[:, TRACK]
        sounding = other & (onsets <= at) & (at < onsets + pitched[:, DURATION])
        clashes += (np.abs(own[..., PITCH] - pitched[:, PITCH]) % 12)[sounding].tolist()
        together += (other & (onsets == at)).any(axis=1).tolist()
    between = [_spread(track_agreement(excerpt)), _shares(np.array(clashes, int), 12), _spread(together)[:1]]
    return np.concatenate([*(part for own in parts for part in _of_notes(own, ticks)), *between])


def _of_notes(notes: Ints, ticks: int) -> Iterator[Floats]:
    notes = notes[np.lexsort((notes[:, PITCH], notes[:, POSITION], notes[:, BAR]))]
    onsets, pitches = notes[:, BAR] * ticks + notes[:, POSITION], notes[:, PITCH]
    times, firsts, stacks = np.unique(onsets, return_index=True, return_counts=True)
    tops, chordal = notes[firsts + stacks - 1], np.diff(onsets) == 0
    leaps = np.diff(tops[:, PITCH])
    moves = np.digitize(leaps, _LEAP_EDGES)
    yield from (_spread(pitches), _shares(pitches % 12, 12), np.array([len(set(pitches.tolist()))], float))
    yield _shares(leaps.clip(-13, 13) + 13, 27)
    yield _shares(7 * moves[:-1] + moves[1:], 49)
    yield _spread(np.abs(leaps[np.diff(tops[:, BAR]) > 0]))  # across bar lines
    yield _spread(np.abs(np.diff(pitches[firsts])))  # of the lowest voice
    yield from (_shares(stacks.clip(max=5) - 1, 5), _shares(np.diff(pitches)[chordal].clip(max=13), 14))
    yield _shares(np.where(times % 6, 16, times % ticks % (4 * QUARTER) // 6), 17)
    yield from (_shares(np.digitize(own, _TIME_EDGES), 11) for own in (np.diff(times), notes[:, DURATION]))
    yield _shares(np.sign(tops[:-1, DURATION] - np.diff(times)) + 1, 3)  # a rest, legato or an overlap
    yield np.array([len(set((onsets + notes[:, DURATION]).tolist())) / max(1, len(notes))])
    yield from (_spread(notes[:, VELOCITY]), _spread(np.abs(np.diff(tops[:, VELOCITY]))))
    bars = [notes[notes[:, BAR] == bar] for bar in range(EXCERPT_BARS)]
    yield _spread([len(bar) for bar in bars])
    yield _spread([bar[:, VELOCITY].mean() for bar in bars if len(bar)])[1:2]
    yield from _self_likeness(bars)


def _self_likeness(bars: Sequence[Ints]) -> Iterator[Floats]:
    """How alike the bars are, in rhythm, in notes, and in pitch classes."""
    for code in (
        lambda n: n[:, POSITION],
        lambda n: 128 * n[:, POSITION] + n[:, PITCH],
        lambda n: n[:, PITCH] % 12,
    ):
        sets = [set(code(bar).tolist()) for bar in bars]
        alike = np.array([[2 * len(a & b) / max(1, len(a) + len(b)) for a in sets] for b in sets])
        yield np.array([alike.diagonal(lag).mean() for lag in _LAGS])
        yield _spread([alike[bar, :bar].max() for bar in range(1, len(sets)) if sets[bar]])


def _spread(values: Sequence[float] | Ints) -> Floats:
    own = np.asarray(values, float)
    return np.array([own.mean(), own.std(), own.min(), own.max()]) if len(own) else np.zeros(4)


def _shares(values: Ints, count: int) -> Floats:
    return np.sqrt(np.bincount(values, minlength=count) / max(1, len(values)))


def classifier_auc(songs: Sequence[Song], real: Sequence[Song]) -> tuple[float, Interval] | None:
    """On held-out songs, with its 95% interval. None if either group has fewer than ten with an excerpt.

    The nth songs of the two groups share a fold, as one may have been written to the other's settings.
    """
    from sklearn.ensemble import HistGradientBoostingClassifier, VotingClassifier
    from sklearn.linear_model import LogisticRegression
    from sklearn.metrics import roc_auc_score
    from sklearn.model_selection import StratifiedGroupKFold, cross_val_predict
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    found = [
        (features(excerpt), label, number)
        for label, group in enumerate((songs, real))
        for number, song in enumerate(group)
        for excerpt in excerpts(song)
    ]
    if min(len({number for _, own, number in found if own == label}) for label in (0, 1)) < _FEWEST_SONGS:
        return None
    rows, labels, numbers = map(np.array, zip(*found, strict=True))
    linear = make_pipeline(StandardScaler(), LogisticRegression(C=0.01, max_iter=1000))
    trees = HistGradientBoostingClassifier(max_depth=3, max_features=0.2, max_bins=32, random_state=0)
    both = VotingClassifier([("linear", linear), ("trees", trees)], voting="soft")
    folds = StratifiedGroupKFold(_FOLDS)
    scores = cross_val_predict(both, rows, labels, groups=numbers, cv=folds, method="predict_proba")[:, 1]
    distinct, owners = np.unique(numbers, return_inverse=True)

    def auc(drawn: Indices) -> list[float]:
        weights = np.bincount(drawn, minlength=len(distinct))[owners]
        return [roc_auc_score(labels, scores, sample_weight=weights)]

    return auc(np.arange(len(distinct)))[0], bootstrap(auc, len(distinct))[0]
