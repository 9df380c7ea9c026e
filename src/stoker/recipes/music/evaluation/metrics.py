"""How well phrases come back from their latents, and how near generated songs are to real ones."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from stoker.inputs.cache import key_of
from stoker.recipes.music.data.phrases import slots_of
from stoker.recipes.music.data.song import (
    BAR,
    DURATION,
    MOST_NOTES,
    PITCH,
    POSITION,
    QUARTER,
    TRACK,
    Ints,
    Song,
)

Floats = NDArray[np.float64]

DISTRIBUTIONS = ("pitch_class", "interval", "rhythm", "density")
COPIED_BARS = 8
_MAX_SILENT_BARS = 2
_RECENT_BARS = 8


def note_f1(true: Ints, found: Ints) -> tuple[float, float]:
    """One phrase's F1: by onset and pitch, and by duration too."""
    hits = (len({*map(tuple, true[:, :n].tolist())} & {*map(tuple, found[:, :n].tolist())}) for n in (2, 3))
    first, second = (2 * count / (len(true) + len(found)) for count in hits)
    return first, second


def histograms(song: Song) -> dict[str, Floats]:
    """Pitch classes; leaps of each track's top voice; positions in a bar and durations; notes in a phrase."""
    notes, pitched = song.notes, song.notes[song.pitched]
    by_track = pitched[np.argsort(pitched[:, TRACK], kind="stable")]
    tops = by_track[np.append((np.diff(by_track[:, :PITCH], axis=0) != 0).any(axis=1), True)[: len(by_track)]]
    leaps = np.diff(tops[:, PITCH])[np.diff(tops[:, TRACK]) == 0]
    phrases = np.unique(notes[:, :POSITION], axis=0, return_counts=True)[1]
    rhythm = (notes[:, POSITION] % (4 * QUARTER), np.minimum(notes[:, DURATION], 4 * QUARTER - 1))
    return {
        "pitch_class": _counts(pitched[:, PITCH] % 12, 12),
        "interval": _counts(leaps.clip(-24, 24) + 24, 49),
        "rhythm": np.concatenate([_counts(values, 4 * QUARTER) for values in rhythm]),
        "density": _counts(phrases, MOST_NOTES + 1),
    }


def _counts(values: Ints, size: int) -> Floats:
    return np.bincount(values, minlength=size).astype(np.float64)


def track_agreement(song: Song) -> list[float]:
    """For each bar and pair of sounding tracks, the cosine of their pitch classes by duration."""
    notes, sound = song.notes[song.pitched], np.zeros((len(song.meters), len(song.tracks), 12))
    np.add.at(sound, (notes[:, BAR], notes[:, TRACK], notes[:, PITCH] % 12), notes[:, DURATION])
    norms = np.linalg.norm(sound, axis=2, keepdims=True)
    units = sound / np.maximum(norms, 1e-9)
    pairs = np.triu(norms * norms.transpose(0, 2, 1) > 0, k=1)
    return (units @ units.transpose(0, 2, 1))[pairs].tolist()


def repetition(song: Song) -> list[float]:
    """For each phrase, its best F1 by onset and pitch with one of its track's last eight bars."""
    slots, tracks = (
        [{*map(tuple, phrase.notes[:, :2].tolist())} for phrase in slots_of(song)],
        len(song.tracks),
    )
    return [
        max(
            2 * len(own & other) / (len(own) + len(other))
            for other in slots[slot % tracks : slot : tracks][-_RECENT_BARS:]
        )
        for slot, own in enumerate(slots)
        if own and slot >= tracks
    ]


def frechet_distance(ours: Floats, theirs: Floats) -> float:
    """The squared Fréchet distance between Gaussians fitted to two sets of vectors."""
    first, second = np.cov(ours, rowvar=False, bias=True), np.cov(theirs, rowvar=False, bias=True)
    roots = np.sqrt(np.linalg.eigvals(first @ second).real.clip(0))
    return float(
        np.square(ours.mean(axis=0) - theirs.mean(axis=0)).sum() + np.trace(first + second) - 2 * roots.sum()
    )


def describe(songs: Sequence[Song], real: Sequence[Song]) -> dict[str, float | None]:
    """Total variation distances from the `real` songs, and two means to compare with theirs."""
    totals: dict[str, list[Floats]] = defaultdict(list)
    for group in (songs, real):
        counted = [histograms(song) for song in group]
        for name in DISTRIBUTIONS:
            total = np.sum([counts[name] for counts in counted], axis=0)
            totals[name].append(total / max(1, total.sum()))
    found: dict[str, float | None] = {name: float(np.abs(a - b).sum() / 2) for name, (a, b) in totals.items()}
    for name, measure in (("agreement", track_agreement), ("repetition", repetition)):
        values = [value for song in songs for value in measure(song)]
        found[name] = float(np.mean(values)) if values else None
    return found


def passages(songs: Iterable[Song]) -> set[int]:
    """A hash of the onsets and intervals of every eight bars of a pitched track. Two may be silent."""
    found = set()
    for song in songs:
        slots = slots_of(song)
        for track in (number for number, track in enumerate(song.tracks) if not track.drums):
            bars = [phrase.notes[:, :2] for phrase in slots[track :: len(song.tracks)]]
            for window in (bars[start : start + COPIED_BARS] for start in range(len(bars) - COPIED_BARS + 1)):
                if sum(not len(bar) for bar in window) <= _MAX_SILENT_BARS:
                    events = np.concatenate(window)
                    events = events - [0, events[0, 1]]
                    found.add(key_of(f"{[len(bar) for bar in window]}{events.tobytes().hex()}"))
    return found
