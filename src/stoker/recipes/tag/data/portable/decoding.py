"""Viterbi decoding: from each word's log-probabilities to the likeliest valid BIO sequence, as spans."""

import math

import numpy as np
from numpy.typing import NDArray

from .units import Ints

Floats = NDArray[np.float32]

# A word this many times less likely than the threshold is outside, whatever its neighbours.
_PRUNING_FACTOR = 100


def decode(log_probabilities: Floats, firsts: NDArray[np.bool_], threshold: float) -> Ints:
    """[span, (first word, word after the last, label)], from [word, tag].

    A lone word is a span if it is likelier than `threshold` to be in one.
    """
    candidates = np.flatnonzero(-np.expm1(log_probabilities[:, 0]) > threshold / _PRUNING_FACTOR)
    log_probs = log_probabilities[candidates].astype(np.float64)
    log_probs[:, 0] += outside_bias(threshold)
    # A word is also outside if that gains more than the next can lose by having to begin its span.
    loss_of_next = np.append((log_probs[1:, 2::2] - log_probs[1:, 1::2]).max(axis=1, initial=0), 0)[
        : len(log_probs)
    ]
    is_open = ~(log_probs[:, 0] - log_probs[:, 1:].max(axis=1) > loss_of_next)
    candidates, log_probs = candidates[is_open], log_probs[is_open]
    # Runs of candidate words are independent, so all are decoded at once, a position at a time.
    starts = np.flatnonzero((np.diff(candidates, prepend=-2) > 1) | firsts[candidates])
    lengths = np.diff(starts, append=len(candidates))
    order = np.argsort(-lengths, kind="stable")
    starts, lengths = starts[order], lengths[order]
    longer = np.searchsorted(-lengths, -np.arange(lengths.max(initial=0)))
    columns = [starts[:count] + at for at, count in enumerate(longer.tolist())]
    log_probs[starts, 2::2] = -np.inf
    for at in columns[1:]:
        before = log_probs[at - 1]
        best = before.max(axis=1, keepdims=True)
        log_probs[at, :1] += best
        log_probs[at, 1::2] += best
        log_probs[at, 2::2] += np.maximum(before[:, 1::2], before[:, 2::2])
    tags = log_probs.argmax(axis=1)
    for at in reversed(columns[1:]):
        inside = at[(tags[at] > 0) & (tags[at] % 2 == 0)]
        tag = tags[inside]
        tags[inside - 1] = tag - (log_probs[inside - 1, tag - 1] >= log_probs[inside - 1, tag])
    begins = np.flatnonzero(tags % 2 == 1)
    stops = np.append(np.flatnonzero((tags == 0) | (tags % 2 == 1)), len(tags))
    lasts = stops[np.searchsorted(stops, begins, side="right")] - 1
    return np.stack([candidates[begins], candidates[lasts] + 1, tags[begins] // 2], axis=1)


def outside_bias(threshold: float) -> float:
    return math.log(threshold / (1 - threshold))


def in_characters(spans: Ints, words: Ints) -> Ints:
    return np.stack([words[spans[:, 0], 0], words[spans[:, 1] - 1, 1], spans[:, 2]], axis=1)
