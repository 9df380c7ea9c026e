import shutil
from collections import Counter

import miditok
import numpy as np
import pytest
import symusic
from hypothesis import given, settings
from hypothesis import strategies as st
from support.songs import write_midi, write_tune

from stoker import InputError
from stoker.recipes.music.data.keys import Key, find_key, parse_key
from stoker.recipes.music.data.midi.reading import read_song, reading_notes
from stoker.recipes.music.data.midi.writing import midi_bytes
from stoker.recipes.music.data.phrases import filled, slots_of
from stoker.recipes.music.data.prepare import read_songs
from stoker.recipes.music.data.song import QUARTER, Meter, transposed


def read(path):
    return read_song(path, Counter())


def test_events_agree_with_miditoks_remi(tmp_path):
    chance = np.random.default_rng(0)
    onsets = np.sort(chance.choice(14 * 4, 30, replace=False)) / 4
    notes = [(onset, chance.integers(1, 9) / 4, 40 + n) for n, onset in enumerate(onsets)]
    path = write_midi(tmp_path / "a.mid", [(25, notes)], meters=[(0, 4, 4), (8, 3, 4)])
    options = miditok.TokenizerConfig(beat_res={(0, 8): 4}, use_programs=True, use_time_signatures=True)
    theirs = [token.split("_") for token in miditok.REMI(options)(symusic.Score(path)).tokens]
    song, ours = read(path), []
    for bar, meter in enumerate(song.meters):
        ours += [["Bar", "None"], ["TimeSig", f"{meter.numerator}/{meter.denominator}"]]
        for _, track, position, pitch, ticks, _ in song.notes[song.notes[:, 0] == bar].tolist():
            ours += [["Position", str(position // 6)], ["Program", str(song.tracks[track].program)]]
            ours += [["Pitch", str(pitch)], ["Duration", f"{ticks // QUARTER}.{ticks % QUARTER // 6}.4"]]
    assert ours == [token for token in theirs if token[0] != "Velocity"]


def test_drums_triplets_odd_meters_and_tracks_of_one_program_survive_a_round_trip(tmp_path):
    triplets = [(n / 3, 1 / 3, 60 + n) for n in range(6)] + [(3.5 + n / 8, 1 / 8, 70 + n) for n in range(4)]
    tracks = [(0, triplets), (0, [(0, 3.5, 48), (8.5, 1, 50)]), ("drums", [(0, 0.25, 36), (9, 0.25, 38)])]
    path = write_midi(tmp_path / "a.mid", tracks, meters=[(0, 7, 8), (3.5, 5, 4), (8.5, 6, 8)])
    song = read(path)
    assert song.meters == [Meter(7, 8), Meter(5, 4), Meter(6, 8)]
    back = symusic.Score.from_midi(midi_bytes(filled(song, [phrase.notes for phrase in slots_of(song)])))
    original = symusic.Score(path)
    assert [(t.is_drum, list(t.notes)) for t in back.tracks] == [
        (t.is_drum, list(t.notes)) for t in original.tracks
    ]
    assert list(back.time_signatures) == list(original.time_signatures)


def test_a_change_in_mid_bar_ends_the_bar_and_a_very_long_bar_is_cut(tmp_path):
    path = write_midi(tmp_path / "a.mid", [(0, [(0, 1, 60), (25, 1, 60)])], meters=[(0, 4, 4), (5.5, 5, 1)])
    assert read(path).meters == [Meter(4, 4), Meter(3, 8), Meter(16, 4), Meter(4, 4)]


@settings(max_examples=8)
@given(
    st.lists(st.tuples(st.floats(0, 30), st.floats(0.01, 40), st.integers(0, 127)), min_size=1, max_size=30)
)
def test_every_note_is_kept_near_its_onset_or_counted(tmp_path, notes):
    counts = Counter()
    song = read_song(write_midi(tmp_path / "a.mid", [(0, notes)], meters=[(0, 7, 8)]), counts)
    assert len(song.notes) + sum(n for why, n in counts.items() if "dropped" in why) == len(notes)
    onsets = (song.bar_starts[song.notes[:, 0]] + song.notes[:, 2]) / QUARTER
    assert all(abs(onsets[song.notes[:, 3] == pitch] - onset).min() < 0.127 for onset, _, pitch in notes)


def test_loose_playing_gets_a_warning_about_its_bar_lines(tmp_path):
    onsets = np.random.default_rng(0).uniform(0, 64, 200)
    for times, warned in ((onsets, True), (np.round(onsets * 4) / 4 + 0.01, False)):
        read_song(write_midi(tmp_path / "a.mid", [(0, [(t, 0.1, 60) for t in times])]), counts := Counter())
        assert any("bar lines" in note for note in reading_notes(counts)) == warned


def test_malformed_files_are_skipped_by_name(tmp_path):
    sound = write_tune(tmp_path / "z.mid", 0, 4).read_bytes()
    broken = {"frames": sound[:12] + b"\xe7" + sound[13:], "cut": sound[:30], "empty": b"", "text": b"<html>"}
    for name, data in broken.items():
        (tmp_path / f"{name}.mid").write_bytes(data)
    (tmp_path / "wrapped.RMI").write_bytes(b"RIFF....RMIDdata...." + sound)
    write_midi(tmp_path / "long.mid", [(0, [(0, 1, 60), (9000, 1, 60)])])
    (tmp_path / "gone.mid").symlink_to("nowhere")
    songs, notes = read_songs(tmp_path)
    assert any("gone.mid: there is no such file. It is skipped" in note for note in notes)
    assert songs.names == [str(tmp_path / "wrapped.RMI"), str(tmp_path / "z.mid")]
    assert all(f"{name}.mid is skipped" in "".join(notes) for name in [*broken, "long"])


def test_an_archive_of_songs_is_not_one(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert len(read(write_tune(tmp_path / "songs" / "a.mid", 0, 2)).meters) == 12
    write_tune(tmp_path / "songs" / "b.mid", 1, 2)
    with pytest.raises(InputError, match="several MIDI files"):
        read(tmp_path / shutil.make_archive("songs", "zip", "songs"))


def test_velocities_come_back_within_half_a_level(tmp_path):
    score = symusic.Score(write_midi(tmp_path / "a.mid", [(0, [(n / 4, 0.25, 60) for n in range(127)])]))
    for velocity, note in enumerate(score.tracks[0].notes, 1):
        note.velocity = velocity
    score.dump_midi(tmp_path / "a.mid")
    song = read(tmp_path / "a.mid")
    back = filled(song, [phrase.notes for phrase in slots_of(song)]).notes[:, 5]
    assert len(set(back)) == 16 and abs(back - np.arange(1, 128)).max() <= 4


def test_keys_are_found_and_read_in_any_transposition(tmp_path):
    song = read(write_tune(tmp_path / "a.mid", 0, 4))
    tonic = int(song.notes[0, 3]) % 12
    assert [find_key(transposed(song, up)) for up in range(12)] == [
        Key((tonic + up) % 12) for up in range(12)
    ]
    assert [parse_key(text) for text in ("A minor", "Bbm", "f♯ Major", "Gb:maj", "b")] == [
        Key(9, True),
        Key(10, True),
        Key(6),
        Key(6),
        Key(11),
    ]
