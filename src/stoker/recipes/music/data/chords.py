"""Chords: two for each bar, estimated from its notes or parsed from symbols."""

import re
import unicodedata

import numpy as np

from stoker.errors import InputError
from stoker.recipes.music.data.keys import MAJOR_SCALE, NOTE_NAME, Key, key_of_sound, pitch_class
from stoker.recipes.music.data.song import BAR, DURATION, PITCH, POSITION, Ints, Meter, Song

# Semitones above the root, and the spellings. Stored models hold the order.
_QUALITIES = {
    (0, 4, 7): ("", "maj", "M"),
    (0, 3, 7): ("m", "min", "-"),
    (0, 4, 7, 10): ("7",),
    (0, 4, 7, 11): ("maj7", "M7", "Δ7", "Δ"),
    (0, 3, 7, 10): ("m7", "min7", "-7"),
    (0, 2, 7): ("sus2",),
    (0, 5, 7): ("sus4", "sus"),
    (0, 3, 6): ("dim", "°", "o"),
    (0, 3, 6, 9): ("dim7", "°7", "o7"),
    (0, 3, 6, 10): ("m7b5", "m7♭5", "ø7", "ø"),
    (0, 4, 8): ("aug", "+"),
}
NO_CHORD = 12 * len(_QUALITIES)
"""A chord is 12 times its quality plus its root."""
CHORDS = NO_CHORD + 1
TONES = np.array(
    [np.isin((np.arange(12) - root) % 12, tones) for tones in _QUALITIES for root in range(12)]
    + [[False] * 12]
)
"""[chord, pitch class]."""

# Added to a chord's cosine with the notes. Passing notes would otherwise make most chords sevenths.
_ROOT_IN_THE_BASS, _SAME_IN_BOTH_HALVES, _NO_TRIAD, _TONE_OUTSIDE_THE_SCALE = 0.1, 0.08, -0.06, -0.03
_SPELLINGS = {spelling: number for number, own in enumerate(_QUALITIES.values()) for spelling in own}


def middle_of(meter: Meter) -> int:
    """The tick at which a bar's second chord begins."""
    return -(-meter.numerator // 2) * meter.ticks // meter.numerator


def sound_by_half_bar(song: Song) -> Ints:
    """[bar, half, pitch]: for how many ticks each pitch sounds."""
    starts, notes = song.bar_starts, song.notes[song.pitched]
    middles = starts[:-1] + np.array([middle_of(meter) for meter in song.meters])
    edges = np.append(np.c_[starts[:-1], middles], starts[-1])
    onsets = starts[notes[:, BAR]] + notes[:, POSITION]
    stops = np.minimum(onsets + notes[:, DURATION], starts[-1])
    halves, pitches = np.searchsorted(edges, onsets, "right") - 1, notes[:, PITCH]
    sound = np.zeros((len(edges) - 1, 128), np.int64)
    while len(halves):
        ticks = np.minimum(stops, edges[halves + 1]) - np.maximum(onsets, edges[halves])
        np.add.at(sound, (halves, pitches), ticks)
        held = stops > edges[halves + 1]
        halves, pitches, onsets, stops = halves[held] + 1, pitches[held], onsets[held], stops[held]
    return sound.reshape(-1, 2, 128)


def chords_of(song: Song) -> Ints:
    """[bar, half], for a song in C major or A minor: the chords whose tones match its notes best."""
    sound, chords = sound_by_half_bar(song), np.arange(NO_CHORD)
    chroma = np.sqrt(sound @ np.eye(12)[np.arange(128) % 12])
    norms = np.linalg.norm(chroma, axis=2, keepdims=True)
    tones, bass = TONES[:-1], (sound > 0).argmax(axis=2)[..., None] % 12
    scores = chroma / np.maximum(norms, 1) @ (tones.T / np.sqrt(tones.sum(axis=1)))
    scores += _ROOT_IN_THE_BASS * (bass == chords % 12) + _NO_TRIAD * (chords >= 24)
    scores += _TONE_OUTSIDE_THE_SCALE * (tones.sum(axis=1) - tones[:, MAJOR_SCALE].sum(axis=1))
    scores *= norms > 0
    whole = scores.sum(axis=1)
    alike = whole.max(axis=1) + _SAME_IN_BOTH_HALVES >= scores.max(axis=2).sum(axis=1)
    found = np.where(alike[:, None], whole.argmax(axis=1)[:, None], scores.argmax(axis=2))
    return np.where(norms.any(axis=1), found, NO_CHORD)


def parse_progression(text: str) -> Ints:
    """[bar, half]. Each chord lasts a bar, unless bar lines group them, as in "Am | F G"."""
    plain = unicodedata.normalize("NFKC", text).replace(",", " ")
    bars = [bar.split() for bar in plain.split("|")] if "|" in plain else [[own] for own in plain.split()]
    bars = [kept for bar in bars if (kept := [symbol for symbol in bar if symbol not in ("-", "\u2013")])]
    if not bars:
        raise InputError('--chords names no chord. Write a progression such as "Am F C G".')
    if crowded := next((bar for bar in bars if len(bar) > 2), None):
        raise InputError(
            f'--chords: the bar "{" ".join(crowded)}" has more than two chords. Keep one or two.'
        )
    return np.array([[_parse_chord(bar[0]), _parse_chord(bar[-1])] for bar in bars])


def _parse_chord(symbol: str) -> int:
    found = re.fullmatch(rf"{NOTE_NAME}(.*)", symbol)
    # Some write a minor chord as a small letter, and others any chord.
    if found is None or found[3] not in _SPELLINGS or (found[1].islower() and not found[3]):
        kinds = ", ".join(f"C{spellings[0]}" for spellings in _QUALITIES.values())
        raise InputError(f'--chords: "{symbol}" is no chord that the model knows. On C, those are {kinds}.')
    return 12 * _SPELLINGS[found[3]] + pitch_class(found[1], found[2])


def transposed_chords(chords: Ints, semitones: int) -> Ints:
    return chords - chords % 12 + (chords + semitones) % 12


def key_of_progression(chords: Ints) -> Key:
    """A root counts twice, and the first chord's once more."""
    roots = np.bincount(np.append(chords, chords[0]) % 12, minlength=12)
    return key_of_sound(TONES[chords.ravel()].sum(axis=0) + roots)
