"""SIGKILL, alone and among other faults."""

import itertools
import os
import random
import signal
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.processes import Process, succeed
from support.toy import Toy, assert_identical, checkpoints, events, flip_a_bit, history

from stoker import Guard, Optim, Select

pytestmark = pytest.mark.filterwarnings("ignore::stoker.StokerWarning")


@pytest.mark.parametrize("workers", [0, 2])
def test_resume_after_random_kills_gives_identical_weights_and_a_whole_log(tmp_path, workers):
    toy = Toy(steps=(60, 10), rows=50, select=Select("loss")).but(checkpoint_every=3)
    run, chance, kills = tmp_path / "killed", random.Random(workers), 0
    while kills < 8:
        saved = checkpoints(run)
        process = Process(toy.but(workers=workers, pause=0.01).fit, run)
        process.until(lambda: checkpoints(run) != saved or not process.alive)  # noqa: B023
        time.sleep(chance.uniform(0, 0.04))
        if process.kill() == 0:
            break
        kills += 1
        assert all(event["step"] >= 0 for event in events(run))  # every line parses
    assert kills >= 3
    succeed(toy.fit, run)
    assert_identical(run, toy.fit(tmp_path / "straight"))
    assert history(run) == history(tmp_path / "straight")


def fit_and_die_at_disk_call(toy, run, number):
    """Die just before the process's `number`th call that syncs, renames or deletes."""
    calls = itertools.count(1)

    def fatal(function):
        def call(*arguments, **options):
            if next(calls) == number:
                os.kill(os.getpid(), signal.SIGKILL)
            return function(*arguments, **options)

        return call

    for name in ("fsync", "rename", "replace", "unlink", "rmdir"):
        setattr(os, name, fatal(getattr(os, name)))
    toy.fit(run)


def test_a_kill_at_every_point_inside_every_save_loses_nothing(tmp_path):
    toy = Toy(steps=(2, 1), val_rows=2, batch_size=2, select=Select("loss"), eval_every=1).but(keep=2)
    straight = toy.fit(tmp_path / "straight")
    for number in itertools.count(1):
        run = tmp_path / str(number)
        process = Process(fit_and_die_at_disk_call, toy, run, number)
        if process.wait() == 0:
            break
        assert process.wait() == -signal.SIGKILL, process.output
        assert_identical(toy.fit(run), straight)
        assert_identical(run, straight)
        assert history(run) == history(tmp_path / "straight")
        assert list(run.rglob("*.partial")) == []
    assert number > 50


def fit_and_die_at_event(toy, run, number, signal_number):
    seen = itertools.count(1)
    toy.fit(run, on_event=lambda _: next(seen) == number and os.kill(os.getpid(), signal_number))


def stretches(longest):
    stretch = st.builds(lambda at, count: range(at, at + count), st.integers(1, 58), st.integers(1, longest))
    return st.lists(stretch, max_size=2).map(lambda found: tuple(s for r in found for s in r if s <= 60))


@settings(max_examples=5)
@given(
    nan_loss=stretches(7),
    nan_gradient=stretches(3),
    spike=stretches(6),
    most_rows=st.sampled_from([None, 2]),
    zclip=st.booleans(),
    interruptions=st.lists(
        st.tuples(
            st.integers(1, 45),
            st.sampled_from([signal.SIGKILL, signal.SIGKILL, signal.SIGTERM]),
            st.sampled_from([None, 1, 7]),
            st.booleans(),
        ),
        min_size=1,
        max_size=3,
    ),
)
def test_any_mix_of_faults_ends_identical_to_the_same_run_left_alone(
    tmp_path_factory, nan_loss, nan_gradient, spike, most_rows, zclip, interruptions
):
    folder = tmp_path_factory.mktemp("mix")
    toy = Toy(
        steps=(60, 3),
        optim=Optim(lr=0.02, zclip=zclip),
        guard=Guard(spike_steps=4, anchor_every=8, rollbacks=8),
        select=Select("loss"),
        eval_every=10,
    ).but(nan_loss=nan_loss, nan_gradient=nan_gradient, spike=spike, most_rows=most_rows)
    run = folder / "troubled"
    for event, signal_number, checkpoint_every, damage in interruptions:
        started = toy.but(checkpoint_every=checkpoint_every)
        process = Process(fit_and_die_at_event, started, run, event, signal_number)
        assert process.wait() in (0, -signal.SIGKILL, 128 + signal.SIGTERM), process.output
        if damage and len(checkpoints(run)) > 2:
            flip_a_bit(checkpoints(run)[-1] / "model.safetensors")
    toy.fit(run)
    assert_identical(run, toy.fit(folder / "alone"))
    assert history(run) == history(folder / "alone")
