import dataclasses
from collections import Counter

import numpy as np
import pytest
import symusic

from stoker.recipes.music.data.midi.events import Event, MidiFile, format_midi, parse_midi
from stoker.recipes.music.data.midi.reading import song_in
from stoker.recipes.music.data.midi.splicing import with_bars, with_tracks
from stoker.recipes.music.data.song import Track, in_order


def note(start, stop, pitch, channel=0):
    return [Event(start, 0x90 | channel, bytes([pitch, 77])), Event(stop, 0x80 | channel, bytes([pitch, 0]))]


def pedal(tick, down):
    return [Event(tick, 0xB0, bytes([64, 127 * down]))]


def heard(midi):
    """By an independent reader, in quarters."""
    tracks = symusic.Score.from_midi(midi).to("quarter").tracks
    return [
        [(round(n.time, 2), round(n.duration, 2), n.pitch) for n in track.notes]
        for track in tracks
        if len(track.notes)
    ]


def with_notes(song, notes, **changes):
    return dataclasses.replace(song, notes=in_order(np.array(notes)), **changes)


def test_added_tracks_leave_every_event_and_take_free_channels():
    others = [
        Event(0, 0xF0, b"\xf0\x7e\x7f\x09\x01\xf7"),
        Event(3, 0xFF, b"\x05la"),
        Event(5, 0xE1, b"\x00\x50"),
    ]
    midi = format_midi(MidiFile(100, [[*others, *note(7, 93, 72), *pedal(9, True)]]))
    song = song_in(midi, Counter())
    tracks = [*song.tracks, Track("Bass", 32, False), Track("", 0, True)]
    made = with_tracks(
        midi, with_notes(song, [[0, 1, 8, 40, 16, 84], [0, 2, 0, 36, 6, 84]], tracks=tracks), 1
    )
    first, bass, drums = parse_midi(made).tracks
    assert first == parse_midi(midi).tracks[0] and len(first) == 6
    assert (bass[-1].status & 15, drums[-1].status & 15) == (2, 9)
    assert heard(made) == [[(0.07, 0.86, 72)], [(0.33, 0.67, 40)], [(0, 0.25, 36)]]


def test_with_no_channel_free_a_track_goes_to_another_port():
    midi = format_midi(MidiFile(4, [[event for channel in range(16) for event in note(0, 4, 60, channel)]]))
    song = song_in(midi, Counter())
    song = with_notes(song, [[0, 16, 3, 50, 3, 84]], tracks=[*song.tracks, Track("", 40, False)])
    made = with_tracks(midi, song, 16)
    assert Event(0, 0xFF, b"\x21\x01") in parse_midi(made).tracks[1]
    assert heard(made)[-1] == [(0.12, 0.12, 50)]


@pytest.mark.parametrize("sequential", [False, True])
def test_new_bars_replace_the_notes_that_the_grid_puts_there_and_no_others(sequential):
    held, early, next_early = note(290, 520, 48), note(392, 450, 62), note(794, 900, 65)
    first = [*note(5, 100, 60), *held, *early, *note(600, 850, 64), *next_early]
    second = note(0, 50, 30, channel=1)
    midi = format_midi(MidiFile(100, [first, second], sequential))
    midi = midi[:9] + bytes([1 + sequential]) + midi[10:]
    new = [[1, 0, 0, 48, 24, 84], [1, 0, 48, 48, 24, 84], [1, 0, 72, 65, 96, 84]]
    made = with_bars(midi, with_notes(song_in(midi, Counter()), new), range(1, 2))
    kept, added = [(0.05, 0.95, 60), (2.9, 2.3, 48), (7.94, 1.06, 65)], [(6, 1, 48), (7, 0.94, 65)]
    assert heard(made) == [sorted(kept + added), [(12 * sequential, 0.5, 30)]]


def test_the_pedal_holds_the_notes_on_both_sides_and_not_the_new_ones():
    presses = [*pedal(0, True), *pedal(390, False), *pedal(400, True), *pedal(900, False)]
    midi = format_midi(MidiFile(96, [[*note(0, 9, 60), *note(384, 400, 62), *note(768, 780, 64), *presses]]))
    before = song_in(midi, Counter())
    after = song_in(with_bars(midi, with_notes(before, [[1, 0, 24, 67, 12, 84]]), range(1, 2)), Counter())
    assert after.notes.tolist() == [
        before.notes[0].tolist(),
        [1, 0, 24, 67, 12, 84],
        before.notes[2].tolist(),
    ]


def test_a_missing_note_off_in_the_new_bars_takes_none_from_a_later_note():
    midi = format_midi(MidiFile(96, [[*note(0, 48, 60), note(384, 0, 60)[0], *note(768, 816, 60)]]))
    made = with_bars(midi, with_notes(song_in(midi, Counter()), [[1, 0, 0, 62, 24, 84]]), range(1, 2))
    assert heard(made) == [[(0, 0.5, 60), (4, 1, 62), (8, 0.5, 60)]]
