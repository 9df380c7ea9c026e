"""A resume with other data, another model or another schedule."""

import json

import numpy as np
import pytest
import torch
from support.processes import Process
from support.toy import Toy, assert_identical, events, history, summary
from torch import nn
from torch.utils.data import Subset, TensorDataset

import stoker
from stoker import Guard, InputError, Mean, Optim, Runtime, Select, Stage, StokerWarning, Task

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


@pytest.mark.parametrize("select", [None, Select("loss", mode="max", from_start=False)])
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


def fit_rows(out, rows, derived=False, select=None, stop_after=None, workers=0, augment=None, **options):
    task = Task(rows, first_of, val=torch.ones(2, 2), augment=augment)
    stage = Stage("main", (lambda model: task) if derived else task, 10, 1, select=select)
    runtime = Runtime(stop_after=stop_after, workers=workers)
    return stoker.fit(nn.Linear(2, 1), [stage], out, runtime=runtime, **options)


@pytest.mark.parametrize("derived", [False, True])
def test_changed_rows_are_refused_unless_they_are_said_to_be_mended(tmp_path, derived):
    with pytest.raises(stoker.Stopped):
        fit_rows(tmp_path, torch.zeros(9, 2), derived, stop_after="3 steps")
    with pytest.raises(InputError, match="mended_rows=True"):
        fit_rows(tmp_path, torch.ones(9, 2), derived)
    with pytest.raises(InputError, match="init="):
        fit_rows(tmp_path, torch.ones(8, 2), derived, mended_rows=True)
    fit_rows(tmp_path, torch.ones(9, 2), derived, mended_rows=True)
    assert [event["step"] for event in events(tmp_path, "resume")] == [3]


def test_what_an_error_advises_is_not_refused_as_a_change(tmp_path):
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        fit_rows(tmp_path, torch.zeros(9, 3))
    with pytest.raises(InputError, match='Did you mean "loss"'):
        fit_rows(tmp_path, torch.zeros(9, 2), select="val_loss")
    fit_rows(tmp_path, torch.zeros(9, 2), select="loss")
    assert [event["step"] for event in events(tmp_path, "train")] == list(range(1, 11))


def test_a_loss_that_rises_on_purpose_can_resume_with_another_guard(tmp_path):
    toy = Toy(steps=(90,), spike=tuple(range(30, 91)))
    with pytest.warns(StokerWarning), pytest.raises(stoker.StokerError, match="spike_steps=None"):
        toy.fit(tmp_path)
    toy.but(guard=Guard(spike_steps=None)).fit(tmp_path)
    assert summary(tmp_path)["steps"] == 90


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("where", ["read", "augmented"])
def test_a_seeded_generator_of_the_users_own_is_warned_of(tmp_path, workers, where):
    own = np.random.default_rng(0)

    class Noisy:
        def __len__(self):
            return 4

        def __getitem__(self, index):
            return own.random(2) if where == "read" else np.ones(2)

    with pytest.warns(StokerWarning, match=f"{where} twice"):
        fit_rows(tmp_path, Noisy(), workers=workers, augment=lambda row: row + own.random(2))


@pytest.mark.parametrize("change", [{"split": False}, {"length": len}, {"packed": True}], ids=str)
def test_another_way_to_cut_batches_is_refused(tmp_path, change):
    def fit(**cutting):
        stage = Stage("main", Task(torch.ones(8, 2), first_of, **cutting), 4, 4)
        stoker.fit(nn.Linear(2, 1), stage, tmp_path, runtime=Runtime(stop_after="1 step"))

    with pytest.raises(stoker.Stopped):
        fit()
    with pytest.raises(InputError, match=f"data.task.{next(iter(change))}: was"):
        fit(**change)


def test_a_setting_that_a_stored_run_lacks_has_its_default(tmp_path):
    toy = TOY.but(select=Select())
    with pytest.raises(stoker.Stopped):
        toy.but(stop_after="5 steps").fit(tmp_path)
    record = json.loads((tmp_path / "run.json").read_text())
    stage = record["plan"]["stages"]["stage1"]
    del (
        stage["optim"]["betas"],
        stage["optim"]["zclip"],
        stage["select"]["min_gain"],
        stage["guard"]["bad_steps"],
    )
    (tmp_path / "run.json").write_text(json.dumps(record))
    with pytest.raises(InputError, match=r"optim.zclip: was \(none\), is now true"):
        toy.but(optim=Optim(lr=0.02, zclip=True)).fit(tmp_path)
    toy.fit(tmp_path)
    assert summary(tmp_path)["status"] == "finished"
