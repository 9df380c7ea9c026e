"""Samples at each evaluation."""

import base64
import dataclasses

import numpy as np
import pytest
import torch
from PIL import Image
from support.pages import Page
from support.plain import BATCH_SIZE, ROWS, STEPS, assert_close, fit, fit_with_pauses, network, squares
from support.toy import events

from stoker import InputError, Mean, Optim, Stage, Task


def watch(model, step):
    images = model(torch.randn(5 * 3, 4)).view(5, 3, 4)
    return {"answer": f"<b>{step.index} of {step.total}</b>, {model.training}", "samples": images}


STAGE = Stage("main", Task(ROWS, squares), STEPS, BATCH_SIZE, Optim(average=0.5), eval_every=4, watch=watch)


def pixels(run, event):
    with Image.open(run / event["images"]["samples"]) as image:
        return np.array(image)


def test_samples_reach_the_report_and_tensorboard_once_each_and_change_no_weight(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    model = fit_with_pauses(network, STAGE, tmp_path / "run", track="tensorboard")
    assert_close(model, fit(network(), dataclasses.replace(STAGE, watch=None), tmp_path / "plain"), 0)
    watched, page = events(tmp_path / "run", "watch"), (tmp_path / "run" / "report.html").read_text()
    assert [event["texts"]["answer"] for event in watched] == [f"<b>{n} of 12</b>, False" for n in (4, 8, 12)]
    assert "&lt;b&gt;12 of 12" in page
    assert (
        base64.b64encode((tmp_path / "run" / watched[-1]["images"]["samples"]).read_bytes()).decode() in page
    )
    board = EventAccumulator(str(tmp_path / "run" / "tensorboard")).Reload()
    assert [image.step for image in board.Images("main/samples")] == [4, 8, 12]
    assert len(board.Tensors("main/answer/text_summary")) == 3


def test_the_report_shows_the_samples_of_the_weights_that_were_kept(tmp_path):
    scores = iter([9, 8, 7, 1, *[5] * 9])
    task = Task(ROWS, squares, ROWS[:1], score=lambda model, batch: {"loss": Mean(next(scores), 1)})
    fit(network(), dataclasses.replace(STAGE, task=task, select="loss", eval_every=1), tmp_path)
    shown = [text for text in Page(tmp_path).texts["figcaption"] if text.startswith("answer")]
    assert shown == [f"answer, step {step}" for step in (0, 3, 8, 12)]


def test_an_image_is_of_the_averaged_weights_in_a_grid(tmp_path):
    stage = dataclasses.replace(STAGE, watch=lambda model, step: {"samples": model(ROWS[:10]).view(5, 2, 4)})
    expected = ((fit(network(), stage, tmp_path)(ROWS[:10]).detach().view(5, 2, 4) + 1) / 2).clamp(0, 1) * 255
    grid = pixels(tmp_path, events(tmp_path, "watch")[-1])
    assert grid.shape == (2 + 2 + 2, 3 * 4 + 2 * 2) and not grid[2:4].any() and not grid[:, 4:6].any()
    assert np.array_equal(grid[4:, 6:10], expected[4].round().numpy())


@pytest.mark.parametrize(
    "samples",
    ["text", {"number": 3}, {"flat": torch.ones(3)}, {"photo": torch.ones(8, 8, 3)}],
    ids=["text", "number", "flat", "channels last"],
)
def test_what_is_no_text_or_image_is_refused(tmp_path, samples):
    with pytest.raises(InputError, match="watch"):
        fit(network(), dataclasses.replace(STAGE, watch=lambda model, step: samples), tmp_path)
