"""The notes that a General MIDI synthesiser plays for a file.

Programs and pedals belong to channels, whichever track sets them.
"""

import bisect
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from stoker.recipes.music.data.midi.events import (
    CONTROL,
    METER,
    NAME,
    NOTE_OFF,
    NOTE_ON,
    PORT,
    PROGRAM,
    SYSTEM,
    TEMPO,
    Event,
    MidiFile,
)
from stoker.recipes.music.data.song import Ints, Track

DRUM_CHANNEL = 9
PEDAL = 64
_RESET, _SILENCE = 121, (120, 123)

Moment = tuple[int, int]
"""A tick, and the event's index in the file, which orders the events of one tick."""


@dataclass(frozen=True)
class Performance:
    """Times are the file's ticks."""

    ticks_per_quarter: int
    tracks: list[Track]
    """One for each channel and program of each of the file's tracks."""
    notes: Ints
    """[note, 5]: track, onset, length, pitch and velocity."""
    meters: list[tuple[int, int, int]]
    """The tick, the numerator and the denominator."""
    tempos: list[tuple[int, int]]
    """The tick, and the microseconds a quarter."""
    homes: list[tuple[int, int]]
    """For each of the `tracks`, the file's track and the channel."""


@dataclass
class _Key:
    """What one track does with one pitch of a channel."""

    strikes: list[tuple[Moment, int]] = field(default_factory=list)
    """With their velocities."""
    releases: list[Moment] = field(default_factory=list)


@dataclass
class _Channel:
    keys: dict[int, dict[int, _Key]] = field(default_factory=lambda: defaultdict(lambda: defaultdict(_Key)))
    """By pitch and by track."""
    programs: list[tuple[Moment, int]] = field(default_factory=list)
    pedal: list[tuple[Moment, bool]] = field(default_factory=list)
    silences: list[Moment] = field(default_factory=list)

    def take(self, moment: Moment, track: int, kind: int, first: int, second: int) -> None:
        if kind == NOTE_ON and second:
            self.keys[first][track].strikes.append((moment, second))
        elif kind in (NOTE_ON, NOTE_OFF):
            self.keys[first][track].releases.append(moment)
        elif kind == PROGRAM:
            self.programs.append((moment, first))
        elif kind == CONTROL and first in (PEDAL, _RESET):
            self.pedal.append((moment, first == PEDAL and second >= 64))
        elif kind == CONTROL and first in _SILENCE:
            self.silences.append(moment)


def in_parallel(file: MidiFile) -> Sequence[Sequence[Event]]:
    """The tracks on one clock. In a file of type 2, each begins at the bar line after the last one's end."""
    if not file.sequential:
        return file.tracks
    tracks, last, bar = [], 0, 4 * file.ticks_per_quarter
    for events in file.tracks:
        start = -(-last // bar) * bar
        tracks.append([event._replace(tick=start + event.tick) for event in events])
        last = max([last, *(event.tick for event in tracks[-1] if event.status < SYSTEM)])
    return tracks


def play(file: MidiFile) -> Performance:
    channels: dict[tuple[int, int], _Channel] = defaultdict(_Channel)
    names, meters, tempos = [""] * len(file.tracks), [], []
    index = last = 0
    for track, events in enumerate(in_parallel(file)):
        port = 0
        for tick, status, data in events:
            index += 1
            if status < SYSTEM:
                first, second = min(data[0], 127), min(data[-1], 127)
                channels[port, status & 15].take((tick, index), track, status & 0xF0, first, second)
                last = max(last, tick)
            elif data[0] == NAME:
                names[track] = data[1:].decode(errors="replace")
            elif data[0] == PORT:
                port = int.from_bytes(data[1:2])
            elif data[0] == TEMPO:
                tempos.append((tick, int.from_bytes(data[1:4])))
            elif data[0] == METER and len(data) > 2:
                meters.append((tick, data[1], 2 ** min(data[2], 8)))
    parts: dict[tuple[int, int, int], list[tuple[int, ...]]] = defaultdict(list)
    for (_, number), channel in channels.items():
        hit = max(1, file.ticks_per_quarter // 4) if number == DRUM_CHANNEL else None
        for track, program, *note in _notes(channel, (last, index + 1), hit):
            parts[track, number, program].append(tuple(note))
    order = sorted(parts)
    notes = [(number, *note) for number, part in enumerate(order) for note in sorted(parts[part])]
    return Performance(
        file.ticks_per_quarter,
        [Track(names[track], program, number == DRUM_CHANNEL) for track, number, program in order],
        np.array(notes, np.int64).reshape(-1, 5),
        sorted(meters, key=lambda meter: meter[0]),
        sorted(tempos, key=lambda tempo: tempo[0]),
        [(track, number) for track, number, _ in order],
    )


def _notes(channel: _Channel, end: Moment, hit: int | None) -> list[tuple[int, ...]]:
    """Track, program, onset, length, pitch and velocity. `hit` is a drum's length if it has no note-off."""
    programs, pedal = sorted(channel.programs), sorted(channel.pedal)
    changes, pedalled = [tick for (tick, _), _ in programs], [moment for moment, _ in pedal]
    lifts, silences = [*(moment for moment, down in pedal if not down), end], [*sorted(channel.silences), end]
    notes: list[tuple[int, ...]] = []
    for pitch, keys in channel.keys.items():
        strikes = sorted(moment for key in keys.values() for moment, _ in key.strikes)
        releases = sorted(moment for key in keys.values() for moment in key.releases)
        for track, key in keys.items():
            for (onset, velocity), own in zip(key.strikes, _paired(key), strict=True):
                again = _after(strikes, onset[0]) or end
                release = own or _after(releases, onset[0]) or end
                if own is None and release >= again:
                    release = again if hit is None else (onset[0] + hit, 0)
                if silences[bisect.bisect(silences, onset)] < min(release, end):
                    release = silences[bisect.bisect(silences, onset)]
                if hit is None and (state := bisect.bisect(pedalled, release)) and pedal[state - 1][1]:
                    release = max(release, min(again, lifts[bisect.bisect_left(lifts, release)]))
                # A program holds from its tick on, also if its track comes later in the file.
                program = programs[set_ - 1][1] if (set_ := bisect.bisect(changes, onset[0])) else 0
                notes.append((track, program, onset[0], release[0] - onset[0], pitch, velocity))
    return notes


def _paired(key: _Key) -> Sequence[Moment | None]:
    """Each strike's note-off, first in and first out. If one lacks it, the order tells nothing of any."""
    paired: list[Moment | None] = []
    for release in key.releases:
        if len(paired) < len(key.strikes) and key.strikes[len(paired)][0] < release:
            paired.append(release)
    return paired if len(paired) == len(key.strikes) else [None] * len(key.strikes)


def _after(moments: Sequence[Moment], tick: int) -> Moment | None:
    index = bisect.bisect(moments, (tick, math.inf))
    return moments[index] if index < len(moments) else None
