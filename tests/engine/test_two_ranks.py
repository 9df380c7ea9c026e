"""Rare paths on two gloo ranks."""

import os

import pytest
import torch
from support.processes import on_ranks
from torch import nn

import stoker
from stoker import Mean, Runtime, Select, Stage, Task

ROWS = torch.linspace(-1, 1, 32).reshape(16, 2)


class Counting(nn.Linear):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__(2, 2)
        self.updates = 0

    def after_update(self):
        self.updates += 1

    def get_extra_state(self):
        return torch.tensor(self.updates)

    def set_extra_state(self, state):
        self.updates = int(state)


def loss(model, batch):
    return Mean(model(batch).square().sum(), len(batch))


def sharded_with_extra_state(out):
    def score(model, batch):
        return {"error": Mean(abs(model.updates - 2), 1)}

    stage = Stage("main", Task(ROWS, loss, ROWS, score=score), 4, 4, select=Select("error"), eval_every=1)
    result = stoker.fit(model := Counting(), stage, out, runtime=Runtime("cpu", shard=True))
    assert result.stages[0].selected_step == model.updates == 2


def resumed_on_unlike_nodes_with_another_loss(out):
    torch.set_num_threads(1 + int(os.environ["RANK"]))
    runtime = Runtime("cpu", stop_after="2 steps")
    with pytest.raises(stoker.Stopped):
        stoker.fit(Counting(), Stage("main", Task(ROWS, loss), 4, 4), out, runtime=runtime)
    edited = Task(ROWS, lambda model, batch: loss(model, 3 * batch))
    with pytest.raises(stoker.InputError, match="code has changed"):
        stoker.fit(Counting(), Stage("main", edited, 4, 4), out, runtime=runtime)


def test_a_sharded_model_ends_with_the_extra_state_of_its_best_step(tmp_path):
    codes, output = on_ranks(2, sharded_with_extra_state, tmp_path)
    assert codes == [0, 0], output


def test_ranks_on_unlike_nodes_refuse_changed_code_together(tmp_path):
    codes, output = on_ranks(2, resumed_on_unlike_nodes_with_another_loss, tmp_path)
    assert codes == [0, 0], output
