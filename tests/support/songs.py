"""Small MIDI files."""

import random

import symusic

TICKS = 480


def write_midi(path, tracks, meters=((0, 4, 4),), tempo=100):
    """A track is (program or "drums", notes). A note is (onset, length, pitch), in quarters."""
    score = symusic.Score(TICKS)
    score.tempos.append(symusic.Tempo(0, tempo))
    for onset, numerator, denominator in meters:
        score.time_signatures.append(symusic.TimeSignature(round(onset * TICKS), numerator, denominator))
    for number, (program, notes) in enumerate(tracks):
        track = symusic.Track(f"part {number}", 0 if program == "drums" else program, program == "drums")
        for onset, length, pitch in notes:
            track.notes.append(symusic.Note(round(onset * TICKS), round(length * TICKS), pitch, 84))
        score.tracks.append(track)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(score.dumps_midi())
    return path


def write_tune(path, seed, notes_a_bar, bars=12):
    """Broken chords over their roots, in a major key."""
    chance, tune, bass = random.Random(seed), [], []
    shift = chance.randint(-5, 6)
    for bar in range(bars):
        root = 60 + shift + (0 if bar % 2 == 0 else chance.choice([5, 7]))
        step = 4 / notes_a_bar
        tune += [(4 * bar + step * n, step, root + (0, 4, 7, 4)[n % 4]) for n in range(notes_a_bar)]
        bass += [(4 * bar, 4, root - 24)] * (bar > 0)
    return write_midi(path, [(73, tune), (32, bass)], tempo=chance.randint(80, 120))
