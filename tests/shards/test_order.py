"""Which rows a step sees, on indices that are made up, so that they can be large."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stoker.engine.data.shards.index import _BLOCK, Index, ShardIndex
from stoker.engine.data.shards.order import BLOCKS_A_WINDOW, Lanes, part, usual_windows_a_round
from stoker.runs.files import digest_of


def index_of(rows, blocks_a_piece=1, weight=1):
    blocks = np.zeros(len(rows), _BLOCK)
    blocks["rows"], blocks["weight"], blocks["opens"] = (
        rows,
        weight,
        np.arange(len(rows)) % blocks_a_piece == 0,
    )
    return Index({"a": ShardIndex(blocks, "", "")})


def batches(lanes, epoch=0):
    return [lanes.batch(epoch, batch) for batch in range(lanes.steps_an_epoch)]


@settings(max_examples=60)
@given(
    st.lists(st.integers(1, 9), min_size=1, max_size=60),
    st.integers(1, 20),
    st.sampled_from([1, 40, 3000]),
    st.integers(1, 20),
    st.integers(1, 40),
    st.booleans(),
)
def test_an_epoch_has_every_row_once_in_full_batches(rows, blocks_a_piece, weight, count, size, coupled):
    lanes = Lanes(index_of(rows, blocks_a_piece, weight), count, size, 0, coupled)
    *full, last = found = batches(lanes, epoch=3)
    assert sorted(np.concatenate(found)) == list(range(sum(rows)))
    assert all(len(batch) == size for batch in full)
    assert 0 < len(last) <= size + coupled and (len(last) > 1 or not coupled or 1 in (size, sum(rows)))


def test_a_batch_depends_on_seed_and_step_alone_and_never_changes():
    def lanes(seed=1):
        return Lanes(index_of([7] * 3000, blocks_a_piece=50), 16, 100, seed, False, 8)

    walked, steps = lanes(), [(1, 200), (0, 0), (1, 17), (0, 209)]
    epochs = [batches(walked, epoch) for epoch in (0, 1)]
    found = [lanes().batch(*step).tolist() for step in steps]
    assert found == [epochs[epoch][batch].tolist() for epoch, batch in steps]
    assert len({*epochs[0][0]} & {*epochs[1][0]}) < 20 > len({*epochs[0][0]} & {*lanes(2).batch(0, 0)})
    assert digest_of(found) == "068c32606bf261cf"  # paused runs depend on it


@pytest.mark.parametrize(
    ("blocks", "blocks_a_piece", "windows"),
    [(99_000, 1, 8), (99_000, 20, 20), (99_000, 200, 64), (30_000, 200, 128)],
)
def test_a_round_grows_with_the_pieces_as_far_as_the_cache_allows(blocks, blocks_a_piece, windows):
    assert usual_windows_a_round(index_of([1] * blocks, blocks_a_piece)) == windows


@pytest.mark.parametrize("blocks_a_piece", [1, 20, 120])
def test_rows_sorted_by_label_are_mixed_as_by_a_full_shuffle(blocks_a_piece):
    index, labels = index_of([10] * 6000, blocks_a_piece), 50
    stretches = np.concatenate(batches(Lanes(index, 16, 100, 0, False))).reshape(-1, 1000)
    shuffled = np.random.default_rng(0).permutation(index.rows).reshape(-1, 1000)

    def unevenness(stretches):
        return np.mean(
            [np.bincount(rows * labels // index.rows, minlength=labels).std() for rows in stretches]
        )

    assert unevenness(stretches) < 1.6 * unevenness(shuffled)


@pytest.mark.parametrize(
    ("ranks", "size", "most"), [(2, 64, 1.05), (8, 40, 1.05), (3, 50, 1.2), (4, 4, 1.05)]
)
@pytest.mark.parametrize("blocks_a_piece", [1, 20])
def test_ranks_share_few_pieces(ranks, size, most, blocks_a_piece):
    index = index_of([1] * 4000, blocks_a_piece)
    lanes = Lanes(index, 16, size, 0, False)
    epoch = np.stack(batches(lanes)[:-1])
    pieces = [len({*index.piece_of[epoch[:, part(size, rank, ranks)]].ravel()}) for rank in range(ranks)]
    assert sum(pieces) <= most * (index.piece_of[-1] + 1)


def test_ranks_have_like_work_where_rows_are_sorted_by_length():
    batch = Lanes(index_of([10] * 4000), 16, 64, 0, False).batch(0, 5)
    assert batch[part(64, 1, 2)].mean() < 1.25 * batch[part(64, 0, 2)].mean()


@pytest.mark.parametrize("blocks_a_piece", [1, 2000])
def test_a_step_deep_in_a_hundred_gigabytes_needs_one_window_and_little_memory(blocks_a_piece):
    index = index_of(np.full(200_000, 5000), blocks_a_piece)
    tracemalloc.start()
    lanes = Lanes(index, 16, 64, 0, False)
    lanes.batch(2, deep := lanes.steps_an_epoch * 9 // 10)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    blocks = np.concatenate([window.blocks for window in lanes.windows(2, deep)])
    assert index.rows == 10**9 and peak < 30e6 and len(blocks) <= BLOCKS_A_WINDOW
    assert len({*index.piece_of[blocks]}) <= (16 if blocks_a_piece > 1 else BLOCKS_A_WINDOW)
