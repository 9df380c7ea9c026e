"""Runs that earlier versions stored have to resume and load. They are never written again."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from support.commands import command
from support.store import input_of
from support.toy import events, largest_difference, summary
from torch import nn

import stoker
from benchmarks.commits.runs import RECIPES
from stoker import Guard, Mean, Optim, Runtime, Select, Stage, Task
from stoker.engine.resume.identity import plan_differences
from stoker.recipes.music.data.prepare import read_songs
from stoker.recipes.music.model.latents import stretches
from stoker.recipes.music.model.notes.lessons import Lessons
from stoker.recipes.music.model.notes.questions import collate_lessons
from stoker.runs.buckets import Bucket

pytestmark = pytest.mark.filterwarnings("ignore::stoker.StokerWarning")
FIRST, *LATER = sorted((Path(__file__).parent / "stored").glob("format-*"))
RECIPE_RUNS = ["decide", "table", "tag", "forecast", "distill", "music"]


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(FIRST, tmp_path / FIRST.name)


@pytest.fixture(params=LATER, ids=lambda path: path.name)
def later(request, stored):
    """As support/store.py writes them. They read the first format's data, which lies beside them."""
    return shutil.copytree(request.param, stored.with_name(request.param.name))


def own_script(out, stop_after=None):
    """A user's program, as it was when the run was stored."""

    def loss(model, batch):
        return Mean((model(batch) - batch.sum(dim=1, keepdim=True)).square().sum(), len(batch))

    rows = (torch.arange(120.0).view(40, 3) * 7 % 11 - 5) / 4
    rows[5] = torch.nan
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))
    task = Task(rows[:30], loss, val=rows[30:])
    stages = [
        Stage("first", task, 6, 4, Optim(lr=0.05, kind="sgd")),
        Stage(
            "second",
            lambda model: task,
            40,
            4,
            Optim(lr=0.02, zclip=True),
            select=Select("loss", patience=9),
            guard=Guard(anchor_every=25),
        ),
    ]
    stoker.fit(model, stages, out, runtime=Runtime("cpu", "fp32", stop_after=stop_after, keep=2))
    return model


@pytest.mark.parametrize("folder", [FIRST, *LATER], ids=lambda path: path.name)
def test_a_stored_run_of_a_users_own_model_resumes_to_the_same_end(folder, tmp_path):
    stored = shutil.copytree(folder, tmp_path / "stored")
    model = own_script(stored / "own-paused")
    assert events(stored / "own-paused", "resume")[-1]["step"] == 30
    assert largest_difference(model, stored / "own-finished") < 1e-4  # it may be another machine
    assert largest_difference(own_script(stored / "own-finished"), stored / "own-finished") == 0


def test_a_stored_run_in_a_bucket_resumes_to_the_same_end(s3):
    objects = FIRST.with_name("bucket-2")
    for file in (path for path in objects.rglob("*") if path.is_file()):
        Bucket(s3.url).upload(file.relative_to(objects).as_posix(), file)
    assert command("status", s3.url, "--json").lines[0]["saved_steps"] == 36
    assert largest_difference(own_script(s3.url), FIRST.with_name("format-2") / "own-finished") < 1e-4


@pytest.mark.parametrize("recipe", RECIPE_RUNS)
def test_a_stored_run_of_a_recipe_resumes_with_the_rows_that_it_began_with(stored, recipe):
    run = stored / f"{recipe}-paused"
    plan = json.loads((run / "run.json").read_text())["plan"]
    if recipe in ("table", "music"):  # its record is then of today's format
        command("resume", run, "--stop-after", "1steps", code=75)
    command("resume", run)
    assert events(run, "resume")
    assert summary(run)["status"] == "finished"
    for stage in list(plan["stages"].values())[1:] if recipe == "music" else ():  # which had not begun
        stage["select"] = stage["select"] and stage["select"] | {"from_start": True}
    now = json.loads((run / "run.json").read_text())["plan"]
    assert plan_differences(plan, now) == []  # whatever the default learning rates are now


@pytest.mark.parametrize("recipe", RECIPE_RUNS)
def test_a_stored_finished_run_opens_and_is_left_as_it_is(stored, recipe):
    run = stored / f"{recipe}-finished"
    kept = {path: path.read_bytes() for path in [*(run / "model").glob("*.*"), run / "summary.json"]}
    assert "finished" in command("status", run).out
    command("resume", run)
    command("report", run)
    assert stoker.load(run) is not None
    assert {path: path.read_bytes() for path in kept} == kept


@pytest.mark.parametrize("recipe", ["decide", "records", "tag", "forecast", "distill"])
def test_a_stored_model_predicts_what_it_did(stored, recipe):
    def rounded(text):
        return json.loads(text, parse_float=lambda number: pytest.approx(float(number), abs=1e-4))

    found = command("predict", stored / f"{recipe}-model", stored / f"{recipe}.jsonl").lines[:3]
    expected = rounded((stored / f"{recipe}-predictions.json").read_text())
    for was in expected if recipe == "forecast" else ():  # format 1 drew these from too few paths
        del was["cumulative"]
    assert [{key: line[key] for key in was} for line, was in zip(found, expected, strict=True)] == expected


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipes_runs_of_a_later_format_resume_open_and_predict_what_they_did(later, recipe):
    paused, finished = later / f"{recipe}-paused", later / f"{recipe}-finished"
    command("resume", paused, "--stop-after", "2 steps", code=75)
    for key in ("loss", "grad_norm"):
        found, expected = ([event[key] for event in events(run, "train")[:4]] for run in (paused, finished))
        assert found == pytest.approx(expected, rel=2e-2)  # Muon may orthogonalise in bf16
    command("resume", finished)
    assert stoker.load(finished) is not None
    if name := input_of(recipe):
        expected = (later / f"{recipe}-predictions.json").read_text()
        close = json.loads(expected, parse_float=lambda number: pytest.approx(float(number), 1e-2, 1e-4))
        found = command("predict", finished, later.with_name(FIRST.name) / name).lines[:3]
        assert [{key: line[key] for key in was} for line, was in zip(found, close, strict=True)] == close


def test_a_stored_music_model_encodes_as_it_did_and_generates(stored):
    model, latents = (
        stoker.load(stored / "music-model"),
        json.loads((stored / "music-predictions.json").read_text()),
    )
    assert model.encode(stored / "music.mid").latents[1, :, :8].tolist() == [
        pytest.approx(row, abs=1e-4) for row in latents
    ]
    assert len(model.generate(bars=2).meters) == 2


@torch.no_grad()
def test_a_stored_prior_that_writes_notes_gives_a_song_the_likelihood_that_it_did():
    """Its weights mean something only with the very hints, chords and kinds that it was trained on."""
    model = stoker.load(FIRST.with_name("format-2") / "music-notes-model")
    lesson = Lessons(stretches(model._model, read_songs(FIRST / "music.mid")[0]))[0]
    losses = [float(own.sum()) for own in model._model.prior.losses(collate_lessons([lesson]))]
    assert losses == pytest.approx(
        [0.31, 1.641, 0.779, 0.246, 0.181, 0.151, 0.838, 0.009], rel=1e-3, abs=1e-3
    )
    assert len(model.generate(bars=2, chords="C G").meters) == 2


def test_a_newer_format_is_refused(stored):
    record = json.loads((stored / "own-paused" / "run.json").read_text())
    (stored / "own-paused" / "run.json").write_text(json.dumps(record | {"format": 999}))
    with pytest.raises(stoker.InputError, match="Upgrade Stoker"):
        own_script(stored / "own-paused")


def test_a_run_that_learnt_nothing_takes_the_rate_that_is_asked_for_now(stored):
    run = stored / "decide-paused"
    shutil.rmtree(run / "checkpoints")
    (run / "metrics.jsonl").unlink()
    (run / "summary.json").unlink()
    flags = ["--label", "label", "--encoder", stored / "encoder", "--steps", 20, "--encoder-lr", 3e-5]
    command("train", "decide", stored / "decide.jsonl", *flags, "--out", run)
    plan = json.loads((run / "run.json").read_text())["plan"]
    assert plan["stages"]["main"]["optim"]["rates"]["encoder"] == 3e-5


def test_a_recipes_run_of_a_newer_format_is_refused_whatever_its_optimiser_holds(stored):
    run = stored / "decide-paused"
    record = json.loads((run / "run.json").read_text())
    record["plan"]["stages"]["main"]["optim"]["unheard_of"] = 1
    (run / "run.json").write_text(json.dumps(record | {"format": 999}))
    flags = ["--label", "label", "--encoder", stored / "encoder", "--steps", 20, "--out", run]
    assert "Upgrade Stoker" in command("train", "decide", stored / "decide.jsonl", *flags, code=2).err
