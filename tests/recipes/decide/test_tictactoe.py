import numpy as np

from stoker.recipes.decide import tictactoe


def boards(split):
    return ["".join(sum(row["board"], [])) for row in tictactoe.positions(split, np.random.default_rng(0))]  # noqa: RUF017


def test_the_solver_agrees_with_what_is_known_of_the_game():
    every = tictactoe.open_boards()
    assert (len(every), len(set(map(tictactoe.canonical, every)))) == (5478 - 958, 765 - 138)
    assert tictactoe.value("." * 9) == 0

    def draws(board):
        return {at for at, after in tictactoe.moves(board).items() if tictactoe.value(after) == 0}

    assert draws("o........") == {4}  # against a corner, only the centre holds
    assert draws("....o....") == {0, 2, 6, 8}  # against the centre, only a corner


def test_no_position_is_split_from_its_symmetries():
    splits = [boards(split) for split in ("train", "val", "test")]
    assert sorted(board for split in splits for board in split) == sorted(tictactoe.open_boards())
    for split in map(set, splits):
        assert {board[::-1] for board in split} == split
        assert {board[0::3] + board[1::3] + board[2::3] for board in split} == split
        assert {board[6:] + board[3:6] + board[:3] for board in split} == split
