"""An exponential moving average of the weights: the engine's, and one that a user writes."""

import copy

import pytest
import torch
from support.plain import (
    BATCH_SIZE,
    ROWS,
    STEPS,
    assert_close,
    batches,
    fit,
    fit_with_pauses,
    network,
    plain_step,
    squares,
)
from support.processes import on_ranks
from support.toy import events
from torch import nn

import stoker
from stoker import Optim, Stage, Task


def stage_with(task=None, average=0.8, **settings):
    optim = Optim(0.05, "sgd", 0, "constant", 0, clip=None, momentum=0, average=average)
    return Stage("main", task or Task(ROWS, squares, ROWS[:8]), STEPS, BATCH_SIZE, optim, **settings)


def averages():
    """After each step, by torch's own AveragedModel."""
    model = network()
    average = torch.optim.swa_utils.AveragedModel(model, avg_fn=torch.optim.swa_utils.get_ema_avg_fn(0.8))
    average.update_parameters(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    for _, batch in zip(range(STEPS), batches(), strict=False):
        plain_step(model, optimizer, squares, batch)
        average.update_parameters(model)
        yield copy.deepcopy(average.module)


def test_the_average_is_evaluated_and_kept_and_resumes_bit_for_bit(tmp_path):
    expected = list(averages())
    model = fit(network(), stage_with(eval_every=1), tmp_path / "straight")
    assert_close(model, expected[-1])
    losses = [event["metrics"]["loss"] for event in events(tmp_path / "straight", "eval")]
    assert losses == pytest.approx([squares(own, ROWS[:8]).value for own in expected], rel=1e-5)
    assert_close(fit_with_pauses(network, stage_with(eval_every=7), tmp_path / "paused"), model, 0)
    torch.testing.assert_close(stoker.read_weights(tmp_path / "paused" / "model"), model.state_dict())


def test_selection_keeps_the_average_of_its_best_step_also_in_a_paused_run(tmp_path):
    def distance(model, batch):
        return {"error": stoker.Mean((model[0].weight - wanted[0].weight).abs().sum(), 1)}

    wanted = list(averages())[3]
    stage = stage_with(Task(ROWS, squares, ROWS[:8], score=distance), select="error", eval_every=1)
    with pytest.raises(stoker.Stopped):
        fit(network(), stage, tmp_path, stop_after="8 steps")
    torch.testing.assert_close(stoker.read_weights(tmp_path), wanted.state_dict())
    assert_close(fit(network(), stage, tmp_path), wanted)


class Follower(nn.Module):
    def __init__(self, leader):
        super().__init__()
        self.copy, self._leader = copy.deepcopy(leader).requires_grad_(False), [leader]
        self.noise = nn.Parameter(torch.zeros(()), requires_grad=False)

    @torch.no_grad()
    def after_update(self):
        self.noise += torch.rand(())
        for own, leading in zip(self.copy.parameters(), self._leader[0].parameters(), strict=True):
            own.lerp_(leading, 0.2)


def followed(out):
    model = nn.ModuleDict({"net": (net := network()), "follower": Follower(net)})
    task = Task(ROWS, lambda model, batch: squares(model["net"], batch), augment=lambda row: row + 0)
    fit(model, stage_with(task, average=None, trains="net"), out)
    assert_close(model["follower"].copy, list(averages())[-1])
    print(f"noise {model['follower'].noise.item()}", flush=True)


def test_after_update_reaches_a_frozen_copy_and_draws_the_same_on_all_ranks(tmp_path):
    codes, output = on_ranks(2, followed, tmp_path)
    assert codes == [0, 0], output
    first, second = (line for line in output.splitlines() if line.startswith("noise"))
    assert first == second != "noise 0.0"


def test_an_average_that_would_stay_near_the_first_weights_is_pointed_out(tmp_path):
    with pytest.warns(stoker.errors.StokerWarning, match=f"still {0.99**STEPS:.0%} the first weights"):
        fit(network(), stage_with(average=0.99), tmp_path)
