"""The prior's dataset: songs encoded by the frozen VAE, cached, and cut into stretches of slots."""

import dataclasses
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import xxhash

from stoker.inputs.cache import Arrays, Ragged, Writer, streamed
from stoker.recipes.music.data.phrases import slots_of
from stoker.recipes.music.data.prepare import Split
from stoker.recipes.music.data.sequences import (
    Repertoire,
    Slots,
    Template,
    bar_densities,
    conditions,
    kinds_of,
    notes_per_quarter,
)
from stoker.recipes.music.data.song import LATENT, Ints, transposed
from stoker.recipes.music.data.stored import StoredSong
from stoker.recipes.music.model.network import Composer

LONGEST_STRETCH = 512
_MOST_TEMPLATES = 256
_TEMPO_STEP = 4.0
_PHRASES_FOR_THE_SCALE = 4096


def repertoire_of(train: Split) -> Repertoire:
    quantiles = np.quantile([notes_per_quarter(piece.song) for piece in train], np.linspace(0, 1, 21))
    rising = quantiles + 1e-6 * np.arange(len(quantiles))
    bare = Repertoire(sorted(set(train.styles) - {""}), rising.tolist(), [])
    order = np.random.default_rng(0).permutation(len(train))
    one_of_each = {train.styles[number]: number for number in order}.values()
    chosen = sorted({*order[:_MOST_TEMPLATES], *one_of_each})
    return Repertoire(bare.styles, bare.densities, [_rough(bare.template(train[n])) for n in chosen])


def _rough(template: Template) -> Template:
    """Anonymise a template: the model folder may be published, and must not identify a song."""
    return dataclasses.replace(
        template,
        tracks=[dataclasses.replace(track, name=track.part) for track in template.tracks],
        tempo=_TEMPO_STEP * max(1, round(template.tempo / _TEMPO_STEP)),
        density=round(template.density, 1),
    )


@dataclass(frozen=True)
class Stretches:
    arrays: Arrays
    bounds: Ints
    """[stretch, 3]: its song, and its first and last slot within that."""
    songs: Split

    @property
    def fingerprint(self) -> str:
        return self.songs.fingerprint

    def __len__(self) -> int:
        return len(self.bounds)

    def place(self, index: int) -> str:
        song, start, _ = self.bounds[index]
        bar = start // self.arrays["songs"][song, 2] + 1
        return f"{self.songs.names[self.songs.songs[song]]}, from bar {bar}"

    def __getitem__(self, index: int) -> Slots:
        song, start, stop = self.bounds[index]
        first, count, tracks = self.arrays["songs"][song]
        parts = (
            self.arrays[name][first : first + count] for name in ("labels", "numbers", "kinds", "latents")
        )
        labels, numbers, kinds, latents = parts
        return Slots.of(labels.astype(np.int64), numbers, kinds, latents, tracks).cut(start, stop)


@torch.no_grad()
def fit_scale(model: Composer, train: Split) -> None:
    """Fit the mean and the standard deviation that standardise the prior's latents."""
    phrases = train.phrases(_PHRASES_FOR_THE_SCALE)
    means = model.encode([phrases[index] for index in range(len(phrases))])[0]
    model.centre.copy_(means.mean(dim=0))
    model.spread.copy_((means - means.mean(dim=0)).square().mean().sqrt().clamp(min=1e-6))


def _parts(slots: int) -> int:
    return -(-slots // LONGEST_STRETCH)


def count_stretches(songs: Split) -> int:
    return sum(_parts(len(piece.song.meters) * len(piece.song.tracks) + 1) for piece in songs)


def encoder_digest(model: Composer) -> str:
    digest = xxhash.xxh3_64()
    for tensor in model.encoder.state_dict().values():
        digest.update(tensor.detach().cpu().numpy().tobytes())
    return digest.hexdigest()


def stored_songs(model: Composer, songs: Split) -> Iterator[StoredSong]:
    """In their own keys, with their latents."""
    for index, piece in zip(songs.songs, songs, strict=True):
        latents = model.encode([phrase for phrase in slots_of(piece.song) if len(phrase.notes)])[0]
        yield StoredSong(songs.names[index], transposed(piece.song, piece.key.shift), latents.numpy())


def stretches(model: Composer, songs: Split) -> Stretches:
    repertoire, encoder = model.setup.repertoire, encoder_digest(model)
    stored = Ragged.named(songs.arrays, "latents") if songs.encoder == encoder else None

    def write(writer: Writer) -> Mapping[str, Any]:
        for index, piece in zip(songs.songs, songs, strict=True):
            song, slots = piece.song, slots_of(piece.song)
            densities = bar_densities(song, repertoire)
            labels, numbers = conditions(song, repertoire.template(piece), repertoire, densities, ends=True)
            sounding = [len(phrase.notes) > 0 for phrase in slots]
            if stored is None:
                means = model.encode(slots)[0]
            else:
                means = torch.zeros(len(slots), LATENT)
                means[sounding] = torch.tensor(stored[index])
            latents = model.standard(means, sounding)
            writer.add("songs", np.array([[writer.length("kinds"), len(labels), len(song.tracks)]]))
            writer.add("labels", labels.astype(np.int32))
            writer.add("numbers", numbers)
            writer.add("kinds", kinds_of(slots, len(song.tracks)))
            writer.add("latents", latents.numpy())
        return {}

    source = encoder if stored is None else xxhash.xxh3_64_hexdigest(stored.values.data)
    scale = [model.centre.tolist(), model.spread.item()]
    key = [songs.fingerprint, source, scale, repertoire.styles, repertoire.densities]
    arrays = streamed("latents", key, write).arrays
    bounds = [
        (song, part[0], part[-1] + 1)
        for song, count in enumerate(arrays["songs"][:, 1].tolist())
        for part in np.array_split(np.arange(count), _parts(count))
    ]
    return Stretches(arrays, np.array(bounds), songs)
