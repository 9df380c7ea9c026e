"""Working on a user's own material, with a model of songs whose chords last two bars and are random."""

import dataclasses
import json
import random
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import symusic
from support.commands import command
from support.songs import write_midi
from support.toy import events

import stoker
from stoker.recipes.music.data.keys import Key
from stoker.recipes.music.data.midi.reading import given_song, read_song
from stoker.recipes.music.data.prepare import read_songs
from stoker.recipes.music.data.roles import cast
from stoker.recipes.music.data.sequences import Template
from stoker.recipes.music.data.song import Meter, Track
from stoker.recipes.music.model.network import Composer

pytestmark = pytest.mark.filterwarnings("ignore::stoker.StokerWarning")
SMALL = "--width 32 --layers 1 --prior-width 48 --prior-layers 1 --batch-size 8 --precision fp32".split()
STORED = Path(__file__).parents[2] / "stored"
ROOTS = [0, 0, 7, 7, 5, 5, 7, 7, 0, 0]


def parts(roots, shift=0):
    """Broken major chords, and their roots."""
    tune = [
        (4 * bar + n, 1, 72 + shift + r + (0, 4, 7, 4)[n]) for bar, r in enumerate(roots) for n in range(4)
    ]
    return [(73, tune), (32, [(4 * bar, 4, 36 + shift + root) for bar, root in enumerate(roots)])]


def roots_of(song, track, shift=0):
    firsts = song.notes[(song.notes[:, 1] == track) & (song.notes[:, 2] == 0)]
    return ((firsts[:, 3] - shift) % 12).tolist()


def exactly(path):
    tracks = symusic.Score(path).to("quarter").tracks
    return [[(n.time, n.duration, n.pitch, n.velocity) for n in track.notes] for track in tracks]


@pytest.fixture(scope="module")
def songs(tmp_path_factory):
    folder, chance = tmp_path_factory.mktemp("composing") / "songs", random.Random(0)
    for number in range(60):
        roots = [0, *chance.sample([5, 7], 2), *chance.choices([0, 5, 7], k=2)]
        write_midi(folder / f"{number}.mid", parts(np.repeat(roots, 2).tolist()))
    return folder


@pytest.fixture(scope="module")
def run(songs):
    flags = ["--steps", 170, "--epochs", 0, 1, 1, 60, "--prior-lr", 0.01]
    command("train", "music", songs, *SMALL, *flags, "--out", songs.parent / "run")
    return songs.parent / "run"


@pytest.mark.parametrize(
    "given", [0, 1]
)  # the tune is written first, so it has to look ahead to a given bass
def test_an_accompaniment_follows_the_given_track_whose_notes_stay_exactly(run, tmp_path, given):
    _, notes = parts(ROOTS, shift=2)[given]
    played = [(onset + 0.013, length - 0.05, pitch) for onset, length, pitch in notes]
    source = write_midi(tmp_path / "a.mid", [(0, played), ("drums", [(0, 1, 36)])], tempo=77)
    command("generate", run, "--accompany", source, "--temperature", 0.5, "--out", tmp_path / "b.mid")
    assert exactly(tmp_path / "b.mid")[:2] == exactly(source)
    song = read_song(tmp_path / "b.mid", Counter())
    assert ([track.program for track in song.tracks], song.tempo) == ([0, 0, (32, 73)[given]], 77)
    assert roots_of(song, 2, shift=2) == ROOTS


@pytest.mark.parametrize("root", [0, 5, 7])
def test_rewritten_bars_fit_what_follows_them_and_the_rest_stays_exactly(run, tmp_path, root):
    roots = [*ROOTS[:6], 1, root, 0, 0]
    tracks = [(own, [(a + 0.013, b - 0.05, c) for a, b, c in notes]) for own, notes in parts(roots)]
    source, flags = write_midi(tmp_path / "a.mid", tracks), ["--redo", "6-7", "--key", "C major"]
    command("generate", run, "--prompt", source, *flags, "--out", tmp_path / "b.mid")
    for before, after in zip(exactly(source), exactly(tmp_path / "b.mid"), strict=True):
        assert [n for n in before if not 20 <= n[0] < 28] == [n for n in after if not 20 <= n[0] < 28]
    assert roots_of(read_song(tmp_path / "b.mid", Counter()), 1) == [*ROOTS[:6], root, root, 0, 0]


def test_quantising_is_reported_only_where_it_reaches_the_output(run, tmp_path):
    [(program, tune), _] = parts(ROOTS[:2])
    source = write_midi(tmp_path / "a.mid", [(program, [*tune, (7.6, 20, 60)])])
    loose = write_midi(tmp_path / "b.mid", [(program, [(a + 0.1, b, c) for a, b, c in tune])])

    def said(*flags):
        return command("generate", run, *flags, "--out", tmp_path / "c.mid").err

    assert all(word in said("--prompt", source, "--bars", 1) for word in ("moved", "cut"))
    assert source.name not in said("--prompt", source, "--redo", 1) + said("--accompany", source)
    assert "bar lines" in said("--accompany", loose)
    many = write_midi(tmp_path / "d.mid", [(number, tune[:1]) for number in range(17)])
    given_song(many, (notes := []).append, is_kept=True)
    assert "stay as they are" in notes[0]


def test_a_song_follows_a_progression_in_its_key_and_can_be_worked_on_further(run):
    model = stoker.load(run)
    song = model.generate(chords="Eb Eb Bb Bb Ab Ab", bars=8, temperature=0.5)
    assert roots_of(song, 0, shift=3) == roots_of(song, 1, shift=3) == [0, 0, 7, 7, 5, 5, 0, 0]
    redone = model.generate(prompt=song, redo="7-8", chords="Ab", key="Eb major", temperature=0.5)
    assert roots_of(redone, 1, shift=3) == [0, 0, 7, 7, 5, 5, 5, 5]
    assert len(model.generate(chords="C F G").meters) == 33


def test_tracks_take_their_places_by_name_then_by_register_and_order(tmp_path):
    names = ["Melody", "Bridge", "Piano"]
    voices = [[72, 1], [66, 1], [54, 2.5]]
    template = Template([Track(name, 0, False) for name in names], Meter(), 100, Key(), 0.5, "", voices)
    line, chords = [(0, 1, 65)], [(0, 1, pitch) for pitch in (48, 52, 55)]
    for notes, name, role in ((line, "", 0), (line, "BRIDGE", 1), (line, "Piano", 0), (chords, "", 2)):
        song = read_song(write_midi(tmp_path / "a.mid", [(0, notes)]), Counter())
        assert cast(dataclasses.replace(song, tracks=[Track(name, 0, False)]), template)[0].tolist() == [role]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--accompany {song}", "none to add"),
        ("--accompany {song} --bars 4", "Leave out --bars"),
        ("--accompany {song} --prompt {song}", "not both"),
        ("--redo 1-2", "needs --prompt"),
        ("--prompt {song} --redo 9-11", "end in bar 10"),
        ("--prompt {song} --redo 0-2", "from 1"),
        ("--prompt {song} --redo 4-2", "from 1"),
        ("--chords Cadd9", "no chord that the model knows"),
    ],
)
def test_a_bad_request_is_explained_and_writes_nothing(run, songs, tmp_path, flags, message):
    words = flags.format(song=songs / "0.mid").split()
    assert message in command("generate", run, *words, "--out", tmp_path / "a.mid", code=2).err
    assert not list(tmp_path.iterdir())


def test_a_prior_over_latents_says_how_to_get_one_that_follows_chords(tmp_path):
    model = STORED / "format-1" / "music-model"
    assert (
        "--freeze-vae" in command("generate", model, "--chords", "C", "--out", tmp_path / "a.mid", code=2).err
    )


@pytest.fixture(scope="module")
def stored(run, songs):
    command("predict", run, songs, "--out", path := songs.parent / "songs.safetensors")
    return path


def test_a_prior_trains_on_stored_latents_as_on_the_songs_and_encodes_none(run, songs, stored, tmp_path):
    flags = [*SMALL, "--init", run, "--freeze-vae", "--steps", 9, "--stop-after", "3 steps", "--out"]
    command("train", "music", songs, *flags, tmp_path / "midi", code=75)
    encode, calls = Composer.encode, []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Composer, "encode", lambda *given: calls.append(1) or encode(*given))
        command("train", "music", stored, *flags, tmp_path / "stored", code=75)
    assert len(calls) == 1  # a sample, for the latents' scale
    found, expected = ([e["loss"] for e in events(tmp_path / name, "train")] for name in ("stored", "midi"))
    assert found == pytest.approx(expected, rel=1e-3)
    flags[flags.index(run)] = STORED / "format-1" / "music-model"
    assert (
        "another VAE"
        in command("train", "music", stored, *flags, tmp_path / "other", "--new-data", code=75).err
    )


def own_file(path, notes=((0, 0, 0, 24, 62, 25, 80),), bars=((0, 3, 4),), latents=None, **header):
    """As the manual describes it."""
    song = {"name": "a", "tracks": [{"name": "", "program": 5, "drums": False}], "tempo": 90} | header
    arrays = {"notes": np.array(notes), "bars": np.array(bars), "latents": np.zeros(latents or 1)}
    safetensors.numpy.save_file(arrays, path, {"songs": json.dumps([song]), "encoder": "x" * bool(latents)})
    return path


def test_a_users_own_tokens_are_read(tmp_path):
    [piece] = read_songs(own_file(tmp_path / "a.safetensors"))[0]
    assert (piece.song.notes + np.eye(6)[3] * piece.key.shift).tolist() == [[0, 0, 24, 62, 24, 76]]
    assert (piece.song.meters, piece.song.tempo) == ([Meter(3, 4)], 90)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"notes": [[0, 0, 0, 72, 62, 24, 80]]},
            "song 0: a note has the position 72, which must be from 0 to 71",
        ),
        ({"notes": [[0, 1, 0, 0, 62, 24, 80]]}, "the bar 1"),
        ({"notes": [[1, 0, 0, 0, 62, 24, 80]]}, "the song 1"),
        ({"notes": [[0.5] * 7]}, "must be integers"),
        ({"bars": [[0, 4, 3]]}, "denominator"),
        ({"latents": (2, 64)}, "1 rows of 64"),
        ({"tempo": "fast"}, "must be a number"),
    ],
)
def test_a_wrong_file_of_tokens_is_explained(tmp_path, changes, message):
    path = own_file(tmp_path / "a.safetensors", **changes)
    assert message in command("train", "music", path, "--out", tmp_path / "run", code=2).err


def test_a_models_weights_are_not_taken_for_songs(run, tmp_path):
    done = command("train", "music", run / "model" / "model.safetensors", "--out", tmp_path, code=2)
    assert "no file of stored songs" in done.err
