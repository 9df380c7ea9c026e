"""Running out of memory, rows that raise and workers that die."""

import pytest
import torch
from support.processes import Process, succeed
from support.toy import Toy, assert_identical, events, largest_difference, summary
from torch import nn

import stoker
from stoker import Mean, Runtime, Stage, StokerError, StokerWarning, Task


@pytest.mark.parametrize("workers", [0, 2])
def test_out_of_memory_halves_the_micro_batch_redoes_the_step_and_is_remembered(tmp_path, workers):
    toy = Toy(batch_size=16, dropout=0).but(workers=workers)
    with pytest.warns(StokerWarning, match="Out of memory in step 1"):
        tight, starts = toy.but(most_rows=5, stop_after="5 steps").fit_through_stops(tmp_path / "tight")
    assert starts == 3
    halvings = events(tmp_path / "tight", "out_of_memory")
    assert [(event["step"], event["micro_batch"]) for event in halvings] == [(1, 8), (1, 4)]
    roomy = toy.fit(tmp_path / "roomy")
    assert (tight.head.weight - roomy.head.weight).abs().max() < 1e-5
    assert_identical(tight, toy.but(micro_batch=4).fit(tmp_path / "told"))


def test_a_real_failure_to_allocate_counts_as_out_of_memory(tmp_path):
    def loss(model, batch):
        torch.empty(1 << 60 if len(batch) > 2 else 1, dtype=torch.uint8)
        return Mean(model(batch).sum(), len(batch))

    task = Task(torch.ones(8, 1), loss, val=torch.ones(8, 1))
    with pytest.warns(StokerWarning, match="Out of memory"):
        stoker.fit(nn.Linear(1, 1), [Stage("main", task, 2, 8)], tmp_path, runtime=Runtime("cpu"))
    assert events(tmp_path, "out_of_memory")[-1]["micro_batch"] == 2


@pytest.mark.filterwarnings("ignore::stoker.StokerWarning")
@pytest.mark.parametrize(("split", "advice"), [(True, "one row at a time"), (False, "smaller batch_size")])
def test_out_of_memory_that_no_split_cures_is_an_error(tmp_path, split, advice):
    def loss(model, batch):
        raise MemoryError

    with pytest.raises(StokerError, match=advice):
        stoker.fit(nn.Linear(1, 1), [Stage("main", Task([1.0] * 8, loss, split=split), 2, 8)], tmp_path)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_row_that_raises_is_named_and_the_run_resumes(tmp_path, workers):
    row = Toy().rows_of(7)[2]
    process = Process(Toy(raising=row).but(workers=workers).fit, tmp_path / "run")
    assert process.wait() == 1
    assert f"Reading row {row} for step 7 raised KeyError: 'no such picture'" in process.output
    assert (summary(tmp_path / "run")["status"], summary(tmp_path / "run")["steps"]) == ("failed", 6)
    succeed(Toy().fit, tmp_path / "run")
    assert events(tmp_path / "run", "resume")[0]["step"] == 6
    assert_identical(tmp_path / "run", Toy().fit(tmp_path / "straight"))


def arm_once_training(toy, run):
    toy.fit(run, on_event=lambda _: (run.parent / "armed").touch())


@pytest.mark.parametrize("when", ["training", "the first look at the data"])
def test_a_worker_that_dies_is_reported_with_its_row_and_the_run_resumes(tmp_path, when):
    row = Toy().rows_of(7)[2]
    if when != "training":
        (tmp_path / "armed").touch()
    process = Process(arm_once_training, Toy(dying=row).but(workers=2), tmp_path / "run", folder=tmp_path)
    assert process.wait() == 1
    assert f"A data worker died (SIGKILL) while reading row {row}" in process.output
    succeed(Toy().fit, tmp_path / "run")
    assert largest_difference(tmp_path / "run", Toy().fit(tmp_path / "straight")) == 0


def test_no_room_for_a_workers_shared_memory_is_a_clear_error(tmp_path, monkeypatch):
    def full(*arguments):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("multiprocessing.sharedctypes.RawArray", full)
    with pytest.raises(StokerError, match=r"No space left on device.*/dev/shm"):
        Toy().but(workers=1).fit(tmp_path)
