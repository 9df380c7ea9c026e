import json

import pytest
import torch
from support.commands import command
from support.pages import Page
from torch import nn

import stoker
from stoker import Mean, Optim, Stage, Task
from stoker.explain.comparing import _pair
from stoker.runs.scored import ScoredRow, read_scored, write_scored

ROWS = torch.linspace(-1, 1, 16).reshape(8, 2)


def fit(out, activation=nn.Tanh, width=3, lr=0.1, **arguments):
    torch.manual_seed(0)
    task = Task(ROWS, lambda model, batch: Mean(model(batch).square().sum(), len(batch)), ROWS)
    stoker.fit(
        nn.Sequential(nn.Linear(2, width), activation()),
        Stage("main", task, 6, 4, Optim(lr)),
        out,
        **arguments,
    )
    return out


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    return fit(tmp_path_factory.mktemp("runs") / "first")


def differs(*runs):
    return command("status", *runs, "--json").lines[-1]["differs"]


def test_status_tells_first_weights_and_architectures_apart(first, tmp_path):
    assert "and their first weights" in command("status", first, fit(tmp_path / "same")).out
    assert differs(first, fit(tmp_path / "trained", init=first)).keys() == {"init", "first weights"}
    assert differs(first, fit(tmp_path / "relu", nn.ReLU)) == {"module 1": "ReLU()"}
    assert "out_features=4" in differs(first, fit(tmp_path / "wide", width=4))["module 0"]
    record = json.loads((tmp_path / "same" / "run.json").read_text())
    del record["first_weights"], record["architecture"]  # as in format 1
    (tmp_path / "same" / "run.json").write_text(json.dumps(record))
    assert "Not all have recorded their first weights" in command("status", first, tmp_path / "same").out
    assert differs(tmp_path / "same", tmp_path / "wide")["weight 0.bias"] == "float32[4]"


def test_the_curves_of_a_run_and_its_fork_are_drawn_together(first, tmp_path):
    fork = fit(tmp_path / "<i>slower", lr=0.01, fork=(first, 3))
    command("report", first, fork, "--out", tmp_path / "report.html")
    page = Page(tmp_path)
    assert "i" not in page.attributes and {"first", "<i>slower", "fork"} <= {*page.texts["span"]}
    assert {"main.optim.lr", "0.1", "0.01", f"{first} at step 3"} <= {*page.texts["td"]}
    ours, theirs = (page.paths(colour)[0].split() for colour in ("colour0", "colour1"))
    assert ours[:4] == theirs[:4] and ours[4:] != theirs[4:]


def test_a_comparison_overwrites_only_a_page_of_stokers(first, tmp_path):
    other = fit(tmp_path / "other")
    assert "not written by Stoker" in command("report", first, other, "--out", first / "run.json", code=2).err
    assert "named twice" in command("report", first, first, "--out", tmp_path / "a.html", code=2).err


def test_only_rows_that_both_runs_scored_are_paired():
    def rows(numbers, key=str):
        return [
            ScoredRow(key(n), "", f"text {n}", "a", "a", {"accuracy": (1, 1)}, content=str(n))
            for n in numbers
        ]

    assert "cannot be paired" in _pair("a", "b", rows(range(50)), rows(range(45, 95))).remarks[0]
    found = _pair("a", "b", rows(range(50)), rows(range(20, 70), hex))
    assert "Only the 30 rows" in found.remarks[0] and "cannot be told apart from a: +0.00" in found.verdict


def test_rows_that_only_begin_alike_are_not_paired_and_only_their_owner_reads_them(tmp_path):
    for name in "ab":
        rows = [
            ScoredRow(f"{name}{n}", "", f"{'form ' * 99}{name}{n}", "x", "x", {"accuracy": (1, 1)})
            for n in range(30)
        ]
        write_scored(tmp_path / name, rows)
    assert (
        "cannot be paired"
        in _pair("a", "b", read_scored(tmp_path / "a"), read_scored(tmp_path / "b")).remarks[0]
    )
    assert (tmp_path / "a").stat().st_mode & 0o077 == 0
