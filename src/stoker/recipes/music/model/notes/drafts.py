"""The drafts of a batch of songs, as the particles of a particle filter.

The prior reads from left to right, so what is given later cannot be among its inputs. Such a song gets many
drafts instead. Each is weighted by the probability that it gives to the given chords and notes, and likelier
drafts replace the others.
"""

from collections.abc import Sequence

import numpy as np
import torch
from scipy.special import softmax

from stoker.recipes.music.data.song import MOST_TRACKS, Ints, Song
from stoker.recipes.music.model.mamba import Memory
from stoker.recipes.music.model.notes.assignment import Assignment
from stoker.recipes.music.model.notes.sheet import Pool, Sheet

DRAFTS = 64


class Drafts:
    """A row is one draft."""

    def __init__(self, assignments: Sequence[Assignment], pool: Pool, memories: list[Memory]) -> None:
        slots = np.zeros(
            (len(assignments), max(len(own.slots) for own in assignments)), assignments[0].slots.dtype
        )
        for row, own in enumerate(assignments):
            slots[row, : len(own.slots)] = own.slots
        self.sheet = Sheet(slots, np.array([own.tracks for own in assignments]), pool)
        self.assignments, self.memories = list(assignments), memories
        self.stops, self.log_weights = np.array([own.stop for own in assignments]), np.zeros(len(assignments))
        self._songs = np.arange(len(assignments))

    def _of_each_song(self) -> list[Ints]:
        return np.split(np.arange(len(self._songs)), np.flatnonzero(np.diff(self._songs)) + 1)

    def _inherit(self, parents: Ints) -> None:
        """All but the sheet."""
        self.stops, self.log_weights = self.stops[parents], self.log_weights[parents]
        self._songs, self.assignments = self._songs[parents], [self.assignments[row] for row in parents]
        kept = torch.from_numpy(parents).to(self.memories[0].state.device)
        self.memories = [Memory(own.recent[:, kept], own.state[kept]) for own in self.memories]

    def branch(self, slot: int) -> None:
        """Before a song's first choice, all its drafts would be the same."""
        copies = [DRAFTS if own.looks_ahead and own.start == slot else 1 for own in self.assignments]
        if max(copies) > 1:
            self._inherit(parents := np.arange(len(copies)).repeat(copies))
            self.sheet = Sheet(self.sheet.slots[parents], self.sheet.tracks[parents], self.sheet.pool)

    def resample(self, slot: int, rng: np.random.Generator) -> None:
        """Systematically, once the weights amount to fewer than half of a song's drafts."""
        parents, even = np.arange(len(self._songs)), list[int]()
        for rows in (rows for rows in self._of_each_song() if len(rows) > 1):
            weights = softmax(self.log_weights[rows])
            if 1 / np.square(weights).sum() < len(rows) / 2:
                marks = (rng.random() + np.arange(len(rows))) / len(rows)
                parents[rows] = rows[np.searchsorted(weights.cumsum()[:-1], marks)]
                even += rows.tolist()
        if even:
            self._inherit(parents)
            self.log_weights[even], written = 0, slice(slot + MOST_TRACKS)
            self.sheet.slots[even, written] = self.sheet.slots[parents[even], written]

    def songs(self, rng: np.random.Generator) -> list[Song]:
        rows = [rng.choice(rows, p=softmax(self.log_weights[rows])) for rows in self._of_each_song()]
        return [self.assignments[r].song(self.sheet.slots[r], self.stops[r], self.sheet.pool) for r in rows]
