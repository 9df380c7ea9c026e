"""SIGTERM, SIGINT and SIGUSR1."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.processes import Process, succeed
from support.toy import Toy, assert_identical, checkpoints, events, history, summary

from stoker import Select

TOY = Toy(steps=(12, 4), select=Select("loss"))
SIGNALS = [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1]


@pytest.fixture(scope="module")
def straight(tmp_path_factory):
    TOY.fit(run := tmp_path_factory.mktemp("straight"))
    return run


@pytest.mark.parametrize("number", SIGNALS)
@pytest.mark.parametrize(("place", "steps"), [("train", 6), ("eval", 0), ("derive", 12)])
def test_a_signal_finishes_the_step_saves_and_loses_nothing(tmp_path, straight, number, place, steps):
    process = Process(TOY.but(signal_at=(place, 6, number)).fit, tmp_path)
    assert process.wait() == 128 + number, process.output
    assert "Traceback" not in process.output
    assert (summary(tmp_path)["status"], summary(tmp_path)["steps"]) == ("stopped", steps)
    succeed(TOY.fit, tmp_path)
    logged = events(tmp_path, "train", "resume")
    assert [event["event"] for event in logged].index("resume") == steps
    assert_identical(tmp_path, straight)
    assert history(tmp_path) == history(straight)


@pytest.mark.parametrize("number", SIGNALS)
def test_a_signal_to_the_whole_group_spares_the_workers_until_the_step_is_saved(tmp_path, straight, number):
    process = Process(TOY.but(workers=2, pause=0.2, checkpoint_every=1).fit, tmp_path)
    process.until(lambda: len(checkpoints(tmp_path)) > 1)
    os.killpg(process.pid, number)
    assert process.wait() == 128 + number, process.output
    assert process.output == ""
    with pytest.raises(ProcessLookupError):
        os.killpg(process.pid, 0)  # no worker is left
    succeed(TOY.fit, tmp_path)
    assert_identical(tmp_path, straight)


def test_a_second_ctrl_c_aborts_at_once(tmp_path, straight):
    process = Process(TOY.but(pause=1000).fit, tmp_path)
    process.until(lambda: checkpoints(tmp_path))
    time.sleep(0.5)
    os.kill(process.pid, signal.SIGINT)
    time.sleep(0.3)
    assert process.alive
    os.kill(process.pid, signal.SIGINT)
    assert process.wait() == 130
    succeed(TOY.fit, tmp_path)
    assert_identical(tmp_path, straight)


def test_fit_works_off_the_main_thread(tmp_path, straight):
    with ThreadPoolExecutor(1) as pool:
        assert_identical(pool.submit(TOY.fit, tmp_path).result(), straight)


def test_fit_restores_the_callers_handlers(tmp_path):
    before, during = [signal.getsignal(number) for number in SIGNALS], []
    TOY.fit(tmp_path, on_event=lambda _: during.append(signal.getsignal(signal.SIGTERM)))
    assert during[0] != before[0]
    assert [signal.getsignal(number) for number in SIGNALS] == before
