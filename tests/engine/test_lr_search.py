"""`Optim(lr="auto")`."""

import math
import os
import signal

import numpy as np
import pytest
import torch
from support import standin
from support.plain import BATCH_SIZE, ROWS, assert_close, fit, network, squares
from support.processes import on_ranks, succeed
from support.toy import events, summary

import stoker
from stoker import Mean, Optim, Stage, Task
from stoker.engine.optim.search import lowest_point, next_trial

STEPS = 120


def stage(lr="auto", loss=squares, **optim):
    return Stage("main", Task(ROWS, loss), STEPS, BATCH_SIZE, Optim(lr, **optim))


def chosen(run):
    return summary(run)["stages"][0]["lr"]


@pytest.mark.parametrize(
    "optim",
    [{"zclip": True, "average": 0.9}, {"kind": torch.optim.RMSprop}, {"kind": "sgd", "rates": {"0": 0.01}}],
)
def test_trials_cost_a_fifth_and_leave_the_run_of_the_chosen_learning_rate(tmp_path, optim):
    searched = fit(network(), stage(**optim), run := tmp_path / "auto")
    assert sum(trial["steps"] for trial in events(run, "lr_trial")) <= STEPS / 5
    assert [event["lr"] for event in events(run, "lr")] == [chosen(run)]
    assert_close(fit(network(), stage(chosen(run), **optim), tmp_path / "given"), searched, 0)
    assert f"chosen: {chosen(run):g}" in (run / "report.html").read_text()


@pytest.mark.parametrize("scale", [1e-4, 1, 1e3])
def test_the_learning_rate_follows_the_scale_of_the_loss(tmp_path, scale):
    """Gradient descent on scale * w² / 2 lands on the minimum at 1 / scale, and diverges above 2 / scale."""

    def bowl(model, batch):
        torch.distributions.Normal(0, 1 / model.weight.abs().max().clamp(min=1).exp())  # raises on a blow-up
        return Mean(scale * model.weight.square().sum() / 2 * len(batch), len(batch))

    plain = {"kind": "sgd", "momentum": 0, "clip": None, "weight_decay": 0}
    fit(model := torch.nn.Linear(4, 4, bias=False), stage(loss=bowl, **plain), tmp_path)
    assert 0.2 < chosen(tmp_path) * scale < 2
    assert model.weight.abs().max() < 1e-6


@pytest.mark.parametrize("best", [-13.2, -8.4, -6, -4.3, 0.7])
def test_the_search_finds_the_lowest_point_of_a_parabola(best):
    losses = {}
    while (number := next_trial(losses, middle=-6)) is not None:
        losses[number] = (number - best) ** 2
    assert len(losses) <= 8
    assert lowest_point(losses) == pytest.approx(best, abs=0.5)
    if {round(best) - 1, round(best), round(best) + 1} <= losses.keys():
        a, b, _ = np.polyfit(list(losses), list(losses.values()), 2)
        assert lowest_point(losses) == pytest.approx(-b / (2 * a))


def resumed_within_and_after_the_search(out, **runtime):
    standin.install()
    calls = []

    def interrupted(model, batch):
        calls.append(1)
        if len(calls) == 10:
            os.kill(os.getpid(), signal.SIGTERM)
        return squares(model, batch)

    straight = fit(network(), stage(), out / "straight", **runtime)
    for pause in (None, "5 steps"):
        with pytest.raises(stoker.Stopped):
            fit(network(), stage(loss=interrupted), out / "run", stop_after=pause, **runtime)
    assert_close(fit(network(), stage(loss=interrupted), out / "run", **runtime).cpu(), straight.cpu(), 0)
    ours, theirs = ([(e["lr"], e["loss"]) for e in events(out / r, "lr_trial")] for r in ("run", "straight"))
    assert ours == theirs
    # Only the two steps of the interrupted trial are repeated, and one that checks the code.
    assert len(calls) == 4 * len(ours) + STEPS + 2 + 1


def on_two_ranks(out):
    resumed_within_and_after_the_search(out / "ddp")
    fit(network(), stage(), out / "sharded", shard=True)


def test_a_resume_repeats_no_trial_and_ends_on_the_same_bits(tmp_path):
    succeed(on_the_stand_in, tmp_path)


def on_the_stand_in(out):
    resumed_within_and_after_the_search(out, device=standin.NAME)


def test_two_ranks_choose_what_one_does(tmp_path):
    codes, output = on_ranks(2, on_two_ranks, tmp_path)
    assert codes == [0, 0], output
    fit(network(), stage(), tmp_path / "one")
    assert chosen(tmp_path / "one") == chosen(tmp_path / "ddp" / "run") == chosen(tmp_path / "sharded")


def test_a_loss_that_is_never_finite_and_tasks_that_take_turns_are_refused(tmp_path):
    with pytest.raises(stoker.StokerError, match="not finite at any learning rate"):
        fit(network(), stage(loss=lambda model, batch: squares(model, batch * math.nan)), tmp_path / "nan")
    tasks = {name: Task(ROWS, squares, trains=name) for name in ("0", "2")}
    with pytest.raises(stoker.InputError, match="Give each task a learning rate"):
        fit(network(), Stage("main", tasks, STEPS, optim=Optim("auto")), tmp_path / "turns")
