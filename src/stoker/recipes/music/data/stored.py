"""Songs that are already on the grid, perhaps with their latents, in one safetensors file."""

import dataclasses
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from stoker.decoding import decode
from stoker.errors import InputError
from stoker.recipes.music.config import MOST_BARS
from stoker.recipes.music.data.song import (
    BAR,
    DURATION,
    DURATIONS,
    LATENT,
    LONGEST_BAR,
    MOST_NOTES,
    MOST_TRACKS,
    POSITION,
    QUARTER,
    VELOCITIES,
    VELOCITY,
    Ints,
    Meter,
    Song,
    Track,
    in_order,
    nearest,
)

SUFFIX = ".safetensors"
_COLUMNS = {
    "bars": ("song", "numerator", "denominator"),
    "notes": ("song", "bar", "track", "position", "pitch", "duration", "velocity"),
}


@dataclass(frozen=True)
class StoredSong:
    name: str
    song: Song
    latents: NDArray[np.float32] | None
    """[phrase, LATENT]: the VAE's means for the phrases that have notes, bar by bar and track by track."""


@dataclass(frozen=True)
class _Header:
    name: str
    tracks: list[Track]
    tempo: float


def is_stored(path: Path) -> bool:
    return path.suffix.lower() == SUFFIX and not path.is_dir()


def stored_bytes(songs: Iterable[StoredSong], encoder: str) -> bytes:
    """`encoder` is a digest of the weights that gave the latents."""
    parts: dict[str, list[NDArray[Any]]] = {"bars": [], "notes": [], "latents": []}
    headers = []
    for number, own in enumerate(songs):
        headers.append(dataclasses.asdict(_Header(own.name, own.song.tracks, own.song.tempo)))
        parts["bars"].append(
            np.array([(number, m.numerator, m.denominator) for m in own.song.meters], np.int32)
        )
        parts["notes"].append(np.c_[np.full(len(own.song.notes), number), own.song.notes].astype(np.int32))
        parts["latents"] += [] if own.latents is None else [own.latents]
    arrays = {name: np.ascontiguousarray(np.concatenate(own)) for name, own in parts.items() if own}
    return safetensors.numpy.save(arrays, {"songs": json.dumps(headers), "encoder": encoder})


def read_stored(path: Path) -> tuple[Iterator[StoredSong], str]:
    """The songs, and the digest of the encoder that gave their latents, or "" if they have none."""
    try:
        with safetensors.safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            listed = json.loads(metadata["songs"])
            arrays = {name: file.get_tensor(name) for name in _COLUMNS}
            latents = file.get_tensor("latents") if metadata.get("encoder") else None
    except (OSError, KeyError, TypeError, ValueError, safetensors.SafetensorError) as error:
        cause = "it lists no songs" if isinstance(error, KeyError) else error
        raise InputError(
            f"{path} is no file of stored songs ({cause}). Write one with `stoker predict RUN SONGS --out "
            f"songs{SUFFIX}`, or name MIDI files."
        ) from None
    if not isinstance(listed, list) or not listed:
        raise InputError(f'{path}: "songs" has to list at least one song.')
    headers = [decode(_Header, own, f"{path}, song {number}") for number, own in enumerate(listed)]
    bars, notes = (_by_song(path, name, arrays[name], len(headers)) for name in _COLUMNS)
    songs = [_song(f"{path}, song {n}", *own) for n, own in enumerate(zip(headers, bars, notes, strict=True))]
    counts = np.cumsum([len(np.unique(song.notes[:, :POSITION], axis=0)) for song in songs])
    if latents is not None and (latents.shape != (counts[-1], LATENT) or not np.isfinite(latents).all()):
        raise InputError(
            f'{path}: "latents" must be {counts[-1]} rows of {LATENT} finite numbers, one for each phrase. '
            'If you changed the notes, remove "encoder" from the metadata.'
        )
    parts = [None] * len(songs) if latents is None else np.split(latents.astype(np.float32), counts[:-1])
    return map(StoredSong, (own.name for own in headers), songs, parts), metadata.get("encoder", "")


def _by_song(path: Path, name: str, array: NDArray[Any], count: int) -> list[Ints]:
    if array.dtype.kind not in "iu" or array.shape[1:] != (len(_COLUMNS[name]),):
        raise InputError(f'{path}: "{name}" must be integers, in the columns {", ".join(_COLUMNS[name])}.')
    _require(str(path), f'a row of "{name}" has the song', array[:, 0], 0, count - 1)
    rows = array[np.argsort(array[:, 0], kind="stable")].astype(np.int64)
    return np.split(rows[:, 1:], np.searchsorted(rows[:, 0], np.arange(1, count)))


def _require(place: str, what: str, values: Any, least: Any, most: Any) -> None:
    values, least, most = np.broadcast_arrays(np.atleast_1d(values), least, most)
    for row in np.flatnonzero(~((least <= values) & (values <= most)))[:1]:
        raise InputError(f"{place}: {what} {values[row]}, which must be from {least[row]} to {most[row]}.")


def _song(place: str, header: _Header, bars: Ints, notes: Ints) -> Song:
    _require(place, "its number of tracks is", len(header.tracks), 1, MOST_TRACKS)
    _require(place, "a track has the program", [track.program for track in header.tracks], 0, 127)
    _require(place, "its tempo is", header.tempo, 1, 6e7)
    _require(place, "its number of bars is", len(bars), 1, MOST_BARS + 1)
    if not np.isin(bars[:, 1], (1, 2, 4, 8, 16, 32)).all():
        raise InputError(f"{place}: a bar's denominator must be 1, 2, 4, 8, 16 or 32.")
    _require(place, "a bar has the numerator", bars[:, 0], 1, bars[:, 1] * LONGEST_BAR // (4 * QUARTER))
    meters = [Meter(*bar) for bar in bars.tolist()]
    if not len(notes):
        raise InputError(f"{place} has no notes. Leave it out.")
    _require(place, "a note has the bar", notes[:, BAR], 0, len(meters) - 1)
    ticks = np.array([meter.ticks for meter in meters])[notes[:, BAR]]
    limits = [(0, len(header.tracks) - 1), (0, ticks - 1), (0, 127), (1, DURATIONS[-1]), (1, 127)]
    for name, values, bounds in zip(_COLUMNS["notes"][2:], notes.T[1:], limits, strict=True):
        _require(place, f"a note has the {name}", values, *bounds)
    notes = in_order(notes)
    counts = np.unique(notes[:, :POSITION], axis=0, return_counts=True)[1]
    _require(place, "a phrase's number of notes is", counts, 1, MOST_NOTES)
    for column, table in ((DURATION, DURATIONS), (VELOCITY, VELOCITIES)):
        notes[:, column] = table[nearest(table, notes[:, column])]
    return Song(header.tracks, meters, [(0, header.tempo)], notes)
