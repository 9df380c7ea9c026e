import numpy as np

from stoker.recipes.music.data.song import Meter, Song, Track, in_order
from stoker.recipes.music.evaluation.classifier import classifier_auc, excerpts


def walk(seed, bars=32, shuffled=False):
    """Each song has its own register and loudness, by which a classifier could know it again."""
    chance = np.random.default_rng(seed)
    pitches = chance.integers(55, 75) + chance.integers(-2, 3, 4 * bars).cumsum().clip(-12, 12)
    pitches, velocity = chance.permutation(pitches) if shuffled else pitches, 4 + 8 * chance.integers(4, 16)
    notes = [[n // 4, 1, n % 4 * 24, pitch, 24, velocity] for n, pitch in enumerate(pitches)]
    return Song([Track("", 0, False)] * 2, [Meter()] * bars, [(0, 120)], in_order(np.array(notes)))


def test_songs_of_one_kind_cannot_be_told_apart_and_shuffled_ones_can():
    real = [walk(seed) for seed in range(20)]
    auc, (low, high) = classifier_auc([walk(seed) for seed in range(20, 40)], real)
    assert 0.3 < auc < 0.7 and 0.1 < high - low < 0.5
    assert classifier_auc([walk(seed, shuffled=True) for seed in range(20)], real)[0] > 0.95
    assert classifier_auc(real[:9], real) is None


def test_an_excerpt_has_eight_bars_of_the_usual_meter_as_a_midi_file_holds_them():
    song = walk(0, bars=20)
    song.meters[2], song.notes[:, 3:5] = Meter(5, 4), (60, 48)  # a key is struck while it is down
    first, second = excerpts(song)
    assert first.meters == second.meters == [Meter()] * 8
    assert first.notes.tolist() == [[n // 4, 1, n % 4 * 24, 60, 24, song.notes[0, 5]] for n in range(32)]
