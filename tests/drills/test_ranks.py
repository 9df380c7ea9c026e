"""Two gloo processes."""

import datetime
import functools
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.processes import on_ranks
from support.torchrun import torchrun
from support.toy import Toy, assert_identical, checkpoints, events, history, largest_difference, summary
from torch import nn

import stoker
from stoker import Mean, Optim, Runtime, Select, Stage, Task
from stoker.engine.hardware import ranks
from stoker.nn.transformer import Block

pytestmark = pytest.mark.filterwarnings("ignore::stoker.StokerWarning")
both_ways = pytest.mark.parametrize("shard", [False, True], ids=["ddp", "fsdp2"])

# 19 rows in batches of 6 leave the second rank with no row in each epoch's last step.
PLAIN = Toy(steps=(10,), rows=19, val_rows=5, dropout=0, buffers=False, select=Select("loss"))


def two_ranks(toy, run, expected=0):
    codes, output = on_ranks(2, toy.fit, run)
    assert codes == [expected] * 2, output
    return output


@both_ways
@pytest.mark.parametrize("kind", ["adamw", "sgd", "muon"])
def test_one_and_two_ranks_agree_with_an_unused_head_and_a_rank_without_rows(
    tmp_path, shard, kind, monkeypatch
):
    toy = PLAIN.but(optim=Optim(lr=0.01, kind=kind), micro_batch=2, shard=shard)
    two_ranks(toy, tmp_path / "two")
    alone = toy.fit(tmp_path / "one")
    # Muon's orthogonalisation may run in bf16, which magnifies a difference in the last bit.
    assert largest_difference(tmp_path / "two", alone) < (2e-3 if kind == "muon" else 1e-5)
    assert torch.equal(stoker.read_weights(tmp_path / "two")["unused.weight"], toy.model().unused.weight)
    if kind != "muon":
        assert summary(tmp_path / "two")["metrics"] == pytest.approx(
            summary(tmp_path / "one")["metrics"], 1e-4
        )


@both_ways
@pytest.mark.parametrize(("first", "second"), [(2, 1), (1, 2), (2, 3)])
def test_a_run_resumes_on_another_number_of_ranks(tmp_path, shard, first, second):
    toy = PLAIN.but(shard=shard)
    assert on_ranks(first, toy.but(stop_after="5 steps").fit, tmp_path / "run")[0] == [75] * first
    assert len(list(checkpoints(tmp_path / "run")[-1].glob("model*"))) == (first if shard else 1)
    codes, output = on_ranks(second, toy.fit, tmp_path / "run")
    assert codes == [0] * second, output
    assert "numbers may now differ" in output
    assert largest_difference(tmp_path / "run", PLAIN.fit(tmp_path / "alone")) < 1e-5


@pytest.mark.parametrize(("shard", "place"), [(False, "train"), (True, "train"), (True, "eval")])
def test_a_signal_to_one_rank_stops_both_and_the_resume_is_exact(tmp_path, shard, place):
    toy = Toy(steps=(12, 4), select=Select("loss")).but(shard=shard)
    two_ranks(toy.but(signal_at=(place, 6, signal.SIGTERM), signalled_rank=1), tmp_path / "run", expected=143)
    assert summary(tmp_path / "run")["steps"] == (6 if place == "train" else 0)
    two_ranks(toy, tmp_path / "run")
    two_ranks(toy, tmp_path / "straight")
    assert_identical(tmp_path / "run", tmp_path / "straight")
    assert history(tmp_path / "run") == history(tmp_path / "straight")


@both_ways
def test_nans_on_one_rank_give_the_verdicts_of_a_single_process(tmp_path, shard):
    toy = Toy(steps=(40,), dropout=0, buffers=False, nan_gradient=(3,), nan_loss=tuple(range(25, 30)))
    two_ranks(toy.but(shard=shard), tmp_path / "two")
    assert largest_difference(tmp_path / "two", toy.fit(tmp_path / "one")) < 1e-5
    assert len(events(tmp_path / "two", "rollback")) == 1
    assert [row[:3] for row in history(tmp_path / "two")] == [row[:3] for row in history(tmp_path / "one")]


def count_validation_rows(run, batch_size, shard):
    task = Task(
        torch.ones(4, 1),
        lambda model, batch: Mean(model(batch).sum(), len(batch)),
        val=10.0 ** torch.arange(5)[:, None],
        score=lambda model, batch: {"rows": batch},
        summarize=lambda outputs: {"sum": outputs["rows"].sum()},
    )
    stage = Stage("main", task, 1, batch_size)
    result = stoker.fit(nn.Linear(1, 1), [stage], run, runtime=Runtime("cpu", "fp32", shard=shard))
    assert result.metrics["sum"] == 11111


@both_ways
@pytest.mark.parametrize("batch_size", [2, 8])
def test_five_validation_rows_on_two_ranks_count_once_each(tmp_path, batch_size, shard):
    codes, output = on_ranks(2, count_validation_rows, tmp_path, batch_size, shard)
    assert codes == [0, 0], output


def fit_from_own_seed(run, shard):
    torch.manual_seed(int(os.environ.get("RANK", 0)))
    model = nn.Sequential(Block(8, heads=2, sigma_reparam=True), nn.Linear(8, 1))
    rows = torch.randn(12, 3, 8, generator=torch.Generator().manual_seed(0))
    task = Task(rows, lambda model, batch: Mean(model(batch).square().sum(), len(batch)))
    stage = Stage("main", task, 5, 4, Optim(lr=0.01, kind="sgd"))
    stoker.fit(model, [stage], run, runtime=Runtime("cpu", "fp32", shard=shard))
    assert_identical(model, run)


@both_ways
def test_every_rank_ends_with_the_result_however_its_model_was_seeded(tmp_path, shard):
    codes, output = on_ranks(2, fit_from_own_seed, tmp_path / "two", shard)
    assert codes == [0, 0], output
    fit_from_own_seed(tmp_path / "one", shard)
    assert largest_difference(tmp_path / "two", tmp_path / "one") < 1e-5


def test_out_of_memory_on_ranks_exits_resumably_with_the_advice(tmp_path):
    toy = Toy(batch_size=8, most_rows=2)
    assert "--micro-batch 2" in two_ranks(toy, tmp_path, expected=1)
    two_ranks(toy.but(micro_batch=2), tmp_path)
    assert summary(tmp_path)["steps"] == 12


@both_ways
def test_a_row_that_raises_on_one_rank_ends_both(tmp_path, shard):
    row = Toy().rows_of(7)[1]
    assert f"Reading row {row}" in two_ranks(Toy(raising=row).but(shard=shard), tmp_path, expected=1)
    two_ranks(Toy().but(shard=shard), tmp_path)
    assert summary(tmp_path)["steps"] == 12


def test_a_refusal_reaches_every_rank(tmp_path):
    Toy().fit(tmp_path)
    assert two_ranks(Toy(width=4), tmp_path, expected=2).count("started differently") == 2


def fit_within_a_budget(run):
    toy = Toy(rows=30)
    stage = Stage("main", toy.stages()[0].task, batch_size=6)
    stoker.fit(toy.model(), [stage], run, budget=1.0, runtime=toy.runtime)


def test_ranks_agree_on_the_plan_for_a_time_budget(tmp_path):
    codes, output = on_ranks(2, fit_within_a_budget, tmp_path)
    assert codes == [0, 0], output


SCRIPT = """
import os, pathlib, signal, sys, time
import stoker
from support.toy import Toy
run, mark = pathlib.Path(sys.argv[1]), pathlib.Path(sys.argv[2], os.environ["RANK"])
dies = not mark.exists()
with mark.open("a") as file:
    file.write(os.environ["TORCHELASTIC_RESTART_COUNT"])
toy = Toy(signal_at=("train", 8, signal.SIGKILL) if dies else None, signalled_rank=1)
try:
    toy.but(checkpoint_every=3).fit(run)
except stoker.StokerError:
    time.sleep(600)  # as under NCCL, so that this node's agent sees no failure of its own
"""


def test_a_rank_killed_on_one_of_two_nodes_is_restarted_and_the_result_is_identical(tmp_path):
    script, marks = tmp_path / "script.py", tmp_path / "marks"
    script.write_text(SCRIPT)
    marks.mkdir()
    output = torchrun("--max-restarts", 1, script, tmp_path / "killed", marks, nodes=2)
    assert sorted(mark.read_text() for mark in marks.iterdir()) == ["00", "01"], output
    two_ranks(Toy(), tmp_path / "straight")
    assert len(events(tmp_path / "killed", "resume")) == 1
    assert_identical(tmp_path / "killed", tmp_path / "straight")
    assert history(tmp_path / "killed") == history(tmp_path / "straight")


def test_ranks_meet_after_a_start_that_only_some_of_them_reached():
    store = torch.distributed.HashStore()
    store.set_timeout(datetime.timedelta(seconds=30))

    def meet():
        with ThreadPoolExecutor(3) as pool:
            return set(pool.map(lambda rank: ranks._fresh_prefix(store, rank, 3), [2, 1, 0]))

    first = meet()
    store.set_timeout(datetime.timedelta(seconds=0.01))
    with pytest.raises(torch.distributed.DistStoreError):
        ranks._fresh_prefix(store, 1, 3)
    store.set_timeout(datetime.timedelta(seconds=30))
    second = meet()
    assert (len(first), len(second), len(first | second)) == (1, 1, 2)


def test_the_command_runs_under_torchrun_and_speaks_once(tmp_path):
    rows = [f"{number % 17},{'ab'[number % 17 > 8]}" for number in range(200)]
    (tmp_path / "rows.csv").write_text("\n".join(["size,label", *rows]))
    output = torchrun(
        "-m", "stoker", "train", "decide", tmp_path / "rows.csv", "--steps", 9, "--out", tmp_path / "run"
    )
    assert (output.count("95% interval)"), output.count("Numeric columns")) == (1, 1)
    assert events(tmp_path / "run", "start")[0]["ranks"] == 2


def prepare_slowly(marks):
    import time

    import numpy as np

    from stoker.inputs.cache import Entry, cached

    def build():
        (marks / os.environ["RANK"]).touch()
        time.sleep(0.3)
        return Entry({"values": np.arange(3)}, {})

    assert cached("numbers", "key", build).arrays["values"].tolist() == [0, 1, 2]


def test_data_is_prepared_once_for_all_ranks(tmp_path):
    assert on_ranks(2, functools.partial(prepare_slowly, tmp_path))[0] == [0, 0]
    assert len(list(tmp_path.iterdir())) == 1
