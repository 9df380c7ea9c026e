"""The dataset of the prior that writes notes: each song's sheet, cached, beside its latents."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from stoker.inputs.cache import Ragged, Writer, streamed
from stoker.recipes.music.data.phrases import slots_of
from stoker.recipes.music.data.prepare import Split
from stoker.recipes.music.data.song import LATENT
from stoker.recipes.music.model.latents import Stretches
from stoker.recipes.music.model.notes.questions import Lesson
from stoker.recipes.music.model.notes.sheet import COLUMNS, Pool, Sheet, analysed


class Lessons:
    def __init__(self, stretches: Stretches) -> None:
        self._stretches, self.fingerprint = stretches, stretches.fingerprint
        self._arrays = streamed("sheets", self.fingerprint, lambda out: _write(out, stretches.songs)).arrays

    def __len__(self) -> int:
        return len(self._stretches)

    def __getitem__(self, index: int) -> Lesson:
        (song, start, stop), encoded = self._stretches.bounds[index], self._stretches.arrays
        first, count, tracks = encoded["songs"][song]
        events, pool = Ragged.named(self._arrays, "events"), Pool()
        for slot in range(first, first + count):
            pool.add(events[slot].astype(np.int64), encoded["latents"][slot])
        slots = self._arrays["slots"][first : first + count].view(COLUMNS).T
        at = Sheet(slots, np.array([tracks]), pool).at(np.zeros(1, np.int64), np.arange(start, stop))
        own = slice(first + start, first + stop)
        return Lesson.at(at, encoded["labels"][own], encoded["numbers"][own])


def _write(writer: Writer, songs: Split) -> Mapping[str, Any]:
    for piece in songs:
        phrases = [phrase.notes for phrase in slots_of(piece.song)]
        sheet = analysed(piece.song, np.zeros((len(phrases), LATENT), np.float32))
        writer.add("slots", sheet.slots.T.copy().view(np.int32))
        starts = np.cumsum([0, *map(len, phrases), 0])
        writer.add_ragged("events", Ragged(np.concatenate(phrases).astype(np.int16), starts))
    return {}
