"""The choices that give a song its form, in their order: a bar's echo and chords, and each phrase's kind."""

import numpy as np
from numpy.typing import NDArray

from stoker.recipes.music.data.chords import CHORDS, NO_CHORD
from stoker.recipes.music.data.song import Ints
from stoker.recipes.music.model.notes.hints import Hints, anything, only
from stoker.recipes.music.model.notes.sheet import LAGS, LONGEST_LAG, NEW, OVER, REPEAT, VARIATION, Places

PAST_COUNTS = [4, 4, OVER, OVER, OVER + 1, CHORDS, CHORDS]
"""Of the columns that `past` gives."""


def past(at: Places) -> tuple[Ints, NDArray[np.float32]]:
    """The Mamba's input, labels and latents: of the slot before, and of the same track a bar before."""
    both = at.slots_back(np.c_[np.ones_like(at.tracks), at.tracks])
    labels = np.c_[both["kind"], both["lag"], both["echo"][:, 0], both["chords"][:, 0]]
    return labels.astype(np.int64), at.sheet.pool.latents_of(both["phrase"])


def echo_hints(at: Places) -> Hints:
    earlier = at.bars_back(np.arange(1, LONGEST_LAG + 3))
    chords, last = earlier["chords"], earlier[:, 0]
    # Whether the bars before a candidate had the chords of the bars before this one.
    led_alike = [(chords[:, n + 1 :][:, :LONGEST_LAG] == chords[:, n, None]).all(axis=2) for n in (0, 1)]
    allowed = anything(len(at), OVER + 1)
    # The end has no length of its own, and must not be told by that.
    ticks = np.where(at.own["ticks"], at.own["ticks"], last["ticks"])
    allowed[:, 1:OVER] = earlier["ticks"][:, :LONGEST_LAG] == ticks[:, None]
    echoes = only((earlier["echo"][:, :4] > 0) & (earlier["echo"][:, :4] < OVER), earlier["echo"][:, :4])
    return Hints.of(
        [(earlier["echo"][:, :2], OVER + 1), (earlier["echo"][:, 1:8] == last["echo"][:, None], 2)],
        allowed,
        [*echoes.T, *(only(alike, LAGS) for alike in led_alike)],
    )


def chord_hints(at: Places, half: int) -> Hints:
    own = at.own
    earlier = at.bars_back(np.c_[own["echo"], np.tile([1, 2, 4, 8], (len(at), 1))])["chords"]
    before = own["chords"][:, 0] if half else earlier[:, 1, 1]
    echoed = earlier[:, 0]
    return Hints.of(
        [(own["echo"], OVER), (echoed, CHORDS), (before, CHORDS), (echoed[:, 0] == before, 2)],
        anything(len(at), CHORDS),
        [before, *only(earlier[:, :, half] != NO_CHORD, earlier[:, :, half]).T],
    )


def kind_class(kinds: Ints, lags: Ints) -> Ints:
    """Silent; new; a repeat at each lag; a variation at each lag."""
    return np.where(kinds < REPEAT, kinds, NEW + lags + LONGEST_LAG * (kinds == VARIATION)).astype(np.int64)


def kind_and_lag(number: int) -> tuple[int, int]:
    varied, lag = divmod(number - REPEAT, LONGEST_LAG)
    return (number, 0) if number < REPEAT else (REPEAT + varied, lag + 1)


def kind_hints(at: Places) -> Hints:
    own, earlier = at.own, at.bars_back(np.arange(1, LONGEST_LAG + 2))
    sources, last, beside = earlier[:, :-1], earlier[:, :1], at.slots_back(1)
    echoed = at.bars_back(own["echo"][:, None])
    usable = (sources["phrase"] > 0) & (sources["ticks"] == own["ticks"][:, None])
    same_chords = sources["chords"] == own["chords"][:, None]
    tests = [
        sources["phrase"] == echoed["phrase"],
        (earlier["phrase"][:, 1:] == last["phrase"]) & (last["phrase"] > 0),  # it followed the same phrase
        same_chords[..., 0],
        same_chords[..., 1],
        sources["kind"] == REPEAT,
    ]
    lags = np.c_[own["echo"], last["lag"], beside["lag"] * (at.track > 0)[:, None], earlier["lag"][:, 1]]
    candidates = [*only(lags > 0, lags).T, *(only(test, LAGS) for test in tests)]
    return Hints.of(
        [
            (own["echo"], OVER),
            (own["chords"], CHORDS),
            (own["echo"] == last["echo"][:, 0], 2),
            (echoed["kind"] + 4 * (own["echo"] > 0)[:, None], 8),
            (echoed["chords"][:, 0] == own["chords"], 2),
        ],
        np.c_[anything(len(at), 2), usable, usable],
        [NEW + offset + lag for lag in candidates for offset in (0, LONGEST_LAG)],
    )


def source_latents(at: Places, lags: Ints) -> NDArray[np.float32]:
    return at.sheet.pool.latents_of(at.bars_back(lags[:, None])["phrase"][:, 0])
