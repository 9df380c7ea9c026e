"""The songs of a run that began in format 1, which read each track on its own and drew its own hold-out."""

import dataclasses
from collections import defaultdict, deque
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import xxhash

from stoker.inputs.cache import key_of
from stoker.recipes.music.config import Config
from stoker.recipes.music.data.midi.events import META, NAME, NOTE_OFF, NOTE_ON, PROGRAM, Event, MidiFile
from stoker.recipes.music.data.midi.playback import DRUM_CHANNEL, Performance, play
from stoker.recipes.music.data.song import PITCH, VELOCITY, Song, Track
from stoker.recipes.music.data.splits import MOST_HELD_OUT, Splits, given_splits

_NAME = (META, NAME)


def prepare(data: Path, config: Config) -> tuple[Splits, list[str]]:
    splits, notes = given_splits(data, config, _play_track_by_track, least_in_a_folder=1)
    if "val" not in splits:
        songs = splits["train"]
        distinct = np.unique(tunes := [_tune(piece.song) for piece in songs])
        held = np.isin(tunes, distinct[: min(max(1, len(distinct) // 10), MOST_HELD_OUT, len(distinct) - 1)])
        splits |= {"train": songs.where(~held), "val": songs.where(held)}
    return splits, notes


def _play_track_by_track(file: MidiFile) -> Performance:
    """A track knows only its own programs and note-offs, and a note without one is dropped."""
    tracks, notes = list[Track](), [np.empty((0, 5), np.int64)]
    bar, end = 4 * file.ticks_per_quarter, 0
    for events in file.tracks:
        names = [
            data[1:].decode(errors="replace") for _, status, data in events if (status, *data[:1]) == _NAME
        ]
        for (channel, program), found in sorted(_parts(events).items()):
            own = np.array([(len(tracks), *note) for note in sorted(found)], np.int64)
            own[:, 1] += -(-end // bar) * bar * file.sequential
            end = max(end, (own[:, 1] + own[:, 2]).max())
            tracks.append(Track("".join(names[-1:]), program, channel == DRUM_CHANNEL))
            notes.append(own)
    metas = [[event for event in events if event.status == META] for events in file.tracks]
    silent = play(MidiFile(file.ticks_per_quarter, metas))
    return dataclasses.replace(silent, tracks=tracks, notes=np.concatenate(notes))


def _parts(events: Sequence[Event]) -> dict[tuple[int, int], list[tuple[int, ...]]]:
    """Onset, length, pitch and velocity, by channel and program."""
    programs, parts = [0] * 16, defaultdict[tuple[int, int], list[tuple[int, ...]]](list)
    down = defaultdict[tuple[int, int], deque[tuple[int, int, int]]](deque)
    for tick, status, data in events:
        kind, channel, first, second = status & 0xF0, status & 15, min(data[0], 127), min(data[-1], 127)
        if kind == PROGRAM:
            programs[channel] = first
        elif kind == NOTE_ON and second:
            down[channel, first].append((tick, second, programs[channel]))
        elif kind in (NOTE_ON, NOTE_OFF) and down[channel, first]:
            onset, velocity, program = down[channel, first].popleft()
            parts[channel, program].append((onset, tick - onset, first, velocity))
    return parts


def _tune(song: Song) -> int:
    notes = song.notes[:, :VELOCITY].copy()
    notes[song.pitched, PITCH] -= notes[song.pitched, PITCH].min(initial=127)
    return key_of(xxhash.xxh3_128_hexdigest(notes.tobytes()))
