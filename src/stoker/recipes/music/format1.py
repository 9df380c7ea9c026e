"""The songs of a run that began in format 1, which heard no pedal and drew its own hold-out."""

import dataclasses
from pathlib import Path

import numpy as np
import xxhash

from stoker.inputs.cache import key_of
from stoker.recipes.music.config import Config
from stoker.recipes.music.midi_file import CONTROL, MidiFile
from stoker.recipes.music.playback import Performance, play
from stoker.recipes.music.song import PITCH, VELOCITY, Song
from stoker.recipes.music.splits import MOST_HELD_OUT, Splits, given_splits


def prepare(data: Path, config: Config) -> tuple[Splits, list[str]]:
    splits, notes = given_splits(data, config, _play_without_controls, least_in_a_folder=1)
    if "val" not in splits:
        songs = splits["train"]
        distinct = np.unique(tunes := [_tune(piece.song) for piece in songs])
        held = np.isin(tunes, distinct[: min(max(1, len(distinct) // 10), MOST_HELD_OUT, len(distinct) - 1)])
        splits |= {"train": songs.where(~held), "val": songs.where(held)}
    return splits, notes


def _play_without_controls(file: MidiFile) -> Performance:
    tracks = [[event for event in track if event.status & 0xF0 != CONTROL] for track in file.tracks]
    return play(dataclasses.replace(file, tracks=tracks))


def _tune(song: Song) -> int:
    notes = song.notes[:, :VELOCITY].copy()
    notes[song.pitched, PITCH] -= notes[song.pitched, PITCH].min(initial=127)
    return key_of(xxhash.xxh3_128_hexdigest(notes.tobytes()))
