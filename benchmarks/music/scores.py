"""The tables of the music benchmark."""

import dataclasses
import statistics
import time
from collections.abc import Mapping, Sequence

import numpy as np
import torch

import stoker
from benchmarks.music import rival
from benchmarks.reporting import print_table
from stoker.recipes.music.config import Generating
from stoker.recipes.music.data.chords import TONES, chords_of, parse_progression, sound_by_half_bar
from stoker.recipes.music.data.phrases import filled, slots_of
from stoker.recipes.music.data.prepare import Split
from stoker.recipes.music.data.sequences import COUNTDOWN
from stoker.recipes.music.data.song import BAR, PITCH, TRACK, Ints, Song
from stoker.recipes.music.data.splits import Splits
from stoker.recipes.music.evaluation import metrics
from stoker.recipes.music.evaluation.assessment import COMPARED_BARS, GENERATED_SONGS
from stoker.recipes.music.evaluation.classifier import classifier_auc, read_numbered
from stoker.recipes.music.model.generation import compose
from stoker.recipes.music.model.request import Request
from stoker.recipes.music.predict import Predictor

RIVAL_TEMPERATURE = 0.9
"""Its AUC on the validation songs is lower than at 1, and no lower with min-p on its pitches."""
_TOOL_SONGS, _TOOL_BARS, _REDONE = 20, 32, range(16, 24)
_PROGRESSIONS = ("Am F C G", "C Am Dm G7", "C E Am F", "Dm7 G7 Cmaj7 A7", "C Bb F C")


def openings(songs: Split, count: int, bars: int = COMPARED_BARS) -> list[Song]:
    return [songs[number].song.first_bars(bars) for number in range(count)]


def written_by(model: Predictor, count: int, temperature: float = Generating.temperature) -> list[Song]:
    """With the settings of training songs, so that it knows no more of the real ones than the rival does."""
    templates = model._repertoire.templates
    drawn = np.random.default_rng(0).permutation(len(templates))[:count]
    requests = [Request(templates[number], COMPARED_BARS + COUNTDOWN) for number in drawn]
    return [song.first_bars(COMPARED_BARS) for song in compose(model._model, requests, temperature, 0)]


def written_by_rival(model: rival.Transformer, like: Sequence[Song], temperature: float) -> list[Song]:
    model.to(stoker.Device.of(stoker.Runtime()).where)
    files = rival.generate(model, len(like), COMPARED_BARS, temperature)
    return [read_numbered(midi, like[0].tracks).first_bars(COMPARED_BARS) for midi in files]


def compare(groups: Mapping[str, Sequence[Song]], real: Sequence[Song], train: Split) -> None:
    known, rows = metrics.passages(piece.song for piece in train), []
    for name, own in groups.items():
        auc, (low, high) = classifier_auc(own, real)
        figures = [f"{value:.3f}" for value in metrics.describe(own, real).values()]
        copies = sum(bool(metrics.passages([song]) & known) for song in own)
        rows.append([name, f"{auc:.3f} ({low:.3f} to {high:.3f})", *figures, copies])
    theirs = metrics.describe(real, real)
    rows.append(["Real songs", "", *(f"{value:.3f}" for value in theirs.values()), ""])
    print_table(["Songs", "AUC", *theirs, "Copies"], rows)


def songs(models: Mapping[str, Predictor], transformer: rival.Transformer, splits: Splits) -> None:
    real = openings(splits["test"], GENERATED_SONGS)
    groups = {name: written_by(model, len(real)) for name, model in models.items()}
    groups["REMI transformer"] = written_by_rival(transformer, real, RIVAL_TEMPERATURE)
    others = np.random.default_rng(0).permutation(len(splits["train"]))[: len(real)]
    groups["Training songs"] = [splits["train"][number].song.first_bars(COMPARED_BARS) for number in others]
    compare(groups, real, splits["train"])


def leaps(model: Predictor, val: Split) -> None:
    """Whether a prior over latents leaps because of what it draws, or because of how those decode."""
    vae, real = model._model, openings(val, GENERATED_SONGS)

    def decoded(song: Song, noise: float) -> Song:
        slots = slots_of(song)
        latents = vae.encode(slots)[0] + noise * vae.spread.cpu() * torch.randn(len(slots), len(vae.centre))
        return filled(song, vae.decode(latents, slots, [len(phrase.notes) > 0 for phrase in slots]))

    torch.manual_seed(0)
    groups = {f"Real latents, with noise of {n}": [decoded(song, n) for song in real] for n in (0, 0.25, 0.5)}
    rows = []
    for name, own in (groups | {"The prior's latents": written_by(model, len(real)), "Real": real}).items():
        sizes = [f"{np.concatenate([_melody_leaps(s, at) for s in own]).mean():.2f}" for at in (False, True)]
        rows.append([name, f"{metrics.describe(own, real)['interval']:.3f}", *sizes])
    print_table(["Songs", "Interval", "Mean leap of the melody within a bar", "Across a bar line"], rows)


def _melody_leaps(song: Song, across_bars: bool) -> Ints:
    melody = song.notes[song.notes[:, TRACK] == 0]
    return np.abs(np.diff(melody[:, PITCH]))[np.diff(melody[:, BAR]) == across_bars]


def tools(model: Predictor, test: Split) -> None:
    """Accompanying the melodies of real songs, following chords, and rewriting bars."""
    real = [song for song in openings(test, _TOOL_SONGS, _TOOL_BARS) if (song.notes[:, TRACK] == 0).any()]
    accompanied = []
    for seed, song in enumerate(real):
        nameless = [dataclasses.replace(song.tracks[0], name="")]
        melody = dataclasses.replace(song, tracks=nameless, notes=song.notes[song.notes[:, TRACK] == 0])
        accompanied.append(model.generate(accompany=melody, seed=seed))
    others = [_with_melody(song, other) for song, other in zip(real, [*real[1:], real[0]], strict=True)]
    groups = {"Stoker's": accompanied, "The real one": real, "Another song's": others}
    rows = [
        [name, f"{np.mean([v for s in own for v in _with_first(s)]):.3f}"] for name, own in groups.items()
    ]
    print_table(["Accompaniment", "Agreement with the melody"], rows)

    rows = []
    for text in _PROGRESSIONS:
        written = [model.generate(chords=text, key="C major", bars=16, seed=seed) for seed in range(3)]
        asked = np.resize(parse_progression(text), (16, 2))
        same = np.mean([chords_of(song) % 12 == asked % 12 for song in written])
        rows.append([text, f"{np.mean([_in_chords(song, asked) for song in written]):.1%}", f"{same:.1%}"])
    rows.append(["Real songs, their own", f"{np.mean([_in_chords(s, chords_of(s)) for s in real]):.1%}", ""])
    print_table(["Chords", "Sound on chord tones", "Half bars with the asked root"], rows)

    bars = f"{_REDONE.start + 1}-{_REDONE.stop}"
    redone = [model.generate(prompt=song, redo=bars, seed=seed) for seed, song in enumerate(real)]
    blind = [
        _with_bars(song, model.generate(prompt=song.first_bars(_REDONE.start), bars=2 * COUNTDOWN, seed=seed))
        for seed, song in enumerate(real)
    ]
    groups = {"--redo": redone, "Continued from the left alone": blind, "The real bars": real}
    rows = [[name, f"{np.mean([v for s in own for v in _leaps_out(s)]):.2f}"] for name, own in groups.items()]
    print_table([f"Bars {bars}", "Mean leap of a track into the next bar"], rows)

    seconds = []
    for seed in range(3):
        started = time.perf_counter()
        model.generate(bars=128, seed=seed)
        seconds.append(time.perf_counter() - started)
    print_table(["Seconds for 128 bars"], [[f"{statistics.median(seconds):.1f}"]])


def _with_melody(song: Song, other: Song) -> Song:
    theirs = other.notes[(other.notes[:, TRACK] > 0) & (other.notes[:, BAR] < len(song.meters))]
    return dataclasses.replace(song, notes=np.r_[song.notes[song.notes[:, TRACK] == 0], theirs])


def _with_first(song: Song) -> list[float]:
    """The agreement of each other track with the first."""
    pairs = (song.notes[np.isin(song.notes[:, TRACK], (0, track))] for track in range(1, len(song.tracks)))
    return [v for notes in pairs for v in metrics.track_agreement(dataclasses.replace(song, notes=notes))]


def _in_chords(song: Song, chords: Ints) -> float:
    sound = sound_by_half_bar(song)
    return float((sound * TONES[chords][..., np.arange(128) % 12]).sum() / sound.sum())


def _with_bars(song: Song, other: Song) -> Song:
    ours, theirs = (np.isin(own.notes[:, BAR], _REDONE) for own in (song, other))
    notes = np.r_[song.notes[~ours], other.notes[theirs]]
    return dataclasses.replace(song, notes=notes[np.argsort(notes[:, BAR], kind="stable")])


def _leaps_out(song: Song) -> list[int]:
    """From each track's top note at the end of the rewritten bars to its first top note after them."""
    leaps = []
    for notes in (song.notes[song.notes[:, TRACK] == track] for track in range(len(song.tracks))):
        last, first = (notes[notes[:, BAR] == bar] for bar in (_REDONE.stop - 1, _REDONE.stop))
        if len(last) and len(first):
            leaps.append(abs(first[first[:, 2] == first[0, 2]][-1, PITCH] - last[-1, PITCH]))
    return leaps
