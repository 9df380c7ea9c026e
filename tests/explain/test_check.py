import sys

import pytest
from support.commands import command
from support.processes import Process

from stoker.explain import checking

SCRIPT = """
import random
import sys

import torch
import torch.nn.functional as F
from torch import nn

import stoker
from stoker import Mean, Optim, Stage, Task

bug, own, calls = sys.argv[1], random.Random(0), []
x = torch.randn(120, 8, generator=torch.Generator().manual_seed(0))
rows = [{"x": row, "y": int(row[:4].argmax()), "id": number} for number, row in enumerate(x)]
if bug == "unseeded split":
    random.SystemRandom().shuffle(rows)
if bug == "leak":
    rows[110]["x"] = rows[7]["x"]
model = nn.ModuleDict({"body": nn.Linear(8, 32), "dropout": nn.Dropout(0.1), "head": nn.Linear(32, 4)})


def loss(model, batch):
    noise = own.random() if bug == "own generator" and model.training else torch.randn_like(batch["x"])
    states = model.dropout(model.body(batch["x"] + 0.05 * noise))
    logits = model.head(states.detach() if bug == "detach" else states)
    logits = logits.softmax(dim=1) if bug == "softmax" else logits
    total = F.cross_entropy(logits, batch["y"], reduction="mean" if bug.startswith("mean") else "sum")
    return Mean(total, 1 if bug == "mean of weight 1" else len(logits) / (bug != "raises"))


task = Task(rows[:100], loss, val=rows[100:])
stoker.fit(model, [Stage("main", task, 10_000, 16, Optim(lr=0.02), select="loss")], "never")
raise AssertionError("a check ends the script at its fit")
"""


@pytest.fixture
def script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").write_text(SCRIPT)
    return "train.py"


def test_a_sound_script_passes_and_leaves_nothing_behind(script, tmp_path):
    done = command("check", script, "--", "none")
    assert [line.split()[:2] for line in done.out.splitlines()] == [
        ["ok", name] for name in ("resuming", "gradients", "splitting", "overfitting", "leakage")
    ]
    assert [path.name for path in tmp_path.iterdir()] == [script]


@pytest.mark.parametrize(
    ("bug", "check", "words"),
    [
        ("own generator", "resuming", "end on other values"),
        ("unseeded split", "resuming", "Seed the data"),
        ("mean", "splitting", "The total is"),
        ("mean of weight 1", "splitting", 'reduction="sum"'),
        ("detach", "gradients", "body.weight, body.bias in"),
        ("softmax", "overfitting", "a softmax before"),
        ("leak", "leakage", "1 of 20 validation rows occur in training: row 10 is training row 7"),
    ],
)
def test_a_planted_bug_fails_its_check_and_no_other(script, monkeypatch, bug, check, words):
    def forked(folder, script, arguments, started_in):
        """A new process all the same, which need not import torch again."""
        with monkeypatch.context() as patch:
            patch.setitem(
                sys.modules, "__main__", main
            )  # which a new process would run, and is now the script
            process = Process(checking.resume, str(folder), str(script), *arguments, folder=started_in)
        return process.output if process.wait() else None

    main = sys.modules["__main__"]
    monkeypatch.setattr(checking, "_resume_in_new_process", forked)
    lines = command("check", script, "--json", "--", bug, code=1).lines
    [failed] = [line for line in lines if not line["passed"]]
    assert (failed["check"], words in failed["message"]) == (check, True)


def test_what_the_script_raises_is_told_with_its_line(script, tmp_path):
    assert "train.py, line 28: ZeroDivisionError" in command("check", script, "--", "raises", code=2).err
    (tmp_path / "idle.py").write_text("print(1)")
    assert "without calling stoker.fit" in command("check", "idle.py", code=2).err
    assert "no such file" in command("check", "nowhere.py", code=2).err
