"""Every recipe off the CPU, on two ranks, with workers that are not forked, and under a time budget."""

import json

import pytest
import symusic
import torch
from support import standin
from support.commands import command
from support.processes import on_ranks, succeed
from support.short_music import short_music
from support.toy import assert_identical, events, history, summary

from benchmarks.commits.runs import DATA, RECIPES
from stoker import Step
from stoker.engine.data import workers
from stoker.engine.optim import budget
from stoker.nn.compiling import compiled

pytestmark = pytest.mark.filterwarnings("ignore::stoker.StokerWarning")
INPUTS = {"decide-table": "table.csv", "music": "music.mid"}
FIVE = [name for name in RECIPES if name != "decide-table"]


@short_music()
def train(recipe, out, *flags, code=0):
    words = [word.format(data=DATA) for word in RECIPES[recipe].split()]
    words += ["--relation-weight", 1] * (recipe == "distill")  # so both of its losses
    command("train", *words, "--precision", "fp32", *flags, "--out", out, code=code)


@short_music()
def fork(run, out, step, *flags, code=0):
    return command("fork", run, "--step", step, *flags, "--out", out, code=code)


@short_music()
def predictions(recipe, run, device):
    data = DATA / INPUTS.get(recipe, f"{recipe}.jsonl")
    if recipe != "music":
        return command("predict", run, data, "--device", device).out.splitlines()[:5]
    command("generate", run, "--bars", 2, "--device", device, "--out", run.parent / f"new-{device}.mid")
    command("predict", run, data, "--device", device, "--out", again := run.parent / f"again-{device}.mid")
    return [json.dumps([float(len(track.notes)) for track in symusic.Score(again).tracks])]


def check_on_device(recipe, folder, device):
    """Returns how often each step waited for the stand-in."""
    with standin.counting_steps() as waits:
        train(recipe, folder / "straight", "--device", device)
    fork(folder / "straight", folder / "paused", 3, "--stop-after", "7 steps", code=75)
    train(recipe, folder / "paused", "--device", device)
    assert_identical(folder / "paused", folder / "straight")
    assert history(folder / "paused") == history(folder / "straight")
    for found, expected in zip(
        *(predictions(recipe, folder / "paused", on) for on in (device, "cpu")), strict=True
    ):
        close = json.loads(expected, parse_float=lambda number: pytest.approx(float(number), 1e-2, 1e-3))
        assert json.loads(found) == close
    return waits


def on_stand_in(recipe, folder):
    standin.install()
    waits = check_on_device(recipe, folder, standin.NAME)
    assert events(folder / "paused", "resume")[0]["device"] == standin.NAME
    assert max(map(len, waits)) == 1, max(waits, key=len)


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_forks_resumes_and_predicts_on_another_device_and_waits_once_a_step(tmp_path, recipe):
    succeed(on_stand_in, recipe, tmp_path)


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_trains_resumes_and_predicts_on_a_gpu(tmp_path, recipe):
    check_on_device(recipe, tmp_path, "cuda")


def copied_and_sharded(recipe, folder):
    train(recipe, folder / "copied", "--device", "cpu")
    train(recipe, folder / "sharded", "--device", "cpu", "--shard")


@pytest.mark.parametrize("recipe", FIVE)
def test_a_recipe_takes_the_same_steps_on_two_ranks_with_and_without_sharding(tmp_path, recipe):
    codes, output = on_ranks(2, copied_and_sharded, recipe, tmp_path)
    assert codes == [0, 0], output
    copied, sharded = ([e["loss"] for e in events(tmp_path / run, "train")] for run in ("copied", "sharded"))
    assert events(tmp_path / "sharded", "start")[0]["shard"]
    assert sharded == pytest.approx(copied, rel=2e-2)  # Muon may orthogonalise in bf16


def sharded_on_stand_in(recipe, out):
    standin.install()
    train(recipe, out, "--device", standin.NAME, "--shard", "--steps", 5)


@pytest.mark.parametrize("recipe", ["distill", "music"])
def test_a_recipe_that_computes_outside_its_steps_shards_on_another_device(tmp_path, recipe):
    codes, output = on_ranks(2, sharded_on_stand_in, recipe, tmp_path)
    assert codes == [0, 0], output
    assert summary(tmp_path)["status"] == "finished"


@pytest.mark.parametrize("recipe", ["tag", "forecast", "distill"])
def test_workers_that_are_spawned_give_the_same_weights(tmp_path, recipe, monkeypatch):
    monkeypatch.setattr(workers, "START_METHOD", "spawn")  # as on macOS and Windows
    train(recipe, tmp_path / "workers", "--workers", 1)
    train(recipe, tmp_path / "alone")
    assert_identical(tmp_path / "workers", tmp_path / "alone")


@pytest.mark.parametrize("recipe", FIVE)
def test_a_recipe_plans_its_steps_under_a_time_budget_and_keeps_them_on_a_resume(
    tmp_path, recipe, monkeypatch
):
    monkeypatch.setitem(RECIPES, recipe, RECIPES[recipe].replace("--steps", "--seed"))
    trial = budget._trial  # it runs, but its timings would differ from machine to machine
    monkeypatch.setattr(budget, "_trial", lambda *arguments: trial(*arguments) and (0.03, 0.0))
    train(recipe, tmp_path, "--budget", "1s", "--stop-after", "1 step", code=75)
    planned = events(tmp_path, "stage")[0]["steps"]
    train(recipe, tmp_path, "--budget", "1s")
    assert summary(tmp_path)["stages"][0]["planned_steps"] == planned
    assert all(stage["steps"] > 0 for stage in summary(tmp_path)["stages"])


@pytest.mark.parametrize("recipe", FIVE)
def test_a_recipe_takes_the_usual_flags(tmp_path, recipe):
    optim = {"weight_decay": 0.3, "warmup": 0.4, "schedule": "constant", "clip": 0.7, "average": 0.6}
    flags = {**optim, "lr": 0.004, "batch_size": 6, "eval_every": 2, "patience": 7}
    train(recipe, tmp_path, *(f"--{name.replace('_', '-')}={value}" for name, value in flags.items()))
    stages = json.loads((tmp_path / "run.json").read_text())["plan"]["stages"]
    main = stages.get("main") or stages.get("marginals") or stages["autoencoder"]
    assert {name: main["optim"][name] for name in optim} == optim
    assert 0.004 in (main["optim"]["lr"], *main["optim"]["rates"].values())
    assert (main["batch_size"], main["eval_every"], main["select"]["patience"]) == (6, 2, 7)
    assert summary(tmp_path)["status"] == "finished"


def test_a_recipes_fork_takes_another_learning_rate_and_length_and_is_resumed_by_name(tmp_path):
    parent, slower = tmp_path / "parent", tmp_path / "slower"
    train("decide-table", parent, "--schedule", "constant", "--warmup", 2)
    assert "cannot change --batch-size" in fork(parent, slower, 9, "--batch-size", 3, code=2).err
    fork(parent, slower, 9, "--lr", 5e-4, "--steps", 25, "--stop-after", "1 step", code=75)
    assert "lr: was 0.002, is now 0.0005" in command("resume", slower).err
    before, after = (events(run, "train") for run in (parent, slower))
    assert [event["loss"] for event in after[:10]] == [event["loss"] for event in before[:10]]
    assert [event["lr"] for event in after[8:]] == [2e-3] + [5e-4] * 16
    assert "Forked" not in fork(parent, slower, 9, "--lr", 5e-4, "--steps", 25).err


@pytest.mark.parametrize("recipe", ["decide", "tag"])  # which have further rates
def test_a_recipe_chooses_its_learning_rate(tmp_path, recipe):
    train(recipe, tmp_path, "--lr", "auto", "--stop-after", "9 steps", code=75)
    train(recipe, tmp_path, "--lr", "auto")
    chosen = {stage["name"]: stage["lr"] for stage in summary(tmp_path)["stages"] if stage["lr"]}
    assert chosen == {event["stage"]: event["lr"] for event in events(tmp_path, "lr")} != {}


class Compared(Exception):
    pass


@pytest.mark.parametrize(("recipe", "stage", "pieces"), [("tag", -1, 1), ("distill", -1, 5), ("music", 1, 1)])
def test_a_compiled_loss_is_the_same_and_serves_other_shapes(tmp_path, monkeypatch, recipe, stage, pieces):
    graphs = []

    def compare(model, stages, *_, **__):
        task = stages[stage].task(model) if callable(stages[stage].task) else stages[stage].task
        losses = task.loss, compiled(task.loss, backend=lambda graph, _: graphs.append(graph) or graph)
        for rows in (3, 5, 7):
            batch = task.collate([task.rows[number] for number in range(rows)])
            totals = [
                torch.manual_seed(0) and loss(model.eval(), batch, Step(rows, 9)).total for loss in losses
            ]
            torch.testing.assert_close(*totals, rtol=1e-4, atol=1e-4)
            assert len(graphs) == pieces
        raise Compared

    torch.compiler.reset()
    monkeypatch.setattr("stoker.report.fitting.fit", compare)
    with pytest.raises(Compared):
        train(recipe, tmp_path)
