"""The recipe in examples/, installed by pip and used through its entry point."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from support.commands import command, write_csv

import stoker
from stoker.kit import public as kit
from stoker.kit import registry

EXAMPLE = Path(__file__).parents[2] / "examples" / "stoker-regress"
HEADER = ["name", "area", "rooms", "price"]


def houses(numbers):
    """The price is 3 an area and 20 a room, and no two houses have the same area."""
    return [[f"house {n}", 30 + n / 4, n % 5, 3 * (30 + n / 4) + 20 * (n % 5)] for n in numbers]


def train(data, out, *flags, code=0):
    flags = flags if "--budget" in flags else ("--steps", 40, *flags)
    return command("train", "regress", data, "--label", "price", "--out", out, *flags, code=code)


def summary_of(run):
    return json.loads((run / "summary.json").read_text())


def trained_on(run, numbers):
    keys = np.array([kit.key_of(repr([float(x) for x in row[1:3]])) for row in houses(numbers)])
    return set(np.array(numbers)[kit.lineage_of(run).trained_on({"row": keys})].tolist())


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """pip builds in the source folder, so it gets a copy."""
    folder = tmp_path_factory.mktemp("regress")
    install = ["install", "--quiet", "--no-index", "--no-deps", "--no-build-isolation", "--target", "site"]
    source = shutil.copytree(EXAMPLE, folder / "source")
    subprocess.run([sys.executable, "-m", "pip", *install, source], cwd=folder, check=True)
    return folder / "site"


@pytest.fixture(autouse=True)
def installed(site, monkeypatch):
    monkeypatch.syspath_prepend(site)
    registry.recipes.cache_clear()
    yield
    registry.recipes.cache_clear()


@pytest.fixture
def data(tmp_path):
    return write_csv(tmp_path / "houses.csv", HEADER, houses(range(300)))


def test_the_example_is_short_and_uses_only_public_names():
    lines = (EXAMPLE / "stoker_regress.py").read_text().splitlines()
    assert len(lines) < 100
    imports = [line for line in lines if "import" in line and "stoker" in line]
    assert imports == ["import stoker", "from stoker.kit import public as kit"]


def test_help_lists_the_recipe_and_its_flags():
    assert "regress   a number, from a table's numeric columns" in command("--help").out
    assert "--label" in command("train", "regress", "--help").out


def test_the_manuals_commands_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("houses.csv", "new_houses.csv"):
        write_csv(Path(name), ["id", *HEADER], [[n, *row] for n, row in enumerate(houses(range(50)))])
    page = (EXAMPLE.parents[1] / "docs" / "own-recipe.md").read_text()
    training, predicting, reporting = map(str.split, re.findall(r"^stoker (.*)", page, re.MULTILINE))
    assert "Inputs: area, rooms\n" in command(*training, "--steps", 2).err
    assert len(command(*predicting).lines) == 50
    command(*reporting)


def test_a_paused_run_resumes_to_the_same_weights_and_has_a_report(data, tmp_path):
    whole, paused = tmp_path / "whole", tmp_path / "paused"
    assert "The model beats the median" in train(data, whole).out
    train(data, paused, "--stop-after", "15 steps", code=75)
    command("resume", paused)
    torch.testing.assert_close(stoker.read_weights(paused), stoker.read_weights(whole), rtol=0, atol=0)
    assert summary_of(paused)["steps"] == 40
    (paused / "report.html").unlink()
    command("report", paused)
    assert "The model beats the median" in (paused / "report.html").read_text()


def test_predict_answers_every_row_in_order_by_the_columns_names(data, tmp_path):
    train(data, run := tmp_path / "run", "--steps", 200)
    (new := tmp_path / "new.csv").write_text("rooms,area\n4,50\n\n,\n0,100\n,67\n")
    lines = command("predict", run, new).lines
    assert [line["row"] for line in lines] == [1, 2, 3, 4, 5]
    first, blank, empty, *others = (line["prediction"] for line in lines)
    assert [first, *others] == pytest.approx([230, 300, 241], rel=0.03) and blank is empty is None
    assert stoker.load(run).predict([[50, 4]]) == pytest.approx(first)


def test_scores_are_of_the_test_rows_and_their_copies_do_not_train(data, tmp_path):
    val = write_csv(tmp_path / "val.csv", HEADER, houses(range(280, 310)))
    test = write_csv(tmp_path / "test.csv", HEADER, [*houses(range(10)), ["unsold", 1, 1, ""]])
    train(data, run := tmp_path / "run", "--val", val, "--test", test)
    assert trained_on(run, range(310)) == set(range(10, 280))
    summary, rows = summary_of(run), np.array([row[1:] for row in houses(range(280))])
    assert summary["scored_on"] == {"split": "test", "rows": 10, "unit": "rows"}
    errors = abs(stoker.load(run).predict(rows[:10, :2]) - rows[:10, 2])
    assert summary["metrics"]["mae"] == pytest.approx(errors.mean(), rel=1e-4)
    baseline = abs(np.median(rows[10:, 2]) - rows[:10, 2])
    assert summary["baselines"]["median"]["mae"] == pytest.approx(baseline.mean())
    write_csv(test, HEADER, [[*row[:3], 0] for row in houses(range(10))])
    assert "files" in train(data, run, "--val", val, "--test", test, code=2).err


def test_the_hold_out_goes_by_content(data, tmp_path):
    train(data, first := tmp_path / "first")
    reordered = [row[::-1] for row in houses([*range(320), *range(100)])][::-1]
    train(write_csv(tmp_path / "more.csv", HEADER[::-1], reordered), second := tmp_path / "second")
    assert 240 < len(trained_on(first, range(300))) < 290
    assert trained_on(second, range(300)) == trained_on(first, range(300))


def test_init_starts_from_the_parent_and_scores_no_row_that_it_trained_on(data, tmp_path):
    train(data, parent := tmp_path / "parent", "--steps", 100)
    more = write_csv(tmp_path / "more.csv", HEADER, houses(range(100, 400)))
    test = write_csv(tmp_path / "test.csv", HEADER, houses(range(100)))
    assert "same columns" in train(more, tmp_path / "no", "--init", parent, "--ignore", "rooms", code=2).err
    flags = "--init", parent, "--test", test, "--stop-after", "1 step"
    train(more, child := tmp_path / "child", *flags, code=75)
    # A step of Adam moves a weight by at most the learning rate.
    torch.testing.assert_close(stoker.read_weights(child), stoker.read_weights(parent), rtol=0, atol=0.01)
    unseen = 100 - len(trained_on(parent, range(100)))
    shutil.rmtree(parent)
    command("resume", child)
    assert summary_of(child)["scored_on"]["rows"] == unseen


def test_columns_that_are_constant_or_blank_in_training_do_no_harm(tmp_path):
    header, rows = [*HEADER, "floors", "pool"], [[*row, 0.1, ""] for row in houses(range(300))]
    data = write_csv(tmp_path / "houses.csv", header, [*rows[30:], ["unsold", 1, 1, "", 0.1, 1]])
    assert "beats the median" in train(data, tmp_path / "run").out


def test_a_budget_sets_the_length(data, tmp_path):
    train(data, run := tmp_path / "run", "--budget", "0.2s")
    assert 0 < summary_of(run)["steps"] < 2000


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([*houses(range(9)), ["a", "big", 1, 1]], 'line 11: "big" in column "area" is not a number'),
        ([[*row[:3], ""] for row in houses(range(9))], 'no row with a number in the column "price"'),
        ([["a", "b", "c", 1]] * 9, "no column of numbers beside price"),
        (houses([1] * 9), "too few rows to hold any out"),
    ],
)
def test_bad_data_gets_a_plain_error(tmp_path, rows, message):
    assert message in train(write_csv(tmp_path / "bad.csv", HEADER, rows), tmp_path / "run", code=2).err


def test_an_edit_to_the_recipe_is_refused_unless_its_author_accepts_it(data, tmp_path, monkeypatch):
    train(data, run := tmp_path / "run", "--stop-after", "15 steps", code=75)
    module, optim, fit = sys.modules["stoker_regress"], stoker.Optim, kit.Launch.fit
    with monkeypatch.context() as patch:
        patch.setattr(stoker, "Optim", lambda lr: optim(lr=2 * lr))
        assert "lr" in command("resume", run, code=2).err
    monkeypatch.setattr(module, "loss", lambda model, rows: stoker.Mean(model(rows[:, :-1]).sum(), len(rows)))
    assert "code has changed" in command("resume", run, code=2).err
    monkeypatch.setattr(kit.Launch, "fit", lambda *arguments: fit(*arguments, changed_code=True))
    command("resume", run, "--stop-after", "1 step", code=75)


def test_a_run_whose_recipe_is_not_installed_gets_a_plain_error(data, site, tmp_path):
    train(data, run := tmp_path / "run")
    sys.path.remove(str(site))
    registry.recipes.cache_clear()
    for words in (
        ["predict", run, data],
        ["evaluate", run, data],
        ["resume", run],
        ["replay", run, "--step", 1],
    ):
        error = command(*words, code=2).err
        assert 'no recipe "regress"' in error and "install its package" in error
    with pytest.raises(stoker.InputError, match='no recipe "regress"'):
        stoker.load(run)
    assert "beats the median" in command("status", run).out
    command("report", run)
