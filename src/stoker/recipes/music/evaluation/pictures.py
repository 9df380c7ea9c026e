"""Piano rolls."""

import base64
from pathlib import Path
from typing import Any

import numpy as np

from stoker.errors import InputError
from stoker.recipes.music.data.midi.sound import seconds_at, wav_bytes
from stoker.recipes.music.data.song import BAR, DURATION, PITCH, POSITION, TRACK, Song
from stoker.report.pictures import Chart, Series
from stoker.runs.buckets import refuse_url

_BARS_PER_LINE = 16
_MAX_LINES = 16
# A sample is then 0.6 MB of the page at most.
_PLAYED_BARS, _PLAYED_SECONDS, _PLAYED_RATE = 8, 20, 11_025


def require_picture(path: Path | None) -> None:
    if path is not None and path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise InputError(f"{path}: a picture's name ends in .png, .svg or .pdf.")


def _in_bars(song: Song) -> tuple[Any, Any]:
    """Where each note begins and ends, from 1, so that every bar has one width whatever its meter."""
    starts, notes = song.bar_starts, song.notes
    onsets, bars = starts[notes[:, BAR]] + notes[:, POSITION], np.arange(len(starts)) + 1
    return np.interp(onsets, starts, bars), np.interp(onsets + notes[:, DURATION], starts, bars) - 0.012


def roll_for_report(title: str, song: Song, plays: bool) -> Chart:
    """A piano roll of the song's first bars. If it `plays`, so do the first of those."""
    song = song.first_bars(_BARS_PER_LINE)
    (left, right), notes, series = _in_bars(song), song.notes, []
    for number, track in enumerate(song.tracks):
        own = notes[:, TRACK] == number
        series.append(
            Series.of(track.name or f"track {number + 1}", left[own], notes[own, PITCH], "notes", right[own])
        )
    bars = min(_PLAYED_BARS, int((seconds_at(song, song.bar_starts[1:]) <= _PLAYED_SECONDS).sum()))
    sound = wav_bytes(song.first_bars(bars), rate=_PLAYED_RATE) if plays and bars else b""
    return Chart(title, "bar", "pitch", series, wide=True, sound=base64.b64encode(sound).decode())


def piano_roll(song: Song) -> Any:
    """A matplotlib figure of the first 256 bars, with a colour for each track."""
    from matplotlib import colormaps
    from matplotlib.figure import Figure

    (left, right), notes = _in_bars(song), song.notes
    lines = min(_MAX_LINES, -(-len(song.meters) // _BARS_PER_LINE))
    figure = Figure(figsize=(14, 0.6 + 2.2 * lines), layout="constrained")
    low, high = (notes[:, PITCH].min(), notes[:, PITCH].max()) if len(notes) else (48, 72)
    for line, axes in enumerate(figure.subplots(lines, squeeze=False)[:, 0]):
        first, count = 1 + line * _BARS_PER_LINE, min(_BARS_PER_LINE, len(song.meters))
        for number, track in enumerate(song.tracks):
            own = (notes[:, TRACK] == number) & (right > first) & (left < first + count)
            colour = colormaps["tab20"](2 * number % 20 + number // 10)
            label = None if line else (track.name or f"track {number + 1}").replace("$", r"\$").lstrip("_")
            axes.hlines(notes[own, PITCH], left[own], right[own], color=colour, linewidth=2.4, label=label)
        octaves = range(12 * (low // 12), high + 12, 12)
        axes.set_yticks(octaves, [f"C{pitch // 12 - 1}" for pitch in octaves])
        axes.set(xlim=(first, first + count), ylim=(low - 2, high + 2), xticks=range(first, first + count))
        axes.grid(linewidth=0.4, alpha=0.5)
    figure.legend(loc="outside upper left", ncols=8, frameon=False)
    return figure


def save_piano_roll(song: Song, path: Path) -> None:
    refuse_url(path)
    require_picture(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        piano_roll(song).savefig(path, dpi=100)
    except OSError as error:
        raise InputError(f"{path} cannot be written ({error.strerror}). Choose another path.") from error
