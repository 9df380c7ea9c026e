"""A tiny regression, and the loop that a user would write for it in plain PyTorch, on the same batches."""

import contextlib

import torch
from torch import nn

import stoker
from stoker import Mean, Runtime, Task
from stoker.engine.data.sampler import StepSampler
from stoker.engine.data.seeds import derive

ROWS = torch.randn(40, 4, generator=torch.Generator().manual_seed(1))
STEPS, BATCH_SIZE = 12, 8


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 6, bias=False), nn.Tanh(), nn.Linear(6, 4, bias=False))


def squares(model, batch):
    return Mean((model(batch) - batch.flip(1)).square().sum(), len(batch))


def batches(name="", rows=ROWS):
    """Those that the task of this name gets in a stage "main", one after the other."""
    sampler = StepSampler({name: Task(rows, squares)}, BATCH_SIZE, derive(0, "main"))
    return (rows[sampler.at(step).rows] for step in range(1 << 30))


def plain_step(model, optimizer, loss, batch):
    model.zero_grad()
    mean = loss(model, batch)
    (mean.total / mean.weight).backward()
    optimizer.step()


def fit(model, stage, out, **runtime):
    stoker.fit(model, stage, out, runtime=Runtime(**{"device": "cpu", "precision": "fp32"} | runtime))
    return model


def fit_with_pauses(build, stage, out, **runtime):
    """Each start has a new model."""
    while True:
        with contextlib.suppress(stoker.Stopped):
            return fit(build(), stage, out, stop_after="5 steps", **runtime)


def assert_close(model, expected, tolerance=1e-5):
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=tolerance, atol=tolerance)
