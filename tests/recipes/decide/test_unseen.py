"""Choices and questions that training never had. To a random encoder, a word is like itself and no other."""

import json
import random
import re
import sys

import numpy as np
import pytest
import scipy.special
from safetensors.torch import load_file, save_file
from support.commands import command, replayed, write_jsonl
from support.encoders import tiny_bert
from support.serving import serving
from support.toy import assert_identical, summary

import stoker
from stoker.nn.encoders import PretrainedEncoder

KNOWN = "card pin loan fee cash cheque rate limit refund branch".split()
NEW = ["pension", "mortgage"]
FILLERS = "my the please help".split()


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    folder = tiny_bert(tmp_path_factory.mktemp("bert"), [*KNOWN, *NEW, *FILLERS, "is", "it", "about"])
    weights = {name: own.clone() for name, own in load_file(folder / "model.safetensors").items()}
    weights["embeddings.position_embeddings.weight"] /= 4
    save_file(weights, folder / "model.safetensors")
    return folder


def texts(count, topics, each, seed):
    chance = random.Random(seed)
    for _ in range(count):
        own = chance.sample(topics, each)
        words = 2 * own + chance.choices(FILLERS, k=3)
        yield " ".join(chance.sample(words, len(words))), own


def train(folder, rows, *flags, out="run", code=0):
    files = [write_jsonl(folder / f"{name}.jsonl", own) for name, own in rows.items()]
    command("train", "decide", files[0], "--test", files[1], *flags, "--out", folder / out, code=code)
    return folder / out


@pytest.fixture
def encoded(monkeypatch):
    """The lengths of the texts that an encoder reads."""
    read, states = [], PretrainedEncoder.token_states
    monkeypatch.setattr(
        PretrainedEncoder, "token_states", lambda self, own: read.extend(own.lengths) or states(self, own)
    )
    return read


def labelled(name=str):
    splits = {"train": texts(400, KNOWN, 1, 0), "test": texts(120, KNOWN + NEW, 1, 1)}
    return {split: [{"text": t, "label": name(own)} for t, [own] in rows] for split, rows in splits.items()}


def test_a_new_choice_is_found_by_its_name_with_a_probability_that_fine_tuning_does_not_move(tmp_path, bert):
    flags = ["--encoder", bert, "--steps", 12, "--no-lexical", "--none", "other"]
    tuned = train(tmp_path, labelled(), *flags, "--encoder-lr", 3e-3)
    frozen = train(tmp_path, labelled(), *flags, "--freeze-encoder", out="frozen")
    assert [(run / "model" / "pretrained.safetensors").exists() for run in (tuned, frozen)] == [True, False]
    table = summary(tuned)["tables"]["rows by their choices"]
    assert min(table[f"{rows} answer, among all"]["accuracy"] for rows in ("seen", "unseen")) > 0.9
    scored = json.loads(command("evaluate", tuned, tmp_path / "test.jsonl", "--json").out)
    assert scored["tables"]["rows by their choices"] == {
        n: pytest.approx(own, abs=1e-5) for n, own in table.items()
    }
    rows = [
        {"text": "my pension the pension please", "choices": ["card", *NEW]},
        {"text": "my pension card help card pension", "choices": ["pension", "card"]},
        {"text": "loan please my loan the", "choices": NEW},
        {"text": "loan please my loan the"},
    ]
    lines, others = (stoker.load(run).predict(rows) for run in (tuned, frozen))
    assert [lines[row]["choice"] for row in (0, 2, 3)] == ["pension", "other", "loan"]
    assert [sum(line["probabilities"].values()) for line in lines] == pytest.approx([1] * 4)
    ours, theirs = (scipy.special.logit(own[1]["probabilities"]["pension"]) for own in (lines, others))
    assert (ours, abs(ours) < 10) == (pytest.approx(theirs, abs=0.05), True)  # short of the floor


def test_names_that_say_nothing_are_found_out(tmp_path, bert):
    numbered = labelled(lambda name: f"class {[*KNOWN, *NEW].index(name)}")
    run = train(tmp_path, numbered, "--encoder", bert, "--steps", 1, "--freeze-encoder")
    assert "is not calibrated for new choices" in summary(run)["remarks"][0]
    assert not (run / "model" / "matchers.safetensors").exists()


def test_among_several_a_new_choice_is_selected_where_it_applies(tmp_path, bert):
    rows = {"train": texts(400, KNOWN, 2, 0), "test": texts(9, KNOWN, 2, 1)}
    rows = {split: [{"text": text, "label": own} for text, own in part] for split, part in rows.items()}
    run = train(tmp_path, rows, "--kind", "several", "--encoder", bert, "--steps", 2, "--freeze-encoder")
    asked = list(texts(60, KNOWN + NEW, 2, 2))
    lines = stoker.load(run).predict([text for text, _ in asked], ["card", *NEW])
    right = [
        (name in line["selected"]) == (name in own)
        for line, (_, own) in zip(lines, asked, strict=True)
        for name in NEW
    ]
    assert np.mean(right) > 0.93


def questions(topics, count, seed, among):
    return [
        {"text": text, "question": f"Is it about {topic}?", "label": topic in own}
        for text, own in texts(count, among, 2, seed)
        for topic in topics
    ]


def test_a_model_of_many_questions_reads_a_text_once_and_answers_new_questions_like_them(
    tmp_path, bert, encoded, monkeypatch
):
    rows = {"train": questions(KNOWN, 120, 0, KNOWN), "test": questions(KNOWN + NEW, 30, 1, KNOWN + NEW)}
    flags = ["--kind", "yes-no", "--encoder", bert, "--steps", 20, "--batch-size", 8]
    paused = train(tmp_path, rows, *flags, "--stop-after", "9 steps", out="paused", code=75)
    encoded.clear()
    command("resume", paused, "--stop-after", "1 steps", "--checkpoint-every", 1, code=75)
    assert len(encoded) < 8 * 10  # a step of 8 texts has 80 rows
    command("resume", paused)
    assert_identical(paused, run := train(tmp_path, rows, *flags))
    assert len(replayed(run, 5)) == 8
    seen, unseen = summary(run)["tables"]["rows by their questions"].values()
    assert (seen["auroc"] > 0.9, unseen["auroc"] > 0.95, unseen["ece"] < 0.1) == (True, True, True)
    model, text = stoker.load(run), "my card pension card the pension"
    encoded.clear()
    asked = [f"is it about {topic}" for topic in ("card", "pin", "pension", "mortgage")] + ["1234567"]
    lines = model.predict([{"text": text, "question": question} for question in asked])
    assert encoded.count(8) == 2  # by the fine-tuned encoder, and by the pretrained one
    assert [line["choice"] for line in lines[2:4]] == ["yes", "no"]
    flagged = [("unseen_question" in line, line["abstain"]) for line in lines]
    assert flagged == [(0, 0), (0, 0), (1, 0), (1, 0), (1, 1)]
    assert model.predict([text], question=asked[2], max_error=0.3)[0]["abstain"]
    assert not any(b"about" in file.read_bytes() for file in (run / "model").glob("*.*"))

    pytest.importorskip("onnxruntime")
    command("export", run, "--to", "onnx", "--out", tmp_path / "export")
    monkeypatch.chdir(tmp_path / "export")
    monkeypatch.syspath_prepend(tmp_path / "export")
    exec(
        re.search(r"```python\n(.*?)```", (tmp_path / "export" / "README.md").read_text(), re.DOTALL)[1],
        card := {},
    )
    for name in [name for name in sys.modules if name.partition(".")[0] == "inputs"]:
        del sys.modules[name]
    p, abstain, _ = card["session"].run(
        None, card["build"]([{"text": text, "question": q} for q in asked[:3]])
    )
    assert p[:, 1] == pytest.approx([*(line["probabilities"]["yes"] for line in lines[:2]), 0.5], abs=1e-4)
    assert abstain.tolist() == [False, False, True]


def test_a_negated_question_is_not_answered_taught_or_counted_and_jev_gets_no_guess(tmp_path, bert):
    known, new = questions(KNOWN, 60, 0, KNOWN), questions(NEW, 8, 1, KNOWN + NEW)
    negated = [row | {"question": row["question"].replace("Is", "Isn't")} for row in new]
    val = write_jsonl(tmp_path / "val.jsonl", questions(KNOWN, 12, 2, KNOWN) + new + negated)
    flags = ["--kind", "yes-no", "--encoder", bert, "--steps", 1, "--freeze-encoder", "--no-lexical"]
    rows = {"train": known, "test": questions(KNOWN, 2, 3, KNOWN)}
    run = train(tmp_path, rows, *flags, "--val", val)
    model, text = stoker.load(run), "my card pension card the pension"
    lines = model.predict([{"text": text, "question": own[0]["question"]} for own in (new, negated)])
    assert [line["abstain"] for line in lines] == [False, True]
    assert model._setup.tasks["main"].policy.unseen_misses.rows == len(new)

    with serving(run) as served:
        asked = [{"type": "noul", "instructions": own[0]["question"]} for own in (known, new)]
        assert [served.ask(text, a=question).status for question in asked] == [200, 422]

    unlabelled = [{"text": text, "question": own[0]["question"]} for own in (new, negated)]
    flags += [
        "--val",
        val,
        "--teacher",
        run,
        "--unlabelled",
        write_jsonl(tmp_path / "more.jsonl", unlabelled),
    ]
    said = command("train", "decide", tmp_path / "train.jsonl", *flags, "--out", tmp_path / "student").err
    assert "1 train rows have only the teacher's answer" in said


@pytest.mark.parametrize(("kind", "recurring"), [("yes-no", True), ("one", True), ("one", False)])
def test_a_model_answers_a_new_wording_only_if_its_validation_rows_had_some(tmp_path, bert, kind, recurring):
    rows = {"train": questions(KNOWN[:2], 70, 0, KNOWN), "test": questions(KNOWN[:2], 5, 1, KNOWN)}
    for number, row in enumerate(() if recurring else rows["train"]):
        row["question"] += f" {number}"
    run = train(tmp_path, rows, "--kind", kind, "--encoder", bert, "--steps", 1, "--freeze-encoder")
    lines = [stoker.load(run).predict(["my card"], question=f"is it about {t}")[0] for t in ("card", "loan")]
    assert [line["abstain"] for line in lines] == [False, recurring]
