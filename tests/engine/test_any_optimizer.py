"""Optimisers and schedules that the user gives as functions."""

import collections
import math

import numpy as np
import pytest
import torch
from lion_pytorch import Lion
from schedulefree import AdamWScheduleFree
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
from support.toy import Toy, assert_identical, events, history
from torch import nn

import stoker
from stoker import InputError, Mean, Optim, Stage, Task

OF_TORCH = [
    kind
    for name, kind in vars(torch.optim).items()
    if isinstance(kind, type) and name not in ("Optimizer", "LBFGS", "SparseAdam")
]


def falling(index, total):
    return 1 - index / total / 2


def stage_with(kind, task=None, **settings):
    optim = Optim(0.01, kind, schedule=falling, clip=None)
    return Stage("main", task or Task(ROWS, squares, ROWS[:8]), STEPS, BATCH_SIZE, optim, **settings)


def plain(model, kind, loss=squares, rows=ROWS, decay=0.01):
    optimizer = kind([{"params": list(model.parameters()), "lr": 0.01, "weight_decay": decay}])
    getattr(optimizer, "train", lambda: None)()
    for index, batch in zip(range(STEPS), batches(rows=rows), strict=False):
        optimizer.param_groups[0]["lr"] = 0.01 * falling(index, STEPS)
        plain_step(model, optimizer, loss, batch)
    getattr(optimizer, "eval", lambda: None)()
    return model


@pytest.mark.parametrize("kind", [*OF_TORCH, Lion, AdamWScheduleFree], ids=lambda kind: kind.__name__)
def test_an_optimiser_takes_the_steps_of_a_plain_loop_and_resumes_bit_for_bit(tmp_path, kind):
    assert len(OF_TORCH) >= 13
    model = fit(network(), stage_with(kind), tmp_path / "straight", micro_batch=3)
    assert_close(model, plain(network(), kind), 1e-3 if kind is torch.optim.Muon else 1e-5)  # which uses bf16
    paused = fit_with_pauses(network, stage_with(kind, eval_every=1), tmp_path / "paused", micro_batch=3)
    assert_close(paused, model, 0)


@pytest.mark.parametrize(
    "kind",
    [torch.optim.SparseAdam, torch.optim.Adagrad, lambda groups: torch.optim.SGD(groups, momentum=0.9)],
    ids=["SparseAdam", "Adagrad", "SGD"],
)
def test_sparse_gradients_stay_sparse(tmp_path, kind):
    def table():
        torch.manual_seed(0)
        return nn.Embedding(30, 3, sparse=True)

    def loss(model, ids):
        return Mean((model(ids) - 1).square().sum(), len(ids))

    ids = torch.arange(40) % 25
    stage = stage_with(kind, Task(ids, loss))
    model = fit(table(), stage, tmp_path / "straight", micro_batch=3)
    assert_close(model, plain(table(), kind, loss, ids, decay=0))
    assert_close(fit_with_pauses(table, stage, tmp_path / "paused", micro_batch=3), model, 0)


def test_a_schedule_free_run_is_scored_selected_and_read_in_eval_mode(tmp_path):
    stage = stage_with(AdamWScheduleFree, select="loss", eval_every=1)
    with pytest.raises(stoker.Stopped):
        fit(model := network(), stage, tmp_path, stop_after="9 steps")
    trained = squares(model, ROWS[:8]).value
    model.load_state_dict(stoker.read_weights(tmp_path))
    best = min(event["metrics"]["loss"] for event in events(tmp_path, "eval"))
    assert squares(model, ROWS[:8]).value == pytest.approx(best, rel=1e-6) != trained
    model = fit(network(), stage, tmp_path)
    best = min(event["metrics"]["loss"] for event in events(tmp_path, "eval"))
    assert squares(model, ROWS[:8]).value == pytest.approx(best, rel=1e-6)


class Hoarder(torch.optim.Optimizer):
    """Every kind of value that may be stored decides its steps, as does a random draw."""

    def __init__(self, groups, extra=None):
        super().__init__(groups, {"dtype": torch.float64})
        self._extra = extra

    def step(self):
        for group, parameter in ((own, p) for own in self.param_groups for p in own["params"]):
            if parameter.grad is None:
                continue
            state = self.state[parameter]
            if not state:
                state.update(past=collections.deque(maxlen=2), least=math.inf, count=np.int64(0))
                state.update(nested={0: (torch.zeros(3, dtype=group["dtype"]), [None])}, extra=self._extra)
                state["signs"] = torch.zeros_like(parameter, dtype=torch.int8)
            state["past"].append(parameter.grad.clone())
            state["count"] += 1
            state["signs"] ^= parameter.grad.sign().to(torch.int8)
            state["least"] = state["least"] if state["count"] < 7 else 2.0
            size = state["nested"][0][0].add_(0.1).sum().item() / min(state["least"], 5)
            parameter -= group["lr"] * size * (sum(state["past"]) + state["signs"] * torch.rand(()))


@pytest.mark.filterwarnings("ignore::stoker.StokerWarning")
def test_plain_values_and_odd_tensors_are_resumed_and_rolled_back(tmp_path):
    toy = Toy(steps=(30,), nan_loss=tuple(range(22, 27)), optim=Optim(1e-3, Hoarder))
    toy.fit(tmp_path / "straight")
    toy.but(stop_after="5 steps").fit_through_stops(tmp_path / "paused")
    assert events(tmp_path / "paused", "rollback")
    assert_identical(tmp_path / "paused", tmp_path / "straight")
    assert history(tmp_path / "paused") == history(tmp_path / "straight")


@pytest.mark.parametrize(
    ("kind", "said"),
    [
        (lambda groups: Hoarder(groups, extra=object()), "extra is a object, which a checkpoint cannot hold"),
        (lambda groups: torch.optim.LBFGS(groups), "needs a closure"),
        (lambda groups: torch.optim.SGD(network().parameters()), "from the groups that it is given"),
        (lambda groups: torch.optim.SGD(groups[0]["params"][:1]), "leaves out 2.weight"),
        (lambda groups: groups, "not a torch.optim.Optimizer"),
    ],
    ids=["state", "closure", "others", "some", "none"],
)
def test_an_optimiser_that_cannot_work_is_refused_before_the_first_step(tmp_path, kind, said):
    with pytest.raises(InputError, match=said):
        fit(network(), stage_with(kind), tmp_path)
    assert not (tmp_path / "metrics.jsonl").exists()


@pytest.mark.parametrize(
    ("optim", "said"),
    [
        (
            Optim(kind=lambda groups: torch.optim.Adam(groups), schedule=falling),
            "class: was Lion, is now Adam",
        ),
        (Optim(kind=lambda groups: Lion(groups, betas=(0.5, 0.9)), schedule=falling), "betas"),
        (Optim(kind=Lion, schedule=lambda index, total: 1.0), "schedule.2 of 1000: was 0.999, is now 1"),
    ],
    ids=["class", "setting", "schedule"],
)
def test_a_function_is_known_by_what_it_does(tmp_path, optim, said):
    def start(optim, **runtime):
        fit(network(), Stage("main", Task(ROWS, squares), STEPS, optim=optim), tmp_path, **runtime)

    with pytest.raises(stoker.Stopped):
        start(Optim(kind=Lion, schedule=falling), stop_after="3 steps")
    with pytest.raises(InputError, match=said):
        start(optim)
    start(Optim(kind=lambda groups: Lion(groups), schedule=lambda index, total: falling(index, total)))


def test_an_argument_that_the_groups_override_is_pointed_out(tmp_path):
    with pytest.warns(stoker.StokerWarning, match=r"Lion's lr=0.5 .* Optim\(lr=0.5\)") as warned:
        fit(network(), stage_with(lambda groups: Lion(groups, lr=0.5, weight_decay=0.01)), tmp_path)
    assert len(warned) == 1


def test_bf16_weights_add_up_small_updates_and_resume(tmp_path):
    def ones():
        return nn.ParameterList([torch.ones(3, dtype=torch.bfloat16)])

    task = Task(ROWS, lambda model, batch: Mean(model[0].float().sum(), 1))
    optim = Optim(1e-3, torch.optim.SGD, schedule=lambda index, total: 1.0, clip=None)
    model = fit_with_pauses(ones, Stage("main", task, 16, optim=optim, guard=None), tmp_path)
    assert model[0].tolist() == [torch.tensor(1 - 16e-3).bfloat16().item()] * 3
