"""From the options of `stoker generate` to a song: new, continued, accompanied or partly rewritten."""

import dataclasses
import re
from collections import Counter
from typing import Any

import numpy as np

from stoker.errors import InputError, suggest, warn
from stoker.recipes.music.config import Generating
from stoker.recipes.music.data.chords import key_of_progression, parse_progression, transposed_chords
from stoker.recipes.music.data.keys import parse_key
from stoker.recipes.music.data.midi.reading import given_song
from stoker.recipes.music.data.midi.splicing import with_bars, with_tracks
from stoker.recipes.music.data.prepare import Piece
from stoker.recipes.music.data.roles import cast
from stoker.recipes.music.data.sequences import Repertoire, Template
from stoker.recipes.music.data.song import BAR, LONGEST_BAR, TRACK, Ints, Meter, Song, in_order, transposed
from stoker.recipes.music.model.generation import compose
from stoker.recipes.music.model.network import Composer
from stoker.recipes.music.model.request import Request

_BARS_OF_A_PROGRESSION = 32


def generate(model: Composer, asked: Generating) -> Song:
    for name in ("accompany", "redo", "chords"):
        if getattr(asked, name) is not None and model.setup.head != "notes":
            raise InputError(
                f"--{name} needs a prior that writes notes, and this one has --head {model.setup.head}. "
                "Train one on the same VAE, with `stoker train music SONGS --init RUN --freeze-vae`."
            )
    chords = None if asked.chords is None else parse_progression(asked.chords)
    if asked.accompany is not None:
        return _accompanied(model, asked, given_song(asked.accompany, warn, is_kept=True), chords)
    prompt = None if asked.prompt is None else given_song(asked.prompt, warn, is_kept=asked.redo is not None)
    repertoire = model.setup.repertoire
    if prompt is not None:
        template = repertoire.template(Piece.of(prompt))
    else:
        template = _drawn(_templates(repertoire, asked, None), asked.seed)
        template = (
            template if chords is None else dataclasses.replace(template, key=key_of_progression(chords))
        )
    request = Request(_as_asked(template, repertoire, asked), asked.bars, prompt, chords=chords)
    if asked.redo is not None:
        return _redone(model, asked, request)
    if chords is not None and asked.bars is None:
        request = dataclasses.replace(request, bars=-(-_BARS_OF_A_PROGRESSION // len(chords)) * len(chords))
    return _written(model, asked, request)


def _written(model: Composer, asked: Generating, request: Request) -> Song:
    """The request and the song are in the template's key. So --key says how to read given notes."""
    shift, prompt, chords = request.template.key.shift, request.prompt, request.chords
    request = dataclasses.replace(
        request,
        prompt=None if prompt is None else transposed(prompt, -shift),
        chords=None if chords is None else transposed_chords(chords, -shift),
    )
    return transposed(compose(model, [request], asked.temperature, asked.seed)[0], shift)


def _redone(model: Composer, asked: Generating, request: Request) -> Song:
    assert request.prompt is not None and asked.redo is not None
    given, bars = request.prompt, _parse_bars(asked.redo, len(request.prompt.meters))
    kept = dataclasses.replace(given, notes=given.notes[~np.isin(given.notes[:, BAR], bars)])
    gaps = np.tile(np.isin(np.arange(len(given.meters)), bars)[:, None], len(given.tracks))
    made = _written(model, asked, dataclasses.replace(request, bars=0, prompt=kept, gaps=gaps)).notes
    song = dataclasses.replace(given, notes=in_order(np.r_[kept.notes, made[np.isin(made[:, BAR], bars)]]))
    return song if given.midi is None else song.saved_as(with_bars(given.midi, song, bars))


def _accompanied(model: Composer, asked: Generating, given: Song, chords: Ints | None) -> Song:
    request = _accompaniment(model.setup.repertoire, asked, given)
    made = _written(model, asked, dataclasses.replace(request, chords=chords))
    assert request.gaps is not None
    new = made.notes[request.gaps[0, made.notes[:, TRACK]]]
    roles, numbers = np.unique(new[:, TRACK], return_inverse=True)
    new[:, TRACK] = len(given.tracks) + numbers
    tracks = given.tracks + [made.tracks[role] for role in roles]
    song = dataclasses.replace(given, tracks=tracks, notes=in_order(np.r_[given.notes, new]))
    return song if given.midi is None else song.saved_as(with_tracks(given.midi, song, len(given.tracks)))


def _accompaniment(repertoire: Repertoire, asked: Generating, given: Song) -> Request:
    """The given tracks take the places of some of a training song's, and its others are to be written."""
    casts = [(template, *cast(given, template)) for template in _templates(repertoire, asked, given.meter)]
    if not (casts := [own for own in casts if 0 < (own[1] >= 0).sum() < len(own[0].tracks)]):
        raise InputError(
            f"--accompany: the file has {len(given.tracks)} tracks with notes, and the model's songs have "
            "none to add to those. Keep only the tracks to accompany, or rewrite bars with --redo."
        )
    casts.sort(key=lambda own: own[2])
    template, roles, _ = _drawn(casts[: -(-len(casts) // 2)], asked.seed)
    own = repertoire.template(Piece.of(given))
    template = dataclasses.replace(template, key=own.key, tempo=own.tempo, meter=own.meter)
    notes = given.notes.copy()
    notes[:, TRACK] = roles[notes[:, TRACK]]
    prompt = dataclasses.replace(given, tracks=template.tracks, notes=in_order(notes[notes[:, TRACK] >= 0]))
    gaps = np.tile(~np.isin(np.arange(len(template.tracks)), roles), (len(given.meters), 1))
    return Request(_as_asked(template, repertoire, asked), 0, prompt, gaps)


def _style(repertoire: Repertoire, asked: Generating) -> str | None:
    style = asked.style and repertoire.known_style(asked.style)
    if asked.style is not None and not style:
        known = repertoire.styles
        way_out = suggest(asked.style, known) if known else "It was trained without styles."
        raise InputError(f'The model has no style "{asked.style}". {way_out}')
    return style


def _templates(repertoire: Repertoire, asked: Generating, meter: Meter | None) -> list[Template]:
    """Those of the style, and if there are any, of the meter."""
    style = _style(repertoire, asked)
    fitting = [own for own in repertoire.templates if style in (None, own.style)]
    meter = _parse_meter(asked.meter) if asked.meter else meter
    meter = meter or Counter(own.meter for own in fitting).most_common(1)[0][0]
    return [own for own in fitting if own.meter == meter] or fitting


def _drawn(options: list[Any], seed: int) -> Any:
    return options[np.random.default_rng(seed).integers(len(options))]


def _as_asked(template: Template, repertoire: Repertoire, asked: Generating) -> Template:
    given: dict[str, Any] = {
        "tempo": asked.tempo,
        "density": asked.density,
        "style": _style(repertoire, asked),
    }
    given |= {"key": asked.key and parse_key(asked.key), "meter": asked.meter and _parse_meter(asked.meter)}
    return dataclasses.replace(
        template, **{name: own for name, own in given.items() if own not in (None, "")}
    )


def _parse_meter(text: str) -> Meter:
    found = re.fullmatch(r"\s*([1-9]\d?)\s*/\s*(1|2|4|8|16|32)\s*", text)
    if found is None or (meter := Meter(int(found[1]), int(found[2]))).ticks > LONGEST_BAR:
        raise InputError(f'"{text}" is no meter of at most 16 quarters. Write one such as 3/4 or 7/8.')
    return meter


def _parse_bars(text: str, count: int) -> range:
    found = re.fullmatch(r"\s*(\d{1,9})\s*(?:[-\u2013]\s*(\d{1,9})\s*)?", str(text))
    if found is None or not 1 <= int(found[1]) <= int(found[2] or found[1]):
        raise InputError(f'--redo "{text}" names no bars. Write the first and the last, from 1, as in 9-16.')
    if (last := int(found[2] or found[1])) > count:
        raise InputError(
            f"--redo {text}: the prompt's notes end in bar {count}. To go on after it, use --bars."
        )
    return range(int(found[1]) - 1, last)
