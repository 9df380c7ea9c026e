"""A trained model: what its folder holds, and that a value is one value however it arrives."""

import dataclasses
import datetime
import functools
import json
import random
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import load_file
from support.commands import command, write_csv
from support.tables import prepare

import stoker
from stoker.inputs.cache import key_of
from stoker.recipes.decide.config import Config
from stoker.recipes.decide.data.schema import stored_examples
from stoker.recipes.decide.model.privacy import round_knots

STORED = Path(__file__).parents[2] / "stored" / "format-1"
HEADER = ["email", "salary", "branch", "zip", "question", "label"]
QUESTIONS = ["Does Anna get a loan?", "Is Bert ill?"]
FLAGS = ["--categorical", "branch", "--steps", 30]
pytestmark = pytest.mark.filterwarnings("ignore::stoker.StokerWarning")


def people(count, seed=0):
    chance = random.Random(seed)
    for _ in range(count):
        email, branch = f"person{chance.randrange(12)}@example.org", chance.choice(["1.0", "2.0", "NA", ""])
        place, question = chance.choice(["02139", "10001"]), chance.choice(QUESTIONS)
        yield [email, chance.randrange(20_000, 250_000), branch, place, question, chance.choice("xy")]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("people")
    command(
        "train", "decide", write_csv(folder / "a.csv", HEADER, people(150)), *FLAGS, "--out", folder / "run"
    )
    return folder / "run"


@pytest.fixture(scope="module")
def export(run):
    pytest.importorskip("onnxruntime")
    command("export", run, "--to", "onnx", "--out", run.parent / "export")
    return run.parent / "export"


def test_neither_a_model_folder_nor_its_export_holds_a_cell(run, export):
    files = [file for folder in (run / "model", export) for file in folder.rglob("*") if file.is_file()]
    content = b"\n".join(file.read_bytes() for file in files).lower()
    assert not re.search(rb"example\.org|anna get|bert ill|\b02139\b", content)
    numbers = {float(number) for number in re.findall(rb"\b\d{5,6}\b(?:\.\d+)?", content)}
    assert not numbers & {row[1] for row in people(150)}
    keys = load_file(run / "model" / "model.safetensors")["records.of_main.features.keys"]
    assert key_of("email\0=person1@example.org") not in keys


def test_two_models_hash_a_value_differently(run, tmp_path):
    other = prepare(write_csv(tmp_path / "a.csv", HEADER, people(150, 1)), Config()).schema
    own = json.loads((run / "model" / "decide.json").read_text())["tasks"]["main"]["schema"]
    assert len(own["categories"][0]) == 12
    assert not set(own["categories"][0]) & set(other.category_hashes[0])


@pytest.mark.parametrize("cells", [[0, 1], [-3, 0, 10, 1000, 2000], [1e-9, 0.1, 0.1 + 1e-9, 5e15], range(99)])
def test_knots_rise_near_their_values_and_lie_on_none(cells):
    knots = round_knots(list(map(float, cells)), np.array([*cells, *[cells[1]] * 20], float))
    assert (np.diff(knots) > 0).all()
    assert not set(knots) & set(cells)
    assert np.abs(np.interp(knots, cells, range(len(cells))) - range(len(cells))).max() <= 0.2501
    assert np.interp(knots[1], cells, range(len(cells))) == pytest.approx(1, abs=0.0201)


def test_a_run_of_format_1_finishes_with_a_model_that_holds_no_cell(tmp_path):
    for name in ("table.csv", "table-test.csv"):
        shutil.copy(STORED / name, tmp_path)
    command("resume", run := shutil.copytree(STORED / "table-paused", tmp_path / "table-paused"))
    schema = json.loads((run / "model" / "decide.json").read_text())["tasks"]["main"]["schema"]
    assert "north" not in json.dumps(schema)
    assert not any(knot.is_integer() for knot in schema["knots"][0])
    assert (
        key_of("region\0=north")
        not in load_file(run / "model" / "model.safetensors")["records.of_main.features.keys"]
    )
    rows = [{"age": age, "region": region} for age in (20, 45, 69) for region in ("north", "east")]
    new, old = (stoker.load(folder).predict(rows) for folder in (run, STORED / "table-finished"))
    assert [line["probabilities"] for line in new] == [
        pytest.approx(line["probabilities"], abs=1e-3) for line in old
    ]


def test_init_takes_over_the_categories_of_a_format_1_model(tmp_path):
    flags = [
        "--init",
        STORED / "table-finished",
        "--new-data",
        "--steps",
        1,
        "--lr",
        0,
        "--out",
        tmp_path / "run",
    ]
    command("train", "decide", STORED / "table.csv", *flags)
    new, old = (stoker.read_weights(run) for run in (tmp_path / "run", STORED / "table-finished" / "model"))
    assert new["records.of_main.features.weight"][-3:].equal(old["records.of_main.features.weight"][-3:])


def test_a_file_and_its_data_frame_get_the_same_answers(run):
    lines = command("predict", run, run.parent / "a.csv").lines
    answers = stoker.load(run).predict(pd.read_csv(run.parent / "a.csv"))
    assert [{"row": number} | line for number, line in enumerate(answers, 1)] == lines


def test_a_model_of_format_1_finds_its_codes_in_a_data_frame():
    model = stoker.load(STORED / "table-finished")
    rows = [{"age": 30, "region": region} for region in ("east", "north", "south")]
    expected = model.predict(rows)
    schema = model._model.schemas["main"]
    model._model.schemas["main"] = dataclasses.replace(schema, categories=[["1.0", "2.50", "na"]])
    assert model.predict(pd.DataFrame({"age": 30, "region": [1, 2.5, None]})) == expected


@pytest.mark.parametrize("seed", range(3))
def test_every_format_of_a_table_gives_the_same_features_split_and_answers(tmp_path, seed):
    chance, start = random.Random(seed), datetime.datetime(2024, 3, 30)
    makers = {
        "number": lambda: round(chance.uniform(-1e4, 1e4), chance.randrange(4)),
        "code": lambda: float(chance.randrange(4)),
        "word": lambda: chance.choice(["red", "Red", "dark  blue", "NA", "None"]),
        "flag": lambda: chance.random() < 0.5,
        "day": lambda: start + datetime.timedelta(days=chance.randrange(3)),
        "moment": lambda: (start + datetime.timedelta(hours=12 * chance.randrange(4))).replace(
            tzinfo=datetime.UTC
        ),
    }
    frame = pd.DataFrame(
        {
            name: [make() if chance.random() > 0.1 else None for _ in range(60)]
            for name, make in makers.items()
        }
    )
    frame["label"] = [float(chance.randrange(3)) for _ in range(60)]
    frame["moment"] = frame["moment"].dt.tz_convert(datetime.timezone(datetime.timedelta(hours=seed)))
    frame.to_csv(tmp_path / "a.csv", index=False)
    frame.to_parquet(tmp_path / "a.parquet")
    frame.to_json(tmp_path / "a.jsonl", orient="records", lines=True, date_format="iso")
    frame.assign(moment=frame["moment"].map(lambda t: t.isoformat(), "ignore")).to_excel(
        tmp_path / "a.xlsx", index=False
    )
    config = Config(categorical=("code", "day", "moment"))
    first, *others = (
        prepare(tmp_path / f"a.{suffix}", config) for suffix in ("csv", "parquet", "jsonl", "xlsx")
    )
    assert len(first.schema.columns) == 6
    for other in others:
        assert list(stored_examples(other.splits["val"])) == list(stored_examples(first.splits["val"]))
        assert (other.fingerprints, other.schema.categories) == (first.fingerprints, first.schema.categories)
    flags = ["--categorical", *config.categorical, "--steps", 2, "--out", tmp_path / "run"]
    command("train", "decide", tmp_path / "a.parquet", *flags)
    model = stoker.load(tmp_path / "run")
    expected = [{"row": number} | line for number, line in enumerate(model.predict(frame), 1)]
    gaps = {"keep_default_na": False, "na_values": ["", "NA"]}  # else pandas makes "None" one of them
    for suffix, read in {
        "csv": functools.partial(pd.read_csv, **gaps),
        "xlsx": functools.partial(pd.read_excel, **gaps),
        "parquet": pd.read_parquet,
        "jsonl": functools.partial(pd.read_json, lines=True),
    }.items():
        assert command("predict", tmp_path / "run", tmp_path / f"a.{suffix}").lines == expected, suffix
        lines = model.predict(read(tmp_path / f"a.{suffix}"))
        assert [{"row": number} | line for number, line in enumerate(lines, 1)] == expected, suffix


def test_predict_writes_a_numbered_line_for_each_row_and_abstains_on_blank_ones(run, tmp_path):
    one, other = people(2, 5)
    rows = [one, [""] * 6, [], [other[0], "", *other[2:]], other]
    lines = command("predict", run, write_csv(tmp_path / "a.csv", HEADER, rows)).lines
    assert [(line["row"], line["abstain"]) for line in lines] == list(enumerate([0, 1, 1, 1, 0], 1))


def test_a_column_that_training_always_had_may_not_be_blank_throughout(run, tmp_path):
    rows = [[row[0], "", *row[2:]] for row in people(600, 1)]
    for name in ("predict", "evaluate"):
        done = command(name, run, write_csv(tmp_path / "a.csv", HEADER, rows), code=2)
        assert (done.out, '--ignore "salary"' in " ".join(done.err.split())) == ("", True)
    model, frame = stoker.load(run), pd.DataFrame(people(9, 1), columns=HEADER)
    with pytest.raises(stoker.InputError, match="blank in every row"):
        model.predict(frame.assign(salary=None))
    assert len(model.predict(frame.assign(branch=None))) == 9
    with pytest.warns(stoker.StokerWarning, match='1 rows have no "salary"'):
        assert model.predict(frame.assign(salary=None)[:1])[0]["abstain"]


def test_an_export_gives_predicts_answer_or_an_error(run, export, monkeypatch):
    monkeypatch.chdir(export)
    monkeypatch.syspath_prepend(export)
    monkeypatch.setattr("sys.dont_write_bytecode", True)
    exec(re.search(r"```python\n(.*?)```", (export / "README.md").read_text(), re.DOTALL)[1], card := {})
    for name in [name for name in sys.modules if name.partition(".")[0] == "inputs"]:
        del sys.modules[name]
    usual = dict(zip(HEADER[:5], next(people(1)), strict=False))
    changes = [{"email": email} for email in (" PERSON1@example.org", "nobody", "#N/A", None)]
    changes += [{"branch": branch} for branch in (1, 2.0, "1.00", "n/a", np.nan)]
    changes += [{"zip": 2139}, {"zip": "2139"}, {"salary": "5e4"}, {"question": QUESTIONS[1].upper()}]
    rows = [usual | change for change in [*changes, dict.fromkeys(HEADER[:4])]]
    probabilities, abstain, _ = card["session"].run(None, card["build"](rows))
    lines = stoker.load(run).predict(rows)
    assert probabilities[:, 0] == pytest.approx([line["probabilities"]["x"] for line in lines], abs=1e-5)
    assert abstain.tolist() == [line["abstain"] for line in lines]
    for change in (
        {"salary": "1,500"},
        {"question": "Who?"},
        {"question": ""},
        {"Choices": ["x"]},
        {"choices": "x"},
    ):
        with pytest.raises(ValueError, match=r"plain|question|hoices"):
            card["build"]([usual | change])
