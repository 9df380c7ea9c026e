import json
import random

import numpy as np
import pytest
from support.commands import command, replayed, write_jsonl
from support.encoders import tiny_bert
from support.toy import assert_identical, summary

import stoker
from stoker.kit.lineage import Lineage
from stoker.recipes.tag.config import Config
from stoker.recipes.tag.data.prepare import read_corpus
from stoker.recipes.tag.model.network import Taught
from stoker.recipes.tag.model.teacher import aligned

PLAIN = ["we", "like", "to", "read", "about", "things", "every", "day"]
NAMES = {"anna": "PER", "oslo": "LOC", "bergen": "LOC"}


def rows(seed, count, names):
    chance, found = random.Random(seed), []
    for number in range(count):
        before, after = (" ".join(chance.choices(PLAIN, k=chance.randint(4, 7))) for _ in range(2))
        name, start = names[number % len(names)], len(before) + 1
        found.append({"text": f"{before} {name} {after}", "spans": [[start, start + len(name), NAMES[name]]]})
    return found


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("teacher")
    write_jsonl(folder / "all.jsonl", rows(0, 60, [*NAMES]))
    write_jsonl(folder / "few.jsonl", rows(1, 12, ["oslo"]))
    write_jsonl(folder / "val.jsonl", rows(2, 9, [*NAMES]))
    (folder / "raw.txt").write_text("\n".join(row["text"] for row in rows(3, 60, [*NAMES])))
    flags = ["--encoder", tiny_bert(folder / "bert", [*PLAIN, *NAMES]), "--lr", 1e-2, "--batch-size", 8]
    command("train", "tag", folder / "all.jsonl", *flags, "--steps", 30, "--out", folder / "teacher")
    return folder


def test_a_student_with_other_tokens_learns_what_only_the_teacher_knows_and_resumes(files, tmp_path):
    flags = ["train", "tag", files / "few.jsonl", "--val", files / "val.jsonl", "--lr", 5e-3]
    flags += ["--teacher", files / "teacher"]
    flags += ["--unlabelled", files / "raw.txt", "--preset", "offline", "--steps", 24, "--batch-size", 8]
    command(*flags, "--out", run := tmp_path / "run")
    assert summary(run)["metrics"]["span_f1"] == 1
    assert "teacher" not in summary(run)["baselines"]  # which was scored on other texts
    assert stoker.load(run).labels == ["LOC", "PER"]
    command(*flags, "--out", tmp_path / "paused", "--stop-after", "20 steps", code=75)
    assert any("raw.txt" in place for place in replayed(tmp_path / "paused", 2))
    command("resume", tmp_path / "paused")
    assert_identical(tmp_path / "paused", run)
    scored = json.loads(command("evaluate", run, files / "all.jsonl", "--json").out)["scored_on"]
    assert scored["rows"] == summary(files / "teacher")["scored_on"]["rows"]


def test_no_held_out_text_reaches_the_student(files, tmp_path):
    held, fresh = rows(2, 9, [*NAMES]), "anna is new here"
    lines = [held[0]["text"].upper(), f'"{held[1]["text"]}", she said', fresh, f"{held[2]['text']}!"]
    (tmp_path / "raw.txt").write_text("\r\n".join(lines))
    write_jsonl(tmp_path / "rows.jsonl", [{"text": "\n".join(lines)}])
    (tmp_path / "page.md").write_text("\n\n".join(lines).replace("new", "[new](/x)"))
    config = Config(val=files / "val.jsonl", teacher=files / "teacher", unlabelled=tmp_path)
    corpus = read_corpus(files / "few.jsonl", config, Lineage(), lambda _: None)
    assert [(document.text, document.spans) for document in corpus.unlabelled] == [(fresh, [])] * 3


def test_what_a_teacher_cannot_do_is_refused(files, tmp_path):
    def refusal(data, *flags):
        return command(
            "train", "tag", data, *flags, "--preset", "offline", "--out", tmp_path / "run", code=2
        ).err

    teacher = ["--teacher", files / "teacher"]
    assert "need a --teacher" in refusal(files / "few.jsonl", "--unlabelled", files / "raw.txt")
    seen = write_jsonl(tmp_path / "seen.jsonl", rows(0, 3, [*NAMES]))
    assert "that the teacher trained on" in refusal(files / "few.jsonl", *teacher, "--test", seen)
    assert "Pass --val" in refusal(seen, *teacher)
    other = write_jsonl(tmp_path / "other.jsonl", [{"text": "we", "spans": [[0, 2, "ORG"]]}])
    assert "would teach" in refusal(other, *teacher, "--val", files / "val.jsonl")


def test_soft_labels_go_by_place_in_the_text_and_mix_by_weight():
    theirs = np.array([[0.1, 0.6, 0.3], [0.5, 0.4, 0.1]], np.float32)
    found = aligned(theirs, np.array([[0, 2], [3, 5]]), np.array([[0, 1], [1, 2], [2, 3], [3, 9]]))
    np.testing.assert_allclose(found, [[0.1, 0.6, 0.3], [0.1, 0, 0.9], [1, 0, 0], [0.5, 0.4, 0.1]], 1e-6)
    mixed = Taught(theirs, labelled_words=1, weight=0.25).soft_labels(np.array([0, 1]), np.array([2, 0]))
    np.testing.assert_allclose(mixed, [[0.025, 0.15, 0.825], theirs[1]], 1e-6)
