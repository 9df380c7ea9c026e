"""MIDI, in and out, as a synthesiser plays it."""

import numpy as np
import pytest
import symusic
from hypothesis import given, settings
from hypothesis import strategies as st

from stoker.recipes.music.data.midi.events import META, PORT, Event, MidiFile, format_midi, parse_midi
from stoker.recipes.music.data.midi.playback import play
from stoker.recipes.music.data.midi.writing import midi_bytes
from stoker.recipes.music.data.song import Meter, Song, Track


def note(start, stop, pitch, channel=0):
    return [(start, 0x90 | channel, pitch, 80), *[(stop, 0x80 | channel, pitch, 0)] * (stop is not None)]


def pedal(down, up, channel=0):
    return [(down, 0xB0 | channel, 64, 127), (up, 0xB0 | channel, 64, 0)]


def heard(*tracks, sequential=False):
    """Program, start, stop and pitch, at 96 ticks a quarter."""
    events = [[Event(tick, status, bytes(data)) for tick, status, *data in track] for track in tracks]
    file = parse_midi(format_midi(MidiFile(96, events)))
    played = play(MidiFile(96, file.tracks, sequential))
    return [(played.tracks[t].program, at, at + length, pitch) for t, at, length, pitch, _ in played.notes]


def test_a_program_belongs_to_its_channel_whichever_track_sets_it():
    high, low, setup = note(0, 48, 60), note(0, 48, 36, 1), [(0, 0xC0, 40), (0, 0xC1, 32)]
    assert heard(setup, high, low) == heard(high, low, setup) == [(40, 0, 48, 60), (32, 0, 48, 36)]
    assert heard([*setup, *high], note(0, 48, 36)) == [(40, 0, 48, 60), (40, 0, 48, 36)]
    assert heard(setup, [(0, META, PORT, 1), *high]) == [(0, 0, 48, 60)]


def test_a_program_change_midway_holds_for_the_notes_struck_after_it():
    notes = [*note(0, 200, 60), *note(96, 150, 62)]
    assert heard([(0, 0xC0, 40), (96, 0xC0, 41)], notes) == [(40, 0, 200, 60), (41, 96, 150, 62)]


def test_a_drum_hit_needs_no_note_off_and_takes_no_other_hits():
    hits = [*note(0, None, 36, 9), *note(96, 106, 36, 9), *note(192, None, 36, 9), *pedal(0, 300, 9)]
    assert heard(hits) == [(0, 0, 24, 36), (0, 96, 106, 36), (0, 192, 216, 36)]


def test_a_key_without_a_note_off_sounds_until_it_is_struck_again_or_silenced_or_the_end():
    notes = [*note(0, None, 60), *note(96, 120, 60), *note(96, None, 62), *note(200, None, 64)]
    assert heard(notes, [(150, 0xB0, 123, 0)], note(0, 400, 30, 1))[:4] == [
        (0, 0, 96, 60),
        (0, 96, 120, 60),
        (0, 96, 150, 62),
        (0, 200, 400, 64),
    ]
    assert heard(note(0, None, 60), [(50, 0x80, 60, 0), *note(60, 90, 62)])[0] == (0, 0, 50, 60)


@pytest.mark.parametrize(
    ("other", "stop"),
    [
        (pedal(10, 300), 300),
        (pedal(10, 40), 48),
        (pedal(49, 300), 48),
        (pedal(10, 300, channel=1), 48),
        ([(10, 0xB0, 64, 63), (300, 0xB0, 64, 0)], 48),
        ([*pedal(10, 300), *note(100, 120, 60)], 100),
        ([*pedal(10, 300), *note(100, 120, 61)], 300),
        ([*pedal(10, 100), *pedal(100, 300)], 100),
        ([*pedal(10, 300), (200, 0xB0, 121, 0)], 200),
        ([(10, 0xB0, 64, 127), *note(100, 500, 61)], 500),
    ],
)
def test_the_pedal_holds_a_note_until_it_lifts_or_the_key_is_struck_again(other, stop):
    assert heard(note(0, 48, 60), other)[0] == heard(note(0, 48, 60) + other)[0] == (0, 0, stop, 60)


def test_the_sequences_of_a_type_2_file_follow_one_another_with_all_their_channels():
    first = [*note(0, 400, 60), *note(0, 48, 36, 1)]
    assert [start for _, start, *_ in heard(first, note(0, 48, 62), sequential=True)] == [0, 0, 768]


def test_running_status_system_messages_and_foreign_chunks_are_read():
    track = bytes.fromhex(
        "00 f0 02 7e f7  00 90 3c 50  00 ff 59 02 63 63  81 00 3c 00  00 d0 05  00 ff 2f 00"
    )
    head = b"MThd\0\0\0\6\0\0\0\1\0\x60" + b"XFIH\0\0\0\2ab" + b"MTrk" + len(track).to_bytes(4)
    assert play(parse_midi(head + track)).notes.tolist() == [[0, 0, 128, 60, 80]]


NOTES = st.tuples(st.integers(0, 40_000), st.integers(1, 3000), st.integers(60, 63), st.integers(1, 127))


@settings(max_examples=40)
@given(st.lists(st.lists(NOTES, min_size=1, max_size=12), min_size=1, max_size=4))
def test_a_plain_file_has_the_notes_that_symusic_finds(parts):
    score = symusic.Score(480)
    for number, notes in enumerate(parts):
        score.tracks.append(symusic.Track(f"é{number}", 7 * number, number == 3))
        score.tracks[-1].notes.extend(symusic.Note(*fields) for fields in notes)
    ours, theirs = play(parse_midi(score.dumps_midi())), symusic.Score.from_midi(score.dumps_midi()).tracks
    assert ours.tracks == [Track(t.name, t.program, t.is_drum) for t in theirs]
    assert ours.notes.tolist() == sorted(
        [number, n.time, n.duration, n.pitch, n.velocity] for number, t in enumerate(theirs) for n in t.notes
    )


@pytest.mark.parametrize("drums", [0, 2])
def test_sixteen_tracks_keep_their_programs_whether_or_not_the_player_knows_ports(drums):
    tracks = [Track(f"t{n}", 3 * n + 1, n < drums) for n in range(16)]
    notes = [(0, n, position, 40 + n, 24, 84) for n in range(16) for position in (0, 24)]
    file = parse_midi(midi_bytes(Song(tracks, [Meter()], [(0, 120)], np.array(notes))))
    assert play(file).tracks == tracks
    programs, struck = {}, []
    for _, status, data in sorted((e for track in file.tracks for e in track), key=lambda e: e.tick):
        if status >> 4 == 0xC:
            programs[status & 15] = data[0]
        elif status >> 4 == 0x9:
            struck.append((data[0] - 40, programs[status & 15], status & 15 == 9))
    assert struck == [(n, track.program, track.drums) for n, track in enumerate(tracks)] * 2
