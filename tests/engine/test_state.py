"""One state of named parts, which every way of going back in a run uses."""

from dataclasses import dataclass, field

import numpy as np
import pytest
import torch
from support.toy import Toy, checkpoints, events
from torch import nn

from stoker.engine import run
from stoker.engine.parts import Part
from stoker.engine.state import TrainState
from stoker.engine.step import Stepper


@dataclass
class Updates(Part):
    """A part of a later version: the same count as a plain value and as a tensor."""

    count: int = 0
    tensor: torch.Tensor = field(default_factory=lambda: torch.zeros(()))

    def values(self):
        return {"count": self.count}

    def tensors(self):
        return {"count": self.tensor}

    def load(self, values, tensors):
        self.count, self.tensor = values["count"], tensors["count"].clone()


@pytest.mark.filterwarnings("ignore::stoker.StokerWarning")
def test_a_new_part_is_saved_resumed_rolled_back_and_pruned_with_no_further_code(tmp_path, monkeypatch):
    start_stage, update, seen = TrainState.start_stage, Stepper.update, []

    def with_part(state):
        start_stage(state)
        state.counted = Updates()

    def counting(stepper, gradients):
        lr, own = update(stepper, gradients), stepper.state.counted
        own.count, own.tensor = own.count + gradients.usable, own.tensor + gradients.usable
        seen.append((own.count, own.tensor.item(), stepper.state.position.updates))
        return lr

    monkeypatch.setattr(TrainState, "start_stage", with_part)
    monkeypatch.setattr(Stepper, "update", counting)
    Toy(steps=(32,), nan_loss=tuple(range(22, 27))).but(stop_after="7 steps").fit_through_stops(tmp_path)
    assert events(tmp_path, "rollback")
    assert len(events(tmp_path, "resume")) > 3
    assert all(count == tensor == updates for count, tensor, updates in seen)
    assert all((folder / "state.json").exists() for folder in (tmp_path / "checkpoints").iterdir())
    assert (checkpoints(tmp_path)[-1] / "counted.safetensors").exists()


def test_a_trial_is_undone_also_where_weights_are_tied():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model[1].weight, state = model[0].weight, TrainState(model)
    before = model[0].weight.clone()
    with state.undone(), torch.no_grad():
        model[0].weight += 1
        state.position.step = 5
    assert torch.equal(model[1].weight, before)
    assert state.position.step == 0


def test_a_snapshot_takes_numpy_numbers_as_a_checkpoint_does():
    state = TrainState()
    state.clipping.mean = np.float64(0.5)  # as from Optim(clip=np.float64(0.5), zclip=True)
    with state.undone():
        state.clipping.mean = 2.0
    assert state.clipping.mean == 0.5


def test_a_state_whose_update_raised_is_not_between_steps():
    state = TrainState()
    with state.updating():
        assert not state.is_between_steps
    assert state.is_between_steps
    with pytest.raises(ZeroDivisionError), state.updating():
        state.position.step = 1 // state.position.updates
    assert not state.is_between_steps


@pytest.mark.parametrize("reuse", [True, False])
def test_the_allocator_is_changed_only_with_reuse_memory(tmp_path, monkeypatch, reuse):
    calls, reusing = [], run.reusing_memory
    monkeypatch.setattr(run, "reusing_memory", lambda: calls.append("changed") or reusing())
    Toy(steps=(2,)).but(reuse_memory=reuse).fit(tmp_path)
    assert calls == ["changed"] * reuse
