import json
import shutil

import pytest
import torch
import transformers
from support.commands import command, write_csv
from support.encoders import SIZES
from support.toy import Toy, assert_identical, checkpoints, events
from torch import nn

import stoker
from stoker import Guard, Mean, Optim, Stage, Task
from stoker.cli.explain import _format_replay
from stoker.runs.files import checksum

pytestmark = pytest.mark.filterwarnings("ignore::stoker.StokerWarning")


def replay(toy, run, step, **options):
    return stoker.replay(run, step, model=toy.model(), stages=toy.stages(), device="cpu", **options)


def contents(folder):
    return {path: checksum(path) for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def two_stages(tmp_path_factory):
    toy, run = Toy(steps=(12, 8)).but(checkpoint_every=5, keep=100), tmp_path_factory.mktemp("replay")
    toy.fit(run)
    return toy, run


@pytest.mark.parametrize(
    ("stage", "step", "since"), [("stage1", 1, 0), ("stage1", 9, 5), ("stage2", 1, 0), ("stage2", 8, 5)]
)
def test_a_step_comes_back_to_the_bit_and_the_run_stays_as_it_is(two_stages, stage, step, since):
    toy, run = two_stages
    before = contents(run)
    found = replay(toy, run, step, stage=stage)
    [logged] = [e for e in events(run, "train") if (e["stage"], e["step"]) == (stage, step)]
    assert (found.loss, found.grad_norm, found.exact) == (logged["loss"], logged["grad_norm"], True)
    assert found.checkpoint.endswith(f"{stage}-step{since}")
    assert found.fault is None
    assert contents(run) == before


def test_the_rows_own_losses_add_up_to_the_steps(tmp_path):
    toy = Toy(dropout=0)
    toy.fit(tmp_path)
    found = replay(toy, tmp_path, 7)
    assert sorted(row.index for row in found.rows) == sorted(toy.rows_of(7))
    assert [row.loss for row in found.rows] == sorted((row.loss for row in found.rows), reverse=True)
    total, weight = (sum(row.loss**power * row.weight for row in found.rows) for power in (1, 0))
    assert total / weight == pytest.approx(found.loss, rel=1e-5)


def test_a_step_whose_checkpoints_are_pruned_is_reached_from_the_start(two_stages, tmp_path):
    toy, run = two_stages[0], shutil.copytree(two_stages[1], tmp_path / "run")
    for path in checkpoints(run)[:-1]:
        shutil.rmtree(path)
    found = replay(toy, run, 3)
    assert (found.stage, found.checkpoint, found.exact) == ("stage2", None, True)
    trained = toy.fit(tmp_path / "again")
    with pytest.raises(stoker.InputError, match="does not begin again as it did"):
        stoker.replay(run, 3, stage="stage1", model=trained, stages=toy.stages(), device="cpu")
    assert_identical(trained, run)


def test_a_lengthened_run_is_replayed_or_says_why_it_differs(tmp_path):
    Toy(steps=(4,), rows=60).fit(tmp_path)
    (longer := Toy(steps=(8, 4), rows=60, extend=True).but(checkpoint_every=2, keep=50)).fit(tmp_path)
    assert replay(longer, tmp_path, 3).exact
    for path in checkpoints(tmp_path)[:-1]:
        shutil.rmtree(path)
    found = replay(longer, tmp_path, 7)
    assert (found.exact, "lengthened" in found.doubts[0]) == (False, True)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_model_of_transformers_is_traced(tmp_path, reentrant):
    def parts():
        torch.manual_seed(0)
        model = transformers.BertModel(transformers.BertConfig(vocab_size=9, **SIZES))
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})

        def loss(model, ids):
            return Mean((model(ids).pooler_output[:, 0] * (ids[:, 0] != 0)).abs().sqrt().sum(), len(ids))

        return {"model": model, "stages": Stage("main", Task(torch.arange(8).view(4, 2), loss), 2, 2)}

    stoker.fit(*parts().values(), tmp_path)
    found = stoker.replay(tmp_path, events(tmp_path, "skip")[0]["step"], **parts())
    assert (found.fault.module, found.fault.kind, found.rows[0].index) == (None, "gradient", 0)


def test_steps_before_and_after_a_rollback_come_back(tmp_path):
    toy = Toy(steps=(20,), nan_loss=(8, 9), guard=Guard(bad_steps=2, anchor_every=4))
    toy.fit(tmp_path)
    assert events(tmp_path, "rollback")
    assert [replay(toy, tmp_path, step).exact for step in (6, 9, 11)] == [True] * 3
    assert replay(toy, tmp_path, 9).fault.module == "layers.0.0"


def test_the_step_that_ended_a_run_names_the_row_that_raises(tmp_path):
    ids = torch.arange(12) % 4
    ids[7] = 99

    def parts():
        torch.manual_seed(0)
        task = Task(ids, lambda model, x: Mean(model(x).square().sum(), len(x)), place=lambda i: f"at {i}")
        return {"model": nn.Embedding(4, 2), "stages": Stage("main", task, 4, 3)}

    with pytest.raises(IndexError):
        stoker.fit(*parts().values(), tmp_path)
    [error] = events(tmp_path, "error")
    assert error["step"] == len(events(tmp_path, "train")) + 1
    found = stoker.replay(tmp_path, error["step"], **parts())
    assert (found.exact, found.error) == (True, "IndexError: index out of range in self")
    assert [(row.place == "at 7", bool(row.error)) for row in found.rows] == [(1, 1), (0, 0), (0, 0)]
    assert "at 7 alone raises IndexError" in _format_replay(found, 5)


def test_a_resume_takes_the_error_out_of_the_log(tmp_path):
    with pytest.raises(stoker.StokerError, match="no such picture"):
        Toy(raising=Toy().rows_of(5)[0]).fit(tmp_path)
    assert [error["step"] for error in events(tmp_path, "error")] == [5]
    Toy().fit(tmp_path)
    assert events(tmp_path, "error") == []


class Root(nn.Module):
    def forward(self, values):
        return values.abs().sqrt()


@pytest.mark.parametrize(
    ("value", "module", "kind", "detail"),
    [(0.0, "1", "gradient", "SqrtBackward"), (torch.inf, "0", "output", "nor is its input")],
)
def test_the_bad_row_comes_first_and_the_first_module_is_named(tmp_path, value, module, kind, detail):
    rows = torch.arange(1.0, 25).view(12, 2)
    rows[5] = value

    def parts():
        torch.manual_seed(0)
        task = Task(rows, lambda model, x: Mean(model(x).square().sum(), len(x)), place=lambda i: f"at {i}")
        model = nn.Sequential(nn.Linear(2, 3, bias=False), Root(), nn.Linear(3, 1))
        return {"model": model, "stages": Stage("main", task, 3, 4, Optim(lr=0.01))}

    stoker.fit(*parts().values(), tmp_path)
    [skip] = events(tmp_path, "skip")
    found = stoker.replay(tmp_path, skip["step"], **parts())
    assert (found.exact, found.fault.module, found.fault.kind) == (True, module, kind)
    assert detail in found.fault.detail
    assert (found.rows[0].index, found.rows[0].place) == (5, "at 5")


def test_other_data_and_a_step_never_taken_are_refused(two_stages):
    toy, run = two_stages
    with pytest.raises(stoker.InputError, match="started differently"):
        replay(toy.but(salt=5), run, 2)
    with pytest.raises(stoker.InputError, match='1 to 12 of stage "stage1"; 1 to 8'):
        replay(toy, run, 13)
    assert "--script" in command("replay", run, "--step", 2, code=2).err


def test_a_script_is_replayed_with_its_own_arguments(tmp_path):
    Toy(nan_loss=(4,)).fit(tmp_path / "run")
    Toy(steps=(2,)).fit(tmp_path / "first")
    (tmp_path / "a.py").write_text(
        "import sys\nfrom support.toy import Toy\nprint('hello')\n"
        f"Toy(steps=(2,)).fit({str(tmp_path / 'first')!r})\n"
        "Toy(nan_loss=(4,)).fit(sys.argv[1])\n"
    )
    done = command(
        "replay", tmp_path / "run", "--step", 4, "--script", tmp_path / "a.py", "--", tmp_path / "b"
    )
    assert done.out.startswith('Step 4 of stage "stage1": loss nan')
    assert "skipped, as its loss is not finite, and the replay agrees" in done.out
    assert not (tmp_path / "b").exists()


def test_a_recipes_mislabelled_row_is_listed_first_with_its_line(tmp_path):
    rows = [[size, "large" if size > 60 else "small"] for size in [*range(30), *range(90, 120)]]
    rows[3][1] = "large"
    data = write_csv(tmp_path / "a.csv", ["size", "label"], rows)
    flags = ["--numeric", "size", "--val", data, "--steps", 12, "--batch-size", 60, "--lr", 0.003]
    command("train", "decide", data, *flags, "--out", tmp_path / "run")
    found = json.loads(command("replay", tmp_path / "run", "--step", 12, "--json").out)
    assert (found["exact"], found["rows"][0]["place"]) == (True, f"{data}, line 5")
