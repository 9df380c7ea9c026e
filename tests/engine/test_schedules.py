import math

import numpy as np
import pytest
import torch
from torch.optim import lr_scheduler

from stoker import Optim
from stoker.engine.optim.clipping import clipped_norm
from stoker.engine.optim.schedules import lr_factor
from stoker.engine.parts import NormHistory


def torch_rates(make, count):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    scheduler = make(optimizer)
    return [(scheduler.get_last_lr()[0], optimizer.step(), scheduler.step())[0] for _ in range(count)]


@pytest.mark.parametrize(
    ("settings", "make"),
    [
        ({"schedule": "cosine"}, lambda o: lr_scheduler.CosineAnnealingLR(o, 90, 0.1)),
        ({"schedule": "linear"}, lambda o: lr_scheduler.LinearLR(o, 1.0, 0.1, 90)),
        ({"schedule": "restarts"}, lambda o: lr_scheduler.CosineAnnealingWarmRestarts(o, 7, 2, 0.1)),
        (
            {"schedule": "restarts", "period_growth": 1},
            lambda o: lr_scheduler.CosineAnnealingWarmRestarts(o, 7, 1, 0.1),
        ),
    ],
)
def test_schedules_warm_up_and_then_agree_with_torch(settings, make):
    optim = Optim(warmup=10, floor=0.1, period=7, **settings)
    expected = [step / 10 for step in range(1, 11)] + torch_rates(make, 90)
    steps = {2: 115, 1: 101}[optim.period_growth] if optim.schedule == "restarts" else 100  # whole cycles
    assert [lr_factor(optim, step, steps) for step in range(100)] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("growth", "steps", "restarts"),
    [(2, 190, []), (2, 200, [100]), (2, 450, [100]), (2, 520, [100, 300]), (1, 340, [100, 200]), (1, 60, [])],
)
def test_the_last_cycle_of_restarts_anneals_fully(growth, steps, restarts):
    optim = Optim(schedule="restarts", warmup=0, floor=0, period=100, period_growth=growth)
    rates = [lr_factor(optim, step, steps) for step in range(steps)]
    assert (np.flatnonzero(np.diff(rates) > 0) + 1).tolist() == restarts
    assert rates[-1] < 1e-3


def test_constant_then_decay_falls_over_its_last_share():
    optim = Optim(schedule="constant-then-decay", warmup=2, decay=0.4)
    assert [lr_factor(optim, step, 10) for step in range(10)] == [0.5, 1, 1, 1, 1, 1, 1, 0.75, 0.5, 0.25]


@pytest.mark.parametrize("schedule", ["cosine", "linear", "constant", "constant-then-decay", "restarts"])
@pytest.mark.parametrize("steps", [1, 2, 3, 50])
def test_every_step_has_a_rate_above_zero(schedule, steps):
    assert all(0 < lr_factor(Optim(schedule=schedule), step, steps) <= 1 for step in range(steps))


def test_zclip_follows_its_formula():
    norms = np.random.default_rng(0).lognormal(0, 0.3, 200)
    norms[[10, 60, 61, 150]] = 9, 8, 30, 5
    expected = list(np.minimum(norms[:25], 6))
    mean, variance = norms[:25].mean(), norms[:25].var()
    for norm in norms[25:]:
        z = (norm - mean) / math.sqrt(variance)
        expected.append(min(6, mean + 2.5**2 * math.sqrt(variance) / z if z > 2.5 else norm))
        mean = 0.99 * mean + 0.01 * expected[-1]
        variance = 0.99 * variance + 0.01 * (expected[-1] - mean) ** 2
    history = NormHistory()
    found = [clipped_norm(norm, Optim(clip=6, zclip=True), history) for norm in norms]
    assert found == pytest.approx(expected)
    assert found[61] < 2


@pytest.mark.parametrize("seen", [3, 40])
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_norm_that_is_not_finite_never_enters_zclips_state(seen, bad):
    history = NormHistory(seen, 1.0, 0.1)
    clipped_norm(bad, Optim(zclip=True), history)
    assert history == NormHistory(seen, 1.0, 0.1)
