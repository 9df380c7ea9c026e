"""Frozen weights are written once, checked on a resume, and mended."""

import copy
import shutil

import pytest
import torch
from support import standin
from support.plain import BATCH_SIZE, ROWS, STEPS, assert_close, fit, fit_with_pauses, squares
from support.processes import on_ranks, succeed
from support.toy import checkpoints, events, flip_a_bit
from torch import nn

import stoker
from stoker import Mean, Optim, Stage, Task

WIDTH = 256


class Adapted(nn.Module):
    def __init__(self, seed=0, frozen=True):
        super().__init__()
        torch.manual_seed(seed)
        self.base = nn.Sequential(nn.Linear(4, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH))
        self.base.bfloat16().requires_grad_(not frozen)
        self.tied = self.base[0]
        torch.manual_seed(0)
        self.head = nn.Linear(WIDTH, 4)

    def forward(self, x):
        return self.head(self.base(x.bfloat16()).float())


def stage(loss=squares, **settings):
    return Stage("main", Task(ROWS, loss, ROWS[:8]), STEPS, BATCH_SIZE, Optim(0.01), **settings)


def pause(model, out, **settings):
    with pytest.raises(stoker.Stopped):
        fit(model, stage(**settings), out, stop_after="5 steps")


def size(folder):
    return sum(path.stat().st_size for path in folder.iterdir())


def versions(folder):
    return {path.name: path.stat().st_mtime_ns for path in folder.iterdir()}


@pytest.mark.parametrize("by_stage", [False, True])
def test_checkpoints_hold_what_trains_and_frozen_weights_are_not_written_again(tmp_path, by_stage):
    settings = {"select": "loss", "eval_every": 2} | ({"trains": "head"} if by_stage else {})
    straight = fit(Adapted(frozen=not by_stage), stage(**settings), tmp_path / "straight")
    pause(paused := Adapted(frozen=not by_stage), run := tmp_path / "run", **settings)
    written = versions(run / "frozen")
    assert len(written) == 1 + by_stage
    assert all(size(own) < 3 * 4 * (4 * WIDTH + 4) + 4000 for own in checkpoints(run))
    torch.testing.assert_close(stoker.read_weights(checkpoints(run)[-1]), paused.state_dict(), rtol=0, atol=0)
    assert_close(fit(Adapted(frozen=not by_stage), stage(**settings), run), straight, 0)
    assert versions(run / "frozen") == written
    shutil.rmtree(run / "frozen")
    torch.testing.assert_close(stoker.read_weights(run / "model"), straight.state_dict(), rtol=0, atol=0)


def test_a_changed_base_is_refused_by_name_and_the_way_out_works(tmp_path):
    straight = fit(Adapted(), stage(), tmp_path / "straight")
    pause(Adapted(), run := tmp_path / "run")
    (changed := Adapted()).base[2].weight.view(torch.int16)[7, 7] ^= 1
    with pytest.raises(stoker.InputError, match=r"another base model.* 1 of 6 .*base\.2\.weight"):
        fit(changed, stage(), run)
    changed.load_state_dict(stoker.read_weights(run))
    assert_close(fit(changed, stage(), run), straight, 0)
    with pytest.raises(stoker.InputError, match="another base model"):
        fit(Adapted(seed=1), stage(), run)


def test_frozen_weights_that_are_no_base_are_restored_from_the_run(tmp_path):
    def mostly_trained(seed):
        (model := Adapted(seed, frozen=False)).tied.requires_grad_(False)
        return model

    def init(model):
        model.load_state_dict(Adapted().state_dict())

    seeds = iter(range(100))
    straight = fit(mostly_trained(0), stage(), tmp_path / "straight")
    assert_close(fit_with_pauses(lambda: mostly_trained(next(seeds)), stage(), tmp_path / "a"), straight, 0)
    with pytest.raises(stoker.Stopped):
        runtime = stoker.Runtime("cpu", "fp32", stop_after="5 steps")
        stoker.fit(Adapted(1), stage(), tmp_path / "b", init=init, runtime=runtime)
    assert_close(fit(Adapted(2), stage(), tmp_path / "b"), fit(Adapted(), stage(), tmp_path / "c"), 0)


@pytest.mark.parametrize("harm", [flip_a_bit, lambda path: path.unlink()])
@pytest.mark.parametrize("by_stage", [False, True])
def test_a_damaged_file_of_frozen_weights_is_mended(tmp_path, harm, by_stage):
    settings = {"trains": "head"} if by_stage else {}
    straight = fit(Adapted(frozen=not by_stage), stage(**settings), tmp_path / "straight")
    pause(Adapted(frozen=not by_stage), run := tmp_path / "run", **settings)
    before = copy.deepcopy(stoker.read_weights(run))  # which maps the files
    harm(first := min((run / "frozen").iterdir()))
    if by_stage:  # which has a second copy
        torch.testing.assert_close(stoker.read_weights(run), before, rtol=0, atol=0)
    else:
        with pytest.raises(stoker.StokerError, match=first.name):
            stoker.read_weights(checkpoints(run)[-1])
    assert_close(fit(Adapted(int(by_stage), frozen=not by_stage), stage(**settings), run), straight, 0)
    assert [event["step"] for event in events(run, "resume")] == [5]


class Drifting(Adapted):
    def __init__(self):
        super().__init__()
        self.follower = copy.deepcopy(self.head).requires_grad_(False)

    def after_update(self):  # through .data, which torch's version counter does not see
        self.follower.weight.data.lerp_(self.head.weight.data, 0.3)

    def forward(self, x):
        return super().forward(x) + self.follower.weight.sum()


@pytest.mark.filterwarnings("ignore::stoker.errors.StokerWarning")
def test_a_frozen_weight_that_changes_is_resumed_and_rolled_back(tmp_path):
    def poisoned(model, batch, step):
        mean = squares(model, batch)
        return Mean(mean.total * (torch.nan if 6 <= step.index < 9 and model.training else 1), mean.weight)

    guarded = stage(poisoned, guard=stoker.Guard(bad_steps=3))
    straight = fit(Drifting(), guarded, tmp_path / "straight")
    assert events(tmp_path / "straight", "rollback")
    assert_close(fit_with_pauses(Drifting, guarded, tmp_path / "run"), straight, 0)
    assert len(versions(tmp_path / "run" / "frozen")) == 1
    torch.testing.assert_close(stoker.read_weights(tmp_path / "run"), straight.state_dict(), rtol=0, atol=0)


def resumed_elsewhere(out, device, shards):
    standin.install()
    for shard in shards:
        runtime = {"device": device, "shard": shard}
        straight = fit(Drifting(), stage(), out / f"straight{shard}", **runtime)
        resumed = fit_with_pauses(Drifting, stage(), out / f"run{shard}", **runtime)
        assert_close(resumed.cpu(), straight.cpu(), 0)
        assert size(checkpoints(out / f"run{shard}")[-1]) < WIDTH * WIDTH
        torch.testing.assert_close(stoker.read_weights(out / f"run{shard}"), straight.state_dict())
        with pytest.raises(stoker.InputError, match="another base model"):
            (changed := Drifting()).base[2].bias.add_(1)
            fit(changed, stage(), out / f"run{shard}", **runtime)


def test_frozen_weights_on_two_ranks_with_and_without_shards(tmp_path):
    codes, output = on_ranks(2, resumed_elsewhere, tmp_path, "cpu", [False, True])
    assert codes == [0, 0], output


def test_frozen_weights_on_the_stand_in_device(tmp_path):
    succeed(resumed_elsewhere, tmp_path, standin.NAME, [False])


def test_a_peft_model_leaves_an_adapter_that_peft_loads(tmp_path):
    import peft

    def base():
        model = Adapted(frozen=False)
        del model.tied
        torch.seed()  # a new head is seldom seeded
        model.head.reset_parameters()
        return model

    def adapted():
        model = peft.get_peft_model(
            base(), peft.LoraConfig(r=2, target_modules=["2"], modules_to_save=["head"])
        )
        model.base[0].bias.requires_grad_(True)
        return model

    model = fit_with_pauses(adapted, stage(), run := tmp_path / "run")
    assert not torch.equal(model.base[0].bias, base().base[0].bias)
    assert size(run / "model") < WIDTH * WIDTH
    assert torch.equal(peft.PeftModel.from_pretrained(base(), run / "model")(ROWS), model(ROWS))
    torch.testing.assert_close(stoker.read_weights(run / "model"), model.state_dict(), rtol=0, atol=0)
    shutil.rmtree(run / "checkpoints")
    shutil.rmtree(run / "frozen")
    assert_close(fit(adapted(), stage(), run), model, 0)
    (changed := adapted()).base[0].weight.add_(1)
    with pytest.raises(stoker.InputError, match="another base model"):
        fit(changed, stage(), run)
