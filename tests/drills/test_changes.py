"""A resume with other data, another model or another schedule."""

import numpy as np
import pytest
import torch
from support.processes import Process
from support.toy import Toy, assert_identical, events, history, summary
from torch import nn
from torch.utils.data import Subset, TensorDataset

import stoker
from stoker import InputError, Mean, Optim, Select, Stage, StokerWarning, Task

TOY = Toy(rows=40)


@pytest.fixture
def paused(tmp_path):
    with pytest.raises(stoker.Stopped):
        TOY.but(stop_after="5 steps").fit(tmp_path / "run")
    return tmp_path / "run"


@pytest.mark.parametrize(
    ("changes", "shown"),
    [
        ({"salt": 5}, "rows.content"),
        ({"rows": 41}, "rows.count: was 40, is now 41"),
        ({"val_rows": 3}, "val.count"),
        ({"width": 4}, "was float32[12, 8], is now float32[12, 4]"),
        ({"optim": Optim(lr=0.5)}, "optim.lr: was 0.02, is now 0.5"),
        ({"optim": Optim(lr=0.02, schedule="linear")}, "was cosine, is now linear"),
        ({"batch_size": 5}, "batch_size"),
        ({"steps": (8,), "extend": True}, "steps: was 12, is now 8"),
        ({"steps": (20,)}, "pass extend=True"),
    ],
    ids=str,
)
def test_a_changed_run_is_refused_with_what_differs_and_the_way_out(paused, changes, shown):
    before = history(paused)
    process = Process(TOY.but(**changes).fit, paused)
    assert process.wait() == 2
    assert shown in process.output
    assert f'init="{paused}"' in process.output
    assert (history(paused), summary(paused)["status"]) == (before, "stopped")


def first_of(model, batch):
    inputs = batch["x"] if isinstance(batch, dict) else batch[0] if isinstance(batch, list) else batch
    return Mean(model(inputs.float()).sum(), len(inputs))


@pytest.mark.parametrize(
    "wrap",
    [
        lambda x: x,
        lambda x: x.numpy(),
        TensorDataset,
        lambda x: Subset(TensorDataset(x), range(len(x))),
        lambda x: [{"x": row} for row in x],
    ],
)
def test_one_changed_value_in_rows_in_memory_is_noticed(tmp_path, wrap):
    x = torch.zeros(3000, 2)
    stoker.fit(nn.Linear(2, 1), [Stage("main", Task(wrap(x), first_of), 1)], tmp_path)
    stoker.fit(nn.Linear(2, 1), [Stage("main", Task(wrap(x.clone()), first_of), 1)], tmp_path)
    x[2345, 1] = 1e-6
    with pytest.raises(InputError, match=r"rows\.content"):
        stoker.fit(nn.Linear(2, 1), [Stage("main", Task(wrap(x), first_of), 1)], tmp_path)


def test_rows_that_draw_from_a_generator_of_their_own_are_warned_of(tmp_path):
    class Unseeded:
        def __len__(self):
            return 4

        def __getitem__(self, index):
            return np.random.default_rng().random(2)

    with pytest.warns(StokerWarning, match="cannot resume exactly"):
        stoker.fit(nn.Linear(2, 1), [Stage("main", Task(Unseeded(), first_of), 1)], tmp_path)


@pytest.mark.parametrize("select", [None, Select("loss", mode="max")])
def test_a_finished_run_lengthened_on_purpose_goes_on_from_its_last_step(tmp_path, select):
    toy = TOY.but(optim=Optim(lr=0.02, schedule="constant", warmup=3), select=select)
    toy.fit(tmp_path / "run")
    toy.but(steps=(20,), extend=True).fit(tmp_path / "run")
    assert_identical(tmp_path / "run", toy.but(steps=(20,)).fit(tmp_path / "straight"))
    assert history(tmp_path / "run") == history(tmp_path / "straight")


def test_a_stage_can_be_added_to_a_finished_run(tmp_path):
    TOY.fit(tmp_path / "run")
    TOY.but(steps=(12, 3), extend=True).fit(tmp_path / "run")
    assert len(events(tmp_path / "run", "train")) == 15
    assert_identical(tmp_path / "run", TOY.but(steps=(12, 3)).fit(tmp_path / "straight"))
