"""The order of the rows of shards: near a full shuffle, while each rank reads few blocks at a time.

The rows are cut into lanes, in the order of the files, and each lane fills the same places of every batch.
So a batch draws on all parts of the data, and a rank's part of it on only that rank's lanes. In an epoch, a
lane deals its pieces into rounds, deals a round's blocks into windows, and shuffles a window's rows.
"""

import bisect
import functools
import itertools
from dataclasses import dataclass

import numpy as np

from stoker.engine.data.permutation import Indices, deal, permute
from stoker.engine.data.seeds import derive
from stoker.engine.data.shards.index import Index

BLOCKS_A_WINDOW = 256
"""Over all lanes."""
# A round's pieces lie unpacked in the cache: more of them mix better, and delay a start. At the default
# window, the default cache holds two of the largest rounds.
_FEWEST_WINDOWS_A_ROUND, _MOST_WINDOWS_A_ROUND = 8, 64
_ROWS_AT_ONCE = 1 << 14


@dataclass(frozen=True, eq=False)
class Window:
    """Blocks of one lane, whose rows are shuffled together."""

    epoch: int
    lane: int
    start: int
    stop: int
    """Its positions in the lane's epoch."""
    blocks: Indices
    firsts: Indices
    counts: Indices
    """Each block's first row and number of rows. A lane may begin or end within a block."""
    round_stop: int
    ends_round_soon: bool
    seed: int

    @functools.cached_property
    def rows(self) -> Indices:
        order = permute(np.arange(self.stop - self.start), self.stop - self.start, self.seed)
        return order + np.repeat(self.firsts - (self.counts.cumsum() - self.counts), self.counts)[order]


class _Lane:
    """One lane in one epoch."""

    def __init__(
        self, index: Index, rows: range, width: float, depth: float, epoch: int, lane: int, seed: int
    ) -> None:
        """`width` is a window's weight, and `depth` the windows of a round."""
        self._width, self._epoch, self._lane, self._seed = width, epoch, lane, derive(seed, epoch, lane)
        self._first, last = index.starts.searchsorted([rows.start, rows.stop - 1], "right") - 1
        self._edges = index.starts[self._first : last + 2].clip(rows.start, rows.stop)
        self._counts, self._weights = np.diff(self._edges), index.blocks["weight"][self._first : last + 1]
        pieces = index.piece_of[self._first : last + 1] - index.piece_of[self._first]
        # A round may be a quarter larger, so that one which is meant to hold all the data does.
        rounds = max(1, int(np.ceil(self._weights.sum() / (width * depth) - 0.25)))
        self._rounds = deal(int(pieces[-1]) + 1, rounds, self._seed)[pieces]
        self._last: Window | None = None

    def at(self, position: int) -> Window:
        if self._last is None or not self._last.start <= position < self._last.stop:
            self._last = self.window_at(position)
        return self._last

    def window_at(self, position: int) -> Window:
        turn, round_start, round_stop = _hand_at(position, self._rounds, self._counts)
        members = np.flatnonzero(self._rounds == turn)
        count = int(np.ceil(self._weights[members].sum() / self._width))
        windows = deal(len(members), count, derive(self._seed, turn))
        number, start, stop = _hand_at(position - round_start, windows, self._counts[members])
        own, span = members[windows == number], (round_start + start, round_start + stop)
        parts = self._first + own, self._edges[own], self._counts[own]
        soon = 4 * stop >= 3 * (round_stop - round_start)
        return Window(self._epoch, self._lane, *span, *parts, round_stop, soon, derive(self._seed, span[0]))


def _hand_at(position: int, hands: Indices, counts: Indices) -> tuple[int, int, int]:
    """With the hands laid end to end: the one that holds this position, and where it starts and stops."""
    ends = np.bincount(hands, counts).astype(np.int64).cumsum()
    hand = int(ends.searchsorted(position, "right"))
    return hand, int(ends[hand - 1]) if hand else 0, int(ends[hand])


def usual_windows_a_round(index: Index) -> float:
    """Enough for each block of a window to come from a piece of its own, as far as the cache allows."""
    weights = np.bincount(index.piece_of, index.blocks["weight"])
    typical_piece = float(np.square(weights).sum() / weights.sum())
    if typical_piece > _MOST_WINDOWS_A_ROUND and weights.sum() <= 2 * _MOST_WINDOWS_A_ROUND * BLOCKS_A_WINDOW:
        return 2 * _MOST_WINDOWS_A_ROUND  # one round of all the data, beside which no other is fetched
    return min(max(round(typical_piece), _FEWEST_WINDOWS_A_ROUND), _MOST_WINDOWS_A_ROUND)


class Lanes:
    def __init__(
        self,
        index: Index,
        lanes: int,
        batch_size: int,
        seed: int,
        coupled: bool,
        windows_a_round: float | None = None,
    ) -> None:
        self._index, self._seed, self._batch_size = index, seed, batch_size
        self._depth = windows_a_round or usual_windows_a_round(index)
        count, (whole, left) = min(lanes, batch_size), divmod(index.rows, batch_size)
        self.steps_an_epoch = whole + (left > 0) - (coupled and whole > 0 and left == 1)
        self._edges = [lane * batch_size // count for lane in range(count + 1)]
        self._slots = [stop - start for start, stop in itertools.pairwise(self._edges)]
        self._lengths = [
            whole * (stop - start) + stop * left // batch_size - start * left // batch_size
            for start, stop in itertools.pairwise(self._edges)
        ]
        self._rows: dict[int, range] = {}
        first = 0
        for lane in _along_the_files(index, count):
            self._rows[lane] = range(first, first := first + self._lengths[lane])
        self._held: dict[int, dict[int, _Lane]] = {}
        self._first_batch, self._batches = (0, 0), np.empty((0, 0), np.int64)
        self._windows: list[Window] = []

    def _lane(self, epoch: int, lane: int) -> _Lane:
        if epoch not in self._held:
            self._held = {near: own for near, own in self._held.items() if abs(near - epoch) == 1}
        if lane not in (lanes := self._held.setdefault(epoch, {})):
            width = BLOCKS_A_WINDOW * self._slots[lane] / self._batch_size
            lanes[lane] = _Lane(self._index, self._rows[lane], width, self._depth, epoch, lane, self._seed)
        return lanes[lane]

    def batch(self, epoch: int, batch: int) -> Indices:
        self.windows(epoch, batch)
        return self._batches[batch - self._first_batch[1]]

    def windows(self, epoch: int, batch: int) -> list[Window]:
        """Those that the batch draws on. Batches from the same windows are worked out together."""
        if not (epoch == self._first_batch[0] and 0 <= batch - self._first_batch[1] < len(self._batches)):
            runs = self._runs(epoch, batch)
            room = min(
                (window.stop - window.start - at) // self._slots[window.lane] for window, at, _ in runs
            )
            count = max(1, min(room, self.steps_an_epoch - 1 - batch, _ROWS_AT_ONCE // self._batch_size))
            parts = [window.rows[at : at + count * rows].reshape(count, -1) for window, at, rows in runs]
            self._first_batch, self._batches = (epoch, batch), np.hstack(parts)
            self._windows = [window for window, _, _ in runs]
        return self._windows

    def _runs(self, epoch: int, batch: int) -> list[tuple[Window, int, int]]:
        """Each of the batch's windows, with the first position and the number of rows that it gives."""
        runs, is_last = [], batch == self.steps_an_epoch - 1
        for lane, (slots, length) in enumerate(zip(self._slots, self._lengths, strict=True)):
            start, stop = batch * slots, length if is_last else (batch + 1) * slots
            while start < stop:
                window = self._lane(epoch, lane).at(start)
                runs.append((window, start - window.start, min(stop, window.stop) - start))
                start = window.stop
        return runs

    def of_rank(self, rank: int, ranks: int) -> range:
        """The lanes that fill a rank's `part` of a batch."""
        own = part(self._batch_size, rank, ranks)
        return range(bisect.bisect(self._edges, own.start) - 1, bisect.bisect_left(self._edges, own.stop))

    def after(self, window: Window) -> list[Window]:
        """What to fetch while it is in use: the next window, and in good time the next round's first."""
        positions = sorted({window.stop, window.round_stop if window.ends_round_soon else window.stop})
        turns = (divmod(position, self._lengths[window.lane]) for position in positions)
        return [self._lane(window.epoch + later, window.lane).window_at(at) for later, at in turns]


def part(rows: int, rank: int, ranks: int) -> range:
    """A rank's positions in a batch. They are cut as the lanes are, so that few lanes serve two ranks."""
    return range(rank * rows // ranks, (rank + 1) * rows // ranks)


def _along_the_files(index: Index, count: int) -> list[int]:
    """The lanes, in the order in which they share out the rows.

    A rank's lanes lie far apart, so that ranks have equal work where rows are sorted by length. But two
    lanes then both fetch the piece between them, so with large pieces they lie side by side.
    """
    if 16 * np.diff(index.piece_starts).max() > len(index.blocks) / count:
        return list(range(count))
    return sorted(range(count), key=lambda lane: f"{lane:032b}"[::-1])
