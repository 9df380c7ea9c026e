"""From MIDI files to songs on the grid."""

import dataclasses
import itertools
import os
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker.errors import InputError, Say
from stoker.inputs.unpacking import PlainFile, files_in
from stoker.recipes.music.config import MOST_BARS
from stoker.recipes.music.data.midi.events import Malformed, MidiFile, parse_midi
from stoker.recipes.music.data.midi.playback import Performance, play
from stoker.recipes.music.data.song import (
    BAR,
    DURATIONS,
    LONGEST_BAR,
    MOST_NOTES,
    MOST_TRACKS,
    QUARTER,
    TRACK,
    USUAL_TEMPO,
    VELOCITIES,
    Ints,
    Meter,
    Song,
    in_order,
    nearest,
)

SUFFIXES = {".mid", ".midi", ".kar", ".rmi"}
LARGEST_BYTES = 1 << 24
NOTES, ON_GRID, BARS, ODD_BARS = "notes", "on the grid", "bars", "bars of one beat"
"""Counted beside the notes that were dropped or cut, whose keys say why."""
_LOST_TRACKS = f"were dropped with the tracks past the {MOST_TRACKS} busiest"
UNALIGNED = "so the bar lines are probably not where the music has them"

# Ticks between onsets, and how far in ticks an onset may stray. The first that fits all of a beat's onsets
# wins. The finer grids ask for more, as loose playing would fit them by chance.
_GRIDS = ((6, 0.75), (8, 0.75), (4, 0.25), (3, 0.25))

Player = Callable[[MidiFile], Performance]
Source = Song | str | os.PathLike[str]


def given_song(source: Source, say: Say, is_kept: bool = False) -> Song:
    """A song that the user hands to a model, with its file if it has one.

    `is_kept`: the output is that file with new notes, so what quantising changes does not reach it.
    """
    if isinstance(source, Song):
        return source if source.midi is None else song_in(source.midi, Counter()).saved_as(source.midi)
    song, midi = _read(Path(source), counts := Counter[str]())
    for note in (_notes_on_a_kept_file if is_kept else reading_notes)(counts):
        say(f"{source}: {note.removeprefix('warning: ')}")
    return song.saved_as(midi)


def read_song(path: Path, counts: Counter[str]) -> Song:
    return _read(path, counts)[0]


def _read(path: Path, counts: Counter[str]) -> tuple[Song, bytes]:
    """The one song in `path`, and its file."""
    if path.is_dir():
        raise InputError(f"{path} is a folder. Name one MIDI file.")
    song = None
    for file in files_in(path, SUFFIXES, lambda note: None):
        if song is not None:
            raise InputError(f"{path} holds several MIDI files. Unpack it, and name one.")
        try:
            song = parse_song(file, counts), file.head(LARGEST_BYTES)
        except Malformed as error:
            raise InputError(f"{file.name} cannot be used, as {error}.") from None
    if song is None:
        raise InputError(f"{path} holds no MIDI file.")
    return song


def parse_song(file: PlainFile, counts: Counter[str], player: Player = play) -> Song:
    if len(data := file.head(LARGEST_BYTES + 1)) > LARGEST_BYTES:
        raise Malformed(f"it is larger than the limit of {LARGEST_BYTES >> 20} MiB")
    return song_in(data, counts, player)


def song_in(midi: bytes, counts: Counter[str], player: Player = play) -> Song:
    played = player(parse_midi(midi))
    if not len(played.notes):
        raise Malformed("it has no notes")
    return _quantize(played, counts)


class Placed(NamedTuple):
    """Where the notes of a performance fall on the grid."""

    tracks: Ints
    """The indices of those that are kept."""
    meters: list[Meter]
    notes: Ints
    """As they were played, but with indices into `tracks`. The rest is by note."""
    bars: Ints
    ticks: Ints
    units: Ints


def placed(played: Performance) -> Placed:
    kept = np.sort(np.argsort(-np.bincount(played.notes[:, 0]), kind="stable")[:MOST_TRACKS])
    notes, scale = played.notes[np.isin(played.notes[:, 0], kept)], QUARTER / played.ticks_per_quarter
    notes[:, 0], onsets = np.searchsorted(kept, notes[:, 0]), notes[:, 1] * scale
    meters = _meters(played.meters, scale, onsets.max() + QUARTER)
    starts = np.cumsum([0, *(meter.ticks for meter in meters)])
    ticks, units = _snap(onsets, notes[:, 0], starts)
    return Placed(kept, meters, notes, np.searchsorted(starts, ticks, "right") - 1, ticks, units)


def _quantize(played: Performance, counts: Counter[str]) -> Song:
    (kept, meters, raw, bars, ticks, units), scale = placed(played), QUARTER / played.ticks_per_quarter
    tracks, onsets, lengths = raw[:, 0], raw[:, 1] * scale, raw[:, 2] * scale
    starts = np.cumsum([0, *(meter.ticks for meter in meters)])
    durations = np.maximum(1, np.round(lengths / units)) * units
    velocities = VELOCITIES[nearest(VELOCITIES, raw[:, 4])]
    lengths = DURATIONS[nearest(DURATIONS, durations)]
    columns = [bars, tracks, ticks - starts[bars], raw[:, 3], lengths, velocities]
    notes = in_order(np.column_stack(columns).astype(np.int64))
    phrases = notes[:, BAR] * MOST_TRACKS + notes[:, TRACK]
    fitting = np.arange(len(notes)) - np.searchsorted(phrases, phrases) < MOST_NOTES
    meters = meters[: bars.max() + 1]
    counts.update(
        {
            NOTES: len(raw),
            ON_GRID: int((np.abs(ticks - onsets) <= _GRIDS[0][1]).sum()),
            BARS: len(meters),
            ODD_BARS: sum(meter.numerator == 1 for meter in meters),
            _LOST_TRACKS: len(played.notes) - len(raw),
            "were dropped as they double another's onset and pitch": len(raw) - len(notes),
            f"were dropped past {MOST_NOTES} in one bar of a track": int((~fitting).sum()),
            f"were cut to {DURATIONS[-1] // QUARTER} quarters": int((durations > DURATIONS[-1]).sum()),
        }
    )
    own = [dataclasses.replace(played.tracks[t], name=_printable(played.tracks[t].name)) for t in kept]
    tempos = {0: USUAL_TEMPO} | {
        round(time * scale): round(6e7 / micros, 3) for time, micros in played.tempos if micros > 0
    }
    return Song(own, meters, sorted(tempos.items()), notes[fitting])


def _printable(name: str) -> str:
    return "".join(c for c in name if c.isprintable() and c != "\ufffd").strip()[:40]


def _meters(changes: list[tuple[int, int, int]], scale: float, end: float) -> list[Meter]:
    """One a bar. A change in mid-bar ends that bar early, and a bar past the longest is cut in parts."""
    by_tick = {0: Meter()}
    for time, numerator, denominator in changes:
        if numerator > 0:
            exact, ticks = 32 % denominator == 0, 3 * max(1, round(32 * numerator / denominator))
            by_tick[3 * round(time * scale / 3)] = (
                Meter(numerator, denominator) if exact else Meter.lasting(ticks)
            )
    meters: list[Meter] = []
    for start, stop in itertools.pairwise([*sorted(by_tick), np.inf]):
        meter, at = by_tick[int(start)], int(start)
        while at < min(stop, end):
            ticks = int(min(meter.ticks - (at - start) % meter.ticks, stop - at, LONGEST_BAR))
            meters.append(meter if ticks == meter.ticks else Meter.lasting(ticks))
            at += ticks
            if len(meters) > MOST_BARS + 1:
                raise Malformed(f"it is longer than the limit of {MOST_BARS:,} bars")
    return meters


def _snap(onsets: NDArray[np.floating], tracks: Ints, starts: Ints) -> tuple[Ints, Ints]:
    """Each onset on the grid of its track's beat, and that grid's ticks."""
    early = onsets + _GRIDS[0][1]  # an onset just before a beat belongs to it
    bars = np.searchsorted(starts, early, "right") - 1
    beats = starts[bars] + (early - starts[bars]) // QUARTER * QUARTER
    _, owners = np.unique(beats * MOST_TRACKS + tracks, return_inverse=True)
    units, within = np.full(len(onsets), _GRIDS[0][0]), onsets - beats
    for unit, tolerance in reversed(_GRIDS):
        strays = np.abs(within - np.round(within / unit) * unit) > tolerance
        units[np.bincount(owners, strays)[owners] == 0] = unit
    ticks = np.minimum(beats + np.round(within / units) * units, starts[bars + 1])
    return ticks.astype(np.int64), units


def reading_notes(counts: Counter[str]) -> list[str]:
    """What the user should know about how songs were read."""
    on_grid, moved = counts[ON_GRID] / max(1, counts[NOTES]), counts[NOTES] - counts[ON_GRID]
    notes = [f"{on_grid:.0%} of {counts[NOTES]:,} onsets lie on the grid, and {moved:,} were moved to it"]
    notes *= bool(moved)
    notes += [f"{count:,} notes {why}" for why, count in counts.items() if count and why.startswith("were")]
    return notes + _misalignment(counts)


def _notes_on_a_kept_file(counts: Counter[str]) -> list[str]:
    unheard = f"The tracks past the {MOST_TRACKS} busiest stay as they are, and the model does not hear them"
    return [unheard] * bool(counts[_LOST_TRACKS]) + _misalignment(counts)


def _misalignment(counts: Counter[str]) -> list[str]:
    if counts[ON_GRID] / max(1, counts[NOTES]) < 0.6:
        return [f"warning: Few onsets lie on the grid, {UNALIGNED}"]
    if counts[ODD_BARS] > counts[BARS] / 2 and counts[BARS] > 8:
        return [f"warning: Most bars have a single beat, {UNALIGNED}"]
    return []
