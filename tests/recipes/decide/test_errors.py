"""Predictions for a colleague, where a model is wrong, and two runs side by side."""

import csv
import json
import math
import random

import numpy as np
import openpyxl
import pytest
from scipy import stats
from sklearn.metrics import confusion_matrix, precision_recall_fscore_support
from support.commands import command, write_csv, write_jsonl
from support.pages import Page
from support.toy import summary

pytestmark = pytest.mark.filterwarnings("ignore::stoker.StokerWarning")
HEADER = ["ticket", "size", "noise", "choice", "closed_as", "label"]
CLASSES = ["=petit", "moyen", "<b>très grand"]


def tickets(count, seed):
    chance = random.Random(seed)
    for number in range(count):
        size = round(chance.uniform(0, 3), 3)
        label = CLASSES[int(min(2.9, max(0, size + chance.gauss(0, 0.3))))]
        leak = CLASSES.index(label) + round(chance.gauss(0, 0.1), 3)
        yield [f"00{seed}{number}", size, round(chance.random(), 3), chance.choice("ab"), leak, label]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tickets")
    train = write_csv(folder / "train.csv", HEADER, tickets(400, 1))
    flags = ["--test", write_csv(folder / "test.csv", HEADER, tickets(150, 2)), "--steps", 40]
    flags += ["--ignore", "ticket"]
    command("train", "decide", train, *flags, "closed_as", "--out", folder / "honest")
    command("train", "decide", train, *flags, "--numeric", "closed_as", "--out", folder / "leaking")
    return folder


def read(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_a_table_begins_with_the_kept_columns_the_choice_and_its_confidence(folder, tmp_path):
    arguments = ["predict", folder / "honest", folder / "test.csv"]
    lines = command(*arguments, "--keep", "Ticket", "choice").lines
    assert [(own["ticket"], own["input_choice"]) for own in lines] == [(r[0], r[3]) for r in tickets(150, 2)]
    command(*arguments, "--out", tmp_path / "a.csv")
    assert list(read(tmp_path / "a.csv")[0])[:3] == ["choice", "confidence", "abstain"]
    command(*arguments, "--keep", "ticket", "--out", tmp_path / "a.xlsx")
    header, *rows = openpyxl.load_workbook(tmp_path / "a.xlsx").active.values
    assert header[:3] == ("ticket", "choice", "confidence")
    assert [row[:3] for row in rows] == [
        (own["ticket"], own["choice"], pytest.approx(max(own["probabilities"].values()))) for own in lines
    ]
    assert 'no column "id"' in command(*arguments, "--keep", "id", code=2).err


def test_a_kept_value_from_json_keeps_its_type(folder, tmp_path):
    rows = [{"id": own, "size": 1.5, "noise": 0.5, "choice": "a"} for own in (17, "017", None)]
    lines = command(
        "predict", folder / "honest", write_jsonl(tmp_path / "a.jsonl", rows), "--keep", "id"
    ).lines
    assert [line["id"] for line in lines] == [17, "017", None]


def test_evaluate_writes_each_row_and_its_scores_by_class_are_scikit_learns(folder, tmp_path):
    rows = [*tickets(150, 2), ["x", 1.0, 0.5, "a", 0, "géant"]]
    data, out = write_csv(tmp_path / "a.csv", HEADER, rows), tmp_path / "rows.jsonl"
    scores = json.loads(
        command("evaluate", folder / "honest", data, "--keep", "ticket", "--out", out, "--json").out
    )
    *lines, unknown = map(json.loads, out.read_text().splitlines())
    assert (unknown["answer"], unknown["right"], unknown["loss"], unknown["line"]) == (
        "géant",
        False,
        None,
        152,
    )
    predicted = command("predict", folder / "honest", data).lines
    for line, row, own in zip(lines, rows, predicted, strict=False):
        assert (line["ticket"], line["size"], line["answer"]) == (row[0], str(row[1]), row[-1])
        assert (line["prediction"], line["right"]) == (own["choice"], own["choice"] == row[-1])
        assert line["loss"] == pytest.approx(-math.log(own["probabilities"][row[-1]]), abs=1e-5)
    true, given = ([line[key] for line in lines] for key in ("answer", "prediction"))
    expected = zip(*precision_recall_fscore_support(true, given, labels=CLASSES), strict=True)
    for found in (scores, summary(folder / "honest")):
        by_class = [found["by_class"][name] for name in CLASSES]
        listed = [[own[key] for key in ("precision", "recall", "f1", "rows")] for own in by_class]
        np.testing.assert_allclose(listed, expected := list(expected))
        counts = confusion_matrix(true, given, labels=CLASSES) * (1 - np.eye(3))
        worst = found["confusions"][0]
        assert (
            worst["rows"]
            == counts.max()
            == counts[*map(CLASSES.index, [worst["answer"], worst["prediction"]])]
        )
    assert (
        "would overwrite the input" in command("evaluate", folder / "honest", data, "--out", data, code=2).err
    )


def test_a_leaking_column_stands_out_in_the_report(folder):
    honest, leaking = (summary(folder / name) for name in ("honest", "leaking"))
    assert next(iter(honest["columns"])) == "size" and honest["columns"]["closed_as"] == {"kind": "not used"}
    assert (
        honest["columns"]["size"]["accuracy_fall"] > 0.3 > 0.1 > honest["columns"]["noise"]["accuracy_fall"]
    )
    assert next(iter(leaking["columns"])) == "closed_as"
    assert any('leans on "closed_as"' in remark for remark in leaking["remarks"])
    page = Page(folder / "leaking")
    assert {"Columns, by how much they matter", "Scores by class, lowest F1 first"} <= {
        *page.texts["figcaption"]
    }
    assert "<b>très grand" in page.texts["td"] and "b" not in page.attributes


def test_of_two_text_columns_the_one_with_the_answer_matters(tmp_path):
    chance, words = random.Random(0), "red green blue amber teal grey pink".split()
    rows = [
        [
            " ".join(chance.choices(words, k=6)),
            f"{' '.join(chance.choices(words, k=4))} {label} please",
            label,
        ]
        for label in ["refund", "delivery"] * 150
    ]
    data = write_csv(tmp_path / "a.csv", ["subject", "body", "label"], rows)
    flags = ["--text", "subject", "body", "--preset", "offline", "--steps", 24, "--batch-size", 4]
    command("train", "decide", data, *flags, "--out", tmp_path / "run")
    columns = summary(tmp_path / "run")["columns"]
    assert columns["body"]["accuracy_fall"] > 0.2 and abs(columns["subject"]["accuracy_fall"]) < 0.1


def test_two_runs_on_the_same_rows_get_a_paired_interval_and_the_rows_that_changed(folder, tmp_path):
    said = command("report", folder / "honest", folder / "leaking", "--out", tmp_path / "report.html").err
    before, after = (
        np.array([line["choice"] for line in command("predict", folder / name, folder / "test.csv").lines])
        for name in ("honest", "leaking")
    )
    true = np.array([row[-1] for row in tickets(150, 2)])
    gains = (after == true).astype(float) - (before == true)
    assert f"leaking beats honest: {100 * gains.mean():+.2f} points in accuracy" in said
    bounds = said.partition("interval ")[2].partition(")")[0].split(" to ")
    assert list(map(float, bounds)) == pytest.approx(
        100 * np.array(stats.ttest_1samp(gains, 0).confidence_interval()), abs=1.2
    )
    page = Page(tmp_path)
    places = {text for text in page.texts["td"] if "test.csv, line" in text}
    assert {int(place.rpartition(" ")[2]) - 2 for place in places} == {
        *np.flatnonzero(before != after).tolist()
    }
    assert {"honest", "leaking"} <= {*page.texts["span"]} and "b" not in page.attributes
    assert "first weights" in page.texts["td"]
