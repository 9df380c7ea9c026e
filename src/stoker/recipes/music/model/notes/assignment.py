"""A request, slot by slot: what is given, what is to be written, and where a track may not rest."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.recipes.music.data.phrases import filled, slots_of
from stoker.recipes.music.data.sequences import COUNTDOWN, LEFT
from stoker.recipes.music.data.song import TRACK, Ints, Song
from stoker.recipes.music.model.network import Composer
from stoker.recipes.music.model.notes.sheet import Pool, slots_for
from stoker.recipes.music.model.request import SHORTEST_FREE_SONG, Request

UNKNOWN = -1
_BARS_HEARD_AFTER_A_GAP = 2


class Assignment:
    def __init__(self, model: Composer, request: Request, pool: Pool) -> None:
        self._frame, wanted = request.frame, request.wanted
        self.phrases, (bars, self.tracks) = slots_of(self._frame), wanted.shape
        latents = model.standard(model.encode(self.phrases)[0], [len(p.notes) > 0 for p in self.phrases])
        self.slots = slots_for(self._frame, pool, latents.numpy())
        self.wanted, open_bars = np.append(wanted, False), np.flatnonzero(wanted.any(axis=1))
        chords = self.slots["chords"][: -1 : self.tracks].copy()
        asked = UNKNOWN if request.chords is None else request.chords
        chords[open_bars] = np.resize(asked, (len(open_bars), 2))
        self.slots["chords"][:-1] = chords.repeat(self.tracks, axis=0)
        self.start = int(open_bars[0]) * self.tracks
        self.stop = min(int(open_bars[-1]) + 1 + _BARS_HEARD_AFTER_A_GAP, bars) * self.tracks
        self.may_end_from = (
            self.start + SHORTEST_FREE_SONG * self.tracks if request.bars is None else self.stop
        )
        self.looks_ahead = request.chords is not None or not self.wanted[self.start : -1].all()
        # A short song would otherwise be all intro and outro, in which a lead rests.
        self.labels, self.numbers = request.conditions(model.setup.repertoire)
        self.labels[self.labels[:, LEFT] > 1 + max(1, bars // 4), LEFT] = 1 + COUNTDOWN
        self._last_entries = {
            int(open_bars[len(open_bars) // (2 if track else 4)]) * self.tracks + track
            for track in np.setdiff1d(np.arange(self.tracks), self._frame.notes[:, TRACK]).tolist()
        }

    def may_rest(self, phrases: Ints, slot: int) -> bool:
        """Every track plays at some time, and no bar lacks all the tracks to write, if those are several."""
        if slot in self._last_entries and not phrases[slot :: -self.tracks].any():
            return False
        bar = slice(start := slot - slot % self.tracks, start + self.tracks)
        counted = self.wanted[bar] if self.wanted[bar].sum() > 1 else slice(None)
        return bool(phrases[bar][counted].any() or self.wanted[slot + 1 : bar.stop].any())

    def song(self, slots: NDArray[Any], stop: int, pool: Pool) -> Song:
        count = len(self.phrases) if stop == self.stop else stop
        notes = [
            pool.notes[slots["phrase"][slot]] if self.wanted[slot] else self.phrases[slot].notes
            for slot in range(count)
        ]
        return filled(self._frame.first_bars(count // self.tracks), notes)
