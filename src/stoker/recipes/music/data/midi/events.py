"""The events of a Standard MIDI File, from its bytes and to them.

Libraries that give notes pair them track by track, and hide the channels that programs and pedals belong to.
"""

import struct
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

NOTE_OFF, NOTE_ON, CONTROL, PROGRAM, _PRESSURE, SYSTEM = 0x80, 0x90, 0xB0, 0xC0, 0xD0, 0xF0
META = 0xFF
NAME, PORT, _END, TEMPO, METER = 0x03, 0x21, 0x2F, 0x51, 0x58
"""The kinds of meta event."""


class Malformed(Exception):
    """A file cannot be read as a song. The message says why."""


class Event(NamedTuple):
    tick: int
    status: int
    """The kind of message and its channel, or META."""
    data: bytes
    """In a meta event, the first byte is its kind. In another from SYSTEM on, it is the status again."""


@dataclass(frozen=True)
class MidiFile:
    ticks_per_quarter: int
    tracks: Sequence[Sequence[Event]]
    sequential: bool = False
    """Type 2, whose tracks play one after another."""


def parse_midi(data: bytes) -> MidiFile:
    if (start := data.find(b"MThd", 0, 4096)) < 0:  # RIFF and MacBinary put a header of their own first
        raise Malformed("it is not a MIDI file")
    try:
        size, form, count, division = struct.unpack_from(">IHHh", data, start + 4)
        at, tracks = start + 8 + size, list[list[Event]]()
        while len(tracks) < count and at < len(data):
            kind, size = struct.unpack_from(">4sI", data, at)
            if (at := at + 8 + size) > len(data):
                raise IndexError
            tracks += [list(_events(data[at - size : at]))] if kind == b"MTrk" else []
    except (IndexError, struct.error):
        raise Malformed("it is cut short") from None
    if division < 0:
        raise Malformed("its times are in SMPTE frames, which have no bars")
    if division == 0:
        raise Malformed("it has no ticks to a quarter note")
    return MidiFile(division, tracks, form == 2)


def _events(track: bytes) -> Iterator[Event]:
    at = tick = running = 0
    while at < len(track):
        wait, at = _number(track, at)
        tick += wait
        status, at = (track[at], at + 1) if track[at] & 0x80 else (running, at)
        if status >= SYSTEM:
            kind = track[at : at + (status == META)]
            size, at = _number(track, at + len(kind))
            if kind == bytes([_END]):
                return
            yield Event(tick, status, (kind or bytes([status])) + track[at : at + size])
        elif status:
            running, size = status, 1 if PROGRAM <= status < _PRESSURE + 16 else 2
            yield Event(tick, status, track[at : at + size])
        else:
            raise Malformed("it is not valid MIDI: an event has no status byte")
        if (at := at + size) > len(track):
            raise IndexError


def _number(data: bytes, at: int) -> tuple[int, int]:
    """A variable-length quantity, and where it ends."""
    value = 0
    for end in range(at, at + 4):
        value = value << 7 | data[end] & 0x7F
        if data[end] < 0x80:
            return value, end + 1
    raise Malformed("it is not valid MIDI: a time or a length has more than four bytes")


def format_midi(file: MidiFile) -> bytes:
    """As type 1. Events of one tick keep their order."""
    tracks = [b"".join(_messages(sorted(track, key=lambda event: event.tick))) for track in file.tracks]
    head = struct.pack(">4sIHHH", b"MThd", 6, 1, len(tracks), file.ticks_per_quarter)
    return head + b"".join(struct.pack(">4sI", b"MTrk", len(track)) + track for track in tracks)


def _messages(events: Iterable[Event]) -> Iterator[bytes]:
    now = 0
    for tick, status, data in events:
        if status >= SYSTEM:
            data = data[: status == META] + _variable_length(len(data) - 1) + data[1:]
        yield _variable_length(tick - now) + bytes([status]) + data
        now = tick
    yield bytes([0, META, _END, 0])


def _variable_length(number: int) -> bytes:
    """As a variable-length quantity."""
    shifts = range(7 * ((max(1, number).bit_length() - 1) // 7), -1, -7)
    return bytes(number >> shift & 0x7F | 0x80 * bool(shift) for shift in shifts)
