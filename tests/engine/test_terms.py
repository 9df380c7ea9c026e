"""A loss that sees its step and logs terms."""

import dataclasses
import shutil

import pytest
from support.plain import BATCH_SIZE, ROWS, STEPS, batches, fit, network, squares
from support.processes import on_ranks
from support.toy import events

import stoker
from stoker import InputError, Mean, Runtime, Stage, Task
from stoker.explain.findings import Trial, splitting
from stoker.runs import trackers


def annealed(model, batch, step):
    large = batch[batch > 2]  # which some micro-batches and ranks lack
    if len(large):
        step.log("large", Mean(large.sum(), len(large)))
    step.log("progress", Mean(step.index / step.total, 1))
    mean = squares(model, batch)
    return Mean(mean.total * (2 - step.index / step.total), mean.weight)


STAGE = Stage("main", Task(ROWS, annealed, ROWS), STEPS, BATCH_SIZE, eval_every=6)


def run(out):
    fit(network(), STAGE, out, micro_batch=3)


@pytest.mark.parametrize("ranks", [1, 2])
def test_terms_are_those_of_the_whole_batch_and_reach_validation_and_the_report(tmp_path, ranks):
    codes, output = on_ranks(ranks, run, tmp_path)
    assert set(codes) == {0}, output
    logged = [event["terms"] for event in events(tmp_path, "train")]
    for index, (terms, batch) in enumerate(zip(logged, batches(), strict=False)):
        large = {"large": batch[batch > 2].mean().item()} if (batch > 2).any() else {}
        assert terms == pytest.approx({"progress": index / STEPS, **large})
    assert {len(terms) for terms in logged} == {1, 2}
    metrics = [event["metrics"] for event in events(tmp_path, "eval")]
    assert [own["progress"] for own in metrics] == pytest.approx([6 / STEPS, 11 / STEPS])
    assert metrics[0]["large"] == pytest.approx(ROWS[ROWS > 2].mean().item())
    assert "Training progress" in (tmp_path / "report.html").read_text()
    assert trackers._numbers(events(tmp_path, "train")[6])["main/terms/progress"] == 0.5


def test_a_loss_that_reads_its_step_is_no_edit_when_lengthened_tidied_or_replayed(tmp_path):
    run(tmp_path)
    longer = dataclasses.replace(STAGE, steps=20)
    with pytest.raises(stoker.Stopped):
        runtime = Runtime("cpu", "fp32", micro_batch=3, stop_after="2 steps")
        stoker.fit(network(), longer, tmp_path, extend=True, runtime=runtime)
    fit(network(), longer, tmp_path, micro_batch=3)
    assert stoker.replay(tmp_path, 16, model=network(), stages=longer).exact
    shutil.rmtree(tmp_path / "checkpoints")
    fit(network(), longer, tmp_path, micro_batch=3)


def test_a_third_parameter_with_a_default_is_left_alone(tmp_path):
    seen = set()
    task = Task(ROWS, lambda model, batch, step="mine": seen.add(step) or squares(model, batch))
    fit(network(), Stage("main", task, 2), tmp_path)
    assert seen == {"mine"}


def test_a_term_that_is_no_mean_is_refused(tmp_path):
    task = Task(ROWS, lambda model, batch, step: step.log("kl", batch.mean()))
    with pytest.raises(InputError, match=r"a Mean\(total, weight\)"):
        fit(network(), Stage("main", task, 2), tmp_path)


@pytest.mark.parametrize("pools", [True, False])
def test_check_points_out_a_loss_that_pools(pools):
    task = Task(ROWS, lambda *both: squares(*both) + squares(*both) if pools else squares(*both))
    found = splitting(Trial(network(), Stage("main", task, 2), {"": task}, Runtime("cpu")), task)
    assert (found.passed, "Mean + Mean" in found.message) == (True, pools)
