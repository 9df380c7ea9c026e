"""From a song to a MIDI file that a synthesiser plays as it is meant."""

from collections.abc import Iterator

import numpy as np

from stoker.recipes.music.data.midi.events import (
    META,
    METER,
    NAME,
    NOTE_OFF,
    NOTE_ON,
    PORT,
    PROGRAM,
    TEMPO,
    Event,
    MidiFile,
    format_midi,
)
from stoker.recipes.music.data.midi.playback import DRUM_CHANNEL
from stoker.recipes.music.data.song import (
    BAR,
    DURATION,
    PITCH,
    POSITION,
    QUARTER,
    TRACK,
    VELOCITY,
    Song,
    Track,
)

_SCALE = 20
"""The file's ticks to one of the song's."""
_SLOWEST_MICROSECONDS = (1 << 24) - 1


def midi_bytes(song: Song) -> bytes:
    if song.midi is not None:
        return song.midi
    channels, tracks = _channels(song), [list(_conductor(song))]
    for number, (own, channel) in enumerate(zip(song.tracks, channels, strict=True)):
        programs = [t.program for t, other in zip(song.tracks, channels, strict=True) if other == channel]
        # Players that know ports get a channel for each program. For the others, each note sets its own.
        port, shared = list(dict.fromkeys(programs)).index(own.program), len(set(programs)) > 1
        *_, program = events = track_header(own, port, channel)
        for note in timed_notes(song, number, _SCALE):
            events += [*[program._replace(tick=note[0])] * shared, *note_events(note, channel)]
        tracks.append(events)
    return format_midi(MidiFile(QUARTER * _SCALE, tracks))


def track_header(track: Track, port: int, channel: int) -> list[Event]:
    """Its name, its port, and last its program."""
    events = [Event(0, META, bytes([NAME]) + track.name.encode())] * bool(track.name)
    events += [Event(0, META, bytes([PORT, port]))] * bool(port)
    return [*events, Event(0, PROGRAM | channel, bytes([track.program]))]


def note_events(note: list[int], channel: int) -> tuple[Event, Event]:
    start, stop, pitch, velocity = note
    on, off = bytes([pitch, velocity]), bytes([pitch, 64])
    return Event(start, NOTE_ON | channel, on), Event(stop, NOTE_OFF | channel, off)


def _conductor(song: Song) -> Iterator[Event]:
    for bar, (meter, start) in enumerate(zip(song.meters, song.bar_starts.tolist(), strict=False)):
        if bar == 0 or meter != song.meters[bar - 1]:
            power = meter.denominator.bit_length() - 1
            yield Event(start * _SCALE, META, bytes([METER, meter.numerator, power, 24, 8]))
    for tick, tempo in song.tempos:
        microseconds = min(round(6e7 / tempo), _SLOWEST_MICROSECONDS)
        yield Event(tick * _SCALE, META, bytes([TEMPO]) + microseconds.to_bytes(3))


def _channels(song: Song) -> list[int]:
    """A 16th pitched track shares a channel: the one on which the fewest of its keys are played."""
    pitches: dict[int, set[int]] = {channel: set() for channel in range(16) if channel != DRUM_CHANNEL}
    channels: list[int] = []
    for number, track in enumerate(song.tracks):
        own = set(song.notes[song.notes[:, TRACK] == number, PITCH].tolist())
        _, _, channel = min((channels.count(c), len(pitches[c] & own), c) for c in pitches)
        channels.append(DRUM_CHANNEL if track.drums else channel)
        pitches[channel] |= set() if track.drums else own
    return channels


def timed_notes(song: Song, track: int, scale: float) -> list[list[int]]:
    """Start, stop, pitch and velocity, in order: a key is released before it is struck again."""
    notes = song.notes[song.notes[:, TRACK] == track]
    notes = notes[np.argsort(notes[:, PITCH], kind="stable")]
    starts = song.bar_starts[notes[:, BAR]] + notes[:, POSITION]
    stops = starts + notes[:, DURATION]
    # MIDI cannot hold a key that is struck again while it is down.
    again = np.flatnonzero(np.diff(notes[:, PITCH]) == 0)
    stops[again] = np.minimum(stops[again], starts[again + 1])
    times = np.round(np.c_[starts, stops] * scale).astype(np.int64)
    return sorted(np.c_[times, notes[:, [PITCH, VELOCITY]]].tolist())
