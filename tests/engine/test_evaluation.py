import dataclasses
import math

import pytest
import torch
from support import toy
from support.toy import Toy, assert_identical, events
from torch import nn

import stoker
from stoker import InputError, Mean, Optim, Runtime, Select, Stage, StokerWarning, Task

FP32 = Runtime(device="cpu", precision="fp32")
# The weight of `walker` is 0 at the start and grows by 1 a step, so it tells which step's weights came out.
WALK = Optim(lr=1, kind="sgd", momentum=0, weight_decay=0, clip=None, schedule="constant", warmup=0)


def walker():
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    return model


def walk(model, batch):
    return Mean(-model.weight.sum() * len(batch), len(batch))


def scripted(scores, select):
    def score(model, batch):
        return {"error": Mean(scores[round(model.weight.item())], 1)}

    task = Task([0.0], walk, val=[0.0], score=score)
    return Stage("main", task, len(scores) - 1, optim=WALK, select=select, eval_every=1)


@pytest.mark.parametrize(
    ("scores", "select", "steps", "kept"),
    [
        ([9, 5, 3, 4, 6], Select("error"), 4, 2),
        ([0, 5, 3, 4, 6], Select("error", mode="max"), 4, 4),
        ([0, 5, 3, 4, 6], Select("error"), 4, 0),
        ([0, 5, 3, 4, 6], Select("error", from_start=False), 4, 2),
        ([1, 5, 4, 3, 0], Select("error", patience=2), 4, 4),
        ([9, 5, 3, 4, 3, 1, 0], Select("error", patience=2), 4, 2),
        ([9, 5, 4.9, 4.8, 1, 0], Select("error", patience=2, min_gain=0.5), 3, 3),
        ([9, 5, 4.7, 4.4, 4.1, 1], Select("error", patience=2, min_gain=0.5), 5, 5),
        ([9, math.nan, 3, math.nan, 4], Select("error"), 4, 2),
    ],
)
@pytest.mark.parametrize("stop_after", [None, "1 step"])
def test_the_best_weights_come_out_and_patience_survives_restarts(
    tmp_path, scores, select, steps, kept, stop_after
):
    runtime, result = Runtime("cpu", "fp32", stop_after=stop_after), None
    for _ in range(steps):
        try:
            result = stoker.fit(model := walker(), [scripted(scores, select)], tmp_path, runtime=runtime)
        except stoker.Stopped:
            assert stop_after
    assert model.weight.item() == kept == result.stages[0].selected_step
    assert result.metrics["error"] == scores[kept]
    assert len(events(tmp_path, "train")) == steps
    assert result.stages[0].stopped_early == (steps < len(scores) - 1)
    assert_identical(tmp_path, model)


def test_an_added_stage_that_makes_things_worse_leaves_the_model_as_it_was(tmp_path):
    first = scripted([9, 5, 1], "error")
    worse = dataclasses.replace(scripted([9, 5, 1, 7, 8], "error"), name="worse", steps=2)
    stoker.fit(walker(), [first], tmp_path, runtime=Runtime("cpu", "fp32"))
    with pytest.warns(stoker.StokerWarning, match="never beat"):
        result = stoker.fit(walker(), [first, worse], tmp_path, runtime=Runtime("cpu", "fp32"), extend=True)
    assert (result.metrics["error"], stoker.read_weights(tmp_path / "model")["weight"].item()) == (1, 2)


@pytest.mark.parametrize(("select", "step"), [("error", 2), (None, 4)])
def test_the_weights_of_a_paused_run_are_the_selected_ones(tmp_path, select, step):
    runtime = Runtime("cpu", "fp32", stop_after="4 steps")
    with pytest.raises(stoker.Stopped):
        stoker.fit(walker(), [scripted([9, 5, 3, 4, 6, 7], select)], tmp_path, runtime=runtime)
    assert stoker.read_weights(tmp_path)["weight"].item() == step


@pytest.mark.parametrize("limits", [{}, {"micro_batch": 1}, {"micro_tokens": 12, "workers": 2}])
def test_validation_is_the_weighted_mean_over_the_whole_set(tmp_path, limits):
    model = Toy(noisy=False, val_rows=101).but(**limits).fit(tmp_path)
    whole = toy.collate([toy.Sequences(101, salt=1, noisy=False)[index] for index in range(101)])
    expected = {"loss": toy.loss(model, whole).value, "accuracy": toy.score(model, whole)["accuracy"].value}
    assert toy.summary(tmp_path)["metrics"] == pytest.approx(expected, rel=1e-5)


def test_summarize_sees_every_row_once(tmp_path):
    task = Task(
        [0.0],
        walk,
        val=list(range(75)),
        score=lambda model, batch: {"rows": batch},
        summarize=lambda outputs: {"median": outputs["rows"].median(), "count": len(outputs["rows"])},
    )
    result = stoker.fit(walker(), [Stage("main", task, 1, 8)], tmp_path)
    assert (result.metrics["median"], result.metrics["count"]) == (37, 75)


def test_a_mixture_reports_each_task_and_their_mean_by_share(tmp_path):
    def task(value, weight):
        return Task([0.0], walk, val=[0.0], score=lambda m, b: {"error": Mean(value, 1)}, weight=weight)

    result = stoker.fit(walker(), [Stage("main", {"a": task(1, 3), "b": task(5, 1)}, 4)], tmp_path)
    assert [result.metrics[name] for name in ("a/error", "b/error", "error")] == [1, 5, 2]
    assert sorted(event["task"] for event in events(tmp_path, "train")) == ["a", "a", "a", "b"]


def test_a_validation_set_of_no_weight_is_not_a_perfect_score(tmp_path):
    task = Task([0.0], walk, val=[0.0], score=lambda model, batch: {"loss": Mean(0.0, 0)})
    with pytest.warns(StokerWarning, match="validation loss at step 1 is not finite"):
        result = stoker.fit(walker(), [Stage("main", task, 1)], tmp_path)
    assert result.metrics["loss"] is None


def test_a_misspelt_metric_gets_a_suggestion(tmp_path):
    with pytest.raises(InputError, match='Did you mean "accuracy"'):
        Toy(select=Select("acuracy", mode="max")).fit(tmp_path)


def test_validation_runs_in_eval_mode_without_gradients(tmp_path):
    seen = set()

    def loss(model, batch):
        seen.add((batch.item(), model.training, torch.is_grad_enabled()))
        return walk(model, batch)

    stoker.fit(walker(), [Stage("main", Task([0], loss, val=[1]), 3, eval_every=1)], tmp_path, runtime=FP32)
    assert seen == {(0, True, True), (1, False, False)}
