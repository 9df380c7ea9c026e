import itertools

import numpy as np
import pytest
import scipy.linalg
import torch

from stoker.recipes.music.data.phrases import END, Phrase, collate
from stoker.recipes.music.data.sequences import NEW, OVER, SILENT, kinds_of
from stoker.recipes.music.data.song import LATENT, MOST_NOTES, Meter, Song, Track
from stoker.recipes.music.evaluation import metrics
from stoker.recipes.music.model import scan
from stoker.recipes.music.model.heads import Flow, Regression
from stoker.recipes.music.model.losses import divergences, spans_to_mask
from stoker.recipes.music.model.mamba import Mamba
from stoker.recipes.music.model.vae import Decoder, Encoder


def plain_scan(inputs, steps, rates, into, out_of):
    state, outputs = 0, []
    for x, step, b, c in zip(inputs, steps, into, out_of, strict=True):
        state = torch.einsum("rd,nd->rnd", step, rates).exp() * state + torch.einsum(
            "rn,rd->rnd", b, step * x
        )
        outputs.append(torch.einsum("rn,rnd->rd", c, state))
    return torch.stack(outputs)


@pytest.mark.parametrize("parallel", [False, True])
@pytest.mark.parametrize("length", [1, 11, 34])
def test_the_scan_and_its_gradients_are_those_of_the_plain_recurrence(monkeypatch, length, parallel):
    monkeypatch.setitem(scan._CHUNK_VALUES, "cpu", 11 * 2 * 3 * 5)
    torch.manual_seed(0)
    shapes = [(length, 2, 5), (length, 2, 5), (3, 5), (length, 2, 3), (length, 2, 3)]
    x, steps, rates, into, out_of = (torch.randn(shape, dtype=torch.float64) for shape in shapes)
    given = [t.requires_grad_() for t in (x, steps.exp(), -rates.exp(), into, out_of)]
    ours, plain = scan.selective_scan(*given, parallel=parallel), plain_scan(*given)
    torch.testing.assert_close(ours, plain)
    torch.testing.assert_close(*(torch.autograd.grad(y.sin().sum(), given) for y in (ours, plain)))


def test_stepping_through_a_sequence_gives_what_the_whole_does_in_constant_memory():
    torch.manual_seed(0)
    layer, states = Mamba(16).double(), torch.randn(20, 3, 16, dtype=torch.float64)
    memory, stepped = layer.blank_memory(3), []
    for row in states:
        output, memory = layer.step(row, memory)
        stepped.append(output)
    torch.testing.assert_close(torch.stack(stepped), layer(states))
    assert (memory.recent.shape, memory.state.shape) == ((3, 3, 32), (3, 16, 32))


def test_the_scan_stays_in_fp32_under_autocast():
    given = [torch.rand(4, 1, 2).bfloat16() for _ in range(4)]
    given.insert(2, -torch.ones(2, 2))
    with torch.autocast("cpu"):
        found = scan.selective_scan(*given)
    torch.testing.assert_close(found, plain_scan(*(tensor.float() for tensor in given)))


@pytest.fixture(scope="module")
def decoded():
    torch.manual_seed(0)
    decoder, latents = Decoder(32, 2, sigma_reparam=False).eval(), 5 * torch.randn(60, LATENT)
    ticks = torch.tensor([3, 84, 384]).repeat(20)
    with torch.no_grad():
        notes = decoder.decode(latents, ticks, torch.zeros_like(ticks))
    return decoder, latents, [Phrase(own, int(n), 0) for own, n in zip(notes, ticks, strict=True)]


def test_any_latent_decodes_to_a_valid_bar(decoded):
    decoder, latents, phrases = decoded
    with torch.no_grad():
        [wild] = decoder.decode(latents[:1] * torch.nan, torch.tensor([12]), torch.tensor([0]))
    for phrase in [*phrases, Phrase(wild, 12, 0)]:
        pairs = [tuple(note) for note in phrase.notes[:, :2]]
        assert 1 <= len(pairs) <= MOST_NOTES
        assert pairs == sorted(set(pairs))
        assert pairs[-1][0] < phrase.ticks


def test_decoding_note_by_note_agrees_with_the_pass_that_trains(decoded):
    decoder, latents, phrases = decoded
    batch = collate(phrases)
    is_note = batch.events[:, 0] != END
    for field, logits in enumerate(decoder(latents, batch)):
        gaps = logits.amax(dim=1) - logits.gather(1, batch.events[:, field, None])[:, 0]
        assert (gaps[is_note] if field else gaps).max() < 1e-4


def test_a_phrases_latent_does_not_depend_on_its_batch(decoded):
    encoder, phrases = Encoder(32, 2, sigma_reparam=True).eval(), decoded[2][:9]
    alone = torch.cat([encoder(collate([phrase]))[0] for phrase in phrases])
    torch.testing.assert_close(encoder(collate(phrases))[0], alone, atol=1e-5, rtol=0)


def test_infilling_masks_15_percent_of_the_real_events_in_spans_of_about_three():
    chance = np.random.default_rng(0)
    lengths = tuple(chance.integers(2, 20, 3000))
    masked = spans_to_mask(lengths, chance)
    assert not masked[np.cumsum(lengths) - 1].any()
    assert masked.sum() / (4 * (sum(lengths) - len(lengths))) == pytest.approx(0.15, abs=0.002)
    spans = [len(list(run)) for hidden, run in itertools.groupby(masked.ravel()) if hidden]
    assert 2.6 < np.mean(spans) < 3.2


def test_the_divergence_agrees_with_torchs():
    mean, log_variance, normal = torch.randn(5), torch.randn(5), torch.distributions.Normal
    expected = torch.distributions.kl_divergence(normal(mean, (log_variance / 2).exp()), normal(0, 1))
    torch.testing.assert_close(divergences(mean, log_variance), expected)


def test_where_two_things_may_follow_the_flow_draws_both_and_the_guess_neither():
    torch.manual_seed(0)
    states, targets = torch.zeros(32, 80), torch.tensor([-1.0, 1.0]).repeat(16)[:, None].expand(-1, LATENT)
    drawn = []
    for head in (Flow(80), Regression(80)):
        optimizer = torch.optim.Adam(head.parameters(), 3e-3)
        for _ in range(150):
            optimizer.zero_grad()
            head.losses(states, targets).mean().backward()
            optimizer.step()
        drawn.append(head.draw(states, torch.randn(32, LATENT)).mean(dim=1))
    assert drawn[0].abs().median() > 0.7
    assert drawn[0].min() < 0 < drawn[0].max()
    assert drawn[1].abs().max() < 0.1


def test_a_sequence_keeps_silences_repeats_and_the_ending():
    a, b, rest = (
        Phrase(np.array(notes).reshape(-1, 4), 96, 0) for notes in ([0, 60, 1, 1], [0, 62, 1, 1], [])
    )
    found = kinds_of([a, rest, b, a, b, rest, a, a, b, b, b, rest], tracks=2)
    assert found.tolist() == [
        NEW,
        SILENT,
        NEW,
        NEW,
        OVER + 1,
        SILENT,
        OVER + 3,
        OVER + 2,
        OVER + 3,
        NEW,
        OVER + 3,
        SILENT,
        OVER,
    ]


def test_note_f1_counts_by_onset_and_pitch_and_then_by_duration():
    true, found = (
        np.array([[0, 60, 1, 0], [6, 62, 1, 0], [9, 64, 1, 0]]),
        np.array([[0, 60, 1, 5], [6, 62, 2, 0]]),
    )
    assert metrics.note_f1(true, found) == (4 / 5, 2 / 5)


def test_the_frechet_distance_agrees_with_scipys_matrix_root():
    chance = np.random.default_rng(0)
    a, b = (chance.normal(size=(200, 5)) @ chance.normal(size=(5, 5)) + shift for shift in (0, 1))
    first, second = np.cov(a.T, bias=True), np.cov(b.T, bias=True)
    expected = np.square(a.mean(0) - b.mean(0)).sum() + np.trace(
        first + second - 2 * scipy.linalg.sqrtm(first @ second)
    )
    assert metrics.frechet_distance(a, b) == pytest.approx(expected.real)


def song_of(*tracks):
    notes = [
        [bar, t, 0, pitch, 24, 84] for t, pitches in enumerate(tracks) for bar, pitch in enumerate(pitches)
    ]
    return Song(
        [Track("", 0, False)] * len(tracks), [Meter()] * len(tracks[0]), [(0, 120)], np.array(sorted(notes))
    )


def test_songs_are_described_by_their_notes():
    found = metrics.describe([song_of([60, 60, 62], [48, 55, 50])], [song_of([60, 60, 60], [48, 48, 48])])
    expected = {
        "pitch_class": 1 / 2,
        "interval": 3 / 4,
        "rhythm": 0,
        "density": 0,
        "agreement": 2 / 3,
        "repetition": 1 / 4,
    }
    assert found == pytest.approx(expected)


def test_a_copy_of_eight_bars_is_found_in_any_key_and_one_of_seven_is_not():
    tune = [60, 62, 64, 60, 67, 65, 64, 62]
    known = metrics.passages([song_of([50, *tune])])
    assert metrics.passages([song_of([pitch + 3 for pitch in tune])]) & known
    assert not metrics.passages([song_of([*tune[:7], 70])]) & known
