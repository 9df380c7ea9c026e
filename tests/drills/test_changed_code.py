"""A run whose model or loss was edited between two starts."""

import contextlib
import shutil

import pytest
import torch
from support.processes import on_ranks
from support.toy import Toy, assert_identical, events, summary
from torch import nn

import stoker
from stoker import InputError, Mean, Runtime, Stage, StokerWarning, Task

ROWS = torch.randn(64, 4, generator=torch.Generator().manual_seed(0))


def squares(model, batch):
    return Mean((model(batch) - batch.sum(dim=1, keepdim=True)).square().sum(), len(batch))


def absolutes(model, batch):
    return Mean((model(batch) - batch.sum(dim=1, keepdim=True)).abs().sum(), len(batch))


def detached(model, batch):
    """The same value as `squares`, and another gradient."""
    return squares(lambda x: model[1:](model[0](x).detach()), batch)


def fit(out, loss=squares, activation=nn.Tanh, dropout=0.1, later=(), changed_code=False, **runtime):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 16), activation(), nn.Dropout(dropout), nn.Linear(16, 1))
    stages = [Stage("first", Task(ROWS, loss, ROWS[:8]), 30, 16), *later]
    stoker.fit(
        model, stages, out, runtime=Runtime(**{"precision": "fp32"} | runtime), changed_code=changed_code
    )
    return model


def files(run):
    return {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}


@pytest.mark.parametrize("stop_after", [None, "1 step", "25 steps"])
@pytest.mark.parametrize(
    "edit", [{"loss": absolutes}, {"loss": detached}, {"activation": nn.ReLU}, {"dropout": 0.3}]
)
def test_an_edit_is_refused_and_the_run_is_left_as_it_was(tmp_path, stop_after, edit):
    with contextlib.suppress(stoker.Stopped):
        fit(tmp_path / "run", stop_after=stop_after)
    before = files(tmp_path / "run")
    with pytest.raises(InputError, match="changed_code=True"):
        fit(tmp_path / "run", **edit)
    assert files(tmp_path / "run") == before
    assert_identical(fit(tmp_path / "run"), fit(tmp_path / "straight"))


def test_an_edit_that_was_accepted_is_the_runs_code_from_then_on(tmp_path):
    with pytest.raises(stoker.Stopped):
        fit(tmp_path, stop_after="5 steps")
    with pytest.raises(stoker.Stopped):
        fit(tmp_path, absolutes, changed_code=True, stop_after="5 steps")
    with pytest.raises(InputError, match="code has changed"):
        fit(tmp_path)
    fit(tmp_path, absolutes)
    assert summary(tmp_path)["status"] == "finished"


@pytest.mark.parametrize("derived", [False, True])
def test_an_edit_to_any_stage_of_a_finished_run_is_noticed(tmp_path, derived):
    def stage(name, loss):
        return Stage(name, (lambda model: Task(ROWS, loss)) if derived else Task(ROWS, loss), 50, 16)

    same = [stage("second", squares), stage("third", squares)]
    fit(tmp_path, later=same)
    fit(tmp_path, later=same)
    for name, loss, later in (
        ("first", absolutes, same),
        ("second", squares, [stage("second", absolutes), same[1]]),
        ("third", squares, [same[0], stage("third", absolutes)]),
    ):
        with pytest.raises(InputError, match=f'stage "{name}"'):
            fit(tmp_path, loss, later=later)


def test_a_finished_run_without_checkpoints_is_checked_by_its_validation_loss(tmp_path):
    fit(tmp_path)
    shutil.rmtree(tmp_path / "checkpoints")
    assert_identical(fit(tmp_path), tmp_path)
    with pytest.raises(InputError, match="validation loss"):
        fit(tmp_path, activation=nn.ReLU)


def test_a_failed_run_resumes_with_a_fix_that_changes_the_loss(tmp_path):
    calls = iter(range(10))

    def buggy(model, batch):
        return Mean(absolutes(model, batch).total + 0 * next(calls), len(batch))

    with pytest.raises(StopIteration):
        fit(tmp_path, buggy)
    with pytest.warns(StokerWarning, match="taken for the fix"):
        fit(tmp_path)
    assert events(tmp_path, "resume")[0]["step"] > 0
    fit(tmp_path)


@pytest.mark.filterwarnings("ignore::stoker.StokerWarning")
@pytest.mark.parametrize("layout", [{"precision": "bf16"}, {"micro_batch": 3}], ids=str)
def test_other_rounding_and_other_dropout_masks_are_no_edit(tmp_path, layout):
    with pytest.raises(stoker.Stopped):
        fit(tmp_path, stop_after="25 steps")
    with pytest.raises(InputError, match="code has changed"):
        fit(tmp_path, absolutes, **layout)
    fit(tmp_path, **layout)
    assert summary(tmp_path)["status"] == "finished"


def test_noise_from_a_generator_of_the_users_own_is_no_edit(tmp_path):
    own = torch.Generator().manual_seed(0)

    def noisy(model, batch):
        return squares(model, batch + torch.randn(batch.shape, generator=own) / 10)

    with pytest.raises(stoker.Stopped):
        fit(tmp_path, noisy, stop_after="5 steps")
    fit(tmp_path, noisy)
    assert summary(tmp_path)["status"] == "finished"


@pytest.mark.parametrize("shard", [False, True], ids=["ddp", "fsdp2"])
def test_all_ranks_refuse_an_edit(tmp_path, shard):
    toy = Toy(steps=(6,)).but(shard=shard)
    assert on_ranks(2, toy.but(stop_after="3 steps").fit, tmp_path)[0] == [75, 75]
    codes, output = on_ranks(2, toy.but(dropout=0.6).fit, tmp_path)
    assert (codes, "code has changed" in output) == ([2, 2], True)
