"""A model's scores on held-out songs."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch

from stoker.kit.summary import ScoredOn, Summary, Verdict
from stoker.recipes.music.config import Generating
from stoker.recipes.music.data.keys import Key
from stoker.recipes.music.data.phrases import slots_of
from stoker.recipes.music.data.prepare import Piece, Split
from stoker.recipes.music.data.sequences import COUNTDOWN, notes_per_quarter
from stoker.recipes.music.data.song import Song
from stoker.recipes.music.evaluation import metrics
from stoker.recipes.music.evaluation.classifier import classifier_auc
from stoker.recipes.music.evaluation.pictures import roll_for_report
from stoker.recipes.music.model.generation import compose, from_random_latents
from stoker.recipes.music.model.losses import divergences
from stoker.recipes.music.model.network import Composer
from stoker.recipes.music.model.request import Request
from stoker.report.pictures import Pictures

GENERATED_SONGS = 50
COMPARED_BARS = 64
_CONTROLLED_BARS = 16
_ACTIVE_VARIANCE = 0.01
_MAX_TRACK_NAMES = 16
_WHOSE = {"model": "generated songs", "training songs": "training songs"}


def reconstruction(model: Composer, songs: Split, split: str) -> Summary:
    """Decode each phrase from its mean latent, without teacher forcing."""
    by_track: dict[str, list[tuple[float, float]]] = defaultdict(list)
    sums = torch.zeros(3, len(model.centre), dtype=torch.float64)
    for song in (piece.song for piece in songs):
        slots = slots_of(song)
        sounding, (means, log_variances) = [len(phrase.notes) > 0 for phrase in slots], model.encode(slots)
        decoded = model.decode(means, slots, sounding)
        for slot in np.flatnonzero(sounding):
            track = slot % len(song.tracks)
            name = song.tracks[track].part or f"track {track + 1}"
            by_track[name].append(metrics.note_f1(slots[slot].notes, decoded[slot]))
        sums += torch.stack([means, means.square(), divergences(means, log_variances)]).sum(dim=1)
    every = [scores for track in by_track.values() for scores in track]
    mean, square, divergence = sums / len(every)
    latents = {
        "kl": float(divergence.sum()),
        "active_dimensions": int((square - mean**2 > _ACTIVE_VARIANCE).sum()),
    }
    names = sorted(by_track, key=lambda name: -len(by_track[name]))[:_MAX_TRACK_NAMES]
    tracks = {name: {"phrases": len(by_track[name]), **_f1(by_track[name])} for name in names}
    return Summary(_f1(every) | latents, ScoredOn(split, len(every), "phrases"), tables={"track": tracks})


def _f1(scores: Sequence[tuple[float, float]]) -> dict[str, float]:
    return dict(zip(("note_f1", "duration_f1"), np.mean(scores, axis=0).tolist(), strict=True))


def assess(model: Composer, held_out: Split, split: str, train: Split | None = None) -> Summary:
    """Score reconstruction, then compare the held-out songs with generated ones.

    Each is generated with the tracks, length, key, tempo, density and style of a held-out song.
    """
    summary = reconstruction(model, held_out, split)
    pieces = [_opening(held_out[number]) for number in range(min(GENERATED_SONGS, len(held_out)))]
    real, rng, repertoire = (
        [piece.song for piece in pieces],
        np.random.default_rng(0),
        model.setup.repertoire,
    )
    # A song that is cut short has no ending, so neither has the one that is compared with it.
    lengths = [min(len(held_out[n].song.meters), len(song.meters) + COUNTDOWN) for n, song in enumerate(real)]
    requests = [Request(repertoire.template(p), bars) for p, bars in zip(pieces, lengths, strict=True)]
    written = compose(model, requests, Generating.temperature, seed=0)
    written = [song.first_bars(len(other.meters)) for song, other in zip(written, real, strict=True)]
    groups = {"model": written, "random latents": [from_random_latents(model, song, rng) for song in real]}
    keys = {name: [piece.key for piece in pieces] for name in groups}
    if train is not None:  # how far real songs are from one another
        others = [_opening(train[n]) for n in rng.permutation(len(train))[: len(real)]]
        groups["training songs"], keys["training songs"] = [p.song for p in others], [p.key for p in others]
    groups["held-out songs"], keys["held-out songs"] = real, keys["model"]
    theirs = _latents(model, real)
    table = {
        name: metrics.describe(songs, real)
        | {
            "frechet": metrics.frechet_distance(_latents(model, songs), theirs),
            "in_key_rate": _in_key(songs, keys[name]),
        }
        for name, songs in groups.items()
    }
    remarks = []
    for name in [name for name in ("model", "training songs") if name in groups]:
        if (found := classifier_auc(groups[name], real)) is not None:
            table[name]["classifier_auc"], (low, high) = found
            remarks.append(
                f"A classifier tells the {_WHOSE[name]} from the held-out ones with an AUC of {found[0]:.2f} "
                f"(95% interval {low:.2f} to {high:.2f}), where 0.5 is chance."
            )
    controls = {"density_spearman": _density_control(model, requests)}
    if train is not None:
        known = metrics.passages(piece.song for piece in train)
        controls["songs_that_copy"] = sum(bool(metrics.passages([song]) & known) for song in written)
    rolls = {f"Generated song {number}": song for number, song in enumerate(written[:3], 1)}
    rolls |= {"A held-out song, in C major or A minor like those above": real[0]}
    return dataclasses.replace(
        summary,
        verdict=_verdict(table["model"], table["random latents"]),
        tables={**summary.tables, f"{len(real)} songs": table, "controls": {"model": controls}},
        remarks=remarks,
        pictures=Pictures(
            [roll_for_report(title, song, plays=song is not real[0]) for title, song in rolls.items()]
        ),
    )


def _opening(piece: Piece) -> Piece:
    return dataclasses.replace(
        piece, song=piece.song.first_bars(max(COMPARED_BARS, piece.song.notes[0, 0] + 1))
    )


def _latents(model: Composer, songs: Iterable[Song]) -> metrics.Floats:
    """The mean latent of each sounding phrase, scaled as the prior sees it."""
    phrases = [phrase for song in songs for phrase in slots_of(song) if len(phrase.notes)]
    return (model.encode(phrases)[0] / model.spread.cpu()).double().numpy()


def _in_key(songs: Sequence[Song], keys: Sequence[Key]) -> float:
    """The mean fraction of notes in key. The songs were transposed to C major or A minor."""
    return float(
        np.mean(
            [
                Key(9 * key.minor, key.minor).fraction_in_scale(song)
                for song, key in zip(songs, keys, strict=True)
            ]
        )
    )


def _density_control(model: Composer, requests: Sequence[Request]) -> float | None:
    from scipy.stats import spearmanr

    asked = np.random.default_rng(0).permutation(np.linspace(0.05, 0.95, GENERATED_SONGS))
    varied = [
        Request(
            dataclasses.replace(requests[number % len(requests)].template, density=density), _CONTROLLED_BARS
        )
        for number, density in enumerate(asked)
    ]
    measured = [notes_per_quarter(song) for song in compose(model, varied, Generating.temperature, seed=1)]
    return float(spearmanr(asked, measured).statistic) if len(set(measured)) > 1 else None


def _verdict(ours: dict[str, Any], theirs: dict[str, Any]) -> Verdict:
    distances = (*metrics.DISTRIBUTIONS, "frechet")
    nearer = sum(ours[name] < theirs[name] for name in distances)
    return Verdict(
        f"Generated songs are nearer to real ones than random latents are "
        f"by {nearer} of {len(distances)} distances."
    )
