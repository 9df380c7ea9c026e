"""Tic-tac-toe as a task: an exact solver, and a generator of positions with all their optimal moves."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

CELLS = [f"{row} {column}" for row in ("top", "middle", "bottom") for column in ("left", "centre", "right")]
_LINES = [(0, 1, 2), (3, 4, 5), (6, 7, 8), (0, 3, 6), (1, 4, 7), (2, 5, 8), (0, 4, 8), (2, 4, 6)]
_SQUARE = np.arange(9).reshape(3, 3)
_SYMMETRIES = [np.rot90(side, turns).ravel().tolist() for side in (_SQUARE, _SQUARE.T) for turns in range(4)]
_SWAP = str.maketrans("xo", "ox")


# A board is nine marks, row by row, as the player to move sees it: x is theirs, o the other's, and . free.
def moves(board: str) -> dict[int, str]:
    """The board that each legal move hands to the other player. A finished game has none."""
    if any(board[a] == board[b] == board[c] != "." for a, b, c in _LINES):
        return {}
    return {at: f"{board[:at]}x{board[at + 1 :]}".translate(_SWAP) for at in range(9) if board[at] == "."}


@functools.cache
def value(board: str) -> int:
    """1 if the player to move wins under best play, -1 if they lose, 0 for a draw."""
    if any(board[a] == board[b] == board[c] == "o" for a, b, c in _LINES):
        return -1
    return max((-value(after) for after in moves(board).values()), default=0)


def canonical(board: str) -> str:
    """The same for all rotations and reflections of a board."""
    return min("".join(board[at] for at in order) for order in _SYMMETRIES)


def open_boards() -> list[str]:
    """Every position that play can reach, and in which the game goes on."""
    found, ply = list[str](), {"." * 9}
    while ply:
        found += sorted(filter(moves, ply))
        ply = {after for board in ply for after in moves(board).values()}
    return found


def positions(split: str, rng: np.random.Generator) -> Iterator[dict[str, Any]]:
    """A position and its symmetries are in one split: a tenth for validation, and a fifth for the test."""
    boards = open_boards()
    classes = sorted(set(map(canonical, boards)))
    indices = np.random.default_rng(0).permutation(len(classes)) % 10
    splits = dict(
        zip(classes, np.where(indices < 2, "test", np.where(indices < 3, "val", "train")), strict=True)
    )
    for board in rng.permutation([board for board in boards if splits[canonical(board)] == split]).tolist():
        yield {
            "board": [list(board[start : start + 3]) for start in (0, 3, 6)],
            "choices": [CELLS[at] for at in moves(board)],
            "label": [CELLS[at] for at, after in moves(board).items() if -value(after) == value(board)],
        }
