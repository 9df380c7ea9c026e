import dataclasses
import itertools
import json
import shutil

import pytest
import torch
from support import standin
from support.commands import command
from support.processes import on_ranks, succeed
from support.toy import Toy, assert_identical, checkpoints, events, flip_a_bit, history, summary
from torch import nn

import stoker
from stoker import Budget, Guard, InputError, Mean, Optim, Runtime, Select, Stage, Task
from stoker.engine.fork import files
from stoker.engine.optim import budget

ROWS = torch.linspace(-1, 1, 48).reshape(24, 2)


def loss(model, batch):
    return Mean((model(batch) - batch.sum(1, keepdim=True)).square().sum(), len(batch))


def line(seed=0):
    torch.manual_seed(seed)
    return nn.Linear(2, 1)


def fit(out, optim, steps=20, model=None, task_loss=loss, **arguments):
    stage = Stage("main", Task(ROWS, task_loss), steps, 4, optim, guard=None)
    stoker.fit(model := model or line(), stage, out, **arguments)
    return model


def rates(run):
    return [event["lr"] for event in events(run, "train")]


def contents(folder):
    return {
        path: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*") if path.is_file()
    }


HARD = Toy(steps=(12, 8), select=Select(), optim=Optim(lr=0.02, average=0.5, zclip=True))


@pytest.mark.parametrize("toy", [HARD, HARD.but(checkpoint_every=3, keep=100)], ids=["pruned", "kept"])
def test_with_nothing_changed_a_fork_ends_on_its_parents_bits_and_leaves_the_parent_untouched(tmp_path, toy):
    toy.fit(parent := tmp_path / "parent")
    before = contents(parent)
    for step in (0, 5, 12, 14, 20):
        toy.fit(fork := tmp_path / str(step), fork=(parent, step))
        assert_identical(fork, parent)
        assert history(fork) == history(parent)
        assert [event["step"] for event in events(fork, "fork")] == [step if step <= 12 else step - 12]
        assert not (fork / ".fork.partial").exists()
    assert contents(parent) == before


@pytest.mark.filterwarnings("ignore::stoker.StokerWarning")
def test_a_fork_passes_through_its_parents_rollback(tmp_path):
    toy = Toy(steps=(24,), nan_loss=(9, 10), guard=Guard(bad_steps=2, anchor_every=4))
    toy.fit(parent := tmp_path / "parent")
    assert events(parent, "rollback")
    for step in (3, 9, 13):
        toy.fit(tmp_path / str(step), fork=(parent, step))
        assert_identical(tmp_path / str(step), parent)


@pytest.mark.parametrize("kind", ["adamw", lambda groups: torch.optim.AdamW(groups)])
@pytest.mark.parametrize("first", ["constant", lambda index, total: 1 / (1.3 + index)])
def test_a_fork_with_another_learning_rate_is_a_run_whose_schedule_changes_at_that_step(
    tmp_path, kind, first
):
    optim = Optim(lr=0.1, kind=kind, schedule=first, warmup=0)
    fit(tmp_path / "parent", optim)
    slower = dataclasses.replace(optim, lr=0.025, schedule="constant")
    forked = fit(tmp_path / "fork", slower, steps=15, fork=(tmp_path / "parent", 7))
    early = first if callable(first) else lambda index, total: 1
    spliced = dataclasses.replace(
        optim, schedule=lambda index, total: early(index, total) if index < 7 else 0.25
    )
    assert_identical(forked, fit(tmp_path / "plain", spliced, steps=15))
    assert rates(tmp_path / "fork") == rates(tmp_path / "parent")[:7] + [0.025] * 8
    assert "stages.main.optim.lr: was 0.1, is now 0.025" in events(tmp_path / "fork", "fork")[0]["changes"]


def test_a_fork_resumes_bit_for_bit_from_any_stop_and_needs_its_parent_no_more(tmp_path):
    toy, parent = Toy(steps=(8, 4), rows=30), tmp_path / "parent"
    toy.fit(parent)
    slower = toy.but(optim=Optim(lr=0.004), steps=(9, 4))
    straight = slower.fit(tmp_path / "straight", fork=(parent, 5))
    with pytest.raises(stoker.Stopped):
        slower.but(stop_after="2 steps").fit(tmp_path / "paused", fork=(parent, 5))
    with pytest.raises(InputError, match="yet to reach step 5"):
        slower.fit(tmp_path / "paused")
    assert "yet to reach step 5" in command("status", tmp_path / "paused").out
    shutil.rmtree(parent)
    paused, starts = slower.but(stop_after="2 steps").fit_through_stops(tmp_path / "paused", fork=(parent, 5))
    assert starts > 4
    assert_identical(paused, straight)
    assert history(tmp_path / "paused") == history(tmp_path / "straight")
    assert_identical(slower.fit(tmp_path / "paused"), straight)


def test_a_fork_that_is_killed_while_its_files_move_starts_again(tmp_path, monkeypatch):
    whole = fit(tmp_path / "parent", Optim())
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(files, "sync", lambda path: path.is_dir() and exec("raise KeyboardInterrupt"))
        fit(tmp_path / "fork", Optim(), fork=(tmp_path / "parent", 7))
    assert_identical(fit(tmp_path / "fork", Optim(), fork=(tmp_path / "parent", 7)), whole)


@pytest.mark.filterwarnings("ignore::stoker.StokerWarning")
def test_a_damaged_fork_never_falls_back_to_before_its_step(tmp_path):
    toy = Toy(guard=Guard(anchor_every=2)).but(keep=100)
    toy.fit(tmp_path / "parent")
    slower = toy.but(optim=Optim(lr=0.001), guard=None)
    with pytest.raises(stoker.Stopped):
        slower.but(stop_after="2 steps").fit(tmp_path / "fork", fork=(tmp_path / "parent", 6))
    first = json.loads((tmp_path / "fork" / "run.json").read_text())["fork"]["checkpoint"]
    assert checkpoints(tmp_path / "fork")[0].name < first
    for path in checkpoints(tmp_path / "fork"):
        if path.name >= first:
            flip_a_bit(path / "model.safetensors")
    with pytest.raises(stoker.StokerError, match="no whole checkpoint"):
        slower.fit(tmp_path / "fork")


def test_a_fork_of_a_fork_and_of_a_lengthened_run_repeat_the_steps_as_they_were_taken(tmp_path):
    optim = Optim(lr=0.1, warmup=3)
    fit(tmp_path / "a", optim, steps=8)
    longer = fit(tmp_path / "a", optim, steps=20, extend=True, runtime=Runtime(keep=2))
    assert_identical(fit(tmp_path / "same", optim, fork=(tmp_path / "a", 10)), longer)
    slower = Optim(lr=0.01, weight_decay=0.5)
    second = fit(tmp_path / "b", slower, steps=16, fork=(tmp_path / "a", 10), runtime=Runtime(keep=2))
    for step in (10, 13):
        assert_identical(fit(tmp_path / str(step), slower, steps=16, fork=(tmp_path / "b", step)), second)
    with pytest.raises(InputError, match=r"first 10 steps of .*b are those of .*a\. Fork that"):
        fit(tmp_path / "c", slower, fork=(tmp_path / "b", 9))
    stage = Stage("main", Task(ROWS, loss), 16, 4, slower, guard=None)
    assert stoker.replay(tmp_path / "b", 14, model=line(), stages=stage).exact
    with pytest.raises(InputError, match="Replay it there"):
        stoker.replay(tmp_path / "b", 9, model=line(), stages=stage)


@pytest.mark.filterwarnings("ignore::stoker.StokerWarning")
def test_a_fork_keeps_the_best_weights_that_its_own_forks_will_end_a_stage_on(tmp_path):
    optim = Optim(lr=0.9, schedule="constant", warmup=0)
    toy = Toy(steps=(12, 4, 4), rows=24, optim=optim, select=Select(), eval_every=2, guard=None)
    whole = toy.fit(tmp_path / "a")
    assert summary(tmp_path / "a")["stages"][0]["selected_step"] < 11
    toy.fit(tmp_path / "b", fork=(tmp_path / "a", 11))
    for step in (11, 14):
        assert_identical(toy.fit(tmp_path / str(step), fork=(tmp_path / "b", step)), whole)


def test_a_fork_knows_its_parent_under_another_path_and_no_other_run_under_its_name(tmp_path):
    fit(tmp_path / "x" / "run", Optim())
    fit(tmp_path / "y" / "run", Optim(lr=0.5))
    with pytest.warns(stoker.StokerWarning, match="trains no further"):
        fit(tmp_path / "fork", Optim(lr=0.5), fork=(tmp_path / "x" / "run", 20))
    fit(tmp_path / "fork", Optim(lr=0.5), fork=((tmp_path / "x" / "run").rename(tmp_path / "moved"), 20))
    with pytest.raises(InputError, match="holds a fork of"):
        fit(tmp_path / "fork", Optim(lr=0.5), fork=(tmp_path / "y" / "run", 20))


def test_a_fork_keeps_the_lengths_that_a_time_budget_gave_its_parent(tmp_path, monkeypatch):
    allowed = itertools.count(5)
    monkeypatch.setattr(budget, "_steps_in_time", lambda *_: next(allowed))
    toy = Toy(steps=(30, 30))
    toy.fit(tmp_path / "parent", budget="1m")
    toy.fit(tmp_path / "fork", budget="1m", fork=(tmp_path / "parent", 2))
    assert [stage["steps"] for stage in summary(tmp_path / "fork")["stages"]] == [5, 6]
    assert_identical(tmp_path / "fork", tmp_path / "parent")


def test_a_fork_changes_one_tasks_learning_rate(tmp_path):
    def run(out, lr, **arguments):
        tasks = {"a": Task(ROWS, loss, trains="bias"), "b": Task(ROWS, loss, optim=Optim(lr, warmup=0))}
        stoker.fit(line(), Stage("main", tasks, 8, 4, order=["a", "b"]), out, **arguments)

    run(tmp_path / "parent", 0.1)
    run(tmp_path / "fork", 0.05, fork=(tmp_path / "parent", 4))
    ratios = [a / b for a, b in zip(rates(tmp_path / "fork"), rates(tmp_path / "parent"), strict=True)]
    assert ratios == [1, 1, 1, 1, 1, 0.5, 1, 0.5]


def test_what_a_fork_cannot_do_is_refused_with_the_cause(tmp_path):
    parent, optim = tmp_path / "parent", Optim(lr=0.1)
    fit(parent, optim, runtime=Runtime(keep=2))
    before = contents(parent)
    for number, (arguments, cause) in enumerate(
        [
            ({"fork": (parent, 21)}, "no step 21. It has taken 20"),
            ({"fork": parent}, "a run and a step"),
            ({"fork": (parent, -1)}, "step of a fork"),
            ({"fork": (tmp_path / "none", 1)}, "does not exist"),
            ({"seed": 1}, "seed: was 0, is now 1"),
            ({"optim": Optim(kind="sgd")}, "kind: was adamw"),
            ({"optim": Optim(lr="auto")}, "is now auto"),
            ({"optim": Optim(average=0.9)}, "average"),
            ({"model": nn.Linear(2, 1, bias=False)}, "model.bias"),
            ({"steps": 6}, "would have 6 steps, and has taken 7"),
            ({"budget": Budget(steps=6)}, "would have 6 steps"),
            ({"model": line(seed=1)}, "other first weights"),
            ({"task_loss": lambda model, batch: loss(model, 2 * batch)}, "step 1 of .* had a loss of"),
        ]
    ):
        with pytest.raises(InputError, match=cause):
            fit(tmp_path / str(number), **{"optim": optim, "fork": (parent, 7), **arguments})
        fit(tmp_path / str(number), optim, fork=(parent, 7))
        assert_identical(tmp_path / str(number), parent)
    with pytest.raises(InputError, match=r"a fork of .* at step 7"):
        fit(tmp_path / "0", optim, fork=(parent, 8))
    with pytest.raises(InputError, match="a folder of its own"):
        fit(parent / "inside", optim, fork=(parent, 8))
    with pytest.raises(InputError, match="a run of its own"):
        fit(parent, optim, fork=(tmp_path / "0", 8))
    with pytest.raises(InputError, match=r"fork=\("):
        fit(parent, Optim(lr=0.2))
    assert contents(parent).keys() == before.keys()


def test_a_fork_at_a_checkpoint_needs_no_seeded_model_and_shares_a_frozen_base(tmp_path):
    def model(seed):
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(2, 2).requires_grad_(False), line(seed))

    runtime = Runtime(checkpoint_every=5, keep=10)
    whole = fit(tmp_path / "parent", Optim(), model=model(0), runtime=runtime)
    assert_identical(fit(tmp_path / "fork", Optim(), model=model(1), fork=(tmp_path / "parent", 7)), whole)
    shutil.rmtree(tmp_path / "parent")
    assert torch.equal(stoker.read_weights(tmp_path / "fork")["0.weight"], whole[0].weight)


def test_a_lengthened_stage_warms_up_again_from_where_it_had_fallen_to(tmp_path):
    optim = Optim(lr=1.0, warmup=0.1)
    fit(tmp_path / "run", optim, steps=50)
    fit(tmp_path / "fork", optim, steps=100, fork=(tmp_path / "run", 50))
    for _ in range(2):
        with pytest.raises(stoker.Stopped):
            fit(tmp_path / "run", optim, steps=100, extend=True, runtime=Runtime(stop_after="3 steps"))
    fit(tmp_path / "run", optim, steps=100)
    fit(tmp_path / "plain", optim, steps=100)
    found, plain = rates(tmp_path / "run"), rates(tmp_path / "plain")
    ramp = [found[49] + (plain[50 + index] - found[49]) * (index + 1) / 10 for index in range(10)]
    assert found[49] < 0.01 and found[50:60] == pytest.approx(ramp) and found[60:] == plain[60:]
    assert_identical(tmp_path / "fork", tmp_path / "run")


def forked_here(folder, step, **runtime):
    toy = Toy(steps=(5, 3), select=Select(), eval_every=3).but(**runtime)
    toy.fit(parent := folder / "parent")
    forked, _ = toy.but(stop_after="5 steps").fit_through_stops(folder / "fork", fork=(parent, step))
    assert_identical(forked.cpu(), parent)


def on_two_ranks(folder):
    forked_here(folder / "copied", 7)
    forked_here(folder / "sharded", 3, shard=True)


def on_the_stand_in(folder):
    standin.install()
    forked_here(folder, 3, device=standin.NAME)


def test_a_fork_on_two_ranks(tmp_path):
    codes, output = on_ranks(2, on_two_ranks, tmp_path)
    assert codes == [0, 0], output


def test_a_fork_on_another_device(tmp_path):
    succeed(on_the_stand_in, tmp_path)


def test_a_fork_from_a_bucket_into_a_bucket_goes_on_on_another_machine(s3, move_to):
    toy, parent, fork = Toy(), f"{s3.url}/parent", f"{s3.url}/fork"
    whole = toy.fit(parent)
    for machine in ("second", "third"):  # the first stop is on the way to the step
        move_to(machine)
        with pytest.raises(stoker.Stopped):
            toy.but(stop_after="2 steps" if machine == "second" else "7 steps").fit(fork, fork=(parent, 5))
    move_to("fourth")
    assert_identical(toy.fit(fork), whole)
