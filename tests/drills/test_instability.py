"""Steps that are not finite, spikes and rollbacks."""

import pytest
import torch
from safetensors.torch import load_file
from support.processes import Process, succeed
from support.toy import Sequences, Toy, checkpoints, collate, events, loss, summary
from torch import nn
from torch.utils.data import TensorDataset

import stoker
from stoker import Guard, Mean, Optim, Runtime, Stage, Task

pytestmark = pytest.mark.filterwarnings("ignore::stoker.StokerWarning")
STEADY = Optim(lr=0.02, schedule="constant", warmup=0)


def tensors_at(run, step):
    [folder] = [path for path in checkpoints(run) if path.name.endswith(f"step{step}")]
    return {**load_file(folder / "model.safetensors"), **load_file(folder / "optimizer.safetensors")}


def same(one, other):
    return all(torch.equal(one[name], other[name]) for name in one)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize(("fault", "part"), [("nan_loss", "loss"), ("nan_gradient", "gradient")])
def test_a_bad_step_touches_nothing_and_halves_the_rate_for_a_while(tmp_path, fault, part, precision):
    toy = Toy(steps=(30,), optim=STEADY, eval_every=100)
    toy = toy.but(**{fault: (5,)}, precision=precision, checkpoint_every=1, keep=100)
    assert "Skipped step 5" in succeed(toy.fit, tmp_path).output
    assert same(tensors_at(tmp_path, 4), tensors_at(tmp_path, 5))
    assert not same(tensors_at(tmp_path, 5), tensors_at(tmp_path, 6))
    [skip] = events(tmp_path, "skip")
    assert (skip["step"], skip["rows"], skip["reason"]) == (5, toy.rows_of(5), f"{part} is not finite")
    rates = {event["step"]: event["lr"] for event in events(tmp_path, "train")}
    assert (rates[4], rates[6], rates[30]) == (0.02, 0.01, 0.02)
    assert all(tensor.isfinite().all() for tensor in stoker.read_weights(tmp_path).values())


def test_a_bad_row_in_every_epoch_does_not_hold_the_rate_down(tmp_path):
    Toy(steps=(100,), optim=STEADY, nan_loss=tuple(range(5, 100, 7))).fit(tmp_path)
    assert min(event["lr"] for event in events(tmp_path, "train")) == 0.01


def test_without_the_guard_one_bad_step_ruins_the_weights(tmp_path):
    assert Toy(nan_loss=(5,), guard=None).fit(tmp_path).head.weight.isnan().all()


def test_batchnorm_statistics_survive_a_row_of_nan(tmp_path):
    rows = torch.randn(40, 3)
    rows[7] = torch.nan
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))
    task = Task(rows, lambda model, batch: Mean(model(batch).square().sum(), len(batch)))
    result = stoker.fit(model, [Stage("main", task, 10, 4)], tmp_path)
    assert (result.stages[0].skipped, model[1].num_batches_tracked) == (1, 9)
    assert model[1].running_var.isfinite().all()


def test_an_fp16_overflow_lowers_the_scale_and_skips_nothing(tmp_path):
    task = Task(torch.ones(8, 1), lambda model, batch: Mean(model(batch).float().sum() * 500, len(batch)))
    stage = Stage("main", task, 5, 8, STEADY)
    stoker.fit(nn.Linear(1, 1), [stage], tmp_path, runtime=Runtime("cpu", "fp16"))
    steps = events(tmp_path, "train", "skip")
    assert [(event["lr"], event["loss_scale"]) for event in steps] == [(0.02, 16)] * 5
    assert steps[0]["grad_norm"] == pytest.approx(500 * 2**0.5, rel=1e-2)


@pytest.mark.parametrize(("fault", "last"), [("nan_loss", 47), ("spike", 52)])
def test_lasting_trouble_rolls_back_passes_over_its_batches_and_goes_on(tmp_path, fault, last):
    succeed(Toy(steps=(80,)).but(**{fault: tuple(range(43, last + 1))}).fit, tmp_path)
    logged = events(tmp_path, "train", "skip", "rollback")
    [rollback] = events(tmp_path, "rollback")
    assert (rollback["step"], rollback["to_step"], rollback["passed_over"]) == (last, 40, [42, last])
    after = [event["step"] for event in logged[logged.index(rollback) :] if event["event"] == "train"]
    assert after == [41, *range(last + 1, 81)]
    assert summary(tmp_path)["status"] == "finished"


def test_a_short_spike_and_four_bad_steps_need_no_rollback(tmp_path):
    Toy(steps=(60,), spike=tuple(range(30, 36)), nan_loss=tuple(range(45, 49))).fit(tmp_path)
    assert events(tmp_path, "rollback") == []


def test_a_rollback_undoes_the_damage_of_one_finite_outlier(tmp_path):
    torch.manual_seed(0)
    x = torch.randn(1600, 4)
    y = x.sum(dim=1, keepdim=True)
    y[1000] = 1e9

    def error(model, batch):
        return Mean((model(batch[0]) - batch[1]).square().sum(), len(batch[0]))

    def final_error(name, guard):
        task = Task(TensorDataset(x, y), error, val=TensorDataset(x[:100], y[:100]))
        stage = Stage("main", task, 200, 8, Optim(lr=0.01, kind="sgd", clip=None), guard=guard)
        runtime = Runtime("cpu", "fp32")
        return stoker.fit(nn.Linear(4, 1), [stage], tmp_path / name, runtime=runtime).metrics["loss"]

    assert final_error("unguarded", None) > 1
    assert final_error("guarded", Guard()) < 1e-2


def test_after_three_rollbacks_without_progress_the_run_fails_with_its_last_good_weights(tmp_path):
    toy = Toy(steps=(100,), nan_loss=tuple(range(25, 101)))
    process = Process(toy.fit, tmp_path / "run")
    assert process.wait() == 1
    assert "after 3 rollbacks without progress" in process.output
    assert len(events(tmp_path / "run", "rollback")) == 3
    assert summary(tmp_path / "run")["status"] == "failed"
    (kept := toy.model()).load_state_dict(stoker.read_weights(tmp_path / "run"))
    batch = collate([Sequences(50)[index] for index in range(50)])
    assert loss(kept.eval(), batch).value < 0.9 * loss(toy.model().eval(), batch).value


def test_a_failed_run_resumes_once_its_cause_is_mended(tmp_path):
    with pytest.raises(stoker.StokerError):
        Toy(steps=(100,), nan_loss=tuple(range(25, 101))).fit(tmp_path / "run")
    Toy(steps=(100,)).fit(tmp_path / "run")
    logged = events(tmp_path / "run", "train", "skip", "resume")
    [resume] = events(tmp_path / "run", "resume")
    after = [(event["event"], event["step"]) for event in logged[logged.index(resume) + 1 :]]
    assert after == [("train", step) for step in range(resume["step"] + 1, 101)]


def test_a_last_step_that_overflows_the_weights_is_not_delivered(tmp_path):
    calls = []

    def loss(model, batch):
        calls.append(1)
        return Mean(model(batch).sum() * (1e18 if len(calls) == 3 else 1e-30), 1)

    optim = Optim(lr=1e30, kind="sgd", clip=None, schedule="constant", weight_decay=0)
    stage = Stage("main", Task(torch.ones(1, 1), loss), 3, optim=optim)
    stoker.fit(model := nn.Linear(1, 1), [stage], tmp_path, runtime=Runtime("cpu", "fp32"))
    assert len(events(tmp_path, "rollback")) == 1
    assert model.weight.isfinite().all()
