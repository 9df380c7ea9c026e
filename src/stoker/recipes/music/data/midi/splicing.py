"""New notes in a user's own MIDI file, whose other events stay as they are, off the grid too."""

import itertools
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence

import numpy as np

from stoker.recipes.music.data.midi.events import (
    CONTROL,
    META,
    NOTE_OFF,
    NOTE_ON,
    PORT,
    SYSTEM,
    Event,
    MidiFile,
    format_midi,
    parse_midi,
)
from stoker.recipes.music.data.midi.playback import DRUM_CHANNEL, PEDAL, in_parallel, play
from stoker.recipes.music.data.midi.reading import placed
from stoker.recipes.music.data.midi.writing import note_events, timed_notes, track_header
from stoker.recipes.music.data.song import BAR, QUARTER, Song

_FEWEST_TICKS_PER_QUARTER = 96


def _opened(file: MidiFile) -> tuple[list[list[Event]], int, int]:
    """The tracks; their ticks a quarter, which are enough for the grid; and the factor on the file's."""
    times = -(-_FEWEST_TICKS_PER_QUARTER // file.ticks_per_quarter)
    tracks = [[event._replace(tick=event.tick * times) for event in own] for own in in_parallel(file)]
    return tracks, file.ticks_per_quarter * times, times


def with_tracks(midi: bytes, song: Song, first: int) -> bytes:
    """The file with the song's tracks from `first` on, each on a channel that it does not use."""
    tracks, ticks_per_quarter, _ = _opened(parse_midi(midi))
    used = {event.status & 15 for own in tracks for event in own if event.status < SYSTEM}
    pitched = [channel for channel in range(16) if channel != DRUM_CHANNEL]
    ports = [
        int.from_bytes(e.data[1:2]) for own in tracks for e in own if (e.status, *e.data[:1]) == (META, PORT)
    ]
    free = itertools.chain(
        ((0, channel) for channel in pitched if channel not in used),
        itertools.product([min(127, max(ports, default=0) + 1)], pitched),
    )
    for number, track in list(enumerate(song.tracks))[first:]:
        port, channel = (0, DRUM_CHANNEL) if track.drums else next(free)
        notes = timed_notes(song, number, ticks_per_quarter / QUARTER)
        tracks.append(
            [*track_header(track, port, channel), *(e for n in notes for e in note_events(n, channel))]
        )
    return format_midi(MidiFile(ticks_per_quarter, tracks))


def with_bars(midi: bytes, song: Song, bars: range) -> bytes:
    """The file with the song's notes in these bars. The song has the tracks and the bars of the file."""
    file = parse_midi(midi)
    (tracks, ticks_per_quarter, times), played = _opened(file), play(file)
    where = placed(played)
    homes, scale = [played.homes[track] for track in where.tracks], ticks_per_quarter / QUARTER
    replaced = {
        (*homes[track], pitch, onset * times)
        for track, onset, _, pitch, _ in where.notes[np.isin(where.bars, bars)].tolist()
    }
    start, stop = (round(tick * scale) for tick in song.bar_starts[[bars.start, bars.stop]].tolist())
    held: dict[tuple[int, int], list[tuple[int, int]]] = defaultdict(list)
    for number, events in enumerate(tracks):
        dropped: set[int | None] = set()
        for on, off in _strikes(events):
            tick, status, (pitch, _) = events[on]
            if (number, status & 15, pitch, tick) in replaced:
                dropped |= {on, off}
            else:
                held[status & 15, pitch].append((tick, tick + 1 if off is None else events[off].tick))
        events[:] = [event for index, event in enumerate(events) if index not in dropped]
        for channel in {channel for _, channel in homes}:
            events[:] = _without_pedal(events, channel, start, stop)
    new = Song(song.tracks, song.meters, song.tempos, song.notes[np.isin(song.notes[:, BAR], bars)])
    for number, (home, channel) in enumerate(homes):
        added = []
        for note in timed_notes(new, number, scale):
            # A key cannot be down twice, and the user's notes come first.
            others = held[channel, note[2]]
            if not any(on <= note[0] < max(off, on + 1) for on, off in others):
                note[1] = min([note[1], *(on for on, _ in others if on > note[0])])
                others.append((note[0], note[1]))
                added.append(note_events(note, channel))
        # Among the events of its tick, a note-off comes first and a note-on last.
        tracks[home] = [*(off for _, off in added), *tracks[home], *(on for on, _ in added)]
    return format_midi(MidiFile(ticks_per_quarter, tracks))


def _strikes(events: Sequence[Event]) -> Iterator[tuple[int, int | None]]:
    """The index of each note-on, and of its note-off if it has one, paired as playback pairs them."""
    keys: dict[tuple[int, int], list[int]] = defaultdict(list)
    for index, (_, status, data) in enumerate(events):
        if status & 0xF0 in (NOTE_ON, NOTE_OFF):
            keys[status & 15, data[0]].append(index)
    for indices in keys.values():
        ons = {index for index in indices if events[index].status & 0xF0 == NOTE_ON and events[index].data[1]}
        down, pairs = deque[int](), list[tuple[int, int | None]]()
        for index in indices:
            if index in ons:
                down.append(index)
            elif down:
                pairs.append((down.popleft(), index))
        if down:  # a note-off is missing, so the order tells nothing
            following = zip(indices, [*indices[1:], None], strict=True)
            pairs = [(on, None if off in ons else off) for on, off in following if on in ons]
        yield from pairs


def _without_pedal(events: Sequence[Event], channel: int, start: int, stop: int) -> list[Event]:
    """The new notes are as long as they should sound, so the pedal is not pressed anew until `stop`."""
    pedal = [
        e for e in events if e.status == CONTROL | channel and e.data[0] == PEDAL and start <= e.tick < stop
    ]
    presses = {event for event in pedal if event.data[1] >= 64}
    restored = [pedal[-1]._replace(tick=stop)] if pedal and pedal[-1] in presses else []
    return [*restored, *(event for event in events if event not in presses)]
