import random
import shutil
import time

import numpy as np
import pytest
import torch
from support import toy
from support.toy import Toy, assert_identical, events, largest_difference, summary
from torch import nn
from torch.utils.data import DataLoader

import stoker
from stoker import Budget, InputError, Mean, Optim, Runtime, Select, Stage, Task


def squares(model, batch):
    return Mean(model(batch).square().sum(), len(batch))


def task(rows=10, **options):
    return Task(torch.linspace(0, 1, rows)[:, None], squares, **options)


def test_frozen_parts_keep_their_weights_and_are_in_eval_mode(tmp_path):
    model = nn.Sequential(nn.Linear(1, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 1))
    before, modes = {name: t.clone() for name, t in model.state_dict().items()}, set()
    model.register_forward_hook(lambda *_: modes.add(tuple(part.training for part in model)))
    stoker.fit(model, [Stage("main", task(), 4, trains="3")], tmp_path, runtime=Runtime("cpu"))
    changed = {name for name, tensor in model.state_dict().items() if not torch.equal(tensor, before[name])}
    assert changed == {"3.weight", "3.bias"}
    assert modes == {(False, False, False, True)}
    assert all(parameter.requires_grad for parameter in model.parameters())


def test_a_stage_derives_its_data_from_the_selected_weights_before_it(tmp_path):
    first, seen = Toy(select=Select("loss", mode="max")), []

    def derive(model):
        seen.append(model.head.weight.clone())
        return first.stages()[0].task

    stoker.fit(first.model(), [*first.stages(), Stage("next", derive, 2)], tmp_path, runtime=first.runtime)
    assert torch.equal(seen[0], first.fit(tmp_path / "alone").head.weight)


@pytest.mark.parametrize(("rows", "epochs", "steps"), [(10, 1, 3), (10, 2.5, 8), (3, 2, 2), (40, 0.3, 3)])
def test_epochs_count_the_last_short_batch(tmp_path, rows, epochs, steps):
    result = stoker.fit(nn.Linear(1, 1), [Stage("main", task(rows), epochs=epochs, batch_size=4)], tmp_path)
    assert result.stages[0].steps == steps


def test_a_budget_of_steps_is_divided_by_shares(tmp_path):
    stages = [Stage("a", task(), share=1), Stage("b", task(), share=3)]
    result = stoker.fit(nn.Linear(1, 1), stages, tmp_path, budget=Budget(steps=21))
    assert [stage.steps for stage in result.stages] == [5, 16]


def test_a_time_budget_is_planned_once_anneals_fully_and_its_trial_leaves_no_trace(tmp_path, monkeypatch):
    now = [0.0]

    def slow(model, batch):
        now[0] += 1
        return toy.loss(model, batch)

    def fit(out, steps=None, budget=None, **runtime):
        stage = Stage("main", Task(toy.Sequences(40), slow, collate=toy.collate), steps, 4)
        return stoker.fit(Toy().model(), [stage], out, budget=budget, runtime=Runtime(**runtime))

    for clock in ("monotonic", "perf_counter"):
        monkeypatch.setattr(time, clock, lambda: now.__setitem__(0, now[0] + 1e-6) or now[0])
    with pytest.raises(stoker.Stopped):
        fit(tmp_path / "timed", budget="100s", stop_after="30s")
    planned = fit(tmp_path / "timed", budget="100s").stages[0].steps
    assert 90 <= now[0] <= 100
    assert [event["steps"] for event in events(tmp_path / "timed", "stage")] == [planned, planned]
    assert events(tmp_path / "timed", "train")[-1]["lr"] < 1e-6
    fit(tmp_path / "counted", steps=planned)
    assert_identical(tmp_path / "timed", tmp_path / "counted")


def test_a_stage_keeps_some_time_when_preparing_it_took_the_budget(tmp_path, monkeypatch):
    now = [0.0]

    def taking(seconds, value):
        now[0] += seconds
        return value

    for clock in ("monotonic", "perf_counter"):
        monkeypatch.setattr(time, clock, lambda: taking(1e-6, now[0]))
    timed = Task(toy.Sequences(40), lambda *given: taking(1, toy.loss(*given)), collate=toy.collate)
    stages = [Stage("a", timed, batch_size=4), Stage("b", lambda model: taking(500, timed), batch_size=4)]
    with pytest.warns(stoker.StokerWarning, match='little of the budget to stage "b"'):
        result = stoker.fit(Toy().model(), stages, tmp_path, budget="100s")
    assert result.stages[1].steps == 12


def test_the_log_and_the_summary_hold_what_is_promised(tmp_path):
    seen = []
    model = Toy().but(price_per_hour=3600.0).fit(tmp_path, on_event=seen.append)
    assert events(tmp_path) == seen
    for event in events(tmp_path, "train"):
        positive = ("loss", "lr", "grad_norm", "rows_per_second", "tokens_per_second", "peak_memory_bytes")
        assert all(event[key] > 0 for key in positive)
        assert 0 <= event["data_wait"] <= 1
    found = summary(tmp_path)
    assert found["status"] == "finished"
    assert found["parameters"]["total"] == sum(parameter.numel() for parameter in model.parameters())
    assert found["cost"] == pytest.approx(found["seconds"], abs=0.01)


def test_fit_prints_nothing_and_gives_back_the_callers_generators(tmp_path, capfd):
    def draws(work):
        model = Toy().model()
        random.seed(1), np.random.seed(1), torch.manual_seed(1)
        work(model)
        return random.random(), np.random.rand(), torch.rand(()), torch.are_deterministic_algorithms_enabled()

    assert draws(lambda model: stoker.fit(model, Toy().stages(), tmp_path)) == draws(lambda model: None)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Stage("main", task(), steps=0), "would take no step"),
        (lambda: Stage("main", task(), epochs=0), "would take no step"),
        (lambda: Stage("main", task(0), steps=1), "no training rows"),
        (lambda: Stage("main", task(val=[]), steps=1), "validation set is empty"),
        (lambda: Stage("main", task(), steps=1, select="loss"), "no validation rows"),
        (lambda: Stage("main", task(), steps=1, epochs=1), "both steps and epochs"),
        (lambda: Stage("main", task()), "has no length"),
        (lambda: Stage("main", task(), 1, trains="wieght"), 'Did you mean "weight"'),
        (lambda: Stage("main", task(), 1, optim=Optim(rates={"bais": 1})), 'Did you mean "bias"'),
        (lambda: Stage("main", task(), 1, optim=Optim(kind="adam")), 'Did you mean "adamw"'),
        (lambda: Stage("main", task(), 1, optim=Optim(lr=float("nan"))), "lr must be a number"),
        (lambda: Stage("main", Task(DataLoader([1]), squares), 1), "not a loader"),
        (lambda: Stage("main", task(val=[1]), 1, select="quality"), 'Is a higher "quality" better'),
    ],
)
def test_a_stage_that_cannot_work_is_refused_before_a_folder_is_made(tmp_path, make, message):
    with pytest.raises(InputError, match=message):
        stoker.fit(nn.Linear(1, 1), [make()], tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_fp16_weights_are_refused(tmp_path):
    with pytest.raises(InputError, match=r"model\.float\(\)"):
        stoker.fit(nn.Linear(1, 1).half(), [Stage("main", task(), 1)], tmp_path)


@pytest.mark.parametrize(("flags", "precision"), [({"avx512_bf16": True}, "bf16"), ({"avx2": True}, "fp32")])
def test_auto_precision_is_bf16_only_on_a_cpu_with_the_instructions(monkeypatch, flags, precision):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: flags)
    assert stoker.Device.of(Runtime("cpu")).precision == precision


@pytest.mark.parametrize(("precision", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_mixed_precision_computes_in_16_bits_and_keeps_fp32_weights(tmp_path, precision, dtype):
    model, seen = nn.Linear(1, 1), set()
    model.register_forward_hook(lambda module, inputs, output: seen.add(output.dtype))
    stoker.fit(model, [Stage("main", task(), 2)], tmp_path, runtime=Runtime("cpu", precision))
    assert (seen, model.weight.dtype) == ({dtype}, torch.float32)


@pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs a C++ compiler")
def test_a_compiled_run_agrees_with_an_eager_one(tmp_path):
    for name in ("eager", "compiled"):
        torch.manual_seed(0)
        runtime = Runtime("cpu", "fp32", compile=name == "compiled")
        stoker.fit(nn.Linear(1, 3), [Stage("main", task(12), 6, 4)], tmp_path / name, runtime=runtime)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > 0
    assert largest_difference(tmp_path / "eager", tmp_path / "compiled") < 1e-6


@pytest.mark.parametrize("precision", ["fp32", "auto", "fp16"])
@pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.gpu), "mps"])
def test_resume_is_exact_on_an_accelerator(tmp_path, device, precision):
    if not torch.get_device_module(device).is_available():
        pytest.skip(f"no {device} device")
    run = Toy(steps=(9, 6), nan_loss=(3,)).but(device=device, precision=precision, workers=2)
    with pytest.warns(stoker.StokerWarning):
        run.but(stop_after="4 steps").fit_through_stops(tmp_path / "stopped")
        run.fit(tmp_path / "straight")
    assert_identical(tmp_path / "stopped", tmp_path / "straight")
