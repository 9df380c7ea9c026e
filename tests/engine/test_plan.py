from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from stoker import Task
from stoker.engine.data.micro_batches import Limits, default_tokens, split_by_length, split_packed
from stoker.engine.data.permutation import permute
from stoker.engine.data.sampler import StepSampler


def task(rows, weight=None):
    return Task(range(rows), print, weight=weight)


@pytest.mark.parametrize(
    ("rows", "batch_size"), [(1, 4), (10, 3), (64, 8), (70_001, 1000), (300_000, 70_000)]
)
def test_every_row_is_seen_once_an_epoch_in_a_new_order(rows, batch_size):
    plan = StepSampler({"": task(rows)}, batch_size, seed=1)
    steps = -(-rows // batch_size)
    epochs = [np.concatenate([plan.at(e * steps + step).rows for step in range(steps)]) for e in range(2)]
    for order in epochs:
        assert np.array_equal(np.sort(order), np.arange(rows))
    assert rows == 1 or not np.array_equal(*epochs)


def test_a_steps_rows_do_not_depend_on_which_steps_came_before():
    walked, sought = (StepSampler({"a": task(50), "b": task(100_000)}, 8, seed=3) for _ in range(2))
    draws = [walked.at(step) for step in range(3000)]
    for step in (2999, 7, 1500):
        assert np.array_equal(sought.at(step).rows, draws[step].rows)
    assert len(sought.at(10**15).rows) > 0


def test_mixed_tasks_get_their_exact_shares_evenly_spread():
    plan = StepSampler({"a": task(9, 0.5), "b": task(1000, 0.3), "c": task(5, 0.2)}, 4, seed=0)
    for start in range(0, 100, 10):
        assert Counter(plan.at(step).task for step in range(start, start + 10)) == {"a": 5, "b": 3, "c": 2}


def test_without_weights_an_epoch_of_a_mixture_sees_every_row_once():
    plan = StepSampler({"a": task(10), "b": task(33)}, 4, seed=0)
    draws = [plan.at(step) for step in range(plan.steps_an_epoch)]
    seen = sorted((draw.task, row) for draw in draws for row in draw.rows)
    assert seen == [("a", row) for row in range(10)] + [("b", row) for row in range(33)]


def test_a_large_shuffle_leaves_no_order_behind():
    order = permute(np.arange(200_000), 200_000, seed=5)
    assert abs(np.corrcoef(order, np.arange(200_000))[0, 1]) < 0.01
    assert abs(np.corrcoef(order[1:], order[:-1])[0, 1]) < 0.01


any_batch = given(
    st.lists(st.integers(0, 300), min_size=1, max_size=60), st.integers(1, 70), st.integers(1, 2000)
)


def assert_holds_every_row_once(groups, lengths, rows):
    assert sorted(place for group in groups for place in group) == list(range(len(lengths)))
    assert all(len(group) <= rows for group in groups)


@any_batch
def test_a_split_holds_every_row_once_within_its_limits(lengths, rows, tokens):
    groups = split_by_length(lengths, Limits(rows, tokens))
    assert_holds_every_row_once(groups, lengths, rows)
    for group in groups:
        assert len(group) == 1 or len(group) * max(lengths[place] for place in group) <= tokens


@any_batch
def test_a_packed_split_counts_real_tokens(lengths, rows, tokens):
    groups = split_packed(lengths, Limits(rows, tokens))
    assert_holds_every_row_once(groups, lengths, rows)
    for group in groups:
        assert len(group) == 1 or sum(lengths[place] for place in group) <= tokens
    assert len(groups) == 1 or sum(lengths) > tokens or len(lengths) > rows


def test_one_long_row_does_not_pad_the_short_ones():
    assert split_by_length([5, 5, 400, 5, 5], Limits(64, 2048)) == [[2], [0, 1, 3, 4]]


def test_a_cpu_takes_small_passes_only_for_an_adapter_on_a_large_base():
    def tokens(frozen, trained, device="cpu"):
        sizes = {"frozen": frozen, "trained": trained}
        model = torch.nn.ParameterDict(
            {name: torch.empty(size, device="meta") for name, size in sizes.items()}
        )
        model["frozen"].requires_grad_(False)
        return default_tokens(model, torch.device(device))

    assert tokens(135_000_000, 5_000_000) == 512
    assert tokens(135_000_000, 5_000_000, "cuda") == 32768
    assert tokens(190_000_000, 86_000_000) == tokens(22_000_000, 100_000) == 2048
