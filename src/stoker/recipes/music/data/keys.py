"""Keys. Both models work in C major or A minor, and a song is transposed on its way in and out."""

import re
import unicodedata
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from stoker.errors import InputError
from stoker.recipes.music.data.song import DURATION, PITCH, QUARTER, Song

_NAMES = ("C", "Db", "D", "Eb", "E", "F", "F#", "G", "Ab", "A", "Bb", "B")
MAJOR_SCALE = np.array([0, 2, 4, 5, 7, 9, 11])
NOTE_NAME = r"([A-Ga-g])(?:[ -]?(#|♯|sharp|b|♭|flat))?"
_RAISED_SEVENTH = 8
# The probe-tone ratings of Krumhansl and Kessler (1982), from the tonic up.
_MAJOR = (6.35, 2.23, 3.48, 2.33, 4.38, 4.09, 2.52, 5.19, 2.39, 3.66, 2.29, 2.88)
_MINOR = (6.33, 2.68, 3.52, 5.38, 2.60, 3.53, 2.54, 4.75, 3.98, 2.69, 3.34, 3.17)


@dataclass(frozen=True)
class Key:
    tonic: int = 0
    minor: bool = False

    def __str__(self) -> str:
        return f"{_NAMES[self.tonic]} {'minor' if self.minor else 'major'}"

    @property
    def shift(self) -> int:
        """Semitones up from C major or A minor, from -5 to 6."""
        return (self.tonic - 9 * self.minor + 5) % 12 - 5

    def fraction_in_scale(self, song: Song) -> float:
        """The fraction of the song's pitched notes in the scale, with the raised seventh in minor."""
        degrees = (song.notes[song.pitched, PITCH] - self.shift) % 12
        inside = np.isin(degrees, MAJOR_SCALE) | (self.minor & (degrees == _RAISED_SEVENTH))
        return float(inside.mean()) if len(inside) else 1.0


def parse_key(text: str) -> Key:
    plain = unicodedata.normalize("NFKC", text).strip()
    found = re.fullmatch(rf"{NOTE_NAME}-?[ :]*((?i:major|minor|maj|min)|m)?", plain)
    if found is None:
        raise InputError(f'"{text}" is no key. Write one such as "A minor" or "F# major".')
    return Key(pitch_class(found[1], found[2]), (found[3] or "").lower() in ("minor", "min", "m"))


def pitch_class(letter: str, accidental: str | None) -> int:
    """From the two groups of NOTE_NAME."""
    semitones = 0 if accidental is None else 1 if accidental in ("#", "♯", "sharp") else -1
    return (_NAMES.index(letter.upper()) + semitones) % 12


def find_key(song: Song) -> Key:
    notes = song.notes[song.pitched]
    durations = np.minimum(notes[:, DURATION], 2 * QUARTER)
    return key_of_sound(np.bincount(notes[:, PITCH] % 12, durations, minlength=12))


def key_of_sound(sound: NDArray[np.number]) -> Key:
    """The scale that covers most of the pitch classes' weight, and of its two keys the one that fits best."""
    if not sound.std():
        return Key()

    def fit(key: Key) -> float:
        profile = np.corrcoef(np.roll(sound, -key.tonic), _MINOR if key.minor else _MAJOR)[0, 1]
        # The profiles alone often take the dominant for the tonic.
        return float(sound[(MAJOR_SCALE + key.shift) % 12].sum() / sound.sum() + profile / 5)

    return max((Key(tonic, minor) for minor in (False, True) for tonic in range(12)), key=fit)
