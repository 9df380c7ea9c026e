"""From MIDI files to cached songs, split by song."""

import contextlib
import dataclasses
import functools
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
from stoker.inputs.cache import Arrays, Entry, Ragged, Writer, key_of, streamed
from stoker.inputs.unpacking import content_key, files_in
from stoker.recipes.music.catalogue import Catalogue, Listing, folder_styles
from stoker.recipes.music.config import Config
from stoker.recipes.music.keys import Key, find_key
from stoker.recipes.music.midi import SUFFIXES, parse_song, reading_notes
from stoker.recipes.music.parser import Malformed, Parser
from stoker.recipes.music.phrases import Phrase, slots_of
from stoker.recipes.music.song import PITCH, POSITION, VELOCITY, Ints, Meter, Song, Track, transposed
from stoker.runs.files import digest_of

_MOST_NAMED = 20
_MOST_HELD_OUT = 200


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
    """Places among the arrays' songs."""
    styles: list[str]
    names: list[str]
    """Of all the arrays' songs."""

    def __len__(self) -> int:
        return len(self.songs)

    def __getitem__(self, number: int) -> Piece:
        place = int(self.songs[number])
        frame = decode(_Frame, json.loads(Ragged.named(self.arrays, "frames").text(place)), "the cache")
        notes = Ragged.named(self.arrays, "notes")[place].astype(np.int64)
        return Piece(
            Song(frame.tracks, frame.meters, [(0, frame.tempo)], notes), frame.key, self.styles[number]
        )

    def __iter__(self) -> Iterator[Piece]:
        return map(self.__getitem__, range(len(self)))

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


def read_songs(path: Path) -> Entry:
    """Every usable song in a file, a folder or an archive, with their "names" and "notes" as facts."""
    return streamed("songs", [str(path), content_key(path, SUFFIXES)], lambda writer: _write(writer, path))


def _write(writer: Writer, path: Path) -> dict[str, Any]:
    counts, skipped, names = Counter[str](), list[str](), list[str]()
    with contextlib.closing(Parser()) as parser:
        for file in files_in(path, SUFFIXES, skipped.append, skip_broken=True):
            try:
                _add(writer, Piece.of(parse_song(file, parser, counts)), len(names))
                names.append(file.name)
            except Malformed as error:
                skipped.append(f"{file.name} is skipped, as {error}")
    skipped[_MOST_NAMED:] = [f"{len(skipped) - _MOST_NAMED:,} more files are skipped"] * (
        len(skipped) > _MOST_NAMED
    )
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
    """The same for a song's copies, also in another key, octave, tempo or loudness."""
    notes = song.notes[:, :VELOCITY].copy()
    notes[song.pitched, PITCH] -= notes[song.pitched, PITCH].min(initial=127)
    return key_of(xxhash.xxh3_128_hexdigest(notes.tobytes()))


def whole(entry: Entry) -> Split:
    names = entry.facts["names"]
    return Split(entry.arrays, np.arange(len(names)), folder_styles(names), names)


def prepare(data: Path, config: Config) -> tuple[dict[str, Split], list[str]]:
    """The splits "train", "val" and perhaps "test", and notes on how they were read."""
    catalogue, splits, notes = Catalogue(config.songs, config.encoding), dict[str, Split](), list[str]()
    notes += catalogue.notes
    for name, path in config.split_paths(data).items():
        entry = read_songs(path)
        found = [catalogue.find(file) for file in entry.facts["names"]]
        notes += entry.facts["notes"]
        if config.songs is not None and name == "train" and None in found:
            if not any(found):
                example = Path(entry.facts["names"][0]).name
                raise InputError(f'{config.songs} names no file of {path}. Write each as "{example}".')
            notes.append(f"{found.count(None):,} songs are not in {config.songs}")
        listed, every = [listing or Listing() for listing in found], whole(entry)
        styles = [listing.style or style for listing, style in zip(listed, every.styles, strict=True)]
        own = (
            _assign(entry.arrays["tunes"], listed, config) if name == "train" else np.full(len(listed), name)
        )
        for split in np.unique(own).tolist():
            songs = np.flatnonzero(own == split)
            splits[split] = Split(entry.arrays, songs, [styles[song] for song in songs], every.names)
    if not {"train", "val"} <= splits.keys():
        raise InputError(
            f"{data} has too few songs to train on some and hold out others. Add songs, or pass --val."
        )
    tunes = {name: split.arrays["tunes"][split.songs] for name, split in splits.items()}
    for name in sorted(tunes.keys() - {"train"}):
        if copies := np.isin(tunes[name], tunes["train"]).sum():
            notes.append(
                f"warning: {copies:,} {name} songs also occur in training, which flatters the scores"
            )
    sizes = (f"{len(splits[name]):,} {name}" for name in ("train", "val", "test") if name in splits)
    return splits, [*notes, f"Songs: {', '.join(sizes)}"]


def _assign(tunes: Ints, listed: list[Listing], config: Config) -> Any:
    """Each song's split. Where neither the table nor --val names validation songs, a tenth is."""
    own = np.array([listing.split or "train" for listing in listed], dtype="U5")
    for name, given in (("val", config.val), ("test", config.test)):
        if given is not None and name in own:
            raise InputError(f"Both {config.songs} and --{name} name {name} songs. Drop one of them.")
    if config.val is None and "val" not in own:
        distinct = np.unique(tunes[own == "train"])  # in the order of their hashes, which is no order at all
        held = distinct[: min(max(1, len(distinct) // 10), _MOST_HELD_OUT, len(distinct) - 1)]
        own[(own == "train") & np.isin(tunes, held)] = "val"
    return own
