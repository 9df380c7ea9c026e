"""A finished run as the teacher: a tiny encoder, and then that run's recipe with it."""

import csv
import json
import shutil
from pathlib import Path

import pytest
import torch
from support.commands import command, write_csv, write_jsonl
from support.encoders import tiny_bert
from support.processes import on_ranks
from support.tables import WORDS, tickets
from support.toy import assert_identical, events, summary

import stoker
from stoker.kit.lineage import lineage_of
from stoker.kit.teaching import TeacherRun
from stoker.recipes.decide import train as decide
from stoker.recipes.distill.data.splits import rows_trained_on

STORED = Path(__file__).parents[2] / "stored" / "format-1"
SMALL = "--width 16 --embedding-width 8 --heads 2 --layers 1 --batch-size 16 --steps 4 --precision fp32"


def texts_in(path):
    with path.open(encoding="utf-8", newline="") as file:
        return [row["text"] for row in csv.DictReader(file)]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """The inbox has a copy of every labelled text, in capitals."""
    folder = tmp_path_factory.mktemp("chain")
    sizes = {"train": 100, "test": 20, "new": 30}
    paths = [tickets(folder / f"{name}.csv", count, seed=count) for name, count in sizes.items()]
    (folder / "inbox.txt").write_text("\n".join(text.upper() for path in paths for text in texts_in(path)))
    flags = "--test", paths[1], "--encoder", tiny_bert(folder / "bert", WORDS), "--encoder-lr", 3e-3
    command("train", "decide", paths[0], *flags, "--steps", 20, "--no-lexical", "--out", folder / "teacher")
    return folder


def distil(files, out, *flags, teacher="teacher", code=0):
    given = files / "inbox.txt", "--teacher", files / teacher, *SMALL.split(), *flags
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(decide, "_MIN_STEPS", 10)
        return command("train", "distill", *given, "--out", out, code=code)


@pytest.fixture(scope="module")
def student(files):
    shown = distil(files, files / "student").out
    assert f"{summary(files / 'teacher')['metrics']['nll']:.4f}" in shown
    return files / "student"


def test_the_student_is_a_smaller_model_of_the_teachers_task_and_stands_alone(files, student, tmp_path):
    ours, theirs = summary(student), summary(files / "teacher")
    assert ours["scored_on"] == theirs["scored_on"]
    assert ours["baselines"]["teacher"] == theirs["metrics"]
    assert f"has {ours['parameters']['total']:,} parameters" in ours["remarks"][-1]
    assert ours["parameters"]["total"] < theirs["parameters"]["total"] / 2
    moved = shutil.copytree(student / "model", tmp_path / "moved")
    assert stoker.load(moved).choices == stoker.load(files / "teacher").choices


def test_the_encoder_that_teaches_is_the_fine_tuned_one(files):
    found = TeacherRun.at(files / "teacher").encoder().state_dict()
    tuned = stoker.load(files / "teacher")._model.encoder.state_dict()
    torch.testing.assert_close(found, tuned, rtol=0, atol=0)


def test_neither_run_trains_on_a_text_that_the_teacher_held_out(files, student):
    def is_new(run, name):
        """By what `evaluate` scores."""
        found = command("evaluate", run, files / f"{name}.csv", "--json").out
        return json.loads(found)["scored_on"]["rows"]

    held_out, encoders = is_new(files / "teacher", "train"), lineage_of(student / "encoder-run")
    assert (is_new(student, "train"), is_new(student, "test")) == (held_out, 20) and held_out > 4
    for name, expected in {"train": held_out, "test": 20, "new": 0}.items():
        assert (~rows_trained_on(encoders, [(t,) for t in texts_in(files / f"{name}.csv")])).sum() == expected
    assert "trained on all" in command("evaluate", student, files / "new.csv", code=2).err


def test_stopped_in_either_run_it_resumes_to_an_identical_model(files, student, tmp_path, monkeypatch):
    distil(files, tmp_path, "--stop-after", "2 steps", code=75)
    assert not (tmp_path / "run.json").exists()
    monkeypatch.setattr(decide, "_MIN_STEPS", 10)
    command("resume", tmp_path, "--stop-after", "3 steps", code=75)
    assert "new --out" in distil(files, tmp_path, "--extend", code=2).err
    distil(files, tmp_path)
    assert events(tmp_path / "encoder-run", "resume") and events(tmp_path, "resume")
    assert_identical(tmp_path, student)


def test_both_runs_train_on_two_ranks(files, student, tmp_path):
    codes, output = on_ranks(2, distil, files, tmp_path)
    assert codes == [0, 0], output
    assert summary(tmp_path)["metrics"]["nll"] == pytest.approx(summary(student)["metrics"]["nll"], rel=0.1)


def test_a_tag_run_teaches_a_tag_run_and_its_held_out_texts_stay_so(files, tmp_path, monkeypatch):
    monkeypatch.setattr("stoker.recipes.tag.train._MIN_STEPS", 4)
    texts, new = (
        [text for text in texts_in(files / name) if len(text) < 32] for name in ("train.csv", "new.csv")
    )
    data = write_jsonl(
        tmp_path / "a.jsonl", [{"text": t, "spans": [[0, t.index(" "), "first"]]} for t in texts]
    )
    (tmp_path / "inbox.txt").write_text("\n".join(text.upper() for text in texts + new))
    command("train", "tag", data, "--preset", "offline", "--steps", 2, "--out", tmp_path / "teacher")
    distil(tmp_path, run := tmp_path / "student")
    assert summary(run)["scored_on"] == summary(tmp_path / "teacher")["scored_on"]
    assert summary(run)["baselines"]["teacher"] == summary(tmp_path / "teacher")["metrics"]
    assert "spans" in stoker.load(run).predict(new)[0]
    trained = rows_trained_on(lineage_of(run / "encoder-run"), [(text,) for text in texts + new])
    assert trained[len(texts) :].all() and (~trained).sum() == summary(run)["scored_on"]["rows"]


def test_a_column_that_the_teacher_inherited_as_ignored_stays_so(files, tmp_path):
    rows = [[text, "ab"[n % 2], "xyz"[n % 3]] for n, text in enumerate(texts_in(files / "train.csv"))]
    data = write_csv(tmp_path / "a.csv", ["text", "label", "private"], rows)
    train = "train", "decide", data, "--encoder", files / "bert", "--steps", 1, "--no-trees"
    command(*train, "--ignore", "private", "--out", tmp_path / "first")
    command(*train, "--init", tmp_path / "first", "--out", tmp_path / "second")
    assert TeacherRun.at(tmp_path / "second").student(data).ignore == ("private",)


def test_what_cannot_teach_is_refused_before_any_training(files, tmp_path):
    def refusal(teacher, *flags, out=tmp_path / "run"):
        found = distil(files, out, *flags, teacher=teacher, code=2).err
        assert not (out / "encoder-run").exists()
        return found

    assert "is a forecast model" in refusal(STORED / "forecast-model")
    assert "no Hugging Face encoder" in refusal(STORED / "table-finished")
    assert "without its run" in refusal(STORED / "decide-model")
    assert "has not finished" in refusal(STORED / "decide-paused")
    assert "Drop --val" in refusal("teacher", "--val", files / "new.csv")
    assert "holds another run" in refusal("teacher", out=files / "teacher")
    kept = (files / "test.csv").read_bytes()
    try:
        tickets(files / "test.csv", 20, seed=1)
        assert "has changed since" in refusal("teacher")
    finally:
        (files / "test.csv").write_bytes(kept)


def test_the_student_exports_in_int8_with_its_accuracy_before_and_after(files, student, tmp_path):
    flags = "--to", "onnx", "--int8", "--test", files / "test.csv", "--out", tmp_path / "out"
    table = [line.split() for line in command("export", student, *flags).err.splitlines()[-3:]]
    exact, rounded = (dict(zip(table[0], row, strict=True)) for row in table[1:])
    assert exact["accuracy"] == f"{summary(student)['metrics']['accuracy']:.2%}"
    assert 0 == float(exact["probability_change"]) < float(rounded["probability_change"]) < 0.05
    assert float(rounded["megabytes"]) == round((tmp_path / "out" / "model.onnx").stat().st_size / 1e6, 4)
