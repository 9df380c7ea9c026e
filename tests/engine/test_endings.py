"""A run that is cut short anywhere: what is saved, which error shows, and what the report says."""

import itertools
import os
import signal

import pytest
from support.pages import Page
from support.toy import Toy, assert_identical, events, history

import stoker
from stoker import Guard, Select
from stoker.report import fitting
from stoker.runs.tensors import HostTensors

pytestmark = pytest.mark.filterwarnings("ignore::stoker.StokerWarning")


def raising_at(number):
    counter = itertools.count(1)
    return lambda event: 1 / (next(counter) - number)


def test_an_exception_from_on_event_at_any_event_resumes_to_the_same_run(tmp_path, monkeypatch):
    monkeypatch.setattr(fitting, "write_report", lambda folder: None)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)  # which would take most of the time
    guard = Guard(bad_steps=2, anchor_every=2)
    toy = Toy((6, 1), val_rows=2, nan_loss=(4, 5), guard=guard, select=Select(), eval_every=3, most_rows=4)
    toy.fit(whole := tmp_path / "whole")
    assert {"out_of_memory", "rollback", "skip"} <= {event["event"] for event in events(whole)}
    for number in range(1, len(events(whole)) + 1):
        with pytest.raises(ZeroDivisionError):
            toy.fit(run := tmp_path / str(number), on_event=raising_at(number))
        toy.fit(run)
        assert_identical(run, whole)
        assert history(run) == history(whole)


def test_the_first_error_shows_when_a_dead_device_fails_the_save_too(tmp_path, monkeypatch):
    def dead(named):
        raise RuntimeError("CUDA error: device-side assert triggered")

    def on_event(event):
        if event["step"] == 2:
            monkeypatch.setattr(HostTensors, "of", dead)
            raise IndexError("the cause")

    with pytest.raises(IndexError, match="the cause"):
        Toy().fit(tmp_path, on_event=on_event)


@pytest.mark.parametrize("status", ["finished", "failed"])
def test_a_signal_during_the_report_changes_neither_it_nor_the_ending(tmp_path, monkeypatch, status):
    """torchrun sends one to the first rank as soon as another has failed."""
    write_report = fitting.write_report

    def signalled(folder):
        os.kill(os.getpid(), signal.SIGINT)
        write_report(folder)

    monkeypatch.setattr(fitting, "write_report", signalled)
    try:
        Toy(steps=(2,), raising=3 if status == "failed" else None).fit(tmp_path)
        ending = "finished"
    except (stoker.StokerError, KeyboardInterrupt) as error:
        ending = "failed" if isinstance(error, stoker.StokerError) else "interrupted"
    assert ending == status
    assert status in Page(tmp_path).texts["dd"]


def test_a_report_that_a_kill_left_out_of_date_is_written_again(tmp_path, monkeypatch):
    with pytest.raises(ZeroDivisionError):
        Toy(steps=(4,)).fit(tmp_path, on_event=raising_at(4))
    with monkeypatch.context() as killed:
        killed.setattr(fitting, "write_report", lambda folder: None)
        Toy(steps=(4,)).fit(tmp_path)
    assert "failed" in Page(tmp_path).texts["dd"]
    Toy(steps=(4,)).fit(tmp_path)
    assert "finished" in Page(tmp_path).texts["dd"]
