"""Ordinary models that a training loop can get silently wrong."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.toy import events
from torch import nn

import stoker
from stoker import InputError, Mean, Optim, Runtime, Select, Stage, Task

FP32 = Runtime("cpu", "fp32")


def squares(model, batch):
    return Mean(model(batch).square().sum(), len(batch))


def test_a_part_that_the_user_froze_is_in_eval_mode_and_the_owner_of_a_trained_part_is_not(tmp_path):
    frozen = nn.Sequential(nn.BatchNorm1d(2), nn.Dropout()).requires_grad_(False)
    model, seen = nn.Sequential(frozen, nn.Sequential(nn.Linear(2, 2), nn.Dropout())), set()
    model.register_forward_hook(lambda *_: seen.add(tuple(module.training for module in model.modules())))
    task = Task(torch.randn(8, 2), squares)
    stoker.fit(model, [Stage("all", task, 1), Stage("part", task, 1, trains="1")], tmp_path, runtime=FP32)
    assert seen == {(True, False, False, False, True, True, True)}


def test_a_frozen_recurrent_layer_passes_gradients_without_its_dropout(tmp_path):
    model, seen = nn.ModuleList([nn.Linear(2, 2), nn.LSTM(2, 2, num_layers=2, dropout=0.5)]), []

    def loss(model, batch):
        seen.append((model[1].training, model[1].dropout))
        return Mean(model[1](model[0](batch))[0].sum(), len(batch))

    stoker.fit(model, [Stage("main", Task(torch.randn(4, 2), loss), 1, trains="0")], tmp_path, runtime=FP32)
    assert (seen, model[1].dropout) == ([(True, 0)], 0.5)


def test_batchnorm_never_gets_one_row_left_over(tmp_path):
    seen = []
    task = Task(
        torch.arange(9.0)[:, None], lambda m, batch: seen.append(batch) or squares(m, batch), split=False
    )
    stoker.fit(nn.BatchNorm1d(1), [Stage("main", task, epochs=1, batch_size=4)], tmp_path, runtime=FP32)
    assert [len(batch) for batch in seen] == [4, 5]
    assert sorted(torch.cat(seen).flatten().tolist()) == list(range(9))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_kernel_that_cannot_repeat_is_warned_of_and_runs_in_evaluation_too(tmp_path):
    def loss(model, batch):
        return Mean(F.max_unpool1d(*F.max_pool1d(model(batch), 2, return_indices=True), 2).sum(), len(batch))

    stage = Stage("main", Task(torch.randn(4, 1, 2), loss, torch.randn(4, 1, 2)), 2, select=Select())
    assert stoker.fit(nn.Linear(2, 2), [stage], tmp_path, runtime=FP32).stages[0].steps == 2
    assert "may not be exact" in events(tmp_path, "warning")[0]["message"]


def test_weights_that_are_infinite_on_purpose_stay_so(tmp_path):
    model = nn.Linear(2, 3)
    model.bias.data[0] = -torch.inf
    task = Task(torch.randn(4, 2), lambda model, batch: Mean(model(batch).logsumexp(dim=1).sum(), len(batch)))
    assert stoker.fit(model, [Stage("main", task, 3)], tmp_path, runtime=FP32).stages[0].rollbacks == 0


def test_a_sparse_buffer_is_refused_with_the_way_out(tmp_path):
    (model := nn.Linear(2, 2)).register_buffer("edges", torch.eye(2).to_sparse())
    with pytest.raises(InputError, match="persistent=False"):
        stoker.fit(model, [Stage("main", Task(torch.randn(4, 2), squares), 1)], tmp_path)


def test_numpy_numbers_serve_as_settings_and_summarize_gets_what_numpy_can_hold(tmp_path):
    task = Task(
        torch.randn(8, 2),
        squares,
        torch.randn(4, 2),
        score=lambda model, batch: {"outputs": model(batch)},
        summarize=lambda found: {"largest": found["outputs"].numpy().max()},
    )
    stage = Stage("main", task, np.int64(2), np.int64(4), Optim(lr=np.float32(0.01)))
    assert "largest" in stoker.fit(nn.Linear(2, 2), [stage], tmp_path, runtime=Runtime("cpu", "bf16")).metrics
