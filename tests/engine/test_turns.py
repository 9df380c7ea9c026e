"""Tasks that take turns, each with its own part of the model and its own optimiser: a GAN."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F
from support import plain, standin
from support.plain import BATCH_SIZE, ROWS, assert_close, batches, fit, fit_with_pauses, network, plain_step
from support.processes import on_ranks, succeed
from support.toy import assert_identical, events, history, largest_difference
from torch import nn

import stoker
from stoker import InputError, Mean, Optim, Stage, Task
from stoker.engine.run import Call
from stoker.explain.checking import findings
from stoker.runs.folder import RunFolder

pytestmark = pytest.mark.filterwarnings("ignore::stoker.StokerWarning")
ORDER = ["critic", "critic", "generator"]


def gan():
    return nn.ModuleDict({"generator": network(), "critic": nn.Sequential(network(), nn.Linear(4, 1))})


def critic_loss(model, batch, step):
    fake = model["critic"](model["generator"](batch.sin()))  # not detached
    step.log("fake", Mean(fake.sum(), len(fake)))
    return Mean((F.softplus(-model["critic"](batch)) + F.softplus(fake)).sum(), len(batch))


def generator_loss(model, batch):
    return Mean(F.softplus(-model["critic"](model["generator"](batch.sin()))).sum(), len(batch))


def stage_of(critic=critic_loss, steps=12, **generator):
    def constant(lr, kind, **more):
        return Optim(lr, kind, 0, "constant", 0, **{"clip": None} | more)

    own = constant(0.02, torch.optim.RMSprop, **generator)
    tasks = {
        "critic": Task(ROWS, critic, trains="critic"),
        "generator": Task(ROWS, generator_loss, ROWS[:8], trains="generator", optim=own),
    }
    return Stage("main", tasks, steps, BATCH_SIZE, constant(0.01, "adamw"), order=ORDER)


def test_a_gan_takes_the_steps_of_a_plain_loop(tmp_path):
    model = gan()
    turns = {
        "critic": (torch.optim.Adam(model["critic"].parameters(), 0.01), batches("critic")),
        "generator": (torch.optim.RMSprop(model["generator"].parameters(), 0.02), batches("generator")),
    }
    losses = {"critic": lambda *both: critic_loss(*both, stoker.Step(0, 1)), "generator": generator_loss}
    for name in ORDER * 4:
        plain_step(model, turns[name][0], losses[name], next(turns[name][1]))
    trained = fit(gan(), stage_of(), tmp_path, micro_batch=3)
    assert_close(trained, model)
    assert [event["task"] for event in events(tmp_path, "train")] == ORDER * 4
    assert all(parameter.requires_grad for parameter in trained.parameters())


def troubled_critic(model, batch, step):
    mean = critic_loss(model, batch, step)
    return Mean(mean.total * (torch.nan if step.index in (6, 7) else 1), mean.weight)


TROUBLED = dataclasses.replace(
    stage_of(troubled_critic, steps=18, average=0.5, zclip=True),
    guard=stoker.Guard(bad_steps=2, anchor_every=3),
    watch=lambda model, step: {"fakes": model["generator"](ROWS.to(model["critic"][1].weight.device))},
)


def straight_and_paused(folder, runtime):
    fit(gan(), TROUBLED, folder / "straight", **runtime)
    fit_with_pauses(gan, TROUBLED, folder / "paused", **runtime)


def on_stand_in(folder):
    standin.install()
    with standin.counting_steps() as waits:
        straight_and_paused(folder, {"device": standin.NAME})
    assert max(map(len, waits)) == 1, max(waits, key=len)


@pytest.mark.parametrize("where", ["stand-in", "ddp", "fsdp2"])
def test_turns_averages_terms_and_any_optimiser_resume_and_roll_back_anywhere(tmp_path, where):
    if where == "stand-in":
        succeed(on_stand_in, tmp_path)
    else:
        codes, output = on_ranks(2, straight_and_paused, tmp_path, {"shard": where == "fsdp2"})
        assert codes == [0, 0], output
    assert events(tmp_path / "paused", "rollback")
    assert events(tmp_path / "paused", "watch")[-1]["images"]
    assert_identical(tmp_path / "paused", tmp_path / "straight")
    assert history(tmp_path / "paused") == history(tmp_path / "straight")
    assert largest_difference(fit(gan(), TROUBLED, tmp_path / "alone"), tmp_path / "straight") < 1e-4


def test_a_loss_that_rises_as_the_other_side_learns_is_no_fault(tmp_path):
    def rising(model, batch, step):
        mean = critic_loss(model, batch, step)
        return Mean(mean.total + 50 * mean.weight * (step.index > 40), mean.weight)

    fit(gan(), stage_of(rising, steps=70), tmp_path)
    assert not events(tmp_path, "rollback") + events(tmp_path, "warning")


@pytest.mark.parametrize(
    ("change", "said"),
    [({"order": ORDER[1:]}, "main.order"), ({"task": stage_of(average=0.9).task}, "average")],
)
def test_another_order_or_optimiser_is_refused_on_a_resume(tmp_path, change, said):
    with pytest.raises(stoker.Stopped):
        fit(gan(), stage_of(), tmp_path, stop_after="4 steps")
    with pytest.raises(InputError, match=said):
        fit(gan(), dataclasses.replace(stage_of(), **change), tmp_path)


def test_a_misspelt_task_or_part_is_refused(tmp_path):
    with pytest.raises(InputError, match="order has to list all of"):
        dataclasses.replace(stage_of(), order=["critic", "gen"])
    with pytest.raises(InputError, match='no part "critik"'):
        fit(gan(), Stage("main", Task(ROWS, generator_loss, trains="critik"), 2), tmp_path)


def test_check_and_replay_take_a_gan(tmp_path):
    call = Call(gan(), [stage_of()], RunFolder(tmp_path), 0, stoker.Runtime("cpu", "fp32"))
    found = {(where, one.check): one.passed for where, one in findings(call, lambda folder: "not tried")}
    assert found["", "gradients"] is found["critic", "splitting"] is found["generator", "splitting"] is True
    fit(gan(), stage_of(), tmp_path)
    replayed = stoker.replay(tmp_path, 6, model=gan(), stages=stage_of(), device="cpu")
    assert (replayed.task, replayed.exact, len(replayed.rows)) == ("generator", True, BATCH_SIZE)


def factored(out):
    stage = Stage("main", Task(ROWS, generator_loss), 2, optim=Optim(kind=Factored))
    with pytest.raises(InputError, match="cannot be stored in shards"):
        fit(gan(), stage, out, shard=True)


class Factored(torch.optim.SGD):
    def step(self):
        for parameter in (p for group in self.param_groups for p in group["params"] if p.ndim == 2):
            self.state[parameter]["rows"] = parameter.grad.sum(dim=1)


def test_state_that_cannot_be_stored_in_shards_is_refused(tmp_path):
    codes, output = on_ranks(2, factored, tmp_path)
    assert codes == [0, 0], output


def test_a_stage_s_optimiser_is_built_only_for_what_its_tasks_train(tmp_path):
    model = torch.nn.Sequential(*plain.network(), torch.nn.LayerNorm(4))  # whose vectors Muon refuses
    tasks = {name: Task(plain.ROWS, plain.squares, trains=name) for name in ("0", "2")}
    plain.fit(model, Stage("main", tasks, 4, optim=Optim(kind=torch.optim.Muon)), tmp_path)
    assert not torch.equal(model[2].weight, plain.network()[2].weight)
