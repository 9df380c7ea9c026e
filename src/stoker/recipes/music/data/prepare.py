"""From MIDI files, or stored songs, to cached songs."""

import dataclasses
import functools
import itertools
import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from stoker.decoding import decode
from stoker.errors import InputError
from stoker.inputs.cache import Arrays, Ragged, Writer, key_of, streamed
from stoker.inputs.unpacking import content_key, files_in
from stoker.kit.holdout import Keys, Mask
from stoker.recipes.music.data.catalogue import folder_styles
from stoker.recipes.music.data.keys import Key, find_key
from stoker.recipes.music.data.midi.events import Malformed
from stoker.recipes.music.data.midi.playback import play
from stoker.recipes.music.data.midi.reading import SUFFIXES, Player, parse_song, reading_notes
from stoker.recipes.music.data.phrases import Phrase, slots_of
from stoker.recipes.music.data.song import BAR, PITCH, POSITION, Ints, Meter, Song, Track, transposed
from stoker.recipes.music.data.stored import is_stored, read_stored
from stoker.runs.files import digest_of

_MOST_NAMED = 20


@dataclass(frozen=True)
class Piece:
    """A song in C major or A minor, with the key that it was in."""

    song: Song
    key: Key
    style: str = ""

    @classmethod
    def of(cls, song: Song, style: str = "") -> "Piece":
        key = find_key(song)
        return cls(transposed(song, -key.shift), key, style)


@dataclass(frozen=True)
class _Frame:
    """All of a piece but its notes."""

    tracks: list[Track]
    meters: list[Meter]
    tempo: float
    key: Key


@dataclass(frozen=True)
class Split:
    arrays: Arrays
    songs: Ints
    """Indices into the arrays' songs."""
    styles: list[str]
    names: list[str]
    """Of all the arrays' songs."""
    encoder: str = ""
    """If the songs came with latents, the digest of the encoder that gave those."""

    def __len__(self) -> int:
        return len(self.songs)

    def __getitem__(self, number: int) -> Piece:
        index = int(self.songs[number])
        frame = decode(_Frame, json.loads(Ragged.named(self.arrays, "frames").text(index)), "the cache")
        notes = Ragged.named(self.arrays, "notes")[index].astype(np.int64)
        return Piece(
            Song(frame.tracks, frame.meters, [(0, frame.tempo)], notes), frame.key, self.styles[number]
        )

    def __iter__(self) -> Iterator[Piece]:
        return map(self.__getitem__, range(len(self)))

    def where(self, kept: Mask) -> "Split":
        styles = list(itertools.compress(self.styles, kept))
        return dataclasses.replace(self, songs=self.songs[kept], styles=styles)

    @property
    def tunes(self) -> Keys:
        """A hash for each song, which its duplicates have too."""
        return self.arrays["tunes"][self.songs]

    @property
    def keys(self) -> dict[str, Keys]:
        """As a lineage takes them."""
        return {"tune": self.tunes}

    @functools.cached_property
    def fingerprint(self) -> str:
        return f"{len(self)} songs, {digest_of([self.arrays['digests'][self.songs].tolist(), self.styles])}"

    def phrases(self, most: int | None = None) -> "Phrases":
        """The distinct ones, or a sample of them."""
        rows = np.flatnonzero(np.isin(self.arrays["phrases"][:, 0], self.songs))
        rows = rows[np.unique(self.arrays["phrases"][rows, 1], return_index=True)[1]][:most]
        return Phrases(self.arrays, rows, self.fingerprint, self.names)


@dataclass(frozen=True)
class Phrases:
    arrays: Arrays
    rows: Ints
    fingerprint: str
    names: list[str]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Phrase:
        row = self.rows[index]
        ticks, instrument = self.arrays["phrases"][row, 2:4].tolist()
        return Phrase(Ragged.named(self.arrays, "events")[row].astype(np.int64), ticks, instrument)

    def place(self, index: int) -> str:
        song, *_, bar, track = self.arrays["phrases"][self.rows[index]].tolist()
        return f"{self.names[song]}, bar {bar + 1}, track {track + 1}"

    def mean_notes(self) -> float:
        return float(np.diff(self.arrays["events_starts"])[self.rows].mean())


def read_songs(path: Path, player: Player = play) -> tuple[Split, list[str]]:
    """Every usable song in a file, a folder or an archive, and notes on how they were read."""
    key = [str(path), content_key(path, SUFFIXES), player.__name__]
    entry = streamed(
        "songs",
        key,
        lambda writer: _write_stored(writer, path) if is_stored(path) else _write(writer, path, player),
    )
    names, encoder = entry.facts["names"], entry.facts.get("encoder", "")
    return Split(entry.arrays, np.arange(len(names)), folder_styles(names), names, encoder), entry.facts[
        "notes"
    ]


def _write_stored(writer: Writer, path: Path) -> dict[str, Any]:
    (songs, encoder), names = read_stored(path), list[str]()
    for own in songs:
        _add(writer, Piece.of(own.song), len(names))
        names.append(own.name)
        if own.latents is not None:
            writer.add_ragged("latents", Ragged(own.latents, np.array([0, len(own.latents)])))
    return {"names": names, "notes": [], "encoder": encoder}


def _write(writer: Writer, path: Path, player: Player) -> dict[str, Any]:
    counts, skipped, names = Counter[str](), list[str](), list[str]()
    for file in files_in(path, SUFFIXES, skipped.append, skip_broken=True):
        try:
            _add(writer, Piece.of(parse_song(file, counts, player)), len(names))
            names.append(file.name)
        except Malformed as error:
            skipped.append(f"{file.name} is skipped, as {error}")
    if len(skipped) > _MOST_NAMED:
        skipped[_MOST_NAMED:] = [f"{len(skipped) - _MOST_NAMED:,} more files are skipped"]
    if not names:
        raise InputError("\n".join([f"{path} holds no MIDI file (.mid) that can be used.", *skipped]))
    return {"names": names, "notes": skipped + reading_notes(counts)}


def _add(writer: Writer, piece: Piece, number: int) -> None:
    song, phrases = piece.song, [phrase for phrase in slots_of(piece.song) if len(phrase.notes)]
    frame = json.dumps(dataclasses.asdict(_Frame(song.tracks, song.meters, song.tempo, piece.key)))
    notes = song.notes.astype(np.int16)
    writer.add_ragged("frames", Ragged.of_texts([frame]))
    writer.add_ragged("notes", Ragged(notes, np.array([0, len(notes)])))
    writer.add("digests", np.array([key_of(frame + xxhash.xxh3_64_hexdigest(notes.tobytes()))]))
    writer.add("tunes", np.array([_tune(song)]))
    events = np.concatenate([phrase.notes for phrase in phrases]).astype(np.int16)
    writer.add_ragged("events", Ragged(events, np.cumsum([0, *(len(phrase.notes) for phrase in phrases)])))
    slots = np.unique(piece.song.notes[:, :POSITION], axis=0)
    writer.add(
        "phrases", np.column_stack([[(number, p.key(), p.ticks, p.instrument) for p in phrases], slots])
    )


def _tune(song: Song) -> int:
    """A key of the onsets and intervals alone, of the pitched notes if there are any.

    So a copy may differ in key, tempo, note values, bar lines, lead-in, tracks, drums, pedal and loudness.
    """
    notes = song.notes[song.pitched] if song.pitched.any() else song.notes
    events = np.column_stack([song.bar_starts[notes[:, BAR]] + notes[:, POSITION], notes[:, PITCH]])
    events = np.unique(events - events.min(axis=0), axis=0)
    events[:, 0] //= max(1, np.gcd.reduce(events[:, 0]))
    return key_of(xxhash.xxh3_128_hexdigest(events.astype("<i8").tobytes()))
