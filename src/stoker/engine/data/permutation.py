"""Seeded shuffles that are the same on every machine and under every version of NumPy."""

import numpy as np
from numpy.typing import NDArray

from stoker.engine.data.seeds import derive

Indices = NDArray[np.int64]

SORTED_SHUFFLE_ROWS = 1 << 16


def permute(positions: Indices, rows: int, seed: int) -> Indices:
    """The values at `positions` of a seeded permutation of range(rows).

    It rests on no library's generator, so a stored run sees the same rows after any upgrade.
    """
    if rows <= SORTED_SHUFFLE_ROWS:
        # The hash is one to one, so there are no ties, and every sorting algorithm gives the same order.
        return np.argsort(_mix(np.arange(rows, dtype=np.uint64), seed))[positions]
    # A Feistel network permutes a range of 4^k numbers without storing it. Whatever lands beyond
    # the rows goes through again, which keeps the map one to one.
    half = np.uint64(((rows - 1).bit_length() + 1) // 2)
    mask = np.uint64((1 << int(half)) - 1)
    values = positions.astype(np.uint64)
    pending = np.arange(len(values))
    while len(pending):
        left, right = values[pending] >> half, values[pending] & mask
        for turn in range(6):
            left, right = right, left ^ (_mix(right, derive(seed, turn)) & mask)
        values[pending] = (left << half) | right
        pending = pending[values[pending] >= rows]
    return values.astype(np.int64)


def deal(items: int, hands: int, seed: int) -> Indices:
    """Each item's hand. Of every `hands` items in a row, each hand gets one, so it samples all parts."""
    hands = min(hands, items)
    keys = _mix(np.arange(-(-items // hands) * hands, dtype=np.uint64), seed)
    return np.argsort(keys.reshape(-1, hands), axis=1, kind="stable").ravel()[:items]


def _mix(values: NDArray[np.uint64], seed: int) -> NDArray[np.uint64]:
    """The SplitMix64 hash."""
    mixed = values * np.uint64(0x9E3779B97F4A7C15) + np.uint64(seed)
    mixed = (mixed ^ (mixed >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ (mixed >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return mixed ^ (mixed >> np.uint64(31))
