import random
from collections import Counter

import numpy as np
import openpyxl
import pytest
import symusic
from support.commands import write_csv
from support.songs import write_midi

from stoker import InputError
from stoker.kit.lineage import Lineage, Trained
from stoker.recipes.music.config import Config
from stoker.recipes.music.data import format1
from stoker.recipes.music.data.midi.events import Event, MidiFile, format_midi
from stoker.recipes.music.data.midi.reading import read_song
from stoker.recipes.music.data.song import transposed
from stoker.recipes.music.data.splits import prepare


def notes_of(number):
    return [
        (beat, 1, 60 + int(step))
        for beat, step in enumerate(np.random.default_rng(number).integers(12, size=8))
    ]


def write_songs(folder, numbers):
    for number in numbers:
        write_midi(folder / f"{number:03}.mid", [(0, notes_of(number))])
    return folder


def split(data, ancestors=None, **settings):
    splits, _ = prepare(data, Config(**settings), ancestors or Lineage())
    return {
        name: {songs.names[n].rpartition("/")[2][:-4] for n in songs.songs} for name, songs in splits.items()
    }


def test_a_song_keeps_its_side_when_songs_are_added_and_its_copies_go_with_it(tmp_path):
    before = split(write_songs(tmp_path, range(40)))
    for name in before["val"]:
        transposed(read_song(tmp_path / f"{name}.mid", Counter()), 5).save(tmp_path / f"copy{name}.mid")
    after = split(write_songs(tmp_path, range(40, 50)))
    assert before["train"] <= after["train"]
    assert {f"{copy}{name}" for name in before["val"] for copy in ("", "copy")} <= after["val"]


def test_copies_of_scored_songs_are_left_out_of_training_however_they_are_arranged(tmp_path):
    songs, tune = write_songs(tmp_path / "songs", range(4)), notes_of(0)
    copies = {
        "key": ([(0, [(at, length, pitch + 7) for at, length, pitch in tune])], {}),
        "tempo": ([(40, tune)], {"tempo": 61}),
        "values": ([(0, [(at / 2, 0.25, pitch) for at, _, pitch in tune])], {}),
        "lead-in": ([(0, [(at + 5, length, pitch) for at, length, pitch in tune])], {"meters": [(0, 3, 4)]}),
        "tracks": ([("drums", [(0, 1, 36)]), (0, tune[1::2]), (3, tune[::2])], {}),
    }
    for name, (tracks, options) in copies.items():
        write_midi(songs / f"{name}.mid", tracks, **options)
    val, test = write_songs(tmp_path / "val", [0, 1]), write_songs(tmp_path / "test", [1, 2])
    assert split(songs, val=val, test=test) == {"train": {"003"}, "val": {"000"}, "test": {"001", "002"}}
    with pytest.raises(InputError, match="All 2 val songs are copies of test songs"):
        split(songs, val=val, test=val)


def test_no_song_is_scored_that_an_ancestor_trained_on(tmp_path):
    old = prepare(
        write_songs(tmp_path / "old", range(20)), Config(val=write_songs(tmp_path / "v", [99])), Lineage()
    )
    ancestors = Lineage(({"tune": Trained(old[0]["train"].tunes)},))
    songs = write_songs(tmp_path / "songs", range(24))
    assert min(split(songs)["val"]) < "020" <= min(split(songs, ancestors)["val"])
    assert split(songs, ancestors, test=write_songs(tmp_path / "test", [3, 50]))["test"] == {"050"}
    with pytest.raises(InputError, match="All 20 val songs are songs that the model of --init trained on"):
        split(songs, ancestors, val=tmp_path / "old")


def test_styles_are_folders_or_come_from_a_table_and_are_one_in_any_case(tmp_path):
    songs = tmp_path / "songs"
    for folder, numbers in (("Reel", range(4)), ("jig", (4, 5)), ("a title", [6])):
        write_songs(songs / folder, numbers)
    rows = [["Song", "Split", "Style"], [3, "valid", ""], ["jig/004.mid", "", "REEL"], ["00", "test", ""]]
    book = openpyxl.Workbook()
    book.active.append(["song", "split"]), book.active.append([1, "test"])
    listed = book.create_sheet("final")
    for row in rows:
        listed.append(row)
    book.save(tmp_path / "a.xlsx")
    splits, _ = prepare(songs, Config(songs=tmp_path / "a.xlsx", sheet="final"), Lineage())
    assert Counter(splits["train"].styles) == {"Reel": 3, "jig": 1, "": 1}
    assert split(songs, songs=tmp_path / "a.xlsx", sheet="final")["test"] == {"000"}
    with pytest.raises(InputError, match=r"line 5.*listed before"):
        split(songs, songs=write_csv(tmp_path / "b.csv", rows[0], [*rows[1:], [3, "train", ""]]))
    with pytest.raises(InputError, match="too few songs"):
        split(songs / "jig" / "004.mid")


def test_a_run_of_format_1_goes_on_without_the_pedal(tmp_path):
    plain = format1.prepare(write_songs(tmp_path, range(4)), Config())[0]
    for path in tmp_path.iterdir():
        score = symusic.Score(path)
        score.tracks[0].controls.append(symusic.ControlChange(0, 64, 127))
        score.dump_midi(path)
    assert format1.prepare(tmp_path, Config())[0]["train"].fingerprint == plain["train"].fingerprint
    assert prepare(tmp_path, Config(), Lineage())[0]["train"][0].song.notes[:, 4].max() > 24


def test_a_run_of_format_1_hears_what_symusic_does_track_by_track():
    chance = random.Random(0)

    def event(tick):
        channel, key = chance.choice([0, 1, 9]), bytes([chance.choice([60, 62]), chance.choice([0, 90])])
        kind = chance.choices([0x80, 0x90, 0xC0], [2, 8, 1])[0]
        return Event(tick, kind | channel, key[:1] if kind == 0xC0 else key)

    file = MidiFile(96, [[event(24 * n) for n in range(80)] for _ in range(3)])
    played, score = format1._play_track_by_track(file), symusic.Score.from_midi(format_midi(file))
    theirs = [track for track in score.tracks if track.notes]
    assert [(t.program, t.drums) for t in played.tracks] == [(t.program, t.is_drum) for t in theirs]
    notes = ([at, n.time, n.duration, n.pitch, n.velocity] for at, t in enumerate(theirs) for n in t.notes)
    assert played.notes.tolist() == sorted(notes)


def test_songs_off_their_bar_lines_train_only_on_request(tmp_path):
    for number in range(4):
        late = [(onset + 0.1, length, pitch) for onset, length, pitch in notes_of(number)]
        write_midi(tmp_path / f"{number}.mid", [(0, late)])
    with pytest.raises(InputError, match=r"bar lines.*--unaligned"):
        split(tmp_path)
    assert sum(map(len, split(tmp_path, unaligned=True).values())) == 4
