import threading
import time

import pytest
from support.toy import Toy, checkpoints

from stoker import Guard
from stoker.engine.parts import Anchor
from stoker.engine.safety.guard import anchor_due, usual_anchor_every
from stoker.engine.state import TrainState


@pytest.mark.parametrize(("writer_seconds", "saved"), [(0.0, [0, 6, 12, 18]), (0.5, [0, 10])])
def test_checkpoints_come_once_a_minute_unless_they_cost_too_much(
    tmp_path, monkeypatch, writer_seconds, saved
):
    now = [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    monkeypatch.setattr(time, "thread_time", lambda: writer_seconds)

    def ten_seconds_a_step(event):
        for thread in threading.enumerate():
            if thread.name == "stoker-checkpoint":
                thread.join()
        now[0] += 10 * (event["event"] == "train")

    Toy(steps=(19,), guard=None).but(keep=99).fit(tmp_path, on_event=ten_seconds_a_step)
    assert [int(path.name.rpartition("step")[2]) for path in checkpoints(tmp_path)][:-2] == saved


@pytest.mark.parametrize(
    ("steps", "parameters", "every"),
    [(100, 1000, 20), (4000, 1000, 800), (4000, 10**6, 200), (4000, 10**8, 400), (10**6, 10**9, 1000)],
)
def test_rollback_targets_lie_further_apart_in_a_long_stage_or_where_saving_costs(steps, parameters, every):
    def due(step):
        state = TrainState()
        state.stage.steps, state.position.step, state.rollbacks.anchors = steps, step, [Anchor(0, "first")]
        return anchor_due(Guard(), state, usual_anchor_every(steps, parameters, batch_size=32))

    assert (due(every - 1), due(every)) == (False, True)
