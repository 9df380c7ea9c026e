"""Each export is used as its own model card says, and held against `stoker.load`."""

import json
import random
import re
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from support.commands import command, write_csv, write_jsonl
from support.encoders import tiny_bert
from support.tables import TOPICS, WORDS

import stoker
from stoker.recipes.tag import export
from stoker.recipes.tag.evaluation import quantized

STORED = Path(__file__).parents[1] / "stored" / "format-1"
SENTENCE = "Anna Berg lives in Oslo."


@pytest.fixture
def exported(tmp_path, monkeypatch):
    def export(model, form):
        """The variables that the card's examples leave."""
        command("export", model, "--to", form, "--out", tmp_path / form)
        monkeypatch.chdir(tmp_path / form)
        monkeypatch.syspath_prepend(tmp_path / form)
        variables = {}
        for program in re.findall(r"```python\n(.*?)```", Path("README.md").read_text(), re.DOTALL):
            exec(program, variables)
        for file in Path().rglob("*.*"):
            assert not re.search(rb"(from|import) stoker|site-packages", file.read_bytes()), file
        return variables

    yield export
    for name in [name for name in sys.modules if name.partition(".")[0] == "inputs"]:
        del sys.modules[name]


def tickets(count, seed):
    chance = random.Random(seed)
    for _ in range(count):
        topic = chance.choice(list(TOPICS))
        words = " ".join([*chance.sample(TOPICS[topic], 2), *chance.choices(WORDS, k=chance.randint(1, 5))])
        age, plan = chance.choice([None, *range(18, 80)]), chance.choice(["Basic", "gold"])
        yield {"text": words, "age": age, "plan": plan, "label": topic if (age or 0) > 35 else "NA"}


def assert_decides_alike(variables, model, rows):
    build = variables["build"]
    probabilities, abstain, selected, *sets = variables["session"].run(None, build(rows))
    lines = stoker.load(model).predict(rows)
    own = [[line["probabilities"].get(choice, 0) for choice in build.choices] for line in lines]
    assert probabilities == pytest.approx(np.array(own), abs=1e-4)
    assert abstain.tolist() == [line["abstain"] for line in lines]
    chosen = [set(np.array(build.choices)[row]) for row in selected]
    assert chosen == [set(line.get("selected", [line["choice"]])) for line in lines]
    covering = [set(np.array(build.choices)[row]) for found in sets for row in found]
    assert covering == [set(line["prediction_set"]) for line in lines if "prediction_set" in line]
    return abstain


def test_decide_keeps_its_blend_its_calibration_and_its_abstention(exported, tmp_path):
    train, val = (write_jsonl(tmp_path / f"{seed}.jsonl", tickets(300, seed)) for seed in (0, 1))
    flags = ["--encoder", tiny_bert(tmp_path / "bert", WORDS), "--none", "other", "--max-error", 0.2]
    command(
        "train",
        "decide",
        train,
        "--val",
        val,
        *flags,
        "--text",
        "text",
        "--coverage",
        0.98,
        "--steps",
        40,
        "--out",
        tmp_path / "run",
    )
    calibration = json.loads((tmp_path / "run" / "summary.json").read_text())["calibration"]
    assert calibration["temperature"] != 1
    assert calibration["lexical_share"] > 0 < calibration["trees_share"]
    rows = [row | ({"choices": ["NA", "007"]} if n % 3 == 0 else {}) for n, row in enumerate(tickets(60, 2))]
    rows[1]["question"] = "Is it urgent?"
    assert 0 < assert_decides_alike(exported(tmp_path / "run", "onnx"), tmp_path / "run", rows).mean() < 1


def test_decide_keeps_the_thresholds_of_several_answers_over_bytes_and_a_grid(exported, tmp_path):
    rows = [
        {"text": row["text"], "board": ["xo/.x", "oo/x."][n % 2], "label": [row["label"], *["odd"] * (n % 2)]}
        for n, row in enumerate(tickets(120, 0))
    ]
    flags = ["--kind", "several", "--preset", "offline", "--text", "text", "--grid", "board", "--steps", 12]
    command("train", "decide", write_jsonl(tmp_path / "a.jsonl", rows), *flags, "--out", tmp_path / "run")
    assert_decides_alike(exported(tmp_path / "run", "onnx"), tmp_path / "run", rows[:20])


@pytest.mark.parametrize("form", ["onnx", "hf"])
def test_tag_gives_the_same_spans_on_long_and_blank_texts(exported, form):
    texts = ["", " ", "the pin is late", "the cafe\u0301 card is late, " * 60, "the pin is late\n\n" * 60]
    lines = stoker.load(STORED / "tag-model").predict(texts)
    assert lines[3]["spans"][-1]["end"] > 1000
    tagger = exported(STORED / "tag-model", form)["tagger"]
    for text, line in zip(texts, lines, strict=True):
        assert tagger(text) == [pytest.approx(span, abs=1e-4) for span in line["spans"]]


def test_tag_in_int8_is_scored_as_evaluate_scores_it_and_refused_if_it_strays(tmp_path, monkeypatch):
    scores = mock.Mock(wraps=quantized.scores)
    monkeypatch.setattr(quantized, "scores", scores)
    model, test = STORED / "tag-model", STORED / "tag.jsonl"
    done = command("export", model, "--to", "onnx", "--int8", "--test", test, "--out", tmp_path)
    table = [line.split() for line in done.err.splitlines()[-3:]]
    exact, rounded = (dict(zip(table[0][1:], map(float, row[1:]), strict=True)) for row in table[1:])
    expected = json.loads(command("evaluate", model, test, "--all-rows", "--json").out)["metrics"]
    for name in ("token_f1", "span_f1"):
        assert 0 < exact[name] == pytest.approx(expected[name], abs=1e-4)
    assert 0 == exact["probability_change"] < rounded["probability_change"] < 0.05
    monkeypatch.setattr(quantized, "_LARGEST_CHANGE", 0)
    with pytest.raises(stoker.StokerError, match=r"In int8.*Leave out --int8"):
        quantized.scores(tmp_path, *scores.call_args.args[1:-2], None, print)


def test_words_outside_spans_do_not_hide_what_int8_changes():
    plain = [[1, 0]] * 1000
    ours, theirs = np.array([*plain, [0, 1], [0, 1]]), np.array([*plain, [0, 1], [0.6, 0.4]])
    assert quantized.probability_change(ours, theirs) == pytest.approx(0.3)


def test_a_stored_distill_model_gives_the_same_embedding_in_transformers(exported):
    own = stoker.load(STORED / "distill-model").embed([SENTENCE])
    assert exported(STORED / "distill-model", "hf")["embedding"].detach().numpy() == pytest.approx(
        own, abs=1e-4
    )


def test_forecast_gives_the_same_distributions_from_bare_prices(exported):
    found = exported(STORED / "forecast-model", "onnx")
    lines = stoker.load(STORED / "forecast-model").predict(found["prices"])
    for name in ("mu", "scale", "nu"):
        assert found[name].ravel() == pytest.approx([line[name] for line in lines], rel=1e-4)


def test_an_export_that_differs_from_its_model_is_not_written(tmp_path, monkeypatch):
    def spoilt(transformers, model):
        tokenizer = wrapped(transformers, model)
        tokenizer.backend_tokenizer.normalizer = None
        return tokenizer

    wrapped = export._wrapped
    monkeypatch.setattr(export, "_wrapped", spoilt)
    assert (
        "differ" in command("export", STORED / "tag-model", "--to", "hf", "--out", tmp_path / "a", code=1).err
    )
    assert not list(tmp_path.iterdir())


def test_what_cannot_be_exported_is_explained(tmp_path):
    out = ["--out", tmp_path / "a"]
    assert (
        "tag, distill, and this is a decide"
        in command("export", STORED / "decide-model", "--to", "hf", *out, code=2).err
    )
    assert "your own model" in command("export", STORED / "own-finished", "--to", "onnx", *out, code=2).err
    assert "Pass --to" in command("export", STORED / "tag-model", *out, code=2).err
    assert (
        "--int8 goes with"
        in command("export", STORED / "tag-model", "--to", "hf", "--int8", *out, code=2).err
    )
    write_csv(tmp_path / "mine.csv", ["a"], [])
    assert (
        "not an empty folder"
        in command("export", STORED / "tag-model", "--to", "hf", "--out", tmp_path, code=2).err
    )
