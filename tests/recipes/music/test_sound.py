import io
import shutil
import struct

import numpy as np
import pytest
import symusic
from scipy.io import wavfile

from stoker import InputError
from stoker.recipes.music.data.song import Meter, Song, Track

# A bar at 60 and one at 120 quarters a minute: A3 for a second, then A4, then a drum.
NOTES = np.array([[0, 0, 24, 57, 24, 100], [1, 0, 24, 69, 48, 100], [1, 1, 84, 38, 6, 100]])
SONG = Song([Track("", 0, False), Track("", 0, True)], [Meter()] * 2, [(0, 60.0), (96, 120.0)], NOTES)
needs_fluidsynth = pytest.mark.skipif(not shutil.which("fluidsynth"), reason="fluidsynth is not installed")


def sine_font(path):
    """A SoundFont whose piano is a looped sine of 440 Hz at the key 69."""

    def chunk(name, *parts):
        return name + struct.pack("<I", len(body := b"".join(parts))) + body

    def pairs(name, *values):
        return chunk(name, *(struct.pack("<HH", *pair) for pair in values))

    samples = np.append(20000 * np.sin(np.arange(1000) * 2 * np.pi / 100), np.zeros(46)).astype("<i2")
    tables = [
        chunk(
            b"phdr",
            *(struct.pack("<20s3H3I", name, 0, 0, bag, 0, 0, 0) for bag, name in enumerate([b"p", b"EOP"])),
        ),
        pairs(b"pbag", (0, 0), (1, 0)),
        chunk(b"pmod", bytes(10)),
        pairs(b"pgen", (41, 0), (0, 0)),
        chunk(b"inst", *(struct.pack("<20sH", name, bag) for bag, name in enumerate([b"i", b"EOI"]))),
        pairs(b"ibag", (0, 0), (2, 0)),
        chunk(b"imod", bytes(10)),
        pairs(b"igen", (54, 1), (53, 0), (0, 0)),
        chunk(b"shdr", struct.pack("<20s5IBbHH", b"s", 0, 1000, 100, 900, 44000, 69, 0, 0, 1), bytes(46)),
    ]
    info = chunk(
        b"LIST", b"INFO", pairs(b"ifil", (2, 1)), chunk(b"isng", b"EMU8000\0"), chunk(b"INAM", b"s\0")
    )
    sounds = chunk(b"LIST", b"sdta", chunk(b"smpl", samples.tobytes()))
    path.write_bytes(chunk(b"RIFF", b"sfbk", info, sounds, chunk(b"LIST", b"pdta", *tables)))
    return path


@pytest.mark.parametrize("font", [False, pytest.param(True, marks=needs_fluidsynth)])
def test_each_note_sounds_at_its_pitch_and_at_the_time_that_its_midi_file_says(tmp_path, font):
    SONG.save(tmp_path / "a.mid")
    SONG.save(tmp_path / "a.wav", sine_font(tmp_path / "a.sf2") if font else None)
    rate, samples = wavfile.read(io.BytesIO((tmp_path / "a.wav").read_bytes()))
    samples = samples.reshape(len(samples), -1)[:, 0].astype(float)
    piano, drums = symusic.Score(tmp_path / "a.mid").to("second").tracks
    assert rate == 44_100 and 0.5 < abs(samples).max() / 32767 < 1

    def loudness(start):
        return abs(samples[round(start * rate) :][: rate // 20]).max()

    for note, hertz in zip(piano.notes, (220, 440), strict=True):
        assert abs(np.fft.rfft(samples[round(note.start * rate) :][:rate])).argmax() == pytest.approx(
            hertz, abs=1
        )
    for note in [*piano.notes, *drums.notes][: 2 if font else 3]:
        assert loudness(note.start) > 100 * loudness(note.start - 0.07)


@needs_fluidsynth
def test_a_file_that_is_no_soundfont_is_refused(tmp_path):
    (tmp_path / "cut.sf2").write_bytes(sine_font(tmp_path / "a.sf2").read_bytes()[:-60])
    (tmp_path / "text.sf2").write_text("hello")
    for name in ("cut.sf2", "text.sf2"):
        with pytest.raises(InputError, match="gives no sound"):
            SONG.save(tmp_path / "a.wav", tmp_path / name)
    assert not (tmp_path / "a.wav").exists()


def test_what_cannot_be_written_is_refused_before_the_work(tmp_path, monkeypatch):
    font, endless = sine_font(tmp_path / "a.sf2"), Song(SONG.tracks, [Meter()] * 2000, [(0, 10.0)], NOTES)
    monkeypatch.setenv("PATH", "")
    for song, name, soundfont, cause in (
        (SONG, "a.mp3", None, "MIDI or WAV"),
        (SONG, "a.mid", font, "for a WAV file"),
        (SONG, "a.wav", tmp_path / "none.sf2", "no such file"),
        (SONG, "a.wav", font, "needs the program fluidsynth"),
        (endless, "a.wav", None, "lasts 800 minutes"),
    ):
        with pytest.raises(InputError, match=cause):
            song.save(tmp_path / name, soundfont)
