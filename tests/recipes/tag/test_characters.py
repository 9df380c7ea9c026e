"""Spans that begin or end inside a word, and even inside one of the encoder's tokens."""

import json
import random
import re
import unicodedata

import pytest
from support.commands import command, write_jsonl
from support.toy import summary

import stoker
from stoker.recipes.tag.data import portable

# What stands before a name, the name, and what follows it.
WORDS = [
    *(("", city, particle) for city in ("서울", "부산") for particle in ("에", "에서")),
    ("و", "بغداد", ""),
    ("", "Berlin", "besuch"),
    ("", "Ankara", "dan"),
    ("去", "北京", "了"),
    ("", "パリ", "へ"),
]
OTHERS = ["오늘", "heute", "bugün", "اليوم"]


def rows(count, seed):
    chance = random.Random(seed)
    for number in range(count):
        before, name, after = chance.choice(WORDS)
        before = " ".join([*chance.choices(OTHERS, k=chance.randint(0, 2)), before]).lstrip()
        text = f"{before}{name}{after} {chance.choice(OTHERS)} ann.{seed}{number}@example.org"
        yield {"text": text, "spans": [[len(before), len(before) + len(name), "place"]]}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("characters")
    flags = ["--preset", "offline", "--steps", 60, "--batch-size", 16, "--lr", 4e-3, "--max-tokens", 32]
    command("train", "tag", write_jsonl(folder / "a.jsonl", rows(200, 0)), *flags, "--out", folder / "run")
    return folder / "run"


@pytest.mark.parametrize("form", ["NFC", "NFD"])
def test_a_name_is_found_without_its_particle_clitic_or_compound_in_any_normal_form(run, form):
    vocabulary = json.loads((run / "model" / "encoder" / "tokenizer.json").read_text())["model"]["vocab"]
    assert {"서울에서", "Berlinbesuch"} <= vocabulary.keys()
    assert summary(run)["metrics"]["span_f1"] > 0.95
    fresh = list(rows(40, 1))
    lines = stoker.load(run).predict([unicodedata.normalize(form, row["text"]) for row in fresh])
    for row, line in zip(fresh, lines, strict=True):
        [(start, end, _)] = row["spans"]
        edges = [len(unicodedata.normalize(form, row["text"][:at])) for at in (start, end)]
        assert [[span["start"], span["end"]] for span in line["spans"]] == [edges]


def test_a_child_goes_on_tagging_characters_with_its_parents_heads(run, tmp_path):
    whole = [{"text": f"heute Berlin {n}", "spans": [[6, 12, "Place"]]} for n in range(20)]
    flags = ["--init", run / "model", "--steps", 1, "--lr", 0, "--out", tmp_path / "run"]
    command("train", "tag", write_jsonl(tmp_path / "a.jsonl", whole), *flags)
    texts = [row["text"] for row in rows(10, 1)]
    ours, theirs = (stoker.load(model).predict(texts, threshold=0.5) for model in (tmp_path / "run", run))
    for span in (span for line in ours + theirs for span in line["spans"]):
        del span["score"]  # each is calibrated on its own validation texts
    assert ours == theirs


def test_the_export_gives_the_same_spans_and_no_file_holds_a_text(run, tmp_path):
    import onnxruntime

    assert "--to onnx" in command("export", run, "--to", "hf", "--out", tmp_path / "a", code=2).err
    command("export", run, "--to", "onnx", "--out", tmp_path / "a")
    session = onnxruntime.InferenceSession(tmp_path / "a" / "model.onnx")
    tagger = portable.Tagger(lambda feed: session.run(None, feed)[0], tmp_path / "a")
    [line] = stoker.load(run).predict([" ".join(row["text"] for row in rows(40, 1))])
    assert tagger(line["text"]) == [pytest.approx(span, abs=1e-4) for span in line["spans"]] != []
    for file in (*(tmp_path / "a").rglob("*.*"), *(run / "model").rglob("*.*")):
        assert not re.search(rb"ann\.\d|@example", file.read_bytes()), file
