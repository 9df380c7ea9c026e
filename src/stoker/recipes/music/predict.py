"""A trained `music` model in use."""

import dataclasses
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from stoker.engine.settings import require_within
from stoker.errors import InputError, Say, suggest, warn
from stoker.kit.lineage import Lineage, lineage_of
from stoker.kit.stored import predicting_on, read_setup, rebuilt
from stoker.kit.summary import Summary
from stoker.nn.inference import prepack_weights
from stoker.recipes.music.config import MOST_BARS, Evaluating, Generating, GeneratingFile, Predicting
from stoker.recipes.music.data.keys import Key, parse_key
from stoker.recipes.music.data.midi import read_song, reading_notes
from stoker.recipes.music.data.phrases import filled, slots_of
from stoker.recipes.music.data.prepare import Piece, read_songs
from stoker.recipes.music.data.sequences import Template
from stoker.recipes.music.data.song import LONGEST_BAR, Meter, Song, transposed
from stoker.recipes.music.data.sound import file_bytes, require_output
from stoker.recipes.music.evaluation.assessment import assess
from stoker.recipes.music.evaluation.pictures import require_picture
from stoker.recipes.music.model.generation import Request, compose
from stoker.recipes.music.model.network import Composer, Setup
from stoker.recipes.music.model.vae import LATENT
from stoker.runs.model_folder import ModelFolder

Source = Song | str | os.PathLike[str]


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
        asked = Generating(**options)
        prompt = None if asked.prompt is None else Piece.of(_song(asked.prompt))
        template = self._template(asked, prompt)
        if prompt is not None:
            # A key that is asked for says how to read the prompt, whose notes stay as they are.
            prompt = Piece(transposed(prompt.song, prompt.key.shift - template.key.shift), template.key)
        request = Request(template, asked.bars, prompt.song if prompt else None)
        return transposed(
            compose(self._model, [request], asked.temperature, asked.seed)[0], template.key.shift
        )

    def _template(self, asked: Generating, prompt: Piece | None) -> Template:
        style = asked.style and self._repertoire.known_style(asked.style)
        if asked.style is not None and not style:
            way_out = suggest(asked.style, self.styles) if self.styles else "It was trained without styles."
            raise InputError(f'The model has no style "{asked.style}". {way_out}')
        given: dict[str, Any] = {"tempo": asked.tempo, "density": asked.density, "style": style}
        given |= {
            "key": asked.key and parse_key(asked.key),
            "meter": asked.meter and _parse_meter(asked.meter),
        }
        fitting = [t for t in self._repertoire.templates if style in (None, t.style)]
        meter = given["meter"] or Counter(t.meter for t in fitting).most_common(1)[0][0]
        fitting = [t for t in fitting if t.meter == meter] or fitting
        drawn = fitting[np.random.default_rng(asked.seed).integers(len(fitting))]
        template = drawn if prompt is None else self._repertoire.template(prompt)
        return dataclasses.replace(
            template, **{name: value for name, value in given.items() if value not in (None, "")}
        )

    def encode(self, song: Source) -> Encoded:
        piece = Piece.of(_song(song))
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


def _song(source: Source, say: Say = warn) -> Song:
    if isinstance(source, Song):
        return source
    song = read_song(Path(source), counts := Counter[str]())
    for note in reading_notes(counts):
        say(f"{source}: {note.removeprefix('warning: ')}")
    return song


def _parse_meter(text: str) -> Meter:
    found = re.fullmatch(r"\s*([1-9]\d?)\s*/\s*(1|2|4|8|16|32)\s*", text)
    if found is None or (meter := Meter(int(found[1]), int(found[2]))).ticks > LONGEST_BAR:
        raise InputError(f'"{text}" is no meter of at most 16 quarters. Write one such as 3/4 or 7/8.')
    return meter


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
    """The reconstruction of one song, or an interpolation within it."""
    if out is None:
        raise InputError("A music model writes a MIDI or WAV file. Name it with --out.")
    require_picture(options.picture)
    require_output(out, options.soundfont)
    song, bars = _song(path, say), options.interpolate
    made = predictor.predict([song])[0] if bars is None else predictor.interpolate(song, *bars, options.bars)
    yield _output(made, out, options.soundfont, options.picture)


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
