import numpy as np
import pytest

from stoker import InputError
from stoker.recipes.music.data.chords import (
    NO_CHORD,
    TONES,
    chords_of,
    key_of_progression,
    parse_progression,
    transposed_chords,
)
from stoker.recipes.music.data.song import Meter, Song, Track, in_order

SYMBOLS = ["C", "F#m", "G7", "Bbmaj7", "Dm7", "Asus2", "Ebsus4", "Bdim", "C#dim7", "Bm7b5", "Abaug"]


def test_a_symbol_has_the_root_and_the_tones_that_music21_gives_it():
    harmony = pytest.importorskip("music21.harmony", reason="needs the chorales extra")
    for symbol, (chord, _) in zip(SYMBOLS, parse_progression(" ".join(SYMBOLS)), strict=True):
        theirs = harmony.ChordSymbol(symbol[0] + symbol[1:2].replace("b", "-") + symbol[2:])
        assert np.flatnonzero(TONES[chord]).tolist() == sorted({pitch.pitchClass for pitch in theirs.pitches})
        assert chord % 12 == theirs.root().pitchClass


@pytest.mark.parametrize("text", ["Am,F, C  G", "| Amin | FM | Cmaj | G G |", "A- - F - C - G", "am F C G"])
def test_a_progression_may_be_written_in_several_ways(text):
    assert np.array_equal(parse_progression(text), parse_progression("Am F C G"))


@pytest.mark.parametrize(
    ("text", "message"),
    [("", "no chord"), ("Am H", '"H"'), ("C/E", "Cmaj7"), ("a F", '"a"'), ("C | F G Am", "more than two")],
)
def test_a_progression_that_cannot_be_followed_is_refused(text, message):
    with pytest.raises(InputError, match=message):
        parse_progression(text)


@pytest.mark.parametrize(
    ("text", "key"), [("Am F C G", "A minor"), ("D G A7 D", "D major"), ("Cm Fm G", "C minor")]
)
def test_a_progression_gives_its_key(text, key):
    assert str(key_of_progression(parse_progression(text))) == key


def test_chords_are_found_by_half_bars_in_spite_of_passing_notes_and_drums():
    held = [(0, 0, 45, 192), (0, 0, 60, 192), (0, 0, 64, 192), (0, 18, 71, 6)]
    two = [(2, 0, pitch, 48) for pitch in (41, 57, 60)] + [(2, 48, pitch, 24) for pitch in (43, 59, 62, 65)]
    notes = [[bar, 0, *note, 84] for bar, *note in held + two] + [[3, 1, 0, 37, 96, 84]]
    tracks, meters = [Track("", 0, False), Track("", 0, True)], [Meter(), Meter(), Meter(3, 4), Meter()]
    found = chords_of(Song(tracks, meters, [(0, 120)], in_order(np.array(notes))))
    assert found.tolist() == [*parse_progression("Am | Am | F G7").tolist(), [NO_CHORD] * 2]
    assert np.array_equal(transposed_chords(found[:3], 5), parse_progression("Dm | Dm | Bb C7"))
