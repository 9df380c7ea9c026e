"""A trained `music` model in use."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from stoker.engine.settings import require_within
from stoker.errors import InputError, Say, warn
from stoker.kit.lineage import Lineage, lineage_of
from stoker.kit.stored import predicting_on, read_setup, rebuilt
from stoker.kit.summary import Summary
from stoker.nn.inference import prepack_weights
from stoker.recipes.music.composing import generate
from stoker.recipes.music.config import MOST_BARS, Evaluating, Generating, GeneratingFile, Predicting
from stoker.recipes.music.data.keys import Key
from stoker.recipes.music.data.midi.reading import Source, given_song
from stoker.recipes.music.data.midi.sound import file_bytes, require_output
from stoker.recipes.music.data.phrases import filled, slots_of
from stoker.recipes.music.data.prepare import Piece, read_songs
from stoker.recipes.music.data.song import LATENT, Song, transposed
from stoker.recipes.music.data.stored import is_stored, stored_bytes
from stoker.recipes.music.evaluation.assessment import assess
from stoker.recipes.music.evaluation.pictures import require_picture
from stoker.recipes.music.model.latents import encoder_digest, stored_songs
from stoker.recipes.music.model.network import Composer, Setup
from stoker.runs.model_folder import ModelFolder


@dataclass(frozen=True, eq=False)
class Encoded:
    latents: NDArray[np.float32]
    """[bar, track, 64], of the song as if it were in C major or A minor."""
    sounding: NDArray[np.bool_]
    """[bar, track]."""
    frame: Song
    """The tracks, meters and tempos to decode into."""
    key: Key


class Predictor:
    """What `stoker.load` returns for a `music` model. A song is a `Song`, or the path of a MIDI file."""

    def __init__(self, model: Composer, folder: Path) -> None:
        self._model, self._repertoire, self._folder = model, model.setup.repertoire, folder

    @property
    def styles(self) -> list[str]:
        return list(self._repertoire.styles)

    def generate(self, **options: Any) -> Song:
        """A new song. The options are those of `stoker generate`."""
        return generate(self._model, Generating(**options))

    def encode(self, song: Source) -> Encoded:
        piece = Piece.of(given_song(song, warn))
        slots, shape = slots_of(piece.song), (len(piece.song.meters), len(piece.song.tracks))
        sounding = np.reshape([len(phrase.notes) > 0 for phrase in slots], shape)
        return Encoded(
            self._model.encode(slots)[0].numpy().reshape(*shape, LATENT), sounding, piece.song, piece.key
        )

    def decode(self, encoded: Encoded) -> Song:
        """Any latents decode to valid bars."""
        frame = encoded.frame
        shape = (len(frame.meters), len(frame.tracks))
        if np.shape(encoded.latents) != (*shape, LATENT) or np.shape(encoded.sounding) != shape:
            raise InputError(
                f"For this frame, latents must be {[*shape, LATENT]} and sounding {list(shape)}."
            )
        latents = torch.from_numpy(np.array(encoded.latents, np.float32)).flatten(0, 1)
        slots = self._model.decode(latents, slots_of(frame), np.ravel(encoded.sounding).tolist())
        return transposed(filled(frame, slots), encoded.key.shift)

    def predict(self, songs: Sequence[Source]) -> list[Song]:
        """Each song's reconstruction from its latents."""
        if isinstance(songs, Song | str | os.PathLike):
            raise InputError("predict takes a list of songs, even of one.")
        return [self.decode(self.encode(song)) for song in songs]

    def interpolate(self, song: Source, first: int, last: int, bars: int = 8) -> Song:
        """From one of the song's bars to another, counted from 1, in the first one's meter."""
        encoded = self.encode(song)
        for name, bar in (("first", first), ("last", last)):
            require_within(f"The {name} bar", bar, 1, len(encoded.latents))
        require_within("bars", bars, 2, MOST_BARS)
        ends, sounding = encoded.latents[[first - 1, last - 1]], encoded.sounding[[first - 1, last - 1]]
        # A track that rests at one end keeps its phrase of the other, for half the way.
        ends = np.where(sounding[..., None], ends, ends[::-1])
        fractions = np.linspace(0, 1, bars, dtype=np.float32)[:, None, None]
        frame = encoded.frame
        frame = Song(frame.tracks, [frame.meters[first - 1]] * bars, [(0, frame.tempo)], frame.notes[:0])
        path = ends[0] + fractions * (ends[1] - ends[0])
        return self.decode(
            Encoded(path, sounding[(fractions[:, 0, 0] > 0.5).astype(int)], frame, encoded.key)
        )


def load(folder: ModelFolder, device: str) -> Predictor:
    model = rebuilt(folder, lambda: Composer(read_setup(folder, Setup)))
    prepack_weights(model.to(predicting_on(device).where).eval())
    return Predictor(model, folder.path)


def generate_file(predictor: Predictor, options: GeneratingFile, out: Path, picture: Path | None) -> bytes:
    require_picture(picture)
    require_output(out, options.soundfont)
    asked = {name: value for name, value in vars(options).items() if name != "soundfont"}
    return _output(predictor.generate(**asked), out, options.soundfont, picture)


def predict_file(
    predictor: Predictor, path: Path, out: Path | None, options: Predicting, say: Say
) -> Iterator[bytes]:
    """The reconstruction of one song, or an interpolation within it; or many songs with their latents."""
    if out is None:
        raise InputError("A music model writes a MIDI or WAV file. Name it with --out.")
    if is_stored(out):
        yield _stored(predictor._model, path, options, say)
        return
    require_picture(options.picture)
    require_output(out, options.soundfont)
    song, bars = given_song(path, say), options.interpolate
    made = predictor.predict([song])[0] if bars is None else predictor.interpolate(song, *bars, options.bars)
    yield _output(made, out, options.soundfont, options.picture)


def _stored(model: Composer, path: Path, options: Predicting, say: Say) -> bytes:
    for name in ("interpolate", "picture", "soundfont"):
        if getattr(options, name) is not None:
            raise InputError(f"--{name} is for one song. End --out in .mid or .wav, or leave the flag out.")
    songs, notes = read_songs(path)
    for note in notes:
        say(note)
    return stored_bytes(stored_songs(model, songs), encoder_digest(model))


def _output(song: Song, out: Path, soundfont: Path | None, picture: Path | None) -> bytes:
    if picture is not None:
        song.draw(picture)
    return file_bytes(song, out, soundfont)


def evaluate_file(predictor: Predictor, path: Path, options: Evaluating, say: Say) -> Summary:
    """The model's scores on the songs of a file, a folder or an archive."""
    songs, notes = read_songs(path)
    for note in notes:
        say(note)
    lineage = Lineage() if options.all_rows else lineage_of(predictor._folder)
    seen = lineage.trained_on(songs.keys)
    if not (seen | lineage.unseen(songs.keys)).all():
        say(f"The model has no full record of its training songs. The scores hold if none of {path} is one.")
    if seen.any():
        if seen.all():
            raise InputError(
                f"The model trained on every song of {path}. Name others, or pass --all-rows to score these."
            )
        say(f"{seen.sum():,} of {len(songs):,} songs are left out, as the model trained on them")
        songs = songs.where(~seen)
    return assess(predictor._model, songs, str(path))
