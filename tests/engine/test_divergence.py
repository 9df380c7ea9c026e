"""A run that diverged is no success."""

import pytest
import torch
import torch.nn.functional as F
from support.toy import summary
from torch import nn
from torch.utils.data import TensorDataset

import stoker
from stoker import Guard, Mean, Optim, Runtime, Stage, StokerError, StokerWarning, Task

FP32 = Runtime("cpu", "fp32")


def fit_path(out, last, **stage):
    """The weight counts the steps, and the loss falls from 4 to 1 and then goes slowly to `last`."""
    path = torch.cat([torch.linspace(4, 1, 100), torch.linspace(1, last, 300), torch.full([101], last)])

    def loss(model, batch):
        steps = model.weight.sum()
        return Mean(steps.detach() - steps + path[int(steps)], 1)

    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    walk = Optim(lr=1, kind="sgd", momentum=0, weight_decay=0, schedule="constant", warmup=0)
    stages = [Stage("main", Task([0.0], loss, [0.0]), 500, optim=walk, **{"eval_every": 100} | stage)]
    return stoker.fit(model, stages, out, runtime=FP32)


def test_a_loss_that_climbs_back_fails_the_run_unless_it_does_so_on_purpose(tmp_path):
    for _ in range(2):
        with pytest.raises(StokerError, match=r"diverged.*climbed back.*lower learning rate"):
            fit_path(tmp_path, 4.0)
    assert (summary(tmp_path)["status"], (tmp_path / "model").exists()) == ("failed", False)
    assert fit_path(tmp_path, 4.0, guard=Guard(spike_steps=None)).metrics["loss"] == 4


def test_a_loss_that_keeps_most_of_its_gain_has_not_diverged(tmp_path):
    assert fit_path(tmp_path, 1.5).metrics["loss"] == 1.5


def test_selection_saves_a_diverged_run_only_with_trained_weights_from_before(tmp_path):
    with pytest.warns(StokerWarning, match="diverged"):
        assert fit_path(tmp_path / "before", 4.0, select="loss").metrics["loss"] == 1
    for last in (3.9, 4.1):  # the last weights win, and then the untrained ones
        with pytest.raises(StokerError, match="diverged"):
            fit_path(tmp_path / str(last), last, select="loss", eval_every=500)


def test_a_loss_that_blows_up_at_once_fails_the_run(tmp_path):
    torch.manual_seed(0)
    x = torch.randn(256, 8)
    rows = TensorDataset(x, torch.randint(4, [256]))
    task = Task(rows, lambda model, b: Mean(F.cross_entropy(model(b[0]), b[1], reduction="sum"), len(b[1])))
    stage = Stage("main", task, 60, 16, Optim(lr=30, schedule="constant", warmup=0))
    with pytest.raises(StokerError, match=r"diverged.*rose from"):
        stoker.fit(nn.Linear(8, 4), [stage], tmp_path, runtime=FP32)


def test_an_easy_first_batch_is_not_taken_for_divergence(tmp_path):
    first = []

    def loss(model, batch):
        first[:] = first or batch.tolist()
        return Mean(model(batch[:, None].float()).sum() * 0 + (0.1 if batch.tolist() == first else 9), 1)

    stage = Stage("main", Task(torch.arange(400), loss), 40, 8)
    assert stoker.fit(nn.Linear(1, 1), [stage], tmp_path, runtime=FP32).summary["status"] == "finished"
