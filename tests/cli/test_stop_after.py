import time

import pytest
from support.commands import command
from support.tables import customers
from support.toy import Toy, summary

import stoker
from stoker.cli import train


@pytest.fixture
def wait_an_hour(monkeypatch):
    clock, waits = time.monotonic, []
    monkeypatch.setattr(time, "monotonic", lambda: clock() + 3600 * len(waits))
    return lambda *_: waits.append(1)


def test_the_time_before_training_counts_towards_a_commands_stop_after(tmp_path, monkeypatch, wait_an_hour):
    monkeypatch.setattr(train, "refuse_training_into_inputs", wait_an_hour)
    run, flags = tmp_path / "run", ["--stop-after", "50m"]
    command("train", "decide", customers(tmp_path / "a.csv", 80), "--steps", 9, "--out", run, *flags, code=75)
    command("resume", run, *flags, code=75)
    assert summary(run)["steps"] == 2
    Toy().but(stop_after="50m").fit(tmp_path / "own")  # a call of fit has its own allowance


def test_status_tells_the_steps_that_a_resume_would_keep(tmp_path):
    with pytest.raises(stoker.Stopped):
        Toy(steps=(5, 9)).but(stop_after="8 steps").fit(tmp_path)
    (tmp_path / "summary.json").unlink()  # as after a kill
    assert command("status", tmp_path, "--json").lines[0]["saved_steps"] == 8
