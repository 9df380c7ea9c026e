"""The prior that writes notes, with random weights."""

import dataclasses
import itertools

import numpy as np
import pytest
import torch
from scipy.special import log_softmax

import stoker
from stoker.recipes.music.data.keys import Key
from stoker.recipes.music.data.phrases import END
from stoker.recipes.music.data.sequences import Repertoire, Template
from stoker.recipes.music.data.song import LATENT, Meter, Song, Track, in_order
from stoker.recipes.music.model.losses import note_prior_loss
from stoker.recipes.music.model.network import Composer, Setup
from stoker.recipes.music.model.notes import drafts
from stoker.recipes.music.model.notes.questions import Lesson, Phrases, collate_lessons
from stoker.recipes.music.model.notes.sheet import NEW, OVER, REPEAT, SILENT, VARIATION, analysed
from stoker.recipes.music.model.notes.writing import _Writer
from stoker.recipes.music.model.request import Request

PIANO, DRUMS = Track("", 0, False), Track("", 0, True)
KINDS = 130
ROW = np.zeros(1, int)


def template(tracks, meter):
    return Template(tracks, meter, 100, Key(), 0.5, "")


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    model = Composer(Setup(32, 1, False, 32, 1, "notes", Repertoire([], [0, 1], []))).eval()
    with torch.no_grad():
        for name, weight in model.prior.named_parameters():
            if name.endswith("outputs.weight"):  # so that every pointer counts
                weight.normal_(std=0.1)
    return model


def sheet_of(*bars):
    """A bar is a list of tracks, and a track a list of (position, pitch)."""
    notes = [
        [bar, track, position, pitch, 24, 84]
        for bar, tracks in enumerate(bars)
        for track, own in enumerate(tracks)
        for position, pitch in own
    ]
    song = Song([PIANO] * len(bars[0]), [Meter()] * len(bars), [(0, 120)], in_order(np.array(notes)))
    return analysed(song, np.ones((len(bars) * len(bars[0]), LATENT), np.float32))


TUNE, OTHER = [(0, 60), (24, 64), (48, 67), (72, 72)], [(6, 62), (18, 65)]
VARIED, BASS = [*TUNE[:3], (72, 76)], [(0, 36), (0, 43)]


def test_a_sheet_has_the_repeats_the_variations_and_the_echoes():
    slots = sheet_of([TUNE, BASS], [OTHER, []], [VARIED, BASS], [OTHER, []], [[], []]).slots[0]
    assert slots["kind"][:-1].tolist() == [NEW, NEW, NEW, SILENT, VARIATION, REPEAT, REPEAT, *[SILENT] * 3]
    assert slots["lag"][:-1].tolist() == [0, 0, 0, 0, 2, 2, 2, 0, 0, 0]
    assert slots["echo"][::2].tolist() == [0, 0, 2, 2, 0, OVER]


def test_a_variation_is_pointed_at_its_sources_notes():
    sheet = sheet_of([TUNE], [OTHER], [VARIED])
    position, pitch, *_ = Phrases.at(sheet.at(ROW, 2)).fields
    assert position.answers.tolist() == [0, 24, 48, 72, END]
    assert torch.equal(position.hints.pointers[:, 2].long(), position.answers)
    unmoved = sum(pitch.hints.layout.pointers[:2]) + 7
    assert pitch.hints.pointers[:4, unmoved].tolist() == [60, 64, 67, 72]


@torch.no_grad()
@pytest.mark.parametrize("tracks", [[PIANO], [PIANO, DRUMS, PIANO]])
def test_each_choice_is_drawn_with_the_probability_that_training_gives_it(model, tracks, monkeypatch):
    """Generation has no later notes, so this also shows that training is shown none."""
    request, drawn = Request(template(tracks, Meter(3, 8)), 8), []
    writer, draw = _Writer(model, [request], 1, 0), _Writer._draw
    kinds = itertools.cycle([[NEW], range(66, KINDS), [NEW], range(2, 66), [SILENT]])

    def recorded(self, logits, allowed, *min_p):
        if logits.shape[1] == KINDS:  # each kind in turn, where it is allowed
            wanted = allowed & np.isin(np.arange(KINDS), next(kinds))
            allowed = wanted if wanted.any() else allowed
        chosen = draw(self, logits, allowed, *min_p)
        drawn.append(-log_softmax(logits[0])[chosen[0]])
        return chosen

    monkeypatch.setattr(_Writer, "_draw", recorded)
    writer.songs()
    slots = np.arange(8 * len(tracks))
    assert {NEW, REPEAT, VARIATION} <= {*writer._drafts.sheet.slots["kind"][0].tolist()}
    labels, numbers = (getattr(writer._drafts.assignments[0], name) for name in ("labels", "numbers"))
    lesson = collate_lessons([Lesson.at(writer._drafts.sheet.at(ROW, slots), labels[slots], numbers[slots])])
    losses = torch.cat(model.prior.losses(lesson)).numpy()
    np.testing.assert_allclose(np.sort(losses)[-len(drawn) :], np.sort(drawn), atol=1e-3)
    assert losses.sum() == pytest.approx(sum(drawn), rel=1e-5)


@torch.no_grad()
def test_an_unlikely_pitch_is_never_drawn_even_at_a_high_temperature(model, monkeypatch):
    draw, shares = _Writer._draw, {128: [], 16: []}  # of pitches and of velocities

    def recorded(self, logits, *rest):
        [chosen] = draw(self, logits := 3 * logits, *rest)
        shares.get(logits.shape[1], []).append(np.exp(logits[0, chosen] - logits.max()))
        return np.array([chosen])

    monkeypatch.setattr(_Writer, "_draw", recorded)
    _Writer(model, [Request(template([PIANO], Meter(3, 8)), 6)], 5, 0).songs()
    assert min(shares[16]) < 0.03 <= min(shares[128]) < 0.1


@torch.no_grad()
def test_songs_of_other_shapes_in_a_batch_change_neither_a_loss_nor_a_song(model):
    sheets = sheet_of([TUNE, BASS], [VARIED, []]), sheet_of([OTHER], [[]], [TUNE], [VARIED], [OTHER])
    rows = []
    for sheet in (*sheets, sheet_of([TUNE], [TUNE])):
        count = sheet.slots.shape[1]
        slots = np.arange(count)[count == 3 :]  # the last stretch has no phrase to write
        labels, numbers = np.zeros((len(slots), 10), int), np.zeros((len(slots), 2), np.float32)
        rows.append(Lesson.at(sheet.at(ROW, slots), labels, numbers))
    step = stoker.Step(0, 1)
    whole = note_prior_loss(model, collate_lessons(rows), step)
    parts = [note_prior_loss(model, collate_lessons([row]), stoker.Step(0, 1)) for row in rows]
    assert float(whole.total) == pytest.approx(sum(float(part.total) for part in parts), rel=1e-5)
    assert whole.weight == sum(part.weight for part in parts)
    assert float(whole.value) == pytest.approx(
        np.dot([1, 1, 1, 0.25], [float(t.value) for t in step.terms.values()])
    )
    requests = [Request(template([PIANO] * count, Meter(1, 8)), 5 - count) for count in (1, 3, 2)]
    together = _Writer(model, requests, 0, 0).songs()
    for request, song in zip(requests, together, strict=True):
        assert np.array_equal(song.notes, _Writer(model, [request], 0, 0).songs()[0].notes)


@torch.no_grad()
def test_any_weights_write_valid_bars_of_which_none_is_silent(model):
    broken = Composer(dataclasses.replace(model.setup)).eval()
    broken.prior.norm.weight.fill_(torch.nan)
    for own in (model, broken):
        [song] = _Writer(own, [Request(template([PIANO, PIANO], Meter(1, 8)), 12)], 1, 0).songs()
        assert {*song.notes[:, 0].tolist()} == {*range(12)} and song.notes[:, 2].max() < 12


@torch.no_grad()
def test_a_prior_that_prefers_silence_still_writes_every_track_and_accompanies_every_bar(model, monkeypatch):
    draw = _Writer._draw
    monkeypatch.setattr(drafts, "DRAFTS", 2)
    monkeypatch.setattr(
        _Writer,
        "_draw",
        lambda self, logits, *rest: draw(self, logits + 99 * (np.arange(logits.shape[1]) == 0), *rest),
    )
    three = template([PIANO] * 3, Meter(1, 16))
    [song] = _Writer(model, [Request(three, 8)], 1, 0).songs()
    assert [song.notes[song.notes[:, 1] == track, 0].min() for track in range(3)] == [2, 4, 0]
    melody = dataclasses.replace(song, notes=np.array([[bar, 0, 0, 60, 6, 84] for bar in range(8)]))
    [song] = _Writer(model, [Request(three, 0, melody, np.tile([False, True, True], (8, 1)))], 1, 0).songs()
    assert {*song.notes[song.notes[:, 1] > 0, 0].tolist()} == {*range(8)}
