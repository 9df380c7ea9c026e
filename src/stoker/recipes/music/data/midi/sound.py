"""From a song to a WAV file: by FluidSynth with a SoundFont, or else in a plain tone."""

import io
import os
import shutil
import subprocess
import tempfile
import wave
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from stoker.errors import InputError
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
)

RATE = 44_100
_LONGEST_MINUTES = 30
_PEAK = 0.9
_HARMONICS = (1.0, 0.4, 0.2, 0.1)
_ATTACK_SECONDS, _DECAY_SECONDS, _RELEASE_SECONDS, _DRUM_SECONDS = 0.005, 1.2, 0.06, 0.2
_HIGHEST_KICK = 36

Samples = NDArray[np.float32]
"""[frame, channel]"""


def is_sound(path: Path) -> bool:
    return path.suffix.lower() == ".wav"


def require_output(out: Path, soundfont: Path | None) -> None:
    """Before a song is written, which takes a while."""
    if out.suffix.lower() in (".mp3", ".flac", ".ogg", ".m4a", ".aac", ".aif", ".aiff", ".opus"):
        raise InputError(f"{out}: Stoker writes MIDI or WAV. End the name in .mid or .wav.")
    if soundfont is None:
        return
    if not is_sound(out):
        raise InputError(f"A SoundFont is for a WAV file, and {out} would be MIDI. End the name in .wav.")
    if not soundfont.is_file():
        raise InputError(f"{soundfont}: there is no such file.")
    if shutil.which("fluidsynth") is None:
        raise InputError(
            "A SoundFont needs the program fluidsynth. Install it with apt, brew or conda, or leave the "
            "SoundFont out for a plain tone."
        )


def file_bytes(song: Song, out: Path, soundfont: Path | None = None) -> bytes:
    """WAV or MIDI, by the name."""
    require_output(out, soundfont)
    return wav_bytes(song, soundfont) if is_sound(out) else midi_bytes(song)


def wav_bytes(song: Song, soundfont: Path | None = None, rate: int = RATE) -> bytes:
    """16 bits, as loud as it can be without clipping."""
    if (minutes := seconds_at(song, song.bar_starts[-1:])[0] / 60) > _LONGEST_MINUTES:
        raise InputError(
            f"The song lasts {minutes:,.0f} minutes, and a WAV file may have {_LONGEST_MINUTES}. "
            "Write it as MIDI."
        )
    samples = _in_a_plain_tone(song, rate) if soundfont is None else _by_fluidsynth(song, soundfont, rate)
    samples *= _PEAK * 32767 / max(1e-3, float(np.abs(samples).max(initial=0)))
    with wave.open(file := io.BytesIO(), "wb") as writer:
        writer.setparams((samples.shape[1], 2, rate, len(samples), "NONE", ""))
        writer.writeframes(samples.round().astype(np.int16).tobytes())
    return file.getvalue()


def seconds_at(song: Song, ticks: Ints) -> NDArray[np.float64]:
    starts, tempos = map(np.array, zip(*song.tempos, strict=True))
    seconds_a_tick = 60 / QUARTER / tempos
    begins = np.append(0, np.cumsum(np.diff(starts) * seconds_a_tick[:-1]))
    at = np.searchsorted(starts, ticks, "right") - 1
    return np.asarray(begins[at] + (ticks - starts[at]) * seconds_a_tick[at])


def _in_a_plain_tone(song: Song, rate: int) -> Samples:
    """One struck tone for all instruments. A drum is a burst of noise, or a thump if it is a bass drum."""
    notes, noise = song.notes, np.random.default_rng(0).uniform(-1, 1, round(_DRUM_SECONDS * rate))
    onsets = song.bar_starts[notes[:, BAR]] + notes[:, POSITION]
    starts, stops = (seconds_at(song, ticks) for ticks in (onsets, onsets + notes[:, DURATION]))
    end = max(seconds_at(song, song.bar_starts[-1:])[0], stops.max(initial=0)) + _DRUM_SECONDS
    samples = np.zeros(round(end * rate) + 1, np.float32)
    for note, start, stop in zip(notes.tolist(), starts, stops, strict=True):
        if song.tracks[note[TRACK]].drums:
            times = np.arange(len(noise)) / rate
            thump = np.sin(2 * np.pi * 60 * times)
            tone = (2 * thump if note[PITCH] <= _HIGHEST_KICK else noise) * np.exp(-6 * times / _DRUM_SECONDS)
        else:
            tone = _tone(440 * 2 ** ((note[PITCH] - 69) / 12), stop - start, rate)
        first = round(start * rate)
        samples[first : first + len(tone)] += (note[VELOCITY] / 127) ** 2 * tone
    return samples[:, None]


def _tone(hertz: float, seconds: float, rate: int) -> NDArray[np.float32]:
    times = np.arange(round((seconds + _RELEASE_SECONDS) * rate), dtype=np.float32) / rate
    edges = np.minimum(times / _ATTACK_SECONDS, 1 + (seconds - times) / _RELEASE_SECONDS).clip(0, 1)
    tone = np.zeros_like(times)
    for number, height in enumerate(_HARMONICS, 1):
        if number * hertz < rate / 2:  # a higher one would come back as another pitch
            tone += height * np.sin(2 * np.pi * number * hertz * times)
    return np.asarray(tone * edges * np.exp(-times / _DECAY_SECONDS), np.float32)


def _by_fluidsynth(song: Song, soundfont: Path, rate: int) -> Samples:
    with tempfile.TemporaryDirectory(prefix="stoker-") as folder:
        midi, raw = Path(folder, "song.mid"), Path(folder, "song.raw")
        midi.write_bytes(midi_bytes(song))
        # Without the user's settings, and without the default SoundFont that would stand in for a bad one.
        flags = ["-niq", "-f", os.devnull, "-o", "synth.default-soundfont=", "-r", str(rate)]
        flags += ["-T", "raw", "-O", "float", "-E", "little", "-F", str(raw)]
        command = ["fluidsynth", *flags, str(soundfont.absolute()), str(midi)]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
        samples = np.fromfile(raw, "<f4") if raw.exists() else np.zeros(0, np.float32)
    if done.returncode or (len(song.notes) and np.abs(samples).max(initial=0) < 1e-5):
        cause = next(iter(done.stderr.splitlines()), "it has none of the song's instruments")
        raise InputError(f"{soundfont} gives no sound ({cause}). Name a General MIDI .sf2 or .sf3 file.")
    return samples.reshape(-1, 2)
